"""The few file operations that output needs, made durable on a disk and workable on an object store."""

import contextlib
import errno
import os
import posixpath
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TypedDict

import xxhash

from databundle.base.addresses import is_remote, is_s3, open_filesystem, redact
from databundle.base.errors import DataBundleError, InputError, UnavailableError
from databundle.base.requests import S3_MOST_PARTS, copy_object, remove_paths

BLOCK_BYTES = 16 << 20

_S3_MOST_BYTES = 5 << 40
_S3_PART_GROWTH = 2000  # A part is at least this share of what came before it, so 5 TiB take 9,400 parts.
_CANNOT_SYNC = {errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM}


class FileRecord(TypedDict):
    size: int
    checksum: str


@contextlib.contextmanager
def _reaching(address: str, verb: str) -> Iterator[tuple[Any, str]]:
    filesystem, path = open_filesystem(address)
    with explained(address, verb):
        yield filesystem, path


@contextlib.contextmanager
def explained(address: str, verb: str) -> Iterator[None]:
    try:
        yield
    except DataBundleError:
        raise
    except Exception as error:
        if is_remote(address):  # Each storage client has exceptions of its own.
            remedy = "Check the address, the network and your credentials, then run the same command again."
            raise UnavailableError(redact(f"Cannot {verb} {address}: {error}. {remedy}")) from error
        if not isinstance(error, OSError):
            raise
        if isinstance(error, NotADirectoryError | FileExistsError):
            blocking = next((parent for parent in Path(address).parents if parent.is_file()), address)
            raise UnavailableError(f"{blocking} is a file, where a folder is needed. Choose another path.") from error
        remedy = " Make room or mend the permissions, then run the same command again." if verb == "write" else ""
        raise UnavailableError(f"Cannot {verb} {address}: {error.strerror or error}.{remedy}") from error


def absolute(address: str) -> str:
    return address if is_remote(address) else open_filesystem(address)[1]


def size(address: str) -> int | None:
    """The size of a file, or None if there is none."""
    with _reaching(address, "read") as (filesystem, path), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        info = filesystem.info(path)
        return None if info["type"] == "directory" else int(info["size"])
    return None


def exists(address: str) -> bool:
    return size(address) is not None


def modified(address: str) -> float | None:
    """When a file was written, by the storage's own clock; None if it is gone."""
    with _reaching(address, "read") as (filesystem, path), contextlib.suppress(FileNotFoundError):
        return float(filesystem.modified(path).timestamp())
    return None


def names_in(folder: str) -> list[str]:
    with _reaching(folder, "list") as (filesystem, path), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return sorted(posixpath.basename(name.rstrip("/")) for name in filesystem.ls(path, detail=False))
    return []


def sizes_in(folder: str) -> dict[str, int]:
    with _reaching(folder, "list") as (filesystem, path), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        files = (info for info in filesystem.ls(path, detail=True) if info["type"] != "directory")
        return {posixpath.basename(info["name"]): int(info["size"]) for info in files}
    return {}


def read(address: str, start: int | None = None, stop: int | None = None) -> bytes:
    with _reaching(address, "read") as (filesystem, path):
        return bytes(filesystem.cat_file(path, start=start, end=stop))


def read_ranges(address: str, starts: list[int], stops: list[int]) -> list[bytes]:
    with _reaching(address, "read") as (filesystem, path):
        parts: list[bytes] = filesystem.cat_ranges([path] * len(starts), starts, stops, on_error="return")
        for part in parts:
            if isinstance(part, Exception):
                raise part
        return parts


@contextlib.contextmanager
def reading(address: str) -> Iterator[IO[bytes]]:
    with _reaching(address, "read") as (filesystem, path):
        file = filesystem.open(path, "rb")
    with file:
        yield file


def blocks(address: str) -> Iterator[bytes]:
    with reading(address) as file, explained(address, "read"):
        while block := file.read(BLOCK_BYTES):
            yield block


def describe(address: str) -> FileRecord:
    checksum = Checksum()
    for block in blocks(address):
        checksum.update(block)
    return checksum.record


class Checksum:
    """The record of some bytes, so far."""

    def __init__(self) -> None:
        self._digest = xxhash.xxh3_128()
        self.size = 0

    def update(self, data: Any) -> None:
        self._digest.update(data)
        self.size += memoryview(data).nbytes

    @property
    def record(self) -> FileRecord:
        return {"size": self.size, "checksum": f"xxh3-128:{self._digest.hexdigest()}"}


class Porter:
    """Is offered a Sink's work on a local file, to have another process do it. Each method says whether it has."""

    def write(self, path: str, offset: int, data: memoryview) -> bool:
        return False

    def copy(self, path: str, offset: int, source: str, start: int, size: int) -> bool:
        return False

    def uncache(self, path: str) -> bool:
        return False


class Sink:
    """A file being written, with its running checksum. It is on the disk, or in the bucket, once closed.

    With `keep`, a local file is cut to that many bytes and continued.
    """

    closed = False

    def __init__(self, address: str, keep: int = 0, porter: Porter | None = None) -> None:
        self.address = address
        self.name = posixpath.basename(address)
        self._porter = None if is_remote(address) else porter
        self._written = Checksum()
        with _reaching(address, "write") as (filesystem, path):
            if is_remote(address):
                self._file = filesystem.open(path, "wb", block_size=4 * BLOCK_BYTES)
                return
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._file = open(path, "a+b")  # noqa: SIM115
            self._file.truncate(min(keep, os.path.getsize(path)))
            self._file.seek(0)
            while block := self._file.read(BLOCK_BYTES):
                self._written.update(block)

    def write(self, data: Any) -> None:
        if (view := memoryview(data)).nbytes:
            if is_s3(self.address):
                self._fit_parts(self.tell() + view.nbytes)
            with explained(self.address, "write"):
                if not (self._porter and self._porter.write(self.address, self.tell(), view.cast("B"))):
                    self._file.write(view.cast("B"))
                    if self._porter:
                        self._file.flush()
            self._written.update(view)

    def copy(self, source: str, start: int, data: Any) -> None:
        """`write`, for data that a local file has from `start` on."""
        with explained(self.address, "write"):
            copied = self._porter and self._porter.copy(self.address, self.tell(), source, start, len(data))
        if copied:
            self._written.update(data)
        else:
            self.write(data)

    def _fit_parts(self, total: int) -> None:
        """The final size is not known, so the parts of an upload grow with it, unless the store needs them equal."""
        if self._file.fs.fixed_upload_size:
            limit = S3_MOST_PARTS * self._file.blocksize
        else:
            limit, self._file.blocksize = _S3_MOST_BYTES, max(self._file.blocksize, total // _S3_PART_GROWTH)
        if total > limit:
            raise InputError(
                f"Cannot write {redact(self.address)}: one file on S3 can hold only {limit >> 30:,} GiB. "
                "Pass --shard-size to write several."
            )

    def tell(self) -> int:
        return self._written.size

    @property
    def record(self) -> FileRecord:
        return self._written.record

    def sync(self) -> None:
        """Make a local file durable as far as it has been written. Safe beside a thread that goes on writing."""
        with explained(self.address, "write"):
            self._file.flush()
            os.fsync(self._file.fileno())
            sync_folder(self.address)

    def uncache(self) -> None:
        """Start writing to the disk, and give back the pages that are there already, for the next writes to reuse."""
        if not (is_remote(self.address) or (self._porter and self._porter.uncache(self.address))):
            give_back_pages(self._file)

    def close(self) -> FileRecord:
        if not is_remote(self.address):
            self.sync()
        with explained(self.address, "write"):
            self._file.close()
        self.closed = True
        return self.record

    def abandon(self) -> None:
        """Let go of the file after a failure, which a second failure here must not hide."""
        if not self.closed:
            self.closed = True
            with contextlib.suppress(Exception):
                if is_remote(self.address):
                    self._file.discard()
                    self._file.closed = True
                else:
                    self._file.close()

    def __enter__(self) -> "Sink":
        return self

    def __exit__(self, *_: object) -> None:
        self.abandon()


def give_back_pages(file: IO[bytes], stop: int = 0) -> None:
    """Those that cache a local file up to a byte, or all. Pages in use are far quicker to fill than fresh ones."""
    with contextlib.suppress(AttributeError, OSError):  # Only advice, which not every system takes.
        os.posix_fadvise(file.fileno(), 0, stop, os.POSIX_FADV_DONTNEED)


def put(address: str, data: bytes) -> FileRecord:
    """Write a small file that appears whole or not at all."""
    target = address if is_remote(address) else f"{address}.{uuid.uuid4().hex}.tmp"
    try:
        with Sink(target) as sink:
            sink.write(data)
            record = sink.close()
    except BaseException:
        if target != address:
            with contextlib.suppress(OSError):
                os.unlink(target)
        raise
    if target != address:
        move(target, address)
    return record


def move(source: str, target: str) -> None:
    """The target appears whole or not at all. On an object store, the source may outlive a crash."""
    with _reaching(target, "write") as (filesystem, path):
        if is_remote(target):
            origin = open_filesystem(source)[1]
            copy_object(filesystem, origin, path, filesystem.size(origin))
            remove(source)
        else:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.replace(source, path)
            sync_folder(path)


def remove(address: str) -> None:
    with _reaching(address, "write") as (filesystem, path), contextlib.suppress(FileNotFoundError):
        filesystem.rm_file(path)
        if not is_remote(address):
            sync_folder(path)


def remove_folder(folder: str) -> None:
    with _reaching(folder, "write") as (filesystem, path), contextlib.suppress(FileNotFoundError):
        if is_remote(folder):
            remove_paths(filesystem, filesystem.find(path))
            return
        if not os.path.islink(path):  # A network disk makes each removal wait.
            remove_paths(filesystem, [f"{parent}/{name}" for parent, _, names in os.walk(path) for name in names])
        filesystem.rm(path, recursive=True)


def remove_if_empty(folder: str) -> None:
    if not is_remote(folder):
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def sync_folder(path: str) -> None:
    """Some network and FUSE file systems refuse this. A disk that fails is another matter."""
    try:
        descriptor = os.open(os.path.dirname(path), os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
