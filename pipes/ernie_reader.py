"""ERNIE's text field reader: [CLS] text [SEP], with segment, position, mask and task ids."""

from __future__ import annotations

import os
import random
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from databundle.arrays.batch import Batch
from databundle.arrays.cells import to_cells
from databundle.arrays.ids import Ids, Offsets, offsets_of
from databundle.arrays.schema import IDS, Field, Schema
from databundle.base.errors import InputError, RowError, UsageError
from databundle.pipes.field_reader import Feed, FieldReader
from databundle.pipes.pipe import change_recipes
from databundle.recipe.recipe import Recipe
from databundle.recipe.steps import Stage
from databundle.tables.bundle import DataBundle
from databundle.tokenizers import Tokenizer, TokenVocabulary, load_tokenizer

_KEEP_TAIL, _KEEP_BOTH_HEAD_TAIL = 1, 2
_IDS_TEXT = re.compile(r"[0-9]+( [0-9]+)*")
_MATRIX = (-1, -1)


class _DataTypeError(UsageError, TypeError):
    pass


class ErnieTextFieldReader(FieldReader):
    """Gives six arrays for a batch of texts or of pairs of texts. As a pipe, it adds them as six fields."""

    outputs: ClassVar[Mapping[str, tuple[tuple[int, ...], str]]] = {
        "src_ids": (_MATRIX, "int64"),
        "sent_ids": (_MATRIX, "int64"),
        "pos_ids": (_MATRIX, "int64"),
        "mask_ids": (_MATRIX, "float32"),
        "task_ids": (_MATRIX, "int64"),
        "seq_lens": ((-1,), "int64"),
    }

    def __init__(
        self,
        tokenizer: Tokenizer | str | os.PathLike[str],
        *,
        field_name: str = "text",
        pair_field_name: str | None = None,
        new_field_name: str | None = None,
        max_seq_len: int = 512,
        truncation_type: int = 0,
        padding_id: int = 0,
        need_convert: bool = True,
        data_type: str = "string",
        use_random_pos: bool = False,
        max_pos_id: int = 2048,
        seed: int | None = None,
        embedding: Callable[[Any], Any] | None = None,
        num_proc: int | None = None,
    ) -> None:
        super().__init__(field_name=field_name, new_field_name=new_field_name, embedding=embedding, num_proc=num_proc)
        _at_least("max_seq_len", max_seq_len, 2 if pair_field_name is None else 3)
        _at_least("padding_id", padding_id, 0)
        _at_least("truncation_type", truncation_type, -np.inf)
        _at_least("max_pos_id", max_pos_id, 2)
        self.tokenizer = load_tokenizer(tokenizer)
        if self.tokenizer.cls_id is None or self.tokenizer.sep_id is None:
            raise UsageError(f"The tokenizer {self.tokenizer.name} has no CLS or no SEP token. Use one like BERT's.")
        self.pair_field_name = pair_field_name
        self.max_seq_len = max_seq_len
        self.truncation_type = truncation_type
        self.padding_id = padding_id
        self.need_convert = need_convert
        self.data_type = data_type
        self.use_random_pos = use_random_pos
        self.max_pos_id = max_pos_id
        self.seed = seed
        self._random = None if seed is None else random.Random(seed)

    @classmethod
    def _arguments_from(cls, config: dict[str, Any]) -> dict[str, Any]:
        """ERNIE's configs name a tokenizer class, and give its file apart."""
        tokenizer = config.get("tokenizer")
        if isinstance(tokenizer, Mapping):
            params = tokenizer.get("params") or {}
            if tokenizer.get("type") != "FullTokenizer" or not params.get("do_lower_case", True):
                raise UsageError(
                    f"Of ERNIE's tokenizers only the lower-casing FullTokenizer is known, not {dict(tokenizer)}. "
                    'Set "tokenizer" to a name, a path or the result of load_tokenizer.'
                )
            del config["tokenizer"]
        if path := config.pop("vocab_path", None):
            config["tokenizer"] = config.get("tokenizer") or path
        return config

    def init_reader(self) -> list[Feed]:
        if self.data_type != "string":
            raise _DataTypeError(f"ErnieTextFieldReader's data_type must be 'string', not {self.data_type!r}.")
        return super().init_reader()

    def convert_texts_to_ids(
        self, batch_text: Sequence[Any], use_random_pos: bool | None = None, max_pos_id: int | None = None
    ) -> list[npt.NDArray[Any]]:
        """The six arrays, padded to the longest row. An item is a text, or a pair of texts."""
        if isinstance(batch_text, str) or not len(batch_text):
            raise UsageError("batch_text must be a list with at least one text.")
        try:
            rows = self._rows(list(batch_text))
        except RowError as failure:
            raise InputError(f"Item {failure.row} of the batch: {failure.error}") from None
        if self.use_random_pos if use_random_pos is None else use_random_pos:
            limit = self.max_pos_id if max_pos_id is None else _at_least("max_pos_id", max_pos_id, 2)
            rows.scatter_positions(lambda _: self._random or random, limit)
        lengths = np.diff(rows.offsets)
        mask = np.arange(lengths.max()) < lengths[:, None]
        arrays = []
        for key, values in rows.values.items():
            arrays.append(np.full(mask.shape, 0 if key == "mask_ids" else self.padding_id, values.dtype))
            arrays[-1][mask] = values
        return [*arrays, lengths]

    def process(self, data_bundle: DataBundle) -> DataBundle:
        stage = _ReadStage(self)
        ids_field = stage.writes[0]

        def add_stage(recipe: Recipe) -> Recipe:
            if self.pair_field_name is not None and self.pair_field_name not in (fields := recipe.fields()):
                raise UsageError(f"A split lacks the field {self.pair_field_name!r}. Its fields are {sorted(fields)}.")
            return recipe.then(stage)

        change_recipes(data_bundle, self.field_name, add_stage)
        self._set_padding(data_bundle, {key: self.padding_id for key in self.outputs if key != "mask_ids"})
        data_bundle.vocabs[ids_field] = TokenVocabulary(self.tokenizer, pad_id=self.padding_id)
        return data_bundle

    @property
    def _specials(self) -> tuple[int, int]:
        assert self.tokenizer.cls_id is not None and self.tokenizer.sep_id is not None
        return self.tokenizer.cls_id, self.tokenizer.sep_id

    def _rows(self, items: Sequence[Any]) -> _Rows:
        paired = np.fromiter(map(_is_pair, items), bool, len(items))
        if paired.any() and self.max_seq_len < 3:
            raise UsageError("A pair needs a max_seq_len of at least 3, for its CLS and two SEPs.")
        nothing: Any = "" if self.need_convert else ()
        pairs = [item if is_pair else (item, nothing) for item, is_pair in zip(items, paired, strict=True)]
        first, second = (self._ids([pair[side] for pair in pairs]) for side in (0, 1))
        # The longer text gives way first, and the second one on a tie, as in BERT.
        room = self.max_seq_len - 2 - paired
        first_room = np.minimum(np.diff(first[1]), np.maximum(room - np.diff(second[1]), (room + 1) // 2))
        first_ids, first_lengths = _truncated(*first, first_room, self.truncation_type)
        second_ids, second_lengths = _truncated(*second, room - first_room, self.truncation_type)

        lengths = first_lengths + second_lengths + 2 + paired
        offsets, positions = offsets_of(lengths), _positions(lengths)
        cls_id, sep_id = self._specials
        ids = np.where(positions == 0, cls_id, sep_id).astype(np.int64)
        ids[np.repeat(offsets[:-1] + 1, first_lengths) + _positions(first_lengths)] = first_ids
        ids[np.repeat(offsets[:-1] + 2 + first_lengths, second_lengths) + _positions(second_lengths)] = second_ids
        segments = (positions >= np.repeat(first_lengths + 2, lengths)).astype(np.int64)
        values: list[Ids] = [ids, segments, positions, np.ones(len(ids), np.float32), np.zeros_like(ids)]
        return _Rows(dict(zip(self.outputs, values, strict=False)), offsets, np.diff(first[1] + second[1]) > room)

    def _ids(self, cells: Sequence[Any]) -> tuple[Ids, Offsets]:
        checked = []
        for row, cell in enumerate(cells):
            try:
                checked.append(_utf8(cell) if self.need_convert else _ready_ids(cell))
            except InputError as error:
                raise RowError(row, error) from None
        if self.need_convert:
            encoded = self.tokenizer.encode_batch(pa.array(checked, pa.large_binary()).view(pa.large_string()))
            return encoded.ids, encoded.offsets
        return np.concatenate([np.zeros(0, np.int64), *checked]), offsets_of(list(map(len, checked)))


@dataclass(frozen=True)
class _Rows:
    """The five arrays that have a value for each token, with the rows end to end."""

    values: dict[str, npt.NDArray[Any]]
    offsets: Offsets
    truncated: npt.NDArray[np.bool_]

    def scatter_positions(self, generator_for: Callable[[Ids], Any], limit: int) -> None:
        """After 0, start anywhere and go on in steps of 1 to 3, wrapping round past 0."""
        for start, end in zip(self.offsets[:-1], self.offsets[1:], strict=True):
            generator = generator_for(self.values["src_ids"][start:end])
            walk = [generator.randint(1, limit - 1)]
            for step in generator.choices((1, 2, 3), k=end - start - 2):
                walk.append((walk[-1] + step) % limit or 1)
            self.values["pos_ids"][start + 1 : end] = walk


class _ReadStage(Stage):
    def __init__(self, reader: ErnieTextFieldReader) -> None:
        self._reader = reader
        self._seed = random.getrandbits(32) if reader.use_random_pos and reader.seed is None else reader.seed
        self.writes = tuple(feed.name for feed in reader.init_reader())
        self.reads = tuple(filter(None, [reader.field_name, reader.pair_field_name]))
        self.num_proc = reader.num_proc

    def schema_after(self, schema: Schema) -> Schema:
        text, (cls_id, sep_id) = self._reader.field_name, self._reader._specials
        return {**super().schema_after(schema), self.writes[0]: Field(IDS, text, text, head=(cls_id,), tail=(sep_id,))}

    def __call__(self, batch: Batch) -> Batch:
        reader = self._reader
        items = to_cells(batch[reader.field_name])
        if reader.pair_field_name is not None:
            items = list(zip(items, to_cells(batch[reader.pair_field_name]), strict=True))
        rows = reader._rows(items)
        if reader.use_random_pos:
            # Seeded by the row's own ids, so that neither batches nor workers change the result.
            salt = f"{self._seed} ".encode()
            rows.scatter_positions(lambda ids: random.Random(salt + ids.tobytes()), reader.max_pos_id)
        columns = [pa.LargeListArray.from_arrays(rows.offsets, values) for values in rows.values.values()]
        for name, column in zip(self.writes, [*columns, pa.array(np.diff(rows.offsets))], strict=True):
            batch = batch.with_field(name, column)
        return batch.counted("documents truncated", int(rows.truncated.sum()), self.writes[0])

    def describe(self) -> Mapping[str, Any]:
        reader = self._reader
        names = ["field_name", "pair_field_name", "new_field_name", "max_seq_len", "truncation_type", "padding_id"]
        names += ["need_convert", "use_random_pos", "max_pos_id"]
        arguments = {"tokenizer": reader.tokenizer.name, "seed": self._seed} | {n: getattr(reader, n) for n in names}
        return {"pipe": "ErnieTextFieldReader", "arguments": arguments, "tokenizer": reader.tokenizer.fingerprint}


def _at_least(name: str, value: int, least: float) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise UsageError(f"{name} must be a whole number{f' from {least} up' if least >= 0 else ''}, not {value!r}.")
    return value


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and not isinstance(item[0], Integral | float)


def _utf8(text: Any) -> bytes:
    if not isinstance(text, str):
        raise InputError(f"Expected a text or a pair of texts, not {text!r:.60}. For ids, pass need_convert=False.")
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise InputError("The text has a lone surrogate. FixText repairs it.") from None


def _ready_ids(cell: Any) -> Ids:
    values = [int(part) for part in cell.split(" ")] if isinstance(cell, str) and _IDS_TEXT.fullmatch(cell) else cell
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or not all(
        isinstance(id_, Integral) and 0 <= int(id_) < 2**63 for id_ in values
    ):
        raise InputError(
            f"With need_convert=False, give a list of ids or a str of ids with single spaces, not {cell!r:.60}."
        )
    return np.array(values, np.int64)


def _positions(lengths: Offsets) -> Offsets:
    """0, 1, 2, ... within each of several runs."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)


def _truncated(ids: Ids, offsets: Offsets, room: Offsets, truncation_type: int) -> tuple[Ids, Offsets]:
    """The ids that stay, and how many each row has."""
    cut = np.diff(offsets) > room
    # ERNIE's type 2 leaves one place unused, and models were trained that way.
    unused = (room >= 3) & (truncation_type == _KEEP_BOTH_HEAD_TAIL)
    lengths = np.where(cut, room - unused, np.diff(offsets))
    kept = np.repeat(offsets[:-1], lengths) + _positions(lengths)
    if truncation_type in (_KEEP_TAIL, _KEEP_BOTH_HEAD_TAIL):
        kept[np.cumsum(lengths)[lengths > 0] - 1] = offsets[1:][lengths > 0] - 1
    return ids[kept], lengths
