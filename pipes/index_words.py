"""Word-level ids: a vocabulary counted on the training split, and applied to every split."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from databundle.arrays.ids import Marks
from databundle.base.errors import UsageError
from databundle.pipes.pipe import Pipe, change_streams
from databundle.tables.bundle import DataBundle
from databundle.tables.dataset import stream_of
from databundle.vocab.vocabulary import Vocabulary
from databundle.vocab.words import IndexFields, count_words, split_words


class IndexWords(Pipe):
    """Counts `field_name` at once, indexes it lazily, and sets the vocabulary on the field that it writes.

    `split=True` first cuts text at whitespace, as `str.split` does. For labels, pass `padding=None, unknown=None`.
    `count_on` names the splits to count; by default, those with "train" in their name.
    """

    def __init__(
        self,
        field_name: str = "words",
        new_field_name: str | None = None,
        *,
        split: bool = False,
        max_size: int | None = None,
        min_freq: int | None = None,
        padding: Hashable | None = "<pad>",
        unknown: Hashable | None = "<unk>",
        count_on: str | Sequence[str] | None = None,
        num_proc: int | None = None,
    ) -> None:
        self._field = field_name
        self._new_field = new_field_name or field_name
        self._split = split
        self._count_on = None if count_on is None else [count_on] if isinstance(count_on, str) else list(count_on)
        self._num_proc = num_proc
        self._settings: dict[str, Any] = {
            "max_size": max_size,
            "min_freq": min_freq,
            "padding": padding,
            "unknown": unknown,
        }
        Vocabulary(**self._settings)  # Refuses bad limits now.

    def process(self, data_bundle: DataBundle) -> DataBundle:
        change_streams(data_bundle, self._field, lambda stream: stream)  # Refuses a field that no split has.
        if self._field in data_bundle.vocabs:
            raise UsageError(
                f"{self._field!r} has a vocabulary, so it seems to hold ids already. "
                f"If it holds words, call bundle.delete_vocab({self._field!r}) first."
            )
        streams = {name: stream_of(dataset) for name, dataset in data_bundle.datasets.items()}
        having = [name for name, stream in streams.items() if self._field in stream.fields()]
        counted = [name for name in having if "train" in name] if self._count_on is None else self._count_on
        if not counted or not set(counted) <= set(having):
            raise UsageError(
                f"Cannot count {self._field!r} on {counted or 'a training split'}: the splits that have it are "
                f"{having}. Choose among them with count_on."
            )
        chosen = dict.fromkeys(streams[name] for name in counted)  # A DataSet under two names counts once.
        counts = count_words(chosen, [self._field], split=self._split, workers=self._num_proc)
        vocab = Vocabulary(**self._settings).update(counts)
        stage = _IndexStage(vocab, self._arguments(), self._num_proc)
        marks = {self._new_field: Marks(key=self._field)}
        change_streams(data_bundle, self._field, lambda stream: stream.then(stage, marks))
        data_bundle.vocabs[self._new_field] = vocab
        return data_bundle

    def _arguments(self) -> dict[str, Any]:
        fields = {"field_name": self._field, "new_field_name": self._new_field}
        return {**fields, "split": self._split, **self._settings, "count_on": self._count_on}

    def __repr__(self) -> str:
        return f"IndexWords({self._field!r}, {self._new_field!r})"


class _IndexStage(IndexFields):
    def __init__(self, vocab: Vocabulary, arguments: Mapping[str, Any], num_proc: int | None) -> None:
        # A copy, so that words added to the vocabulary later cannot change rows that are not read yet.
        table = dict(vocab.word2idx)
        super().__init__(table, vocab.unknown_idx, {arguments["new_field_name"]: arguments["field_name"]})
        self._arguments = arguments
        self._fingerprint = hashlib.sha256(ascii(list(table)).encode()).hexdigest()
        self.num_proc = num_proc

    def indexed(self, column: pa.Array) -> pa.Array:
        return super().indexed(split_words(column) if self._arguments["split"] else column)

    def describe(self) -> Mapping[str, Any]:
        return {"pipe": "IndexWords", "arguments": self._arguments, "vocabulary": self._fingerprint}
