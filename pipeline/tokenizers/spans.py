"""Encodes texts, and marks the tokens that overlap some spans of them, as transformers marks an assistant's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import numpy as np

from databundle.arrays.ids import offsets_of
from databundle.arrays.ragged import Indexes, Mask, Ragged
from databundle.base.errors import RowError, UsageError
from databundle.tokenizers.cutting import Cuts, cut
from databundle.tokenizers.encoding import encode_texts, uncut_limit
from databundle.tokenizers.fast_path import fast_path
from databundle.tokenizers.literal import locate_with_literals
from databundle.tokenizers.locating import Located, adds_nothing, byte_positions, has_local_offsets, locate, spell
from databundle.tokenizers.model import IdsModel, Model
from databundle.tokenizers.other_libraries import SentencePieceModel
from databundle.tokenizers.segments import segmenter
from databundle.tokenizers.tokenizer import ENGINES, Tokenizer, check_choice

# A cut changes the offsets of the token after it, and may drop a space, so it stays this far from a span's edge.
_MARGIN = 2


class Spans(NamedTuple):
    """Stretches of whole characters, as places in the flat buffer of some texts. They rise, and do not overlap."""

    starts: Indexes
    stops: Indexes

    @classmethod
    def of_characters(cls, texts: Ragged, rows: Sequence[Sequence[tuple[int, int]]]) -> Spans:
        """From each text's spans as Python would slice it."""
        pairs = np.fromiter(chain.from_iterable(chain.from_iterable(rows)), np.int64).reshape(-1, 2)
        counts = np.fromiter(map(len, rows), np.int64)
        starts, stops = byte_positions(texts, pairs, counts)
        rising = (np.diff(np.column_stack([starts, stops]).ravel()) >= 0).all()
        if not rising or (pairs < 0).any() or (stops > np.repeat(texts.offsets[1:], counts)).any():
            raise ValueError("Spans must rise, not overlap, and lie within their texts.")
        return cls(starts, stops)

    def touch(self, starts: Indexes, stops: Indexes) -> Mask:
        """Which of some stretches start before the end of a span and stop after its start."""
        following = np.searchsorted(self.stops, starts, "right")
        touched: Mask = stops > np.append(self.starts, np.iinfo(np.int64).max)[following]
        return touched

    def within(self, starts: Indexes, lengths: Indexes) -> Spans:
        """What is left of them in a buffer made of some stretches of this one."""
        offsets = offsets_of(lengths)

        def moved(places: Indexes) -> Indexes:
            stretches = np.maximum(np.searchsorted(starts, places, "right") - 1, 0)
            result: Indexes = offsets[stretches] + np.clip(places - starts[stretches], 0, lengths[stretches])
            return result

        new_starts, new_stops = moved(self.starts), moved(self.stops)
        kept = (new_starts < new_stops) | ~np.isin(new_starts, offsets)
        return Spans(new_starts[kept], new_stops[kept])


class Marked(NamedTuple):
    ids: Ragged
    mask: Mask  # One for each of `ids.values`.
    counts: Counter[str]


def check_offsets(tokenizer: Tokenizer) -> None:
    """Refuses a tokenizer that cannot say where its tokens lie."""
    if isinstance(tokenizer._model, SentencePieceModel | IdsModel):
        raise UsageError(
            f"The tokenizer {tokenizer.name} does not say where its tokens lie in a text, so it cannot encode "
            "conversations. Give --tokenizer the model's tokenizer.json, its folder or its name on the Hub."
        )


def encode_spans(
    tokenizer: Tokenizer, texts: Ragged, spans: Spans, *, engine: str = "auto", as_text: Spans | None = None
) -> Marked:
    """The ids of valid UTF-8 texts, with no BOS or EOS added, and which overlap a span. RowError blames a text.

    Special tokens are matched, except those that overlap `as_text`.
    """
    check_choice("engine", engine, ENGINES)
    check_offsets(tokenizer)
    model, fast = tokenizer._model, engine == "auto"
    if fast and adds_nothing(model):
        marked = _by_spelling(model, texts, spans)
    elif fast and len(texts.values) and (splitter := segmenter(model)):
        located, spelled = splitter.locate(texts)
        guess = Marked(*_overlapping(located, spans), Counter({"documents encoded by gigatoken": len(texts)}))
        marked = _mended(guess, spelled, model, texts, spans)
    else:
        marked = _by_offsets(model, texts, spans, fast=fast)
    if as_text is None:
        return marked
    rows = np.flatnonzero(as_text.touch(texts.offsets[:-1], texts.offsets[1:]))

    def with_literals(chosen: Ragged, chosen_spans: Spans) -> tuple[Ragged, Mask]:
        is_literal = as_text.within(texts.offsets[rows], chosen.lengths).touch
        return _overlapping(locate_with_literals(model, chosen, is_literal), chosen_spans)

    return _redone(marked, rows, texts, spans, with_literals)


def _overlapping(located: Located, spans: Spans) -> tuple[Ragged, Mask]:
    return located.ids, spans.touch(located.starts, located.stops)


def _by_spelling(model: Model, texts: Ragged, spans: Spans) -> Marked:
    """Looks only at the tokens at the spans' edges."""
    ids, counts = encode_texts(model, texts, fast=True, match_specials=True)
    edges, spelled = spell(model, texts, ids)
    rows = texts.rows_at(spans.starts)
    known = np.append(spelled, False)[rows]
    shifts = (edges[ids.offsets] - texts.offsets)[rows[known]]
    starts, stops = spans.starts[known] + shifts, spans.stops[known] + shifts
    firsts, ends = np.searchsorted(edges, starts, "right") - 1, np.searchsorted(edges, stops)
    # One token can lie in two spans.
    borders = np.maximum.accumulate(np.column_stack([firsts, ends])[firsts < ends].ravel())
    mask = np.repeat(np.arange(len(borders) + 1) % 2 == 1, np.diff(borders, prepend=0, append=len(ids.values)))
    return _mended(Marked(ids, mask, counts), spelled, model, texts, spans)


def _mended(marked: Marked, spelled: Mask, model: Model, texts: Ragged, spans: Spans) -> Marked:
    """Texts that the tokenizer changes, as NFC does, go by offsets."""

    def by_offsets(chosen: Ragged, chosen_spans: Spans) -> tuple[Ragged, Mask]:
        return _by_offsets(model, chosen, chosen_spans, fast=True)[:2]

    return _redone(marked, np.flatnonzero(~spelled), texts, spans, by_offsets)


def _by_offsets(model: Model, texts: Ragged, spans: Spans, *, fast: bool) -> Marked:
    """Offsets are slow to get, and needed only around the spans' edges: the text between lies wholly in or out."""
    whole = not fast or not has_local_offsets(model)
    if model.cuts is None or not len(texts) or (whole and texts.lengths.max() <= uncut_limit(model.uncut_bytes)):
        counts = Counter({f"documents encoded by {model.engine}": len(texts)})
        return Marked(*_overlapping(locate(model, texts), spans), counts)
    edges = np.column_stack(spans).ravel()
    pieces, starts, firsts = cut(texts, model.cuts, _cuts_around(model.cuts, texts, edges))
    owners = np.repeat(np.arange(len(texts)), np.diff(firsts))
    has_edge = np.searchsorted(edges, starts[1:], "right") > np.searchsorted(edges, starts[:-1])
    near, far = np.flatnonzero(has_edge), np.flatnonzero(~has_edge)
    with _blaming(owners[near]):
        located = locate(model, pieces.take(near))
    with _blaming(owners[far]):
        far_ids, _ = encode_texts(model, pieces.take(far), fast=fast, match_specials=True)
    near_lengths = pieces.lengths[near]
    near_spans = spans.within(starts[near + 1] - near_lengths, near_lengths) if len(near) else spans
    near_ids, near_mask = _overlapping(located, near_spans)
    far_mask = np.repeat(spans.touch(starts[far], starts[far + 1]), far_ids.lengths)
    order = np.argsort(np.concatenate([near, far]))
    ids = Ragged.chained([near_ids, far_ids]).take(order)
    mask = Ragged.chained([_as_bytes(near_ids, near_mask), _as_bytes(far_ids, far_mask)]).take(order).values.view(bool)
    engine = "gigatoken" if fast and fast_path(model) else model.engine
    return Marked(
        Ragged(ids.values, ids.offsets[firsts]), mask, Counter({f"documents encoded by {engine}": len(texts)})
    )


def _cuts_around(cuts: Cuts, texts: Ragged, edges: Indexes) -> list[int]:
    """Cuts that leave each edge inside a short piece. One that lies between two texts belongs to both."""
    found: list[int] = []
    data, offsets = texts.values.data, texts.offsets.tolist()
    rows = np.column_stack([np.searchsorted(texts.offsets, edges) - 1, texts.rows_at(edges)]).clip(0, len(texts) - 1)
    for edge, (first, last) in zip(edges.tolist(), rows.tolist(), strict=True):
        if found and edge + _MARGIN <= found[-1]:
            continue
        floor = max(offsets[first], found[-1] if found else 0)
        if found and edge - _MARGIN < found[-1]:
            found.pop()
        else:
            found.append(cuts.before(data, edge - _MARGIN, floor))
        found.append(cuts.after(data, min(edge + _MARGIN, offsets[last + 1]), offsets[last + 1]))
    return found


def _redone(
    marked: Marked, rows: Indexes, texts: Ragged, spans: Spans, redo: Callable[[Ragged, Spans], tuple[Ragged, Mask]]
) -> Marked:
    """With some of the texts encoded and marked in another way."""
    if not len(rows):
        return marked
    with _blaming(rows):
        ids, mask = redo(texts.take(rows), spans.within(texts.offsets[rows], texts.lengths[rows]))
    masks = _as_bytes(marked.ids, marked.mask).replaced(rows, _as_bytes(ids, mask))
    return Marked(marked.ids.replaced(rows, ids), masks.values.view(bool), marked.counts)


def _as_bytes(ids: Ragged, mask: Mask) -> Ragged:
    return Ragged(mask.view(np.uint8), ids.offsets)


@contextmanager
def _blaming(rows: Indexes) -> Iterator[None]:
    try:
        yield
    except RowError as failure:
        raise RowError(int(rows[failure.row]), failure.error) from None
