"""The flags that choose a tokenizer and shape its sequences, and the pipes that they stand for."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from databundle.base.errors import UsageError

if TYPE_CHECKING:
    from databundle.pipes.pipe import Pipe
    from databundle.tokenizers import Tokenizer

TOKENIZER_HELP = "20B, gpt2, byte, a Hub name, a folder, a tokenizer's file, tiktoken:NAME or ids:SIZE"


def _token(text: str) -> str | int:
    return int(text) if text.isascii() and text.isdigit() else text


def add_tokenizer_arguments(parser: argparse.ArgumentParser, main: argparse._ArgumentGroup | None = None) -> None:
    """`main` is a group that --help shows first, for --tokenizer itself."""
    group = parser.add_argument_group("tokenizing")
    (main or group).add_argument("--tokenizer", metavar="NAME", help=TOKENIZER_HELP)
    add = group.add_argument
    add("--engine", choices=("auto", "reference"), default="auto", help="reference turns the fast engine off")
    add("--add-bos", action="store_true", help="start each sequence with BOS, unless the tokenizer does")
    add("--no-special-tokens", action="store_true", help="leave out what the tokenizer adds, such as [CLS] and [SEP]")
    add(
        "--special-strings",
        choices=("match", "text", "error"),
        help="text that spells a special token becomes that token (the default), stays text, or stops the run",
    )
    add("--append-eod", action="store_true", help="end each document with EOD (the default, but for --chat)")
    add("--no-append-eod", action="store_true", help="add no EOD")
    add(
        "--eod-token",
        type=_token,
        metavar="TOKEN",
        help="a token or an id (default: EOS, else SEP, else <|endoftext|>)",
    )

    add = parser.add_argument_group("length of each sequence").add_argument
    add("--max-length", type=int, metavar="N", help="cut longer sequences; N includes EOD and other special tokens")
    add("--truncate", choices=("head", "tail", "both"), help="the part to keep (default: head)")
    add("--pad", type=int, nargs="?", const=True, metavar="N", help="pad to N tokens (default: --max-length)")
    add("--pad-to-multiple-of", type=int, metavar="N", help="pad to the next multiple of N instead")
    add("--pad-side", choices=("right", "left"), help="where the padding goes (default: right)")
    add("--pad-token", type=_token, metavar="TOKEN", help="a token or an id (default: the tokenizer's, else EOD)")


def token_pipes(
    args: argparse.Namespace,
    tokenizer: Tokenizer,
    field_name: str,
    new_field_name: str,
    filters: Sequence[Pipe] = (),
    **tokenize_options: Any,
) -> Pipe:
    """Tokenize, then `filters`, then what the flags ask of AppendEOD, Truncate and Pad.

    `tokenize_options` override the flags. Among them, `always_append_eod` is AppendEOD's `always`.
    """
    from databundle.pipes.tokenize import Tokenize

    always = tokenize_options.pop("always_append_eod", False)
    shaping = shaping_pipes(args, new_field_name, append_eod=not args.no_append_eod, always=always)
    options = {
        "engine": args.engine,
        "add_bos": args.add_bos,
        "special_tokens": not args.no_special_tokens,
        "special_strings": args.special_strings or "match",
    }
    pipe: Pipe = Tokenize(tokenizer, field_name=field_name, new_field_name=new_field_name, **options | tokenize_options)
    for following in (*filters, *shaping):
        pipe |= following
    return pipe


def shaping_pipes(args: argparse.Namespace, field_name: str, *, append_eod: bool, always: bool = False) -> list[Pipe]:
    """The pipes that act on ids."""
    from databundle.pipes import AppendEOD, Pad, Truncate

    _refuse_contradictions(args)
    pipes: list[Pipe] = [AppendEOD(args.eod_token, field_name=field_name, always=always)] if append_eod else []
    if args.max_length is not None:
        pipes.append(Truncate(args.max_length, args.truncate or "head", field_name=field_name))
    if pads(args):
        length, multiple, side = (
            None if args.pad is True else args.pad,
            args.pad_to_multiple_of,
            args.pad_side or "right",
        )
        pipes.append(Pad(length, multiple_of=multiple, side=side, pad_token=args.pad_token, field_name=field_name))
    return pipes


def flags_for_tokens(args: argparse.Namespace) -> list[str]:
    """Those that were given, and have no meaning without a tokenizer."""
    names = "add_bos no_special_tokens special_strings append_eod eod_token max_length truncate min_length pack"
    names += " pad pad_to_multiple_of pad_side pad_token"
    given = (name for name in names.split() if (value := getattr(args, name)) is not None and value is not False)
    return [f"--{name.replace('_', '-')}" for name in given]


def pads(args: argparse.Namespace) -> bool:
    return args.pad is not None or args.pad_to_multiple_of is not None


def _refuse_contradictions(args: argparse.Namespace) -> None:
    limit, multiple, length = args.max_length, args.pad_to_multiple_of, None if args.pad is True else args.pad
    for flag, value in (("--max-length", limit), ("--pad", length), ("--pad-to-multiple-of", multiple)):
        if value is not None and value < 1:
            raise UsageError(f"{flag} must be 1 or more, not {value}.")
    contradictions = {
        "Give --append-eod or --no-append-eod, not both.": args.append_eod and args.no_append_eod,
        "--eod-token has no use with --no-append-eod.": args.eod_token is not None and args.no_append_eod,
        "--truncate needs --max-length.": args.truncate and not limit,
        "--pad needs a length: give it one, or --max-length, or --pad-to-multiple-of.": (
            args.pad is True and not limit and not multiple
        ),
        "Give --pad a length or use --pad-to-multiple-of, not both.": length and multiple,
        f"--pad {length} must equal --max-length {limit}, or be given no length.": length and limit and length != limit,
        f"Padding to a multiple of {multiple} would exceed --max-length {limit}.": multiple
        and limit
        and limit % multiple,
        "--pad-side needs --pad.": args.pad_side and not pads(args),
        "--pad-token needs --pad or --pack.": (
            args.pad_token is not None and not pads(args) and not getattr(args, "pack", None)
        ),
    }
    for message, applies in contradictions.items():
        if applies:
            raise UsageError(message)
