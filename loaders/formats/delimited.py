"""CSV and TSV. Every cell is the text that the file has, whatever it looks like."""

import csv
import io
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

from databundle.arrays.batch import Batch
from databundle.base.errors import InputError
from databundle.base.settings import batch_bytes
from databundle.loaders import limits
from databundle.loaders.blocks import MARK_INVALID
from databundle.loaders.cutting import Entry, Format, Options, Piece, grouped
from databundle.loaders.records import Refused, RowBuilder, find_column, invalid_bytes, missing

_LIMIT_SHARE = 4  # The csv module holds four bytes for each character of a cell.
_USUAL_DELIMITERS = ",\t;|"
_ROW_OVERHEAD = 64


class _Lines:
    """The lines of an entry. It knows where the row that is being read began, and how large it is."""

    def __init__(self, entry: Entry) -> None:
        errors = "surrogateescape" if entry.options.is_utf8 else MARK_INVALID
        self._text = io.TextIOWrapper(entry.stream, entry.options.encoding, errors, newline="")
        self._entry = entry
        self.count = 0
        self.start_row()

    def start_row(self) -> None:
        self.first, self.size = self.count + 1, 0
        self.refusal: Refused | None = None

    def __iter__(self) -> Iterator[str]:
        limit = limits.MAX_RECORD_BYTES // _LIMIT_SHARE
        while line := self._text.readline(limit + 1):
            self.count += 1
            self.size += len(line)
            if self.size > limit:
                place = self._entry.source.place(self.first)
                limits.check_record_size(self.size, place, "Is a closing quote missing?", _LIMIT_SHARE)
            if not line.isascii() and self.refusal is None:
                self._check(line)
            yield line.removeprefix("\ufeff") if self.count == 1 else line

    def _check(self, line: str) -> None:
        try:
            line.encode(errors="surrogateescape").decode()
        except UnicodeDecodeError as error:
            self.refusal = invalid_bytes(error, self._entry.options)

    def skip_empty(self, delimiters: str) -> str:
        """The first line that has more than space and delimiters."""
        for line in self:
            if line.strip(" \r\n" + delimiters):
                return line
            self.start_row()
        return ""

    def release(self) -> None:
        self._text.detach()  # Otherwise it would close a stream that is not its own.


def _cut(usual: str, quoting: Any, entry: Entry) -> Iterator[Piece]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_RECORD_BYTES))
    lines = _Lines(entry)
    try:
        for rows in grouped(_rows(lines, usual, quoting, entry), lambda row: row[2], batch_bytes()):
            yield Piece(_parse, entry.source, rows, sum(row[2] for row in rows))
    finally:
        lines.release()


def _rows(lines: _Lines, usual: str, quoting: Any, entry: Entry) -> Iterator[tuple[int, Any, int]]:
    """The line, the record and the size of each row."""
    options = entry.options
    delimiter = options.delimiter
    first = lines.skip_empty(delimiter or _USUAL_DELIMITERS)
    if first.startswith("sep=") and len(first.rstrip("\r\n")) == 5 and first[4] != '"':  # Excel's own hint.
        lines.start_row()
        delimiter = delimiter or first[4]
        first = lines.skip_empty(delimiter)
    delimiter = delimiter or _delimiter(first, usual, options)
    # A header typed as "id, text" shows that the space belongs to the delimiter, and not to the cells.
    padded = not options.headers and 0 < first.count(delimiter) == first.count(delimiter + " ") and delimiter != " "
    reader = csv.reader(
        chain([first], lines), delimiter=delimiter, quoting=quoting, skipinitialspace=padded, strict=True
    )
    header = list(options.headers or ())
    wanted = _wanted(header, entry, 0) if header else {}
    while True:
        record: Any = None
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            record = _bad_quotes(error, delimiter, entry, lines)
        record = lines.refusal or record
        if record and not header:
            raise InputError(f"{entry.source.place(lines.first)}: {record.args[1]}")
        # In a table of one column, "" or spaces are a document, and only an empty line is an empty row.
        if record is None and (any(map(str.strip, cells)) or len(cells) == len(header) == 1):
            if header:
                record = _record(cells, header, wanted, options)
            else:
                header, wanted = cells, _wanted(cells, entry, lines.first)
        if record is not None:
            yield lines.first, record, lines.size + _ROW_OVERHEAD
        lines.start_row()


def _delimiter(line: str, usual: str, options: Options) -> str:
    """The format's own, unless only another one finds the wanted columns in the header."""
    for delimiter in usual + _USUAL_DELIMITERS:
        cells = next(csv.reader([line], delimiter=delimiter), [])
        if options.headers or not options.required:
            if len(cells) > 1 and len(cells) == len(options.headers or cells):
                return delimiter
        elif all(find_column(key, cells) for key in options.required):
            return delimiter
    return usual


def _bad_quotes(error: csv.Error, delimiter: str, entry: Entry, lines: _Lines) -> Refused:
    remedy = "If quotes are ordinary characters in this file, pass --format rawtsv"
    remedy += "." if delimiter == "\t" else f" --delimiter {delimiter!r}."
    if "end of data" in str(error) or lines.count > lines.first:  # Skipping would lose the rows that it swallowed.
        place = entry.source.place(lines.first)
        raise InputError(f"{place}: a quote is never closed properly, or the file is cut short. {remedy}")
    return Refused("bad CSV", f"A quoted cell goes on after its closing quote; quotes inside must be doubled. {remedy}")


def _wanted(header: Sequence[str], entry: Entry, line: int) -> dict[str, int]:
    """The position of each column that is read."""
    options, place, wanted = entry.options, entry.source.place(line), {}
    for key in options.required:
        if not (found := find_column(key, header)):
            hint = "The first row must name the columns, and --delimiter names what lies between them."
            raise InputError(f"{place}: {missing(key, header, 'column', options)} {hint}")
        if len(found) > 1:
            raise InputError(f"{place}: {len(found)} columns are called {key!r}. Rename all but one.")
        wanted[key] = found[0]
    for number, name in enumerate(header if options.all_columns else ()):
        if name and number not in wanted.values() and wanted.setdefault(name, number) != number:
            raise InputError(f"{place}: several columns are called {name!r}. Rename all but one.")
    return wanted


def _record(cells: list[str], header: list[str], wanted: dict[str, int], options: Options) -> Any:
    named = len(header) if header[-1] else max(number for number, name in enumerate(["?", *header]) if name)
    if len(cells) < named or any(cells[len(header) :]):
        remedy = "Check --delimiter, and quote the cells that contain it."
        return Refused("bad CSV", f"The row has {len(cells)} cells, but the header has {len(header)}. {remedy}")
    if cells == header and len(cells) > 1 and not options.headers:
        return Refused("bad CSV", "The row repeats the header, as when files are joined. Pass them one by one.")
    return {key: cells[number] for key, number in wanted.items()}


def _parse(pieces: Sequence[Piece], options: Options) -> Batch:
    records = ((piece.source, line, record) for piece in pieces for line, record, _ in piece.data)
    return RowBuilder(options).add_all(records).batch()


CSV = Format("CSV", partial(_cut, ",", csv.QUOTE_MINIMAL))
TSV = Format("TSV", partial(_cut, "\t", csv.QUOTE_MINIMAL))
RAW_TSV = Format("TSV", partial(_cut, "\t", csv.QUOTE_NONE))
