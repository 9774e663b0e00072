"""Files over HTTP. fsspec lends the session, but its own reader neither retries nor notices a body that ends early."""

import contextlib
import io
import re
import string
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO
from urllib.parse import quote, urlsplit

import aiohttp
import fsspec
import xxhash
from fsspec.asyn import sync
from fsspec.spec import AbstractBufferedFile
from yarl import URL

from databundle.base.addresses import redact
from databundle.base.errors import UnavailableError
from databundle.base.terminal import log, printable
from databundle.loaders.compression import decompressed
from databundle.recipe.partition import changed

PAUSES = (0.5, 1.0, 2.0, 4.0)  # Seconds before each new attempt.
_LONGEST_PAUSE = 60
_STALL_SECONDS = 120
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_VERSION_HEADERS = ("ETag", "Content-MD5", "Digest", "Last-Modified")
_CODINGS = {"gzip": "gzip", "x-gzip": "gzip", "zstd": "zstd"}
_RECORD_ENDS = (b"\n", b"\r", b"}", b"]")
_READ_BYTES = 1 << 20


def filesystem() -> Any:
    session = {
        "timeout": aiohttp.ClientTimeout(sock_connect=30, sock_read=_STALL_SECONDS),  # By default, five minutes in all.
        "trust_env": True,  # For http_proxy, https_proxy and no_proxy.
        "requote_redirect_url": False,
    }
    return fsspec.filesystem("http", client_kwargs=session, use_listings_cache=False)


def _as_typed(address: str) -> URL:
    """Only what cannot be sent is quoted, as a signature covers the exact spelling."""
    parts = urlsplit(address)
    target = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", parts.path + "?" * bool(parts.query) + parts.query)
    return URL(f"{parts.scheme}://{URL(address).raw_authority}{quote(target, string.punctuation)}", encoded=True)


class _Response:
    """A response whose body is read as it was sent, from any thread."""

    def __init__(self, method: str, address: str, headers: dict[str, str]) -> None:
        web = filesystem()
        headers = {**web.kwargs.get("headers", {}), "Accept-Encoding": "identity", **headers}
        options = {**web.kwargs, "headers": headers, "auto_decompress": False, "allow_redirects": True}

        async def send() -> Any:
            response = await (await web.set_session()).request(method, _as_typed(address), **options)
            if response.status != 416:  # Nothing lies in that range.
                response.raise_for_status()
            return response

        self._loop = web.loop
        self._response = sync(self._loop, send)
        self.status: int = self._response.status
        found = self._response.headers
        self.version: str | None = next(filter(None, map(found.get, _VERSION_HEADERS)), None)
        self.coding: str = found.get("Content-Encoding", "").lower().replace("identity", "")
        self.marks_end = "Content-Length" in found or "chunked" in found.get("Transfer-Encoding", "").lower()
        first, total = re.findall(r"(?:bytes (\d*)[^/]*/(\d*))?", found.get("Content-Range", ""))[0]
        self.start = int(first) if first else None
        self.total = int(total or (self.status == 200 and found.get("Content-Length")) or 0)  # 0 if unknown.

    def read(self, size: int) -> bytes:
        data: bytes = sync(self._loop, self._response.content.read, size)
        return data

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._response.release)


def _pause_or_raise(error: Exception, failures: int) -> None:
    """Wait before another attempt, if one is left and might fare better."""
    asked = ""
    if isinstance(error, aiohttp.ClientResponseError):
        passing, asked = (
            error.status in _PASSING_STATUSES,
            error.headers.get("Retry-After", "") if error.headers else "",
        )
    else:
        passing = isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError | TimeoutError)
    if not passing or isinstance(error, aiohttp.ClientSSLError) or failures >= len(PAUSES):
        raise error
    time.sleep(min(int(asked), _LONGEST_PAUSE) if asked.isdecimal() else PAUSES[failures])


def _headers_of(address: str) -> _Response:
    with (
        contextlib.suppress(aiohttp.ClientResponseError, aiohttp.ServerDisconnectedError),  # Signed for GET alone.
        contextlib.closing(_Response("HEAD", address, {})) as response,
    ):
        if response.total:
            return response
    with contextlib.closing(_Response("GET", address, {})) as response:
        return response


def describe(address: str) -> tuple[int, str | None]:
    """The size of a file, or 0 if the server does not tell, and its version."""
    failures = 0
    while True:
        try:
            response = _headers_of(address)
            return 0 if response.coding else response.total, response.version
        except Exception as error:
            if getattr(error, "status", None) in (404, 410):
                raise FileNotFoundError(redact(address)) from None
            _pause_or_raise(error, failures)
            failures += 1


class Download:
    """The bytes of a file as the server sends them. After a failure it goes on from where it was.

    `on_response` gets the size and version of each answer, and raises if they are not those of the loaded file.
    """

    def __init__(
        self,
        address: str,
        size: int,
        on_response: Callable[[int, str | None], None],
        *,
        is_gzip: bool = False,
        proves_end: bool = False,
        span: tuple[int, int] | None = None,
    ) -> None:
        self._address = address
        self._size = size
        self._on_response = on_response
        self._is_gzip = is_gzip
        self._proves_end = proves_end  # Whether the format itself shows a missing end.
        self._position = span[0] if span else 0
        self._stop = span[1] if span else None
        self._response: _Response | None = None
        self._first: _Response | None = None
        self._hash = xxhash.xxh3_64()
        self._last = b""
        self._unproven_end: int | None = None
        self._ended = False

    @property
    def coding(self) -> str:
        """Known after the first read."""
        return self._first.coding if self._first else ""

    def seekable(self) -> bool:
        return False

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        """All that is asked for, unless the file ends first."""
        parts, failures = [], 0
        size = size if self._stop is None else min(size, self._stop - self._position)
        while size and not self._ended:
            try:
                data = self._receive(size)
            except Exception as error:
                self.close()
                _pause_or_raise(error, failures)
                failures += 1
                continue
            if data:
                parts.append(data)
                self._hash.update(data)
                self._position, self._last = self._position + len(data), (self._last + data[-4:])[-4:]
                size, failures = size - len(data), 0
        return b"".join(parts)

    def _receive(self, size: int) -> bytes:
        response = self._response or self._connect()
        if response.status != 416 and (data := response.read(size)):
            return data
        self.close()
        expected = max(response.total, 0 if self.coding else self._size)
        if self._position < expected:
            raise aiohttp.ClientPayloadError(f"it is cut short, at {self._position:,} of {expected:,} bytes")
        if expected or response.marks_end or response.status == 416 or self._proves_end or self.coding:
            self._ended = True
        elif self._unproven_end == self._position:
            self._accept_unproven_end()
        self._unproven_end = self._position  # A closed connection proves nothing, so ask for what follows.
        return b""

    def _accept_unproven_end(self) -> None:
        doubt = f"The server does not say where {printable(redact(self._address))} ends"
        if not self._last.rstrip(b"\0").endswith(_RECORD_ENDS):
            raise UnavailableError(
                f"{doubt}, and it stops inside a line, so it may be cut short. Download it, check it, and pass that."
            )
        log.warning("%s. Two downloads gave the same %s bytes: check that this is all.", doubt, f"{self._position:,}")
        self._ended = True

    def _connect(self) -> _Response:
        headers = {"Accept-Encoding": "gzip"} if self._is_gzip else {}  # Or some stores would unpack it for us.
        if self._position or self._stop:
            headers["Range"] = f"bytes={self._position}-{self._stop - 1 if self._stop else ''}"
        self._response = response = _Response("GET", self._address, headers)
        if response.status == 416:
            self._on_response(0 if self.coding else response.total, None)
            return response
        self._on_response(0 if response.coding else response.total, response.version)
        self._first = first = self._first or response
        if response.version != first.version or response.coding != first.coding:
            raise changed(redact(self._address))
        if response.status == 206 and response.start not in (None, self._position):
            raise ConnectionError("the server sent another range than was asked for")
        if response.status != 206 and self._position:
            self._skip_what_was_read(response)
        return response

    def _skip_what_was_read(self, response: _Response) -> None:
        again, left = xxhash.xxh3_64(), self._position
        while left:
            if self._stop or not (data := response.read(min(left, _READ_BYTES))):
                raise aiohttp.ClientPayloadError("it is cut short, and the server cannot go on from there")
            again.update(data)
            left -= len(data)
        if again.digest() != self._hash.digest():
            raise changed(redact(self._address))

    def close(self) -> None:
        if self._response:
            self._response.close()
        self._response = None


class Ranges(AbstractBufferedFile):  # type: ignore[misc]
    """A file on a server that takes ranges."""

    def __init__(self, address: str, size: int, download: Callable[..., Download], **blocks: Any) -> None:
        self._download = download
        super().__init__(filesystem(), address, size=size, **blocks)

    def _fetch_range(self, start: int, end: int) -> bytes:
        with contextlib.closing(self._download(span=(start, min(end, self.size)))) as download:
            return download.read(max(min(end, self.size) - start, 0))


def takes_ranges(address: str, size: int) -> bool:
    with (
        contextlib.suppress(aiohttp.ClientError, TimeoutError),  # The plain download then retries, or reports it.
        contextlib.closing(_Response("GET", address, {"Range": f"bytes={size - 1}-{size - 1}"})) as response,
    ):
        return response.status == 206 and not response.coding
    return False


@contextlib.contextmanager
def decoded(
    body: "io.BufferedReader[Any]", download: Download, name: str, compression: str | None
) -> Iterator[BinaryIO]:
    """The file inside a body. Many servers call a .gz file's own compression its content encoding."""
    head = body.peek()
    if download.coding and download.coding not in _CODINGS:
        raise UnavailableError(f"{name} comes in the content encoding {download.coding!r}. Download it, and pass that.")
    coding = _CODINGS.get(download.coding)
    if coding is None or (coding == compression and not _is_gzip_twice(head)):
        yield body
    else:
        with decompressed(body, coding, name) as stream:
            yield stream


def _is_gzip_twice(head: bytes) -> bool:
    with contextlib.suppress(zlib.error):
        return zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(head, 2) == b"\x1f\x8b"
    return False
