"""Input files, on this machine or anywhere that fsspec reaches: finding and opening them."""

from __future__ import annotations

import contextlib
import glob
import io
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import unquote, urlsplit

from databundle.base.addresses import is_remote, is_s3, open_filesystem, redact
from databundle.base.errors import DataBundleError, InputError, UnavailableError
from databundle.execution.choice import choose
from databundle.loaders.choosing.names import VERSION_CONTROL_FOLDERS
from databundle.recipe.partition import changed

Reader = BinaryIO

DOWNLOADS = 8
_REMOTE_BLOCK = 4 << 20
_SMALL_FILE = 256 << 10
_EXPIRED = (400, 401, 403)
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "blob_id", "Content-MD5", "Digest", "Last-Modified", "mtime")


class File(NamedTuple):
    address: str  # Absolute. It may hold credentials, so only `name` is shown or stored.
    size: int  # 0 if a web server does not tell.
    fingerprint: str | None

    @property
    def name(self) -> str:
        return redact(self.address) if is_remote(self.address) else self.address


def is_web(address: str) -> bool:
    return address.startswith(("http://", "https://"))


def base_name(address: str) -> str:
    path = unquote(urlsplit(address).path) if is_web(address) else address
    return path.rstrip("/").rpartition("/")[2]


def absolute(address: str) -> str:
    return address if is_remote(address) else os.path.abspath(os.path.expanduser(address.removeprefix("file://")))


def look_up(address: str) -> File | bool:
    """The file at an absolute address; else True for a folder, and False for nothing."""
    with _reaching(address):
        try:
            if not is_remote(address):
                return os.path.isdir(address) or _local_file(address)
            if is_web(address):
                from databundle.loaders import web

                return File(address, *web.describe(address))
            filesystem, path = _filesystem(address)
            info = filesystem.info(path)
        except (FileNotFoundError, NotADirectoryError):
            if is_s3(address) and not filesystem.exists(bucket := path.partition("/")[0]):
                raise ConnectionError(f"there is no bucket {bucket!r}, or no access to it") from None
            return False
        return info["type"] == "directory" or _remote_file(address, info)


def list_folder(folder: str, *, recursive: bool, hidden: bool = False) -> list[File]:
    """Sorted by path. Things that are not files are listed with size -1, so that they can be reported.

    So are hidden folders, unless `hidden` asks for their files. Those of version control are never entered.
    """
    with _reaching(folder):
        if not is_remote(folder):
            return sorted(_walk(folder, recursive, hidden, ()), key=itemgetter(0))
        filesystem, path = _filesystem(folder)
        found = filesystem.find(path, maxdepth=None if recursive else 1, detail=True)
        return [
            _remote_file(folder.rstrip("/") + name.removeprefix(path.rstrip("/")), info)
            for name, info in sorted(found.items())
            if not name.endswith("/")  # A console's marker for a folder.
        ]


def match(pattern: str, *, recursive: bool, hidden: bool = False) -> list[File]:
    """The files that a glob names, and those in the folders that it names."""
    found: list[File] = []
    with _reaching(pattern):
        if is_remote(pattern):
            filesystem, path = _filesystem(pattern)
            for name, info in filesystem.glob(path, detail=True).items():
                address = name if is_remote(name) else pattern.removesuffix(path.lstrip("/")) + name.lstrip("/")
                if info["type"] == "directory":
                    found += list_folder(address, recursive=recursive)
                elif not name.endswith("/"):
                    found.append(_remote_file(address, info))
        else:
            for name in map(os.path.normpath, glob.iglob(pattern, recursive=True)):
                found += _walk(name, recursive, hidden, ()) if os.path.isdir(name) else [_listed(name)]
    return sorted(set(found), key=lambda file: file.address)


def _walk(folder: str, recursive: bool, hidden: bool, parents: tuple[str, ...]) -> list[File]:
    if (real := os.path.realpath(folder)) in parents:  # A link back to a folder above.
        return []
    found: list[File] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if recursive and entry.is_dir() and _is_entered(entry.name, hidden):
                found += _walk(entry.path, recursive, hidden, (*parents, real))
            else:
                found.append(_listed(entry.path))
    return found


def _is_entered(folder: str, hidden: bool) -> bool:
    return not folder.startswith(".") or (hidden and folder not in VERSION_CONTROL_FOLDERS)


def _listed(path: str) -> File:
    try:
        return _local_file(path)
    except (FileNotFoundError, InputError):
        return File(path + "/" * os.path.isdir(path), -1, None)


def _local_file(path: str) -> File:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is not a regular file. Input is read more than once, so save it to a file first.")
    return File(path, status.st_size, str(status.st_mtime_ns))


def _remote_file(address: str, info: Mapping[str, Any]) -> File:
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), None)
    return File(address, info.get("size") or 0, version)


def check_unchanged(files: Sequence[File]) -> None:
    doubtful = [file for file in files if is_remote(file.address) or not _is_as_it_was(file)]
    threads = min(DOWNLOADS, sum(is_remote(file.address) for file in doubtful))
    list(choose(threads).map(_look_again, doubtful))


def _is_as_it_was(file: File) -> bool:
    """One system call for a local file. If it is not, `_look_again` says why."""
    try:
        return _local_file(file.address) == file
    except (OSError, InputError):
        return False


def _look_again(file: File) -> None:
    try:
        now = look_up(file.address)
    except UnavailableError as error:
        if is_web(file.address) and getattr(error.__context__, "status", None) in _EXPIRED:
            return  # A signed URL may run out during its own download, and then has no more to tell.
        raise
    if not isinstance(now, File):  # What was read is sound, so checkpoints may stay.
        raise InputError(f"{file.name} has gone since it was loaded. Put it back, or start again without it.")
    if _differ(file, now):
        raise changed(file.name)


def _differ(file: File, now: File) -> bool:
    """Only what is known both times counts: a listing may tell less than a look at one file."""
    sizes_known = not is_web(file.address) or bool(file.size and now.size)
    versions_known = bool(file.fingerprint and now.fingerprint)
    return (sizes_known and file.size != now.size) or (versions_known and file.fingerprint != now.fingerprint)


def open_file(
    file: File, *, indexed: bool = False, compression: str | None = None
) -> contextlib.AbstractContextManager[Reader]:
    """Open a file, whose reading fails if it is not as it was loaded.

    One on the web is a single download, unless its format is `indexed` and its server takes ranges.
    """
    if is_remote(file.address):
        return _open_remote(file, indexed, compression)
    with _reaching(file.address):
        if file.size >= _SMALL_FILE:
            return io.BufferedReader(_Local(file))
        descriptor = os.open(file.address, os.O_RDONLY)  # Fewer system calls, each of which hands over the GIL.
        try:
            data = os.read(descriptor, file.size + 1)
            _check_open_file(file, descriptor)
        finally:
            os.close(descriptor)
    if len(data) != file.size:
        raise changed(file.name)
    return io.BytesIO(data)


def _check_open_file(file: File, descriptor: int) -> None:
    status = os.fstat(descriptor)
    if (status.st_size, str(status.st_mtime_ns)) != (file.size, file.fingerprint):
        raise changed(file.name)


class _Local(io.FileIO):
    """Checks after each read, so that no byte of a changed file gets out, or is taken for damage."""

    def __init__(self, file: File) -> None:
        super().__init__(file.address)
        self._file = file

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer)
        _check_open_file(self._file, self.fileno())
        return count or 0

    def readall(self) -> bytes:
        data = super().readall()
        _check_open_file(self._file, self.fileno())
        return data


@contextlib.contextmanager
def _open_remote(file: File, indexed: bool, compression: str | None) -> Iterator[Reader]:
    blocks = {"block_size": _REMOTE_BLOCK, "cache_type": "blockcache", "cache_options": {"maxblocks": 8}}
    try:
        with contextlib.ExitStack() as stack:
            with _reaching(file.address):
                if is_web(file.address):
                    stream = _open_web(file, indexed, compression, blocks, stack)
                else:
                    filesystem, path = _filesystem(file.address)
                    opened = filesystem.open(path, "rb", **blocks)
                    stream = stack.enter_context(io.BufferedReader(_Remote(opened, file.address)))
                    if _differ(file, _remote_file(file.address, getattr(opened, "details", {"size": file.size}))):
                        raise changed(file.name)
            yield stream
    except DataBundleError as error:  # A change looks like damage, or like a failed request.
        if not is_web(file.address) or isinstance(error, InputError):
            with contextlib.suppress(UnavailableError):
                _look_again(file)
        raise
    if not is_s3(file.address):  # s3fs makes each request depend on the ETag.
        _look_again(file)


def _open_web(
    file: File, indexed: bool, compression: str | None, blocks: Mapping[str, Any], stack: contextlib.ExitStack
) -> Reader:
    from databundle.loaders import web

    def on_response(size: int, version: str | None) -> None:
        if _differ(file, File(file.address, size, version)):  # An encoded or partial answer may have its own version.
            _look_again(file)

    start = partial(web.Download, file.address, file.size, on_response)
    if indexed and not compression and file.size > _REMOTE_BLOCK and web.takes_ranges(file.address, file.size):
        ranges = web.Ranges(file.address, file.size, start, **blocks)
        return stack.enter_context(io.BufferedReader(_Remote(ranges, file.address)))
    download = start(is_gzip=compression == "gzip", proves_end=indexed or bool(compression))
    body = stack.enter_context(io.BufferedReader(_Remote(download, file.address)))
    return stack.enter_context(web.decoded(body, download, file.name, compression))


def _filesystem(address: str) -> tuple[Any, str]:
    if not is_web(address):
        return open_filesystem(address)
    from databundle.loaders import web

    return web.filesystem(), address


class _Remote(io.RawIOBase):
    """Keeps a network's failures apart from a broken file's, and its credentials out of both."""

    def __init__(self, opened: Any, address: str) -> None:
        self._opened = opened
        self._address = address

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return bool(self._opened.seekable())

    def seek(self, offset: int, whence: int = 0) -> int:
        return int(self._opened.seek(offset, whence))

    def tell(self) -> int:
        return int(self._opened.tell())

    def readinto(self, buffer: Any) -> int:
        with _reaching(self._address):
            data = self._opened.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._opened.close()
        super().close()


@contextlib.contextmanager
def _reaching(address: str) -> Iterator[None]:
    try:
        yield
    except DataBundleError:
        raise
    except Exception as error:  # Each file system has its own family of errors.
        if not is_remote(address):
            if not isinstance(error, OSError | ValueError):
                raise
            cause = getattr(error, "strerror", error)
            raise InputError(f"Cannot read {getattr(error, 'filename', None) or address}: {cause}.") from None
        cause = redact(str(error)) or type(error).__name__
        if login := address.partition("://")[2].partition("/")[0].rpartition("@")[0]:
            cause = cause.replace(login, "")
        remedy = "Check the address, the network and the credentials."
        raise UnavailableError(f"Cannot read {redact(address)}: {cause.rstrip('.')}. {remedy}") from None
