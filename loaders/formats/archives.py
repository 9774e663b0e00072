"""zip and tar. Each member that choosing/ takes is read as a file of its name would be."""

import io
import re
import tarfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, Self, cast

from databundle.arrays.batch import Batch
from databundle.base.errors import InputError
from databundle.base.settings import batch_bytes, core_count
from databundle.loaders.choosing.members import Members, relative
from databundle.loaders.cutting import (
    Entry,
    Format,
    Kind,
    Options,
    Piece,
    Pieces,
    Scope,
    cut,
    read_ahead,
    reporting_damage,
)
from databundle.loaders.files import Reader
from databundle.loaders.records import RowBuilder

MAX_DEPTH = 4
SKIPPED_MEMBERS = "archive members skipped"
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_METHODS_READ = (*_METHODS, getattr(zipfile, "ZIP_ZSTANDARD", None))
_DECLARING = re.compile(r"(^|/)(README\.md|(state|dataset_dict|dataset_info)\.json|refs/main|_delta_log/[^/]*\.json)$")
_DECLARING_BYTES = 16 << 20
_DECLARED_PATHS = 200_000


def _members(archive: Entry) -> Members:
    if archive.depth >= MAX_DEPTH:
        raise InputError(f"{archive.source.place()}: archives are nested more than {MAX_DEPTH} deep. Unpack one.")
    return Members(archive)


def _cut_member(archive: Entry, stream: IO[bytes], name: str, kind: Kind) -> Pieces:
    source = archive.source._replace(member=f"{archive.source.member}/{name}" if archive.depth else name)
    path = f"{archive.path}/{relative(name)}" if archive.path else relative(name)
    scope = Scope(archive.scope.split, archive.scope.is_given)
    with stream:
        reader = cast(Reader, stream)
        yield from cut(Entry(reader, source, kind, archive.options, depth=archive.depth + 1, path=path, scope=scope))


def _counted(archive: Entry, reasons: Counter[str]) -> Iterator[Piece]:
    if reasons:
        yield Piece(_count_skipped, archive.source, reasons)


def _count_skipped(pieces: Sequence[Piece], options: Options) -> Batch:
    batch = RowBuilder(options).batch()
    for piece in pieces:
        for reason, count in piece.data.items():
            batch = batch.counted(f"{SKIPPED_MEMBERS} ({reason})", count)
    return batch


class _Zip:
    def __init__(self, stream: Reader, place: str) -> None:
        self._archive, self._place = zipfile.ZipFile(stream), place
        self.files = [info for info in self._archive.infolist() if not info.filename.endswith("/")]
        if any(not 0 <= info.header_offset < self._archive.start_dir for info in self.files):
            raise zipfile.BadZipFile("a member lies outside the file")
        self._by_path = {relative(info.filename): info for info in self.files}
        self.sizes = {path: -1 if _is_link(info) else info.file_size for path, info in self._by_path.items()}

    def open(self, info: zipfile.ZipInfo) -> IO[bytes]:
        if info.flag_bits & 1:
            raise InputError(f"{self._place}: {info.filename} is encrypted. Unpack it with its password.")
        if info.compress_type not in _METHODS_READ:
            method = "Deflate64" if info.compress_type == 9 else f"method {info.compress_type}"
            raise InputError(
                f"{self._place}: {info.filename} is packed with {method}, which cannot be read here. "
                "Unpack the archive, as with 7-Zip, and give the folder."
            )
        return self._archive.open(info)

    def read(self, path: str) -> bytes:
        with reporting_damage(self._place, "zip"), self.open(self._by_path[path]) as stream:
            return stream.read(_DECLARING_BYTES << 4)


def _is_link(info: zipfile.ZipInfo) -> bool:
    return info.external_attr >> 28 == 0o12


def zip_listing(stream: Reader, place: str) -> tuple[dict[str, int], Callable[[str], bytes]] | None:
    """The size of each member, and a way to read one. None for a damaged zip, whose reading will say so."""
    try:
        with reporting_damage(place, "zip"):
            archive = _Zip(stream, place)
    except InputError:
        return None
    return archive.sizes, archive.read


def _cut_zip(entry: Entry) -> Iterator[Piece]:
    members, archive = _members(entry), _Zip(entry.stream, entry.source.place())

    def cut_member(member: tuple[zipfile.ZipInfo, Kind]) -> Pieces:
        info, kind = member
        yield from _cut_member(entry, archive.open(info), info.filename, kind)

    kinds = members.choose_all(archive.sizes)
    if not entry.start:
        if members.may_declare:
            members.check_declaration(archive.sizes, archive.read)
        yield from _counted(entry, members.finish())
    files = (info for info in archive.files if entry.owns(info.header_offset))
    own = [(info, kind) for info in files if (kind := kinds.get(relative(info.filename)))]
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
    members = _members(entry)
    paths: list[str] = []
    declaring: dict[str, bytes] = {}
    room = _DECLARING_BYTES
    # Reading past the end mark finds archives joined with `cat`, and reaches the checksum of the compression.
    archive: Any = tarfile.TarFile(fileobj=_Forward(entry.stream), tarinfo=_CheckedHeader, ignore_zeros=True)
    while info := archive.next():
        archive.members.clear()  # It would keep every header.
        if info.isdir():
            continue
        path, stream = relative(info.name), None
        kind = members.choose(path, info.size if info.isreg() else -1)
        if members.may_declare and len(paths) < _DECLARED_PATHS:
            paths.append(path)
            if info.isreg() and info.size <= room and _DECLARING.search(path):
                declaring[path] = archive.extractfile(info).read()
                stream, room = io.BytesIO(declaring[path]), room - info.size
        if kind:
            yield from _cut_member(entry, stream or archive.extractfile(info), info.name, kind)
    if declaring:
        members.check_declaration(paths, declaring.__getitem__)
    yield from _counted(entry, members.finish())


ZIP = Format("zip", _cut_zip, seeks=True, is_archive=True)
TAR = Format("tar", _cut_tar, is_archive=True)
