"""Counts and indexes the words of a column: in Arrow where it holds them plainly, else cell by cell.

Either way Python's dicts decide which words are equal. Arrow only spares them the repeats within a batch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from databundle.batch import Batch
from databundle.cells import to_cells, to_column
from databundle.errors import InputError, RowError
from databundle.ids import Offsets, is_list, unnest
from databundle.stage import Stage
from databundle.stream import Stream

_MAX_DEPTH = 2
_PLAIN_TYPES = (pa.types.is_string, pa.types.is_large_string, pa.types.is_integer, pa.types.is_boolean)


class _TooDeepError(InputError, RuntimeError):
    pass


def not_in_vocabulary(word: Any) -> InputError:
    return InputError(f"{word!r} is not in the vocabulary, which has no unknown word. Count it too, or set `unknown`.")


@dataclass(frozen=True)
class _Flat:
    """A column's words end to end, and the offsets that make lists of them again, outermost first."""

    words: pa.Array
    levels: list[Offsets]

    @classmethod
    def of(cls, column: pa.Array) -> _Flat | None:
        """None for a column that only the plain path can read."""
        levels: list[Offsets] = []
        while is_list(column.type) and not column.null_count and len(levels) < _MAX_DEPTH:
            column, offsets = unnest(column)
            levels.append(offsets)
        if not len(column):
            return cls(pa.nulls(0, pa.large_string()), levels)
        return cls(column, levels) if not column.null_count and any(test(column.type) for test in _PLAIN_TYPES) else None

    def row_offsets(self) -> Offsets:
        offsets = np.arange(len(self.levels[0]) if self.levels else len(self.words) + 1)
        for level in self.levels:
            offsets = level[offsets]
        return offsets

    def rows(self) -> Offsets:
        """The row of each word."""
        lengths = np.diff(self.row_offsets())
        return np.repeat(np.arange(len(lengths)), lengths)


def _distinct(words: pa.Array) -> tuple[pa.Array, npt.NDArray[np.int32]]:
    """The distinct words in the order first seen, and the place of each word among them."""
    encoded = words.dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy()


def _mapped(cell: Any, function: Any, depth: int = 0) -> Any:
    """A cell of the same shape, with `function` applied to each word."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, str | bytes) or not isinstance(cell, Iterable):
        return function(cell)
    if depth == _MAX_DEPTH:
        raise _TooDeepError("A cell must be a word, a list of words or a list of such lists. Flatten this one.")
    return [_mapped(item, function, depth + 1) for item in cell]


def _map_rows(rows: Iterable[Iterable[Any]], function: Any) -> Iterator[list[Any]]:
    for row, cells in enumerate(rows):
        try:
            yield [_mapped(cell, function) for cell in cells]
        except (InputError, TypeError) as error:
            raise RowError(row, error) from None


@dataclass
class _Tally(Stage):
    """Replaces a batch with its distinct words, in the order row, field, word, and their counts."""

    fields: Sequence[str]
    num_proc: int | None

    def __call__(self, batch: Batch) -> Batch:
        words = self._in_order(batch) if len(batch) else pa.nulls(0, pa.large_string())
        if words is None:
            seen: list[Any] = []
            for _ in _map_rows(zip(*(to_cells(batch[name]) for name in self.fields), strict=True), seen.append):
                pass
            tally = Counter(seen)
            distinct, counts = to_column(list(tally)), np.array(list(tally.values()), np.int64)
        else:
            distinct, places = _distinct(words)
            counts = np.bincount(places)
        tallied = replace(batch, rows=pa.RecordBatch.from_pydict({"word": distinct, "count": counts}))
        return tallied.with_places([], 0, []) if not len(counts) else tallied

    def _in_order(self, batch: Batch) -> pa.Array | None:
        flats = [flat for name in self.fields if (flat := _Flat.of(batch[name]))]
        if len(flats) < len(self.fields) or len({flat.words.type for flat in flats}) != 1:
            return None
        if len(flats) == 1:
            return flats[0].words
        order = np.argsort(np.concatenate([flat.rows() for flat in flats]), kind="stable")
        return pa.concat_arrays([flat.words for flat in flats]).take(order)


def count_words(streams: Iterable[Stream], fields: Sequence[str], num_proc: int | None = None) -> dict[Any, int]:
    """How often each word occurs, in the order first seen."""
    counts: dict[Any, int] = {}
    for stream in streams:
        for batch in stream.batches():
            batch = _Tally(fields, num_proc)(batch)
            for word, count in zip(to_cells(batch["word"]), batch["count"].to_pylist(), strict=True):
                counts[word] = counts.get(word, 0) + count
    return counts


class IndexFields(Stage):
    """Looks words up in a table. `sources` maps each field to write to the field that it is made from."""

    def __init__(self, table: Mapping[Any, int], unknown: int | None, sources: Mapping[str, str]) -> None:
        self._table = table
        self._unknown = unknown
        self._sources = sources
        self.writes = tuple(sources)

    def __call__(self, batch: Batch) -> Batch:
        for name, column in [(name, self.indexed(batch[source])) for name, source in self._sources.items()]:
            batch = batch.with_field(name, column)
        return batch

    def indexed(self, column: pa.Array) -> pa.Array:
        flat = _Flat.of(column)
        if flat is not None:
            distinct, places = _distinct(flat.words)
            fallback = -1 if self._unknown is None else self._unknown
            indexes = np.fromiter(map(self._table.get, distinct.to_pylist(), repeat(fallback)), np.int64, len(distinct))
            if indexes.min(initial=0) >= 0:  # Otherwise the plain path finds the row to blame.
                column = pa.array(indexes[places])
                for offsets in reversed(flat.levels):
                    column = pa.LargeListArray.from_arrays(offsets, column)
                return column
        return to_column([cell for (cell,) in _map_rows(zip(to_cells(column)), self._index)])

    def _index(self, word: Any) -> int:
        if (index := self._table.get(word, self._unknown)) is None:
            raise not_in_vocabulary(word)
        return index
