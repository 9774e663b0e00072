"""What Score needs of a model, whichever library runs it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path


class Classifier(ABC):
    labels: Sequence[str]
    most_bytes: int  # It is given no more of a document's start than this.

    @abstractmethod
    def __init__(self, path: Path) -> None: ...

    @staticmethod
    @abstractmethod
    def files(path: Path) -> list[Path]:
        """All that decide its scores."""

    @abstractmethod
    def scores(self, texts: Iterable[str], label: str) -> list[float]:
        """Each depends on its own text alone."""
