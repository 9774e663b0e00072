"""Finds the run that a prefix or the path of a shard belongs to."""

import posixpath
import re
from collections.abc import Iterator

from databundle.base import storage
from databundle.store.conversations import label_pairs
from databundle.store.manifest import Manifest, Pair, Places, read_manifest


def find_run(address: str) -> tuple[Places, Manifest, list[Pair]] | None:
    """The run with this prefix and all its pairs, or the run with pairs whose names begin so, and those.

    Conversations always come with their labels.
    """
    for places in _possible_runs(address):
        if manifest := read_manifest(places):
            paths = [places.pair(pair["name"]) + "_" for pair in manifest["pairs"]]
            pairs = [
                pair
                for pair, path in zip(manifest["pairs"], paths, strict=True)
                if places.prefix == address or path.startswith((address + "_", address + "/"))
            ]
            if pairs:
                names, labels = {pair["name"] for pair in pairs}, label_pairs(manifest)
                names |= {labels[name]["name"] for name in names & labels.keys()}
                return places, manifest, [pair for pair in manifest["pairs"] if pair["name"] in names]
    return None


def _possible_runs(address: str) -> Iterator[Places]:
    folder, name = posixpath.split(address)
    # A pair's name is its run's prefix and then some words. So is that of its folder, if it has one.
    ends = [len(name), *(match.start() for match in reversed([*re.finditer("_", name)]) if match.start())]
    yield from (Places(posixpath.join(folder, name[:end])) for end in ends)
    outer, own = posixpath.split(folder)
    if name.startswith(own + "_"):
        yield from (Places(posixpath.join(outer, name[:end])) for end in ends if end < len(own))
    if len(ends) == 1 and storage.exists(address + ".bin"):  # nanoGPT prescribes the whole name.
        yield from runs_with_shard(address)


def runs_with_shard(address: str) -> list[Places]:
    """The runs in a folder that have the provenance of a shard of this name."""
    folder, name = posixpath.split(address)
    stems = [file.removesuffix(".meta") for file in storage.names_in(folder) if file.endswith(".meta")]
    return [run for stem in stems if storage.exists((run := Places(posixpath.join(folder, stem))).provenance(name))]
