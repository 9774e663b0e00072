"""Encodes texts in which some special tokens' strings are meant as ordinary text, and the others as those tokens."""

from collections.abc import Callable

import numpy as np

from databundle.arrays.ids import offsets_of
from databundle.arrays.ragged import Indexes, Mask, Ragged
from databundle.tokenizers.locating import Located, locate
from databundle.tokenizers.model import Model
from databundle.tokenizers.segments import past_the_start


def locate_with_literals(model: Model, texts: Ragged, is_literal: Callable[[Indexes, Indexes], Mask]) -> Located:
    """Tokenizers encode the text between two special tokens alone, so only such stretches are encoded again."""
    whole = locate(model, texts)
    specials = _spelled_specials(model, texts, whole)
    literal = is_literal(whole.starts[specials], whole.stops[specials])
    if not literal.any():
        return whole
    kept = specials[~literal]
    rows = whole.ids.rows_at(specials[literal])
    # Each stretch, as its text and its range of tokens.
    neighbours, following = np.concatenate([[-1], kept, [len(whole.starts)]]), np.searchsorted(kept, specials[literal])
    firsts = np.maximum(neighbours[following] + 1, whole.ids.offsets[rows])
    ends = np.minimum(neighbours[following + 1], whole.ids.offsets[rows + 1])
    stretches = np.unique(np.column_stack([firsts, ends, rows]), axis=0)
    parts = [_as_text(model, texts, whole, *stretch) for stretch in stretches.tolist()]

    def spliced(values: Indexes, others: list[Indexes]) -> Ragged:
        inserts = Ragged.of_lists([other.tolist() for other in others], values.dtype)
        return Ragged(np.ascontiguousarray(values), whole.ids.offsets).spliced(
            stretches[:, 0], stretches[:, 1], inserts
        )

    return Located(
        spliced(whole.ids.values, [part.ids.values for part in parts]),
        spliced(whole.starts, [part.starts for part in parts]).values,
        spliced(whole.stops, [part.stops for part in parts]).values,
    )


def _spelled_specials(model: Model, texts: Ragged, whole: Located) -> Indexes:
    """The special tokens that the text spells. The one for unknown text is special too, but splits nothing."""
    strings = {token_id: token.strip().encode() for token, token_id in model.specials.items()}
    candidates = np.flatnonzero(np.isin(whole.ids.values, list(strings)))
    spelled = [
        strings[int(whole.ids.values[token])] in texts.values[whole.starts[token] : whole.stops[token]].tobytes()
        for token in candidates.tolist()
    ]
    return np.compress(np.array(spelled, bool), candidates)


def _as_text(model: Model, texts: Ragged, whole: Located, first: int, end: int, row: int) -> Located:
    """The tokens from `first` to `end` anew."""
    opens, closes = first == whole.ids.offsets[row], end == whole.ids.offsets[row + 1]
    start = texts.offsets[row] if opens else whole.stops[first - 1]
    stop = texts.offsets[row + 1] if closes else whole.starts[end]
    text = Ragged(texts.values[start:stop], offsets_of([stop - start]))
    ids, starts, stops = locate(model if opens else past_the_start(model), text, False)
    return Located(ids, starts + start, stops + start)
