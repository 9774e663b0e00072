"""Optional columns for Arrow's JSON parser, which must be told their types: left to guess, it makes dates of text.

The types come from some of the records. A record that disagrees makes Arrow fail, and Python parses that block.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import permutations
from typing import Any

import numpy as np
import pyarrow as pa

from databundle.loaders.cutting import Options
from databundle.loaders.records import ABSENT, EXACT, TEXT, value_at

_TYPES = {str: TEXT, int: pa.int64(), float: pa.float64(), bool: pa.bool_(), list: pa.list_(TEXT)}


def schemas(texts: pa.Schema, options: Options, naming: Callable[[str], Iterable[Any]]) -> Iterator[pa.Schema]:
    """Those to try in turn. `naming` gives records that may have a key. Whole numbers may have fractions among them."""
    if options.optional and any(one.startswith(f"{other}.") for one, other in permutations(options.fields, 2)):
        return
    types = {key: _type_of(key, naming(key.rpartition(".")[2])) for key in options.optional}
    # A key that really has a dot in it counts too. As a column of nulls, it fails wherever it has a value.
    fields = [*texts, *(pa.field(key, pa.null()) for key in types if "." in key)]
    whole = [key for key, kind in types.items() if kind == pa.int64()]
    for widened in (None, *whole):
        merged = fields
        for key, kind in types.items():
            merged = _with_field(merged, key.split("."), pa.float64() if key == widened else kind)
        yield pa.schema(merged)


def _type_of(key: str, records: Iterable[Any]) -> pa.DataType:
    values = (value_at(record, key) for record in records if isinstance(record, dict))
    kinds = {type(value) for value in values if value is not ABSENT}
    return next((_TYPES[kind] for kind in (float, *_TYPES) if kind in kinds), pa.null())


def _with_field(fields: Sequence[pa.Field], path: Sequence[str], kind: pa.DataType) -> list[pa.Field]:
    if len(path) > 1:
        siblings = [inner for field in fields if field.name == path[0] for inner in field.type]
        kind = pa.struct(_with_field(siblings, path[1:], kind))
    return [*(field for field in fields if field.name != path[0]), pa.field(path[0], kind)]


def is_exact(column: pa.Array) -> bool:
    """Whether no whole number can have been rounded to a float."""
    return column.type != pa.float64() or not (np.abs(column.to_numpy(zero_copy_only=False)) >= EXACT).any()
