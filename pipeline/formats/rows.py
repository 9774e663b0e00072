"""What Parquet and JSON Lines share: a shard is one file, with a row for each document or packed row."""

import shlex
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from databundle.base.errors import InputError
from databundle.base.storage import Sink
from databundle.formats.outline import Outline
from databundle.formats.row_reader import RowFile, RowShard
from databundle.formats.writer import Writer
from databundle.store.manifest import TEXT, Manifest, Pair, Places

INPUT_IDS = "input_ids"
SEQ_LENGTHS = "seq_lengths"
IDS = pa.list_(pa.int32())  # PyTorch cannot index with 16 bits.

_LONGEST_CELL = 2_000_000_000  # Arrow's usual lists and strings have 32-bit offsets, and a cell has neighbours.


class RowWriter(Writer):
    """Groups of rows are encoded each alone, on any worker, and then joined. The tools read the first column."""

    builder: str  # The name that `datasets` has for it.

    def shard_name(self, stem: str, split: str | None, number: int | None, key: str, level: str) -> str:
        """Always numbered, so that the order of the names is that of the rows, after a growth too."""
        return super().shard_name(stem, split, number or 0, key, "")

    def index_files(self, outline: Outline) -> Mapping[str, Iterable[bytes]]:
        return {}

    @abstractmethod
    def encode(self, cells: pa.Table, schema: pa.Schema) -> pa.Buffer:
        """A group of rows. The columns of source values come as JSON, and `schema` has their true types."""

    @abstractmethod
    def join(self, groups: Iterator[pa.Buffer], sink: Sink) -> None: ...

    @abstractmethod
    def open(self, file: str) -> RowFile: ...

    def stored_schema(self, address: str) -> pa.Schema | None:
        """That of a shard, if the format declares its types."""
        return None

    def warn_of_types(self, schema: pa.Schema) -> None:
        """Log what the format cannot store as it is."""

    def read(self, address: str, dtype: np.dtype[Any], record: Pair, provenance: str) -> RowShard:
        return RowShard(address, self.open(address + self.extensions[0]), dtype, record, provenance)

    def instructions(self, places: Places, manifest: Manifest, key: str) -> list[tuple[str, str]]:
        columns, packed = manifest["run"]["columns"], manifest["pairs"][0]["promises"]["packed_length"]
        names = [column["name"] for column in columns]
        files = self._files_by_split(places, manifest)
        lines = [
            ("Columns", ", ".join(names + [SEQ_LENGTHS] * bool(packed))),
            ("Load with", f"datasets.load_dataset({self.builder!r}, data_files={files})"),
        ]
        if columns[0].get("holds") == TEXT:
            keys = [column["name"] for column in columns if column.get("holds") == TEXT]
            words = shlex.join([places.prefix, *["--json-keys", *keys] * (keys != ["text"])])
            lines.append(("Tokenize with", f"`databundle preprocess --input {words} --tokenizer NAME`"))
            lines += [("For torchtitan", "give it these files: it tokenizes `text` itself")] * ("text" in keys)
        elif packed:
            lines.append(("For TRL", "SFTConfig(max_length=None, packing=False)"))
        elif INPUT_IDS in names:
            lines.append(("For TRL", "SFTConfig(max_length=None), or it cuts every row at 1,024 tokens"))
        return lines

    def _files_by_split(self, places: Places, manifest: Manifest) -> dict[str, str]:
        """One file, or a glob that takes no other run's."""
        files: dict[str, str] = {}
        for pair in manifest["pairs"]:
            name = pair["name"]
            if pair["split"] in files:
                start = name.removesuffix(ending := f"_{pair['key']}").rstrip("0123456789")
                name = start + "[0-9]" * 5 + ending
            files[pair["split"]] = places.pair(name) + self.extensions[0]
        return files


def check_cells(name: str, lengths: npt.NDArray[Any]) -> None:
    if lengths.max(initial=0) > _LONGEST_CELL:
        raise InputError(f"A row of {name!r} can hold only {_LONGEST_CELL:,} tokens or bytes. Use --split-docs.")
