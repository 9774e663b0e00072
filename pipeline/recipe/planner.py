"""Turns recipes into routes. Stages are fused, and run ahead of a Move wherever the result is the same."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from databundle.recipe.moves import Packing, Sharding, Side
from databundle.recipe.partition import Partition, hold
from databundle.recipe.recipe import Recipe
from databundle.recipe.routes import OneSide, Route
from databundle.recipe.scans import Decision, Scanning, Survey
from databundle.recipe.steps import Move, Stage, repaired_by


class Planner:
    """Plans recipes that are carried out together, so that what they share is done and counted once.

    `together` is all those whose counts are added up; without it, each side of a split accounts only for itself.
    `may_use_cache` says whether the computed rows of a recipe may stand in for it.
    """

    def __init__(
        self, together: Iterable[Recipe] | None = None, may_use_cache: Callable[[Recipe], bool] = lambda _: True
    ) -> None:
        self._alone = together is None
        self._present: dict[object, set[int]] = defaultdict(set)
        for split, side in (taken for recipe in together or () for taken in recipe.sides):
            self._present[split].add(side)
        self._may_use_cache = may_use_cache
        self._sources: dict[Recipe, tuple[Partition, ...]] = {}
        self.decisions: dict[Survey, Decision] = {}  # They must be taken before the routes run, in this order.

    def route(self, recipe: Recipe, repaired: frozenset[str] | None = None) -> Route:
        """`repaired` has the fields whose lone surrogates are repaired, if more steps are to follow."""
        repaired = repaired_by(recipe.steps) if repaired is None else repaired
        pending: list[Recipe] = []
        route = Route(recipe.partitions, recipe.origin.max_errors, repaired)
        for each in recipe.lineage():
            if each.cache.serves(repaired) and self._may_use_cache(each):
                if each not in self._sources:
                    self._sources[each] = hold(each.cache.batches or ())
                route = replace(route, partitions=self._sources[each])
                break
            if isinstance(step := each.last_step, Scanning):
                route = self._decision(step.survey).route(step.index)
                break
            pending.append(each)
        for each in reversed(pending):
            route = self._extended(route, each)
        return route

    def _extended(self, route: Route, recipe: Recipe) -> Route:
        step = recipe.last_step
        if isinstance(step, Side):
            present = step.sides if self._alone else {*self._present[step.split], step.side}
            route = self._settled(route, recipe.before) if route.side or route.moves else route
            return replace(route, side=OneSide(step, frozenset(present)))
        if isinstance(step, Stage):
            # A stage that maps row to row does not care about their order.
            must_wait = route.packing or (route.moves and step.drops_rows)
            return (self._settled(route, recipe.before) if must_wait else route).then(step)
        if isinstance(step, Move) and not isinstance(step, Sharding):
            route = self._settled(route, recipe.before) if route.packing and isinstance(step, Packing) else route
            return replace(route, moves=(*route.moves, step))
        return route

    def _settled(self, route: Route, recipe: Recipe | None) -> Route:
        assert recipe
        settled = route.settled()
        return replace(settled, partitions=self._sources.setdefault(recipe, settled.partitions))

    def _decision(self, survey: Survey) -> Decision:
        if survey not in self.decisions:
            decision = survey.decision if self._alone else None
            if decision is None:
                routes = [self.route(each, repaired_by([*each.steps, survey.scan])) for each in survey.inputs]
                routes = [route.settled() if route.moves else route for route in routes]
                decision = Decision(survey.scan, routes, survey.key_sets)
            self.decisions[survey] = decision
        return self.decisions[survey]
