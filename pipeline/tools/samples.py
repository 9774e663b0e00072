"""Samples from shards, in the form that a causal model of transformers takes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from databundle.arrays.ids import offsets_of
from databundle.arrays.padding import automatic_backend, convert
from databundle.arrays.schema import NOT_LEARNED
from databundle.base.errors import UsageError
from databundle.tables.collator import Collator
from databundle.tools.sample_source import SampleSource, ids_of
from databundle.tools.sources import Mix, Prefixes, contents_of, open_sources, require_same_ids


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
        require_same_ids([ids_of(run) for runs in sources for run in runs], split)
        self._sources = [SampleSource(runs, split) for runs in sources]
        self.seq_length = _sample_length(self._sources, seq_length)
        self._mix = Mix(prefixes, [source.count(self.seq_length) for source in self._sources])
        self._contents = contents_of(sources, split)
        self.seed = seed
        self.separate_documents = separate_documents

    def __len__(self) -> int:
        return self._mix.length

    def __getitem__(self, index: int) -> dict[str, npt.NDArray[np.int64]]:
        number, place = self._mix.at(index, self.seed)
        source = self._sources[number]
        ids, labels, lengths = source.sample(place, self.seq_length)
        padding = self.seq_length - len(ids)
        ids, labels = np.append(ids, np.full(padding, source.pad_id)), np.append(labels, np.full(padding, NOT_LEARNED))
        if not self.separate_documents:
            return {"input_ids": ids, "labels": labels}
        positions = np.arange(self.seq_length) - np.repeat(offsets_of(lengths), np.append(lengths, padding))
        labels[positions == 0] = NOT_LEARNED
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
        return self._mix.fingerprint(self._contents, "samples", self.seq_length, self.seed)


def _sample_length(sources: Sequence[SampleSource], asked: int | None) -> int:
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
