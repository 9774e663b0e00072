"""gigatoken for all the text that it is known to get right, tokenizers for the rest, and a sample through both."""

import os
import re
import threading
import unicodedata
import weakref
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow.compute as pc

from databundle.arrays.ragged import Indexes, Ragged
from databundle.base.errors import RowError, UnsoundWorkError
from databundle.base.terminal import log
from databundle.tokenizers.characters import CODE_POINTS, Finder, in_nfc, rows_outside_nfc
from databundle.tokenizers.cutting import SPACE_TO_BAR, cut, splitters_of, steps
from databundle.tokenizers.giga import Gigatoken, has_flags
from databundle.tokenizers.huggingface import HuggingFaceModel
from databundle.tokenizers.model import Model, any_of
from databundle.tokenizers.routing import Rule, routing_rule
from databundle.tokenizers.stand_ins import has_digit, lacking_bytes

# tokenizers is over a hundred times slower, so a sample of 1 part in 4096 takes about 3% of the time.
_SAMPLES = 4
_SAMPLE_SHARE = 4096 * _SAMPLES
_LEAST_SAMPLE = 64
_CHECKED_WHOLE = 1024
# The others are control characters, begin the planes that are always routed, or never occur in UTF-8.
_NEEDED_BYTES = frozenset((*range(0x20, 0xC0), *range(0xC2, 0xF1), 0xF3))
_SPACE_STEPS = {"Prepend", "Replace", "Metaspace"}
_AWKWARD = ("a", " Word", "'s", "'S", "12345", " ", "   ", "\n", "\r\n\t", "!?", "é", "中文", "▁", "😀")

Reference = Callable[[Ragged], Ragged]


class Result(NamedTuple):
    ids: Ragged
    # For each text:
    routed_bytes: Indexes
    checked: npt.NDArray[np.bool_]


class _Pieces(NamedTuple):
    texts: Ragged
    ids: Ragged
    starts: Indexes  # Where each piece starts in the batch.
    firsts: Indexes  # Each text's first piece, and then their number.
    routed: Indexes  # The pieces that tokenizers encoded.

    @property
    def ids_by_text(self) -> Ragged:
        return Ragged(self.ids.values, self.ids.offsets[self.firsts])


class FastPath:
    """Raises ValueError for a tokenizer that gigatoken refuses, or that has parts whose effects are not probed."""

    def __init__(self, model: HuggingFaceModel) -> None:
        outline = model.outline
        self.cuts = model.cuts
        normalizers = [step.get("type") for step in steps(outline.get("normalizer"))]
        splitters = [step.get("type") for step in splitters_of(outline)]
        self._nfc = normalizers == ["NFC"]
        byte_level = "ByteLevel" in splitters and (self._nfc or not normalizers)
        # With these parts, as in Llama 2, no table of Unicode is involved.
        spaces_only = outline["model"].get("byte_fallback") and {*normalizers, *splitters} <= _SPACE_STEPS
        if not (byte_level or (spaces_only and model.cuts)) or outline["model"].get("dropout"):
            raise ValueError("it is not a plain BPE on bytes")
        lacking = lacking_bytes(model)
        if _NEEDED_BYTES.intersection(lacking):
            raise ValueError("its vocabulary lacks some bytes")
        self._giga = Gigatoken(model, normalized=self._nfc)
        nothing = np.zeros(CODE_POINTS, bool)
        self._rule = routing_rule(outline["pre_tokenizer"], self._nfc) if byte_level else Rule(nothing, nothing)
        self._notable = Finder(self._rule.routed | self._rule.unsettled)
        self._routed_bytes = [byte for byte in range(0x80) if self._rule.routed[byte] or byte in lacking]
        self._sort_added_tokens(model, byte_level)
        pairs = product((*_AWKWARD, *list(model.added)[:2]), _AWKWARD)
        probes = Ragged.of_texts(["".join(f"{a}{b}{a}" for a, b in pairs), *_AWKWARD, ""])
        reference = partial(model.encode, match_specials=True)
        if self._encode_pieces(probes, True, reference, []).ids_by_text.differing(reference(probes)):
            raise ValueError("it gives other ids than tokenizers on ordinary text")

    def _sort_added_tokens(self, model: HuggingFaceModel, byte_level: bool) -> None:
        """gigatoken is trusted only with tokens that match as plain strings, all in one pass."""
        tokens = self._giga.other_tokens
        for token in tokens:
            respelled = token.get("normalized") and not byte_level and re.search(".[ ▁]|[ ▁].", token["content"])
            if respelled or (self._nfc and not unicodedata.is_normalized("NFC", token["content"])):
                raise ValueError("its normalizer changes an added token")
        two_passes = len({token.get("normalized") for token in tokens}) > 1
        # The libraries disagree on whether a space is put before the text that follows a token. Gemma puts none.
        unprefixed = steps(model.outline.get("normalizer")) == [SPACE_TO_BAR] and not splitters_of(model.outline)
        doubtful = [
            token["content"]
            for token in tokens
            if has_flags(token)
            or not (byte_level or (unprefixed and not token.get("normalized")))
            or (two_passes and not token.get("normalized"))
            or (self._giga.splits_digits and has_digit(token["content"]))
        ]
        self._any_token = any_of([token["content"] for token in tokens])
        self._doubtful = {True: any_of(doubtful), False: any_of([*doubtful, *model.specials])}

    def encode(self, texts: Ragged, match_specials: bool, reference: Reference) -> Result:
        total = len(texts.values)
        size = max(total // _SAMPLE_SHARE, _LEAST_SAMPLE)
        # The places depend on the text alone, so that every run checks the same.
        samples = [
            (total * 2654435761 >> 7 + number) * (number + 1) % total for number in range(_SAMPLES * (total > 0))
        ]
        encoded = self._encode_pieces(texts, match_specials, reference, self._windows(texts, samples, size))
        pieces, ids, starts, _, routed = encoded
        sampled = (
            np.flatnonzero(pieces.lengths) if total <= _CHECKED_WHOLE else np.searchsorted(starts, samples, "right") - 1
        )
        sampled = np.array(sorted({*sampled.tolist()} - {*routed.tolist()}), np.int64)
        for piece in self._mismatches(pieces.take(sampled), ids.take(sampled), 16 * size, match_specials, reference):
            problem = (
                "gigatoken and tokenizers give different ids for this document, so the output cannot be trusted. "
                "Run again with --engine reference, and please report it."
            )
            raise RowError(int(texts.rows_at(starts[sampled[piece]])), UnsoundWorkError(problem))
        routed_bytes = np.zeros(len(texts), np.int64)
        np.add.at(routed_bytes, texts.rows_at(starts[routed]), starts[routed + 1] - starts[routed])
        checked = np.zeros(len(texts), bool)
        checked[texts.rows_at(starts[sampled])] = True
        return Result(encoded.ids_by_text, routed_bytes, checked)

    def _windows(self, texts: Ragged, positions: list[int], size: int) -> list[int]:
        """Cuts that make a piece of about `size` bytes at each position, whose ids in the output can be checked."""
        found: list[int] = []
        if self.cuts is None or len(texts.values) <= _CHECKED_WHOLE:
            return found
        for position in positions:
            start, stop = texts.offsets[texts.rows_at(position) :][:2].tolist()
            found.append(self.cuts.before(texts.values.data, position, start))
            found.append(self.cuts.after(texts.values.data, position + size, stop))
        return found

    def _mismatches(
        self, texts: Ragged, ids: Ragged, limit: int, match_specials: bool, reference: Reference
    ) -> list[int]:
        # Where no cut was near, the start of the piece is encoded once more instead.
        if len(long := np.flatnonzero(texts.lengths > limit)):
            excerpts = Ragged.of_texts([str(texts[int(row)][: limit // 16].data, "utf-8", "ignore") for row in long])
            again = self._encode_pieces(excerpts, match_specials, reference, []).ids_by_text
            texts, ids = texts.replaced(long, excerpts), ids.replaced(long, again)
        return ids.differing(reference(texts))

    def _encode_pieces(self, texts: Ragged, match_specials: bool, reference: Reference, cuts: list[int]) -> _Pieces:
        found = [np.flatnonzero(texts.values == byte) for byte in self._routed_bytes]
        found.append(_occurrences(texts, self._doubtful[match_specials]))
        characters = self._notable.find(texts.values)
        found.append(characters.within(self._rule.routed).positions)
        doubts = np.sort(np.concatenate(found))
        pieces, starts, firsts = cut(texts, self.cuts, cuts + (self.cuts.around(texts, doubts) if self.cuts else []))
        routed = set((np.searchsorted(starts, doubts, "right") - 1).tolist())
        stand_ins: dict[int, str] = {}
        if self._nfc and len(changed := rows_outside_nfc(pieces, characters.within(self._rule.unsettled))):
            before = pieces.take(changed)
            after = in_nfc(before)
            stand_ins.update(zip(changed.tolist(), after.texts(), strict=True))
            # NFC can make or break an added token, which tokenizers may match before it.
            routed.update(changed[_counts(before, self._any_token) + _counts(after, self._any_token) > 0].tolist())
        stand_ins |= dict.fromkeys(routed, "")
        rows, routed_rows = (np.array(sorted(chosen), np.int64) for chosen in (stand_ins, routed))
        ids = self._giga.encode(pieces.replaced(rows, Ragged.of_texts([stand_ins[row] for row in rows.tolist()])))
        if routed:
            try:
                ids = ids.replaced(routed_rows, reference(pieces.take(routed_rows)))
            except RowError as failure:
                raise RowError(int(texts.rows_at(starts[routed_rows[failure.row]])), failure.error) from None
        return _Pieces(pieces, ids, starts, firsts, routed_rows)


def _counts(texts: Ragged, pattern: str) -> Indexes:
    counts = np.from_dlpack(pc.count_substring_regex(texts.strings(), pattern)) if pattern else np.zeros(len(texts))
    return counts.astype(np.int64)


def _occurrences(texts: Ragged, pattern: str) -> Indexes:
    """The first and last byte of each match."""
    found: list[int] = []
    for row in np.flatnonzero(_counts(texts, pattern)).tolist() if pattern else ():
        for match in re.compile(pattern.encode()).finditer(texts.values.data, *texts.offsets[row : row + 2].tolist()):
            found += [match.start(), match.end() - 1]
    return np.array(found, np.int64)


_paths: weakref.WeakKeyDictionary[Model, FastPath | None] = weakref.WeakKeyDictionary()
_building = threading.Lock()
os.register_at_fork(before=_building.acquire, after_in_parent=_building.release, after_in_child=_building.release)


def fast_path(model: Model) -> FastPath | None:
    """The model's fast path if it can have one, built at first use."""
    if not isinstance(model, HuggingFaceModel):
        return None
    with _building:
        if model not in _paths:
            try:
                _paths[model] = FastPath(model)
            except ValueError as reason:
                log.debug("gigatoken cannot run this tokenizer: %s", reason)
                _paths[model] = None
        return _paths[model]
