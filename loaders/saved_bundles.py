"""A bundle that `DataBundle.save` wrote, as the input of a run."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from databundle.arrays.batch import Batch
from databundle.base.addresses import is_remote
from databundle.base.errors import UsageError
from databundle.loaders.files import check_unchanged, list_folder
from databundle.recipe.partition import InputFile, hold
from databundle.recipe.recipe import Recipe, recipe_of, set_recipe
from databundle.tables.bundle import DataBundle
from databundle.tables.refusals import no_field

FORMAT = "bundle"
INDEX = "bundle.json"


def is_bundle(address: str) -> bool:
    """A folder of ordinary data may have a file of that name too, but not beside the subfolder of a save."""
    if is_remote(address) or not os.path.isfile(f"{address}/{INDEX}"):
        return False
    return any(Path(address).glob("data-" + "[0-9a-f]" * 32))


def folder_of(address: str) -> str:
    """A bundle's index, or a glob of all that is in its folder, stands for the folder."""
    folder, name = os.path.split(address)
    return folder if name in (INDEX, "*", "**") and is_bundle(folder) else address


def load_bundle(folder: str, limit: int | None, columns: Mapping[str, str]) -> DataBundle:
    """Its saved files stand for its rows, so a run can resume, and be checked, without the steps that made them."""
    bundle = DataBundle.load(folder)
    fields = list(dict.fromkeys(name for dataset in bundle.datasets.values() for name in dataset.get_field_names()))
    for key, name in columns.items():
        if key not in fields:
            raise no_field(key, fields)
        if key != name:
            raise UsageError(f"{folder} is a saved bundle, which keeps its fields. Load it, and then use rename_field.")
    listed = list_folder(f"{folder}/{json.loads(Path(folder, INDEX).read_bytes())['data']}", recursive=False)
    for number, dataset in enumerate(bundle.datasets.values()):
        files = [file for file in listed if os.path.basename(file.address).startswith(f"{number}-")]
        recipe = _first_rows(recipe_of(dataset), limit) if limit else recipe_of(dataset)
        origin = replace(
            recipe.origin,
            files=tuple(InputFile(file.name, file.size, file.fingerprint) for file in files),
            formats=(FORMAT,) * len(files),
            arguments={"paths": folder, "format": FORMAT} | ({"limit": limit} if limit else {}),
            applied=(),
            check_files=partial(check_unchanged, files),
        )
        set_recipe(dataset, replace(recipe, origin=origin))
    return bundle


def _first_rows(recipe: Recipe, limit: int) -> Recipe:
    """The first rows of a saved split. What was counted before the save is of the whole, so it does not come along."""
    batches = recipe.source_batches() or []
    if sum(map(len, batches)) <= limit:
        return recipe
    kept = []
    for batch in filter(None, batches):
        kept.append(Batch(batch.rows[:limit]))
        if (limit := limit - len(batch)) <= 0:
            break
    return Recipe(hold(kept), recipe.schema, recipe.origin)
