"""Word-level ids: a vocabulary counted on the training split, and applied to every split."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from databundle.arrays.schema import OTHER_IDS, SENTENCES, Field, Schema
from databundle.base.errors import UsageError
from databundle.pipes.pipe import Pipe, add_step, having
from databundle.recipe.recipe import recipe_of
from databundle.tables.bundle import DataBundle
from databundle.vocab.vocabulary import Vocabulary
from databundle.vocab.words import IndexFields, check_has_words, count_words, split_words


class IndexWords(Pipe):
    """Counts `field_name` at once, indexes it lazily, and sets the vocabulary on the field that it writes.

    `split=True` first cuts text at whitespace, as `str.split` does. For labels, pass `padding=None, unknown=None`.
    `count_on` names the splits to count; by default, those with "train" in their name.
    `labels` gives the whole vocabulary in the order of its indexes, and then nothing is counted.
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
        labels: Sequence[Hashable] | None = None,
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
        self._labels = None if labels is None else list(Vocabulary.from_labels(labels).word2idx)
        has_specials = padding not in ("<pad>", None) or unknown not in ("<unk>", None)
        if labels is not None and (max_size or min_freq or count_on or has_specials):
            raise UsageError("With labels, leave out max_size, min_freq, count_on, padding and unknown.")

    def process(self, data_bundle: DataBundle) -> DataBundle:
        having(data_bundle, self._field)  # Refuses a field that no split has.
        if self._field in data_bundle.vocabs:
            raise UsageError(
                f"{self._field!r} has a vocabulary, so it seems to hold ids already. "
                f"If it holds words, call bundle.delete_vocab({self._field!r}) first."
            )
        recipes = {name: recipe_of(dataset) for name, dataset in data_bundle.datasets.items()}
        for recipe in recipes.values():
            check_has_words(recipe, [self._field])
        if self._labels is not None:
            return self._index(data_bundle, Vocabulary.from_labels(self._labels))
        splits = [name for name, recipe in recipes.items() if self._field in recipe.fields()]
        counted = [name for name in splits if "train" in name] if self._count_on is None else self._count_on
        if not counted or not set(counted) <= set(splits):
            raise UsageError(
                f"Cannot count {self._field!r} on {counted or 'a training split'}: the splits that have it are "
                f"{splits}. Choose among them with count_on."
            )
        chosen = dict.fromkeys(recipes[name] for name in counted)  # A DataSet under two names counts once.
        counts = count_words(chosen, [self._field], split=self._split, workers=self._num_proc)
        return self._index(data_bundle, Vocabulary(**self._settings).update(counts))

    def _index(self, data_bundle: DataBundle, vocab: Vocabulary) -> DataBundle:
        add_step(data_bundle, self._field, _IndexStage(vocab, self._arguments(), self._num_proc))
        data_bundle.vocabs[self._new_field] = vocab
        return data_bundle

    def _arguments(self) -> dict[str, Any]:
        fields = {"field_name": self._field, "new_field_name": self._new_field}
        labels = {} if self._labels is None else {"labels": self._labels}
        return {**fields, "split": self._split, **self._settings, "count_on": self._count_on, **labels}

    def __repr__(self) -> str:
        return f"IndexWords({self._field!r}, {self._new_field!r})"


def fingerprint_of(vocab: Vocabulary) -> str:
    return hashlib.sha256(ascii(list(vocab.word2idx)).encode()).hexdigest()


class _IndexStage(IndexFields):
    def __init__(self, vocab: Vocabulary, arguments: Mapping[str, Any], num_proc: int | None) -> None:
        # A copy, so that words added to the vocabulary later cannot change rows that are not read yet.
        table = dict(vocab.word2idx)
        super().__init__(table, vocab.unknown_idx, {arguments["new_field_name"]: arguments["field_name"]})
        self._arguments = arguments
        self._fingerprint = fingerprint_of(vocab)
        self.num_proc = num_proc

    def schema_after(self, schema: Schema) -> Schema:
        (words,), (indexes,) = self.reads, self.writes
        made = Field(OTHER_IDS, words, words, of_sentences=schema[words].kind == SENTENCES)
        return {**super().schema_after(schema), indexes: made}

    def indexed(self, column: pa.Array) -> pa.Array:
        return super().indexed(split_words(column) if self._arguments["split"] else column)

    def describe(self) -> Mapping[str, Any]:
        return {"pipe": "IndexWords", "arguments": self._arguments, "vocabulary": self._fingerprint}
