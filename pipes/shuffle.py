"""Shuffle documents across the whole corpus."""

from databundle.pipes.pipe import Pipe, add_step
from databundle.recipe.moves import Shuffling
from databundle.tables.bundle import DataBundle


class Shuffle(Pipe):
    """Puts each split's rows in a random order that depends on the seed alone."""

    def __init__(self, seed: int = 0) -> None:
        self._seed = seed

    def process(self, data_bundle: DataBundle) -> DataBundle:
        return add_step(data_bundle, None, Shuffling(self._seed))
