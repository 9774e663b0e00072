"""Shares a batch of texts among the engines and the cores."""

from collections import Counter

from databundle.tokenizers.cutting import cut
from databundle.tokenizers.model import Model
from databundle.tokenizers.ragged import Ragged


def encode_texts(model: Model, texts: Ragged, *, fast: bool, match_specials: bool) -> tuple[Ragged, Counter[str]]:
    pieces, _, firsts = cut(texts, model.cuts, model.cuts.every(texts, 1 << 16) if model.cuts else [])
    ids = model.encode(pieces, match_specials)
    return Ragged(ids.values, ids.offsets[firsts]), Counter({f"documents encoded by {model.engine}": len(texts)})
