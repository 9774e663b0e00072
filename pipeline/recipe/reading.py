"""The rows of a recipe, for those who read them. Nothing here changes a recipe; some of it fills a cache."""

import math
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from databundle.arrays.batch import Batch, Counts
from databundle.arrays.spill import spill
from databundle.base.settings import cache_folder
from databundle.recipe.moves import Packing, Sharding
from databundle.recipe.partition import hold
from databundle.recipe.planner import Planner
from databundle.recipe.recipe import Recipe
from databundle.recipe.routes import Route
from databundle.recipe.scans import Scanning
from databundle.recipe.steps import Move, Stage, repaired_by


def route_of(
    recipe: Recipe, workers: int | None = None, repaired: frozenset[str] | None = None, *, cached: bool = True
) -> Route:
    """A route that is ready to run. The recipe's Scans are decided first, once, in a scratch folder."""
    planner = Planner(may_use_cache=lambda _: cached)
    route = planner.route(recipe, repaired)
    for survey, decision in planner.decisions.items():
        if not decision.is_taken:
            folder = tempfile.mkdtemp(prefix="scan-", dir=cache_folder())
            weakref.finalize(decision.owner, shutil.rmtree, folder, ignore_errors=True)
            decision.take(folder, workers, store=False)
            survey.decision = decision
    return route


def ready_batches(recipe: Recipe) -> list[Batch] | None:
    """The batches, if there is nothing left to read or run."""
    return recipe.cache.batches if recipe.cache.serves(repaired_by(recipe.steps)) else recipe.source_batches()


def batches(recipe: Recipe, workers: int | None = None) -> Iterator[Batch]:
    """Every row, in order."""
    ready = ready_batches(recipe)
    yield from _checked(recipe, route_of(recipe, workers).batches(workers)) if ready is None else ready


def check_counts(recipe: Recipe, counts: Counts) -> None:
    """Let each step see the counts of the whole input."""
    for each in recipe.lineage():
        if each.last_step and each.before:
            each.last_step.check_counts(counts, partial(_sample, each.before))


def _sample(recipe: Recipe) -> Iterator[Batch]:
    yield from first_rows(recipe, 64)
    yield from recipe.origin.sample() if recipe.origin.sample else ()


def _checked(recipe: Recipe, all_batches: Iterable[Batch]) -> Iterator[Batch]:
    counts: Counts = Counter()
    for batch in all_batches:
        counts.update(batch.counts)
        yield batch
    check_counts(recipe, counts)


def kept_batches(recipe: Recipe) -> list[Batch]:
    """Every row, computed once and kept beside the recipe."""
    if (ready := ready_batches(recipe)) is None:
        if (trunk := _trunk(recipe)) and any(step.describe() is None for step in trunk.steps):
            _keep(trunk, repaired_by(recipe.steps))  # A user's function runs once, however many sides are read.
        ready = _keep(recipe, repaired_by(recipe.steps))
    return ready


def keep_shared(recipes: Iterable[Recipe]) -> None:
    """Before the sides of a split are all read: read their source once."""
    unread = [recipe for recipe in recipes if ready_batches(recipe) is None]
    trunks = Counter((trunk, repaired_by(recipe.steps)) for recipe in unread if (trunk := _trunk(recipe)))
    for (trunk, repaired), users in trunks.items():
        if users > 1:
            _keep(trunk, repaired)


def _trunk(recipe: Recipe) -> Recipe | None:
    """The recipe before its first Move, unless a cache makes it needless."""
    trunk = None
    for each in recipe.lineage():
        if each.cache.batches is not None:
            break
        if _moves_rows(each):
            trunk = each.before
    return trunk


def _moves_rows(recipe: Recipe) -> bool:
    return isinstance(recipe.last_step, Move) and not isinstance(recipe.last_step, Sharding)


def is_unmoved(recipe: Recipe) -> bool:
    return not any(map(_moves_rows, recipe.lineage()))


def _keep(recipe: Recipe, repaired: frozenset[str]) -> list[Batch]:
    if recipe.cache.batches is None or not recipe.cache.serves(repaired):
        recipe.cache.batches = spill(_checked(recipe, route_of(recipe, repaired=repaired).batches()))
        recipe.cache.repaired = repaired
    return recipe.cache.batches


def bytes_to_read(recipe: Recipe) -> int:
    """The stored size of its source, and of all others that its Scans go over."""
    surveys = [step.survey for step in recipe.steps if isinstance(step, Scanning)]
    return max([recipe.stored_bytes, *(sum(each.stored_bytes for each in survey.inputs) for survey in surveys)])


def is_slow_to_start(recipe: Recipe) -> bool:
    return any(partition.slow_to_start for partition in recipe.partitions[:1])


def known_length(recipe: Recipe) -> int | None:
    """The number of rows, if it is known without reading."""
    return Planner().route(recipe).known_length()


def count_rows(recipe: Recipe) -> int:
    route = route_of(recipe)
    if route.packing:
        return sum(map(len, route.batches()))
    stages = route.all_stages
    # A repair decides whether a damaged record counts as a row.
    deciding = [n for n, stage in enumerate(stages, 1) if stage.drops_rows or stage.repairs or stage is route.side]
    shortened = replace(route.as_pass(), stages=stages[: max(deciding, default=0)])
    return sum(map(len, _checked(recipe, shortened.batches())))


def first_rows(recipe: Recipe, count: int, *, chunks: int | None = None, most_bytes: float = math.inf) -> list[Batch]:
    """The first rows of the source through the Stages alone, up to any Pack: a quick look at what the fields hold.

    It looks for them in so many `chunks` at most, and gives none rather than take over `most_bytes` through a Stage.
    """
    packs = [each.before for each in recipe.lineage() if isinstance(each.last_step, Packing) and each.before]
    lineage = list((packs[-1] if packs else recipe).lineage())
    repaired = repaired_by(recipe.steps)
    start = next((each for each in lineage if each.cache.serves(repaired) and is_unmoved(each)), lineage[-1])
    steps = [each.last_step for each in reversed(lineage[: lineage.index(start)])]
    partitions = start.partitions if start.cache.batches is None else hold(start.cache.batches)
    rows: list[Batch] = []
    for chunk in islice(chain.from_iterable(partition.chunks() for partition in partitions), chunks):
        rows += filter(None, [Batch(chunk.read().rows[: count - sum(map(len, rows))])])
        if sum(map(len, rows)) == count:
            break
    stages = tuple(step for step in steps if isinstance(step, Stage))
    if stages and sum(batch[name].nbytes for batch in rows for name in batch.fields) > most_bytes:
        return []
    return list(filter(None, Route(hold(rows), count, repaired, stages).batches(1)))
