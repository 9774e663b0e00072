"""The files of a Scan. Each appears whole and is checked when read, on a disk or in an object store."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import xxhash

from databundle.arrays.ids import Offsets, offsets_of
from databundle.base import storage
from databundle.base.addresses import redact
from databundle.base.errors import UnsoundWorkError
from databundle.base.settings import batch_bytes
from databundle.execution.executor import Executor
from databundle.recipe.steps import Records

_ENTRY = np.dtype([("start", "<i8"), ("checksum", "<u8")])
_SEAL_BYTES = 8


def bytes_at_once() -> int:
    """How much of keys is held before it is written, and how much is reduced at a time."""
    return 4 * batch_bytes()


class BucketFile(NamedTuple):
    """Numbered buckets, of which any range can be read alone. This is JSON, and the index stays in the file."""

    name: str  # Within the Scan's folder, which other machines may know by another path.
    kind: str  # The type of its records.
    first: int
    stop: int
    index_checksum: int

    @classmethod
    def write(cls, folder: str, name: str, kind: np.dtype[np.void], first: int, buckets: Sequence[Any]) -> BucketFile:
        index = np.zeros(len(buckets) + 1, _ENTRY)
        index["start"] = index.nbytes + offsets_of(list(map(len, buckets)))
        index["checksum"][:-1] = list(map(xxhash.xxh3_64_intdigest, buckets))
        storage.put(f"{folder}/{name}", b"".join([index.data, *buckets]))
        return cls(name, dtype_to_json(kind), first, first + len(buckets), xxhash.xxh3_64_intdigest(index.data))

    @classmethod
    def of_records(cls, folder: str, name: str, records: Records, buckets: Offsets) -> BucketFile:
        """Within a bucket, the records keep their order."""
        first, order, edges = grouped(buckets)
        data, edges = records.take(order).view(np.uint8).data, edges * records.itemsize
        return cls.write(folder, name, records.dtype, first, _cut(data, edges))

    def sizes(self, folder: str) -> Offsets:
        index = self._index(folder, self.first, self.stop)
        if xxhash.xxh3_64_intdigest(index.data) != self.index_checksum:
            raise _damaged(f"{folder}/{self.name}")
        return np.diff(index["start"])

    def read(self, folder: str, first: int, stop: int) -> bytes:
        first, stop, address = max(first, self.first), min(stop, self.stop), f"{folder}/{self.name}"
        if first >= stop:
            return b""
        index = self._index(folder, first, stop)
        begin, end = index["start"][[0, -1]].tolist()
        if not 0 <= end - begin < 1 << 36 or begin < 0:
            raise _damaged(address)
        data = storage.read(address, begin, end) if end > begin else b""
        checksums = map(xxhash.xxh3_64_intdigest, _cut(memoryview(data), index["start"] - begin))
        if list(checksums) != index["checksum"][:-1].tolist():
            raise _damaged(address)
        return data

    def records(self, folder: str, first: int, stop: int) -> Records:
        return np.frombuffer(self.read(folder, first, stop), dtype_from_json(self.kind))

    def _index(self, folder: str, first: int, stop: int) -> Records:
        begin, end = (first - self.first) * _ENTRY.itemsize, (stop - self.first + 1) * _ENTRY.itemsize
        if len(data := storage.read(f"{folder}/{self.name}", begin, end)) != end - begin:
            raise _damaged(f"{folder}/{self.name}")
        return np.frombuffer(data, _ENTRY)


def _cut(data: memoryview, edges: Offsets) -> list[memoryview]:
    return [data[start:stop] for start, stop in pairwise(edges.tolist())]


def grouped(buckets: Offsets) -> tuple[int, Offsets, Offsets]:
    """The lowest bucket, a stable order by bucket, and where each bucket begins in that order."""
    buckets = buckets - (first := int(buckets.min()))
    counts = np.bincount(buckets)
    small = buckets.astype(np.uint16) if len(counts) <= 2**16 else buckets  # NumPy sorts these by radix.
    return first, np.argsort(small, kind="stable"), offsets_of(counts)


def bucket_ranges(folder: str, files: Iterable[BucketFile], buckets: int, more_bytes: int = 0) -> list[tuple[int, int]]:
    """Ranges that are small enough to hold, as far as single buckets are. `more_bytes` is spread over them all."""
    sizes = np.zeros(buckets, np.int64)
    for file in files:
        sizes[file.first : file.stop] += file.sizes(folder)
    used = np.flatnonzero(sizes)
    shares = offsets_of(sizes + more_bytes // max(buckets, 1))[used] // bytes_at_once()
    return list(pairwise([*used[np.unique(shares, return_index=True)[1]].tolist(), buckets]))


def dtype_to_json(dtype: np.dtype[np.void]) -> str:
    return json.dumps(dtype.descr)


def dtype_from_json(text: str) -> np.dtype[np.void]:
    return np.dtype([tuple(member) for member in json.loads(text)])


def put_sealed(address: str, data: bytes) -> storage.FileRecord:
    return storage.put(address, data + xxhash.xxh3_64_digest(data))


def read_sealed(address: str) -> bytes:
    data = storage.read(address)
    if xxhash.xxh3_64_digest(body := data[:-_SEAL_BYTES]) != data[-_SEAL_BYTES:]:
        raise _damaged(address)
    return body


def note(address: str, value: Any) -> Any:
    """Say that some work is done, and what came of it. The value is returned as it will be read."""
    put_sealed(address, text := json.dumps(value).encode())
    return json.loads(text)


def noted(address: str) -> Any:
    return json.loads(read_sealed(address))


def once(address: str, work: Callable[[], Any]) -> Any:
    """What the work gave, now or in an earlier attempt."""
    return noted(address) if storage.exists(address) else note(address, work())


def each_once(executor: Executor, folder: str, work: Callable[[Any], Any], tasks: Sequence[Any]) -> Iterator[Any]:
    """`once` for each task. They must be the same in every attempt."""
    return executor.map(partial(_one_task, folder, work), enumerate(tasks))


def _one_task(folder: str, work: Callable[[Any], Any], task: tuple[int, Any]) -> Any:
    return once(f"{folder}/{task[0]}.done", partial(work, task[1]))


def _damaged(address: str) -> UnsoundWorkError:
    return UnsoundWorkError(f"{redact(address)} has changed since it was written. Run the same command again.")
