"""The pipe: it checks its arguments, and adds a Scan for each method."""

import os
from collections.abc import Iterator, Sequence

from databundle.base.errors import UsageError
from databundle.pipes.deduplicate.exact import ExactCopies
from databundle.pipes.pipe import Pipe, scan_splits
from databundle.recipe.steps import Scan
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
        for scan in self._scans:
            scan_splits(data_bundle, scan.reads[0], scan)
        return data_bundle

    def __repr__(self) -> str:
        return f"Deduplicate({', '.join(map(repr, self._methods))})"
