"""One pass over finished shards, in bounded memory, for all the figures of a report."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from databundle.analysis.measuring import unknown_id
from databundle.arrays.batch import Source
from databundle.arrays.ids import Ids, Offsets, offsets_of
from databundle.base.addresses import redact
from databundle.base.settings import batch_bytes
from databundle.layout.token_file import gather
from databundle.store.manifest import NO_PROMISES, KeyCounts, Promises
from databundle.tokenizers import TokenVocabulary
from databundle.tools.pair_checks import document_batches, locate_provenance
from databundle.tools.stored_run import StoredPair, StoredRun
from databundle.vocab.vocabulary import Vocabulary

SAMPLES = 6
OTHER_SOURCES = Source("(other sources)")

MOST_SOURCES = 100_000
_MOST_IDS = 1 << 24  # Higher ids are left out of the table of frequencies.

Totals = Counter[str]  # Its "tokens" never include padding.


class Excerpt(NamedTuple):
    """The start of a source document: its first sequence, or what packing left in one piece."""

    lot: float
    pair: StoredPair
    document: int
    start: int
    stop: int
    is_whole: bool
    source: Source
    line: int


class _Spans(NamedTuple):
    """Runs of ids, each from one source document: the columns of the provenance, and `start` in the .bin."""

    columns: dict[str, Ids]
    sources: list[Source]
    source_of: Offsets  # For each span, an index into `sources`.
    places: pa.RecordBatch | None = None


@dataclass
class Survey:
    """The figures of one key."""

    run: StoredRun
    key: str
    vocabulary: Vocabulary | None
    splits: defaultdict[str, Totals] = field(default_factory=lambda: defaultdict(Counter))
    sources: defaultdict[Source, Totals] = field(default_factory=lambda: defaultdict(Counter))
    lengths: Counter[int] = field(default_factory=Counter)  # How many documents have each length.
    frequencies: Offsets = field(default_factory=lambda: np.zeros(0, np.int64))  # By id.
    outside: int = 0  # How many ids are not in the vocabulary.
    excerpts: defaultdict[Source, list[Excerpt]] = field(default_factory=lambda: defaultdict(list))
    _unfinished_padding: int = 0

    @property
    def pairs(self) -> list[StoredPair]:
        return [pair for pair in self.run.pairs if pair.key == self.key]

    @property
    def total(self) -> Totals:
        return sum(self.splits.values(), Counter())

    @property
    def counts(self) -> KeyCounts | None:
        """What was dropped and changed in the whole run."""
        return self.run.manifest["counts"][self.key] if self.run.manifest else None

    @property
    def eod_id(self) -> int | None:
        if self.run.holds_text:
            return None
        promised = _promises(self.pairs[0])["eod_id"]
        if "train_on" in (self.run.described(self.key) or {}):  # The template ends a conversation.
            return promised
        return self.vocabulary.eod_id if promised is None and isinstance(self.vocabulary, TokenVocabulary) else promised

    @property
    def unknown_id(self) -> int | None:
        if isinstance(self.vocabulary, TokenVocabulary):
            return unknown_id(self.vocabulary.tokenizer)
        return None if self.vocabulary is None else self.vocabulary.unknown_idx

    @property
    def unused(self) -> float | None:
        """The share of the vocabulary that never occurs."""
        if self.vocabulary is None or len(self.vocabulary) > _MOST_IDS or self.run.holds_text:
            return None
        return 1 - int(np.count_nonzero(self.frequencies)) / len(self.vocabulary)

    def bytes_a_token(self, totals: Totals) -> float | None:
        """None where the text's size is unknown, or is that of more text than the tokens hold."""
        truncated = self.counts and self.counts["other"].get("documents truncated")
        known = totals["text_bytes"] and totals["measured_tokens"] and not (truncated or self.run.holds_text)
        return totals["text_bytes"] / totals["measured_tokens"] if known else None

    def length_at(self, share: float) -> int:
        """The length that this share of the documents does not exceed."""
        lengths = sorted(self.lengths)
        reached = np.cumsum([self.lengths[length] for length in lengths])
        return lengths[int(np.searchsorted(reached, share * reached[-1]))]

    def read(self, progress: Any) -> None:
        lots = np.random.default_rng(0)
        for pair in self.pairs:
            split, filled = self.splits[pair.split], 0
            for spans in self._spans(pair):
                totals = self._count_spans(pair, spans.columns)
                split.update({name: int(values.sum()) for name, values in totals.items()})
                self._add_to_sources(pair, spans, totals, lots.random(len(spans.source_of)))
                filled += (tokens := int(spans.columns["tokens"].sum()))
                progress.update(tokens)
            split.update(shards=1, padding=pair.dataset.num_tokens - filled)  # Packing pads between the spans.
            progress.update(pair.dataset.num_tokens - filled)

    def _spans(self, pair: StoredPair) -> Iterator[_Spans]:
        if not (self.run.manifest and pair.record):
            yield from _documents_as_spans(pair)
            return
        one_input = sum(len(reading["inputs"]) for reading in self.run.manifest["run"]["readings"]) == 1
        for rows, starts in locate_provenance(pair):
            names = ("document", "line", "offset", "tokens", "last", "text_bytes")
            columns = {name: np.asarray(rows[name]) for name in names} | {"start": starts}
            files, members = (rows[name].dictionary.to_pylist() for name in ("file", "member"))
            file, member = (rows[name].indices.to_numpy().astype(np.int64) for name in ("file", "member"))
            # Among several inputs, a member that is only one document counts towards its archive.
            member = np.where(one_input | (columns["line"] > 0), member, len(members))
            members.append("")
            codes, source_of = np.unique(file * len(members) + member, return_inverse=True)
            sources = [Source(files[code // len(members)], members[code % len(members)]) for code in codes.tolist()]
            yield _Spans(columns, sources, source_of, rows)

    def _count_spans(self, pair: StoredPair, columns: dict[str, Ids]) -> dict[str, Ids]:
        """Each span's part in the totals. The ids are read a batch at a time."""
        starts, lengths, last = columns["start"], columns["tokens"], columns["last"]
        unknown, padding, closed = found = np.zeros((3, len(starts)), np.int64)
        cuts = [0, *(np.flatnonzero(np.diff(starts // batch_bytes())) + 1).tolist(), len(starts)]
        for low, high in pairwise(cuts):
            part, origin = slice(low, high), int(starts[low])
            ids = pair.dataset.tokens(origin, int(starts[high - 1] + lengths[high - 1]))
            if lengths[part].sum() < len(ids):
                ids = gather(ids, starts[part] - origin, lengths[part])
            if len(ids):
                found[:, part] = self._count_ids(ids, offsets_of(lengths[part]), last[part], _promises(pair))
        self._count_lengths(columns["offset"] + lengths, padding, last)
        return {
            "documents": last,
            "tokens": lengths - padding,
            "padding": padding,
            "text_bytes": columns["text_bytes"],
            # A merge may bring ids whose text is of unknown size. Only a document's first span records it.
            "measured_tokens": (lengths - padding) * ((columns["text_bytes"] > 0) | (columns["offset"] > 0)),
            "unknown": unknown,
            "without_eod": last & (lengths > 0) & (closed == 0) & (self.eod_id is not None),
        }

    def _count_lengths(self, ends: Offsets, padding: Offsets, last: Ids) -> None:
        """Each sequence of a document has its own padding, and a document may begin in an earlier batch."""
        so_far = np.append(0, self._unfinished_padding + np.cumsum(padding)[last])
        self._unfinished_padding += int(padding.sum() - so_far[-1])
        lengths, documents = np.unique(ends[last] - np.diff(so_far), return_counts=True)
        self.lengths.update(dict(zip(lengths.tolist(), documents.tolist(), strict=True)))

    def _count_ids(self, ids: Ids, edges: Offsets, last: Ids, promises: Promises) -> tuple[Ids, Ids, Ids]:
        """For each span: its unknown tokens, its padding, and whether it ends in the EOD."""
        self._count_frequencies(ids)
        padding, pad_id, unknown_id = _padding(ids, edges, last, promises), promises["pad_id"], self.unknown_id
        if pad_id is not None and pad_id < len(self.frequencies):
            self.frequencies[pad_id] -= padding.sum()
        unknown = np.diff(np.searchsorted([] if unknown_id is None else np.flatnonzero(ids == unknown_id), edges))
        ends = edges[1:] - padding * (promises["pad_side"] == "right")
        return unknown - padding * (pad_id == unknown_id), padding, ids[ends - 1] == self.eod_id

    def _count_frequencies(self, all_ids: Ids) -> None:
        size = 2**63 - 1 if self.vocabulary is None else len(self.vocabulary)
        for start in range(0, len(all_ids), batch_bytes()):  # NumPy widens what it counts, and a document may be huge.
            ids = all_ids[start : start + batch_bytes()]
            if ids.min() < 0 or int(ids.max()) >= min(size, _MOST_IDS):
                self.outside += int(np.count_nonzero((ids < 0) | (ids >= size)))
                ids = ids[(ids >= 0) & (ids < min(size, _MOST_IDS))]
            found = np.bincount(ids, minlength=len(self.frequencies))
            found[: len(self.frequencies)] += self.frequencies
            self.frequencies = found

    def _add_to_sources(self, pair: StoredPair, spans: _Spans, totals: dict[str, Ids], lots: Ids) -> None:
        sums = {name: np.bincount(spans.source_of, values).astype(np.int64).tolist() for name, values in totals.items()}
        sources = []
        for number, source in enumerate(spans.sources):
            source = source if source in self.sources or len(self.sources) < MOST_SOURCES else OTHER_SOURCES
            self.sources[source].update({name: values[number] for name, values in sums.items()})
            sources.append(source)
        padding = totals["padding"] * (_promises(pair)["pad_side"] == "left")
        bare = spans.columns | {"start": spans.columns["start"] + padding, "tokens": totals["tokens"]}
        self._draw_excerpts(pair, spans._replace(columns=bare), sources, lots)

    def _draw_excerpts(self, pair: StoredPair, spans: _Spans, sources: list[Source], lots: Ids) -> None:
        """Each source keeps the documents that drew the lowest lots: several, unless there are sources enough."""
        columns, wanted = spans.columns, SAMPLES if len(self.sources) < SAMPLES else 1
        rows = np.flatnonzero((columns["offset"] == 0) & (columns["tokens"] > 0))
        rows = rows[np.lexsort((lots[rows], spans.source_of[rows]))]
        ranks = np.arange(len(rows)) - np.searchsorted(spans.source_of[rows], spans.source_of[rows])
        for row in rows[ranks < wanted].tolist():
            source = sources[spans.source_of[row]]
            held = self.excerpts[source]
            if len(held) < wanted or lots[row] < held[-1].lot:
                if spans.places is not None:
                    source = Source(*(spans.places[name][row].as_py() for name in Source._fields))
                document, start, tokens, line = (int(columns[n][row]) for n in ("document", "start", "tokens", "line"))
                whole = bool(columns["last"][row])
                held.append(Excerpt(lots[row], pair, document, start, start + tokens, whole, source, line))
                held[:] = sorted(held, key=lambda excerpt: excerpt.lot)[:wanted]


def _promises(pair: StoredPair) -> Promises:
    return pair.record["promises"] if pair.record else NO_PROMISES


def _padding(ids: Ids, edges: Offsets, last: Ids, promises: Promises) -> Offsets:
    """How many pad ids each sequence has on its padded side."""
    pad_id, lengths = promises["pad_id"], np.diff(edges)
    if pad_id is None or promises["packed_length"]:
        return np.zeros_like(lengths)
    real = np.concatenate([[-1], np.flatnonzero(ids != pad_id), [len(ids)]])
    # The pad id may also be the sequence's own first or last token, as GPT-2's EOD is.
    if promises["pad_side"] == "left":
        run = real[np.searchsorted(real, edges[:-1])] - edges[:-1]
        own = np.full(len(run), promises["head_ids"][:1] == [pad_id])
    else:
        run = edges[1:] - 1 - real[np.searchsorted(real, edges[1:]) - 1]
        own = np.where(
            last & (promises["eod_id"] is not None), promises["eod_id"] == pad_id, promises["tail_ids"][-1:] == [pad_id]
        )
    return np.asarray(np.maximum(np.minimum(run, lengths) - own, 0))


def _documents_as_spans(pair: StoredPair) -> Iterator[_Spans]:
    """With no provenance, the source is the pair itself."""
    for first, edges in document_batches(pair.dataset):
        zeros = np.zeros(len(edges) - 1, np.int64)
        columns = {"document": first + np.arange(len(zeros)), "start": edges[:-1], "tokens": np.diff(edges)}
        columns |= {"last": zeros == 0, "line": zeros, "offset": zeros, "text_bytes": zeros}
        yield _Spans(columns, [Source(redact(pair.address) + ".bin")], zeros)
