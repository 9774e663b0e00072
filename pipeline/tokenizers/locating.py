"""Where each token lies in its text: by its library's offsets, or from the tokens' own bytes if they spell the text."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from databundle.arrays.ids import Ids, offsets_of
from databundle.arrays.ragged import Indexes, Mask, Ragged
from databundle.base.errors import RowError
from databundle.tokenizers.aligning import WHITESPACE, Aligner, spelling_of
from databundle.tokenizers.cutting import SPACE_TO_BAR, splitters_of, steps
from databundle.tokenizers.encoding import too_long, uncut_limit
from databundle.tokenizers.huggingface import BYTE_LETTERS, HuggingFaceModel
from databundle.tokenizers.model import Model


class Located(NamedTuple):
    """Ids, and for each the bytes of the texts' flat buffer that it stands for."""

    ids: Ragged
    starts: Indexes
    stops: Indexes


def locate(model: Model, texts: Ragged, match_specials: bool = True) -> Located:
    """The plain way, on whole texts. The tokens of "byte" and of tiktoken always spell their text."""
    limit = uncut_limit(model.uncut_bytes)
    for row in np.flatnonzero(texts.lengths > limit)[:1].tolist():
        raise RowError(row, too_long(len(texts[row]), limit))
    if not isinstance(model, HuggingFaceModel):
        ids = model.encode(texts, match_specials)
        edges = _pieces(model).take(ids.values).offsets
        return Located(ids, edges[:-1], edges[1:])
    if model.has_offsets:
        ids, characters = model.encode_with_offsets(texts, match_specials)
    else:
        ids = model.encode(texts, match_specials)
        characters = Aligner(model).offsets(texts, ids)
    return Located(ids, *byte_positions(texts, characters, ids.lengths))


def byte_positions(texts: Ragged, pairs: Indexes, counts: Indexes) -> tuple[Indexes, Indexes]:
    """Pairs of places among a text's characters, `counts` of them for each text, as places in the flat buffer."""
    continuing = np.flatnonzero(texts.values.view(np.int8) < -0x40)
    flat = pairs + np.repeat(texts.offsets - np.searchsorted(continuing, texts.offsets), [*counts.tolist(), 0])[:, None]
    flat += np.searchsorted(continuing - np.arange(len(continuing)), flat, "right")
    return flat[:, 0], flat[:, 1]


class Speller:
    """For a tokenizer that adds nothing to a text: where its tokens spell the text, their lengths give their places."""

    def __init__(self, model: Model) -> None:
        self._pieces = _pieces(model)
        self._trimmers = model.trimmers if isinstance(model, HuggingFaceModel) else []
        if isinstance(model, HuggingFaceModel) and self._trimmers:
            self._leading, self._trailing = _blank_bytes(model, self._pieces)

    def spell(self, texts: Ragged, ids: Ragged) -> tuple[Indexes, Mask]:
        """The edges of the tokens, laid end to end, and which texts they spell."""
        spelled = self._pieces.take(ids.values)
        by_text = Ragged(spelled.values, spelled.offsets[ids.offsets])
        return spelled.offsets, np.asarray(pc.equal(by_text.arrow(), texts.arrow()))

    def extents(self, ids: Ragged, edges: Indexes, tokens: Indexes) -> tuple[Indexes, Indexes]:
        """Where some tokens start and stop. `trim_offsets` leaves out their spaces, and transformers' masks obey it."""
        starts, stops = edges[tokens], edges[tokens + 1]
        for trimmer in self._trimmers:
            chosen = ids.values[tokens]
            leading = self._leading[chosen]
            if trimmer.get("add_prefix_space", True):  # A text's one first space is then taken for that prefix.
                leading[(leading == 1) & np.isin(tokens, ids.offsets)] = 0
            starts = np.minimum(starts + leading, stops)
            stops = np.maximum(stops - self._trailing[chosen], starts)
        return starts, stops


@lru_cache(maxsize=8)
def speller(model: Model) -> Speller | None:
    if not isinstance(model, HuggingFaceModel):
        return Speller(model)
    normalizers, splitters = steps(model.outline.get("normalizer")), splitters_of(model.outline)
    kinds = {step.get("type") for step in splitters}
    byte_level = "ByteLevel" in kinds and kinds <= {"ByteLevel", "Split", "Digits"}
    if byte_level and normalizers in ([], [{"type": "NFC"}]):
        adds_nothing = not any(step.get("add_prefix_space") for step in splitters) and len(model.trimmers) < 2
    else:
        adds_nothing = normalizers == [SPACE_TO_BAR] and not splitters and not model.trimmers
    return Speller(model) if adds_nothing else None


@lru_cache(maxsize=8)
def _pieces(model: Model) -> Ragged:
    """The bytes of every token."""
    if not (isinstance(model, HuggingFaceModel) and model.is_byte_level):
        pieces = [spelling_of(model, token_id) for token_id in range(model.size)]
        return Ragged(np.frombuffer(b"".join(pieces), np.uint8), offsets_of(list(map(len, pieces))))
    # All at once, in a fifth of the time.
    tokens = [model.token(token_id) or "" for token_id in range(model.size)]
    letters = np.frombuffer("".join(tokens).encode("utf-32-le"), "<u4")
    table: Ids = np.zeros(0x200, np.uint8)
    table[list(map(ord, BYTE_LETTERS.values()))] = list(BYTE_LETTERS)
    respelled = Ragged(table.take(letters, mode="clip"), offsets_of(list(map(len, tokens))))
    added = sorted(model.added.values())
    return respelled.replaced(np.array(added, np.int64), Ragged.of_texts(tokens[token_id] for token_id in added))


def _blank_bytes(model: HuggingFaceModel, pieces: Ragged) -> tuple[Indexes, Indexes]:
    """How many bytes trimming takes from each token's start and end: spaces, and an added token's other white space."""
    solid = np.concatenate([[-1], np.flatnonzero(pieces.values != ord(" ")), [len(pieces.values)]])
    following = np.searchsorted(solid, pieces.offsets)
    leading = np.minimum(solid[following[:-1]] - pieces.offsets[:-1], pieces.lengths)
    trailing = np.minimum(pieces.offsets[1:] - solid[following[1:] - 1] - 1, pieces.lengths)
    for token, token_id in model.added.items():
        leading[token_id] = len(token.encode()) - len(token.lstrip(WHITESPACE).encode())
        trailing[token_id] = len(token.encode()) - len(token.rstrip(WHITESPACE).encode())
    return leading, trailing
