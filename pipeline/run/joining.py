"""Moves the ids that lanes have written, each partition in files of its own, to the main token files."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from databundle.base import storage
from databundle.base.storage import Checksum, Sink
from databundle.run.parts import Part, Parts, Stretch, damaged

_OF_ONE_PARTITION = re.compile(r".*-[0-9a-f]{32}-\d+-\d+\.tokens")


def join(store: Parts, parts: Sequence[Part], main: Sequence[Sink]) -> None:
    """`parts` are those of one partition. At every moment, each checkpoint names a file that has its ids."""
    outside = [part for part in parts if _OF_ONE_PARTITION.fullmatch(part.stretches[0].file)]
    moved = [replace(part, stretches=[]) for part in outside]
    for key, sink in enumerate(main if outside else ()):
        read: dict[str, Checksum] = {}
        for old, new in zip(outside, moved, strict=True):
            start, stretch = sink.tell(), old.stretches[key]
            address = f"{store.folder}/{stretch.file}"
            for offset, block in _checked(address, stretch, read.setdefault(stretch.file, Checksum())):
                sink.copy(address, offset, block)
            new.stretches.append(Stretch(sink.name, start, sink.record))
        sink.sync()
        sink.uncache()
    for part in moved:
        store.put(part, [store.tables_of(part)])
    for file in {stretch.file for part in outside for stretch in part.stretches}:
        storage.remove(f"{store.folder}/{file}")


def _checked(address: str, stretch: Stretch, read: Checksum) -> Iterator[tuple[int, memoryview]]:
    """A stretch's bytes, mapped, and where they begin. `read` covers the file as far as it has been read."""
    if (storage.size(address) or 0) < stretch.so_far["size"]:
        raise damaged(address)
    for stop in (stretch.start, stretch.so_far["size"]):
        while (offset := read.size) < stop:
            block = np.memmap(address, np.uint8, "r", offset, min(storage.BLOCK_BYTES, stop - offset)).data
            read.update(block)
            yield from [(offset, block)] * (offset >= stretch.start)
    if read.record != stretch.so_far:
        raise damaged(address)
