"""The flags that name and describe input, for every command that reads a corpus."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from databundle.base.errors import UsageError

if TYPE_CHECKING:
    from databundle.tables.bundle import DataBundle

_NAMED_SPLIT = re.compile(r"([\w-]+)=(.+)", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "0": "\0", "\\": "\\"}
_OPTIONS = (
    "format",
    "json_keys",
    "delimiter",
    "encoding",
    "split_docs",
    "doc_separator",
    "on_error",
    "max_errors",
    "include",
    "exclude",
    "headers",
    "escape",
    "records_key",
    "limit",
)


def add_input_arguments(parser: argparse.ArgumentParser, main: argparse._ArgumentGroup | None = None) -> None:
    """`main` is a group that --help shows first, for --input itself."""
    group = parser.add_argument_group("reading the input")
    (main or group).add_argument(
        "--input",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="files, folders, globs, URLs or hf:NAME[:CONFIG]; SPLIT=PATH names a split, as in valid=held_out.jsonl",
    )
    globs: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "GLOB"}
    group.add_argument("--include", **globs, help="in folders and archives, read only the files that match")
    group.add_argument("--exclude", **globs, help="leave out the files that match")
    group.add_argument("--limit", metavar="N", help="read only the first N documents of each split, such as 10k")
    group.add_argument(
        "--format",
        help="jsonl, json, text, csv, tsv, rawtsv, parquet, arrow, dat, zip or tar, with .gz, .zst, .bz2 or .xz "
        "if the name does not show it (default: by extension)",
    )
    group.add_argument(
        "--json-keys",
        "--jsonl-keys",
        nargs="+",
        default=["text"],
        metavar="KEY",
        help="the keys or columns that hold text; a.b reaches into objects (default: text)",
    )
    group.add_argument("--delimiter", type=_delimiter, metavar="CHAR", help=r"between CSV cells, such as ';' or '\t'")
    group.add_argument("--headers", nargs="+", metavar="NAME", help="the columns of a file that does not name them")
    group.add_argument("--escape", choices=["double", "backslash"], help="how a CSV cell holds a quote")
    group.add_argument("--records-key", metavar="KEY", help="where in a JSON object the records are")
    group.add_argument("--encoding", default="utf-8", help="of text, JSON and CSV (default: utf-8)")
    group.add_argument(
        "--split-docs", choices=["line", "paragraph"], help="make several documents of a text file (default: one)"
    )
    group.add_argument(
        "--doc-separator", type=_unescaped, metavar="STRING", help=r"cut text files at this string; \n is a line end"
    )
    group = parser.add_argument_group("bad records")
    group.add_argument(
        "--on-error", choices=["stop", "skip"], default="stop", help="skip counts and lists them (default: stop)"
    )
    group.add_argument("--max-errors", type=int, metavar="N", help="how many may be skipped (default: 1000)")


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[0]), text)


def _delimiter(text: str) -> str:
    return "\t" if text.lower() == "tab" else _unescaped(text)


def load_input(args: argparse.Namespace, paths: Any = None, **load_options: Any) -> DataBundle:
    """Load what the flags name. `paths` stands in for --input, and `load_options` override the other flags."""
    from databundle.loaders import load

    options = {name: getattr(args, name) for name in _OPTIONS} | load_options
    return load(_splits(args.input) if paths is None else paths, **options)


def _splits(values: Sequence[str] | None) -> list[str] | dict[str, list[str]]:
    if not values:
        raise UsageError("Name the corpus with --input.")
    splits: dict[str, list[str]] = {}
    any_named = False
    for value in values:
        # Folders such as lang=en are common, so a path that exists is taken as it is.
        named = None if os.path.lexists(re.split("[/,]", value)[0]) else _NAMED_SPLIT.fullmatch(value)
        splits.setdefault(named[1] if named else "train", []).append(named[2] if named else value)
        any_named |= bool(named)
    return splits if any_named else splits["train"]


def default_prefix(args: argparse.Namespace) -> str:
    """A name for the output, from the first input: `enwik8` for data/enwik8.jsonl.zst."""
    from databundle.loaders.conventions import without_extensions
    from databundle.loaders.discovery import CC100_NAME, addresses
    from databundle.loaders.files import base_name, is_web
    from databundle.loaders.huggingface import PREFIX, is_dataset_name

    splits = _splits(args.input)
    first = (next(iter(splits.values())) if isinstance(splits, dict) else splits)[0]
    if CC100_NAME.fullmatch(first):
        return first
    address = addresses(first)[0]
    if is_dataset_name(address):
        name = base_name(address.removeprefix(PREFIX)).replace(":", "_")
    elif is_web(address) or os.path.lexists(address):
        name = base_name(address)
    else:  # Of a glob, the part before its first wildcard: shard for shard-*.gz, and data for data/*.gz.
        name = base_name(re.split(r"[*?]|\[(?!.\])", address)[0].rstrip("-_./")).rpartition("@")[2]
    return re.sub(r"[^\w.+-]+", "_", without_extensions(name)).strip("._-") or "corpus"
