"""Gives each item of forked work random numbers of its own, which follow from the caller's seed alone."""

import pickle
import random
import sys
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import xxhash


class _Generator(NamedTuple):
    state: Callable[[], Any]
    seed: Callable[[int], Any]
    draw: Callable[[], Any]

    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(pickle.dumps(self.state()))


def _global_generators() -> dict[str, _Generator]:
    """A library that is first imported in a worker seeds itself there."""
    found = {"random": _Generator(random.getstate, random.seed, random.random)}
    if numpy := sys.modules.get("numpy.random"):
        found["numpy"] = _Generator(
            lambda: numpy.get_state(legacy=False), lambda seed: numpy.seed(divmod(seed, 2**32)), numpy.random
        )
    if torch := sys.modules.get("torch"):
        cpu = torch.default_generator
        found["torch"] = _Generator(
            lambda: cpu.get_state().numpy(), cpu.manual_seed, lambda: torch.rand(1, device="cpu")
        )
    return found


class Seeds:
    """Made before the fork. A seed goes with the item, as it is chance which worker gets that."""

    _open: ClassVar[int] = 0  # Maps that run side by side start from the same state, and must differ too.

    def __init__(self) -> None:
        Seeds._open += 1
        self._generators = _global_generators()
        self._starts = {name: each.digest() + b"%d" % Seeds._open for name, each in self._generators.items()}
        self.used: set[str] = set()

    def call(self, function: Callable[[Any], Any], item: Any, number: int) -> tuple[Any, list[str]]:
        """In the worker: the result, and the generators that were drawn from."""
        for name, generator in self._generators.items():
            generator.seed(xxhash.xxh3_64_intdigest(self._starts[name], number))
        before = {name: generator.digest() for name, generator in self._generators.items()}
        result = function(item)
        return result, [name for name, generator in self._generators.items() if generator.digest() != before[name]]

    def close(self) -> None:
        """Move on the caller's generators that the workers used, or the next map would repeat this one."""
        Seeds._open -= 1
        for name in list(self.used):
            self._generators[name].draw()
