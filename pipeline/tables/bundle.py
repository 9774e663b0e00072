"""Named splits and vocabularies."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Self

from databundle.base.terminal import log, printable
from databundle.recipe.recipe import Recipe, recipe_of
from databundle.tables import display, saving, verbs
from databundle.tables.bundle_functions import BundleApplyMethods
from databundle.tables.collator import Collator
from databundle.tables.dataset import DataSet, derived
from databundle.tables.field_stages import AddSeqLen, CopyField, DeleteField, FieldStage, RenameField, SetPerToken
from databundle.tables.html_table import as_html, escaped
from databundle.tables.instance import Instance
from databundle.tables.refusals import MissingError, check_type
from databundle.tables.table import Table, change_all, distinct, read_together
from databundle.vocab.vocabulary import Vocabulary

_MADE_BY_COLLATOR = ("position_ids", "cu_seqlens")


class DataBundle(BundleApplyMethods):
    """Methods change all the splits in place, or on failure none of them."""

    def __init__(self, vocabs: dict[str, Any] | None = None, datasets: dict[str, DataSet] | None = None) -> None:
        self.vocabs = vocabs or {}
        self.datasets = datasets or {}
        for vocab in self.vocabs.values():
            check_type(vocab, Vocabulary, "The vocabs come first: write DataBundle(datasets=...).")
        for dataset in self.datasets.values():
            check_type(dataset, DataSet)
        self._share_vocabs()

    def _share_vocabs(self, datasets: Iterable[DataSet] | None = None) -> None:
        """Show the datasets where their pad ids are. A bundle without vocabs does not hide those of an earlier one."""
        for dataset in self.datasets.values() if datasets is None else datasets:
            if self.vocabs or not dataset._vocabs:
                dataset._vocabs = self.vocabs

    # Splits and vocabularies

    def set_dataset(self, dataset: DataSet, name: str) -> Self:
        check_type(dataset, DataSet, "The dataset comes first, and its name second.")
        self.datasets[name] = dataset
        self._share_vocabs([dataset])
        return self

    def set_vocab(self, vocab: Vocabulary, field_name: str) -> Self:
        check_type(vocab, Vocabulary, "The vocabulary comes first, and its field second.")
        self.vocabs[field_name] = vocab
        self._share_vocabs()
        return self

    def get_dataset(self, name: str) -> DataSet:
        dataset: DataSet = _look_up(self.datasets, name, "DataSet")
        self._share_vocabs([dataset])  # It may have been put straight into the dict.
        return dataset

    def get_vocab(self, field_name: str | None = None, *, name: str | None = None) -> Vocabulary:
        """`name` is what fastNLP 1.0 calls the argument."""
        vocab: Vocabulary = _look_up(self.vocabs, name if field_name is None else field_name, "Vocabulary")
        return vocab

    def delete_dataset(self, name: str) -> Self:
        self.datasets.pop(name, None)
        return self

    def delete_vocab(self, field_name: str) -> Self:
        self.vocabs.pop(field_name, None)
        return self

    @property
    def num_dataset(self) -> int:
        return len(self.datasets)

    @property
    def num_vocab(self) -> int:
        return len(self.vocabs)

    def get_dataset_names(self) -> list[str]:
        return list(self.datasets)

    def get_vocab_names(self) -> list[str]:
        return list(self.vocabs)

    def iter_datasets(self) -> Iterator[tuple[str, DataSet]]:
        self._share_vocabs()
        yield from self.datasets.items()

    def iter_vocabs(self) -> Iterator[tuple[str, Vocabulary]]:
        yield from self.vocabs.items()

    def __getitem__(self, name: str) -> DataSet:
        return self.get_dataset(name)

    def __setitem__(self, name: str, dataset: DataSet) -> None:
        self.set_dataset(dataset, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.datasets)

    # Fields

    def _through(self, stage: FieldStage, ignore_miss: bool, *, has_vocab: bool = False) -> Self:
        tables = self._having(stage.field_name, ignore_miss, may_be_none=has_vocab)
        change_all(tables, stage.applied_to)
        for split in distinct(tables).values():
            self.datasets[split]._follow(stage)
        return self

    def copy_field(self, field_name: str, new_field_name: str, ignore_miss_dataset: bool = True) -> Self:
        return self._through(CopyField(field_name, new_field_name), ignore_miss_dataset)

    def rename_field(
        self, field_name: str, new_field_name: str, ignore_miss_dataset: bool = True, rename_vocab: bool = True
    ) -> Self:
        moves_vocab = rename_vocab and field_name in self.vocabs
        self._through(RenameField(field_name, new_field_name), ignore_miss_dataset, has_vocab=moves_vocab)
        if moves_vocab:
            self.vocabs[new_field_name] = self.vocabs.pop(field_name)
        return self

    def delete_field(self, field_name: str, ignore_miss_dataset: bool = True, delete_vocab: bool = True) -> Self:
        self._through(
            DeleteField(field_name), ignore_miss_dataset, has_vocab=delete_vocab and field_name in self.vocabs
        )
        return self.delete_vocab(field_name) if delete_vocab else self

    def add_seq_len(self, field_name: str, new_field_name: str = "seq_len", ignore_miss_dataset: bool = True) -> Self:
        return self._through(AddSeqLen(field_name, new_field_name), ignore_miss_dataset)

    def set_per_token(self, field_name: str, ids_field: str = "input_ids", pad_val: Any = 0) -> Self:
        """Declare that a field has a value for each id, so that the pipes cut, pad and pack it with the ids."""
        return self._through(SetPerToken(field_name, ids_field, pad_val), True)

    # Rows

    def drop(self, func: Callable[[Instance], Any], inplace: bool = True) -> DataBundle:
        """Remove the rows for which `func` is true. A new bundle shares the vocabularies."""
        read_together(self._tables())
        change = partial(verbs.filtered, func, keep=False)
        if not inplace:
            return self._derived(change)
        change_all(self._tables(), change)
        return self

    def filter(self, func: Callable[[Instance], Any], *, num_proc: int = 0) -> DataBundle:
        """A new bundle of the rows for which `func` is true."""
        read_together(self._tables())
        return self._derived(partial(verbs.filtered, func, keep=True, num_proc=num_proc))

    def sort(self, field_name: str, *, reverse: bool = False) -> DataBundle:
        """A new bundle, in which the splits that have the field are sorted by it."""
        having = self._having(field_name, True)
        read_together(having)
        return self._derived(
            lambda table, split: verbs.sorted_by(table, field_name, reverse) if split in having else table.recipe
        )

    def shuffle(self, seed: int | None = None) -> DataBundle:
        """A new bundle, in which each split is shuffled."""
        chosen = verbs.checked_seed(seed)
        return self._derived(lambda table, _: verbs.shuffled(table, chosen))

    def head(self, n: int = 5) -> DataBundle:
        """A new bundle of up to `n` first rows of each split."""
        return self._derived(lambda table, _: verbs.head(table, n))

    def copy(self) -> DataBundle:
        """A bundle that changes apart from this one, vocabularies included. No row is read or copied."""
        twins = {id(vocab): _copied(vocab) for vocab in self.vocabs.values()}
        vocabs = {name: twins[id(vocab)] for name, vocab in self.vocabs.items()}
        return DataBundle(vocabs, self._derived(lambda table, _: table.recipe).datasets)

    def _derived(self, change: Callable[[Table, str], Recipe]) -> DataBundle:
        """A new bundle that shares the vocabularies. A dataset with several names is still one."""
        twins = {
            table: derived(self.datasets[split], change(table, split))
            for table, split in distinct(self._tables()).items()
        }
        return DataBundle(dict(self.vocabs), {name: twins[table] for name, table in self._tables().items()})

    # Batching

    def set_pad(
        self,
        field_name: Hashable,
        pad_val: Any = 0,
        dtype: Any = None,
        backend: str | None = None,
        pad_fn: Callable[[list[Any]], Any] | None = None,
    ) -> Self:
        """Tell the collator of each split that has the field."""
        splits = self._having(_outermost(field_name), True)
        return self._configure(splits, lambda collator: collator.set_pad(field_name, pad_val, dtype, backend, pad_fn))

    def set_ignore(self, *field_names: Hashable) -> Self:
        for name in field_names:
            self._having(_outermost(name), True, may_be_none=name in _MADE_BY_COLLATOR)
        return self._configure(self.datasets, lambda collator: collator.set_ignore(*field_names))

    def _configure(self, splits: Iterable[str], change: Callable[[Collator], object]) -> Self:
        collators = {collator: copy.copy(collator) for collator in (self[name].collator for name in splits)}
        try:
            for collator in collators:
                change(collator)
        except BaseException:
            for collator, before in collators.items():
                vars(collator).update(vars(before))
            raise
        return self

    # In and out

    def save(self, folder: str | os.PathLike[str]) -> Self:
        """Write the splits, vocabularies and pad settings. A bundle that is there already is replaced in one step."""
        read_together(self._tables())
        splits = {name: (recipe_of(dataset), dataset.collator) for name, dataset in self.iter_datasets()}
        saving.save(folder, splits, self.vocabs)
        return self

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Map what `save` wrote into memory, without reading it."""
        splits, vocabs = saving.load(folder)
        bundle = cls(vocabs)
        for name, (recipe, collator) in splits.items():
            bundle.set_dataset(DataSet(recipe), name)
            bundle[name]._collator = collator
        return bundle

    @classmethod
    def from_datasets(cls, datasets: Any) -> Self:
        """From a Hugging Face DatasetDict, whose buffers it shares. A lone Dataset becomes "train"."""
        splits = datasets if isinstance(datasets, Mapping) else {"train": datasets}
        return cls(datasets={str(name): DataSet.from_datasets(split) for name, split in splits.items()})

    def to_datasets(self) -> Any:
        from datasets import DatasetDict

        read_together(self._tables())
        return DatasetDict({name: dataset.to_datasets() for name, dataset in self.datasets.items()})

    def __repr__(self) -> str:
        text = f"In total {self.num_dataset} datasets:\n" if self.datasets else ""
        text += "".join(
            f"\t{name} has {display.row_count(table)} instances.\n" for name, table in self._tables().items()
        )
        text += f"In total {self.num_vocab} vocabs:\n" if self.vocabs else ""
        return printable(text + "".join(f"\t{name} has {len(vocab)} entries.\n" for name, vocab in self.vocabs.items()))

    def _repr_html_(self) -> str:
        splits = (
            f"<p><b>{escaped(name)}</b> has {display.row_count(table)} instances.</p>"
            + display.dataset_html(table, self.vocabs)
            for name, table in self._tables().items()
        )
        vocabs = (
            f"<p>The vocab of <b>{escaped(name)}</b> has {len(vocab)} entries.</p>"
            for name, vocab in self.vocabs.items()
        )
        return as_html("".join([*splits, *vocabs]))


def _copied(vocab: Vocabulary) -> Vocabulary:
    """Words never change, so only their tables are copied."""
    twin = copy.copy(vocab)
    vars(twin).update(
        {name: value.copy() for name, value in vars(twin).items() if isinstance(value, dict | set | list)}
    )
    return twin


def _look_up(members: dict[str, Any], name: str | None, kind: str) -> Any:
    if name is None or name not in members:
        message = f"DataBundle do NOT have {kind} named {name}. It should be one of {members.keys()}."
        log.error("%s", printable(message))
        raise MissingError(message)
    return members[name]


def _outermost(field_name: Hashable) -> Hashable:
    """A tuple addresses a key inside a field of dicts."""
    return field_name[0] if isinstance(field_name, tuple) and field_name else field_name
