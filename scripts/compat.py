"""Translates command lines written for Megatron-LM's and GPT-NeoX's preprocess_data.py."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from databundle.base.errors import UsageError
from databundle.base.terminal import log
from databundle.scripts import compat_flags as flags

if TYPE_CHECKING:
    from databundle.pipes.pipe import Pipe
    from databundle.tokenizers import Tokenizer

add_arguments = flags.add_arguments

_NAMES = {"megatron": "Megatron-LM", "neox": "GPT-NeoX"}


@dataclass(frozen=True)
class Conventions:
    """Where a script's rules differ from ours. The defaults change nothing."""

    tokenizer: Tokenizer | None = None
    load_options: dict[str, Any] = field(default_factory=dict)
    tokenize_options: dict[str, Any] = field(default_factory=dict)
    text_pipes: Callable[[str], list[Pipe]] = lambda key: []  # Between FixText and Tokenize.


def translate(args: argparse.Namespace) -> Conventions:
    """May also change `args`."""
    _refuse_contradictions(args)
    _give_notices(args)
    tokenizer = None
    load_options: dict[str, Any] = {}
    tokenize_options: dict[str, Any] = {}
    if args.input and (args.tokenizer_type or args.compat):
        script = args.compat or _choose_script(args)
        if not args.append_eod and not args.no_append_eod:
            log.warning("Documents get no EOD: as in %s, that needs --append-eod.", _NAMES[script])
            args.no_append_eod = True
        load_options = {"conventions": "neox"} if script == "neox" else {"format": args.format or _format(args.input)}
        tokenize_options = {"empty_documents": script, "always_append_eod": True}
        if args.tokenizer_type:
            from databundle.scripts.compat_tokenizers import build_tokenizer

            tokenizer = build_tokenizer(args)

    return Conventions(tokenizer, load_options, tokenize_options, partial(_text_pipes, args))


def _text_pipes(args: argparse.Namespace, key: str) -> list[Pipe]:
    from databundle.pipes.deal import Deal
    from databundle.pipes.split_sentences import SplitSentences

    pipes: list[Pipe] = [Deal(args.partitions)] if _deals(args) and key == args.json_keys[0] else []
    if args.split_sentences:
        pipes.append(SplitSentences(args.lang or "english", keep_whitespace=bool(args.keep_newlines), field_name=key))
    return pipes


def _deals(args: argparse.Namespace) -> bool:
    return (args.partitions or 1) > 1 and not args.keep_sequential_samples


def _refuse_contradictions(args: argparse.Namespace) -> None:
    from databundle.loaders.formats.megatron import files_of_text, is_shards

    follows_script = args.tokenizer_type or args.compat
    untyped = ", ".join(() if args.tokenizer_type else flags.given(args, flags.TOKENIZER_FLAGS))
    contradictions = {
        f"{untyped} needs --tokenizer-type. Or name the tokenizer with --tokenizer alone.": untyped,
        "Give --tokenizer or --tokenizer-type, not both.": args.tokenizer_type and args.tokenizer,
        f"--dataset-impl {args.dataset_impl} is an older format that is not written. Use mmap.": (
            args.dataset_impl in ("lazy", "cached")
        ),
        f"--partitions must be 1 or more, not {args.partitions}.": args.partitions is not None and args.partitions < 1,
        "With --tokenizer-type or --compat, --eod-token needs --append-eod.": (
            follows_script and args.eod_token is not None and not args.append_eod
        ),
        "The scripts read only the last --input, and databundle reads all. Give one, with all the paths to read.": (
            follows_script and flags.typed_flags(args.argv).count("--input") > 1
        ),
        "The input is shards, which are tokenized already. Drop the flags that act on text.": (
            (follows_script or args.split_sentences or _deals(args))
            and args.input
            and (args.format == "megatron" or (args.format is None and is_shards(args.input[0])))
            and not files_of_text(args.input[0])
        ),
    }
    for message, applies in contradictions.items():
        if applies:
            raise UsageError(message)


def _give_notices(args: argparse.Namespace) -> None:
    if args.tokenizer_type and "--tokenizer" in flags.typed_flags(args.argv):
        log.warning(
            "--tokenizer %s is read as --tokenizer-type, which it is short for in the scripts.", args.tokenizer_type
        )
    if idle := flags.given(args, [flag for flag in flags.IDLE_FLAGS if not (args.chat and flag == "--chat-template")]):
        log.info("Not needed here, and without effect on the output: %s.", ", ".join(idle))
    if not args.split_sentences and (idle := flags.given(args, ["--lang", "--keep-newlines"])):
        log.warning("No effect without --split-sentences: %s.", ", ".join(idle))
    if args.split_sentences:
        log.info("Sentences are found by sentencex. Megatron-LM uses NLTK's punkt, which ends some elsewhere.")
    if _deals(args):
        log.info("--partitions only sets the order: documents are dealt in turn into %d parts.", args.partitions)
    elif idle := flags.given(args, ["--partitions", "--keep-sequential-samples"]):
        log.info("Not needed here, as documents keep their order: %s.", ", ".join(idle))


def _choose_script(args: argparse.Namespace) -> str:
    script, reason = _evidence(args)
    other = "neox" if script == "megatron" else "megatron"
    log.info("Following the rules of %s, as %s. --compat %s overrides that.", _NAMES[script], reason, other)
    return script


def _evidence(args: argparse.Namespace) -> tuple[str, str]:
    """The script that the command was written for, and what shows it."""
    kind, typed = args.tokenizer_type, flags.typed_flags(args.argv)
    if (kind in flags.MEGATRON_TYPES) != (kind in flags.NEOX_TYPES):
        return "neox" if kind in flags.NEOX_TYPES else "megatron", f"{kind} is its type"
    only_megatron = [f for f in typed if flags.meaning(f, flags.ANY_MEGATRON) and not flags.meaning(f, flags.NEOX)]
    only_neox = [f for f in typed if flags.meaning(f, flags.NEOX) and not flags.meaning(f, flags.MEGATRON)]
    if only_megatron:
        return "megatron", f"{only_megatron[0]} is its flag"
    # Early releases of Megatron-LM had --dataset-impl, took --vocab for --vocab-file, and did not need --workers.
    if args.input[0].endswith(".json") and set(only_neox) <= {"--dataset-impl", "--vocab"}:
        return "megatron", "GPT-NeoX reads no .json file"
    if only_neox:
        return "neox", f"{only_neox[0]} is its flag"
    if args.workers is None:
        return "neox", "Megatron-LM requires --workers"
    if not _starts_with_an_object(args.input[0]):
        return "neox", "Megatron-LM reads only one file of JSON objects"
    return "megatron", "the command fits both scripts"


def _starts_with_an_object(path: str) -> bool:
    if not os.path.isfile(path):
        return path.endswith(".jsonl") and "," not in path
    with open(path, "rb") as file:
        return file.read(4096).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")


def _format(inputs: list[str]) -> str | None:
    """To Megatron-LM any file is JSON Lines. A name that shows a format of records is believed all the same."""
    from databundle.loaders.conventions import Conventions as Names
    from databundle.loaders.formats.text import PLAIN_TEXT
    from databundle.loaders.huggingface import is_dataset_name

    if any(os.path.isdir(path) or is_dataset_name(path) for path in inputs):
        return None
    kinds = [Names().kind(path, None) for path in inputs]
    return "jsonl" if all(kind is None or kind.format == PLAIN_TEXT for kind in kinds) else None
