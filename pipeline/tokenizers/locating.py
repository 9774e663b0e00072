"""Where each token lies in its text: by its library's offsets, or from the tokens' own bytes if they spell the text."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from databundle.arrays.ids import Ids, offsets_of
from databundle.arrays.ragged import Indexes, Mask, Ragged
from databundle.base.errors import RowError
from databundle.tokenizers.aligning import Aligner, spelling_of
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
        edges = token_bytes(model).take(ids.values).offsets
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


def has_local_offsets(model: Model) -> bool:
    """If T5's kind of normalizer drops a text's first character, all the offsets after it shift."""
    normalizers = steps(model.outline.get("normalizer")) if isinstance(model, HuggingFaceModel) else []
    return all(step.get("type") != "Precompiled" for step in normalizers)


def spell(model: Model, texts: Ragged, ids: Ragged) -> tuple[Indexes, Mask]:
    """The edges of the tokens, laid end to end, and which texts they spell."""
    spelled = token_bytes(model).take(ids.values)
    by_text = Ragged(spelled.values, spelled.offsets[ids.offsets])
    return spelled.offsets, np.asarray(pc.equal(by_text.arrow(), texts.arrow()))


def adds_nothing(model: Model) -> bool:
    """Whether its tokens spell most texts, and not by chance, as when a space is put in where another was dropped."""
    if not isinstance(model, HuggingFaceModel):
        return True
    normalizers, splitters = steps(model.outline.get("normalizer")), splitters_of(model.outline)
    kinds = {step.get("type") for step in splitters}
    if "ByteLevel" in kinds and kinds <= {"ByteLevel", "Split", "Digits"}:
        return normalizers in ([], [{"type": "NFC"}]) and not any(step.get("add_prefix_space") for step in splitters)
    return normalizers == [SPACE_TO_BAR] and not splitters


@lru_cache(maxsize=8)
def token_bytes(model: Model) -> Ragged:
    """What each id spells."""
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
