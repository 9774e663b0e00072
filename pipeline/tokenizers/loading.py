"""Finds the tokenizer behind a name or a path, and its special ids."""

import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from databundle.base.errors import DataBundleError, InputError, UsageError
from databundle.tokenizers import conversion, hub
from databundle.tokenizers.configuration import configured_tokens, listed_tokens, read_config, refuse_lfs_pointers
from databundle.tokenizers.conversion import read_text
from databundle.tokenizers.cutting import Component
from databundle.tokenizers.huggingface import HuggingFaceModel
from databundle.tokenizers.model import END_OF_TEXT, PADDING, Model
from databundle.tokenizers.other_libraries import SentencePieceModel
from databundle.tokenizers.tokenizer import ROLES, STORED_FORMAT, Tokenizer, build_model, check_choice

# Pinned, so that these names give the same ids for ever. Pythia has GPT-NeoX-20B's tokenizer.
_PINNED = {
    "20B": "EleutherAI/pythia-70m@a39f36b100fe8a5377810d56c3f4789b9c53ac42",
    "gpt2": "openai-community/gpt2@607a30d783dfa663caf39e06633721c8d4cfcd7e",
}
_BUILT_IN = {name.lower(): name for name in (*_PINNED, "byte")}
_TIKTOKEN_NAME = re.compile(r"tiktoken:(.*)|([a-z]+\d+k_(?:base|edit|harmony))")
_FORMATS = ("json", "sentencepiece", "wordpiece", "tiktoken")
_SUFFIXES = {".model": "sentencepiece", ".spm": "sentencepiece", ".txt": "wordpiece", ".tiktoken": "tiktoken"}
_LOOSE_FILES = ("vocab.json", "vocab.txt", "*.model")
_VOCABULARY_FILES = ("*vocab*", "merges.txt", "*.model", "*.spm", "*.tiktoken", "tekken.json", "*token*.json")
# What the tokenizer classes of transformers assume where a configuration is silent.
_USUAL_TOKENS = {
    "eos": ("</s>",),
    "pad": ("[PAD]", "<pad>"),
    "bos": ("<s>", END_OF_TEXT),
    "unk": ("[UNK]", "<unk>"),
    "cls": ("[CLS]",),
    "sep": ("[SEP]",),
}
_LARGEST_SIZE = 2**31


class _Found(NamedTuple):
    kind: str
    source: str
    config: Mapping[str, Any] = {}  # Keys such as "eos_token", for a token, an id, or None for "it has none".
    listed: Sequence[Component] = ()  # The tokens that the files beside it list.
    configured: Mapping[str, Component] = {}  # Those among them whose settings override its own.


class _Options(dict[str, Any]):
    """Each reader takes the options that it honours, so that any left over can be refused."""

    def take(self, name: str) -> Any:
        return self.pop(name, None)


def load_tokenizer(
    name_or_path: str | os.PathLike[str] | Tokenizer | conversion.TokenizerObject,
    *,
    eod_token: str | int | None = None,
    pad_token: str | int | None = None,
    added_tokens: Sequence[str] = (),
    file_format: str | None = None,
    merges_file: str | os.PathLike[str] | None = None,
    lowercase: bool | None = None,
    vocab_size: int | None = None,
    pattern: str | None = None,
    special_tokens: Sequence[str] | None = None,
    special_count: int | None = None,
) -> Tokenizer:
    """Load `20B`, `gpt2`, `byte`, `ids:SIZE`, `tiktoken:NAME`, a Hub name, a folder, a file or a Hugging Face object.

    `eod_token` and `pad_token` (a token or an id) replace the configured ones, and `added_tokens` become special
    tokens, with new ids if need be. The other options each suit some kinds of file; see docs/tokenizers.md.
    """
    given = {
        "file_format": file_format,
        "merges_file": merges_file,
        "lowercase": lowercase,
        "vocab_size": vocab_size,
        "pattern": pattern,
        "special_tokens": special_tokens,
        "special_count": special_count,
    }
    options = _Options({option: value for option, value in given.items() if value is not None})
    if isinstance(name_or_path, Tokenizer):
        name, found = name_or_path.name, _stored(name_or_path)
    elif isinstance(name_or_path, str | os.PathLike):
        name = canonical_name(os.fspath(name_or_path))
        found = _find(name, options)
    else:
        name, source, config = conversion.from_object(name_or_path)
        found = _Found("tokenizers", source, config)
    if options:
        raise UsageError(f"{' and '.join(options)} cannot be used with the tokenizer {name}.")
    with _reading(name):
        model = build_model(found.kind, found.source)
        overridden = _overridden(model, found.configured)
        if missing := [
            each for each in found.listed if _lacks(model, each["content"]) or each["content"] in overridden
        ]:
            found, model = _extended(found, model, missing)
        if new := [token for token in dict.fromkeys(added_tokens) if token not in model.specials]:
            found, model = _extended(found, model, [{"content": token} for token in new])
        special_ids = _special_ids(model, found.config)
    tokenizer = Tokenizer(name, found.kind, found.source, special_ids)
    chosen = {
        role: id_of(tokenizer, token) for role, token in (("eod", eod_token), ("pad", pad_token)) if token is not None
    }
    return Tokenizer(name, found.kind, found.source, special_ids | chosen)


def canonical_name(name: str) -> str:
    """The one spelling of a built-in name, which may be given in any case."""
    return _BUILT_IN.get(name.lower(), name)


def name_for_transformers(name: str) -> str | None:
    """What AutoTokenizer takes for the tokenizer that was loaded by this name, if anything."""
    path = Path(name).expanduser()
    if not name or name in ("byte", "ids") or name.startswith("ids:") or _TIKTOKEN_NAME.fullmatch(name):
        return None
    if name not in _PINNED and os.path.exists(path):
        folder = path.parent if path.name == hub.TOKENIZER_FILE else path
        return os.path.abspath(folder) if folder.is_dir() else None
    name = _PINNED.get(name, name).partition("@")[0]
    return name if hub.is_hub_name(name) and path.suffix.lower() not in (".json", *_SUFFIXES) else None


def _lacks(model: Model, token: str) -> bool:
    return token not in model.added if isinstance(model, HuggingFaceModel) else model.token_to_id(token) is None


def _overridden(model: Model, configured: Mapping[str, Component]) -> set[str]:
    own = model.outline.get("added_tokens") or () if isinstance(model, HuggingFaceModel) else ()
    return {token["content"] for token in own if token != {**token, **configured.get(token["content"], {})}}


def _extended(found: _Found, model: Model, tokens: Sequence[Component]) -> tuple[_Found, Model]:
    """With more added tokens, which are special unless they say otherwise. One in the vocabulary keeps its id."""
    free, numbered = itertools.count(model.size), []
    for token in tokens:
        known = model.token_to_id(token["content"])
        numbered.append({**conversion.added_token(token["content"], next(free) if known is None else known), **token})
    source = conversion.with_added_tokens(found.kind, found.source, numbered)
    return found._replace(source=source), build_model(found.kind, source)


def id_of(tokenizer: Tokenizer, token: str | int) -> int:
    """The id of a token that the user named or numbered."""
    token_id = tokenizer.token_to_id(token) if isinstance(token, str) else int(token)
    if token_id is None and isinstance(token, str):
        # A byte-level vocabulary spells "\n" as "Ċ", which nobody should need to know.
        ids = tokenizer.encode_batch([token], engine="reference").ids.tolist()
        token_id = ids[0] if len(ids) == 1 and tokenizer.piece(ids[0]) == token.encode() else None
    if token_id is None or not 0 <= token_id < tokenizer.size:
        specials = ", ".join(list(tokenizer.special_tokens)[:8])
        raise UsageError(
            f"{tokenizer.name} has no token {token!r}. Its ids are 0 to {tokenizer.size - 1}"
            + (f", and its special tokens include {specials}." if specials else ".")
        )
    return token_id


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot load the tokenizer {name}. {error}") from None
    except DataBundleError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"Cannot load the tokenizer {name} ({type(error).__name__}: {error}). Give a tokenizer.json, vocab.json "
            "with merges.txt, vocab.txt, a SentencePiece or Llama 3 .model, tekken.json, or Megatron's tiktoken JSON."
        ) from None


def _find(name: str, options: _Options) -> _Found:
    path = Path(name).expanduser()
    if name == "byte":
        size = _size(options.pop("vocab_size", 258), least=258)
        return _Found("byte", str(size), {"eos_token": 256, "pad_token": 257})
    if name == "ids" or name.startswith("ids:"):
        size = _size(name[4:] or options.take("vocab_size"), least=1)
        return _Found("ids", str(size), {"eos_token": size - 1})
    with _reading(name):
        if name in _PINNED and (file := hub.Repository(_PINNED[name]).fetch(configuration=False)):
            return _Found("tokenizers", read_text(file), dict.fromkeys(("eos_token", "unk_token"), END_OF_TEXT))
        if name and path.is_dir():
            return _from_folder(path, options)
        if name and path.exists():
            return _from_file(path, options)
        if encoding := _TIKTOKEN_NAME.fullmatch(name):
            return _Found("tiktoken", conversion.from_tiktoken_name(encoding[2] or encoding[1]))
        if not hub.is_hub_name(name) or path.suffix.lower() in (".json", *_SUFFIXES):
            near = hub.suggestion(name, map(str, itertools.islice(path.parent.glob("*"), 1000)))
            raise InputError(f"There is no such file or folder.{near}")
        repository = hub.Repository(name)
        if file := repository.fetch():
            return _from_file(file, options)
        return _Found("tokenizers", *conversion.through_transformers(repository.name, repository.revision))


def _size(size: object, least: int) -> int:
    if not re.fullmatch("[0-9]{1,10}", str(size)) or not least <= int(str(size)) <= _LARGEST_SIZE:
        raise UsageError(f"The vocabulary size must be from {least} to {_LARGEST_SIZE}, as in ids:50257, not {size!r}.")
    return int(str(size))


def _from_folder(folder: Path, options: _Options) -> _Found:
    if (folder / hub.TOKENIZER_FILE).exists():
        return _from_file(folder / hub.TOKENIZER_FILE, options)
    if (folder / "config.json").exists() or "tokenizer_class" in read_config(folder):
        # Not every file: the weights may well be pointers.
        refuse_lfs_pointers(*(file for pattern in _VOCABULARY_FILES for file in sorted(folder.glob(pattern))))
        return _Found("tokenizers", *conversion.through_transformers(str(folder)))
    files = [file for pattern in _LOOSE_FILES for file in sorted(folder.glob(pattern))]
    files = files or list(folder.glob("tekken.json"))
    if len(files) != 1:
        holds = " and ".join(file.name for file in files) or f"none of {', '.join(_LOOSE_FILES)}"
        raise InputError(f"The folder has no {hub.TOKENIZER_FILE}, and holds {holds}. Name the file to use.")
    config = read_config(folder)
    if files[0].name == "vocab.txt":
        options.setdefault("lowercase", config.get("do_lower_case"))
    found = _from_file(files[0], options)
    return found._replace(config={**found.config, **config}, listed=listed_tokens(folder))


def _from_file(path: Path, options: _Options) -> _Found:
    refuse_lfs_pointers(path)
    chosen = options.take("file_format")
    file_format = chosen or _SUFFIXES.get(path.suffix.lower(), "json")
    check_choice("file_format", file_format, _FORMATS)
    if file_format == "sentencepiece":
        if not conversion.holds_ranks(model := path.read_bytes()):
            return _Found("sentencepiece", conversion.from_sentencepiece(model, options.take("special_tokens")))
        if chosen:
            raise InputError(
                "It is a tiktoken file, like Llama 3's, and no SentencePiece model. "
                f"Give it with no type or format, as in: --tokenizer {path}"
            )
        file_format = "tiktoken"
    text = read_text(path)
    if file_format == "wordpiece":
        return _Found("tokenizers", conversion.from_wordpiece(text, options.take("lowercase")))
    if file_format == "tiktoken":
        return _Found("tiktoken", *conversion.from_tiktoken_ranks(text, options.take("pattern")))
    # Parsing is a good part of start-up, and the model does it anyway.
    content = None if path.name == hub.TOKENIZER_FILE and STORED_FORMAT not in text[:100] else json.loads(text)
    if content is None:
        folder = path.parent
        return _Found("tokenizers", text, read_config(folder), listed_tokens(folder), configured_tokens(folder))
    if isinstance(content, list):
        settings = map(options.take, ("pattern", "vocab_size", "special_tokens", "special_count"))
        return _Found("tiktoken", conversion.from_megatron_tiktoken(content, *settings))
    if content.get("format") == STORED_FORMAT:
        return _stored(Tokenizer.from_json(text))
    if isinstance(content.get("config"), dict) and isinstance(content.get("vocab"), list):
        if options:
            raise UsageError(
                f"{path} is Mistral's tekken.json, which holds its own settings. "
                f"Give it with no type or options, as in: --tokenizer {path}"
            )
        return _Found("tiktoken", conversion.from_tekken(content))
    if isinstance(content.get("model"), dict):
        return _Found("tokenizers", text)
    if not content or not all(isinstance(token_id, int) for token_id in content.values()):
        raise ValueError("it has neither a model nor a table of tokens and ids")
    merges = Path(options.take("merges_file") or path.with_name(path.stem.replace("vocab", "merges") + ".txt"))
    if not merges.exists():
        raise InputError(f"A vocab.json needs its merges, and there is no {merges}.")
    refuse_lfs_pointers(merges)
    return _Found("tokenizers", conversion.from_vocab_and_merges(content, merges, options.take("special_tokens")))


def _stored(tokenizer: Tokenizer) -> _Found:
    config = {f"{role}_token": getattr(tokenizer, f"{role}_id") for role in ROLES}
    return _Found(tokenizer._kind, tokenizer._source, {"eos_token": config.pop("eod_token"), **config})


def _special_ids(model: Model, config: Mapping[str, Any]) -> dict[str, int | None]:
    ids: dict[str, int | None] = {}
    for role, usual in _USUAL_TOKENS.items():
        token = config.get(f"{role}_token", next((token for token in usual if token in model.specials), None))
        if isinstance(model, SentencePieceModel) and f"{role}_token" not in config and role not in ("cls", "sep"):
            token = own if (own := getattr(model.processor, f"{role}_id")()) >= 0 else token
        token = token["content"] if isinstance(token, dict) else token
        ids[role] = model.token_to_id(token) if isinstance(token, str) else token
    end_of_text = model.token_to_id(END_OF_TEXT)
    ends = [ids.pop("eos"), ids["sep"], end_of_text]
    if (
        "eos_token" not in config
        and "sep_token" not in config
        and not model.template[1]
        and END_OF_TEXT in model.specials
    ):
        ends.reverse()  # The others were only assumed.
    ids["eod"] = next((end for end in ends if end is not None), None)
    if ids["pad"] is None:
        ids["pad"] = model.token_to_id(PADDING)
    return ids
