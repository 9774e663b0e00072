"""The grammar of `Where`. An expression becomes a tree of plain values, and no part of it is ever run."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from databundle.arrays.batch import HIDDEN
from databundle.base.errors import UsageError

MAX_NESTING = 50
NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"

_TOKEN = re.compile(
    rf"""\s*+(?:(?P<number>(?>{NUMBER}))(?![\w.])|(?P<word>[^\W\d]\w*+(?:\.\w++)*+)|(?P<name>`[^`{HIDDEN}]++`)"""
    r"""|(?P<text>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?P<mark>[=!<>]=|[<>()\[\],])|(?P<other>.)|(?P<end>\Z))""",
    re.DOTALL,
)
_KEYWORDS = ("and", "or", "not", "in", "is", "true", "false", "null", "none")
_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=", "in", "not")
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\", "'": "'", '"': '"'}
_NO_NULL = "A row that lacks a field, or has null there, is always dropped."
_HINTS = {
    **dict.fromkeys(("null", "none", "is"), _NO_NULL),
    **dict.fromkeys("'\"`", "This quote is never closed."),
    "=": "Compare with ==.",
    "&": "Write and.",
    "|": "Write or.",
    "!": "Write not.",
}
_GENERAL_HINT = "Text goes in quotes, and a field with an odd name in backticks. There is no arithmetic and no call."


class Key(NamedTuple):
    name: str


class Comparison(NamedTuple):
    """Each side is a Key or a value. A frozenset holds values of one kind."""

    left: Any
    operator: str
    right: Any


class Logic(NamedTuple):
    operator: str  # "and", "or" or "not".
    parts: tuple[Logic | Comparison, ...]


Node = Logic | Comparison


class _Token(NamedTuple):
    kind: str  # A keyword or a mark is a kind of its own.
    text: str
    start: int


def parse(expression: str) -> Node:
    return _Parser(expression).whole()


def conditions(expression: str) -> list[str]:
    """The parts that its outermost `and`s join, as they are written."""
    parser = _Parser(expression)
    tree, ands = parser.whole(), parser.outer_ands
    if isinstance(tree, Logic) and tree.operator == "or":
        return [expression.strip()]
    starts, stops = [0, *(at + len("and") for at in ands)], [*ands, len(expression)]
    return [expression[start:stop].strip() for start, stop in zip(starts, stops, strict=True)]


def keys_of(node: Node) -> tuple[str, ...]:
    if isinstance(node, Logic):
        return tuple(dict.fromkeys(key for part in node.parts for key in keys_of(part)))
    return tuple(dict.fromkeys(side.name for side in (node.left, node.right) if isinstance(side, Key)))


def number(text: str) -> int | float:
    return int(text) if text.lstrip("+-").isdigit() and len(text) < 640 else float(text)  # Python limits digits.


def _tokens(expression: str) -> Iterator[_Token]:
    for found in _TOKEN.finditer(expression):
        kind = str(found.lastgroup)
        text = found[kind]
        is_own_kind = kind == "mark" or (kind == "word" and text.lower() in _KEYWORDS)
        yield _Token(text.lower() if is_own_kind else kind, text, found.start(kind))


class _Parser:
    def __init__(self, expression: str) -> None:
        self._expression = expression
        self._tokens = _tokens(expression)
        self._next = next(self._tokens)
        self._depth = 0
        self.outer_ands: list[int] = []

    def whole(self) -> Node:
        tree = self._either()
        self._expect("end", "a comparison, and, or, or the end")
        return tree

    def _either(self) -> Node:
        return self._joined("or", lambda: self._joined("and", self._condition))

    def _joined(self, word: str, part: Callable[[], Node]) -> Node:
        parts = [part()]
        while token := self._take(word):
            self.outer_ands += [token.start] * (word == "and" and not self._depth)
            parts.append(part())
        return Logic(word, tuple(parts)) if len(parts) > 1 else parts[0]

    def _condition(self) -> Node:
        if not (opening := self._take("not", "(")):
            return self._comparisons()
        if self._depth == MAX_NESTING:
            self._refuse(f"it is nested deeper than the limit of {MAX_NESTING} levels.", opening)
        self._depth += 1
        if opening.kind == "not":
            node: Node = Logic("not", (self._condition(),))
        else:
            node = self._either()
            self._expect(")", "a closing bracket")
        self._depth -= 1
        return node

    def _comparisons(self) -> Node:
        """`1 < a <= 2` is two of them, and a field alone stands for `== true`."""
        left, parts = self._operand(), list[Node]()
        while token := self._take(*_COMPARISONS):
            if token.kind == "not":
                self._expect("in", "in")
            operator = "not in" if token.kind == "not" else token.kind
            right = self._list() if operator.endswith("in") and self._next.kind in ("[", "(") else self._operand()
            if not isinstance(left, Key) and not isinstance(right, Key):
                self._refuse("this comparison names no field. A field has no quotes, or else backticks.", token)
            parts.append(Comparison(left, operator, right))
            left = right
        if not parts and not isinstance(left, Key):
            self._expected("a comparison")
        return Logic("and", tuple(parts)) if len(parts) > 1 else parts[0] if parts else Comparison(left, "==", True)

    def _operand(self) -> Any:
        if token := self._take("word", "name"):
            return Key(token.text.strip("`"))
        return self._value("a field or a value")

    def _value(self, wanted: str) -> Any:
        token = self._take("number", "text", "true", "false") or self._expected(wanted)
        if token.kind == "text":
            return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[0]), token.text[1:-1])
        return number(token.text) if token.kind == "number" else token.kind == "true"

    def _list(self) -> frozenset[Any]:
        opening, values = self._next, list[Any]()
        closing = "]" if self._take("[", "(") and opening.kind == "[" else ")"
        while not values or (self._take(",") and self._next.kind != closing):
            values.append(self._value("a value"))
        self._expect(closing, "a comma or a closing bracket")
        if len({float if type(value) is int else type(value) for value in values}) > 1:
            self._refuse("this list mixes kinds of values. Give only texts, or only numbers.", opening)
        return frozenset(values)

    def _take(self, *kinds: str) -> _Token | None:
        if (token := self._next).kind not in kinds:
            return None
        self._next = next(self._tokens, token)
        return token

    def _expect(self, kind: str, wanted: str) -> None:
        if not self._take(kind):
            self._expected(wanted)

    def _expected(self, wanted: str) -> NoReturn:
        token = self._next
        hint = "" if token.kind == "end" else _HINTS.get(token.text.lower(), _GENERAL_HINT)
        self._refuse(f"expected {wanted}. {hint}".rstrip(), token)

    def _refuse(self, problem: str, token: _Token) -> NoReturn:
        near = self._expression[max(token.start - 30, 0) : token.start + 30]
        raise UsageError(f"In --where, at character {token.start + 1:,}, near {near!r}: {problem}")
