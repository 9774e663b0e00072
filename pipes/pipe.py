"""The base of all pipes, and chaining with `|`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from databundle.base.errors import UsageError
from databundle.recipe.stream import Stream
from databundle.tables.bundle import DataBundle
from databundle.tables.dataset import set_stream, stream_of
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
        check_type(data_bundle, DataBundle, _WRAP)
        datasets, vocabs = dict(data_bundle.datasets), dict(data_bundle.vocabs)
        streams = [(dataset, stream_of(dataset)) for dataset in datasets.values()]
        try:
            return self._second.process(self._first.process(data_bundle))
        except BaseException:
            # A notebook user mends the recipe and runs the cell again, so no half of it may stay applied.
            for dataset, stream in streams:
                set_stream(dataset, stream)
            data_bundle.datasets.clear()
            data_bundle.datasets.update(datasets)
            data_bundle.vocabs.clear()
            data_bundle.vocabs.update(vocabs)
            raise

    def __repr__(self) -> str:
        return f"{self._first!r} | {self._second!r}"


def change_streams(bundle: DataBundle, field: str | None, change: Callable[[Stream], Stream]) -> DataBundle:
    """Change every split that has the field (with None, every split), or on failure none of them."""
    check_type(bundle, DataBundle, _WRAP)
    datasets = {id(dataset): dataset for dataset in bundle.datasets.values()}.values()
    fields = [(dataset, stream_of(dataset).fields()) for dataset in datasets]
    chosen = [dataset for dataset, names in fields if field is None or field in names]
    if field is not None:
        require_field(field, sorted({name for _, names in fields for name in names}))
    for dataset, stream in [(dataset, change(stream_of(dataset))) for dataset in chosen]:
        set_stream(dataset, stream)
    return bundle


def require_field(field: str, known: list[str]) -> None:
    if field not in known:
        raise UsageError(f"No split has the field {field!r}. The fields are {known}.")
