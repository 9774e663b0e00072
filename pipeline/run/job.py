"""Works out from a bundle what is to be written: the keys, the passes over the input, and their description."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from databundle.arrays.batch import Counts
from databundle.arrays.digests import digest
from databundle.arrays.schema import Field
from databundle.base.errors import UsageError
from databundle.formats.rows import RowWriter
from databundle.formats.writer import Writer
from databundle.recipe import reading
from databundle.recipe.partition import Origin
from databundle.recipe.passes import Pass
from databundle.recipe.planner import Planner
from databundle.recipe.recipe import Recipe, recipe_of
from databundle.recipe.routes import Route, by_reading, shared_pass
from databundle.recipe.scans import Decision, Scanning
from databundle.run.columns import describe_columns
from databundle.run.description import describe_reading
from databundle.run.flattening import Flatten
from databundle.run.keys import Fields, choose_fields, describe_keys, with_labels
from databundle.store.manifest import USUAL_FORMAT, Column, Key, Manifest, Promises, Run
from databundle.tables.bundle import DataBundle

_UNFIT_FOR_A_FILE_NAME = re.compile(r"[/\x00-\x1f]|^$")


@dataclass(frozen=True)
class SharedPass:
    """One pass over some input, for one split or for the sides of a Split."""

    flattened: Pass  # It ends in Flatten.
    routes: dict[str, Route]
    splits: dict[str, Recipe]

    @classmethod
    def of(cls, routes: dict[str, Route], recipes: Mapping[str, Recipe], keys: Sequence[Key]) -> "SharedPass":
        def flattened(name: str, route: Route) -> Route:
            side = route.side.move.side if route.side else None
            return route.then(Flatten(keys, recipes[name].schema, side, before_pack=bool(route.packing)))

        name, first = next(iter(routes.items()))
        alike = all(
            not route.branch and recipes[other].schema == recipes[name].schema for other, route in routes.items()
        )
        if first.side and alike and len(routes) == len(first.side.move.sides):  # The plan alone divides the rows.
            ends = [flattened(name, replace(first, side=None))]
        else:
            ends = [flattened(*named) for named in routes.items()]
        return cls(shared_pass(ends), routes, {name: recipes[name] for name in routes})

    @property
    def is_assembled(self) -> bool:
        """Whether the output holds the ids in another order than they are made in, or in several files."""
        moved = any(route.side or route.moves for route in self.routes.values())
        return moved or any(recipe.shard_size for recipe in self.splits.values())


@dataclass(frozen=True)
class Job:
    run: Run
    decisions: list[Decision]  # They come before the passes.
    passes: list[SharedPass]
    sidecars: dict[str, bytes]
    writer: Writer
    grows: Manifest | None = None  # The finished output that it adds to.

    @classmethod
    def of(
        cls, bundle: DataBundle, fields: Fields, columns: Sequence[str], run_id: str | None, writer: Writer
    ) -> "Job":
        recipes = {name: recipe_of(dataset) for name, dataset in bundle.datasets.items()}
        if not recipes:
            raise UsageError("The bundle has no splits, so there is nothing to write.")
        in_rows: list[Column] = []
        if isinstance(writer, RowWriter):
            keys, in_rows, sidecars = describe_columns(bundle, recipes, fields, columns, writer)
        elif columns:
            raise UsageError(f"The format {writer.name} holds ids alone. For --columns, pass --output-format parquet.")
        else:
            chosen = with_labels(choose_fields(bundle, recipes, fields), recipes, writer)
            keys, sidecars = describe_keys(bundle, recipes, chosen, writer)
        for name in [*recipes, *keys]:
            if _UNFIT_FOR_A_FILE_NAME.search(name):
                raise UsageError(f"{name!r} cannot be part of a file name. Rename that split or key.")
        repeatable = run_id is not None or all(recipe.is_repeatable for recipe in recipes.values())
        # Checkpoints must not depend on what has been looked at, and only unmoved rows still have all their counts.
        planner = Planner(recipes.values(), lambda recipe: not repeatable and reading.is_unmoved(recipe))
        passes = _passes(planner, recipes, in_rows or [*keys.values()])
        readings = [describe_reading(each.splits, run_id) for each in passes]
        run: Run = {"repeatable": repeatable, "run_id": run_id, "keys": keys, "readings": readings}
        if writer.name != USUAL_FORMAT:
            run["format"] = writer.name
        if in_rows:
            run["columns"] = in_rows
        made_here = {id(recipe.partitions): recipe.partitions for recipe in recipes.values() if not recipe.origin.files}
        if made_here and run_id is None:
            run["contents"] = digest(chunk.read() for each in made_here.values() for p in each for chunk in p.chunks())
        return cls(json.loads(json.dumps(run)), list(planner.decisions.values()), passes, sidecars, writer)

    def adding_to(self, manifest: Manifest, recipes: Mapping[str, Recipe]) -> "Job":
        """`recipes` are its own, narrowed to the files that the manifest lacks."""
        planner = Planner(recipes.values(), lambda _: False)
        passes = _passes(planner, recipes, self.streams)
        run = {**self.run, "readings": [describe_reading(each.splits, self.run["run_id"]) for each in passes]}
        decisions = list(planner.decisions.values())
        return replace(self, run=json.loads(json.dumps(run)), decisions=decisions, passes=passes, grows=manifest)

    def first_shard(self, split: str, key: str) -> int:
        """A lone pair without a number counts as shard 0."""
        return sum((pair["split"], pair["key"]) == (split, key) for pair in self.grows["pairs"]) if self.grows else 0

    @property
    def streams(self) -> Sequence[Key]:
        """What has token files: each key, or in a file of rows each column."""
        return self.run.get("columns") or [*self.run["keys"].values()]

    @property
    def recipes(self) -> dict[str, Recipe]:
        return {name: recipe for each in self.passes for name, recipe in each.splits.items()}

    @property
    def origins(self) -> list[Origin]:
        """Those of the splits, and of any others that a Scan goes over."""
        recipes = self.recipes.values()
        scanned = [other for r in recipes for s in r.steps if isinstance(s, Scanning) for other in s.survey.inputs]
        return list({id(recipe.origin): recipe.origin for recipe in [*recipes, *scanned]}.values())

    def check_inputs(self) -> None:
        for origin in self.origins:
            origin.check_unchanged()

    def check_counts(self, counts: Iterable[Counts]) -> None:
        total: Counts = sum(counts, Counter())
        for recipe in self.recipes.values():
            reading.check_counts(recipe, total)

    @property
    def names_splits(self) -> bool:
        return sum(len(each.splits) for each in self.passes) > 1


def _passes(planner: Planner, recipes: Mapping[str, Recipe], keys: Sequence[Key]) -> list[SharedPass]:
    # Stored keys go by the number of their decision, which must not depend on the order of the splits.
    planned = {name: planner.route(recipes[name]) for name in sorted(recipes)}
    groups = by_reading({name: planned[name] for name in recipes})
    return [SharedPass.of(routes, recipes, keys) for routes in groups]


def promises_of(field: Field) -> Promises:
    return {
        "head_ids": list(field.head),
        "tail_ids": list(field.tail),
        "eod_id": field.eod,
        "pad_id": field.pad,
        "pad_side": None if field.pad is None else field.pad_side,
        "packed_length": field.packed_length,
    }
