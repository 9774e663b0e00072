"""Which fields `load` reads, from what was asked for and what the format has."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from databundle.base.errors import UsageError
from databundle.loaders.formats.conll import CONLL, CONLLU, UNIVERSAL_COLUMNS, USUAL_COLUMNS
from databundle.loaders.formats.parallel import PARALLEL, USUAL_SIDES

Columns = str | Sequence[str] | Mapping[str, str] | Mapping[int, str]

ALL_COLUMNS = "*"
_WORD_COLUMNS = {CONLL.name: USUAL_COLUMNS, CONLLU.name: UNIVERSAL_COLUMNS}
_CONLL_NAME = re.compile(r"(?i)\.(conllu?)(?:\.(?:gz|zst|bz2|xz))?$")


class Fields(NamedTuple):
    keys: tuple[str, ...]
    renamed: dict[str, str]  # From keys in the input to their fields.
    optional: tuple[str, ...]
    all_columns: bool


def as_names(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def conll_format(addresses: Iterable[str]) -> str | None:
    """The format that all these names show. In a folder such a file is not taken unasked, as it has no text field."""
    found = {(name := _CONLL_NAME.search(address)) and name[1].lower() for address in addresses}
    return found.pop() if len(found) == 1 else None


def choose_fields(
    json_keys: str | Sequence[str] | None,
    columns: Columns,
    optional_columns: str | Sequence[str],
    headers: Sequence[str] | None,
    format: str | None,
    chat: bool,
) -> Fields:
    keys, optional = as_names(() if json_keys is None else json_keys), as_names(optional_columns)
    if isinstance(columns, Mapping):
        renamed = {str(key): name for key, name in columns.items()}
    else:
        renamed = {key: key for key in as_names(columns)}
    if ALL_COLUMNS in optional:
        raise UsageError('optional_columns takes names. For all the columns, pass columns="*".')
    if renamed.get(ALL_COLUMNS) == ALL_COLUMNS:
        return Fields(keys, {}, (), all_columns=True)
    format_name = (format or "").lower().partition(".")[0]
    if format_name in _WORD_COLUMNS:
        if not keys and not renamed:
            renamed = {name: name for name in as_names(headers or _WORD_COLUMNS[format_name])}
    elif format == PARALLEL.name:
        if not keys and not renamed:
            keys = tuple(dict.fromkeys(as_names(headers or USUAL_SIDES)))
    elif json_keys is None and not chat:
        keys = ("text",)
    return Fields(keys, renamed, optional, all_columns=False)
