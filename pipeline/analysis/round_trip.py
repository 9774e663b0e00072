"""Which texts decode back unchanged. Most decoders only join pieces, which Arrow does far faster than they do."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow.compute as pc

from databundle.arrays.ids import Ids, offsets_of
from databundle.arrays.ragged import Ragged
from databundle.tokenizers import Tokenizer

_IDS_AT_ONCE = 1 << 20
_OPENING_IDS = 256
_UNSETTLED_CHARACTERS = 16  # A decoder may rewrite the end of a text when more tokens follow.
_SPACE = ord(" ")


class _Joiner(NamedTuple):
    pieces: Ragged
    strips_space: bool  # Whether the decoder takes one space off the front, as SentencePiece's do.


def unchanged(tokenizer: Tokenizer, texts: Ragged, ids: Ragged) -> npt.NDArray[np.bool_]:
    """`tokenizer.decode(ids[t]) == texts[t]` for each text."""
    joiner = _joiner(tokenizer) if _pays(tokenizer, ids) else None
    if joiner is None:
        return np.array([_decodes_to(tokenizer, ids[row], texts[row]) for row in range(len(texts))], bool)
    decoded = _joined(joiner.pieces, ids)
    if joiner.strips_space:
        starts, filled = decoded.offsets[:-1].copy(), decoded.lengths > 0
        starts[filled] += decoded.values[starts[filled]] == _SPACE
        decoded = decoded.between(starts, decoded.offsets[1:])
    return np.from_dlpack(pc.equal(decoded.arrow(), texts.arrow()).cast("uint8")).astype(bool)


def _pays(tokenizer: Tokenizer, ids: Ragged) -> bool:
    """A table of pieces costs more than decoding as many ids as it has entries."""
    return len(ids.values) > tokenizer.size


def _decodes_to(tokenizer: Tokenizer, ids: Ids, text: Ids) -> bool:
    if len(ids) > 2 * _OPENING_IDS:  # A tokenizer that changes text mostly does so within a few lines.
        opening = tokenizer.decode(ids[:_OPENING_IDS]).rstrip("\ufffd")[:-_UNSETTLED_CHARACTERS].encode()
        if text[: len(opening)].tobytes() != opening:
            return False
    return tokenizer.decode(ids).encode() == text.tobytes()


def _joined(pieces: Ragged, ids: Ragged) -> Ragged:
    values, edges, size = [], [], 0
    for start in range(0, len(ids.values) + 1, _IDS_AT_ONCE):
        part = pieces.take(ids.values[start : start + _IDS_AT_ONCE])
        first, stop = np.searchsorted(ids.offsets, [start, start + _IDS_AT_ONCE])
        edges.append(size + part.offsets[ids.offsets[first:stop] - start])
        values.append(part.values)
        size += len(part.values)
    return Ragged(np.concatenate(values), np.concatenate(edges))


@lru_cache(maxsize=32)
def _joiner(tokenizer: Tokenizer) -> _Joiner | None:
    """None unless the tokenizer's own decoder, tried on the whole vocabulary, does nothing but join pieces."""
    pieces = list(map(tokenizer.piece, range(tokenizer.size)))
    whole = {i: text for i, piece in enumerate(pieces) if (text := piece.decode(errors="ignore")).encode() == piece}
    spaced = [i for i, text in whole.items() if text.startswith(" ")]
    # What a decoder does to the first token shows on those with a space in front, and above all with more spaces.
    trials = [list(whole), *([i] for i in spaced[:1]), *([i] for i in spaced if " " in whole[i][1:] or whole[i] == " ")]
    results = [(tokenizer.decode(trial), "".join(map(whole.__getitem__, trial))) for trial in trials]
    for prefix in ("", " "):
        if all(decoded == joined.removeprefix(prefix) for decoded, joined in results):
            table = Ragged(np.frombuffer(b"".join(pieces), np.uint8), offsets_of(list(map(len, pieces))))
            return _Joiner(table, bool(prefix))
    return None
