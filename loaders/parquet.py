"""Parquet: only the wanted columns are fetched, and a large row group is streamed."""

from collections.abc import Iterator

from databundle.loaders.arrow import column_paths, cut_table
from databundle.loaders.pieces import Entry, Format, Piece
from databundle.settings import batch_bytes

_MAX_ROWS = 4096  # A dictionary of repeated texts expands to far more than its stored size.


def _cut(entry: Entry) -> Iterator[Piece]:
    import pyarrow.parquet as pq

    file = pq.ParquetFile(entry.stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    paths = column_paths(file.schema_arrow, entry)
    columns = list(dict.fromkeys(path[0] for path in paths.values()))
    first_row = 1
    offset = 0  # Only roughly where the group lies, but the same for every range of the file.
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        if entry.owns(offset) and group.num_rows:
            count = min(max(group.num_rows * batch_bytes() // max(group.total_byte_size, 1), 1), _MAX_ROWS)
            row = first_row
            for rows in file.iter_batches(count, [number], columns, use_threads=False):
                yield from cut_table(rows, paths, entry, row)
                row += rows.num_rows
            if row - first_row != group.num_rows:
                raise EOFError(f"row group {number} lacks rows")
        first_row += group.num_rows
        offset += sum(max(group.column(column).total_compressed_size, 0) for column in range(group.num_columns))


PARQUET = Format("Parquet", _cut, seeks=True)
