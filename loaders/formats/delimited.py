"""CSV and TSV. Every cell is the text that the file has, whatever it looks like."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

from databundle.arrays.batch import Batch
from databundle.base.errors import InputError
from databundle.base.settings import batch_bytes
from databundle.loaders import limits
from databundle.loaders.blocks import MARK_INVALID
from databundle.loaders.chats import chat_keys, no_chat_column
from databundle.loaders.cutting import Entry, Format, Options, Piece, grouped
from databundle.loaders.records import Refused, RowBuilder, find_column, invalid_bytes, missing

_LIMIT_SHARE = 4  # The csv module holds four bytes for each character of a cell.
_USUAL_DELIMITERS = ",\t;|"
_ROW_OVERHEAD = 64
MAX_TITLE_LINES = 20
TITLE_LINES = "lines above a header skipped"


class _Lines:
    """The lines of an entry. It knows where the row that is being read began, and what it has so far."""

    def __init__(self, entry: Entry) -> None:
        errors = "surrogateescape" if entry.options.is_utf8 else MARK_INVALID
        self._text = io.TextIOWrapper(entry.stream, entry.options.encoding, errors, newline="")
        self._entry = entry
        self.count = self.titles = 0
        self.start_row()

    def start_row(self) -> None:
        self.first, self.size = self.count + 1, 0
        self.refusal: Refused | None = None
        self.row: list[str] = []

    def __iter__(self) -> Iterator[str]:
        limit = limits.MAX_RECORD_BYTES // _LIMIT_SHARE
        while line := self._text.readline(limit + 1):
            self.count += 1
            self.size += len(line)
            self.row.append(line)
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
        if lines.titles:
            yield Piece(_count_titles, entry.source, lines.titles)
    finally:
        lines.release()


def _rows(lines: _Lines, usual: str, quoting: Any, entry: Entry) -> Iterator[tuple[int, Any, int]]:
    """The line, the record and the size of each row."""
    options = entry.options
    named = options.delimiter
    first = lines.skip_empty(named or _USUAL_DELIMITERS)
    if first.startswith("sep=") and len(first.rstrip("\r\n")) == 5 and first[4] != '"':  # Excel's own hint.
        lines.start_row()
        named = named or first[4]
        first = lines.skip_empty(named)
    dialect = _dialect(first, named or _delimiter(first, usual, options), quoting, options)
    reader = _reader(chain([first], lines), dialect, options.escape)
    header = list(options.headers or ())
    wanted = _wanted(header, entry, 0) if header else {}
    lone_cell = 0  # The line of a header that may be a title.
    while True:
        record: Any = None
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            _check_escapes(lines, dialect, len(header), entry)
            record = _bad_quotes(error, dialect["delimiter"], entry, lines)
        record = lines.refusal or record
        if record and not header:
            raise InputError(f"{entry.source.place(lines.first)}: {record.args[1]}")
        # In a table of one column, "" or spaces are a document, and only an empty line is an empty row.
        if record is None and (any(map(str.strip, cells)) or len(cells) == len(header) == 1):
            if lone_cell:
                if lines.first > lone_cell + 1 and any(cells[1:]):
                    header, lines.titles = [], 1
                lone_cell = 0
            if header:
                if type(record := _record(cells, header, wanted, options)) is Refused:
                    _check_escapes(lines, dialect, len(header), entry)
            elif lines.titles or _has_columns(cells, options):
                header, wanted = cells, _wanted(cells, entry, lines.first)
                asks_for_names = options.required or options.chat
                if not asks_for_names and len(cells) > 1 and not any(cells[1:]):  # No name tells them apart.
                    lone_cell = lines.first
            else:
                below = _below_title(cells, lines, usual, named, entry)
                dialect = _dialect(below, named or _delimiter(below, usual, options), quoting, options)
                reader = _reader(chain([below], lines), dialect, options.escape)
                continue
        if record is not None:
            yield lines.first, record, lines.size + _ROW_OVERHEAD
        lines.start_row()


def _dialect(first: str, delimiter: str, quoting: Any, options: Options) -> dict[str, Any]:
    # A header typed as "id, text" shows that the space belongs to the delimiter, and not to the cells.
    padded = not options.headers and 0 < first.count(delimiter) == first.count(delimiter + " ") and delimiter != " "
    return {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": padded, "strict": True}


def _reader(lines: Iterable[str], dialect: dict[str, Any], escape: str | None) -> Iterator[list[str]]:
    if escape != "backslash":
        return csv.reader(lines, **dialect)
    # The csv module would drop every backslash, even that of C:\temp, so those that escape nothing are doubled.
    pattern = re.compile(rf'(\\[\\"\n{re.escape(dialect["delimiter"])}])|\\')
    doubled = (pattern.sub(lambda found: found[1] or "\\\\", line) for line in lines)
    return csv.reader(doubled, escapechar="\\", **dialect)


def _check_escapes(lines: _Lines, dialect: dict[str, Any], width: int, entry: Entry) -> None:
    """Stop at a bad row that backslashes explain. Skipping it would leave the escapes in the other rows."""
    if entry.options.escape or dialect["quoting"] == csv.QUOTE_NONE or not any('\\"' in line for line in lines.row):
        return
    try:
        fits = len(next(_reader(lines.row, dialect, "backslash"))) == width or not width
    except csv.Error as error:
        fits = "end of data" in str(error) and len(lines.row) == 1  # The cell goes on in the next line.
    if fits:
        raise InputError(
            f"{entry.source.place(lines.first)}: a quote has a backslash before it. If that is how this file escapes "
            "quotes, as Spark's do, pass --escape 'backslash'. If the row is only damaged, pass --escape 'double'."
        )


def _has_columns(cells: Sequence[str], options: Options) -> bool:
    return _has_chat(cells, options) and all(find_column(key, cells) for key in options.required)


def _has_chat(cells: Sequence[str], options: Options) -> bool:
    return not options.chat or any(find_column(key, cells) for key in options.chat)


def _below_title(top: list[str], lines: _Lines, usual: str, named: str | None, entry: Entry) -> str:
    """The header's line, if the first row, which lacks the columns, is a title.

    A row of data may have a cell that says "text" too. So the header must have no number in it, and be wider than
    all above it, or else be set off from them by an empty row.
    """
    options, top_line = entry.options, lines.first
    above, follows_gap, previous = ["".join(lines.row)], False, ""
    lines.start_row()
    for line in islice(lines, MAX_TITLE_LINES):
        if line.strip(" \r\n" + (named or _USUAL_DELIMITERS)):
            delimiter = named or _delimiter(line, usual, options)
            if _has_columns(cells := _filled(line, delimiter), options):
                widest = max(len(_filled(each, delimiter)) for each in above)
                # Rows that end in "\r\r\n" all seem to have a gap after them.
                is_set_off = follows_gap and not (above[-1].endswith("\r") and previous == "\r\n")
                if any(map(str.isdecimal, cells)) or not (len(cells) > widest or is_set_off):
                    raise InputError(
                        f"{entry.source.place(lines.first)} could be the header, or a row of data. If it is the "
                        "header, delete the lines above it, or put an empty line between. If it is data, choose among "
                        f"the columns of line {top_line} with --json-keys, or name the columns with --headers."
                    )
                lines.titles = len(above)
                return line
            above.append(line)
        follows_gap, previous = above[-1] is not line, line
        lines.start_row()
    raise _no_column(top, entry, top_line)


def _filled(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line.rstrip("\r\n")], delimiter=delimiter), []) if cell.strip()]


def _count_titles(pieces: Sequence[Piece], options: Options) -> Batch:
    return RowBuilder(options).batch().counted(TITLE_LINES, sum(piece.data for piece in pieces))


def _delimiter(line: str, usual: str, options: Options) -> str:
    """The format's own, unless only another one finds the wanted columns in the header."""
    for delimiter in usual + _USUAL_DELIMITERS:
        cells = next(csv.reader([line], delimiter=delimiter), [])
        if options.headers or not (options.required or options.chat):
            if len(cells) > 1 and len(cells) == len(options.headers or cells):
                return delimiter
        elif _has_columns(cells, options):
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
    if not _has_chat(header, options):
        raise _no_column(header, entry, line)
    present = (key for key in (*chat_keys(options), *options.optional) if find_column(key, header))
    for key in (*options.required, *present):
        if not (found := find_column(key, header)):
            raise _no_column(header, entry, line)
        if len(found) > 1:
            raise InputError(f"{place}: {len(found)} columns are called {key!r}. Rename all but one.")
        wanted[key] = found[0]
    for number, name in enumerate(header if options.all_columns else ()):
        if name and number not in wanted.values() and wanted.setdefault(name, number) != number:
            raise InputError(f"{place}: several columns are called {name!r}. Rename all but one.")
    return wanted


def _no_column(header: Sequence[str], entry: Entry, line: int) -> InputError:
    options = entry.options
    if not _has_chat(header, options):
        hint = "If the columns ran together, --delimiter names what lies between them."
        return InputError(f"{entry.source.place(line)}: {no_chat_column(header, options)} {hint}")
    key = next(key for key in options.required if not find_column(key, header))
    if find_column(f'"{key}"', header):
        remedy = "Pass --format csv, which takes them off."
        return InputError(f"{entry.source.place(line)}: the column {key!r} has quotes around its name. {remedy}")
    hint = (
        "These are the names from --headers, which takes each as a word of its own."
        if options.headers
        else "But if that row is data, name all the columns in order with --headers. If it is a title, delete it. "
        "If the columns ran together, --delimiter names what lies between them."
    )
    if not options.headers and any(find_column(other, header) for other in options.required):
        hint = ""  # It is the header, and was read as it should be.
    return InputError(f"{entry.source.place(line)}: {missing(key, header, 'column', options)} {hint}".rstrip())


def _record(cells: list[str], header: list[str], wanted: dict[str, int], options: Options) -> Any:
    named = len(header) if header[-1] else max(number for number, name in enumerate(["?", *header]) if name)
    if len(cells) < named or any(cells[len(header) :]):
        remedy = f"Check {'--headers and ' * bool(options.headers)}--delimiter, and quote the cells that contain it."
        return Refused("bad CSV", f"The row has {len(cells)} cells, but the header has {len(header)}. {remedy}")
    if cells == header and len(cells) > 1:
        if options.headers:
            return Refused("bad CSV", "The row names the columns. Leave out --headers if the file has a header.")
        return Refused("bad CSV", "The row repeats the header, as when files are joined. Pass them one by one.")
    return {key: cells[number] for key, number in wanted.items()}


def _parse(pieces: Sequence[Piece], options: Options) -> Batch:
    records = ((piece.source, line, record) for piece in pieces for line, record, _ in piece.data)
    return RowBuilder(options).add_all(records).batch()


CSV = Format("CSV", partial(_cut, ",", csv.QUOTE_MINIMAL))
TSV = Format("TSV", partial(_cut, "\t", csv.QUOTE_MINIMAL))
RAW_TSV = Format("TSV", partial(_cut, "\t", csv.QUOTE_NONE))
