"""The order that Megatron-LM's --partitions gives."""

from databundle.pipes.pipe import Pipe, add_step
from databundle.recipe.moves import Dealing
from databundle.tables.bundle import DataBundle


class Deal(Pipe):
    """Deals the rows in turn into several hands, which then follow each other."""

    def __init__(self, hands: int) -> None:
        self._hands = hands

    def process(self, data_bundle: DataBundle) -> DataBundle:
        return add_step(data_bundle, None, Dealing(self._hands))
