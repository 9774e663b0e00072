"""To and from Arrow, pandas, Hugging Face datasets and CSV. Hidden columns never leave."""

import csv
import os
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import Batch
from databundle.arrays.boxing import Shelf
from databundle.arrays.cells import has_boxes, is_plain, to_cells, to_column
from databundle.arrays.ids import is_list
from databundle.arrays.spill import spill
from databundle.base.errors import InputError, UsageError
from databundle.base.terminal import counted, log
from databundle.recipe.recipe import Recipe
from databundle.tables.refusals import check_type, checked_name
from databundle.tables.table import ROWS_AT_ONCE, Rows, cut, records

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _checked_names(names: Sequence[str]) -> Sequence[str]:
    if len(set(map(checked_name, names))) < len(names):
        raise UsageError(f"Two columns have the same name: {list(names)}. Rename one of them.")
    return names


def _batches(table: pa.Table) -> list[Batch]:
    return [batch for rows in table.replace_schema_metadata().to_batches() for batch in cut(rows)]


def from_arrow(table: pa.Table | pa.RecordBatch) -> Recipe:
    if isinstance(table, pa.RecordBatch):
        table = pa.Table.from_batches([table])
    check_type(table, pa.Table)
    return Recipe().holding(_batches(table), _checked_names(table.schema.names))


def to_arrow(rows: Rows) -> pa.Table:
    return pa.table({name: _exported(rows, name) for name in rows.fields})


def _exported(rows: Rows, name: str) -> pa.ChunkedArray:
    """A field with one type throughout. Buffers are shared wherever a batch has that type already."""
    try:
        columns = [_plain(batch.column(name)) for batch in rows.batches if len(batch)] or [pa.nulls(0)]
        tables = [pa.table([column], [name]) for column in columns]
        return pa.concat_tables(tables, promote_options="permissive").column(0)
    except (pa.ArrowException, OverflowError, UnicodeError, TypeError) as error:
        raise InputError(
            f"No one Arrow type holds all the cells of {name!r} ({error}). Convert them with apply_field, or delete it."
        ) from error


def _plain(column: pa.Array) -> pa.Array:
    if has_boxes(column.type):
        return pa.array(list(map(_listed, to_cells(column))))
    return column if is_plain(column.type) else column.view(_unmarked(column.type))


def _listed(cell: Any) -> Any:
    return cell.tolist() if getattr(cell, "ndim", 0) else cell


def _unmarked(kind: pa.DataType) -> pa.DataType:
    if is_list(kind):
        return pa.large_list(_unmarked(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(member.name, _unmarked(member.type)) for member in kind])
    return kind


def from_datasets(dataset: Any) -> Recipe:
    import datasets

    check_type(dataset, datasets.Dataset, "DataBundle.from_datasets takes a DatasetDict.")
    if dataset._indices is None:
        return from_arrow(dataset.data.table)
    # After a shuffle, filter or selection its rows lie scattered in the table, and must be gathered.
    tables: Iterable[pa.Table] = dataset.with_format("arrow").iter(ROWS_AT_ONCE)
    batches = spill(batch for table in tables for batch in _batches(table.combine_chunks()))
    return Recipe().holding(batches, _checked_names(dataset.column_names))


def to_datasets(rows: Rows) -> Any:
    import datasets

    # Without a fingerprint it would hash all the data.
    return datasets.Dataset(to_arrow(rows), fingerprint=uuid.uuid4().hex[:16])


def from_pandas(frame: Any) -> Recipe:
    import pandas

    check_type(frame, pandas.DataFrame)
    names, shelf = _checked_names(list(map(str, frame.columns))), Shelf()
    columns = []
    for _, series in frame.items():
        if series.dtype == object or series.dtype.kind == "c":
            column = to_column(series.tolist(), shelf)
        else:  # In a NumPy column NaN is a number; in pandas' own it stands for a missing value.
            is_numbers = isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf"
            column = pa.array(series.to_numpy(copy=True)) if is_numbers else pa.array(series.copy())
        columns.append(column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column)
    return Recipe().holding(_batches(pa.table(columns, names)), names, shelf)


def to_pandas(rows: Rows) -> Any:
    import pandas

    def series(name: str) -> Any:
        columns = [batch.column(name) for batch in rows.batches if len(batch)]
        kinds = {column.type for column in columns}
        if len(kinds) == 1 and not pa.types.is_nested(*kinds) and not any(column.null_count for column in columns):
            return pa.chunked_array(columns).to_pandas()
        return pandas.Series(list(rows.cells(name)), dtype=object)  # Lists stay lists, and None stays None.

    return pandas.DataFrame({name: series(name) for name in rows.fields})


def to_csv(batches: Iterable[Batch], names: Sequence[str], path: str | os.PathLike[str], escape_formulas: bool) -> None:
    escapes = 0

    def harmless(cell: Any) -> Any:
        nonlocal escapes
        if escape_formulas and isinstance(cell, str) and cell.startswith(_FORMULA_STARTS):
            escapes += 1
            return "'" + cell
        return _listed(cell)  # NumPy would abbreviate a long array.

    path = os.path.expanduser(path)
    unfinished = f"{path}.{uuid.uuid4().hex}.tmp"
    with open(unfinished, "w", encoding="utf-8", newline="") as file:
        try:
            writer = csv.writer(file)
            writer.writerow(map(harmless, names))
            writer.writerows(map(harmless, row.values()) for batch in batches for row in records(batch, names))
            file.flush()
            os.replace(unfinished, path)
        except BaseException:
            os.remove(unfinished)
            raise
    if escapes:
        log.warning(
            "%s: %s got a leading ', so as not to run as a formula. To prevent that, pass escape_formulas=False.",
            path,
            counted(escapes, "cell"),
        )
