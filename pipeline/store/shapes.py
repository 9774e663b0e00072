"""Holds parsed JSON against the type annotations that describe it."""

from collections.abc import Iterator
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, NotRequired, get_args, get_origin, get_type_hints, is_typeddict

_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", int: "a whole number", bool: "true or false"}


def misfits(value: Any, shape: Any, place: str = "") -> Iterator[str]:
    """What is missing or of the wrong type, at any depth. Keys that the shape does not name may hold anything.

    `Annotated[loose, strict]` is held against `strict`.
    """
    kind, inner = get_origin(shape) or shape, get_args(shape)
    if kind in (Annotated, NotRequired):
        yield from misfits(value, inner[-1], place)
    elif kind is UnionType:
        (present,) = set(inner) - {NoneType}
        yield from () if value is None else misfits(value, present, place)
    elif kind is Any:
        return
    elif type(value) is not (expected := dict if is_typeddict(shape) else kind):
        yield f"{place or 'its content'} is not {_JSON_NAMES[expected]}"
    elif is_typeddict(shape):
        for name, part in _fields(shape).items():
            within = f"{place}.{name}" if place else name
            if name in value:
                yield from misfits(value[name], part, within)
            elif name in shape.__required_keys__:
                yield f"{within} is missing"
    elif inner:
        for key in value if kind is dict else range(len(value)):
            yield from misfits(value[key], inner[-1], f"{place}[{key!r}]")


@cache
def _fields(shape: type) -> dict[str, Any]:
    return get_type_hints(shape, include_extras=True)
