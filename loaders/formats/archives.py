"""zip and tar. Each member is read as a file of its name would be."""

import io
import tarfile
import zipfile
from collections.abc import Iterator, Sequence
from typing import IO, Any, Self, cast

from databundle.arrays.batch import Batch
from databundle.base.errors import InputError
from databundle.base.settings import batch_bytes, core_count
from databundle.base.terminal import log, printable
from databundle.loaders.cutting import Entry, Format, Kind, Options, Piece, Pieces, cut, read_ahead
from databundle.loaders.files import Reader
from databundle.loaders.records import RowBuilder

MAX_DEPTH = 4
SKIPPED_MEMBERS = "archive members skipped"
_NAMES_SHOWN = 5


def some_names(names: Sequence[str], total: int) -> str:
    shown = ", ".join(map(printable, names[:_NAMES_SHOWN]))
    return shown + (f" and {total - _NAMES_SHOWN:,} more" if total > _NAMES_SHOWN else "")


class _Members:
    """Decides what each member of one archive is, and reports those that are not data."""

    def __init__(self, archive: Entry) -> None:
        if archive.depth >= MAX_DEPTH:
            raise InputError(f"{archive.source.place()}: archives are nested more than {MAX_DEPTH} deep. Unpack one.")
        self._archive = archive
        self._names: list[str] = []
        self._skipped = self._read = 0

    def kind(self, name: str, *, is_file: bool = True) -> Kind | None:
        options = self._archive.options
        if options.conventions.is_litter(name):
            return None
        kind = options.conventions.member_kind(name, self._archive.kind, options.format) if is_file else None
        self._read += kind is not None
        self._skipped += kind is None
        if kind is None and len(self._names) < _NAMES_SHOWN:
            self._names.append(name)
        return kind

    def cut(self, stream: IO[bytes], name: str, kind: Kind) -> Pieces:
        archive = self._archive
        source = archive.source._replace(member=f"{archive.source.member}/{name}" if archive.depth else name)
        with stream:
            yield from cut(Entry(cast(Reader, stream), source, kind, archive.options, depth=archive.depth + 1))

    def report(self) -> Iterator[Piece]:
        if not self._skipped:
            return
        place, names = self._archive.source.place(), some_names(self._names, self._skipped)
        if not self._read:
            raise InputError(f"{place} has no member of a known format, only {names}. Name one, as in --format text.")
        log.warning("Skipped in %s, as links or of no known format (see --format): %s", printable(place), names)
        yield Piece(_count_skipped, self._archive.source, self._skipped)


def _count_skipped(pieces: Sequence[Piece], options: Options) -> Batch:
    return RowBuilder(options).batch().counted(SKIPPED_MEMBERS, sum(piece.data for piece in pieces))


def _cut_zip(entry: Entry) -> Iterator[Piece]:
    members = _Members(entry)

    def cut_member(member: tuple[zipfile.ZipInfo, Kind]) -> Pieces:
        info, kind = member
        if info.flag_bits & 1:
            raise InputError(f"{entry.source.place()}: {info.filename} is encrypted. Unpack it with its password.")
        yield from members.cut(archive.open(info), info.filename, kind)

    with zipfile.ZipFile(entry.stream) as archive:
        files = [info for info in archive.infolist() if not info.filename.endswith("/")]
        if any(not 0 <= info.header_offset < archive.start_dir for info in files):
            raise zipfile.BadZipFile("a member lies outside the file")
        kinds = [members.kind(info.filename, is_file=info.external_attr >> 28 != 0o12) for info in files]
        own = [(info, kind) for info, kind in zip(files, kinds, strict=True) if kind and entry.owns(info.header_offset)]
        if not entry.start:
            yield from members.report()
        least = batch_bytes() >> 12
        yield from read_ahead(own, lambda member: max(member[0].file_size, least), cut_member, core_count())


class _CheckedHeader(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        after_end_mark, archive.after_end_mark = getattr(archive, "after_end_mark", False), False
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            archive.after_end_mark = type(error).__name__ == "EOFHeaderError"
            if archive.after_end_mark or (after_end_mark and type(error).__name__ == "EmptyHeaderError"):
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from None
        except RecursionError:
            raise tarfile.ReadError("endless extended headers") from None


class _Forward(io.RawIOBase):
    """Lets tarfile seek ahead in a stream. Its own stream mode copies every byte several times."""

    def __init__(self, stream: Reader) -> None:
        self._stream = stream
        self._position = 0

    def read(self, size: int = -1) -> bytes:
        if not 0 <= size <= max(batch_bytes(), 16 << 20):
            raise tarfile.ReadError("a header is too large")
        data = self._stream.read(size)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        if offset < self._position:
            raise tarfile.ReadError("a header points backwards")
        while offset > self._position and self.read(min(offset - self._position, 1 << 20)):
            pass
        return self._position

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return False


def _cut_tar(entry: Entry) -> Iterator[Piece]:
    members = _Members(entry)
    # Reading past the end mark finds archives joined with `cat`, and reaches the checksum of the compression.
    archive: Any = tarfile.TarFile(fileobj=_Forward(entry.stream), tarinfo=_CheckedHeader, ignore_zeros=True)
    while info := archive.next():
        archive.members.clear()  # It would keep every header.
        if not info.isdir() and (kind := members.kind(info.name, is_file=info.isreg())):
            yield from members.cut(archive.extractfile(info), info.name, kind)
    yield from members.report()


ZIP = Format("zip", _cut_zip, seeks=True, is_archive=True)
TAR = Format("tar", _cut_tar, is_archive=True)
