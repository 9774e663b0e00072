"""JSON Lines, in UTF-8."""

import json
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa

from databundle.arrays.ids import Offsets, offsets_of
from databundle.arrays.json_cells import JSON, concatenated, json_of, read_member
from databundle.arrays.ragged import Ragged
from databundle.base import storage
from databundle.formats.row_reader import RowFile
from databundle.formats.rows import RowWriter

_GROUP_BYTES = 4 << 20


class JsonLines(RowWriter):
    name, builder = "jsonl", "json"
    extensions = (".jsonl",)

    def encode(self, cells: pa.Table, schema: pa.Schema) -> pa.Buffer:
        parts: list[str | pa.Array] = []
        for name in cells.column_names:
            key, column = json.dumps(name, ensure_ascii=False), cells[name].chunk(0)
            texts = column.storage.cast(pa.large_string()) if column.type == JSON else json_of(column, name)
            parts += [f"{',' if parts else '{'}{key}:", texts]
        return pa.py_buffer(Ragged.of_arrow(concatenated(*parts, "}\n")).values)

    def join(self, groups: Iterator[pa.Buffer], sink: storage.Sink) -> None:
        for lines in groups:
            sink.write(lines)

    def open(self, file: str) -> RowFile:
        return _JsonLinesFile(file)


class _JsonLinesFile(RowFile):
    @cached_property
    def _groups(self) -> tuple[Offsets, Offsets]:
        """Their edges, in bytes and in lines. Finding them takes one reading of the file."""
        sizes, lines = [], []
        with storage.reading(self.address) as file:
            while block := file.read(_GROUP_BYTES) + file.readline():
                sizes.append(len(block))
                lines.append(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
        return offsets_of(sizes), offsets_of(lines)

    @property
    def first_rows(self) -> Offsets:
        return self._groups[1]

    def cells(self, group: int, column: str | None) -> pa.Array:
        lines = storage.read(self.address, *self._groups[0][group : group + 2].tolist())
        first = dict(json.loads(lines[: lines.index(b"\n")]))
        name = column or next(iter(first), "")
        if isinstance(first[name], str):
            return read_member(pa.py_buffer(lines), name, pa.large_string())
        # The first item of the first list that has one shows whether these are ids or texts.
        opening = json.dumps(name, ensure_ascii=False).encode() + b':["'
        is_text = isinstance(first[name][0], str) if first[name] else opening in lines
        return read_member(pa.py_buffer(lines), name, pa.list_(pa.string() if is_text else pa.int32()))
