"""The flags of Megatron-LM's and GPT-NeoX's preprocess_data.py, and the short forms that those scripts accept."""

import argparse
from collections.abc import Collection, Sequence
from typing import Any

from databundle.base.errors import UsageError

NEOX_TYPES = (
    "GPT2BPETokenizer", "HFTokenizer", "HFGPT2Tokenizer", "SPMTokenizer", "TiktokenTokenizer", "CharLevelTokenizer",
)  # fmt: skip
MEGATRON_TYPES = (
    "GPT2BPETokenizer", "HuggingFaceTokenizer", "BertWordPieceLowerCase", "BertWordPieceCase",
    "SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer", "TikTokenizer", "NullTokenizer",
    "MultimodalTokenizer", "NullMultimodalTokenizer", "SFTTokenizer",
)  # fmt: skip

# Each of these is None unless it is given. A key is a flag with its other spellings.
_SWITCH: dict[str, Any] = {"action": "store_true", "default": None}
_NUMBER: dict[str, Any] = {"type": int}
TOKENIZER_FLAGS: dict[str, dict[str, Any]] = {
    "--tokenizer-model": {},
    "--vocab-file": {},
    "--merge-file": {},
    "--vocab-size": _NUMBER,
    "--tokenizer-metadata": {},
    "--tokenizer-special-tokens --tiktoken-special-tokens": {"nargs": "+"},
    "--tiktoken-pattern": {"choices": ("v1", "v2")},
    "--tiktoken-num-special-tokens": _NUMBER,
    "--tokenizer-sentencepiece-legacy": _SWITCH,
    "--no-tokenizer-sentencepiece-ignore-extra-whitespaces "
    "--disable-tokenizer-sentencepiece-ignore-extra-whitespaces": _SWITCH,
    "--tokenizer-hf-use-fast": _SWITCH,
    "--tokenizer-hf-no-use-fast": _SWITCH,
    "--tokenizer-hf-include-special-tokens": _SWITCH,
    "--tokenizer-hf-no-include-special-tokens": _SWITCH,
    "--trust-remote-code": _SWITCH,
    "--null-tokenizer-eod-id": _NUMBER,
    "--null-tokenizer-pad-id": _NUMBER,
    "--legacy-tokenizer": _SWITCH,
}
IDLE_FLAGS: dict[str, dict[str, Any]] = {  # They never change what the scripts write.
    "--log-interval": _NUMBER,
    "--num-docs": _NUMBER,
    "--chunk-size": _NUMBER,
    "--find-optimal-num-workers": _SWITCH,
    "--workers-to-check": {"nargs": "+", "type": int},
    "--max-documents": _NUMBER,
    "--use-gigatoken": _SWITCH,
    "--padded-vocab-size": _NUMBER,
    "--no-pad-vocab-size --disable-pad-vocab-size": _SWITCH,
    "--vocab-extra-ids": _NUMBER,
    "--chat-template": {},
}
_OTHER_FLAGS: dict[str, dict[str, Any]] = {
    "--dataset-impl": {"choices": ("mmap", "lazy", "cached")},
    "--partitions": _NUMBER,
    "--keep-sequential-samples": _SWITCH,
}
_HIDDEN_FLAGS = TOKENIZER_FLAGS | IDLE_FLAGS | _OTHER_FLAGS

_SHARED = {
    "--input", "--output-prefix", "--workers", "--log-interval", "--append-eod", "--tokenizer-type", "--vocab-file",
    "--merge-file",
}  # fmt: skip
NEOX = _SHARED | {"--jsonl-keys", "--num-docs", "--ftfy", "--dataset-impl"}
_RETIRED = {
    "--tiktoken-special-tokens", "--legacy-tokenizer", "--tokenizer-hf-use-fast",
    "--tokenizer-hf-include-special-tokens", "--chunk-size", "--dataset-impl",
}  # fmt: skip
MEGATRON = (
    _SHARED
    | {"--json-keys", "--split-sentences", "--keep-newlines", "--lang"}
    | ({flag for spellings in _HIDDEN_FLAGS for flag in spellings.split()} - NEOX - _RETIRED)
)
ANY_MEGATRON = MEGATRON | _RETIRED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sentences").add_argument
    add("--split-sentences", action="store_true", help="one sequence for each sentence, in <prefix>_<key>_sentence")
    add("--lang", help="a name or a code, such as german or de (default: english)")
    add("--keep-newlines", **_SWITCH, help="keep the white space after each sentence")

    add = parser.add_argument_group(
        "commands written for Megatron-LM or GPT-NeoX",
        "The flags of both preprocess_data.py scripts are accepted; see docs/migrating.md.",
    ).add_argument
    add(
        "--tokenizer-type",
        choices=dict.fromkeys(MEGATRON_TYPES + NEOX_TYPES),
        metavar="TYPE",
        help="as in those scripts; selects their rules, such as no EOD without --append-eod",
    )
    add("--compat", choices=("megatron", "neox"), help="whose rules to follow (default: told from the command)")
    for spellings, settings in _HIDDEN_FLAGS.items():
        if spellings != "--chat-template":  # It is among the flags for conversations.
            add(*spellings.split(), **settings, help=argparse.SUPPRESS)

    # argparse has no hook for this, and would resolve short forms among our flags too.
    parse = parser.parse_known_args
    parser.parse_known_args = lambda words, namespace: parse(_spelled_out(words), namespace)  # type: ignore[method-assign,assignment]


def given(args: argparse.Namespace, flags: Collection[str]) -> dict[str, Any]:
    """The values of those of the flags that the command has."""
    values = {flag: getattr(args, flag[2:].replace("-", "_")) for flag in (each.split()[0] for each in flags)}
    return {flag: value for flag, value in values.items() if value is not None}


def typed_flags(words: Sequence[str]) -> list[str]:
    return [word.partition("=")[0] for word in words if word.startswith("--")]


def meaning(flag: str, script: Collection[str]) -> str | None:
    """The flag that a script's own parser would take this one for."""
    matches = [flag] if flag in script else [known for known in script if known.startswith(flag)]
    return matches[0] if len(matches) == 1 else None


def _spelled_out(words: Sequence[str]) -> list[str]:
    """A script's command with its short forms in full, such as --vocab for --vocab-file. Any other is left alone."""
    options = {}
    for place, (word, following) in enumerate(zip(words, [*words[1:], "--"], strict=False)):
        flag, equals, attached = word.partition("=")
        if flag.startswith("--") and len(flag) > 2:
            options[place] = flag, attached if equals else None if following.startswith("--") else following
    types = [
        value
        for flag, value in options.values()
        if "--tokenizer-type".startswith(flag) and value in MEGATRON_TYPES + NEOX_TYPES
    ]
    spelled = list(words)
    for place, (flag, value) in options.items():
        if flag == "--chat" and value not in (None, "-h"):  # Ours takes no value, so this is Megatron-LM's.
            spelled[place] = "--chat-template" + words[place][len(flag) :]
    if not types:
        return spelled
    scripts = (MEGATRON, ANY_MEGATRON, NEOX) if types[-1] in MEGATRON_TYPES else (NEOX,)
    for place, (flag, value) in options.items():
        if flag == "--pad" and all(meaning(other, ANY_MEGATRON) for other, _ in options.values()) and len(scripts) > 1:
            raise UsageError(
                "--pad pads sequences here, and is short for --padded-vocab-size in Megatron-LM. "
                "Write --padded-vocab-size in full, or give --max-length too."
            )
        ours = flag == "--pad" or (flag == "--split" and value) or (flag == "--tokenizer" and value not in types)
        ours = ours or flag == "--chat"
        full = next(filter(None, (meaning(flag, script) for script in scripts)), None)
        if full and not ours:
            spelled[place] = full + words[place][len(flag) :]
    return spelled
