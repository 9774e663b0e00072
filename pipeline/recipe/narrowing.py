"""The same recipes over only some of their files."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from databundle.recipe.partition import Origin, Partition
from databundle.recipe.recipe import Cache, Recipe
from databundle.recipe.scans import Scanning, Survey


def can_be_narrowed(recipe: Recipe) -> bool:
    """Whether its rows are still to be read from files that can be told apart."""
    return recipe.origin.partitions_of is not None


class Narrowing:
    """`choose` names the files of an origin that stay, in order. What recipes share, their results share too."""

    def __init__(self, choose: Callable[[Origin], Sequence[str]]) -> None:
        self._choose = choose
        self._sources: dict[int, tuple[tuple[Partition, ...], Origin]] = {}
        self._recipes: dict[Recipe, Recipe] = {}
        self.surveys: dict[Survey, Survey] = {}  # What each has become.

    def __call__(self, recipe: Recipe) -> Recipe:
        if recipe not in self._recipes:
            step = recipe.last_step
            if isinstance(step, Scanning):
                step = Scanning(self._survey(step.survey), step.index)
            partitions, origin = self._source(recipe)
            before = recipe.before and self(recipe.before)
            self._recipes[recipe] = Recipe(partitions, recipe.schema, origin, step, before, Cache())
        return self._recipes[recipe]

    def _survey(self, survey: Survey) -> Survey:
        if survey not in self.surveys:
            self.surveys[survey] = replace(survey, inputs=tuple(map(self, survey.inputs)), decision=None)
        return self.surveys[survey]

    def _source(self, recipe: Recipe) -> tuple[tuple[Partition, ...], Origin]:
        if id(origin := recipe.origin) not in self._sources:
            names, files = self._choose(origin), {file.name: file for file in origin.files}
            narrowed = replace(origin, files=tuple(files[name] for name in names), formats=())
            assert origin.partitions_of
            self._sources[id(origin)] = origin.partitions_of(names), narrowed
        return self._sources[id(origin)]
