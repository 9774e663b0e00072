"""Counts and indexes the words of a column: in Arrow where it holds them plainly, else cell by cell.

Either way, words are equal when Python says so: Arrow only compares words of one type.
"""

from __future__ import annotations

import contextlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from databundle.arrays.batch import Batch
from databundle.arrays.cells import to_cells, to_column
from databundle.arrays.ids import Offsets, is_list, unnest
from databundle.base.errors import InputError, RowError, UsageError
from databundle.base.settings import batch_bytes
from databundle.base.terminal import log
from databundle.execution.choice import choose
from databundle.recipe import reading
from databundle.recipe.recipe import Recipe
from databundle.recipe.steps import Move, Stage
from databundle.vocab.word_slots import WordSlots

_MAX_DEPTH = 2
_BATCHES_SUMMED = 8  # How many batches' worth of distinct words may wait in Arrow.
_TEXT = (pa.string(), pa.large_string())
_PLAIN_TYPES = (pa.types.is_string, pa.types.is_large_string, pa.types.is_integer, pa.types.is_boolean)


class _TooDeepError(InputError, RuntimeError):
    pass


def not_in_vocabulary(word: Any) -> InputError:
    return InputError(
        f"{word!r} is not in the vocabulary, which has no unknown word. "
        "Count it too, list it among the labels, or set `unknown`."
    )


def _indexed(recipe: Recipe, fields: Iterable[str]) -> list[str]:
    return [name for name in fields if name in recipe.schema and recipe.schema[name].replaced_words]


def check_has_words(recipe: Recipe, fields: Iterable[str]) -> None:
    """Refuses what a notebook's cell does when it is run again."""
    if indexed := _indexed(recipe, fields):
        raise UsageError(
            f"{indexed[0]!r} is indexed already, and its words are gone. Load the data again to index it anew. "
            "With new_field_name the words are kept, and indexing can be repeated."
        )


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
        return (
            cls(column, levels) if not column.null_count and any(test(column.type) for test in _PLAIN_TYPES) else None
        )

    def rows(self) -> Offsets:
        """The row of each word."""
        rows = np.arange(len(self.levels[0]) - 1 if self.levels else len(self.words))
        for offsets in self.levels:
            rows = np.repeat(rows, np.diff(offsets))
        return rows


def _distinct(words: pa.Array) -> tuple[pa.Array, npt.NDArray[np.int32]]:
    """The distinct words in the order first seen, and the place of each word among them."""
    encoded = words.dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy()


def _mapped(cell: Any, function: Callable[[Any], Any], depth: int = 0) -> Any:
    """A cell of the same shape, with `function` applied to each word."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, str | bytes) or not isinstance(cell, Iterable):
        return function(cell)
    if depth == _MAX_DEPTH:
        raise _TooDeepError("A cell must be a word, a list of words or a list of such lists. Flatten this one.")
    return [_mapped(item, function, depth + 1) for item in cell]


def _map_rows(columns: Sequence[pa.Array], function: Callable[[Any], Any]) -> Iterator[Any]:
    """The plain path: every cell mapped, in the order row, then column."""
    for row, cells in enumerate(zip(*map(to_cells, columns), strict=True)):
        try:
            yield from [_mapped(cell, function) for cell in cells]
        except InputError as error:
            raise RowError(row, error) from None


def _split_text(text: Any) -> list[str]:
    if text is not None and not isinstance(text, str):
        raise InputError(f"Only text can be split into words, not {type(text).__name__}. Leave out split=True.")
    return (text or "").split()


def split_words(column: pa.Array) -> pa.Array:
    """`str.split` on each text of a column. A missing text has no words."""
    flat = _Flat.of(column)
    if flat is None or flat.words.type not in _TEXT:
        return to_column(list(_map_rows([column], _split_text)))
    words, offsets = unnest(pc.utf8_split_whitespace(flat.words))
    # Unlike Python, Arrow gives an empty word where a text starts or ends with whitespace.
    empty = pc.binary_length(words).to_numpy() == 0
    if empty.any():
        words, offsets = words.filter(~empty), offsets - np.searchsorted(np.flatnonzero(empty), offsets)
    return _nested(words, [*flat.levels, offsets])


def _nested(column: pa.Array, levels: Sequence[Offsets]) -> pa.Array:
    for offsets in reversed(levels):
        column = pa.LargeListArray.from_arrays(offsets, column)
    return column


def _in_order(columns: Sequence[pa.Array]) -> pa.Array | None:
    """All the words, by row and then by column. None if only the plain path can read them."""
    flats = [flat for flat in map(_Flat.of, columns) if flat]
    if len(flats) < len(columns) or len({flat.words.type for flat in flats}) != 1:
        return None
    if len(flats) == 1:
        return flats[0].words
    order = np.argsort(np.concatenate([flat.rows() for flat in flats]), kind="stable")
    return pa.concat_arrays([flat.words for flat in flats]).take(order)


# A batch's distinct words with their counts, or from the plain path, all its words.
_Counted = tuple[pa.Array, npt.NDArray[np.int64]] | list[Any]


def _count_batch(fields: Sequence[str], split: bool, batch: Batch) -> tuple[int, _Counted]:
    columns = [split_words(batch[name]) if split else batch[name] for name in fields]
    if (words := _in_order(columns)) is None:
        seen: list[Any] = []
        deque(_map_rows(columns, seen.append), maxlen=0)
        return len(batch), seen
    distinct, places = _distinct(words)
    return len(batch), (distinct, np.bincount(places))


class _Tally:
    """Sums many batches in Arrow before Python sees them, as a large dict is slow to update word by word."""

    def __init__(self) -> None:
        self._total: Counter[Any] = Counter()
        self._words: list[pa.Array] = []
        self._counts: list[npt.NDArray[np.int64]] = []
        self._nbytes = 0

    def add(self, counted: _Counted) -> None:
        if isinstance(counted, list):
            self.total().update(counted)
            return
        distinct, counts = counted
        if self._words and (distinct.type != self._words[0].type or self._nbytes > _BATCHES_SUMMED * batch_bytes()):
            self.total()
        self._words.append(distinct)
        self._counts.append(counts)
        self._nbytes += distinct.nbytes

    def total(self) -> Counter[Any]:
        if self._words:
            distinct, places = _distinct(pa.concat_arrays(self._words))
            counts = np.zeros(len(distinct), np.int64)
            np.add.at(counts, places, np.concatenate(self._counts))
            entries = zip(distinct.to_pylist(), counts.tolist(), strict=True)
            if self._total:
                self._total.update(dict(entries))
            else:
                dict.update(self._total, entries)  # Spares a copy.
            self._words, self._counts, self._nbytes = [], [], 0
        return self._total


def count_words(
    recipes: Iterable[Recipe], fields: Sequence[str], *, split: bool = False, workers: int | None = None
) -> Counter[Any]:
    """How often each word occurs, in the order first seen."""
    tally = _Tally()
    for recipe in recipes:
        for name in _indexed(recipe, fields):
            log.warning(f"{name!r} is indexed already, so its indexes are counted, and not its words.")
        rows_before = 0
        batches = filter(len, reading.batches(recipe, workers))
        # Pending stages have threads and processes of their own.
        is_busy = reading.ready_batches(recipe) is None and any(not isinstance(step, Move) for step in recipe.steps)
        try:
            for rows, counted in choose(1 if is_busy else workers).map(partial(_count_batch, fields, split), batches):
                tally.add(counted)
                rows_before += rows
        except RowError as failure:
            place = f"{', '.join(map(repr, fields))}, row {rows_before + failure.row + 1}"
            raise type(failure.error)(f"{place}: {failure.error}") from None
    return tally.total()


class IndexFields(Stage):
    """Looks words up in a table. `sources` maps each field to write to the field that it is made from."""

    def __init__(
        self, table: Mapping[Any, int], unknown: int | None, sources: Mapping[str, str], *, only_text: bool = False
    ) -> None:
        self._only_text = only_text  # Whether all the words ever counted were text.
        self._table = table
        self._unknown = unknown
        self._sources = sources
        self.reads, self.writes = tuple(sources.values()), tuple(sources)
        self._slots: WordSlots | None = None
        with contextlib.suppress(UnicodeEncodeError):  # Arrow cannot hold a lone surrogate.
            self._slots = WordSlots(table) if set(map(type, table)) == {str} else None

    def __call__(self, batch: Batch) -> Batch:
        for name, column in [(name, self.indexed(batch[source])) for name, source in self._sources.items()]:
            batch = batch.with_field(name, column)
        return batch

    def indexed(self, column: pa.Array) -> pa.Array:
        flat = _Flat.of(column)
        if self._only_text and flat and pa.types.is_integer(flat.words.type):
            problem = "The field holds numbers, and the vocabulary only text, so every word would be unknown."
            raise RowError(0, InputError(f"{problem} If it is indexed already, leave it. Else convert it with str."))
        # The plain path also finds the row to blame for a word with no index.
        if flat is None or (indexes := self._look_up(flat.words)).min(initial=0) < 0:
            return to_column(list(_map_rows([column], self._index)))
        return _nested(pa.array(indexes), flat.levels)

    def _look_up(self, words: pa.Array) -> npt.NDArray[np.int64]:
        found = self._slots.find(words) if self._slots and words.type in _TEXT else np.full(len(words), -1)
        missed = np.flatnonzero(found < 0)
        distinct, places = _distinct(words.take(missed))
        fallback = repeat(-1 if self._unknown is None else self._unknown)
        found[missed] = np.fromiter(map(self._table.get, distinct.to_pylist(), fallback), np.int64)[places]
        return found

    def _index(self, word: Any) -> int:
        if (index := self._table.get(word, self._unknown)) is None:
            raise not_in_vocabulary(word)
        return index
