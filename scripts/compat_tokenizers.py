"""Builds the tokenizer that each --tokenizer-type stands for."""

import argparse
import json
import os
from collections.abc import Callable
from typing import Any

from databundle.base.errors import InputError, UsageError
from databundle.base.terminal import log
from databundle.scripts.compat_flags import TOKENIZER_FLAGS, given
from databundle.tokenizers import Tokenizer, load_tokenizer
from databundle.tokenizers.hub import Repository, is_hub_name
from databundle.tokenizers.model import END_OF_TEXT, PADDING
from databundle.tokenizers.tokenizer import ROLES

_WORD_START = "▁"  # How SentencePiece spells a space.


class _Command:
    """Each builder takes the flags that it honours, so that those left over can be reported."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.type: str = args.tokenizer_type
        self.flags = given(args, TOKENIZER_FLAGS)

    def take(self, flag: str) -> Any:
        return self.flags.pop(flag, None)

    def need(self, flag: str) -> Any:
        if flag not in self.flags:
            raise UsageError(f"--tokenizer-type {self.type} needs {flag}.")
        return self.take(flag)

    def special_strings(self, rule: str) -> None:
        self.args.special_strings = self.args.special_strings or rule

    @property
    def wants_eod(self) -> bool:
        return bool(self.args.append_eod and self.args.eod_token is None)


def build_tokenizer(args: argparse.Namespace) -> Tokenizer:
    """Also sets those of our own flags that the type implies."""
    command = _Command(args)
    if command.type not in _BUILDERS:
        raise UsageError(
            f"--tokenizer-type {command.type} is for chat or multimodal data, which is not supported. "
            "For plain text, use HuggingFaceTokenizer or NullTokenizer."
        )
    if command.take("--tokenizer-metadata") is not None:
        raise UsageError("--tokenizer-metadata cannot be honoured, as it may name code to run. Leave it out.")
    if args.legacy_tokenizer and (command.type == "SentencePieceTokenizer" or command.type.startswith("Bert")):
        raise UsageError(
            f"--legacy-tokenizer cannot be honoured for {command.type}, which then has special tokens of its own. "
            "Leave it out for today's ids; --no-special-tokens and --eod-token adjust them."
        )
    tokenizer = _BUILDERS[command.type](command)
    if command.flags:
        log.warning("No effect with %s: %s.", command.type, ", ".join(command.flags))
    return tokenizer


def _gpt2_bpe(command: _Command) -> Tokenizer:
    vocab, merges = command.take("--vocab-file"), command.take("--merge-file")
    if command.take("--legacy-tokenizer"):
        command.special_strings("text")
    added = [END_OF_TEXT, *_hugging_face_flags(command)]
    if vocab is None and merges is None:
        return load_tokenizer("gpt2", added_tokens=added)
    if vocab is None or merges is None:
        raise UsageError(f"{command.type} takes both --vocab-file and --merge-file, or neither for GPT-2's own.")
    return load_tokenizer(
        vocab, file_format="json", merges_file=merges, special_tokens=[], added_tokens=added, eod_token=END_OF_TEXT
    )


def _tokenizer_json(command: _Command) -> Tokenizer:
    tokenizer = load_tokenizer(command.need("--vocab-file"))
    stored = json.loads(tokenizer.to_json())
    if stored["kind"] != "tokenizers":
        raise UsageError(f"{command.type} needs a tokenizer.json as --vocab-file, and {tokenizer.name} is not one.")
    definition, args = json.loads(stored["source"]), command.args
    if (padding := definition.get("padding")) and (
        padding["strategy"] != "BatchLongest" or padding.get("pad_to_multiple_of")
    ):
        raise UsageError(
            f"{tokenizer.name} has padding switched on, which GPT-NeoX would write before each EOD. "
            'Set "padding" to null in it; --pad pads after the EOD.'
        )
    if (truncation := definition.get("truncation")) and args.max_length is None:
        args.max_length = truncation["max_length"] + args.append_eod
        args.truncate = args.truncate or ("tail" if truncation.get("direction") == "Left" else "head")
        log.warning(
            '%s cuts each document to %d tokens, as in GPT-NeoX. To keep them whole, set "truncation" to null in it.',
            tokenizer.name,
            truncation["max_length"],
        )
    if tokenizer.token_to_id(END_OF_TEXT) is not None:
        return load_tokenizer(tokenizer, eod_token=END_OF_TEXT)
    if command.wants_eod:
        raise UsageError(f"{tokenizer.name} has no {END_OF_TEXT} for --append-eod. Name a token with --eod-token.")
    return tokenizer


def _pretrained_gpt2(command: _Command) -> Tokenizer:
    return load_tokenizer(command.take("--vocab-file") or "gpt2", added_tokens=[PADDING], pad_token=PADDING)


def _neox_sentencepiece(command: _Command) -> Tokenizer:
    tokenizer = load_tokenizer(command.need("--vocab-file"), file_format="sentencepiece", special_tokens=[])
    if tokenizer.token_to_id(END_OF_TEXT) is not None:
        return load_tokenizer(tokenizer, eod_token=END_OF_TEXT)
    if command.wants_eod:
        log.warning(
            "%s has no %s, so documents end with the unknown token, as in GPT-NeoX. --eod-token names another.",
            tokenizer.name,
            END_OF_TEXT,
        )
    return load_tokenizer(tokenizer, eod_token=tokenizer.unk_id)


def _tiktoken_encoding(command: _Command) -> Tokenizer:
    command.special_strings("error")
    return load_tokenizer(f"tiktoken:{command.need('--vocab-file')}")


def _characters(command: _Command) -> Tokenizer:
    return load_tokenizer("byte", vocab_size=512, eod_token=0)


def _hugging_face_flags(command: _Command) -> list[str]:
    """Takes the flags of all types that Megatron-LM loads through transformers. Returns the tokens to add."""
    include = command.take("--tokenizer-hf-include-special-tokens")
    if command.take("--tokenizer-hf-no-include-special-tokens"):
        if include:
            raise UsageError("Give --tokenizer-hf-include-special-tokens or its opposite, not both.")
        command.args.no_special_tokens = True
    return list(command.take("--tokenizer-special-tokens") or ())


def _hugging_face(command: _Command) -> Tokenizer:
    name, args = command.need("--tokenizer-model"), command.args
    command.take("--legacy-tokenizer")  # It adds the special tokens, as today's does.
    added = _hugging_face_flags(command)
    tokenizer = _as_auto_tokenizer(load_tokenizer(name, added_tokens=added), added, trusting=args.trust_remote_code)
    if args.tokenizer_hf_no_use_fast and tokenizer.token_to_id(_WORD_START) is not None:
        raise UsageError(
            f"--tokenizer-hf-no-use-fast cannot be honoured: the slow form of {name} may give other ids, and "
            "transformers no longer has it. Leave it out, or give its .model file to SentencePieceTokenizer."
        )
    if any(tokenizer.template) and not (args.no_special_tokens or args.tokenizer_hf_include_special_tokens):
        log.info(
            "%s adds %s to each sequence. Megatron-Core 0.15 and 0.16 did not; "
            "--tokenizer-hf-no-include-special-tokens gives their ids.",
            name,
            " and ".join(str(tokenizer.id_to_token(each)) for part in tokenizer.template for each in part),
        )
    return tokenizer


def _as_auto_tokenizer(tokenizer: Tokenizer, added: list[str], *, trusting: bool | None) -> Tokenizer:
    """transformers rebuilds parts of a tokenizer.json from the model's class and settings, which can change ids."""
    name, revision = tokenizer.name, None
    if not os.path.isdir(name):
        if os.path.exists(name) or not is_hub_name(name) or name.lower() in ("20b", "gpt2", "byte"):
            return tokenizer
        repository = Repository(name)
        name, revision = repository.name, repository.revision
    from transformers import AutoTokenizer

    remedy = f"To use its files as they are, pass --compat megatron --tokenizer {tokenizer.name} in place of its type."
    try:
        loaded = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        loaded.add_tokens(added, special_tokens=True)
        source = _with_exact_scores(loaded.backend_tokenizer.to_str())
    except Exception as error:  # Each tokenizer class fails in its own way.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"AutoTokenizer cannot load {name} without running its code ({reason}). {remedy}") from None
    if trusting and "auto_map" in loaded.init_kwargs:
        raise UsageError(f"--trust-remote-code cannot be honoured: the code of {name} is never run. {remedy}")
    ids = {role: getattr(loaded, f"{'eos' if role == 'eod' else role}_token_id") for role in ROLES}
    return Tokenizer(tokenizer.name, "tokenizers", source, ids | ({"eod": ids["sep"]} if ids["eod"] is None else {}))


def _with_exact_scores(source: str) -> str:
    """tokenizers misreads the last bit of many Unigram scores, which changes how ties fall, as in "-------".

    transformers hands it the scores as numbers, so each is spelled here in a way that it reads without error.
    """
    definition = json.loads(source)
    if definition["model"]["type"] != "Unigram":
        return source
    entries = ",".join(f"[{json.dumps(piece)},{_spelled(score)}]" for piece, score in definition["model"].pop("vocab"))
    model = json.dumps(definition.pop("model"))
    return f'{json.dumps(definition)[:-1]}, "model": {model[:-1]}, "vocab": [{entries}]}}}}'


def _spelled(score: float) -> str:
    """Its parser makes a float of up to 64 bits of digits, and divides that by a power of ten."""
    numerator, denominator = score.as_integer_ratio()
    for places in range(23):
        below = numerator * 10**places // denominator
        for digits in (below, below + 1):
            if abs(digits) < 2**64 and float(digits) / 10.0**places == score:
                return f"{digits}e-{places}"
    return repr(score)  # A few cannot be reached.


def _word_piece(command: _Command) -> Tokenizer:
    lowercase = command.type == "BertWordPieceLowerCase"
    added = [f"<extra_id_{number}>" for number in range(0 if lowercase else 100)] + _hugging_face_flags(command)
    if (vocab := command.take("--vocab-file")) is None:  # The base and the large models share their vocabularies.
        return load_tokenizer("bert-base-uncased" if lowercase else "bert-base-cased", added_tokens=added)
    return load_tokenizer(vocab, file_format="wordpiece", lowercase=lowercase, added_tokens=added, eod_token="[SEP]")


def _sentencepiece(command: _Command) -> Tokenizer:
    specials, allowed = command.take("--tokenizer-special-tokens"), command.take("--tokenizer-sentencepiece-legacy")
    if specials and not allowed:
        raise UsageError(f"With {command.type}, --tokenizer-special-tokens needs --tokenizer-sentencepiece-legacy.")
    if command.take("--legacy-tokenizer") and command.type == "Llama2Tokenizer":
        command.args.add_bos = True
    model = command.need("--tokenizer-model")
    tokenizer = load_tokenizer(model, file_format="sentencepiece", special_tokens=specials or [])
    keep_spaces = "--no-tokenizer-sentencepiece-ignore-extra-whitespaces"
    if command.take(keep_spaces) and tokenizer.encode("x  y") == tokenizer.encode("x y"):
        raise UsageError(f"{keep_spaces} cannot be honoured, as {model} itself removes extra spaces. Leave it out.")
    return tokenizer


def _megatron_tiktoken(command: _Command) -> Tokenizer:
    if command.take("--legacy-tokenizer"):
        command.special_strings("text")
    return load_tokenizer(
        command.need("--tokenizer-model"),
        file_format="json",
        pattern=command.take("--tiktoken-pattern") or "v2",
        vocab_size=command.take("--vocab-size"),
        special_tokens=command.take("--tokenizer-special-tokens"),
        special_count=command.take("--tiktoken-num-special-tokens"),
        eod_token="</s>",
    )


def _ready_made_ids(command: _Command) -> Tokenizer:
    legacy = bool(command.take("--legacy-tokenizer"))
    size = command.need("--vocab-size") + legacy
    eod, pad = command.take("--null-tokenizer-eod-id"), command.take("--null-tokenizer-pad-id")
    if command.wants_eod and eod is None and not legacy:
        log.info("The EOD is %d. Up to Megatron-Core 0.17 it was %d; --legacy-tokenizer gives that.", size - 1, size)
    return load_tokenizer(f"ids:{size}", eod_token=eod, pad_token=None if pad == -1 else pad)


_BUILDERS: dict[str, Callable[[_Command], Tokenizer]] = {
    "GPT2BPETokenizer": _gpt2_bpe,
    "HFTokenizer": _tokenizer_json,
    "HFGPT2Tokenizer": _pretrained_gpt2,
    "SPMTokenizer": _neox_sentencepiece,
    "TiktokenTokenizer": _tiktoken_encoding,
    "CharLevelTokenizer": _characters,
    "HuggingFaceTokenizer": _hugging_face,
    "BertWordPieceLowerCase": _word_piece,
    "BertWordPieceCase": _word_piece,
    "SentencePieceTokenizer": _sentencepiece,
    "GPTSentencePieceTokenizer": _sentencepiece,
    "Llama2Tokenizer": _sentencepiece,
    "TikTokenizer": _megatron_tiktoken,
    "NullTokenizer": _ready_made_ids,
}
