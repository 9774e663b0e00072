"""What all the places where work runs have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")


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
