"""For tokenizers that put a space before text, as Llama 2's and Mistral's: what lies between added tokens, in bulk.

gigatoken is not trusted around their added tokens, of which a conversation has many. So the texts are split here.
"""

from __future__ import annotations

import re
from functools import lru_cache

import numpy as np
import pyarrow.compute as pc

from databundle.arrays.ids import id_dtype
from databundle.arrays.ragged import Indexes, Mask, Ragged
from databundle.base.errors import RowError
from databundle.tokenizers.aligning import WHITESPACE
from databundle.tokenizers.cutting import steps
from databundle.tokenizers.encoding import encode_texts
from databundle.tokenizers.fast_path import fast_path
from databundle.tokenizers.huggingface import HuggingFaceModel
from databundle.tokenizers.locating import Located, token_bytes
from databundle.tokenizers.model import Model, any_of

_BLANKS = re.compile(f"(?:{any_of(list(WHITESPACE))})*".encode())


class Segmenter:
    def __init__(self, model: HuggingFaceModel) -> None:
        self._model = model
        self._pattern = re.compile((any_of(list(model.added)) or "(?!)").encode())
        settings = model.added_settings.items()
        self._added = {token["content"].encode(): (token_id, token.get("rstrip")) for token_id, token in settings}

    def locate(self, texts: Ragged) -> tuple[Located, Mask]:
        """The tokens, and the texts that they spell. The others' places are not known."""
        added_starts, added_stops, added_ids = self._added_tokens(texts)
        edges = np.unique(np.concatenate([texts.offsets, added_starts, added_stops]))
        segments, rows = Ragged(texts.values, edges), texts.rows_at(edges[:-1])
        added = np.searchsorted(edges, added_starts)
        is_added = np.zeros(len(segments), bool)
        is_added[added] = True
        opens = edges[:-1] == texts.offsets[rows]
        opening, later = np.flatnonzero(opens & ~is_added), np.flatnonzero(~opens & ~is_added)
        parts = [Ragged(added_ids.astype(id_dtype(self._model.size)), np.arange(len(added) + 1))]
        for model, chosen in ((self._model, opening), (past_the_start(self._model), later)):
            try:
                parts.append(encode_texts(model, segments.take(chosen), fast=True, match_specials=True)[0])
            except RowError as failure:
                raise RowError(int(rows[chosen[failure.row]]), failure.error) from None
        ids = Ragged.chained(parts).take(np.argsort(np.concatenate([added, opening, later])))

        spelled = token_bytes(self._model).take(ids.values)
        bounds = spelled.offsets[ids.offsets]
        prefixes = (np.diff(bounds) == segments.lengths + 1).astype(np.int64)
        same = np.asarray(pc.equal(spelled.between(bounds[:-1] + prefixes, bounds[1:]).arrow(), segments.arrow()))
        known = np.bincount(rows[~(same | is_added)], minlength=len(texts)) == 0
        # The space before a segment counts as a part of its first character.
        shifts = np.repeat(edges[:-1] - bounds[:-1] - prefixes, ids.lengths)
        floors = np.repeat(edges[:-1], ids.lengths)
        starts = np.maximum(spelled.offsets[:-1] + shifts, floors)
        stops = np.maximum(spelled.offsets[1:] + shifts, floors + 1)
        stops[ids.offsets[added]] = added_stops
        return Located(Ragged(ids.values, ids.offsets[np.searchsorted(edges, texts.offsets)]), starts, stops), known

    def _added_tokens(self, texts: Ragged) -> tuple[Indexes, Indexes, Indexes]:
        found, data = [], texts.values.data
        for start, stop in zip(texts.offsets[:-1].tolist(), texts.offsets[1:].tolist(), strict=True):
            for match in self._pattern.finditer(data, start, stop):
                token_id, swallows = self._added[match[0]]
                blanks = swallows and _BLANKS.match(data, match.end(), stop)
                found.append((match.start(), (blanks or match).end(), token_id))
        starts, stops, ids = np.array(found, np.int64).reshape(-1, 3).T
        return starts, stops, ids


@lru_cache(maxsize=8)
def segmenter(model: Model) -> Segmenter | None:
    """If gigatoken runs the model, and its added tokens match as plain strings, before anything is normalized."""
    if not isinstance(model, HuggingFaceModel) or fast_path(model) is None:
        return None
    for token in model.added_settings.values():
        if token.get("normalized") or token.get("lstrip") or token.get("single_word") or token["content"][0].isspace():
            return None
    return Segmenter(model)


@lru_cache(maxsize=8)
def past_the_start(model: Model) -> Model:
    """The tokenizer as it acts after an added token. Mistral's puts a space only before the start of the text."""
    if not isinstance(model, HuggingFaceModel):
        return model
    splitters = steps(model.outline.get("pre_tokenizer"))
    changed = [{**s, "prepend_scheme": "never"} if s.get("prepend_scheme") == "first" else s for s in splitters]
    if changed == splitters:
        return model
    splitter = changed[0] if len(changed) == 1 else {"type": "Sequence", "pretokenizers": changed}
    return HuggingFaceModel(model.source_with({"pre_tokenizer": splitter}))
