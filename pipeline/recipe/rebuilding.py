"""The same recipes with other steps or sources."""

from collections.abc import Sequence
from dataclasses import replace

from databundle.recipe.partition import Origin, Partition
from databundle.recipe.recipe import Cache, Recipe
from databundle.recipe.scans import Scanning, Survey
from databundle.recipe.steps import Description, Step


class Rebuilding:
    """What recipes share, their results share too."""

    def __init__(self) -> None:
        self._recipes: dict[Recipe, Recipe] = {}
        self.surveys: dict[Survey, Survey] = {}  # What each has become.

    def __call__(self, recipe: Recipe) -> Recipe:
        if recipe not in self._recipes:
            step = recipe.last_step and self._step(recipe.last_step)
            partitions, origin = self._source(recipe)
            before = recipe.before and self(recipe.before)
            self._recipes[recipe] = Recipe(partitions, recipe.schema, origin, step, before, Cache())
        return self._recipes[recipe]

    def _step(self, step: Step) -> Step:
        if not isinstance(step, Scanning):
            return step
        if (survey := step.survey) not in self.surveys:
            self.surveys[survey] = replace(survey, inputs=tuple(map(self, survey.inputs)), decision=None)
        return Scanning(self.surveys[survey], step.index)

    def _source(self, recipe: Recipe) -> tuple[tuple[Partition, ...], Origin]:
        return recipe.partitions, recipe.origin


class Continuing(Rebuilding):
    """Each step chooses what it left open as the steps of earlier work did."""

    def __init__(self, earlier: Sequence[Description]) -> None:
        super().__init__()
        self._earlier = earlier

    def _step(self, step: Step) -> Step:
        return super()._step(step).continuing(self._earlier)
