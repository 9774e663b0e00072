"""A supervised fastText model, as a .bin or .ftz file."""

import mmap
import re
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from databundle.base.errors import InputError, require
from databundle.pipes.score.classifier import Classifier

LABEL_PREFIX = "__label__"

_MAGIC = struct.pack("<i", 793712314)
_SUPERVISED = 3
_CENTROID_BYTES = 256 * 4
_LINE_END = re.compile(r"\n|</s>(?<![^\s\0]</s>)(?![^\s\0])", re.ASCII)  # fastText stops reading at either.


class FastTextModel(Classifier):
    most_bytes = 1 << 20

    def __init__(self, path: Path) -> None:
        self._stored_labels = {label.removeprefix(LABEL_PREFIX): label for label in _labels_in(path)}
        self.labels = list(self._stored_labels)
        fasttext = require("fasttext", "curate")
        try:
            # The wrapper around `f` fails on NumPy 2 if the package named fasttext has provided it.
            self._model = fasttext.load_model(str(path)).f
        except (ValueError, RuntimeError) as error:
            raise InputError(f"fastText cannot read {path} ({error}). Give another model.") from None

    @staticmethod
    def files(path: Path) -> list[Path]:
        return [path]

    def scores(self, texts: Iterable[str], label: str) -> list[float]:
        return [self._score(text, self._stored_labels[label]) for text in texts]

    def _score(self, text: str, label: str) -> float:
        found = self._model.predict(_LINE_END.sub(" ", text) + "\n", -1, 0.0, "replace")
        # It adds 1e-5 to each probability, and may leave out those below that.
        return next((min(float(probability), 1.0) for probability, each in found if each == label), 0.0)


def _labels_in(path: Path) -> list[str]:
    """Walks the whole file, as fastText would fill the memory on one that is cut short, or score with half a model."""
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise InputError(
                f"{path} is not a fastText model. Give a .bin or .ftz file of fastText, or the folder of a "
                "Hugging Face model."
            )
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                kind, entries, words, pruned = _take(data, "36xi24xii12xq")
                for _ in range(words):
                    _entry(data)
                labels = [_entry(data).decode(errors="replace") for _ in range(entries - words)]
                data.seek(8 * max(pruned, 0), 1)
                [quantized] = _take(data, "?")
                _skip_matrix(data, quantized)
                _skip_matrix(data, _take(data, "?")[0] and quantized)
            except (ValueError, OverflowError, struct.error):
                raise InputError(f"The fastText model {path} is cut short or damaged. Download it again.") from None
    if kind != _SUPERVISED:
        raise InputError(f"{path} holds word vectors, not a classifier. Give a supervised model.")
    return labels


def _take(data: mmap.mmap, layout: str) -> tuple[Any, ...]:
    return struct.unpack("<" + layout, data.read(struct.calcsize("<" + layout)))


def _entry(data: mmap.mmap) -> bytes:
    start, end = data.tell(), data.find(b"\0")
    data.seek(end + 10 if end >= 0 else -1)  # Its count and its kind follow. A seek outside the file raises.
    return data[start:end]


def _skip_matrix(data: mmap.mmap, quantized: bool) -> None:
    if not quantized:
        rows, columns = _take(data, "qq")
        data.seek(4 * rows * columns, 1)
        return
    has_norms, rows, code_bytes = _take(data, "?q8xi")
    for size in (code_bytes, rows)[: 1 + has_norms]:
        data.seek(size, 1)
        data.seek(_take(data, "i12x")[0] * _CENTROID_BYTES, 1)
