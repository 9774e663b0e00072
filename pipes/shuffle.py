"""Shuffle documents across the whole corpus."""

from databundle.pipes.pipe import Pipe, change_streams
from databundle.tables.bundle import DataBundle


class Shuffle(Pipe):
    """Puts each split's rows in a random order that depends on the seed alone."""

    def __init__(self, seed: int = 0) -> None:
        self._seed = seed

    def process(self, data_bundle: DataBundle) -> DataBundle:
        return change_streams(data_bundle, None, lambda stream: stream.arranged(shuffle_seed=self._seed))
