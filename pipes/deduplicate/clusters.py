"""The transitive closure of links between documents.

A hash table leads from each position that is not the lowest of its cluster to a lower one. It takes 21 to 43 bytes for
each, and 64 while it doubles, however many links there are. Past a limit it lies in a mapped scratch file.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from databundle.arrays.ids import Offsets
from databundle.arrays.spill import scratch_file
from databundle.pipes.quality.compiling import INT, kernel, reads, writes
from databundle.pipes.quality.utf8 import mixed
from databundle.recipe.steps import Records

LINK = np.dtype([("position", "<i8"), ("kept", "<i8")])

_FREE = np.int64(-(2**63))
_AT_ONCE = 1 << 12  # Links, whose slots then stay in the processor's cache.
_SLOTS_AT_ONCE = 1 << 21
_SLOTS_IN_MEMORY = 1 << 24  # 256 MiB, for 12 million dropped documents.


def clustered(links: Iterable[Records]) -> Iterator[Records]:
    """Each linked position but the lowest of its cluster, with that one as `kept`."""
    table, used = _table(2), 0
    for records in links:
        for pairs in _parts(records.view(np.int64).reshape(-1, 2), _AT_ONCE):
            if (needed := used + len(pairs)) * 4 > len(table) * 3:
                table = _copied(table, _table(1 << (needed * 4 // 3).bit_length()))
            used += _link(table, pairs)
    for start in range(0, len(table), _SLOTS_AT_ONCE):
        _flatten(table, start, min(start + _SLOTS_AT_ONCE, len(table)))
        part = table[start : start + _SLOTS_AT_ONCE]
        if len(pairs := _filled(part)):
            yield pairs.view(LINK).ravel()


def _parts(pairs: Offsets, size: int) -> Iterator[Offsets]:
    return (pairs[start : start + size] for start in range(0, len(pairs), size))


def _filled(slots: Offsets) -> Offsets:
    return slots.compress(slots[:, 0] != _FREE, axis=0)


def _table(slots: int) -> Offsets:
    if slots <= _SLOTS_IN_MEMORY:
        return np.full((slots, 2), _FREE)
    with scratch_file() as file:
        free = np.full((min(slots, _AT_ONCE), 2), _FREE)
        for _ in range(slots // len(free)):  # With holes in the file, a full disk would kill the process.
            file.write(free.data)
        file.flush()
        return np.asarray(np.memmap(file, np.int64, "r+", shape=(slots, 2)))


def _copied(old: Offsets, new: Offsets) -> Offsets:
    for part in _parts(old, _AT_ONCE):
        _link(new, _filled(part))
    return new


@kernel()
def _home(table: Offsets, position: int) -> int:
    return int(np.int64(mixed(np.uint64(position)))) & len(table) - 1


@kernel()
def _slot(table: Offsets, position: int) -> int:
    """The one that it has, or would get."""
    slot = _home(table, position)
    while table[slot, 0] != position and table[slot, 0] != _FREE:
        slot = (slot + 1) & len(table) - 1
    return slot


@kernel()
def _lowest(table: Offsets, position: int) -> int:
    """It shortens the way for the next time."""
    before = -1
    while True:
        slot = _slot(table, position)
        if table[slot, 0] == _FREE:
            return position
        position = table[slot, 1]
        if before >= 0:
            table[before, 1] = position
        before = slot


@kernel(writes("int64", 2), reads("int64", 2))
def _link(table: Offsets, pairs: Offsets) -> int:
    """How many slots it has filled."""
    # Most links are known from another band. With no branch here, the processor waits for many slots at once.
    unknown, count = np.empty(len(pairs), np.int64), 0
    for index in range(len(pairs)):
        slot = _home(table, pairs[index, 0])
        unknown[count] = index
        count += (table[slot, 0] != pairs[index, 0]) | (table[slot, 1] != pairs[index, 1])
    filled = 0
    for index in unknown[:count]:
        one, other = _lowest(table, pairs[index, 0]), _lowest(table, pairs[index, 1])
        if one != other:
            slot = _slot(table, max(one, other))
            table[slot, 0], table[slot, 1] = max(one, other), min(one, other)
            filled += 1
    return filled


@kernel(writes("int64", 2), INT, INT)
def _flatten(table: Offsets, start: int, stop: int) -> None:
    for slot in range(start, stop):
        if table[slot, 0] != _FREE:
            table[slot, 1] = _lowest(table, table[slot, 1])
