"""Finds the titles of a run's MediaWiki pages. Provenance holds only their numbers, so the dump is read again."""

import contextlib
import os
from collections.abc import Iterator, Sequence

from databundle.arrays.batch import Source
from databundle.base.errors import DataBundleError
from databundle.loaders.loading import load
from databundle.recipe.recipe import recipe_of
from databundle.store.manifest import Reading

Place = tuple[Source, int]

_MOST_BYTES = 128 << 20  # A few seconds of reading.


def find_titles(places: set[Place], readings: Sequence[Reading]) -> dict[Place, str]:
    """Those of pages near the start of a local dump that has not changed."""
    titles: dict[Place, str] = {}
    left = _MOST_BYTES
    for file, encoding in _unchanged({source.file for source, _ in places}, readings):
        with contextlib.suppress(DataBundleError):  # The page's number still says where it is.
            bundle = load({"dump": file}, format="mediawiki", json_keys="title", encoding=encoding, on_error="skip")
            for chunk in (chunk for part in recipe_of(bundle["dump"]).partitions for chunk in part.chunks()):
                batch = chunk.read()
                met = ((batch.place(row), title) for row, title in enumerate(batch["title"].to_pylist()))
                titles |= {place: title for place, title in met if place in places}
                if len(titles) == len(places) or (left := left - chunk.nbytes) < 0:
                    return titles
    return titles


def _unchanged(files: set[str], readings: Sequence[Reading]) -> Iterator[tuple[str, str]]:
    """Each file with its encoding."""
    for reading in readings:
        for file in filter(os.path.isfile, sorted(files & reading["inputs"].keys())):
            then, now = reading["inputs"][file], os.stat(file)
            if (then["size"], then["fingerprint"]) == (now.st_size, str(now.st_mtime_ns)):
                yield file, (reading["load"] or {}).get("encoding", "utf-8")
