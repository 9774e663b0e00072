"""Counts that were slow to get, kept in memory and in the user's cache folder."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path

import xxhash

from databundle.base import storage
from databundle.base.settings import cache_folder

# Part of every key, so that entries of another version are never met. Raise it when a count changes its meaning.
_VERSION = 1

_in_memory: dict[Path, dict[str, int]] = {}


def remembered(key: object, compute: Callable[[], dict[str, int]]) -> dict[str, int]:
    """What `compute` gave for this key before, or gives now. `key` is JSON values that decide the result."""
    name = _digest([_VERSION, key])
    try:
        path = cache_folder() / "compare" / name[:2] / f"{name}.json"
    except OSError:
        return compute()
    if path not in _in_memory:
        if (counts := _read(path)) is None:
            counts = compute()
            with contextlib.suppress(OSError):  # A full or read-only cache costs time, and must not cost the answer.
                storage.put(str(path), json.dumps({"counts": counts, "check": _digest([name, counts])}).encode())
        _in_memory[path] = counts
    return dict(_in_memory[path])


def _read(path: Path) -> dict[str, int] | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        entry = json.loads(path.read_bytes())
        if entry["check"] == _digest([path.stem, entry["counts"]]):
            return dict(entry["counts"])
    return None


def _digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())
