"""What all formats share. A format cuts an open file into pieces, in order; workers parse the pieces."""

from __future__ import annotations

import codecs
import contextlib
import errno
import lzma
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import pyarrow as pa

from databundle.arrays.batch import Batch, Source
from databundle.arrays.conversation import MESSAGES
from databundle.base.errors import DataBundleError, InputError, UnavailableError, UsageError
from databundle.base.settings import batch_bytes
from databundle.execution.choice import choose
from databundle.loaders.compression import decompressed
from databundle.loaders.files import Reader
from databundle.loaders.pointers import refuse_lfs_pointer

Item = TypeVar("Item")
Pieces = Generator["Piece", None, None]
Parser = Callable[[Sequence["Piece"], "Options"], Batch]

# A row costs a few hundred bytes on its way, however short it is.
MAX_RECORDS = 1 << 17

# What the archive and table libraries raise on damaged bytes.
_DAMAGE = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, pa.ArrowException),
    *(EOFError, OSError, ValueError, NotImplementedError, OverflowError),
)


@dataclass(slots=True)
class Piece:
    """Whole records from one source. Neighbours with the same parser are parsed in one call."""

    parser: Parser | None
    source: Source
    data: Any = None
    nbytes: int = 0
    first_line: int = 1
    line_count: int = 0  # Only where the data is lines.
    stored_bytes: int = 0
    records: int = 1  # At most this many, where they may be very small.
    divide: Callable[[Piece], Iterator[Piece]] | None = None  # Into pieces of about MAX_RECORDS at most.
    ends_borders: bool = False  # What follows is cut by the bytes that it makes, so no checkpoint may lie in it.


class Format(NamedTuple):
    name: str
    cut: Callable[[Entry], Iterator[Piece]]
    seeks: bool = False  # It has an index, and `cut` takes the parts that begin in the entry's range.
    is_archive: bool = False
    fields: tuple[str, ...] = ()  # What it gives of each document beside the text, such as a title.


class Kind(NamedTuple):
    """What a name says about a file."""

    format: Format
    compression: str | None = None
    members: Kind | None = None  # For the members of an archive whose own names say nothing.


class Rules(Protocol):
    """What is asked of conventions. conventions.py, which knows every format, explains each and gives ours."""

    recursive: bool
    finds_splits: bool
    keeps_bom: bool
    checks_content: bool

    def kind(self, name: str, format: str | None) -> Kind | None: ...

    def listed_kind(self, path: str, format: str | None) -> Kind | None: ...

    def member_kind(self, name: str, archive: Kind, format: str | None) -> Kind | None: ...

    def is_litter(self, path: str) -> bool: ...

    def document(self, value: Any) -> Any: ...

    def documents(self, column: pa.Array) -> pa.Array: ...


@dataclass(frozen=True)
class Options:
    """How to read: the checked options of `load`."""

    conventions: Rules
    format: str | None = None
    keys: tuple[str, ...] = ("text",)
    chat: tuple[str, ...] = ()  # In place of `keys`: a record that has any of these is read as a conversation.
    columns: tuple[tuple[str, str], ...] = ()  # Pairs of a key in the input and its field.
    optional: tuple[str, ...] = ()  # Keys that a record may lack. Each names its field.
    all_columns: bool = False  # A record may then lack a column. With no `columns`, each batch has what it meets.
    headers: tuple[str, ...] | None = None
    delimiter: str | None = None
    encoding: str = "utf-8"
    split_docs: str | None = None
    doc_separator: str | None = None
    escape: str | None = None  # How a CSV cell holds a quote: "double" or "backslash".
    records_key: str | None = None  # Where in a JSON object the records are.
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    max_errors: int = sys.maxsize  # A batch with more bad records fails its run, so parsing stops there.
    max_rows: int = sys.maxsize  # A parser neither reports nor counts what follows this many rows.

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding)
        except (LookupError, ValueError):
            raise UsageError(f"--encoding {self.encoding!r} is unknown. Try utf-16, cp1252 or gb18030.") from None
        if self.split_docs not in (None, "line", "paragraph"):
            raise UsageError(f"--split-docs is line or paragraph, not {self.split_docs!r}.")
        if self.escape not in (None, "double", "backslash"):
            raise UsageError(f"--escape is double or backslash, not {self.escape!r}.")
        if self.doc_separator == "":
            raise UsageError("--doc-separator is empty.")
        if self.doc_separator and self.split_docs:
            raise UsageError("Pass --split-docs or --doc-separator, not both.")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise UsageError(f"--delimiter is one character, and no quote or line end: not {self.delimiter!r}.")
        if len(set(self.fields)) < len(self.fields):
            raise UsageError(f"A field is named twice in {list(self.fields)}.")
        if not self.fields and not self.all_columns:
            raise UsageError("There is nothing to read: name a field in json_keys or columns.")

    @property
    def documents(self) -> tuple[str, ...]:
        """The fields of text, or that of conversations."""
        return (MESSAGES,) if self.chat else self.keys

    @property
    def fields(self) -> tuple[str, ...]:
        return (*self.documents, *(name for _, name in self.columns), *self.optional)

    @property
    def required(self) -> tuple[str, ...]:
        """The keys that every record must have."""
        return self.keys if self.all_columns else (*self.keys, *(key for key, _ in self.columns))

    @property
    def lone_key(self) -> str | None:
        """The key that a bare text stands for, unless more than one is asked of each record."""
        return None if self.chat or len(self.required) > 1 else (*self.required, "text")[0]

    @property
    def is_utf8(self) -> bool:
        return codecs.lookup(self.encoding).name in ("utf-8", "utf-8-sig")


class Scope(NamedTuple):
    """What was settled about an archive when it was found."""

    split: str = "train"
    is_given: bool = False  # Whether its split holds whatever the names of its members say.
    is_alone: bool = False  # Whether it is the only input.
    is_listed: bool = False  # Whether its members have been judged and reported.
    members: frozenset[str] | None = None  # Those to read, where the rules alone would take others too.


@dataclass(frozen=True)
class Entry:
    """An open file or member, or a range of the bytes of a file."""

    stream: Reader
    source: Source
    kind: Kind
    options: Options
    start: int = 0
    stop: int | None = None  # None for the end of the file.
    depth: int = 0  # How many archives it lies in.
    path: str = ""  # Relative to the folder, glob or archive that the user named; else the file's own name.
    scope: Scope = Scope()  # noqa: RUF009

    @property
    def is_range(self) -> bool:
        return bool(self.start) or self.stop is not None

    def owns(self, offset: int) -> bool:
        return self.start <= offset and (self.stop is None or offset < self.stop)


def cut(entry: Entry) -> Pieces:
    kind, place = entry.kind, entry.source.place()
    with contextlib.ExitStack() as stack, reporting_damage(place, kind.format.name):
        if not entry.is_range and entry.options.conventions.checks_content:
            refuse_lfs_pointer(entry.stream, entry.source, seeks=kind.format.seeks)
        if kind.compression:
            entry = replace(entry, stream=stack.enter_context(decompressed(entry.stream, kind.compression, place)))
        if kind.format.seeks and (entry.depth or not entry.stream.seekable()):
            copy = stack.enter_context(tempfile.SpooledTemporaryFile(batch_bytes()))
            shutil.copyfileobj(entry.stream, copy)
            copy.seek(0)
            entry = replace(entry, stream=cast(Reader, copy))
        yield from kind.format.cut(entry)


@contextlib.contextmanager
def reporting_damage(place: str, format: str) -> Iterator[None]:
    try:
        yield
    except DataBundleError:
        raise
    except _DAMAGE as error:
        if isinstance(error.__context__, DataBundleError):  # zipfile hides a failed read behind its own error.
            raise error.__context__ from None
        if getattr(error, "errno", None) in (errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.ESTALE):
            raise UnavailableError(f"Cannot read {place}: {error}. Check its disk, and the temporary folder.") from None
        cause = " ".join(str(error).split()) or "it ends early"
        raise InputError(
            f"{place} is damaged, cut short or not a {format} file ({cause}). "
            "Fetch it again, or name its true format with --format."
        ) from None


def grouped(items: Iterable[Item], size: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """Runs of about `limit` in size. An item that is large by itself is never joined to others."""
    group: list[Item] = []
    total = 0
    for item in items:
        weight = size(item)
        if total and total + weight > limit * 3 // 2:
            yield group
            group, total = [], 0
        group.append(item)
        total += weight
        del item  # It may be a huge document.
        if total >= limit * 3 // 4:
            yield group
            group, total = [], 0
    if group:
        yield group


def read_ahead(
    items: Sequence[Item], size: Callable[[Item], int], cut_item: Callable[[Item], Pieces], threads: int
) -> Pieces:
    """The pieces of many files or members, in order. Small ones are fetched and decompressed on several threads."""
    room = 4 * batch_bytes()

    def attempt(group: list[Item]) -> tuple[list[Piece], list[Item]]:
        """What fits in memory, and the items that are left to be streamed."""
        ready: list[Piece] = []
        total = 0
        for number, item in enumerate(group):
            if size(item) > room:
                return ready, group[number:]
            done = len(ready)
            try:
                with contextlib.closing(cut_item(item)) as pieces:
                    for piece in pieces:
                        ready.append(piece)
                        if (total := total + piece.nbytes) > 2 * room:  # It expands far more than text does.
                            return ready[:done], group[number:]
            except InputError:  # It will be raised again in its turn.
                return ready[:done], group[number:]
        return ready, []

    if len(items) == 1:
        yield from cut_item(items[0])
        return
    groups = list(grouped(items, size, batch_bytes()))
    with contextlib.closing(choose(min(threads, len(groups))).map(attempt, groups)) as attempts:
        for ready, left in attempts:
            yield from ready
            for item in left:
                yield from cut_item(item)
