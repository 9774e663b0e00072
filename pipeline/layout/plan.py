"""Split, shuffle, pack and shard as steps over blocks of spans, in bounded memory.

No step's result depends on how its input is cut into blocks, and each block holds whole rows.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import numpy.typing as npt

from databundle.arrays.ids import offsets_of
from databundle.arrays.spill import map_file, scratch_file
from databundle.layout.packing import best_fitted, concatenated
from databundle.layout.spans import SPAN, Opens, Spans, joined_spans, opens_sequence, row_starts

# Best-fit packing looks at this many documents at a time, so changing it changes the output.
WINDOW = 1 << 18
_SMALL_BLOCK = 1 << 15


def gathered(blocks: Iterable[Spans]) -> Iterator[Spans]:
    """Small blocks joined, as each block costs the same few calls whatever its size."""
    pending: list[Spans] = []
    room = _SMALL_BLOCK
    for block in filter(len, blocks):
        pending.append(block)
        if (room := room - len(block)) <= 0:
            yield joined_spans(pending)
            pending, room = [], _SMALL_BLOCK
    if pending:
        yield joined_spans(pending)


def kept(blocks: Iterable[Spans]) -> list[Spans]:
    """The blocks in a scratch file, for several plans to go over."""
    with scratch_file() as file:
        edges = offsets_of([file.write(block.view(np.uint8).data) // SPAN.itemsize for block in gathered(blocks)])
        return np.split(np.frombuffer(map_file(file), SPAN), edges[1:-1]) if edges[-1] else []


def sharded(blocks: Iterable[Spans], limit: int, max_sequences: int | None = None) -> Iterator[tuple[int, Spans]]:
    """Number each block with its shard. Only a document that is alone in its shard may exceed the limit."""
    number = tokens = sequences = 0
    for block in blocks:
        edges = np.append(row_starts(block), len(block))
        tokens_at, sequences_at = offsets_of(block["length"])[edges], offsets_of(opens_sequence(block))[edges]
        first, count = 0, len(edges) - 1
        while first < count:
            fitting = _last_at_most(tokens_at, tokens_at[first] + limit - tokens)
            if max_sequences is not None:
                fitting = min(fitting, _last_at_most(sequences_at, sequences_at[first] + max_sequences - sequences))
            stop = max(first, fitting)
            if not tokens and tokens_at[stop] == tokens_at[first] and stop < count:
                stop += 1
            stop = _last_at_most(tokens_at, tokens_at[stop])  # Documents without tokens never begin a shard.
            if stop > first:
                yield number, block[edges[first] : edges[stop]]
            tokens += int(tokens_at[stop] - tokens_at[first])
            sequences += int(sequences_at[stop] - sequences_at[first])
            if stop < count:
                number, tokens, sequences = number + 1, 0, 0
            first = stop


def _last_at_most(values: npt.NDArray[np.int64], bound: int) -> int:
    return int(np.searchsorted(values, bound, side="right")) - 1


def packed(blocks: Iterable[Spans], method: str, seq_length: int) -> Iterator[Spans]:
    windows = _windows(map(_whole_documents, filter(len, blocks)))
    if method == "concat":
        return concatenated(windows, seq_length)
    return (best_fitted(window, seq_length) for window in windows)


def _whole_documents(block: Spans) -> Spans:
    """One span for each document with tokens; its sequences lie side by side in their file."""
    starts = row_starts(block)
    documents = block.take(starts)
    documents["length"] = np.add.reduceat(block["length"], starts)
    documents["id_sum"] = np.add.reduceat(block["id_sum"], starts, dtype=np.uint32)
    documents["last"] = True
    return documents.compress(documents["length"] > 0)


def _windows(blocks: Iterable[Spans]) -> Iterator[Spans]:
    pending: list[Spans] = []
    room = WINDOW
    for block in blocks:
        while len(block) >= room:
            yield joined_spans([*pending, block[:room]])
            pending, block, room = [], block[room:], WINDOW
        pending.append(block)
        room -= len(block)
    if room < WINDOW:
        yield joined_spans(pending)


def dealt(blocks: Iterable[Spans], hands: int) -> Iterator[Spans]:
    """Row `n` goes to hand `n % hands`, as with Megatron-LM's --partitions."""
    stretches, rows_before, written = [], 0, 0
    with scratch_file() as file:
        for block in filter(len, blocks):
            numbers = rows_before + np.cumsum(block["opens"] >= Opens.DOCUMENT)
            owners = (numbers - 1) % hands
            file.write(block[np.argsort(owners, kind="stable")].tobytes())
            stretches.append(written + offsets_of(np.bincount(owners, minlength=hands)))
            rows_before, written = int(numbers[-1]), written + len(block)
        if not written:
            return
        spans = np.frombuffer(map_file(file), SPAN)
    yield from (spans[edges[hand] : edges[hand + 1]] for hand in range(hands) for edges in stretches)


def shuffled(blocks: Iterable[Spans], seed: int) -> Iterator[Spans]:
    """Sort the rows by a random key: sorted runs go to a scratch file, and come back one range of keys at a time."""
    sizes, rows_before = [], 0
    with scratch_file() as file:
        for window in _windows(blocks):
            numbers = rows_before + np.cumsum(window["opens"] >= Opens.DOCUMENT)
            keys = random_keys(numbers, seed)
            order = np.argsort(keys, kind="stable")
            file.write(keys[order].data)
            file.write(window.take(order).view(np.uint8).data)
            sizes.append(len(window))
            rows_before = int(numbers[-1])
        if not sizes:
            return
        mapped = map_file(file)
    places = (offsets_of(sizes) * (8 + SPAN.itemsize)).tolist()
    runs = [
        (np.frombuffer(mapped, np.uint64, size, place), np.frombuffer(mapped, SPAN, size, place + 8 * size))
        for size, place in zip(sizes, places, strict=False)
    ]
    taken = [0] * len(runs)
    for bucket in range(1, len(runs) + 1):
        highest = np.uint64((bucket << 64) // len(runs) - 1)
        stops = [int(np.searchsorted(keys, highest, side="right")) for keys, _ in runs]
        cuts = [(keys[a:b], spans[a:b]) for (keys, spans), a, b in zip(runs, taken, stops, strict=True)]
        order = np.argsort(np.concatenate([keys for keys, _ in cuts]), kind="stable")
        yield joined_spans([spans for _, spans in cuts]).take(order)
        taken = stops


def random_keys(numbers: npt.NDArray[np.int64], seed: int) -> npt.NDArray[np.uint64]:
    """SplitMix64. Distinct numbers get distinct keys, and unlike NumPy's generators it is the same in every release."""
    return _mix(numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + _mix(np.array([seed % 2**64], np.uint64)))


def _mix(state: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
