"""The rows of a comparison as text: for a terminal, a document, a spreadsheet or a script."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from databundle.analysis import figures
from databundle.base.terminal import counted, printable

Row = dict[str, Any]
Columns = dict[str, tuple[str, Callable[[Any], str]]]

_MAIN: Columns = {
    "vocab_size": ("vocab", figures.count),
    "n_tokens": ("tokens", figures.count),
    "n_bytes/n_tokens": ("bytes/token", figures.ratio),
    "n_chars/n_tokens": ("chars/token", figures.ratio),
    "nsl": ("NSL", figures.ratio),
    "unknown_share": ("unknown", figures.share),
    "unchanged_share": ("unchanged", figures.share),
    "shard_bytes": ("shards", figures.size),
}
_OTHER_UNITS: Columns = {
    "n_tokens/n_bytes": ("tokens/byte", figures.ratio),
    "n_tokens/n_chars": ("tokens/char", figures.ratio),
    "g_bytes/b_tokens": ("GiB/1e9 tokens", figures.ratio),
    "t_bytes/t_tokens": ("TiB/1e12 tokens", figures.ratio),
    "b_tokens/g_bytes": ("1e9 tokens/GiB", figures.ratio),
}
_SIZES: Columns = {"n_bytes": ("bytes", figures.count), "n_chars": ("characters", figures.count)}
_LABELS = ("corpus", "tokenizer", "baseline")


def one_line(label: str) -> str:
    return printable(label).replace("\n", "\\n").replace("\t", "\\t")


def by_corpus(rows: Sequence[Row]) -> dict[str, list[Row]]:
    return {corpus: list(group) for corpus, group in groupby(rows, itemgetter("corpus"))}


def special_tokens_note(rows: Sequence[Row]) -> str:
    if rows[0]["special_tokens"]:
        return "Counted with the special tokens that each tokenizer adds."
    return "Counted without special tokens."


def _notes(rows: Sequence[Row], escape: Callable[[str], str]) -> list[str]:
    notes = [
        special_tokens_note(rows),
        f"NSL: tokens as a multiple of those of {escape(rows[0]['baseline'])}; lower is better.",
        "Unchanged: the documents that decode back to the same text.",
        "Shards: the .bin and .idx of a plain run, which adds special tokens and EOD.",
    ]
    sizes = {row["sample_size"] for row in rows if row["estimate"]}
    return notes + [f"~ marks an estimate, from a sample of {counted(size, 'document')}." for size in sizes]


def _cells(row: Row, columns: Columns) -> Iterator[str]:
    for name, (_, show) in columns.items():
        yield "~" * (row["estimate"] and name != "vocab_size") + show(row[name])


def _aligned(rows: Sequence[Row], columns: Columns, heading: Callable[[Row], str]) -> Iterator[str]:
    header = ["tokenizer", *(title for title, _ in columns.values())]
    lines = [header, *(["  " + one_line(row["tokenizer"]), *_cells(row, columns)] for row in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    top, *texts = ("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines)
    yield top
    for number, (row, text) in enumerate(zip(rows, texts, strict=True)):
        if not number or row["corpus"] != rows[number - 1]["corpus"]:
            yield heading(row)
        yield text


def _heading(row: Row) -> str:
    nouns = {"n_documents": "document", "n_bytes": "byte", "n_chars": "character"}
    sizes = ("~" * row["estimate"] + counted(row[name], noun) for name, noun in nouns.items())
    return f"{one_line(row['corpus'])}{' (estimate)' * row['estimate']}: {', '.join(sizes)}"


def _table(rows: Sequence[Row]) -> str:
    other_units = _aligned(rows, _OTHER_UNITS, lambda row: one_line(row["corpus"]))
    return "\n".join([*_aligned(rows, _MAIN, _heading), "", *other_units, "", *_notes(rows, one_line)])


def _markdown(rows: Sequence[Row]) -> str:
    def escape(label: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", one_line(label))

    columns = _SIZES | _MAIN | _OTHER_UNITS
    lines = [
        ["corpus", "tokenizer", *(title for title, _ in columns.values())],
        [":--", ":--", *["--:"] * len(columns)],
        *([escape(row["corpus"]), escape(row["tokenizer"]), *_cells(row, columns)] for row in rows),
    ]
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", " ".join(_notes(rows, escape))])


def _csv(rows: Sequence[Row]) -> str:
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    for row in rows:  # A spreadsheet would run a label that starts like a formula.
        writer.writerow(row | {name: re.sub(r"^(?=\s*[=+\-@])", "'", one_line(row[name])) for name in _LABELS})
    return out.getvalue().removesuffix("\n")


FORMATS: dict[str, Callable[[Sequence[Row]], str]] = {
    "table": _table,
    "markdown": _markdown,
    "csv": _csv,
    "json": lambda rows: json.dumps(rows, indent=1),
}
