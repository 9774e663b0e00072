"""tokenizers 1.0 gives no offsets, so they are found by laying the tokens' bytes beside the text."""

import unicodedata
from collections.abc import Iterator
from itertools import groupby

import numpy as np

from databundle.arrays.ragged import Indexes, Ragged
from databundle.base.errors import InputError, RowError
from databundle.tokenizers.characters import nfc
from databundle.tokenizers.cutting import steps
from databundle.tokenizers.huggingface import HuggingFaceModel
from databundle.tokenizers.model import Model
from databundle.tokenizers.stand_ins import lacking_bytes

# Unicode's White_Space, which tokenizers strips. Python's own adds four control characters.
WHITESPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_BAR = "▁".encode()

Extent = tuple[int, int]


class _UnspelledError(Exception):
    pass


class Aligner:
    """Allows for NFC, a space put before the text, white space that a token swallows, and bytes that have no token."""

    def __init__(self, model: HuggingFaceModel) -> None:
        self._model = model
        self._nfc = {"type": "NFC"} in steps(model.outline.get("normalizer"))
        self._lacking = bytes(lacking_bytes(model))

    def offsets(self, texts: Ragged, ids: Ragged) -> Indexes:
        """Each token's start and stop among its text's characters, as 0.23 gives them."""
        found: list[Extent] = []
        for row, text in enumerate(texts.texts()):
            try:
                found += self._extents(text, ids[row].tolist())
            except _UnspelledError:
                problem = (
                    "The tokens do not spell this text, and tokenizers 1.0 does not say where they lie, so the ones "
                    "to learn cannot be told. Run `pip install 'tokenizers<1'`."
                )
                raise RowError(row, InputError(problem)) from None
        return np.array(found, np.int64).reshape(-1, 2)

    def _extents(self, text: str, tokens: list[int]) -> Iterator[Extent]:
        position, waiting = 0, list[int]()
        for token_id in tokens:
            added = self._model.added_settings.get(token_id)
            if added is None or set(added["content"]) == {"▁"}:
                waiting.append(token_id)
                continue
            if (start := text.find(added["content"], position)) < 0:
                raise _UnspelledError
            stop = start + len(added["content"])
            while added.get("lstrip") and start > position and text[start - 1] in WHITESPACE:
                start -= 1
            while added.get("rstrip") and stop < len(text) and text[stop] in WHITESPACE:
                stop += 1
            yield from self._ordinary(text[position:start], position, waiting)
            yield start, stop
            position, waiting = stop, []
        yield from self._ordinary(text[position:], position, waiting)

    def _ordinary(self, text: str, position: int, tokens: list[int]) -> Iterator[Extent]:
        """The extents of the tokens between two added ones."""
        seen, origins = bytearray(), list[Extent]()
        for part, normalized in _in_nfc(text) if self._nfc else zip(text, text, strict=True):
            spelling = (normalized if self._model.is_byte_level else normalized.replace("▁", " ")).encode()
            seen += (spelling := spelling.translate(None, self._lacking))
            origins += [(position, position := position + len(part))] * len(spelling)
        pieces = [spelling_of(self._model, token_id) for token_id in tokens]
        if (spelled := b"".join(pieces)) == b" " + seen and seen:
            origins.insert(0, origins[0])
        elif spelled != seen:
            raise _UnspelledError
        place = 0
        for piece in pieces:
            yield origins[place][0], origins[(place := place + len(piece)) - 1][1]


def spelling_of(model: Model, token_id: int) -> bytes:
    """The text that a token usually stands for. Gemma's added runs of "▁" also come of merging spaces."""
    piece = model.piece(token_id)
    merges_bars = isinstance(model, HuggingFaceModel) and not model.is_byte_level
    return b" " * (len(piece) // len(_BAR)) if merges_bars and not piece.replace(_BAR, b"") else piece


def _in_nfc(text: str) -> Iterator[tuple[str, str]]:
    """The shortest parts that NFC treats alone, each with what it makes of it."""
    clusters: list[str] = []
    for is_mark, group in groupby(text, lambda c: unicodedata.combining(unicodedata.normalize("NFD", c)[0]) > 0):
        for part in ["".join(group)] if is_mark else group:
            if clusters and (is_mark or nfc(clusters[-1] + part) != nfc(clusters[-1]) + nfc(part)):
                clusters[-1] += part
            else:
                clusters.append(part)
    for cluster in clusters:
        if len(normalized := nfc(cluster)) == len(cluster):
            yield from zip(cluster, normalized, strict=True)
        else:
            yield cluster, normalized
