"""What a sample is made from: the ids of some runs, what is learned of them, and where their documents lie."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from databundle.arrays.ids import Offsets, offsets_of
from databundle.arrays.schema import NOT_LEARNED
from databundle.base.addresses import redact
from databundle.base.errors import InputError, UsageError
from databundle.formats.row_reader import RowShard
from databundle.formats.shard import Shard
from databundle.tools.sources import Stream, columns_of, pairs_of
from databundle.tools.stored_run import StoredPair, StoredRun

_LABELS, _MASK = "labels", "loss_mask"


class Unpadded(NamedTuple):
    ids: npt.NDArray[np.int64]
    labels: npt.NDArray[np.int64]
    document_lengths: Offsets


class SampleSource:
    """Runs that are read one after another."""

    def __init__(self, runs: Sequence[StoredRun], split: str | None) -> None:
        self.pairs = [pair for run in map(ids_of, runs) for pair in pairs_of(run, run.only_key(), split)]
        marks = [_marks_of(run, split) for run in runs]
        if len(set(map(_row_length, self.pairs))) > 1 or len(set(map(frozenset, marks))) > 1:
            raise UsageError("The runs of a list must be packed and labelled alike. Give a dict of weights instead.")
        self.ids = Stream([pair.dataset for pair in self.pairs])
        self._marks = {role: Stream([shard for each in marks for shard in each[role]]) for role in marks[0]}
        self.row_length = _row_length(self.pairs[0])
        self._rows = [_PackedRows(pair) for pair in self.pairs if self.row_length]
        self._first_rows = offsets_of([shard.num_documents for shard in self.ids.shards])
        record = self.pairs[0].record
        self.pad_id = (record["promises"]["pad_id"] if record else None) or 0
        if self.ids.num_tokens < 2:
            raise InputError(f"{self.ids.name} has too few tokens to learn from. Leave it out.")

    def count(self, seq_length: int) -> int:
        if self.row_length:
            return int(self._first_rows[-1])
        return -(-(self.ids.num_tokens - 1) // seq_length)  # A last token on its own would make a loss of NaN.

    def sample(self, number: int, seq_length: int) -> Unpadded:
        start, lengths = self._row(number) if self.row_length else self._window(number * seq_length, seq_length)
        stop = start + int(lengths.sum())
        ids, marks = (
            self.ids.tokens(start, stop),
            {role: each.tokens(start, stop) for role, each in self._marks.items()},
        )
        return Unpadded(ids, np.where(marks.get(_MASK, True), marks.get(_LABELS, ids), NOT_LEARNED), lengths)

    def _row(self, number: int) -> tuple[int, Offsets]:
        """Not every format stores the padding, so a row's start must be looked up."""
        shard = int(self._first_rows.searchsorted(number, side="right")) - 1
        row = number - int(self._first_rows[shard])
        start = self.ids.edges[shard] + self.ids.shards[shard].document_starts([row])[0]
        return int(start), self._rows[shard].document_lengths(row)

    def _window(self, start: int, length: int) -> tuple[int, Offsets]:
        lengths = []
        for shard, begin, end in self.ids.pieces(start, min(start + length, self.ids.num_tokens)):
            edges = shard.document_starts(np.arange(shard.document_at(begin), shard.document_at(end - 1) + 2))
            lengths.append(np.diff(edges.clip(begin, end)))
        return start, np.concatenate(lengths)


class _PackedRows:
    """From the provenance, as the ids cannot tell: a piece of a long document has no EOD, and the pad may be one."""

    def __init__(self, pair: StoredPair) -> None:
        counts, lengths = np.zeros(pair.dataset.num_documents, np.int64), []
        misfit = InputError(redact(f"{pair.provenance_file} does not describe {pair.address}. Copy it again."))
        for pieces in pair.provenance():
            if (rows := pieces["document"].to_numpy()).max() >= len(counts):
                raise misfit
            np.add.at(counts, rows, 1)
            lengths.append(pieces["tokens"].to_numpy().astype(np.int32))
        if not counts.all():
            raise misfit
        self._firsts, self._lengths = offsets_of(counts), np.concatenate(lengths)

    def document_lengths(self, row: int) -> Offsets:
        return self._lengths[self._firsts[row] : self._firsts[row + 1]].astype(np.int64)


def ids_of(run: StoredRun) -> StoredRun:
    """Without the fields that follow the ids."""
    pairs = [pair for pair in run.pairs if "follows" not in (run.described(pair.key) or {})]
    if not pairs:
        raise UsageError(f"{redact(run.pairs[0].address)} holds no ids. Give its run's --output-prefix.")
    return replace(run, pairs=pairs)


def _marks_of(run: StoredRun, split: str | None) -> dict[str, list[Shard]]:
    """The shards that say what is learned, by their role."""
    marks: dict[str, list[Shard]] = {}
    for key in dict.fromkeys(pair.key for pair in run.pairs):
        if (described := run.described(key)) and "follows" in described:
            role = _MASK if "masked" in described else described["field"]
            marks[role] = [pair.dataset for pair in pairs_of(run, key, split)]
    for column in columns_of(run):
        if "follows" in column:
            files = [pair.dataset for pair in pairs_of(run, run.only_key(), split)]
            dtype = np.dtype(column["dtype"])
            marks[column["name"]] = [each.column(column["name"], dtype) for each in files if isinstance(each, RowShard)]
    return {role: shards for role, shards in marks.items() if role in (_LABELS, _MASK)}


def _row_length(pair: StoredPair) -> int | None:
    if not pair.record:
        return None
    promises = pair.record["promises"]
    if not promises["packed_length"] and (promises["pad_id"] is not None or pair.record["padding"]):
        raise UsageError(
            f"{redact(pair.address)} has padding outside of packed rows, which would be learned. "
            "Write it again without --pad, and merge no packed runs with others."
        )
    return promises["packed_length"]
