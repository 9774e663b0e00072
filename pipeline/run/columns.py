"""The columns of a file of rows: ids or text, the per-token fields, and source values."""

from collections import Counter
from collections.abc import Mapping, Sequence

import pyarrow as pa

from databundle.arrays.cells import has_boxes
from databundle.arrays.ids import is_list
from databundle.arrays.schema import FOLLOWING, PER_TOKEN, Parallel
from databundle.base.errors import UsageError
from databundle.base.flags import in_command
from databundle.formats.rows import INPUT_IDS, RowWriter
from databundle.recipe.followers import followers_of
from databundle.recipe.recipe import Recipe
from databundle.run.keys import Fields, choose_fields, describe_keys, fields_of_ids, type_of, undescribed_key
from databundle.store.manifest import TEXT, VALUES, Column, Key
from databundle.tables.bundle import DataBundle


def describe_columns(
    bundle: DataBundle, recipes: Mapping[str, Recipe], fields: Fields, extra: Sequence[str], writer: RowWriter
) -> tuple[dict[str, Key], list[Column], dict[str, bytes]]:
    """The run's one key, which is its first column; all the columns; and the files of their vocabularies."""
    first = next(iter(recipes.values()))
    if fields is None:
        fields = fields_of_ids(bundle, first) or [name for name in _loaded_texts(first) if name in first.schema]
    chosen = choose_fields(bundle, recipes, fields)
    texts = {field for field in chosen.values() if _holds_text(bundle, first, field)}
    following = {
        name: parallel
        for field in chosen.values()
        if field not in texts
        for name, parallel in followers_of(first, field).items()
    }
    leading = {key: field for key, field in chosen.items() if field not in following}
    ids = {key: field for key, field in leading.items() if field not in texts}
    keys, sidecars = describe_keys(bundle, recipes, ids, writer)
    keys = {key: keys.get(key) or _bytes_of(field, TEXT) for key, field in leading.items()}
    columns = [_named(INPUT_IDS if [*ids] == [key] else keys[key]["field"], keys[key]) for key in keys]
    columns += [_named(name, _follower(first, name, parallel)) for name, parallel in following.items()]
    present = {column["field"] for column in columns}
    extra = [name for asked in extra for name in (first.schema if asked == "*" else [asked])]
    columns += [_named(name, _bytes_of(name, VALUES)) for name in dict.fromkeys(extra) if name not in present]
    _check(columns, recipes)
    return {key: keys[key] for key in [*keys][:1]}, columns, sidecars


def _loaded_texts(recipe: Recipe) -> Sequence[str]:
    return (recipe.origin.arguments or {}).get("json_keys") or ["text"]


def _holds_text(bundle: DataBundle, recipe: Recipe, name: str) -> bool:
    field = recipe.schema[name]
    if name in bundle.vocabs or field.holds_ids or field.kind == FOLLOWING or name in (INPUT_IDS, *PER_TOKEN):
        return False
    if recipe.is_repeatable and name in _loaded_texts(recipe):  # A look at the rows would start every filter.
        return True
    return not pa.types.is_integer(_item_type(recipe, name))


def _item_type(recipe: Recipe, name: str) -> pa.DataType:
    kind = type_of(recipe, name) or pa.null()
    while is_list(kind):
        kind = kind.value_type
    return kind


def _follower(recipe: Recipe, name: str, parallel: Parallel) -> Key:
    """One that has other things than whole numbers is written like any source value."""
    kind = _item_type(recipe, name)
    if type(parallel.fill) is not int or not (pa.types.is_integer(kind) or pa.types.is_null(kind) or has_boxes(kind)):
        return _bytes_of(name, VALUES)
    key = undescribed_key(name, "int32")
    key["follows"] = parallel.ids
    return key


def _bytes_of(field: str, holds: str) -> Key:
    key = undescribed_key(field, "uint8")
    key["holds"] = holds
    return key


def _named(name: str, key: Key) -> Column:
    return {"name": name, **key}


def _check(columns: Sequence[Column], recipes: Mapping[str, Recipe]) -> None:
    for split, recipe in recipes.items():
        packed = recipe.schema[columns[0]["field"]].packed_length
        for column in columns[1:]:
            name = column["field"]
            if packed and "follows" not in column:
                raise UsageError(
                    f"A packed row holds several documents, so beside its ids it can have only whole numbers for each "
                    f"token. Leave out {name!r} or --pack."
                )
            if name not in recipe.schema:
                remedy = "" if in_command() else " A column of the input must be named in load's `columns` too."
                raise UsageError(
                    f"The split {split!r} has no field {name!r}. Its fields are {recipe.fields()}.{remedy}"
                )
    name, count = Counter(column["name"] for column in columns).most_common(1)[0]
    if count > 1:
        raise UsageError(f"Two columns would be called {name!r}. Leave that field out of --columns, or rename it.")
