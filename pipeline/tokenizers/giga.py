"""The adapter for gigatoken: flat text in and flat ids out, on the calling thread, in bounded memory."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from databundle.ids import Ids, id_dtype, offsets_of
from databundle.ragged import Indexes, Ragged
from databundle.tokenizers.cutting import Component
from databundle.tokenizers.huggingface import BYTE_LETTERS, HuggingFaceModel
from databundle.tokenizers.memory import private_bytes, release_freed

# GPT-NeoX has added tokens for runs of spaces, and splitting text at them costs gigatoken more than all its other
# work. So each becomes this one character, and its id is put right afterwards. As it is white space but no space,
# GPT-2's pattern splits the text on either side of it as if the text ended or began there; and it never merges.
MARKER = "\v"

_CACHE_BYTES = 112 << 20  # How much the process may grow for each encoder before they all start afresh.
_SMALL_BYTES = 1 << 16
_SMALL_TEXTS = 64


def has_flags(token: Component) -> bool:
    return any(token.get(flag) for flag in ("lstrip", "rstrip", "single_word"))


def _space_runs(definition: Component, tokens: Sequence[Component]) -> list[Component]:
    """The tokens for 2, 3, ... spaces, if the marker can stand for them and no other token can overlap them."""
    runs = [token for token in tokens if " " in token["content"] or MARKER in token["content"]]
    runs.sort(key=lambda token: token["content"])
    complete = [token["content"] for token in runs] == [" " * (count + 2) for count in range(len(runs))]
    plain = not any(has_flags(token) or token.get("special") for token in runs)
    alike = len({token.get("normalized") for token in runs}) == 1
    splitter = definition.get("pre_tokenizer") or {}
    gpt2 = splitter.get("type") == "ByteLevel" and splitter.get("use_regex", True) and not splitter["add_prefix_space"]
    return runs if complete and plain and alike and gpt2 and not definition["model"].get("ignore_merges") else []


class Gigatoken:
    """Raises ValueError if the library refuses the tokenizer. With `normalized`, texts must come in normalized."""

    def __init__(self, model: HuggingFaceModel, *, normalized: bool) -> None:
        definition = json.loads(model.source)
        # tokenizers numbers the added tokens itself, whatever the file says.
        tokens = [{**token, "id": model.added[token["content"]]} for token in definition.get("added_tokens") or []]
        self.space_runs = _space_runs(definition, tokens)
        self.other_tokens = [token for token in tokens if token not in self.space_runs]
        if self.space_runs:
            letter, merges = BYTE_LETTERS[ord(MARKER)], definition["model"]["merges"]
            definition["model"]["merges"] = [merge for merge in merges if letter not in "".join(merge)]
            self._marker_id = model.token_to_id(letter)
            self._run_ids = np.array([0, 0, *(token["id"] for token in self.space_runs)], id_dtype(model.size))
        definition |= {"added_tokens": self.other_tokens, "truncation": None, "padding": None}
        self._source = json.dumps({**definition, "normalizer": None} if normalized else definition)
        del definition
        self._dtype = id_dtype(model.size)
        # An encoder serves one thread at a time. A list's pop and append need no lock that a fork could copy.
        self._idle = [self._new_encoder()]
        self._encoders = 1
        self._memory_before: int | None = None

    def _new_encoder(self) -> Any:
        import gigatoken

        try:
            return gigatoken.Tokenizer.from_json(self._source)
        except Exception as error:
            raise ValueError(str(error)) from None

    def encode(self, texts: Ragged) -> Ragged:
        """If there are tokens for runs of spaces, the texts must not hold the marker."""
        if not self.space_runs:
            return self._encode(texts)
        marked, run_lengths = _mark_space_runs(texts, len(self._run_ids) - 1)
        ids = self._encode(marked)
        ids.values[np.flatnonzero(ids.values == self._marker_id)] = self._run_ids.take(run_lengths)
        return ids

    def _encode(self, texts: Ragged) -> Ragged:
        idle = self._idle
        try:
            encoder = idle.pop()
        except IndexError:
            encoder = self._new_encoder()
            self._encoders += 1
        if len(texts) <= _SMALL_TEXTS and len(texts.values) <= _SMALL_BYTES:  # Not worth importing awkward.
            rows = [encoder.encode(texts[row].tobytes()) for row in range(len(texts))]
            ids = Ragged(np.concatenate([np.zeros(0, np.uint32), *rows]), offsets_of(list(map(len, rows))))
        else:
            ids = _encode_buffers(encoder, texts)
        if idle is self._idle and len(texts.values) > _SMALL_BYTES and self._has_grown():
            self._idle, self._encoders, self._memory_before = [], 0, None
        if idle is self._idle:
            idle.append(encoder)
        else:  # Each thread frees its own, so the least that they then measure is without any old encoder.
            del encoder
            idle.clear()
            release_freed()
            self._has_grown()
        return Ragged(ids.values.astype(self._dtype), ids.offsets)

    def _has_grown(self) -> bool:
        """An encoder remembers every word it has seen, and can neither be capped nor asked for its size."""
        memory = private_bytes()
        self._memory_before = before = min(memory, self._memory_before or memory)
        return memory - before > _CACHE_BYTES * max(self._encoders, 2)


def _encode_buffers(encoder: Any, texts: Ragged) -> Ragged:
    import awkward as ak

    characters = ak.contents.NumpyArray(texts.values, parameters={"__array__": "char"})
    strings = ak.contents.ListOffsetArray(
        ak.index.Index64(texts.offsets), characters, parameters={"__array__": "string"}
    )
    # Its own thread pool would overrun --workers, and hang in a forked child.
    layout = encoder.encode_batch(ak.Array(strings), parallel=False).layout
    return Ragged(layout.content.data, layout.offsets.data.astype(np.int64, copy=False))


def _mark_space_runs(texts: Ragged, longest: int) -> tuple[Ragged, Indexes]:
    """The texts with a marker for each token of spaces, and the length of each such token."""
    # One bit a byte, which makes each of these passes eight times shorter.
    spaces = np.zeros(len(texts.values) // 64 + 1, "<u8")
    packed = np.packbits(texts.values == ord(" "), bitorder="little")
    spaces.view(np.uint8)[: len(packed)] = packed
    dropped = spaces & _shifted(spaces)  # Whether a byte and the one before it are spaces of one text.
    _clear(dropped, texts.offsets)
    edges = _set_bits(dropped ^ _shifted(dropped)) - 1
    if not len(edges):
        return texts, edges
    starts, lengths = edges[::2], edges[1::2] - edges[::2] + 1
    if len(long := np.flatnonzero(lengths > longest)):
        # A longer run is several tokens, and a single space left at its end is none.
        counts = (lengths[long] - 1) // longest
        runs = np.repeat(long, counts)
        skipped = (np.arange(len(runs)) + 1 - np.repeat(offsets_of(counts)[:-1], counts)) * longest
        _clear(dropped, starts[runs] + skipped)
        more = lengths[runs] - skipped > 1
        runs, skipped = runs[more], skipped[more]
        starts = np.insert(starts, runs + 1, starts[runs] + skipped)
        lengths = np.minimum(np.insert(lengths, runs + 1, lengths[runs] - skipped), longest)
    values = _selected(texts.values, ~dropped)
    removed = offsets_of(lengths - 1)
    values[starts - removed[:-1]] = ord(MARKER)
    return Ragged(values, texts.offsets - removed[np.searchsorted(starts, texts.offsets)]), lengths


def _shifted(bits: Ids) -> Ids:
    """Each bit moved one place on."""
    shifted = bits << np.uint64(1)
    shifted[1:] |= bits[:-1] >> np.uint64(63)
    return shifted


def _clear(bits: Ids, places: Indexes) -> None:
    np.bitwise_and.at(bits, places >> 6, ~(np.uint64(1) << (places & 63).astype(np.uint64)))


def _set_bits(bits: Ids) -> Indexes:
    filled = np.flatnonzero(bits.view(np.uint8) != 0)
    places = np.flatnonzero(np.unpackbits(bits.view(np.uint8).take(filled), bitorder="little").view(bool))
    return filled.take(places >> 3) << 3 | places & 7


def _selected(values: Ids, mask: Ids) -> Ids:
    """The values whose bits are set, which Arrow finds in under half the time that NumPy does."""
    data, bits = pa.py_buffer(values), pa.py_buffer(mask)
    array = pa.Array.from_buffers(pa.uint8(), len(values), [None, data])
    kept = array.filter(pa.Array.from_buffers(pa.bool_(), len(values), [None, bits]))
    return np.frombuffer(kept.buffers()[1], np.uint8, len(kept))
