"""A step may leave a choice open, such as today's date. Work that was begun before has made it for the whole run."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from databundle.base import storage
from databundle.base.errors import UnavailableError
from databundle.recipe.rebuilding import Continuing
from databundle.recipe.recipe import recipe_of
from databundle.run.checkpoints import with_checkpoints
from databundle.store.commit import work_folder
from databundle.store.manifest import Places, read_manifest
from databundle.tables.bundle import DataBundle
from databundle.tables.dataset import DataSet


def continued_at(places: Places, bundle: DataBundle, *, overwrite: bool, shared: bool) -> DataBundle:
    """`shared` is for a job array, whose members all pass `overwrite` and must still agree."""
    if not any(step.leaves_a_choice for dataset in bundle.datasets.values() for step in recipe_of(dataset).steps):
        return bundle
    runs: list[Any] = []
    folders = [f"{work_folder(places)}/{name}" for name in sorted(storage.names_in(work_folder(places)))]
    if shared or not overwrite:
        runs += filter(None, map(with_checkpoints, folders))
    if not overwrite and (manifest := read_manifest(places)):
        runs.append(manifest["run"])
    return continued(bundle, [*runs, *_announced(folders if shared else [])])


def _announced(folders: Sequence[str]) -> Iterator[Any]:
    """The runs of members that have only just begun."""
    for folder in folders:
        with contextlib.suppress(UnavailableError):
            yield json.loads(storage.read(f"{folder}/run.json"))


def continued(bundle: DataBundle, runs: Sequence[Mapping[str, Any]]) -> DataBundle:
    """The first run that has made a choice decides it."""
    readings = [reading for run in runs for reading in run["readings"]]
    earlier = [
        step for each in readings for steps in (each["pipes"], *each.get("steps", {}).values()) for step in steps
    ]
    recipes = {name: recipe_of(dataset) for name, dataset in bundle.datasets.items()}
    if all(step.continuing(earlier) is step for recipe in recipes.values() for step in recipe.steps):
        return bundle
    rebuilt = Continuing(earlier)
    return DataBundle(bundle.vocabs, {name: DataSet(rebuilt(recipe)) for name, recipe in recipes.items()})
