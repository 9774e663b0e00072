"""Reading ids from a flat file: mapped on a disk, by ranges in a bucket."""

from typing import Any

import numpy as np
import pyarrow as pa

from databundle.arrays.ids import Ids, Offsets, offsets_of
from databundle.base import storage
from databundle.base.addresses import is_remote
from databundle.base.errors import InputError

_CHEAPER_TO_READ_THAN_SKIP = 1 << 20  # Bytes between two ranges, against the cost of one more request.


def load_bytes(address: str) -> pa.Buffer:
    """A local file mapped, or a remote one fetched."""
    if is_remote(address):
        return pa.py_buffer(storage.read(address))
    with storage.explained(address, "read"), pa.memory_map(address) as file:
        return file.read_buffer()


def gather(ids: Ids, starts: Offsets, lengths: Offsets) -> Ids:
    """The given runs of `ids`, one after another."""
    runs = pa.LargeListViewArray.from_arrays(np.ascontiguousarray(starts), np.ascontiguousarray(lengths), pa.array(ids))
    gathered: Ids = runs.flatten().to_numpy()
    return gathered


class TokenFile:
    def __init__(self, address: str, dtype: np.dtype[Any], header_bytes: int = 0) -> None:
        self.address = address
        self.dtype = dtype
        self._header_bytes = header_bytes
        self._mapped: Ids | None = None
        if not is_remote(address):
            buffer = load_bytes(address)[header_bytes:]
            self._mapped = np.frombuffer(buffer, dtype, buffer.size // dtype.itemsize)

    def read(self, start: int, stop: int) -> Ids:
        if start == stop:
            return np.zeros(0, self.dtype)
        if self._mapped is not None:
            return self._complete(self._mapped[start:stop], stop - start)
        return self.gather(np.array([start]), np.array([stop - start]))

    def gather(self, starts: Offsets, lengths: Offsets) -> Ids:
        """Runs that do not overlap, in the order given."""
        if self._mapped is not None:
            self._complete(self._mapped, int((starts + lengths).max(initial=0)))
            return gather(self._mapped, starts, lengths)
        width = self.dtype.itemsize
        order = np.argsort(starts)
        begins, ends = starts[order], (starts + lengths)[order]
        apart = (begins[1:] - ends[:-1]) * width > _CHEAPER_TO_READ_THAN_SKIP
        begins, ends = begins[np.append(True, apart)], ends[np.append(apart, True)]
        byte_starts, byte_stops = ((self._header_bytes + places * width).tolist() for places in (begins, ends))
        data = b"".join(storage.read_ranges(self.address, byte_starts, byte_stops))
        places = offsets_of(ends - begins)
        fetched = self._complete(np.frombuffer(data, self.dtype, len(data) // width), int(places[-1]))
        request = np.searchsorted(begins, starts, side="right") - 1
        return gather(fetched, starts - begins[request] + places[request], lengths)

    def _complete(self, ids: Ids, needed: int) -> Ids:
        if len(ids) < needed:
            raise InputError(f"{self.address} is cut short. Copy it again, or write it again with --overwrite.")
        return ids
