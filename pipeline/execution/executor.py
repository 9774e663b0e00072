"""What all the places where work runs have in common."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import chain
from typing import Any, Generic, TypeVar

from databundle.base.storage import Porter

Task = TypeVar("Task")
Result = TypeVar("Result")
Weight = Callable[[Task], int]
Source = Callable[[Any], Iterable[Task]]  # The tasks for a small key, such as the chunks of a partition.


class Lane(Porter, ABC, Generic[Result]):
    """One stream of tasks, among several that share the workers. Each is for one thread."""

    @abstractmethod
    def results(self, keys: Iterable[Any], meanwhile: Callable[[], Any] | None = None) -> Generator[Result, None, None]:
        """Those of each key's tasks, in order. A result lasts only until the next is drawn."""

    def abandon(self) -> None:
        """End the work of all the lanes, from any thread."""


class Executor(ABC):
    @abstractmethod
    def map(
        self,
        function: Callable[[Task], Result],
        tasks: Iterable[Task],
        *,
        weight: Callable[[Task], int] | None = None,
        meanwhile: Callable[[], Any] | None = None,
    ) -> Generator[Result, None, None]:
        """The results, in order. A worker gets `function` once, however many tasks it does.

        Tasks are drawn only as far ahead as their `weight` in bytes allows, which by default is that of a batch.
        The caller runs `meanwhile` while the workers start.
        """

    @contextlib.contextmanager
    def lanes(
        self, function: Callable[[Task], Result], source: Source[Task], weight: Weight[Task], most: int
    ) -> Iterator[list[Lane[Result]]]:
        """Up to `most` lanes, for tasks that are costly to draw. Here there is one, and the caller draws them."""
        yield [_CallersLane(self, function, source, weight)]


class _CallersLane(Lane[Result]):
    def __init__(
        self, executor: Executor, function: Callable[[Any], Result], source: Source[Any], weight: Weight[Any]
    ) -> None:
        self._executor = executor
        self._function = function
        self._source = source
        self._weight = weight

    def results(self, keys: Iterable[Any], meanwhile: Callable[[], Any] | None = None) -> Generator[Result, None, None]:
        tasks = chain.from_iterable(map(self._source, keys))
        return self._executor.map(self._function, tasks, weight=self._weight, meanwhile=meanwhile)
