"""The keys that a finished run keeps, for later runs to meet.

A set is an index, `keys/<growth>-<number of the Scan>-<name>.json`, and numbered files beside it: `.keys` are plain
records in the order of their hashes, and `.places` lead from their positions to the copies that stayed.
"""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

from databundle.arrays.ids import Offsets, offsets_of
from databundle.base import bulk, storage
from databundle.base.addresses import redact
from databundle.base.errors import InputError
from databundle.base.storage import FileRecord
from databundle.recipe.steps import Records, Scan, StoredAs

VERSION = 1
_INDEX = re.compile(r"\.meta/keys/(?P<growth>\d+)-(?P<number>\d+)-(?P<name>\w+)\.json$")


class KeyFile(TypedDict):
    file: FileRecord
    lowest: int  # Of its hashes.
    highest: int


class PlaceFile(TypedDict):
    file: FileRecord
    start: int  # The position of its first row.


class Index(TypedDict):
    version: int
    settings: Mapping[str, Any]
    fields: list[str]
    kind: str | None  # The type of the records, if there are any.
    partitions: int
    keys: list[KeyFile]
    places: list[PlaceFile]


def stem_of(growth: int, number: int, stored: StoredAs) -> str:
    return f"keys/{growth:04d}-{number}-{stored.name}"


def files_of(stem: str, index: Index) -> dict[str, FileRecord]:
    keys = {_numbered(stem, number, "keys"): each["file"] for number, each in enumerate(index["keys"])}
    return keys | {_numbered(stem, number, "places"): each["file"] for number, each in enumerate(index["places"])}


def _numbered(stem: str, number: int, ending: str) -> str:
    return f"{stem}-{number:08d}.{ending}"


@dataclass(frozen=True)
class KeySet:
    stem: str
    checksum: str  # Of the index, which has those of the other files.
    index: Index

    @classmethod
    def open(cls, address: str, record: FileRecord) -> KeySet:
        if not storage.exists(address):
            raise _damaged(address, "missing")
        index = json.loads(_read(address, record))
        if index["version"] != VERSION:
            raise InputError(f"{redact(address)} has version {index['version']}, from a newer databundle. Upgrade.")
        return cls(address.removesuffix(".json"), record["checksum"], index)

    @property
    def files(self) -> dict[str, FileRecord]:
        return files_of(self.stem, self.index)

    def places(self) -> list[tuple[int, str]]:
        return [(each["start"], _numbered(self.stem, n, "places")) for n, each in enumerate(self.index["places"])]

    def meeting(self, keys: Records, shift: int) -> Iterator[Records]:
        """Its keys that share a hash with `keys`, which are in order. It reads one file at a time."""
        hashes = keys["hash"]
        hashes = hashes[np.append(True, hashes[1:] != hashes[:-1])]
        lowest, highest = int(hashes[0]), int(hashes[-1])
        for number, each in enumerate(self.index["keys"]):
            if each["highest"] < lowest or each["lowest"] > highest:
                continue
            start = np.searchsorted(hashes, np.uint64(each["lowest"]))
            if len(sought := hashes[start : np.searchsorted(hashes, np.uint64(each["highest"]), "right")]):
                stored = np.frombuffer(_read(_numbered(self.stem, number, "keys"), each["file"]), keys.dtype)
                found = stored.take(_equal_to(np.ascontiguousarray(stored["hash"]), sought))
                found["position"] += shift
                yield found


def _equal_to(hashes: Any, sought: Any) -> Offsets:
    """Both are in order, and the last of `hashes` is the highest of all."""
    starts = np.searchsorted(hashes, sought)
    starts = starts[hashes[starts] == sought]
    counts = np.searchsorted(hashes, hashes[starts], "right") - starts
    found: Offsets = np.repeat(starts - offsets_of(counts)[:-1], counts) + np.arange(counts.sum())
    return found


def key_sets(files: Mapping[str, FileRecord], scan: Scan, subject: str, number: int | None = None) -> list[KeySet]:
    """Among the files of a run, which `subject` names, the sets for a Scan; with `number`, those of that Scan alone."""
    stored = scan.stored
    assert stored
    indexes = {address: found for address in sorted(files) if (found := _INDEX.search(address))}
    named = [a for a, each in indexes.items() if each["name"] == stored.name and number in (None, int(each["number"]))]
    if not named:
        remedy = f"Write it again with --dedup {stored.name} and --overwrite"
        if others := " ".join(sorted({each["name"] for each in indexes.values()} - {stored.name})):
            raise InputError(f"{subject} has no keys for {stored.name}. {remedy}, or use only --dedup {others} here.")
        raise InputError(f"{subject} has no keys, as it was not deduplicated. {remedy}.")
    opened, settings = (
        [KeySet.open(address, files[address]) for address in named],
        json.loads(json.dumps(stored.settings)),
    )
    if not (fitting := [each for each in opened if each.index["settings"] == settings]):
        before = opened[0].index["settings"]
        differences = "; ".join(
            f"{name} was {json.dumps(before.get(name))} and is now {json.dumps(settings.get(name))}"
            for name in {**before, **settings}
            if before.get(name) != settings.get(name)
        )
        raise InputError(
            f"The keys for {stored.name} in {subject} were made with other settings: {differences}. "
            "Use the options and the version that made that run, or write it again with these and --overwrite."
        )
    # Another corpus may call its text otherwise, but fields that were kept apart stay so.
    fitting = [each for each in fitting if each.index["fields"] == list(scan.reads)] or fitting
    records = {address: record for each in fitting for address, record in each.files.items()}
    sizes = bulk.sizes(records)
    for address, record in records.items():
        if sizes.get(address) != record["size"]:
            raise _damaged(address, "damaged" if address in sizes else "missing")
    return fitting


def check_file(file: tuple[str, FileRecord]) -> None:
    if storage.describe(file[0]) != file[1]:
        raise _damaged(file[0])


def shifts(sets: Sequence[KeySet]) -> list[int]:
    """For each set, by how many partitions its rows come before the new ones."""
    firsts = offsets_of([each.index["partitions"] for each in sets])
    return list((firsts[:-1] - firsts[-1]).tolist())


def _read(address: str, record: FileRecord) -> bytes:
    checksum = storage.Checksum()
    checksum.update(data := storage.read(address))
    if checksum.record != record:
        raise _damaged(address)
    return data


def _damaged(address: str, state: str = "damaged") -> InputError:
    prefix = posixpath.dirname(posixpath.dirname(address)).removesuffix(".meta")
    return InputError(redact(f"{address} is {state}. Copy it again, or write the run {prefix} again with --overwrite."))
