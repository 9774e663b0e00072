"""fastNLP's loader classes, with its rules for finding splits."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from databundle.base.errors import InputError, UsageError
from databundle.base.terminal import log, printable
from databundle.loaders.choosing.globs import some_names
from databundle.loaders.discovery import MissingInputError, Path, missing_input
from databundle.loaders.fields import ALL_COLUMNS, conll_format
from databundle.loaders.files import absolute
from databundle.loaders.loading import load
from databundle.loaders.saved_bundles import is_bundle
from databundle.tables.bundle import DataBundle
from databundle.tables.dataset import DataSet

_SPLITS = ("train", "dev", "test")


class _SplitPathError(MissingInputError, TypeError):
    """Code written for fastNLP expects a TypeError for a bad path in a dict."""


class _SplitTakenError(InputError, FileExistsError):
    """Two entries of a folder name the same split."""


class Loader:
    """Subclass it and write `_load(path)`, which makes the DataSet of one split."""

    def load(self, paths: Path | Mapping[str, Path] | None = None) -> DataBundle:
        """`paths` is a file (`train`), a dict of splits, or a folder whose entries' names hold train, dev or test."""
        splits = _split_paths(self.download() if paths is None else paths)
        return DataBundle(datasets={name: self._load(path) for name, path in splits.items()})

    def _load(self, path: str) -> DataSet:
        raise NotImplementedError(f"{type(self).__name__} must define _load(path).")

    def download(self) -> Path | Mapping[str, Path]:
        """Fetch the data, and say where it is."""
        raise NotImplementedError(f"{type(self).__name__} cannot download its data. Pass the paths to load.")


class CSVLoader(Loader):
    """Every column, as text. `headers` names them if the first row does not; `dropna` skips bad rows."""

    def __init__(self, headers: Sequence[str] | None = None, sep: str = ",", dropna: bool = False) -> None:
        self.headers = headers
        self.sep = sep
        self.dropna = dropna

    def _load(self, path: str) -> DataSet:
        delimiter = None if self.sep == "," else self.sep  # The default also finds a spreadsheet's semicolons.
        return _one_split(
            path, self.dropna, format="csv", columns=ALL_COLUMNS, headers=self.headers, delimiter=delimiter
        )


class JsonLoader(Loader):
    """JSON Lines. `fields` maps the keys to keep to their new names, or to None; `dropna` skips bad rows."""

    def __init__(self, fields: Mapping[str, str | None] | None = None, dropna: bool = False) -> None:
        self.fields = fields
        self.dropna = dropna

    def _load(self, path: str) -> DataSet:
        columns = {key: name or key for key, name in self.fields.items()} if self.fields else ALL_COLUMNS
        return _one_split(path, self.dropna, format="json", columns=columns)


class ConllLoader(Loader):
    """A list for each of `headers`, from the columns `indexes` or else the first ones. `dropna` skips bad sentences."""

    def __init__(self, headers: Sequence[str], indexes: Sequence[int] | None = None, dropna: bool = False) -> None:
        self.headers = headers
        self.indexes = range(len(headers)) if indexes is None else indexes
        self.dropna = dropna
        if isinstance(headers, str) or len(headers) != len(set(self.indexes)) or min(self.indexes, default=-1) < 0:
            raise UsageError("headers is a list of names, and indexes has a column of its own for each, from 0.")

    def _load(self, path: str) -> DataSet:
        columns = dict(zip(self.indexes, self.headers, strict=True))
        return _one_split(path, self.dropna, format=conll_format([path]) or "conll", columns=columns)


def _one_split(path: str, dropna: bool, **options: Any) -> DataSet:
    if dropna:
        options |= {"on_error": "skip", "max_errors": sys.maxsize}
    dataset = load({"train": path}, json_keys=(), **options)["train"]
    len(dataset)  # As in fastNLP, a bad row fails the call that loads it.
    return dataset


def _split_paths(paths: Path | Mapping[str, Path]) -> dict[str, str]:
    if isinstance(paths, Mapping):
        if not paths:
            raise UsageError("A dict of inputs needs at least one split.")
        for name, path in paths.items():
            if not isinstance(name, str) or not isinstance(path, str | os.PathLike):
                raise TypeError(f"A dict of inputs maps names to paths, not {name!r} to {type(path).__name__}.")
            if not os.path.exists(absolute(os.fspath(path))):
                raise _SplitPathError(*missing_input(absolute(os.fspath(path))).args)
        return {name: absolute(os.fspath(path)) for name, path in paths.items()}
    path = absolute(os.fspath(paths))
    if not os.path.exists(path):
        raise missing_input(path)
    return _in_folder(path) if os.path.isdir(path) else {"train": path}


def _in_folder(folder: str) -> dict[str, str]:
    if is_bundle(folder):
        raise InputError(f"{folder} is a saved bundle. Open it with DataBundle.load.")
    splits: dict[str, str] = {}
    ignored = []
    remedy = 'Pass a dict instead, such as {"train": path}.'
    for entry in sorted(os.listdir(folder)):
        words = [word for word in _SPLITS if word in entry and not entry.startswith(".")]
        if len(words) > 1:
            raise InputError(f"{entry} in {folder} could be {' or '.join(words)}. {remedy}")
        if not words:
            ignored.append(entry)
        elif words[0] in splits:
            raise _SplitTakenError(f"Both {splits[words[0]]} and {entry} beside it would be {words[0]}. {remedy}")
        else:
            splits[words[0]] = os.path.join(folder, entry)
    if not splits:
        raise InputError(f"Nothing in {folder} has train, dev or test in its name. {remedy}")
    if ignored:
        names = some_names(ignored, len(ignored))
        log.warning("Skipped in %s, as not named train, dev or test: %s", printable(folder), names)
    return splits
