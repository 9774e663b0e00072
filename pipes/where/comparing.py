"""What an expression says of one row. Values of unlike kinds are converted or refused, and never just unequal."""

import operator
import re
from collections.abc import Callable, Mapping
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any

from databundle.base.errors import InputError
from databundle.pipes.where.expression import NUMBER, Comparison, Key, Node, number

_NUMBER = re.compile(f"(?>{NUMBER})")
_TRUTHS = {"true": True, "false": False}
_BLANKS = ("", "nan")  # How a CSV file says that there is no number.
_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_NUMERIC, _TEXT, _TRUTH, _TIME = "a number", "text", "true or false", "a time"
_KINDS = {int: _NUMERIC, float: _NUMERIC, str: _TEXT, bool: _TRUTH, datetime: _TIME}
_OTHER_KINDS = {list: "a list", tuple: "a list", dict: "an object"}
_REMEDIES = {
    _NUMERIC: "Compare it with a number, which has no quotes",
    _TEXT: "Compare it with text in quotes",
    _TRUTH: "Compare it with true or false",
    _TIME: "Compare it with a time in quotes, such as '2024-01-31'",
    "a list": "Ask what it holds, as in 'news' in tags",
    "an object": "Reach into it with a dot",
}


class Blank(Exception):
    """The field that is its argument has an empty cell, where text is not wanted."""


def holds(node: Node, row: Mapping[str, Any]) -> bool:
    """Every part is worked out, so that the order of the parts never hides a wrong value."""
    if isinstance(node, Comparison):
        return _compare(node, row)
    results = [holds(part, row) for part in node.parts]
    return all(results) if node.operator == "and" else any(results) == (node.operator == "or")


def simplified(value: Any) -> Any:
    """A cell as one of the kinds that are compared. NaN is None, and a time without a zone is in UTC."""
    if type(value) in (str, int, bool):
        return value
    if isinstance(value, date):
        moment = datetime.fromisoformat(value.isoformat())
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    if isinstance(value, Decimal):
        value = int(value) if value.is_finite() and value == int(value) else float(value)
    elif hasattr(value, "tolist"):
        value = value.tolist()
    return None if isinstance(value, float) and value != value else value


def _compare(node: Comparison, row: Mapping[str, Any]) -> bool:
    left, right = (row[side.name] if isinstance(side, Key) else side for side in (node.left, node.right))
    if node.operator in _OPERATORS:
        if type(left) is type(right) is str and _orders_numbers(left, right, node):
            left, right = _converted(left, _NUMERIC, node.left), _converted(right, _NUMERIC, node.right)
        return _OPERATORS[node.operator](*_alike(left, right, node))
    if isinstance(right, frozenset):
        pair = _alike(left, next(iter(right)), node)
        found = pair[0] in right if _KINDS[type(pair[0])] != _TIME else _is_among(left, right, node)
    elif isinstance(right, list | tuple):
        found = _is_among(left, right, node)
    elif type(left) is type(right) is str:
        found = left in right
    else:
        side, value = (node.right, right) if isinstance(node.right, Key) else (node.left, left)
        raise InputError(
            f"{side.name!r} is {_shown(value)}, but --where can look only for a value in a list, or for text in "
            "text. Write a list in brackets, compare with ==, or mend the record."
        )
    return found == (node.operator == "in")


def _orders_numbers(left: str, right: str, node: Comparison) -> bool:
    """Of two cells of a CSV file, "10" is more than "9"."""
    orders_fields = node.operator[0] in "<>" and isinstance(node.left, Key) and isinstance(node.right, Key)
    return orders_fields and bool(_NUMBER.fullmatch(left.strip()) or _NUMBER.fullmatch(right.strip()))


def _is_among(value: Any, items: Any, node: Comparison) -> bool:
    pairs = [_alike(value, item, node) for item in map(simplified, items) if item is not None]
    return any(one == other for one, other in pairs)


def _alike(left: Any, right: Any, node: Comparison) -> tuple[Any, Any]:
    """A field's text is read as the kind that it is compared with. Text in the expression may only be a time."""
    left_kind, right_kind = _KINDS.get(type(left)), _KINDS.get(type(right))
    if left_kind and left_kind == right_kind:
        return left, right
    if left_kind == _TEXT and right_kind and (isinstance(node.left, Key) or right_kind == _TIME):
        return _converted(left, right_kind, node.left), right
    if right_kind == _TEXT and left_kind and (isinstance(node.right, Key) or left_kind == _TIME):
        return left, _converted(right, left_kind, node.right)
    blames_left = isinstance(node.left, Key) and not (isinstance(node.right, Key) and left_kind)
    key, value, other = (node.left, left, right) if blames_left else (node.right, right, left)
    raise _mismatch(key, value, _kind(other))


def _converted(text: str, kind: str, side: Any) -> Any:
    bare = text.strip().lower()
    if kind == _NUMERIC and _NUMBER.fullmatch(bare):
        return number(bare)
    if kind == _TRUTH and bare in _TRUTHS:
        return _TRUTHS[bare]
    if isinstance(side, Key) and bare in _BLANKS:
        raise Blank(side.name)
    if kind == _TIME:
        try:
            return simplified(datetime.fromisoformat(text.strip()))
        except ValueError:
            if not isinstance(side, Key):
                raise InputError(f"--where compares a time with {text!r}. {_REMEDIES[_TIME]}.") from None
    raise _mismatch(side, text, kind)


def _mismatch(key: Key, value: Any, wanted: str) -> InputError:
    remedy = _REMEDIES.get(_kind(value), "Name another field")
    return InputError(f"{key.name!r} is {_shown(value)}, but --where needs {wanted}. {remedy}, or mend the record.")


def _kind(value: Any) -> str:
    return (_KINDS | _OTHER_KINDS).get(type(value), f"of the type {type(value).__name__}")


def _shown(value: Any) -> str:
    return f"{_kind(value)} ({value[:60] if isinstance(value, str) else value!r:.62})"
