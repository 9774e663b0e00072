"""Sorting and grouping the keys of a Scan. NumPy's own sorts, indexing and joins are slow on records."""

from collections.abc import Sequence

import numpy as np

from databundle.arrays.ids import Offsets
from databundle.recipe.steps import Records


def joined(pieces: Sequence[Records]) -> Records:
    return np.concatenate([np.ascontiguousarray(piece).view(np.uint8) for piece in pieces]).view(pieces[0].dtype)


def by_hash(keys: Records) -> Records:
    """A stable sort. Sorting plain numbers is the quickest, so each key's index rides in the low bits of its hash."""
    low = np.uint64((1 << len(keys).bit_length()) - 1)
    order = keys["hash"] & ~low
    order |= np.arange(len(keys), dtype=np.uint64)
    order.sort()
    order &= low
    keys = keys.take(order.view(np.int64))
    hashes = keys["hash"]
    if (hashes[1:] < hashes[:-1]).any():  # Some differ in those low bits alone.
        keys = keys.take(np.argsort(hashes, kind="stable"))
    return np.asarray(keys)


def firsts(keys: Records, identity: Sequence[str] = ("hash",)) -> Offsets:
    """For keys in the order of their hashes: the index of the first one that equals each in the fields `identity`."""
    found = _run_starts(keys, ["hash"])
    if all(np.array_equal(keys[name], keys[name][found]) for name in identity if name != "hash"):
        return found
    order = np.lexsort([keys[name] for name in identity])
    found[order] = order[_run_starts(keys.take(order), identity)]
    return found


def _run_starts(keys: Records, names: Sequence[str]) -> Offsets:
    starts = np.arange(len(keys))
    starts[1:] *= np.logical_or.reduce([keys[name][1:] != keys[name][:-1] for name in names])
    return np.maximum.accumulate(starts)
