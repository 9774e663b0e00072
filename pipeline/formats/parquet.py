"""Parquet. Arrow writes a file from one thread, so each row group is made as a file, and these are joined."""

import io
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import pyarrow as pa

from databundle.arrays.ids import Offsets, offsets_of
from databundle.arrays.json_cells import JSON, parsed
from databundle.base import storage
from databundle.base.terminal import log
from databundle.formats import thrift
from databundle.formats.parquet_ids import IdPages, id_pages
from databundle.formats.row_reader import RowFile
from databundle.formats.rows import IDS, RowWriter

_MAGIC = b"PAR1"
# The numbers of fields in parquet.thrift.
_FILE_ROWS, _FILE_GROUPS = 3, 4
_GROUP_COLUMNS, _GROUP_OFFSET, _GROUP_ORDINAL = 1, 5, 7
_COLUMN_OFFSET, _COLUMN_METADATA = 2, 3
_TYPE_AND_PATH, _STORED_SIZE, _PAGE_OFFSETS = (1, 3), 7, (9, 10, 11)
_SIZES = ((2, 6), (6, _STORED_SIZE))  # Before and after compression: of a group, and of a column.


class Parquet(RowWriter):
    name = builder = "parquet"
    extensions = (".parquet",)

    def encode(self, cells: pa.Table, schema: pa.Schema) -> pa.Buffer:
        import pyarrow.parquet

        values = [name for name in cells.column_names if cells[name].type == JSON]
        columns = [
            parsed(cells[name].chunk(0).storage.cast(pa.large_string()), kind) if name in values else cells[name]
            for name, kind in zip(schema.names, schema.types, strict=True)
        ]
        pages = id_pages(cells.column(0).chunk(0)) if schema.types[0] == IDS else None
        if pages:
            columns[0] = pa.nulls(len(cells), IDS)
        ids = [f"{name}.list.element" for name in cells.column_names if cells[name].type == IDS]
        pyarrow.parquet.write_table(
            pa.Table.from_arrays(columns, schema=schema),
            sink := pa.BufferOutputStream(),
            row_group_size=len(cells),
            compression="snappy",
            use_dictionary=values,
            # As it packs bits, it is about as small as a .bin, in half the time that a dictionary takes.
            column_encoding=dict.fromkeys(ids, "DELTA_BINARY_PACKED"),
            write_statistics=values,
            write_page_checksum=True,
            write_page_index=False,  # It holds offsets, which joining would have to move too.
        )
        return _with_first_column(sink.getvalue(), pages) if pages else sink.getvalue()

    def join(self, groups: Iterator[pa.Buffer], sink: storage.Sink) -> None:
        sink.write(_MAGIC)
        described, rows = [], 0
        for file in groups:
            pages, footer, group = _taken_apart(file)
            _move(group, sink.tell() - len(_MAGIC))
            described.append(thrift.encoded_struct(group))
            rows += footer[_FILE_ROWS][1]
            sink.write(pages)
        footer[_FILE_ROWS][1], footer[_FILE_GROUPS][1] = rows, (thrift.STRUCT, described)
        sink.write(_ending(footer))

    def open(self, file: str) -> RowFile:
        return _ParquetFile(file)

    def stored_schema(self, address: str) -> pa.Schema:
        with storage.explained(file := address + self.extensions[0], "read"):
            return _ParquetFile(file).metadata.schema.to_arrow_schema()

    def warn_of_types(self, schema: pa.Schema) -> None:
        for name in (field.name for field in schema if field.type == JSON):
            log.warning("The values of %r have no Parquet type in common, so each is stored as JSON text.", name)


def _taken_apart(file: pa.Buffer) -> tuple[pa.Buffer, thrift.Struct, thrift.Struct]:
    """The pages, the footer, and within that the only row group."""
    end = file.size - 8 - int.from_bytes(file[-8:-4], "little")
    footer = thrift.read_struct(io.BytesIO(file[end:]))
    _, (group,) = footer[_FILE_GROUPS][1]
    return file[len(_MAGIC) : end], footer, group


def _ending(footer: thrift.Struct) -> bytes:
    data = thrift.encoded_struct(footer)
    return data + len(data).to_bytes(4, "little") + _MAGIC


def _with_first_column(file: pa.Buffer, ids: IdPages) -> pa.Buffer:
    pages, footer, group = _taken_apart(file)
    first = group[_GROUP_COLUMNS][1][1][0]
    old, new = first[_COLUMN_METADATA][1], ids.metadata(len(_MAGIC))
    for in_group, in_column in _SIZES:
        group[in_group][1] += new[in_column][1] - old[in_column][1]
    _move(group, new[_STORED_SIZE][1] - old[_STORED_SIZE][1])
    group[_GROUP_OFFSET][1] = len(_MAGIC)
    first[_COLUMN_METADATA][1] = {number: old[number] for number in _TYPE_AND_PATH} | new
    return pa.py_buffer(b"".join([_MAGIC, ids.dictionary, ids.data, pages[old[_STORED_SIZE][1] :], _ending(footer)]))


def _move(group: thrift.Struct, distance: int) -> None:
    offsets = [group.get(_GROUP_OFFSET)]
    for column in group[_GROUP_COLUMNS][1][1]:
        offsets += [column.get(_COLUMN_OFFSET), *map(column[_COLUMN_METADATA][1].get, _PAGE_OFFSETS)]
    for offset in offsets:
        if offset and offset[1]:  # 0 stands for none.
            offset[1] += distance
    group.pop(_GROUP_ORDINAL, None)


class _ParquetFile(RowFile):
    @cached_property
    def metadata(self) -> Any:
        import pyarrow.parquet

        with storage.reading(self.address) as file:
            return pyarrow.parquet.read_metadata(file)

    @cached_property
    def first_rows(self) -> Offsets:
        return offsets_of([self.metadata.row_group(number).num_rows for number in range(self.metadata.num_row_groups)])

    def cells(self, group: int, column: str | None) -> pa.Array:
        import pyarrow.parquet

        with storage.reading(self.address) as file:
            parquet = pyarrow.parquet.ParquetFile(
                file, metadata=self.metadata, pre_buffer=False, page_checksum_verification=True
            )
            name = column or parquet.schema_arrow.names[0]
            return parquet.read_row_group(group, [name], use_threads=False)[name].combine_chunks()
