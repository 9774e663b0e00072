"""Show a tokenizer's size and special ids, its whole vocabulary, or the tokens of a text.

examples:
  databundle vocab 20B
  databundle vocab gpt2 --dump json > vocabulary.json
  databundle vocab gpt2 --text "Hello, world"
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING

from databundle.base.errors import UsageError
from databundle.base.terminal import printable
from databundle.scripts.tokenizer_options import TOKENIZER_HELP

if TYPE_CHECKING:
    from databundle.tokenizers import Tokenizer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tokenizer", help=TOKENIZER_HELP)
    shown = parser.add_mutually_exclusive_group().add_argument
    shown("--dump", nargs="?", const="text", choices=("text", "json"), help="print every id and its piece")
    shown("--text", help="print the ids of this text, each beside its piece")
    add = parser.add_argument_group("padded size, as the trainer sizes its embedding").add_argument
    add("--make-vocab-size-divisible-by", type=int, default=128, metavar="N", help="default: %(default)s")
    add("--model-parallel-size", type=int, default=1, metavar="N", help="default: %(default)s")


def run(args: argparse.Namespace) -> None:
    from databundle.tokenizers import load_tokenizer

    if min(args.make_vocab_size_divisible_by, args.model_parallel_size) < 1:
        raise UsageError("--make-vocab-size-divisible-by and --model-parallel-size must be 1 or more.")
    tokenizer = load_tokenizer(args.tokenizer)
    used = (token_id for token_id in range(tokenizer.size) if tokenizer.id_to_token(token_id) is not None)
    if args.text is not None:
        _print_pieces(tokenizer, tokenizer.encode(args.text))
    elif args.dump == "text":
        _print_pieces(tokenizer, used)
    elif args.dump == "json":
        print("[\n" + ",\n".join(_json_entry(tokenizer, token_id) for token_id in used) + "\n]")
    else:
        _print_summary(tokenizer, args.make_vocab_size_divisible_by * args.model_parallel_size)


def _print_summary(tokenizer: Tokenizer, multiple: int) -> None:
    from databundle.arrays.ids import id_dtype
    from databundle.tokenizers.tokenizer import ROLES

    def named(*ids: int) -> str:
        return ", ".join(f"{token_id} {_quoted(tokenizer.piece(token_id))}" for token_id in ids)

    facts = {
        "tokenizer": tokenizer.name,
        "size": tokenizer.size,
        "padded size": f"{tokenizer.size + -tokenizer.size % multiple} (a multiple of {multiple})",
        "dtype": id_dtype(tokenizer.size).name,
    }
    for role in ROLES:
        token_id = getattr(tokenizer, f"{role}_id")
        facts[role.upper()] = "none" if token_id is None else named(token_id)
    facts["before text"], facts["after text"] = (named(*ids) or "nothing" for ids in tokenizer.template)
    for label, value in facts.items():
        print(printable(f"{label:<13}{value}"))


def _print_pieces(tokenizer: Tokenizer, ids: Iterable[int]) -> None:
    width = len(str(tokenizer.size - 1))
    for token_id in ids:
        print(f"{token_id:>{width}}  {_quoted(tokenizer.piece(token_id))}")


def _quoted(piece: bytes) -> str:
    """On one line, with spaces visible, and a part of a character as its bytes."""

    def escaped(character: str) -> str:
        if "\udc80" <= character <= "\udcff":
            return f"\\x{ord(character) & 0xFF:02x}"
        if "\x80" <= character <= "\xff" and not character.isprintable():
            return f"\\u{ord(character):04x}"  # Not to be taken for a byte.
        return '\\"' if character == '"' else repr(character)[1:-1]

    return '"' + "".join(map(escaped, piece.decode(errors="surrogateescape"))) + '"'


def _json_entry(tokenizer: Tokenizer, token_id: int) -> str:
    piece = tokenizer.piece(token_id)
    text = piece.decode(errors="replace")
    entry = {"id": token_id, "token": tokenizer.id_to_token(token_id), "text": text, "bytes": piece.hex()}
    line = json.dumps(entry, ensure_ascii=False)
    return line if line.isprintable() else json.dumps(entry)
