"""The base of field readers, which turn a field's texts into the arrays that a model takes."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy.typing as npt

from databundle.arrays.batch import Batch
from databundle.arrays.cells import to_cells, to_column
from databundle.base.errors import RowError, UsageError
from databundle.pipes.pipe import Pipe, add_step
from databundle.recipe.steps import Stage
from databundle.tables.bundle import DataBundle

_READERS: dict[str, type[FieldReader]] = {}


class Feed(NamedTuple):
    """One array that a reader gives. -1 in the shape is a size that varies."""

    name: str
    shape: tuple[int, ...]
    dtype: str


class FieldReader(Pipe):
    """Subclass it, set `outputs` and write `convert_texts_to_ids`. A config can then select it by its class name."""

    outputs: ClassVar[Mapping[str, tuple[tuple[int, ...], str]]] = {}  # The key of each array: its shape and dtype.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _READERS[cls.__name__] = cls  # The latest wins, as a notebook defines a class again and again.

    def __init__(
        self,
        *,
        field_name: str = "text",
        new_field_name: str | None = None,
        embedding: Callable[[Any], Any] | None = None,
        num_proc: int | None = None,
    ) -> None:
        if embedding is not None and not callable(embedding):
            raise UsageError(f"embedding must be a function from ids to vectors, not {embedding!r}.")
        self.field_name = field_name
        self.new_field_name = new_field_name or field_name
        self.embedding = embedding
        self.num_proc = num_proc

    @staticmethod
    def from_config(config: Mapping[str, Any]) -> FieldReader:
        """Build the reader that `config["reader"]` names, with the other keys as its arguments.

        A field of an ERNIE config works as it is.
        """
        importlib.import_module("databundle.pipes.ernie_reader")  # Defining a reader registers it.
        arguments = {"field_name" if key == "name" else key: value for key, value in config.items()}
        name = arguments.pop("reader", None)
        name = name.get("type") if isinstance(name, Mapping) else name
        if name not in _READERS:
            raise UsageError(f'"reader" must be one of {sorted(_READERS)}, not {name!r}. Import your own class first.')
        reader = _READERS[name]
        arguments = reader._arguments_from(arguments)
        try:
            inspect.signature(reader).bind(**arguments)
        except TypeError as error:
            raise UsageError(f"The config does not suit {name}: {error}.") from None
        return reader(**arguments)

    @classmethod
    def _arguments_from(cls, config: dict[str, Any]) -> dict[str, Any]:
        return config

    def convert_texts_to_ids(self, batch_text: Sequence[Any]) -> list[npt.NDArray[Any]]:
        """One array for each of `outputs`, with a row for each text."""
        raise NotImplementedError(f"{type(self).__name__} must define convert_texts_to_ids(batch_text).")

    def init_reader(self) -> list[Feed]:
        """The name, shape and dtype of each array."""
        return [Feed(f"{self.new_field_name}_{key}", *form) for key, form in self.outputs.items()]

    def get_field_length(self) -> int:
        return len(self.outputs)

    def structure_fields_dict(
        self, fields_id: Sequence[Any], start_index: int, need_emb: bool = True
    ) -> dict[str, Any]:
        """Name this reader's arrays, which lie among those of other fields from `start_index` on."""
        arrays = fields_id[start_index:][: len(self.outputs)]
        if len(arrays) < len(self.outputs):
            raise UsageError(f"Expected {len(self.outputs)} arrays from {start_index} on, but found {len(arrays)}.")
        embedded = self.embedding(arrays[0]) if need_emb and self.embedding is not None else None
        return {"id": dict(zip(self.outputs, arrays, strict=True)), "emb": embedded}

    def process(self, data_bundle: DataBundle) -> DataBundle:
        """Add a field for each array, named as `init_reader` says. Padding is left to the collator."""
        if not self.outputs:
            raise UsageError(f"{type(self).__name__} must set `outputs`, to name its arrays.")
        stage = _RowByRow(self)
        add_step(data_bundle, self.field_name, stage)
        self._set_padding(data_bundle, {})
        return data_bundle

    def _set_padding(self, bundle: DataBundle, pad_values: Mapping[str, int]) -> None:
        for dataset in bundle.datasets.values():
            if dataset.has_field(self.field_name):
                for key, feed in zip(self.outputs, self.init_reader(), strict=True):
                    dataset.collator.default_pad(feed.name, pad_values.get(key, 0), dtype=feed.dtype)


class _RowByRow(Stage):
    """Converts each text alone, so that no row is padded to the length of its neighbours."""

    holds_gil = True

    def __init__(self, reader: FieldReader) -> None:
        self._reader = reader
        self.writes = tuple(feed.name for feed in reader.init_reader())
        self.reads, self.num_proc = (reader.field_name,), reader.num_proc

    def __call__(self, batch: Batch) -> Batch:
        columns: dict[str, list[Any]] = {name: [] for name in self.writes}
        for row, cell in enumerate(to_cells(batch[self._reader.field_name])):
            try:
                for name, array in zip(self.writes, self._reader.convert_texts_to_ids([cell]), strict=True):
                    columns[name].append(array[0].tolist())
            except Exception as error:
                raise RowError(row, error) from None
        for name, cells in columns.items():
            batch = batch.with_field(name, to_column(cells))
        return batch
