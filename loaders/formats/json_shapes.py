"""Where the records of a parsed JSON object are: it is one, or a table as pandas writes them."""

from collections.abc import Iterable, Iterator
from typing import Any

from databundle.arrays.batch import Source
from databundle.base.errors import InputError
from databundle.loaders.cutting import Options
from databundle.loaders.records import ABSENT, is_numbered, lists_of_objects, value_at

ITSELF = "."  # As --records-key: the object, and no list in it.


def has_a_key(value: Any, options: Options) -> bool:
    if not isinstance(value, dict):
        return False
    keys = options.chat or options.required
    return not keys or any(value_at(value, key) is not ABSENT for key in keys)


def is_record(value: Any, options: Options) -> bool:
    if not isinstance(value, dict) or any(value_at(value, key) is ABSENT for key in options.required):
        return False
    if options.chat:
        return any(isinstance(value_at(value, key), str | list) for key in options.chat)
    return all(_is_text(options.conventions.document(value_at(value, key))) for key in options.keys)


def _is_text(value: Any) -> bool:
    return all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))


def two_lists(one: str, other: str, source: Source) -> InputError:
    return InputError(
        f"{source.place()} has records under both {one!r} and {other!r}. Pass --records-key {one!r} or "
        f"--records-key {other!r} for one of them, or --records-key {ITSELF!r} if the records lie in no list."
    )


def _one_or_many(key: str, source: Source) -> InputError:
    return InputError(
        f"{source.place()} could be one record, or have its records under {key!r}. "
        f"Pass --records-key {ITSELF!r} for the first, or --records-key {key!r} for the second."
    )


def _lists_with_records(value: dict[str, Any], options: Options) -> Iterator[str]:
    return (key for key, items in lists_of_objects(value) if any(has_a_key(item, options) for item in items))


def check_rest(rest: dict[str, Any], streamed: str, source: Source, options: Options) -> None:
    """Refuse an object that has records beside those of the list that was read."""
    if any(has_a_key(value, options) for value in (rest, *rest.values())):
        raise _one_or_many(streamed, source)
    if (other := next(_lists_with_records(rest, options), None)) is not None:
        raise two_lists(streamed, other, source)


def records_in(whole: dict[str, Any], source: Source, options: Options) -> Iterable[Any] | None:
    """The records of an object that had no list to stream. None if it is one itself, be it good or bad."""
    key = options.records_key
    value = whole if key in (None, ITSELF) else value_at(whole, key or "")
    if not isinstance(value, dict):
        names = ", ".join(repr(name[:60]) for name in list(whole)[:20])
        found = "it lies inside a list" if isinstance(value, list) else f"the keys found are: {names or 'none'}"
        raise InputError(f"{source.place()}: --records-key {key!r} must lead through objects to the records; {found}.")
    if is_record(value, options):
        if key is None and len(options.keys) == 1 and _are_columns(value) and options.keys[0] in value:
            raise _one_or_many(options.keys[0], source)
    elif (rows := _table(value, source, options)) is not None:
        return rows
    elif key is None and (late := next(_lists_with_records(value, options), None)) is not None:
        raise InputError(f"{source.place()}: only some items of {late!r} are records. Pass --records-key {late!r}.")
    return None if value is whole else [value]


def _are_columns(value: dict[str, Any]) -> bool:
    lengths = {len(column) if isinstance(column, list) else 0 for column in value.values()}
    return len(lengths) == 1 and min(lengths) > 1


def _table(value: dict[str, Any], source: Source, options: Options) -> Iterable[Any] | None:
    """The rows, for pandas' orients split, columns and index, and for a Series."""
    names, rows, parts = value.get("columns"), value.get("data"), list(value.values())
    if isinstance(names, list) and isinstance(rows, list) and value.keys() <= {"columns", "index", "data"}:
        names = list(map(str, names))
        if len(set(names)) == len(names) and all(isinstance(row, list) and len(row) == len(names) for row in rows):
            return (dict(zip(names, row, strict=True)) for row in rows)
    if not parts or not all(isinstance(part, dict) for part in parts):
        return parts if is_numbered(value) and any(isinstance(part, str) for part in parts) else None
    key = (*options.required, "text")[0]
    if is_numbered(value) and not has_a_key(value, options):
        return parts
    if has_a_key(value, options) or is_numbered(parts[0]):
        labels = dict.fromkeys(label for column in (value.get(key, {}), *parts) for label in column)
        if labels and not is_numbered(labels):
            _check_named(f"{key}.{next(iter(labels))}", source, options)
        return ({name: column[label] for name, column in value.items() if label in column} for label in labels)
    if (label := next((label for label, row in value.items() if has_a_key(row, options)), None)) is None:
        return None
    _check_named(f"{label}.{key}", source, options)
    return parts


def _check_named(inner_key: str, source: Source, options: Options) -> None:
    """Rows whose labels are no numbers look just like the parts of one record."""
    if options.records_key is None:
        raise InputError(
            f"{source.place()} could be a table with named rows, as pandas writes with orient 'columns' or 'index', "
            f"or one record. Pass --records-key {ITSELF!r} for the first, or a dotted key for the second, "
            f"as in --json-keys {inner_key[:120]!r}."
        )
