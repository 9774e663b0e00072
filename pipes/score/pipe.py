"""Finds the model and the label that the user means, and adds each document's score."""

import difflib
import hashlib
import os
import weakref
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import Batch
from databundle.base.errors import InputError, UsageError
from databundle.pipes.pipe import Pipe, add_step
from databundle.pipes.score.classifier import Classifier
from databundle.pipes.score.fasttext_model import LABEL_PREFIX, FastTextModel
from databundle.pipes.score.transformers_model import TransformersModel, download
from databundle.pipes.whole_texts import pieces, whole_texts
from databundle.recipe.steps import Stage
from databundle.tables.bundle import DataBundle
from databundle.tables.refusals import checked_name
from databundle.tokenizers.hub import is_hub_name

UNSCORED = "documents with no text to score"

_LABELS_SHOWN = 10


class Score(Pipe, Stage):
    """Writes a classifier's score for each document to the field `name`. A document with no text gets None.

    `model` is a fastText file, or a Hugging Face model's folder or name on the Hub. If it has several labels, add one
    after a colon: "quality.bin:hq". With `sha256`, a model that has another hash is refused.
    """

    holds_gil = True

    def __init__(
        self, name: str, model: str | os.PathLike[str], field_name: str = "text", *, sha256: str | None = None
    ) -> None:
        self.name, self.field_name = checked_name(name), checked_name(field_name)
        if not name or name == field_name:
            raise UsageError(f"The score needs a field of its own, not {name!r}. Give it a name such as quality.")
        if not isinstance(model, str | os.PathLike):
            raise UsageError(f"Give the model by its path or its name on the Hub, not as {type(model).__name__}.")
        self.reads, self.writes = (field_name,), (name,)
        self.model, label = _model_and_label(os.fspath(model))
        path = _path_of(self.model)
        self.sha256 = sha256 or _hash_of(path)
        if sha256:
            _check_hash(path, sha256)
        self._loaded: Classifier | None = _load(path, self.sha256)  # Forked workers share it.
        self.label = _chosen(label, self._loaded.labels, self.model)

    def process(self, data_bundle: DataBundle) -> DataBundle:
        return add_step(data_bundle, self.field_name, self)

    def __call__(self, batch: Batch) -> Batch:
        classifier = self._loaded or _load_in_worker(self.model, self.sha256)
        texts = whole_texts(batch, self.field_name)
        starts = [next(pieces(texts[row], classifier.most_bytes), b"").decode() for row in range(len(texts))]
        filled = [row for row, start in enumerate(starts) if start and not start.isspace()]
        scores = np.full(len(texts), np.nan)
        scores[filled] = classifier.scores((starts[row] for row in filled), self.label)
        column = pa.array(scores, mask=np.isnan(scores))
        return batch.with_field(self.name, column).counted(UNSCORED, column.null_count, self.field_name)

    def describe(self) -> Mapping[str, Any]:
        model = f"{self.model}:{self.label}"
        arguments = {"name": self.name, "model": model, "field_name": self.field_name, "sha256": self.sha256}
        return {"pipe": "Score", "arguments": arguments}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaded": None}

    def __repr__(self) -> str:
        return f"Score({self.name!r}, {f'{self.model}:{self.label}'!r})"


def _model_and_label(given: str) -> tuple[str, str]:
    """An absolute path or a name on the Hub, and the label or nothing. A path and a label may both hold colons."""
    ends = [len(given), *(end for end in range(len(given) - 1, 0, -1) if given[end] == ":")]
    for end in ends:
        if os.path.exists(path := os.path.expanduser(given[:end])):
            return os.path.abspath(path), given[end + 1 :]
    name, _, label = given.partition(":")
    return name, label


def _path_of(model: str) -> Path:
    if os.path.exists(model):
        return Path(model)
    if "/" in model and is_hub_name(model) and not model.endswith((".bin", ".ftz")):
        return download(model)
    raise UsageError(
        f"The model {model!r} is no file or folder. Give a path that every worker can read, or a Hugging Face "
        "classifier as owner/name."
    )


def _kind_of(path: Path) -> type[Classifier]:
    return TransformersModel if path.is_dir() else FastTextModel


def _hash_of(path: Path) -> str:
    """A file's own, or for a folder that of its files' hashes and names."""
    digests = {}
    for file in _kind_of(path).files(path):
        with file.open("rb") as stream:
            digests[file.name] = hashlib.file_digest(stream, "sha256").hexdigest()
    listing = b"".join(os.fsencode(f"{digest}  {name}\n") for name, digest in digests.items())
    return hashlib.sha256(listing).hexdigest() if path.is_dir() else digests[path.name]


def _check_hash(path: Path, sha256: str) -> None:
    if (found := _hash_of(path)) != sha256:
        raise InputError(
            f"The model {path} has changed: its hash is {found}, not {sha256}. Put the earlier model back, or start "
            "a new run with this one."
        )


_in_use: weakref.WeakValueDictionary[str, Classifier] = weakref.WeakValueDictionary()


def _load(path: Path, sha256: str) -> Classifier:
    """Scores for several labels share one model."""
    return _in_use.get(sha256) or _in_use.setdefault(sha256, _kind_of(path)(path))


@lru_cache(8)
def _load_in_worker(model: str, sha256: str) -> Classifier:
    """A worker that was not forked gets a new copy of the step with each task."""
    if sha256 in _in_use:
        return _in_use[sha256]
    _check_hash(path := _path_of(model), sha256)
    return _load(path, sha256)


def _chosen(label: str, labels: Sequence[str], model: str) -> str:
    for spelling in (label, label.removeprefix(LABEL_PREFIX)):
        if spelling in labels:
            return spelling
    if not label and len(labels) == 1:
        return labels[0]
    shown = difflib.get_close_matches(label, labels, _LABELS_SHOWN, 0) if label else labels[:_LABELS_SHOWN]
    listed = ", ".join(map(repr, shown)) + (f" and {len(labels) - len(shown)} more" if len(labels) > len(shown) else "")
    problem = f"has no label {label!r}" if label else "has several labels"
    raise UsageError(
        f"The model {model} {problem}. Name one of {listed} after a colon, as in {f'{model}:{shown[0]}'!r}."
    )
