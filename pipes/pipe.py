"""The base of all pipes, and chaining with `|`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from databundle.base.errors import UsageError
from databundle.recipe.recipe import Recipe, recipe_of, set_recipe
from databundle.recipe.scans import Earlier, scanned
from databundle.recipe.steps import Scan, Step
from databundle.tables.bundle import DataBundle
from databundle.tables.dataset import DataSet
from databundle.tables.refusals import check_type

_WRAP = 'Wrap a lone dataset: DataBundle(datasets={"train": dataset}).'


class Pipe:
    """Changes a bundle in place and returns it. Subclass it and write `process`."""

    def process(self, data_bundle: DataBundle) -> DataBundle:
        raise NotImplementedError(f"{type(self).__name__} must define process(data_bundle).")

    def process_from_file(self, paths: Any) -> DataBundle:
        raise NotImplementedError(f"{type(self).__name__} has no loader of its own. Use pipe.process(load(paths)).")

    def __or__(self, following: Pipe) -> Pipe:
        return _Chain(self, following) if isinstance(following, Pipe) else NotImplemented


class _Chain(Pipe):
    def __init__(self, first: Pipe, second: Pipe) -> None:
        self._first = first
        self._second = second

    def process(self, data_bundle: DataBundle) -> DataBundle:
        with all_or_nothing(data_bundle):
            return self._second.process(self._first.process(data_bundle))

    def __repr__(self) -> str:
        return f"{self._first!r} | {self._second!r}"


@contextmanager
def all_or_nothing(bundle: DataBundle) -> Iterator[None]:
    """A notebook user mends the recipe and runs the cell again, so no half of it may stay applied."""
    check_type(bundle, DataBundle, _WRAP)
    datasets, vocabs = dict(bundle.datasets), dict(bundle.vocabs)
    recipes = [(dataset, recipe_of(dataset)) for dataset in datasets.values()]
    try:
        yield
    except BaseException:
        for dataset, recipe in recipes:
            set_recipe(dataset, recipe)
        bundle.datasets.clear()
        bundle.datasets.update(datasets)
        bundle.vocabs.clear()
        bundle.vocabs.update(vocabs)
        raise


def having(bundle: DataBundle, field: str | None) -> dict[str, DataSet]:
    """The splits that have a field, or with None all of them. A dataset with several names comes under its first."""
    check_type(bundle, DataBundle, _WRAP)
    names: dict[DataSet, str] = {}
    for name, dataset in bundle.datasets.items():
        names.setdefault(dataset, name)
    if field is not None:
        require_field(field, sorted({each for dataset in names for each in recipe_of(dataset).schema}))
    return {name: dataset for dataset, name in names.items() if field is None or field in dataset}


def change_recipes(bundle: DataBundle, field: str | None, change: Callable[[Recipe], Recipe]) -> DataBundle:
    """Change every split that has the field (with None, every split), or on failure none of them."""
    for dataset, recipe in [(dataset, change(recipe_of(dataset))) for dataset in having(bundle, field).values()]:
        set_recipe(dataset, recipe)
    return bundle


def add_step(bundle: DataBundle, field: str | None, step: Step) -> DataBundle:
    return change_recipes(bundle, field, lambda recipe: recipe.then(step))


def scan_splits(bundle: DataBundle, field: str, scan: Scan, earlier: Earlier | None = None) -> DataBundle:
    """Add one Scan over all the splits that have the field. It meets the rows of the held-out splits first."""
    splits = having(bundle, field)
    datasets = [splits[name] for name in sorted(splits, key=lambda name: "train" in name)]
    for dataset, recipe in zip(datasets, scanned(scan, list(map(recipe_of, datasets)), earlier), strict=True):
        set_recipe(dataset, recipe)
    return bundle


def require_field(field: str, known: list[str]) -> None:
    if field not in known:
        raise UsageError(f"No split has the field {field!r}. The fields are {known}.")
