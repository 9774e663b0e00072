"""The adapter for gigatoken: flat text in and flat ids out, on the calling thread, in bounded memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from databundle.arrays.ids import id_dtype, offsets_of
from databundle.arrays.ragged import Indexes, Ragged
from databundle.base.memory import release_freed, used_bytes
from databundle.tokenizers import bits
from databundle.tokenizers.cutting import Component
from databundle.tokenizers.huggingface import BYTE_LETTERS, HuggingFaceModel
from databundle.tokenizers.stand_ins import after_digits, digits_apart, lacking_bytes, with_bytes

# GPT-NeoX has added tokens for runs of spaces, and splitting text at them costs gigatoken more than all its other
# work. So each becomes this one character, and its id is put right afterwards. As it is white space but no space,
# GPT-2's pattern splits the text on either side of it as if the text ended or began there; and it never merges.
MARKER = "\v"

_CACHE_BYTES = 128 << 20  # How much the process may grow for each encoder before they all start afresh.
_JOBS_AHEAD = 2  # The growth of so many jobs to come counts too.
_JOBS_A_READING = 4  # While the limit is far off. Reading the size of the heap takes a tenth as long as a job.
_SMALL_BYTES = 1 << 16
_SMALL_TEXTS = 64


def has_flags(token: Component) -> bool:
    return any(token.get(flag) for flag in ("lstrip", "rstrip", "single_word"))


def _space_runs(model: HuggingFaceModel, tokens: Sequence[Component]) -> list[Component]:
    """The tokens for 2, 3, ... spaces, if the marker can stand for them and no other token can overlap them."""
    runs = [token for token in tokens if " " in token["content"] or MARKER in token["content"]]
    runs.sort(key=lambda token: token["content"])
    complete = [token["content"] for token in runs] == [" " * (count + 2) for count in range(len(runs))]
    plain = not any(has_flags(token) or token.get("special") for token in runs)
    alike = len({token.get("normalized") for token in runs}) == 1
    splitter = model.outline.get("pre_tokenizer") or {}
    gpt2 = splitter.get("type") == "ByteLevel" and splitter.get("use_regex", True) and not splitter["add_prefix_space"]
    if not (complete and plain and alike and gpt2) or model.outline["model"].get("ignore_merges"):
        return []
    never_merges = model.spellings.count(BYTE_LETTERS[ord(MARKER)]) == 1
    return runs if never_merges else []


class Gigatoken:
    """Raises ValueError if the library refuses the tokenizer. With `normalized`, texts must come in normalized."""

    def __init__(self, model: HuggingFaceModel, *, normalized: bool) -> None:
        # tokenizers numbers the added tokens itself, whatever the file says.
        tokens = [{**token, "id": model.added[token["content"]]} for token in model.outline.get("added_tokens") or []]
        self.space_runs = _space_runs(model, tokens)
        self.other_tokens = [token for token in tokens if token not in self.space_runs]
        if self.space_runs:
            self._marker_id = model.token_to_id(BYTE_LETTERS[ord(MARKER)])
            self._run_ids = np.array([0, 0, *(token["id"] for token in self.space_runs)], id_dtype(model.size))
        changes: dict[str, Any] = {"added_tokens": self.other_tokens, "truncation": None, "padding": None}
        remaining = after_digits(model.outline.get("pre_tokenizer"))
        self.splits_digits = remaining is not None
        if self.splits_digits:
            changes["pre_tokenizer"] = remaining
        source = model.source_with({**changes, "normalizer": None} if normalized else changes)
        self._source = with_bytes(source, lacking_bytes(model), model.size)
        self._dtype = id_dtype(model.size)
        # An encoder serves one thread at a time. A list's pop and append need no lock that a fork could copy.
        self._idle = [self._new_encoder()]
        self._measured: set[int] = set()  # The encoders that have had a large job.
        self._memory_before = self._jobs_since = 0
        self._has_room = False

    def _new_encoder(self) -> Any:
        import gigatoken

        try:
            return gigatoken.Tokenizer.from_json(self._source)
        except Exception as error:
            raise ValueError(str(error)) from None

    def encode(self, texts: Ragged) -> Ragged:
        if self.splits_digits:
            pieces, firsts = digits_apart(texts)
            ids = self._encode(pieces)
            return Ragged(ids.values, ids.offsets[firsts])
        if not self.space_runs:
            return self._encode(texts)
        marked, run_places, run_lengths = _mark_space_runs(texts, len(self._run_ids) - 1)
        ids = self._encode(marked)
        markers = bits.places_of(bits.where(ids.values, lambda block: block == self._marker_id))
        if len(markers) > len(run_places):  # The text has this character of its own.
            markers = markers[np.searchsorted(np.flatnonzero(marked.values == ord(MARKER)), run_places)]
        ids.values[markers] = self._run_ids.take(run_lengths)
        return ids

    def _encode(self, texts: Ragged) -> Ragged:
        idle = self._idle
        try:
            encoder = idle.pop()
        except IndexError:
            encoder = self._new_encoder()
        if len(texts) <= _SMALL_TEXTS and len(texts.values) <= _SMALL_BYTES:  # Not worth importing awkward.
            rows = [encoder.encode(texts[row].tobytes()) for row in range(len(texts))]
            ids = Ragged(np.concatenate([np.zeros(0, np.uint32), *rows]), offsets_of(list(map(len, rows))))
        else:
            ids = _encode_buffers(encoder, texts)
        if idle is self._idle and len(texts.values) > _SMALL_BYTES and self._has_grown(encoder):
            self._idle, self._measured = [], set()
        if idle is self._idle:
            idle.append(encoder)
        else:
            del encoder
            idle.clear()
            release_freed()
        return Ragged(ids.values.astype(self._dtype), ids.offsets)

    def _has_grown(self, encoder: Any) -> bool:
        """An encoder remembers every word it has seen, and can neither be capped nor asked for its size."""
        is_first = id(encoder) not in self._measured  # That job sets up tables that a new encoder would need as well.
        self._measured.add(id(encoder))
        self._jobs_since = 0 if is_first else self._jobs_since + 1
        if self._has_room and not is_first and self._jobs_since % _JOBS_A_READING:
            return False
        memory, limit = used_bytes(), _CACHE_BYTES * max(len(self._measured), 1)
        self._memory_before = memory if is_first else min(memory, self._memory_before)
        growth = memory - self._memory_before
        rate = growth / max(self._jobs_since, 1)
        self._has_room = not is_first and growth + 4 * _JOBS_A_READING * rate < limit
        # A cache that grows fast saves little, so it goes before it doubles its table once more.
        return growth + _JOBS_AHEAD * rate > limit


def _encode_buffers(encoder: Any, texts: Ragged) -> Ragged:
    import awkward as ak

    characters = ak.contents.NumpyArray(texts.values, parameters={"__array__": "char"})
    strings = ak.contents.ListOffsetArray(
        ak.index.Index64(texts.offsets), characters, parameters={"__array__": "string"}
    )
    # Its own thread pool would overrun --workers, and hang in a forked child.
    layout = encoder.encode_batch(ak.Array(strings), parallel=False).layout
    return Ragged(layout.content.data, layout.offsets.data.astype(np.int64, copy=False))


def _mark_space_runs(texts: Ragged, longest: int) -> tuple[Ragged, Indexes, Indexes]:
    """The texts with a marker for each token of spaces, where those markers are, and the lengths of the tokens."""
    spaces = bits.where(texts.values, lambda block: block == ord(" "))
    dropped = spaces & bits.shifted(spaces)  # Whether a byte and the one before it are spaces of one text.
    bits.clear(dropped, texts.offsets)
    edges = bits.places_of(dropped ^ bits.shifted(dropped)) - 1
    if not len(edges):
        return texts, edges, edges
    starts, lengths = edges[::2], edges[1::2] - edges[::2] + 1
    if len(long := np.flatnonzero(lengths > longest)):
        # A longer run is several tokens, and a single space left at its end is none.
        counts = (lengths[long] - 1) // longest
        runs = np.repeat(long, counts)
        skipped = (np.arange(len(runs)) + 1 - np.repeat(offsets_of(counts)[:-1], counts)) * longest
        bits.clear(dropped, starts[runs] + skipped)
        more = lengths[runs] - skipped > 1
        runs, skipped = runs[more], skipped[more]
        starts = np.insert(starts, runs + 1, starts[runs] + skipped)
        lengths = np.minimum(np.insert(lengths, runs + 1, lengths[runs] - skipped), longest)
    values = bits.selected(texts.values, ~dropped)
    removed = offsets_of(lengths - 1)
    places = starts - removed[:-1]
    values[places] = ord(MARKER)
    return Ragged(values, texts.offsets - removed[np.searchsorted(starts, texts.offsets)]), places, lengths
