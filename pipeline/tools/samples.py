"""Samples from shards, in the form that a causal model of transformers takes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt

from databundle.arrays.ids import Offsets, offsets_of
from databundle.arrays.padding import automatic_backend, convert
from databundle.arrays.schema import NOT_LEARNED
from databundle.base.addresses import redact
from databundle.base.errors import InputError, UsageError
from databundle.tables.collator import Collator
from databundle.tools.sources import Mix, Prefixes, Stream, open_sources, pairs_of, require_same_ids
from databundle.tools.stored_run import StoredPair, StoredRun

Sample = dict[str, npt.NDArray[np.int64]]


class TokenSamples:
    """A map-style dataset of dicts: `input_ids`, unshifted `labels` and `position_ids`, int64 and `seq_length` long.

    A packed run gives its rows, and needs no `seq_length`. Any other is cut every `seq_length` tokens, and its last
    sample is padded. Padding is not learned, nor is what the run's own `labels` or `loss_mask` leave out.

    Positions restart at each document, whose first token is not learned. With `separate_documents=False` a sample is
    one text, and has no `position_ids`. The other arguments are those of TokenWindows.
    """

    def __init__(
        self,
        prefixes: Prefixes,
        seq_length: int | None = None,
        *,
        seed: int | None = 0,
        split: str | None = None,
        separate_documents: bool = True,
    ) -> None:
        sources = open_sources(prefixes)
        require_same_ids([_ids_of(run) for runs in sources for run in runs], split)
        self._sources = [_Source(runs, split) for runs in sources]
        self.seq_length = _sample_length(self._sources, seq_length)
        self._mix = Mix(prefixes, [source.count(self.seq_length) for source in self._sources])
        self.seed = seed
        self.separate_documents = separate_documents

    def __len__(self) -> int:
        return self._mix.length

    def __getitem__(self, index: int) -> Sample:
        number, sample = self._mix.at(index, self.seed)
        source, start = self._sources[number], sample * self.seq_length
        stop = min(start + self.seq_length, source.ids.num_tokens)
        lengths = source.document_lengths(start, stop)
        starts = offsets_of(lengths)
        ids, labels = np.zeros(self.seq_length, np.int64), np.full(self.seq_length, NOT_LEARNED, np.int64)
        ids[: stop - start] = source.ids.tokens(start, stop)
        filled = int(starts[-1])
        labels[:filled] = source.labels(ids[:filled], start)
        if not self.separate_documents:
            return {"input_ids": ids, "labels": labels}
        labels[starts[starts < filled]] = NOT_LEARNED
        positions = np.arange(self.seq_length) - np.repeat(starts, np.append(lengths, self.seq_length - filled))
        return {"input_ids": ids, "labels": labels, "position_ids": positions}

    def collate(self, samples: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
        """A batch for `model(**batch)`: tensors if torch has been imported, else arrays.

        transformers lets documents see each other if there is an attention mask or a cache, and under flash attention
        if a batch of several rows lacks `cu_seq_lens_q` and its like.
        """
        rows, backend = list(samples), automatic_backend()
        batch: dict[str, Any] = Collator(backend)(rows)
        if not self.separate_documents:
            return batch
        if "position_ids" not in batch:
            raise UsageError(
                "These samples have lost their position_ids, which the Trainer removes if the model takes none. "
                "Such a model cannot keep documents apart: pass separate_documents=False."
            )
        positions = np.concatenate([row["position_ids"] for row in rows])
        edges = convert(np.append(np.flatnonzero(positions == 0), len(positions)), "int32", backend)
        longest = int(positions.max()) + 1
        batch |= {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": longest, "max_length_k": longest}
        return batch | {"use_cache": False}

    @property
    def fingerprint(self) -> str:
        """It changes with the data, the weights, the length and the seed, but not when a run is moved."""
        streams = [stream for source in self._sources for stream in (source.ids, *source.followers.values())]
        return self._mix.fingerprint(streams, "samples", self.seq_length, self.seed)


class _Source:
    """Runs that are read one after another: their ids, what is learned of them, and where their documents lie."""

    def __init__(self, runs: Sequence[StoredRun], split: str | None) -> None:
        keys = [_keys_of(run) for run in runs]
        kinds = {
            (frozenset(named), _row_length(pair))
            for run, named in zip(runs, keys, strict=True)
            for pair in pairs_of(run, named["input_ids"], split)
        }
        if len(kinds) > 1:
            raise UsageError("The runs of a list must be packed and labelled alike. Give a dict of weights instead.")
        self.followers = {
            name: Stream([p for run, named in zip(runs, keys, strict=True) for p in pairs_of(run, named[name], split)])
            for name in keys[0]
        }
        self.ids = self.followers.pop("input_ids")
        self.row_length = _row_length(self.ids.pairs[0])
        self._rows = [_PackedRows(pair) for pair in self.ids.pairs if self.row_length]

    def count(self, seq_length: int) -> int:
        if self.ids.num_tokens < 2:
            raise InputError(f"{self.ids.name} has too few tokens to learn from. Leave it out.")
        return -(-(self.ids.num_tokens - 1) // seq_length)  # A last token on its own would make a loss of NaN.

    def labels(self, ids: npt.NDArray[np.int64], start: int) -> npt.NDArray[np.int64]:
        stored = {name: stream.tokens(start, start + len(ids)) for name, stream in self.followers.items()}
        return np.where(stored.get("loss_mask", True), stored.get("labels", ids), NOT_LEARNED)

    def document_lengths(self, start: int, stop: int) -> Offsets:
        """Of the parts of documents in a sample. Padding comes after them."""
        lengths = []
        for number, begin, end in self.ids.pieces(start, stop):
            if self.row_length:
                lengths.append(self._rows[number].document_lengths(begin // self.row_length))
            else:
                shard = self.ids.pairs[number].dataset
                edges = shard.document_starts(np.arange(shard.document_at(begin), shard.document_at(end - 1) + 2))
                lengths.append(np.diff(edges.clip(begin, end)))
        return np.concatenate(lengths, dtype=np.int64)


class _PackedRows:
    """From the provenance, as the ids cannot tell: a piece of a long document has no EOD, and the pad may be one."""

    def __init__(self, pair: StoredPair) -> None:
        counts, lengths = np.zeros(pair.dataset.num_documents, np.int64), []
        for pieces in pair.provenance():
            np.add.at(counts, pieces["document"].to_numpy(), 1)
            lengths.append(pieces["tokens"].to_numpy().astype(np.int32))
        self._firsts, self._lengths = offsets_of(counts), np.concatenate(lengths)

    def document_lengths(self, row: int) -> npt.NDArray[np.int32]:
        return self._lengths[self._firsts[row] : self._firsts[row + 1]]


def _ids_of(run: StoredRun) -> StoredRun:
    """Without the fields that follow the ids."""
    pairs = [pair for pair in run.pairs if "follows" not in (run.described(pair.key) or {})]
    if not pairs:
        raise UsageError(f"{redact(run.pairs[0].address)} holds no ids. Give its run's --output-prefix.")
    return replace(run, pairs=pairs)


def _keys_of(run: StoredRun) -> dict[str, str]:
    """The keys that make a sample, by what each is to it."""
    keys = {"input_ids": _ids_of(run).only_key()}
    for pair in run.pairs:
        described = run.described(pair.key)
        if described and "follows" in described and described["field"] in ("labels", "loss_mask"):
            keys[described["field"]] = pair.key
    return keys


def _row_length(pair: StoredPair) -> int | None:
    if not pair.record:
        return None
    promises = pair.record["promises"]
    if not promises["packed_length"] and (promises["pad_id"] is not None or pair.record["padding"]):
        raise UsageError(
            f"{redact(pair.address)} has padding outside of packed rows, which would be learned. "
            "Write it again without --pad, and merge no packed runs with others."
        )
    return promises["packed_length"]


def _sample_length(sources: Sequence[_Source], asked: int | None) -> int:
    length = asked if asked is not None else next((each.row_length for each in sources if each.row_length), None)
    if length is None:
        raise UsageError(f"{sources[0].ids.name} is not packed, so give a seq_length.")
    if length < 2:
        raise UsageError(f"seq_length is {length}, but a sample needs at least 2 tokens.")
    for source in sources:
        if source.row_length not in (None, length):
            raise UsageError(
                f"The samples have {length} tokens, but the rows of {source.ids.name} have {source.row_length}. "
                f"Use seq_length={source.row_length}, or pack that run again."
            )
    return length
