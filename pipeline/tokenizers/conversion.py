"""Turns the files that tokenizers come in into the definitions that the models are built from."""

import base64
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from databundle.base.errors import InputError, UnavailableError, UsageError, require
from databundle.tokenizers.model import END_OF_TEXT, PADDING

BERT_SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")

_MEGATRON_SPECIALS = ("<unk>", "<s>", "</s>", "<mask>", "<pad>", "<cls>", "<sep>")
_MEGATRON_SPECIAL_COUNT = 1000
_MEGATRON_SIZE = 131072
_PATTERNS = {
    "v1": r"[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
    "v2": (
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
        r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
        r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
}

_RANK_LINE = re.compile(rb"[0-9A-Za-z+/]+=* \d+\r?\n")
# A file of ranks holds neither its pattern nor its special tokens. Llama 3.0 to 3.3 all ship the same one.
_LLAMA3_SHA256 = "82e9d31979e92ab929cd544440f129d9ecd797b69e327f80f17e1c50d5551b55"
_LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_SPECIALS = (
    *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1", "finetune_right_pad_id"),
    *("step_id", "start_header_id", "end_header_id", "eom_id", "eot_id", "python_tag", "image"),
    *(f"reserved_special_token_{number}" for number in range(2, 246)),
)
_LLAMA3_ROLES = {
    "bos_token": "<|begin_of_text|>",
    "eos_token": "<|end_of_text|>",
    "pad_token": "<|finetune_right_pad_id|>",
}
# Those of a tekken.json up to version 7, which lists none.
_TEKKEN_SPECIALS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


class TokenizerObject(Protocol):
    """A tokenizers.Tokenizer, or a tokenizer of transformers."""

    def decode(self, *args: Any, **kwargs: Any) -> Any: ...


def read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")


def added_token(content: str, token_id: int, *, special: bool = True) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": content, "special": special, **flags}


def definition_of(model: Mapping[str, Any], specials: Sequence[str] = (), **components: Any) -> str:
    added = [added_token(token, model["vocab"][token]) for token in specials if token in model["vocab"]]
    parts = dict.fromkeys(("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder"))
    return json.dumps({"version": "1.0", **parts, **components, "added_tokens": added, "model": model})


def from_vocab_and_merges(vocab: Mapping[str, int], merges_file: Path, specials: Sequence[str] | None) -> str:
    lines = read_text(merges_file).split("\n")
    merges = [line.split() for line in lines if line.strip() and not line.startswith("#version")]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    if specials is None:
        specials = (END_OF_TEXT, PADDING, "<s>", "</s>", "<pad>", "<unk>", "<mask>")
    return definition_of(model, specials, pre_tokenizer=byte_level, decoder=byte_level)


def from_wordpiece(text: str, lowercase: bool | None) -> str:
    vocab = {line.rstrip(): number for number, line in enumerate(text.removesuffix("\n").split("\n"))}
    if missing := [token for token in ("[UNK]", "[CLS]", "[SEP]") if token not in vocab]:
        raise ValueError(f"a BERT vocabulary has one token a line, and this lacks {missing[0]}")
    if lowercase is None:
        lowercase = not any(token.isascii() and token.isalpha() and not token.islower() for token in vocab)
    cleaning = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": lowercase}
    limits = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return definition_of(
        {"type": "WordPiece", **limits, "vocab": vocab},
        BERT_SPECIALS,
        normalizer={"type": "BertNormalizer", **cleaning},
        pre_tokenizer={"type": "BertPreTokenizer"},
        post_processor={"type": "BertProcessing", "sep": ["[SEP]", vocab["[SEP]"]], "cls": ["[CLS]", vocab["[CLS]"]]},
        decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
    )


def from_sentencepiece(model: bytes, specials: Sequence[str] | None) -> str:
    if not model:
        raise ValueError("the file is empty")
    return json.dumps({"model": base64.b64encode(model).decode(), "specials": specials, "added": []})


def from_tiktoken_name(name: str) -> str:
    tiktoken = require("tiktoken", "tiktoken")
    if name not in (known := tiktoken.list_encoding_names()):
        raise UsageError(f"tiktoken has no encoding {name!r}. It has {', '.join(known)}.")
    try:
        encoding = tiktoken.get_encoding(name)
    except OSError as error:
        raise UnavailableError(
            f"The tiktoken encoding {name} is not cached, and its download failed: {error}"
        ) from None
    ranks = {base64.b64encode(piece).decode(): rank for piece, rank in encoding._mergeable_ranks.items()}
    return json.dumps({"pattern": encoding._pat_str, "ranks": ranks, "specials": encoding._special_tokens})


def holds_ranks(content: bytes) -> bool:
    return _RANK_LINE.match(content) is not None


def from_tiktoken_ranks(text: str, pattern: str | None) -> tuple[str, Mapping[str, str]]:
    """The definition, and the roles of its special tokens."""
    if pattern is None and hashlib.sha256(text.encode()).hexdigest() != _LLAMA3_SHA256:
        raise UsageError(
            "The tokenizer is a tiktoken file of ranks, which does not say how to split text, and it is not Llama 3's. "
            "Give the model's tokenizer.json or Hub name instead, or an encoding such as tiktoken:cl100k_base, "
            "or use load_tokenizer(path, pattern=..., added_tokens=[...])."
        )
    ranks = {token: int(rank) for token, rank in map(str.split, filter(str.strip, text.split("\n")))}
    if pattern is not None:
        return json.dumps({"pattern": _PATTERNS.get(pattern, pattern), "ranks": ranks, "specials": {}}), {}
    specials = {f"<|{name}|>": number for number, name in enumerate(_LLAMA3_SPECIALS, len(ranks))}
    return json.dumps({"pattern": _LLAMA3_PATTERN, "ranks": ranks, "specials": specials}), _LLAMA3_ROLES


def from_tekken(content: Mapping[str, Any]) -> str:
    """Mistral's format is Megatron's, with the settings in the file."""
    config, listed = content["config"], sorted(content.get("special_tokens") or [], key=lambda token: token["rank"])
    specials = [token["token_str"] for token in listed] or _TEKKEN_SPECIALS
    size, count = config["default_vocab_size"], config["default_num_special_tokens"]
    return from_megatron_tiktoken(content["vocab"], config["pattern"], size, specials, count)


def from_megatron_tiktoken(
    entries: Sequence[Mapping[str, Any]],
    pattern: str | None,
    size: int | None,
    specials: Sequence[str] | None,
    special_count: int | None,
) -> str:
    """The special tokens come first, filled up to their count, and each rank is moved up by that count."""
    names = list(_MEGATRON_SPECIALS if specials is None else specials)
    count = _MEGATRON_SPECIAL_COUNT if special_count is None else special_count
    if not len(set(names)) == len(names) <= count:
        raise UsageError(f"The special tokens must differ from each other, and be no more than {count}.")
    if size is not None and not count + 256 <= size <= count + len(entries):
        raise UsageError(f"The vocabulary size must be from {count + 256} to {count + len(entries)}, not {size}.")
    names += [f"<SPECIAL_{number}>" for number in range(len(names), count)]
    ranks = {entry["token_bytes"]: entry["rank"] + count for entry in entries[: (size or _MEGATRON_SIZE) - count]}
    numbered = {name: number for number, name in enumerate(names)}
    return json.dumps({"pattern": _PATTERNS.get(pattern or "v2", pattern), "ranks": ranks, "specials": numbered})


def through_transformers(name: str, revision: str | None = None) -> tuple[str, dict[str, Any]]:
    """For a model that ships no tokenizer.json: only its class knows how its files become one."""
    from transformers import AutoTokenizer

    try:
        try:
            loaded = AutoTokenizer.from_pretrained(
                name, revision=revision, trust_remote_code=False, local_files_only=True
            )
        except OSError:
            loaded = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        if loaded.backend_tokenizer.get_vocab_size() <= len(loaded.get_added_vocab()) + 1:
            raise ValueError("it has no vocabulary file")
        return loaded.backend_tokenizer.to_str(), loaded.special_tokens_map
    except Exception as error:  # Each tokenizer class fails in its own way.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"It has no tokenizer.json, and transformers cannot make one: {reason}") from None


def from_object(given: TokenizerObject) -> tuple[str, str, dict[str, Any]]:
    """The name, the definition and the special tokens of a tokenizer of transformers or of tokenizers."""
    backend = getattr(given, "backend_tokenizer", given)
    if not hasattr(backend, "to_str"):
        raise UsageError(
            "A tokenizer is given by its name or path, as a tokenizers.Tokenizer, or as a tokenizer of transformers "
            f"that has a backend_tokenizer, not as {type(given).__name__}."
        )
    try:
        definition = json.loads(backend.to_str())
    except Exception as error:  # The library raises plain Exception, as for a part that is written in Python.
        raise UsageError(f"The tokenizer cannot be stored ({error}). Build it of tokenizers' own parts.") from None
    # transformers leaves the settings of its last call there, which must not change the fingerprint.
    source = json.dumps(definition | {"truncation": None, "padding": None}, ensure_ascii=False)
    name = getattr(given, "name_or_path", "") or f"<{type(given).__name__}>"
    return str(name), source, getattr(given, "special_tokens_map", {})


def with_added_tokens(kind: str, source: str, tokens: Sequence[Mapping[str, Any]]) -> str:
    """The definition with more tokens. Only a tokenizer.json can hold those that are not special."""
    definition, new_ids = json.loads(source), {token["content"]: token["id"] for token in tokens}
    if kind == "tokenizers":
        kept = [token for token in definition.get("added_tokens") or [] if token["content"] not in new_ids]
        definition["added_tokens"] = sorted([*kept, *tokens], key=lambda token: token["id"])
    elif kind == "tiktoken":
        definition["specials"] |= new_ids
    elif kind == "sentencepiece":
        definition["added"] += new_ids
    else:
        raise UsageError(f"The {kind} tokenizer takes no added tokens. Give it a larger vocab_size.")
    return json.dumps(definition)
