"""Named splits and vocabularies."""

from typing import Any

from databundle.dataset import DataSet


class DataBundle:
    def __init__(self, vocabs: dict[str, Any] | None = None, datasets: dict[str, DataSet] | None = None) -> None:
        self.vocabs = vocabs or {}
        self.datasets = datasets or {}

    def __getitem__(self, name: str) -> DataSet:
        return self.datasets[name]
