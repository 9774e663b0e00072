"""Finds the fields that have a value for each token."""

from databundle.arrays.per_token import runs_parallel
from databundle.arrays.schema import IDS, PER_TOKEN, Parallel, followers
from databundle.recipe import reading
from databundle.recipe.recipe import Recipe

_ROWS_COMPARED = 64


def followers_of(recipe: Recipe, ids: str) -> dict[str, Parallel]:
    """The fields that run parallel to some ids. For those that only have the name for it, the first rows decide."""
    known = followers(recipe.schema, ids)
    named = [name for name, field in recipe.schema.items() if name in PER_TOKEN and not field.parallel]
    named = [name for name in named if recipe.schema[name].kind != IDS and ids not in PER_TOKEN]
    sample = reading.first_rows(recipe, _ROWS_COMPARED) if named else []
    for name in named if sample else ():
        if all(name in batch and ids in batch and runs_parallel(batch, name, ids) for batch in sample):
            known[name] = Parallel(ids, name, PER_TOKEN[name])
    return known
