"""A recipe: a source of rows, and the steps that are to be done to them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

from databundle.arrays.batch import Batch
from databundle.arrays.boxing import Shelf
from databundle.arrays.schema import Field, Schema, rewritten, schema_of
from databundle.recipe.moves import Sharding, Side
from databundle.recipe.partition import HeldChunk, HeldPartition, Origin, Partition, hold
from databundle.recipe.steps import USER_FUNCTION, Description, Step


@dataclass
class Cache:
    """The rows of a recipe, once something has needed them all. It is no part of what the recipe is."""

    batches: list[Batch] | None = None
    repaired: frozenset[str] = frozenset()  # The fields whose lone surrogates were let through.

    def serves(self, repaired: frozenset[str]) -> bool:
        if self.batches is None:
            return False
        return repaired == self.repaired or (repaired > self.repaired and not any(each.bad for each in self.batches))

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, ()


@dataclass(frozen=True, eq=False)
class Recipe:
    """A value: each method gives a new one, so a failed operation leaves nothing half-done."""

    partitions: tuple[Partition, ...] = ()
    schema: Schema = field(default_factory=dict)  # After all the steps.
    origin: Origin = field(default_factory=Origin)
    last_step: Step | None = None
    before: Recipe | None = field(default=None, repr=False)  # The recipe without its last step.
    cache: Cache = field(default_factory=Cache, repr=False)

    @classmethod
    def of(cls, batches: Sequence[Batch]) -> Recipe:
        """A recipe over batches that are already in memory or mapped."""
        return cls(hold(batches), schema_of(batches[0].fields if batches else ()))

    def then(self, step: Step) -> Recipe:
        return Recipe(self.partitions, step.schema_after(self.schema), self.origin, step, self)

    def knowing(self, fields: Schema) -> Recipe:
        """The same rows, of which more is known."""
        return replace(self, schema={**self.schema, **fields})

    def lineage(self) -> Iterator[Recipe]:
        """This recipe, then each shorter one, down to the bare source."""
        recipe: Recipe | None = self
        while recipe:
            yield recipe
            recipe = recipe.before

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(each.last_step for each in self.lineage() if each.last_step)[::-1]

    def history(self) -> tuple[Description, ...]:
        """Descriptions of all the steps that have moved or changed the rows, or will."""
        pending = (step.describe() or USER_FUNCTION for step in self.steps if not isinstance(step, Sharding))
        return (*self.origin.applied, *pending)

    def fields(self) -> list[str]:
        return list(self.schema)

    @property
    def stored_bytes(self) -> int:
        return sum(partition.stored_bytes for partition in self.partitions)

    @property
    def shard_size(self) -> int | None:
        sizes = [step.size for step in self.steps if isinstance(step, Sharding)]
        return sizes[-1] if sizes else self.origin.shard_size

    @property
    def sides(self) -> tuple[tuple[object, int], ...]:
        """Each split that the rows have come through, and the side that they took."""
        return (*self.origin.sides, *((step.split, step.side) for step in self.steps if isinstance(step, Side)))

    @property
    def is_repeatable(self) -> bool:
        """Whether its description says all that decides its rows."""
        files_known = self.origin.arguments is not None and all(file.fingerprint for file in self.origin.files)
        return files_known and all(step.describe() is not None for step in self.steps)

    def source_batches(self) -> list[Batch] | None:
        """The batches, if the recipe is nothing but rows that are held."""
        if not all(isinstance(step, Sharding) for step in self.steps):
            return None
        if not all(isinstance(partition, HeldPartition) for partition in self.partitions):
            return None
        return [chunk.batch for part in self.partitions for chunk in part.chunks() if isinstance(chunk, HeldChunk)]

    def holding(self, batches: Iterable[Batch], names: Iterable[str], *shelves: Shelf) -> Recipe:
        """A new source, of rows that were made from this recipe's. It keeps their history and their schema."""
        origin = replace(
            self.origin,
            arguments=None,
            partitions_of=None,
            applied=self.history(),
            sides=self.sides,
            shard_size=self.shard_size,
            shelves=tuple(dict.fromkeys(shelf for shelf in (*self.origin.shelves, *shelves) if shelf.objects)),
        )
        return Recipe(hold(batches), {name: self.schema.get(name, Field()) for name in names}, origin)

    def noted(self) -> Recipe:
        """For a new source: record that the user's own code had a hand in its rows."""
        return replace(self, origin=replace(self.origin, applied=(*self.origin.applied, USER_FUNCTION)))

    def voiding(self, names: Iterable[str]) -> Recipe:
        """Forget what was promised of fields that are being rewritten."""
        return replace(self, schema=rewritten(self.schema, names))


@runtime_checkable
class HasRecipe(Protocol):
    """A DataSet, as the layers below it see one."""

    _recipe: Recipe


def recipe_of(dataset: HasRecipe) -> Recipe:
    return dataset._recipe


def set_recipe(dataset: HasRecipe, recipe: Recipe) -> None:
    dataset._recipe = recipe
