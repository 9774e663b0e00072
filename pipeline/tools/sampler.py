"""The order in which ranks take samples, from any point of a job."""

import numbers
import sys
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np

from databundle.base.errors import InputError, UsageError
from databundle.base.terminal import log
from databundle.tools.permutation import permuted

_VERSION = 1
_BLOCK = 1 << 14  # Indexes that are worked out together.
_LONGEST = 1 << 62  # Of the permutation.
_SUBJECTS = {"length": "length", "seed": "seed", "fingerprint": "fingerprint of the data, weights, length and seed"}


class ResumableSampler:
    """One rank's indexes into `length` samples, for a DataLoader. `length` may be the dataset itself.

    All ranks share one order: `epochs` permutations in a row (None: without end), which depend on `length` and `seed`
    alone. `seed=None` keeps the dataset's order. Ranks take its positions in turn from `start`, which is the number of
    samples that all of them together have trained on, or what `state` returned.

    So that all ranks have equally many batches, the `left_over` samples at the very end, fewer than `world_size`, are
    not given. `drop_last=False` gives them, for evaluation.
    """

    def __init__(
        self,
        length: int | Sized,
        *,
        rank: int = 0,
        world_size: int = 1,
        seed: int | None = 0,
        start: int | Mapping[str, Any] = 0,
        epochs: int | None = 1,
        drop_last: bool = True,
    ) -> None:
        self._length = whole_number("length", len(length) if isinstance(length, Sized) else length, 1, _LONGEST)
        self._fingerprint: str | None = getattr(length, "fingerprint", None)
        self._world_size = whole_number("world_size", world_size, 1)
        self._rank = whole_number("rank", rank, 0, self._world_size - 1)
        self._seed = checked_seed(seed)
        self._is_endless = epochs is None
        total = sys.maxsize if epochs is None else self._length * whole_number("epochs", epochs, 1)
        self.start = whole_number("start", self._resumed(start) if isinstance(start, Mapping) else start, 0)
        if self.start > total:
            raise UsageError(
                f"start is {self.start:,}, past the {total:,} samples of epochs={epochs}. "
                "It counts samples, not tokens; to train for longer, raise epochs."
            )
        self.left_over = (total - self.start) % self._world_size if drop_last and not self._is_endless else 0
        self._stop = total - self.left_over
        self._passes = 0

    @property
    def _positions(self) -> range:
        return range(self.start + self._rank, self._stop, self._world_size)

    def __len__(self) -> int:
        if self._is_endless:
            raise TypeError("A sampler with epochs=None has no length.")  # The error that frameworks expect.
        return len(self._positions)

    def __iter__(self) -> Iterator[int]:
        if self._passes == 1 and self._seed is not None and not self._rank:
            log.warning("This sampler gives the same order each time. For a new one each epoch, pass it epochs.")
        positions = self._positions
        while positions:
            epoch, first = divmod(positions[0], self._length)
            count = len(range(first, self._length, self._world_size)[: len(positions[:_BLOCK])])
            yield from permuted(first + np.arange(count) * self._world_size, self._length, self._seed, epoch).tolist()
            positions = positions[count:]
        self._passes += 1

    def state(self, trained: int) -> dict[str, Any]:
        """JSON values to save with a checkpoint. As a later `start`, they are refused if the order would differ.

        `trained` counts the samples of all ranks since the job began. The sampler cannot, as loaders read ahead.
        """
        trained = whole_number("trained", trained, 0)
        if not self.start <= trained <= self._stop or (
            trained < self._stop and (trained - self.start) % self._world_size
        ):
            raise UsageError(
                f"{self._world_size} ranks that began at sample {self.start:,} cannot have come to {trained:,}. "
                "Count from sampler.start, and add each batch's size times world_size."
            )
        return {"version": _VERSION, "trained": trained, **self._identity}

    @property
    def _identity(self) -> dict[str, Any]:
        return {"length": self._length, "seed": self._seed, "fingerprint": self._fingerprint}

    def _resumed(self, state: Mapping[str, Any]) -> Any:
        if state.get("version") != _VERSION or not {"trained", *_SUBJECTS} <= state.keys():
            raise InputError(
                "start is not what state() of this databundle returns. Give that, or the number of samples trained on."
            )
        for name, now in self._identity.items():
            if state[name] != now:
                raise UsageError(
                    f"The {_SUBJECTS[name]} was {state[name]} when the state was saved, and is now {now}, so samples "
                    "would be repeated and skipped. Set it up as before, or begin a new order with start=0."
                )
        return state["trained"]


def checked_seed(seed: int | None) -> int | None:
    return None if seed is None else whole_number("seed", seed, -(1 << 63), (1 << 64) - 1)


def whole_number(name: str, value: object, least: int, most: int = sys.maxsize) -> int:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        bounds = f"of at least {least}" if most == sys.maxsize else f"from {least} to {most}"
        raise UsageError(f"{name} must be an integer {bounds}, not {value!r}.")
    return int(value)
