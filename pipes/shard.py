"""Have the writer cut its output into several pairs."""

from databundle.base.quantities import parse_count
from databundle.pipes.pipe import Pipe, add_step
from databundle.recipe.moves import Sharding
from databundle.tables.bundle import DataBundle


class Shard(Pipe):
    """Shards hold at most `size` tokens, such as "100M", and end between documents. A longer one gets its own."""

    def __init__(self, size: int | str) -> None:
        self._size = parse_count(size, "--shard-size")

    def process(self, data_bundle: DataBundle) -> DataBundle:
        return add_step(data_bundle, None, Sharding(self._size))
