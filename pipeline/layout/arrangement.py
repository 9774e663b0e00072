"""The steps that look across partitions. They are recorded here and carried out from a plan, in this order."""

from dataclasses import dataclass

from databundle.arrays.batch import HIDDEN

SIDE = HIDDEN + "side"  # int8: which of a Split's sides a row belongs to.
DOCUMENT_LENGTHS = "document_lengths"  # The field in which packed rows carry their boundaries.


@dataclass(frozen=True)
class Packing:
    method: str  # "concat" or "best-fit"
    seq_length: int
    field: str
    pad_id: int


@dataclass(frozen=True)
class Arrangement:
    hands: int | None = None  # Rows are dealt in turn into this many hands, which then follow each other.
    side: int | None = None
    shuffle_seed: int | None = None
    packing: Packing | None = None
    shard_size: int | None = None

    @property
    def moves_rows(self) -> bool:
        return any(step is not None for step in (self.hands, self.side, self.shuffle_seed, self.packing))
