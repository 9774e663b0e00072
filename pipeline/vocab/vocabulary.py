"""A two-way table between words and indexes, built from counts."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, count, filterfalse, islice
from typing import IO, Any, Self

import numpy as np

from databundle.base.errors import InputError, UsageError
from databundle.recipe import reading
from databundle.recipe.recipe import HasRecipe, Recipe, recipe_of, set_recipe
from databundle.vocab import vocabulary_file
from databundle.vocab.vocabulary_file import Stored
from databundle.vocab.words import IndexFields, check_has_words, count_words, not_in_vocabulary


class Vocabulary:
    """Padding, then unknown, then the words by falling count, with ties in the order first seen.

    The table is built at the first lookup. Words counted later are appended, so an index never moves.

    A subclass with a fixed table overrides `_first_table` to give it, and `_before_change` to refuse changes.
    """

    def __init__(
        self,
        max_size: int | None = None,
        min_freq: int | None = None,
        padding: Hashable | None = "<pad>",
        unknown: Hashable | None = "<unk>",
    ) -> None:
        for name, limit in (("max_size", max_size), ("min_freq", min_freq)):
            if limit is not None and not (hasattr(limit, "__index__") and limit >= 0):
                raise UsageError(f"{name} must be None or a whole number from 0 up, not {limit!r}.")
        self.max_size = max_size
        self.min_freq = min_freq
        self.padding = padding
        self.unknown = unknown
        self._reset()

    @staticmethod
    def from_labels(labels: Iterable[Hashable]) -> Vocabulary:
        """Each label's index is its place among `labels`. There is no padding and no unknown word."""
        if isinstance(labels, str | bytes | set | frozenset | Mapping) or not isinstance(labels, Iterable):
            raise UsageError(f"Give the labels as a list, in the order of their indexes, not {type(labels).__name__}.")
        listed = [label.item() if isinstance(label, np.generic) else label for label in labels]
        if twice := [label for label, times in Counter(listed).items() if times > 1]:
            raise UsageError(f"The label {twice[0]!r} is listed more than once. List each label once.")
        vocab = Vocabulary(padding=None, unknown=None)
        vocab._word2idx = dict(zip(listed, count()))
        return vocab.build_vocab()

    def _reset(self) -> None:
        self.word_count: Counter[Any] = Counter()
        self.rebuild = True  # Whether the counts have changed since the table was built.
        self._no_create: set[Any] = set()
        self._word2idx: dict[Any, int] | None = None
        self._idx2word: dict[int, Any] | None = None

    def _first_table(self) -> dict[Any, int]:
        """The table before any counted word joins it, in the order of its indexes."""
        return vocabulary_file.special_indexes(self.padding, self.unknown)

    def _before_change(self) -> None:
        self.rebuild = True

    def update(self, word_lst: Iterable[Any], no_create_entry: bool = False) -> Self:
        """Count words, or add a mapping of counts. `no_create_entry` is only a flag for embedding code."""
        self._before_change()
        if no_create_entry or self._no_create:
            word_lst = Counter(word_lst)
            if no_create_entry:
                self._no_create.update(filterfalse(self.word_count.__contains__, word_lst))
            else:
                self._no_create.difference_update(word_lst)
        self.word_count.update(word_lst)
        return self

    def add(self, word: Hashable, no_create_entry: bool = False) -> Self:
        return self.update((word,), no_create_entry)

    def add_word(self, word: Hashable, no_create_entry: bool = False) -> None:
        self.add(word, no_create_entry)

    def add_word_lst(self, word_lst: Iterable[Any], no_create_entry: bool = False) -> Self:
        return self.update(word_lst, no_create_entry)

    def clear(self) -> Self:
        self._before_change()
        self._reset()
        return self

    def build_vocab(self) -> Self:
        table = self._first_table() if self._word2idx is None else self._word2idx
        counts = np.array(list(self.word_count.values()))
        ranked = np.argsort(-counts, kind="stable")[: self.max_size or None]
        if self.min_freq:
            ranked = ranked[counts[ranked] >= self.min_freq]
        words = np.fromiter(self.word_count, object, len(counts))[ranked]
        table.update(zip(filterfalse(table.__contains__, words), count(len(table))))
        self._word2idx, self._idx2word, self.rebuild = table, None, False
        return self

    @property
    def word2idx(self) -> dict[Any, int]:
        if self.rebuild or self._word2idx is None:
            self.build_vocab()
        assert self._word2idx is not None
        return self._word2idx

    @property
    def idx2word(self) -> dict[int, Any]:
        table = self.word2idx
        if self._idx2word is None:
            self._idx2word = dict(zip(table.values(), table, strict=True))
        return self._idx2word

    @property
    def padding_idx(self) -> int | None:
        return None if self.padding is None else self.word2idx[self.padding]

    @property
    def unknown_idx(self) -> int | None:
        return None if self.unknown is None else self.word2idx[self.unknown]

    def __len__(self) -> int:
        return len(self.word2idx)

    def __contains__(self, word: object) -> bool:
        return word in self.word2idx

    def __getitem__(self, word: Hashable) -> int:
        index = self.word2idx.get(word)
        if index is None and (index := self.unknown_idx) is None:
            raise not_in_vocabulary(word)
        return index

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        return iter(self.word2idx.items())

    def __repr__(self) -> str:
        return f"Vocabulary({list(islice(self.word_count or self._word2idx or (), 5))}...)"

    def has_word(self, w: Hashable) -> bool:
        return w in self

    def to_index(self, w: Hashable) -> int:
        return self[w]

    def to_word(self, idx: int) -> Any:
        # A tensor from a batch hashes by identity.
        return self.idx2word[idx.__index__() if hasattr(idx, "__index__") else idx]

    def _is_word_no_create_entry(self, word: Hashable) -> bool:
        """Whether every occurrence of the word was flagged. fastNLP's embedding classes call it by this name."""
        return word in self._no_create

    def from_dataset(
        self,
        *datasets: HasRecipe,
        field_name: str | Sequence[str],
        no_create_entry_dataset: HasRecipe | Sequence[HasRecipe] | None = None,
    ) -> Self:
        """Count the words of some fields. A cell is one word (a str is not split), a list, or a list of lists."""
        fields, others = _names(field_name), no_create_entry_dataset
        flagged = others if isinstance(others, Sequence) else [] if others is None else [others]
        recipes = [_recipes(group, fields) for group in (datasets, flagged)]
        counts, flagged_counts = [count_words(group, fields) for group in recipes]
        return self.update(counts).update(flagged_counts, no_create_entry=True)

    def index_dataset(
        self, *datasets: HasRecipe, field_name: str | Sequence[str], new_field_name: str | Sequence[str] | None = None
    ) -> Self:
        """Replace words with their indexes, in cells of the same shape. On failure no dataset is changed."""
        fields = _names(field_name)
        new_fields = fields if new_field_name is None else _names(new_field_name)
        if len(fields) != len(new_fields):
            raise UsageError(f"Give one new field name for each of {fields}, not {new_fields}.")
        recipes = _recipes(datasets, fields)
        for recipe in recipes:
            check_has_words(recipe, fields)
        only_text = set(map(type, chain(self.word_count, self.word2idx))) <= {str, np.str_}
        sources = dict(zip(new_fields, fields, strict=True))
        stage = IndexFields(self.word2idx, self.unknown_idx, sources, only_text=only_text)
        pending = [recipe.then(stage) for recipe in recipes]
        reading.keep_shared(pending)
        indexed = [each.holding(reading.kept_batches(each), each.schema) for each in pending]
        for dataset, recipe in zip(datasets, indexed, strict=True):
            gone = {name: replace(recipe.schema[name], replaced_words=True) for name in new_fields if name in fields}
            set_recipe(dataset, recipe.knowing(gone))
        return self

    def save(self, filepath: str | os.PathLike[str] | IO[str]) -> None:
        """Write fastNLP's text format. Saving does not build the table."""
        vocabulary_file.write(self._stored(), filepath)

    @staticmethod
    def load(filepath: str | os.PathLike[str] | IO[str]) -> Vocabulary:
        return Vocabulary._restored(vocabulary_file.read(filepath))

    def to_state(self) -> dict[str, Any]:
        """Everything about the vocabulary, as JSON values."""
        return self._stored().to_json()

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Vocabulary:
        try:
            return Vocabulary._restored(Stored.from_json(state))
        except (KeyError, TypeError) as error:
            raise InputError(f"The stored vocabulary is damaged ({error!r}). Save it again.") from error

    def _stored(self) -> Stored:
        if type(self)._first_table is not Vocabulary._first_table:
            self.build_vocab()  # No counts could bring such a table back.
        settings = (self.max_size, self.min_freq, self.unknown, self.padding, self.rebuild)
        return Stored(*settings, self.word_count, self._word2idx, self._no_create)

    @staticmethod
    def _restored(stored: Stored) -> Vocabulary:
        vocab = Vocabulary(stored.max_size, stored.min_freq, stored.padding, stored.unknown)
        vocab.word_count, vocab._word2idx, vocab._no_create = Counter(stored.counts), stored.table, stored.no_create
        vocab.rebuild = stored.rebuild
        return vocab


class _MissingFieldError(UsageError, KeyError):
    __str__ = UsageError.__str__


def _names(field_name: str | Sequence[str]) -> list[str]:
    return [field_name] if isinstance(field_name, str) else list(field_name)


def _recipes(datasets: Iterable[HasRecipe], fields: Sequence[str]) -> list[Recipe]:
    recipes = []
    for number, dataset in enumerate(datasets, 1):
        if not isinstance(dataset, HasRecipe):
            raise TypeError(f"Expected a DataSet, not {type(dataset).__name__}. Pass each one as its own argument.")
        recipes.append(recipe_of(dataset))
        known = recipes[-1].fields()
        if missing := [name for name in fields if name not in known]:
            raise _MissingFieldError(f"Dataset {number} has no field {missing[0]!r}. Its fields are {sorted(known)}.")
    return recipes
