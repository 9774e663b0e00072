"""Parts: the tokens of a stretch of input, written once, and the checkpoint that vouches for them.

A part is a file of one JSON line and then, for each batch and key, an Arrow table of spans; last come the places
of any dropped documents. It is written only after the ids that it points to are durable, so whatever part exists can
be trusted.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import BadRecord, Counts, read_rows
from databundle.arrays.drops import Drops, decode_drops
from databundle.arrays.ids import offsets_of
from databundle.base import storage
from databundle.base.addresses import redact
from databundle.base.errors import InputError
from databundle.base.storage import Checksum, FileRecord
from databundle.execution.choice import choose
from databundle.layout.spans import PADDING, Spans, make_spans

_VERSION = 2  # Version 1 dropped a record that was empty in one key from that key alone.
Read = TypeVar("Read")

_REQUESTS_AT_ONCE = 32
_NAME = re.compile(r"(\d+)-(\d+)-(\d+|end)\.part")


def damaged(address: str) -> InputError:
    work = redact(address.rpartition(".meta/work/")[0]) + ".meta/work"
    return InputError(f"{redact(address)} has changed since its checkpoint. Delete {work} to start afresh.")


class Stretch(NamedTuple):
    """Where one key's ids of one part lie."""

    file: str
    start: int  # In bytes.
    so_far: FileRecord  # The file up to the end of this stretch.


@dataclass
class Part:
    partition: int
    first_chunk: int
    next_chunk: int | None = None  # None if it ends its partition.
    lines_read: int = 0
    stored_bytes: int = 0
    counts: Counts = field(default_factory=Counter)
    bad: list[BadRecord] = field(default_factory=list)
    stretches: list[Stretch] = field(default_factory=list)
    table_sizes: list[int] = field(default_factory=list)
    version: int = _VERSION
    drops: FileRecord | None = None  # Of the bytes that end its file.
    lines_before: int = 0  # Known only once all earlier parts are.

    @property
    def name(self) -> str:
        return f"{self.partition:08d}-{self.first_chunk:08d}-{self.next_chunk or 'end'}.part"

    def header(self) -> bytes:
        header = {
            "version": self.version,
            "partition": self.partition,
            "first_chunk": self.first_chunk,
            "next_chunk": self.next_chunk,
            "lines_read": self.lines_read,
            "stored_bytes": self.stored_bytes,
            "counts": [[field_name, what, n] for (field_name, what), n in self.counts.items()],
            "bad": [record.to_json() for record in self.bad],
            "stretches": [[stretch.file, stretch.start, stretch.so_far] for stretch in self.stretches],
            "table_sizes": self.table_sizes,
        }
        return json.dumps(header | ({"drops": self.drops} if self.drops else {})).encode() + b"\n"

    @classmethod
    def read(cls, address: str) -> Part:
        with storage.reading(address) as file, storage.explained(address, "read"):
            line = file.readline()
        try:
            header = json.loads(line)
            return cls(
                partition=header["partition"],
                first_chunk=header["first_chunk"],
                next_chunk=header["next_chunk"],
                lines_read=header["lines_read"],
                stored_bytes=header["stored_bytes"],
                counts=Counter({(field_name, what): n for field_name, what, n in header["counts"]}),
                bad=list(map(BadRecord.from_json, header["bad"])),
                stretches=[Stretch(file, start, so_far) for file, start, so_far in header["stretches"]],
                table_sizes=header["table_sizes"],
                version=header.get("version", 1),
                drops=header.get("drops"),
            )
        except (ValueError, KeyError, TypeError):
            raise damaged(address) from None


@dataclass(frozen=True)
class Parts:
    """The parts of one reading, and their token files."""

    folder: str
    read_again: bool = True  # Whether the output is assembled from the token files, and is not just their new name.
    header_bytes: int = 0  # Left blank at the start of a token file that may become the output.

    def survey(self) -> tuple[list[str], dict[int, int | None]]:
        """The parts that join up, in order; and for each partition begun, its next chunk, or None if it is done."""
        names: list[str] = []
        reached: dict[int, int | None] = {}
        for match in filter(None, map(_NAME.fullmatch, storage.names_in(self.folder))):
            if reached.get(int(match[1]), 0) == int(match[2]):
                reached[int(match[1])] = None if match[3] == "end" else int(match[3])
                names.append(match[0])
        return names, reached

    def remaining(self, partition_count: int) -> dict[int, int]:
        """For each unfinished partition, the chunk to go on from."""
        reached = self.survey()[1]
        return {number: start for number in range(partition_count) if (start := reached.get(number, 0)) is not None}

    def read(self, partitions: Container[int] | None = None) -> list[Part]:
        names = [name for name in self.survey()[0] if partitions is None or int(name.split("-")[0]) in partitions]
        addresses = [f"{self.folder}/{name}" for name in names]
        return list(_at_once(Part.read, addresses))

    def put(self, part: Part, tables: Sequence[bytes]) -> None:
        storage.put(f"{self.folder}/{part.name}", b"".join([part.header(), *tables]))

    def tables_of(self, part: Part) -> bytes:
        return storage.read(f"{self.folder}/{part.name}").partition(b"\n")[2]

    def drops(self, parts: Sequence[Part]) -> Iterator[Drops]:
        """With the true lines of their files."""
        having = [part for part in parts if part.drops]
        for part, data in zip(having, _at_once(self._drops_of, having), strict=True):
            yield from (each.renumbered(part.lines_before) for each in decode_drops(data))

    def _drops_of(self, part: Part) -> bytes:
        assert part.drops
        data = storage.read(address := f"{self.folder}/{part.name}", -part.drops["size"])
        if record_of(data) != part.drops:
            raise damaged(address)
        return data

    def remove(self, is_unsound: Callable[[Part], bool]) -> None:
        """Remove some parts, with those that follow them in their partition, so that this work is done again."""
        spoilt: set[int] = set()
        doomed = []
        for part in self.read():
            if part.partition in spoilt or is_unsound(part):
                spoilt.add(part.partition)
                doomed.append(part)
        for part in reversed(doomed):
            storage.remove(f"{self.folder}/{part.name}")

    def spans(self, parts: Sequence[Part], key: int, width: int, names: Names) -> Iterator[Spans]:
        """One key's spans, a batch at a time. `names` gains the files and sources that their numbers stand for."""
        for part, tables in zip(parts, map(pa.py_buffer, _at_once(self.tables_of, parts)), strict=True):
            stretch = part.stretches[key]
            file, start = names.files.number(f"{self.folder}/{stretch.file}"), stretch.start // width
            for place in offsets_of(part.table_sizes)[key : -1 : len(part.stretches)].tolist():
                table = read_rows(tables[place:])
                sources = [names.sources.number(source) for source in table["source"].dictionary.to_pylist()]
                columns = {name: np.asarray(table[name]) for name in table.schema.names if name != "source"}
                columns["source"] = np.array(sources, np.int32)[table["source"].indices.to_numpy()]
                starts = start + offsets_of(columns["length"])
                files_of_spans = np.where(columns.pop("padding", False), PADDING, file)
                spans = make_spans(len(table), file=files_of_spans, start=starts[:-1], **columns)
                spans["line"] += part.lines_before
                start = int(starts[-1])
                yield spans


def record_of(data: bytes) -> FileRecord:
    checksum = Checksum()
    checksum.update(data)
    return checksum.record


def _at_once(read: Callable[[Any], Read], items: Sequence[Any]) -> Iterator[Read]:
    """A bucket or a network disk takes as long over one request as over many."""
    return choose(min(_REQUESTS_AT_ONCE, len(items) // 4)).map(read, items)


class _Numbering(dict[int, str]):
    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def number(self, name: str) -> int:
        number = self._numbers.setdefault(name, len(self))
        self[number] = name
        return number


@dataclass(frozen=True)
class Names:
    files: _Numbering = field(default_factory=_Numbering)
    sources: _Numbering = field(default_factory=_Numbering)
