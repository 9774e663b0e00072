"""The rule sets by name, and the specs that choose them, such as "c4:min_words_per_line=5,filter_policy=false"."""

import ast
import re
from dataclasses import fields
from importlib import import_module
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from databundle.base.errors import UsageError, require
from databundle.pipes.quality.rule_set import RuleSet

# The module and the class of each.
RULE_SETS = {
    "gopher-repetition": ("gopher_repetition", "GopherRepetition"),
    "gopher-quality": ("gopher_quality", "GopherQuality"),
    "c4": ("c4", "C4"),
    "fineweb": ("fineweb", "FineWeb"),
}

_LARGEST = 1 << 62  # Kernels count in 64 bits.
_FORMS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", NoneType: "none"}


def rule_set(spec: str) -> RuleSet:
    name, _, settings = spec.partition(":") if isinstance(spec, str) else ("", "", "")
    if name not in RULE_SETS:
        raise UsageError(f"There is no rule set {name or spec!r}. Choose from {', '.join(RULE_SETS)}.")
    require("numba", "curate")
    module, class_name = RULE_SETS[name]
    kind: type[RuleSet] = getattr(import_module(f"{__package__}.{module}"), class_name)
    types, known = get_type_hints(kind), [field.name for field in fields(kind)]
    values = {}
    for setting in re.split(r",\s*(?=[\w-]+=)", settings) if settings else []:
        key, equals, given = setting.partition("=")
        if key not in known:
            raise UsageError(f"{name} has no parameter {key!r}. Choose from {', '.join(known)}.")
        if key in values or not equals:
            raise UsageError(f"Give {key} one value, as in {name}:{key}=VALUE.")
        try:
            values[key] = _parsed(given, types[key])
        except (ValueError, SyntaxError, TypeError):
            raise UsageError(f"{key} of {name} must be {_form(types[key])}, not {given!r}.") from None
    return kind(**values)


def _parsed(given: str, kind: Any) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if given.lower() == "none" else _parsed(given, parts[0])
    if kind is str:
        return given
    if origin and parts[0] is str:
        if re.match(r"""[\[(]["']?\w|[\[(]["']""", given):  # As a list in Python, it would match nothing.
            raise ValueError
        return origin(filter(None, map(str.strip, given.split(","))))
    if origin:
        return tuple(_checked(item, parts[0]) for item in ast.literal_eval(f"[{given}]"))
    return _checked(ast.literal_eval(given.capitalize()), kind)


def _checked(value: Any, kind: Any) -> Any:
    if get_origin(kind):
        return tuple(_checked(*pair) for pair in zip(value, get_args(kind), strict=True))
    if type(value) not in ((int, float) if kind is float else (kind,)) or abs(value) > _LARGEST:
        raise ValueError
    return kind(value)


def _form(kind: Any) -> str:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return " or ".join(map(_form, parts))
    if origin:
        return "bare items with commas between" if parts[0] is str else "pairs such as (2,0.2),(3,0.18)"
    return _FORMS[kind]
