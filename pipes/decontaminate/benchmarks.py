"""From `FILE[:KEY]`, or data that is loaded already, to a benchmark's items and their texts."""

import json
import os
import pkgutil
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import xxhash

from databundle.arrays.batch import SOURCE, Source
from databundle.arrays.cells import to_cells
from databundle.base.addresses import is_remote, redact
from databundle.base.errors import InputError, UsageError
from databundle.recipe import reading
from databundle.recipe.recipe import recipe_of
from databundle.tables.bundle import DataBundle
from databundle.tables.dataset import DataSet

Given = str | os.PathLike[str] | DataSet | DataBundle
Place = tuple[Source, int]

_KEYS_SHOWN = 20
_DATASET = re.compile(r"(hf:(?!//)(?:\w+://)?[^:]*)(?::([^:]*)(?::(.*))?)?", re.DOTALL)
_KEYED = re.compile(r"(.*):([^:/?*&=]*)", re.DOTALL)


class Benchmark(NamedTuple):
    name: str
    spec: str | None  # What reads it again from any working folder; None for data that was given loaded.
    items: dict[Place, list[tuple[str, str]]]  # Each text with its dotted key.

    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        for item in self.items.items():
            digest.update(json.dumps(item).encode())
        return digest.hexdigest()


def split_spec(spec: str) -> tuple[str, str]:
    """The file and the key. A colon at the end says that there is no key."""
    for end in [len(spec), *(colon.start() for colon in reversed([*re.finditer(":", spec)]))]:
        if os.path.isfile(path := os.path.expanduser(spec[:end])) or (end == len(spec) and os.path.isdir(path)):
            return spec[:end], spec[end + 1 :]
    if dataset := _DATASET.fullmatch(spec):
        name, config, key = dataset.groups("")
        return f"{name}:{config}" if config else name, key
    keyed = _KEYED.fullmatch(spec)
    if not keyed or (is_remote(spec) and keyed[1].count("/") < 3):  # That is a port.
        return spec, ""
    return keyed[1], keyed[2]


def read_benchmark(given: Given | None, number: int = 1) -> Benchmark:
    if given is None:
        raise UsageError("Only Python has this run's benchmark: call databundle.verify(prefix, source=bundle).")
    if isinstance(given, DataSet | DataBundle):
        name = f"benchmark {number}"
        return Benchmark(name, None, dict(_items(given, name)))
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"A benchmark is FILE[:KEY], a DataSet or a DataBundle, not {type(given).__name__}.")
    file, key = split_spec(given) if isinstance(given, str) else (os.fspath(given), "")
    try:
        # Found by name, as pipes do not depend on loaders: all that comes back is a bundle.
        load = pkgutil.resolve_name("databundle.loaders:load")
        items = dict(_items(bundle := load(file, columns="*"), file))
        if [(line, [key for key, _ in texts]) for (_, line), texts in items.items()] == [(0, ["text"])]:
            items = dict(_items(load(file, split_docs="line"), file))  # A lone file of plain text.
    except (InputError, UsageError) as error:
        remedy = " Those options are for the corpus only: mend the benchmark, or in Python pass it loaded."
        message = f"Cannot read the benchmark {redact(file)}. {error.args[0]}"
        raise type(error)(message + remedy * (" --" in message)) from error
    spec = _spec(_anchored(file, bundle), key)
    return Benchmark(spec, spec, _chosen(items, key, redact(file)) if key else items)


def _anchored(file: str, bundle: DataBundle) -> str:
    arguments = recipe_of(next(iter(bundle.datasets.values()))).origin.arguments or {}
    if isinstance(paths := arguments.get("paths"), list):
        return ",".join(paths)
    return redact(file) if is_remote(file) else os.path.abspath(os.path.expanduser(file))


def _spec(file: str, key: str) -> str:
    spellings = [file, f"{file}:{key}", f"{file}::{key}"]
    return next((each for each in spellings if split_spec(each) == (file, key)), spellings[1])


def _items(data: DataSet | DataBundle, name: str) -> Iterator[tuple[Place, list[tuple[str, str]]]]:
    for split, dataset in data.datasets.items() if isinstance(data, DataBundle) else [("", data)]:
        rows, met = 0, set()
        for batch in reading.batches(recipe_of(dataset), 1):
            columns = {field: to_cells(batch[field]) for field in batch.fields}
            for row in range(len(batch)):
                rows += 1
                place = batch.place(row) if SOURCE in batch else (Source(""), 0)
                if not place[0].file or place in met:  # Rows made in memory have no place that tells them apart.
                    place = Source(name, split, "row"), rows
                met.add(place)
                yield place, [text for field, cells in columns.items() for text in _texts(field, cells[row])]


def _texts(key: str, value: Any) -> Iterator[tuple[str, str]]:
    waiting = [(key, value)]
    while waiting:
        key, value = waiting.pop()
        if isinstance(value, str):
            yield key, value.encode(errors="replace").decode()
        elif isinstance(value, Mapping):
            waiting += reversed([(f"{key}.{name}", inner) for name, inner in value.items()])
        elif isinstance(value, list | tuple):
            waiting += [(key, inner) for inner in reversed(value)]


def _chosen(items: dict[Place, list[tuple[str, str]]], keys: str, file: str) -> dict[Place, list[tuple[str, str]]]:
    """Only the texts at or under the keys, which commas separate."""
    found, chosen = list(dict.fromkeys(key for texts in items.values() for key, _ in texts)), set()
    for key in [keys] if keys in found else map(str.strip, keys.split(",")):
        under = [each for each in found if f"{each}.".startswith(f"{key}.")]
        under = under or [each for each in found if each.strip().lower() == key.lower()]
        if items and not under:
            shown = ", ".join(repr(each[:60]) for each in found[:_KEYS_SHOWN]) + ", ..." * (len(found) > _KEYS_SHOWN)
            raise InputError(
                f"The benchmark {file} has no text under the key {key!r}. The keys with text are: {shown or 'none'}. "
                "Name one of them after the colon, or none to use them all."
            )
        chosen.update(under)
    return {place: [text for text in texts if text[0] in chosen] for place, texts in items.items()}
