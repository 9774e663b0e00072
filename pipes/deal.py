"""The order that Megatron-LM's --partitions gives."""

from dataclasses import replace

from databundle.pipes.pipe import Pipe, change_streams
from databundle.tables.bundle import DataBundle


class Deal(Pipe):
    """Deals the rows in turn into several hands, which then follow each other. Applying it twice deals once."""

    def __init__(self, hands: int) -> None:
        self._hands = hands

    def process(self, data_bundle: DataBundle) -> DataBundle:
        return change_streams(
            data_bundle,
            None,
            lambda stream: replace(stream, arrangement=replace(stream.arrangement, hands=self._hands)),
        )
