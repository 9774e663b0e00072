"""Batches of rows of similar length, which need little padding."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from databundle.arrays.cells import to_cells
from databundle.arrays.ids import Offsets, is_list
from databundle.base.errors import UsageError
from databundle.base.terminal import counted
from databundle.recipe import reading
from databundle.recipe.recipe import recipe_of
from databundle.tables.dataset import DataSet
from databundle.tables.refusals import no_field
from databundle.tools.permutation import permuted
from databundle.tools.sampler import checked_seed, whole_number


class LengthBatchSampler:
    """Lists of row numbers, for a DataLoader's `batch_sampler`. Every row comes once in each epoch.

    `data` is a DataSet, or the lengths of the rows. A row is as long as the longest of its `field_name`, one or several
    fields of ids or of lengths. A batch has at most `batch_size` rows, and at most `max_tokens` once it is padded.
    Each pass is a new epoch, in a new order. `seed=None` goes from the longest rows to the shortest every time.
    """

    def __init__(
        self,
        data: DataSet | Iterable[int],
        field_name: str | Sequence[str] = "input_ids",
        *,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        seed: int | None = 0,
    ) -> None:
        if batch_size is None and max_tokens is None:
            raise UsageError("Say how large a batch is, with batch_size, max_tokens or both.")
        self._seed, self._epoch = checked_seed(seed), 0
        self._lengths = _of_fields(data, field_name) if isinstance(data, DataSet) else _checked(list(data), "data")
        most_rows = len(self._lengths) if batch_size is None else whole_number("batch_size", batch_size, 1)
        if max_tokens is not None:
            _check_budget(self._lengths, max_tokens := whole_number("max_tokens", max_tokens, 1))
        # Only rows of equal length change places, so the borders serve every epoch.
        falling, self._borders = np.sort(self._lengths)[::-1], [0]
        while (start := self._borders[-1]) < len(falling):
            fitting = most_rows if max_tokens is None else max_tokens // max(int(falling[start]), 1)
            self._borders.append(start + min(most_rows, fitting))

    def __len__(self) -> int:
        return len(self._borders) - 1

    def set_epoch(self, epoch: int) -> None:
        """Give the next pass the order of this epoch, from 0, as on resuming."""
        self._epoch = whole_number("epoch", epoch, 0)

    def __iter__(self) -> Iterator[list[int]]:
        epoch, count = self._epoch, len(self._lengths)
        self._epoch += 1
        rows = permuted(np.arange(count), count, self._seed, epoch)
        rows = rows[np.argsort(-self._lengths[rows], kind="stable")]
        spans = list(pairwise(self._borders))
        for number in permuted(np.arange(len(spans)), len(spans), self._seed, epoch).tolist():
            yield rows[slice(*spans[number])].tolist()


def _of_fields(dataset: DataSet, field_name: str | Sequence[str]) -> Offsets:
    names = [field_name] if isinstance(field_name, str) else list(field_name)
    for name in names or [""]:
        if name not in dataset:
            raise no_field(name, dataset.get_field_names())
    # Kept, so that a DataLoader's workers find the rows ready.
    batches = filter(None, reading.kept_batches(recipe_of(dataset)))
    longest = [np.max([_of_column(batch.column(name), name) for name in names], axis=0) for batch in batches]
    return np.concatenate([np.zeros(0, np.int64), *longest])


def _of_column(column: pa.Array, name: str) -> Offsets:
    if is_list(column.type) and not is_list(column.type.value_type):
        lengths = pc.list_value_length(column).to_numpy(zero_copy_only=False)
    else:
        lengths = [len(cell) if _is_flat(cell) else cell if np.isscalar(cell) else None for cell in to_cells(column)]
    return _checked(lengths, f"The field {name!r}")


def _is_flat(cell: object) -> bool:
    return getattr(cell, "ndim", 0) > 0 or (isinstance(cell, list | tuple) and not (cell and isinstance(cell[0], list)))


def _checked(lengths: Sequence[object], what: str) -> Offsets:
    is_scalar = not len(lengths) or np.isscalar(lengths[0])
    if is_scalar and (not len(array := np.asarray(lengths)) or (array.dtype.kind in "iu" and array.min() >= 0)):
        return array.astype(np.int64)
    raise UsageError(f"{what} must give a length for every row: a whole number, or in a DataSet one list of ids.")


def _check_budget(lengths: Offsets, max_tokens: int) -> None:
    if len(over := np.flatnonzero(lengths > max_tokens)):
        raise UsageError(
            f"No batch of max_tokens={max_tokens} has room for {counted(len(over), 'row')}, such as row {over[0]}. "
            f"Raise it to {lengths.max()}, cut the rows with Truncate, or leave them out with filter."
        )
