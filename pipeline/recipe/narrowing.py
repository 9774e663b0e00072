"""The same recipes over only some of their files."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from databundle.recipe.partition import Origin, Partition
from databundle.recipe.rebuilding import Rebuilding
from databundle.recipe.recipe import Recipe


def can_be_narrowed(recipe: Recipe) -> bool:
    """Whether its rows are still to be read from files that can be told apart."""
    return recipe.origin.partitions_of is not None


class Narrowing(Rebuilding):
    """`choose` names the files of an origin that stay, in order."""

    def __init__(self, choose: Callable[[Origin], Sequence[str]]) -> None:
        super().__init__()
        self._choose = choose
        self._sources: dict[int, tuple[tuple[Partition, ...], Origin]] = {}

    def _source(self, recipe: Recipe) -> tuple[tuple[Partition, ...], Origin]:
        if id(origin := recipe.origin) not in self._sources:
            names, files = self._choose(origin), {file.name: file for file in origin.files}
            narrowed = replace(origin, files=tuple(files[name] for name in names), formats=())
            assert origin.partitions_of
            self._sources[id(origin)] = origin.partitions_of(names), narrowed
        return self._sources[id(origin)]
