"""Decompression that reads every stream or frame of a file, and never ends early in silence."""

import bz2
import io
import lzma
import sys
from collections.abc import Callable
from typing import Any, BinaryIO

from databundle.base.errors import InputError

_INPUT_BYTES = 256 << 10


def _gzip() -> Any:
    from isal import igzip_lib

    return igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)


def _zstd() -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    window = zstd.DecompressionParameter.window_log_max
    return zstd.ZstdDecompressor(options={window: window.bounds()[1]})


_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": _gzip,
    "zstd": _zstd,
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
}
COMPRESSIONS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd", "bz2": "bz2", "xz": "xz"}


def decompressed(stream: BinaryIO, compression: str, place: str) -> BinaryIO:
    return io.BufferedReader(_Decompressed(stream, compression, place))


class _Decompressed(io.RawIOBase):
    """The standard file classes take a damaged second stream for padding, and stop there without a word."""

    def __init__(self, stream: BinaryIO, compression: str, place: str) -> None:
        self._stream = stream
        self._compression = compression
        self._place = place
        self._position = 0
        self._decompressor = _DECOMPRESSORS[compression]()

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        starved = False
        while True:
            data = b""
            if self._decompressor.eof:
                data = self._decompressor.unused_data.lstrip(b"\0")
                while not data:
                    if not (data := self._stream.read(_INPUT_BYTES)):
                        return 0
                    data = data.lstrip(b"\0")
                self._decompressor = _DECOMPRESSORS[self._compression]()
            elif starved or self._decompressor.needs_input:
                data = self._stream.read(_INPUT_BYTES)
                if starved and not data:
                    raise InputError(
                        f"{self._place} is cut short: its {self._compression} data has no end. Fetch it again."
                    )
            try:
                output = self._decompressor.decompress(data, len(buffer))
            except Exception as error:  # Each library has an error class of its own.
                raise InputError(
                    f"{self._place} is damaged, or is not {self._compression} data ({error}). "
                    "Fetch it again, or correct its name."
                ) from None
            if output:
                buffer[: len(output)] = output
                self._position += len(output)
                return len(output)
            starved = True
