"""Files of records in numbered buckets, of which any range can be read alone, from a disk or an object store."""

import json
import struct
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash

from databundle.arrays.ids import Offsets, offsets_of
from databundle.base import storage
from databundle.base.addresses import redact
from databundle.base.errors import UnsoundWorkError
from databundle.recipe.steps import Records

_VERSION = 1
_SIZES = struct.Struct("<III")  # The version, the bytes of the records' type in JSON, and the number of entries.
_LONGEST_HEADER = 1 << 28
_ENTRY = np.dtype([("bucket", "<i8"), ("records", "<i8"), ("checksum", "<u8")])


def write_buckets(address: str, records: Records, buckets: Offsets) -> None:
    """The file appears whole or not at all. Within a bucket, the records keep their order."""
    small = buckets.astype(np.uint16) if buckets.max(initial=0) < 2**16 else buckets  # NumPy sorts these by radix.
    order = np.argsort(small, kind="stable")
    records, buckets = records[order], buckets[order]
    starts = np.flatnonzero(np.diff(buckets, prepend=-1))
    entries = np.zeros(len(starts), _ENTRY)
    entries["bucket"], entries["records"] = buckets[starts], np.diff(starts, append=len(records))
    entries["checksum"] = _checksums(records, entries["records"])
    kind = dtype_to_json(records.dtype).encode()
    storage.put(address, b"".join([_SIZES.pack(_VERSION, len(kind), len(entries)), kind, entries.data, records.data]))


def dtype_to_json(dtype: np.dtype[np.void]) -> str:
    return json.dumps(dtype.descr)


def dtype_from_json(text: str | bytes) -> np.dtype[np.void]:
    return np.dtype([tuple(member) for member in json.loads(text)])


def _checksums(records: Records, counts: Offsets) -> list[int]:
    data, edges = records.view(np.uint8).data, (offsets_of(counts) * records.itemsize).tolist()
    return [xxhash.xxh3_64_intdigest(data[start:stop]) for start, stop in pairwise(edges)]


class BucketFile(NamedTuple):
    address: str
    start: int  # Of the records, in bytes.
    dtype: np.dtype[np.void]
    entries: Records

    @classmethod
    def open(cls, address: str) -> "BucketFile":
        try:
            version, kind_bytes, count = _SIZES.unpack(storage.read(address, 0, _SIZES.size))
            start = _SIZES.size + kind_bytes + count * _ENTRY.itemsize
            if version != _VERSION or start > _SIZES.size + _LONGEST_HEADER:
                raise _damaged(address)
            header = storage.read(address, _SIZES.size, start)
            return cls(
                address, start, dtype_from_json(header[:kind_bytes]), np.frombuffer(header, _ENTRY, count, kind_bytes)
            )
        except (ValueError, TypeError, struct.error):
            raise _damaged(address) from None

    def read(self, first: int, stop: int) -> Records:
        """The records of a range of buckets."""
        low, high = np.searchsorted(self.entries["bucket"], [first, stop])
        begin, end = (self.start + offsets_of(self.entries["records"])[[low, high]] * self.dtype.itemsize).tolist()
        data = storage.read(self.address, begin, end) if end > begin else b""
        if len(data) != end - begin:
            raise _damaged(self.address)
        records, entries = np.frombuffer(data, self.dtype), self.entries[low:high]
        if _checksums(records, entries["records"]) != entries["checksum"].tolist():
            raise _damaged(self.address)
        return records


def read_buckets(files: Sequence[BucketFile], first: int, stop: int) -> Records:
    return np.concatenate([file.read(first, stop) for file in files])


def _damaged(address: str) -> UnsoundWorkError:
    return UnsoundWorkError(f"{redact(address)} has changed since it was written. Run the same command again.")
