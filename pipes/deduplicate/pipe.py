"""The pipe: it checks its arguments, and adds a Scan for each method."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

from databundle.base.addresses import redact
from databundle.base.errors import InputError, UsageError
from databundle.base.storage import FileRecord
from databundle.pipes.deduplicate.exact import ExactCopies
from databundle.pipes.pipe import Pipe, having, scan_splits
from databundle.recipe.key_sets import key_sets
from databundle.recipe.scans import Earlier
from databundle.recipe.steps import Scan
from databundle.store.manifest import output_places, read_manifest
from databundle.tables.bundle import DataBundle
from databundle.tokenizers.tokenizer import check_choice

METHODS = ("exact", "near", "lines")

Prefix = str | os.PathLike[str]


class Deduplicate(Pipe):
    """Keeps the first copy of each text. Between splits, a held-out split keeps its copy and train loses it.

    The methods are "exact" (the default), "near" and "lines", and run in that order. `threshold` is the similarity
    for "near". `against` names the prefixes of earlier deduplicated runs, whose texts are dropped too. Several fields
    count as one document, but "lines" works on each alone.
    """

    def __init__(
        self,
        *methods: str,
        threshold: float | None = None,
        against: Prefix | Sequence[Prefix] = (),
        field_name: str | Sequence[str] = "text",
        num_proc: int | None = None,
    ) -> None:
        for method in methods:
            check_choice("method", method, METHODS)
        self._methods = [method for method in METHODS if method in (methods or ["exact"])]
        if threshold is not None and "near" not in self._methods:
            raise UsageError("--dedup-threshold is the similarity for the method near. Add that, or leave it out.")
        self._fields = (field_name,) if isinstance(field_name, str) else tuple(dict.fromkeys(field_name))
        if not self._fields:
            raise UsageError("field_name names no field. Give the one that holds the text.")
        self._against = [against] if isinstance(against, str | os.PathLike) else list(against)
        self._pinned: Sequence[str] | None = None
        self._scans = list(self._make_scans(threshold, num_proc))

    def _make_scans(self, threshold: float | None, num_proc: int | None) -> Iterator[Scan]:
        if "exact" in self._methods:
            yield ExactCopies(self._fields, num_proc)
        if "near" in self._methods:
            from databundle.pipes.deduplicate.near import NearCopies

            yield NearCopies(self._fields, threshold, num_proc)
        if "lines" in self._methods:
            from databundle.pipes.deduplicate.lines import RepeatedLines

            yield from (RepeatedLines(field, num_proc) for field in self._fields)

    def process(self, data_bundle: DataBundle) -> DataBundle:
        splits = [having(data_bundle, field) for field in self._fields]
        for field, found in zip(self._fields, splits, strict=True):
            if lacking := [name for each in splits for name in each if name not in found]:
                raise UsageError(f"The split {lacking[0]!r} has no field {field!r}. Name only fields that it has.")
        runs = dict(map(_files_of_run, self._against))
        for scan, earlier in [(scan, self._earlier(scan, runs)) for scan in self._scans]:
            scan_splits(data_bundle, scan.reads[0], scan, earlier)
        return data_bundle

    def pinned(self, checksums: Sequence[str]) -> Self:
        """To repeat a run: use just the keys that it met, though the earlier runs may have grown since."""
        self._pinned = checksums
        return self

    def _earlier(self, scan: Scan, runs: Mapping[str, Mapping[str, FileRecord]]) -> Earlier:
        earlier = {prefix: key_sets(files, scan, prefix) for prefix, files in runs.items()}
        if self._pinned is None:
            return earlier
        if set(self._pinned) - {each.checksum for sets in earlier.values() for each in sets}:
            raise InputError(
                f"The keys in {', '.join(runs)} are no longer those that this run was deduplicated against. "
                "Put back that run as it was, or verify without --source."
            )
        return {prefix: [each for each in sets if each.checksum in self._pinned] for prefix, sets in earlier.items()}

    def __repr__(self) -> str:
        return f"Deduplicate({', '.join(map(repr, self._methods))})"


def _files_of_run(prefix: Prefix) -> tuple[str, dict[str, FileRecord]]:
    places = output_places(prefix)
    if (manifest := read_manifest(places)) is None:
        raise InputError(
            f"There is no finished run at {redact(places.prefix)}. "
            "Give --dedup-against the output prefix of an earlier run, without .meta, once that run has ended."
        )
    return redact(places.prefix), places.files(manifest)
