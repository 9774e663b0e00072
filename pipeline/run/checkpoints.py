"""Decides whether a run starts afresh, resumes, is refused, or has nothing to do."""

import json
import posixpath
import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import xxhash

from databundle.arrays.batch import DROPPED, EMPTY
from databundle.base import bulk, storage
from databundle.base.addresses import is_remote, redact
from databundle.base.errors import InputError
from databundle.base.requests import concurrently
from databundle.base.settings import batch_bytes, core_count
from databundle.base.terminal import counted, log
from databundle.run.description import comparable, respelled, same_reading
from databundle.run.growth import files_to_gain, growth_of
from databundle.run.job import Job
from databundle.run.parts import Parts
from databundle.store.commit import work_folder
from databundle.store.differences import name_differences
from databundle.store.finding import find_run
from databundle.store.manifest import Manifest, Places, read_manifest

VERSION = 1
_SCAN = "scan"
_GROWS = "grows"


def work_left(places: Places, job: Job, *, incremental: bool, checksums: bool) -> Job | Manifest:
    """The job that remains to be done, which may be a growth; or the manifest of output that needs nothing."""
    manifest = read_manifest(places) if incremental else None
    if not manifest:
        return finished_output(places, job, checksums=checksums) or job
    growth = growth_of(places, job, manifest)
    if defect := _defect(places, manifest, checksums=False):
        raise _beyond_mending(defect)
    return growth or manifest


def finished_output(places: Places, job: Job, *, checksums: bool) -> Manifest | None:
    """The manifest, if this very run has been done and its files are intact. A different run is an error."""
    manifest = read_manifest(places)
    if not manifest:
        return None
    before, now = comparable(manifest, job.run)
    if before != now and (gained := files_to_gain(job, manifest)):
        raise InputError(
            f"{redact(places.prefix)} holds the output of a different run: the input has gained "
            f"{counted(gained, 'file')}.{name_differences(before, now)}\n"
            "Pass --incremental to add only what is new, or --overwrite to write it all again."
        )
    if before != now:
        raise InputError(
            f"{redact(places.prefix)} holds the output of a different run:{name_differences(before, now)}\n"
            "Pass --overwrite to replace it, or choose another --output-prefix."
        )
    if not (job.run["repeatable"] and manifest["run"]["repeatable"]):
        return None
    if not (defect := _defect(places, manifest, checksums=checksums)):
        return manifest
    if "growths" in manifest:  # One run over all its files would give other shards.
        raise _beyond_mending(defect)
    log.warning("%s, so the output is written again.", defect)
    return None


def _beyond_mending(defect: str) -> InputError:
    return InputError(f"{defect}. Restore it from a copy, or pass --overwrite to write all the output again.")


def _defect(places: Places, manifest: Manifest, *, checksums: bool) -> str | None:
    dropped_empty = any(EMPTY.removeprefix(DROPPED) in each["dropped"] for each in manifest["counts"].values())
    if len(manifest["run"]["keys"]) > 1 and dropped_empty and "run_version" not in manifest:
        return f"{redact(places.prefix)} lacks the records that are empty in one key"
    files = places.files(manifest)
    sizes = bulk.sizes(files)
    changed = [address for address, record in files.items() if sizes.get(address) != record["size"]]
    # Checksums in a bucket would mean downloading everything; `verify` does that.
    if checksums and not changed and not is_remote(places.prefix):
        found = concurrently(storage.describe, list(files), core_count())
        changed = [address for address, record in zip(files, found, strict=True) if record != files[address]]
    return f"{redact(changed[0])} is missing or has changed" if changed else None


def refuse_to_replace_others(places: Places, job: Job) -> None:
    """The names that this run may write must not be its own input, or belong to a run with another prefix."""
    splits = [split for each in job.passes for split in each.splits] if job.names_splits else [None]
    folder = posixpath.dirname(places.prefix)
    inputs = {name for reading in job.run["readings"] for name in reading["inputs"]}
    sharded = job.grows or any(recipe.shard_size for recipe in job.recipes.values())
    own = read_manifest(places)
    listed = places.files(own) if own else {}
    keys, extension = job.run["keys"].items(), job.writer.extensions[0]
    inner_folders = {
        posixpath.dirname(job.writer.shard_name(places.stem, split, None, key, described["level"]))
        for split, (key, described) in product(splits, keys)
    }

    def is_ours(file: str) -> bool:
        numbers: Sequence[int | None] = [*map(int, re.findall(r"\d+", file))] if sharded else [None]
        return any(
            file == job.writer.shard_name(places.stem, split, number, key, described["level"]) + extension
            for split, number, (key, described) in product(splits, numbers, keys)
        )

    def is_taken(address: str) -> bool:
        return redact(address) in inputs or (address not in listed and bool(find_run(address.removesuffix(extension))))

    names = [
        posixpath.join(inner, n) for inner in inner_folders for n in storage.names_in(posixpath.join(folder, inner))
    ]
    present = [posixpath.join(folder, name) for name in sorted(names) if is_ours(name)]
    for address, taken in zip(present, concurrently(is_taken, present), strict=True):
        if taken:
            whose = "this run's own input" if redact(address) in inputs else "the output of another run"
            raise InputError(f"{redact(address)} is {whose}. Choose another --output-prefix, or pass --overwrite.")


class Checkpoints:
    """The unfinished work of one run. Its folder is named by a hash of the run, so that no other can mix with it."""

    def __init__(self, places: Places, job: Job) -> None:
        self._places = places
        self._repeatable = job.run["repeatable"]
        self._description: dict[str, Any] = {
            **job.run,
            "order of keys": list(job.run["keys"]),
            "checkpoint version": VERSION,
            "DATABUNDLE_BATCH_BYTES": batch_bytes(),
            "partitions": [len(each.flattened.partitions) for each in job.passes],
        }
        if job.grows:
            self._description[_GROWS] = xxhash.xxh3_128_hexdigest(json.dumps(job.grows).encode())
        self._name = xxhash.xxh3_64_hexdigest(json.dumps(self._description, sort_keys=True).encode())
        for name in set(storage.names_in(work_folder(places))) - {self._name}:
            if with_checkpoints(f"{work_folder(places)}/{name}") == self._description:
                self._name = name
        self.folder = f"{work_folder(places)}/{self._name}"
        self.marker = f"{self.folder}/run.json"
        self.staging = f"{self.folder}/staged"
        self.parts = [
            Parts(f"{self.folder}/{number}", each.is_assembled, job.writer.header_bytes)
            for number, each in enumerate(job.passes)
        ]

    def exist(self) -> bool:
        return _has_scanned(self.folder) or any(parts.survey()[0] for parts in self.parts)

    def scan_folder(self, number: int) -> str:
        return f"{self.folder}/{_SCAN}{number}"

    def open(self, *, overwrite: bool, shared: bool) -> None:
        """With `shared`, other members of a job array may be at work here, so this run's own parts always stay."""
        for name in storage.names_in(work_folder(self._places)):
            if name == self._name:
                continue
            other = f"{work_folder(self._places)}/{name}"
            if not overwrite and (described := with_checkpoints(other)) and described["repeatable"]:
                self._take_over(other, described, shared=shared)
            storage.remove_folder(other)
        if not shared and (overwrite or not self._repeatable):
            storage.remove_folder(self.folder)
        for parts in self.parts if len(self._description["keys"]) > 1 else ():
            parts.remove(lambda part: part.version == 1 and any(what == EMPTY for _, what in part.counts))
        if not storage.exists(self.marker):
            storage.put(self.marker, json.dumps(self._description).encode())  # Indenting is slow.

    def _take_over(self, folder: str, described: Mapping[str, Any], *, shared: bool) -> None:
        """Refuse to lose another run's work. That of a growth is outdated as soon as yet more files arrive."""
        grows = _GROWS in self._description
        if self._adopt(folder, described):
            return
        if grows and _GROWS in described and not shared:
            log.info("The new files are not those of the unfinished growth, so it starts again.")
            return
        remedy = f"delete {redact(folder)} to give it up" if grows else "pass --overwrite to start afresh"
        raise InputError(
            f"{redact(self._places.meta)} holds the unfinished work of a different run:"
            f"{name_differences(described, self._description)}\nRestore that to carry on, or {remedy}."
        )

    def _adopt(self, folder: str, described: Mapping[str, Any]) -> bool:
        """Take over another run's work if this run needs all of it, as when only another split's input was mended."""
        ours, moves = self._description, []
        if _has_scanned(folder) or any(described.get(n) != ours[n] for n in ours.keys() - {"readings", "partitions"}):
            return False
        for number, reading in enumerate(described["readings"]):
            if Parts(source := f"{folder}/{number}").survey()[0]:
                same = [
                    parts for parts, own in zip(self.parts, ours["readings"], strict=True) if same_reading(reading, own)
                ]
                if not same:
                    return False
                moves.append((source, same[0].folder))
        for source, target in moves:  # Each checkpoint after the ids that it vouches for, and the first ones last.
            for name in sorted(storage.names_in(source), key=lambda name: (name.endswith(".tokens"), name))[::-1]:
                storage.move(f"{source}/{name}", f"{target}/{name}")
        return True

    def discard(self) -> None:
        storage.remove_folder(work_folder(self._places))


def with_checkpoints(folder: str) -> Mapping[str, Any] | None:
    if not storage.exists(f"{folder}/run.json"):
        return None
    described: dict[str, Any] = respelled(json.loads(storage.read(f"{folder}/run.json")))
    begun = any(Parts(f"{folder}/{number}").survey()[0] for number in range(len(described["readings"])))
    return described if begun or _has_scanned(folder) else None


def _has_scanned(folder: str) -> bool:
    return any(name.startswith(_SCAN) for name in storage.names_in(folder))
