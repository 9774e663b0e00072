"""Parquet: only the wanted columns are fetched, and a large row group is streamed."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from databundle.base.settings import batch_bytes
from databundle.loaders.cutting import Entry, Format, Piece
from databundle.loaders.formats.arrow import MAX_EXPANSION, column_paths, cut_table, text_sizes

_MAX_ROWS = 4096  # A dictionary of repeated texts expands to far more than its stored size.
_FEW_ROWS = 32


def _cut(entry: Entry) -> Iterator[Piece]:
    file = _open(entry)
    paths = column_paths(file.schema_arrow, entry)
    columns = list(dict.fromkeys(path[0] for path in paths.values()))
    first_row = 1
    offset = 0  # Only roughly where the group lies, but the same for every range of the file.
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        if entry.owns(offset) and group.num_rows:
            count = min(max(group.num_rows * batch_bytes() // max(group.total_byte_size, 1), 1), _MAX_ROWS)
            row = first_row
            step = _safe_step(entry, file, number, columns, count)
            steps = file.iter_batches(step, [number], columns, use_threads=False)
            room = MAX_EXPANSION + min(group.total_byte_size, 2 * MAX_EXPANSION)
            for rows in steps if step == count else _gathered(steps, count, room):
                if rows is None:
                    yield Piece(None, entry.source, ends_borders=True)
                    continue
                yield from cut_table(rows, paths, entry, row)
                row += rows.num_rows
            if row - first_row != group.num_rows:
                raise EOFError(f"row group {number} lacks rows")
        first_row += group.num_rows
        offset += sum(max(group.column(column).total_compressed_size, 0) for column in range(group.num_columns))


def _open(entry: Entry, **options: Any) -> Any:
    import pyarrow.parquet as pq

    return pq.ParquetFile(
        entry.stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True, **options
    )


def _safe_step(entry: Entry, file: Any, number: int, columns: Sequence[str], count: int) -> int:
    """How many rows, up to `count`, can be decoded at once even if each repeats the longest text of a dictionary."""
    group, longest = file.metadata.row_group(number), 0
    # Arrow leaves these encoded, and `cut_table` spells them out bit by bit.
    encoded = {field.name for field in file.schema_arrow if "dictionary<" in str(field.type)}
    for leaf in map(group.column, range(group.num_columns)):
        path, items = leaf.path_in_schema, -(-leaf.num_values // group.num_rows)
        is_decoded = any(f"{path}.".startswith(f"{name}.") for name in columns if name not in encoded)
        if not is_decoded or leaf.physical_type != "BYTE_ARRAY":
            continue
        if count * items * leaf.total_uncompressed_size <= MAX_EXPANSION:
            continue
        if "DELTA_BYTE_ARRAY" in leaf.encodings:  # A text that repeats the one before it takes no room.
            count = min(count, _FEW_ROWS)
        elif any("DICTIONARY" in encoding for encoding in leaf.encodings):
            probe = _open(entry, metadata=file.metadata, read_dictionary=[path])
            longest += items * _longest_entry(probe.iter_batches(_FEW_ROWS, [number], [path], use_threads=False))
    return min(count, max(MAX_EXPANSION // 2 // max(longest, 1), 1))


def _longest_entry(batches: Iterable[pa.RecordBatch]) -> int:
    """The first value that is read brings the whole dictionary with it."""
    import pyarrow.compute as pc

    for column in (column for rows in batches for column in rows.columns[:1]):
        while column.type.num_fields:
            column = column.field(0) if pa.types.is_struct(column.type) else column.values
        if not pa.types.is_dictionary(column.type):
            break
        if len(column.dictionary):
            return int(pc.max(text_sizes(column.dictionary)).as_py())
    return 0


def _gathered(steps: Iterator[pa.RecordBatch], count: int, room: int) -> Iterator[pa.RecordBatch | None]:
    """Batches of `count` rows. Once one would take more than `room`: None, and then the steps as they come."""
    held: list[pa.RecordBatch] = []
    for rows in steps:
        held.append(rows)
        if sum(each.nbytes for each in held) > room:
            yield None
            while held:
                yield held.pop(0)
            yield from steps
        elif (extra := sum(map(len, held)) - count) >= 0:
            whole = pa.concat_batches([*held[:-1], rows[: len(rows) - extra]])
            held = [rows[len(rows) - extra :]] if extra else []
            yield whole
    if held:
        yield pa.concat_batches(held)


PARQUET = Format("Parquet", _cut, seeks=True)
