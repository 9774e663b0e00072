"""The Moves: split, deal, shuffle, pack and shard."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from databundle.arrays.batch import DOCUMENT_LENGTHS
from databundle.arrays.schema import FOLLOWING, IDS, Field, Parallel, Schema
from databundle.layout import plan
from databundle.layout.spans import Spans
from databundle.recipe.steps import Description, Move

MOVES = ("Deal", "Side", "Shuffle", "Pack")  # As their descriptions name them, in the order that a run can fuse.


@dataclass(frozen=True)
class Side(Move):
    """Keeps the rows that have this number in the hidden column SIDE."""

    side: int
    sides: tuple[int, ...]  # All those that the split made.
    split: object  # What the sides of one split have in common.

    def plan(self, blocks: Iterable[Spans]) -> Iterable[Spans]:
        return (block.compress(block["side"] == self.side) for block in blocks)

    def describe(self) -> Description:
        return {"pipe": "Side", "arguments": {"side": self.side}}


@dataclass(frozen=True)
class Dealing(Move):
    """Deals the rows in turn into several hands, which then follow each other."""

    hands: int

    def plan(self, blocks: Iterable[Spans]) -> Iterable[Spans]:
        return plan.dealt(blocks, self.hands)

    def describe(self) -> Description:
        return {"pipe": "Deal", "arguments": {"hands": self.hands}}


@dataclass(frozen=True)
class Shuffling(Move):
    seed: int

    def plan(self, blocks: Iterable[Spans]) -> Iterable[Spans]:
        return plan.shuffled(blocks, self.seed)

    def describe(self) -> Description:
        return {"pipe": "Shuffle", "arguments": {"seed": self.seed}}


@dataclass(frozen=True)
class Packing(Move):
    method: str  # "concat" or "best-fit"
    seq_length: int
    field: str
    pad_id: int
    followers: dict[str, Parallel]
    of_conversations: bool = False

    def plan(self, blocks: Iterable[Spans]) -> Iterable[Spans]:
        return plan.packed(blocks, self.method, self.seq_length)

    def schema_after(self, schema: Schema) -> Schema:
        ids = replace(schema[self.field], kind=IDS, parallel=None, pad=self.pad_id)
        packed = {self.field: ids} | {
            name: replace(schema[name], kind=FOLLOWING, parallel=parallel, pad=parallel.fill)
            for name, parallel in self.followers.items()
        }
        rows = {name: replace(field, packed_length=self.seq_length) for name, field in packed.items()}
        return rows | {DOCUMENT_LENGTHS: Field()}

    def describe(self) -> Description:
        arguments = {"seq_length": self.seq_length, "method": self.method, "pad_token": self.pad_id}
        return {"pipe": "Pack", "arguments": {**arguments, "field_name": self.field}}


@dataclass(frozen=True)
class Sharding(Move):
    """Only a writer acts on it, after all the other steps."""

    size: int

    def describe(self) -> Description:
        return {"pipe": "Shard", "arguments": {"size": self.size}}
