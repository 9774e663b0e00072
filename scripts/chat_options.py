"""The flags for conversations, and the pipes that they stand for."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from databundle.base.errors import UsageError
from databundle.base.terminal import log
from databundle.scripts import compat_flags
from databundle.scripts.tokenizer_options import shaping_pipes

if TYPE_CHECKING:
    from databundle.pipes import Pipe
    from databundle.tokenizers import Tokenizer


def add_chat_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("conversations").add_argument
    add("--chat", action="store_true", help="read messages, ShareGPT, Alpaca or prompt/completion; write labels too")
    add(
        "--chat-template", metavar="TEMPLATE", help="a Jinja file, or one of the tokenizer's by name (default: its own)"
    )
    add("--train-on", choices=("assistant", "last", "all"), help="the turns that are learned (default: assistant)")
    add("--chat-date", metavar="YYYY-MM-DD", help="for a template that writes the date (default: the run's first day)")


def check_chat_flags(args: argparse.Namespace) -> None:
    if not args.chat:
        for flag in compat_flags.given(args, ["--train-on", "--chat-date"]):
            raise UsageError(f"{flag} needs --chat, with no value after it.")
        if args.chat_template is not None and not args.tokenizer_type:
            log.warning("--chat-template is used only with --chat, with no value after it.")
        return
    contradictions = {
        "The scripts of Megatron-LM and GPT-NeoX have other rules than --chat. Name the tokenizer with --tokenizer, "
        "and leave out --tokenizer-type and --compat.": args.tokenizer_type or args.compat,
        "A conversation stays whole. Leave out --split-sentences.": args.split_sentences,
        "With --chat, the template writes the special tokens. Leave out --add-bos and --no-special-tokens.": (
            args.add_bos or args.no_special_tokens
        ),
        "With --chat, --eod-token needs --append-eod.": args.eod_token is not None and not args.append_eod,
    }
    for message, applies in contradictions.items():
        if applies:
            raise UsageError(message)


def chat_pipes(args: argparse.Namespace, tokenizer: Tokenizer, ids: str, filters: Sequence[Pipe]) -> list[Pipe]:
    """TokenizeChat, then `filters`, then what the flags ask of AppendEOD, Truncate and Pad."""
    from databundle.pipes import TokenizeChat

    tokenize = TokenizeChat(
        tokenizer,
        chat_template=args.chat_template,
        train_on=args.train_on or "assistant",
        special_strings=args.special_strings or "match",
        date=args.chat_date,
        engine=args.engine,
        new_field_name=ids,
    )
    return [tokenize, *filters, *shaping_pipes(args, ids, append_eod=args.append_eod)]
