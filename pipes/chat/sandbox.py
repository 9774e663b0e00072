"""Jinja's sandbox, set up as transformers sets it up for chat templates, and a quicker one that allows the same."""

import json
from collections.abc import Callable
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from databundle.pipes.chat.limits import Budget

GENERATION = "generation"

_DATA = frozenset({str, bool, int, list, dict, type(None)})
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0", "length", "previtem", "nextitem"})
_TEXT_METHODS = frozenset({"startswith", "endswith", "strip", "lstrip", "rstrip", "split", "replace"})


class _GenerationTag(Extension):
    """`{% generation %}` hands its body to the filter of that name, which notes where it stands."""

    tags = {GENERATION}  # noqa: RUF012  (Jinja declares it.)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements((f"name:end{GENERATION}",), drop_needle=True)
        return nodes.FilterBlock(body, nodes.Filter(None, GENERATION, [], [], None, None), lineno=line)


class _Namespace(Namespace):
    """Python looks up some private names by itself, so none can be set."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(name, str) and name.startswith("_"):
            raise SecurityError(f"a namespace cannot have the attribute {name!r}")
        Namespace.__setitem__(self, name, value)


class _Dict:
    """`dict` without the class itself, from which other classes can be reached."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, *args: Any) -> dict[Any, Any]:
        return dict.fromkeys(*args)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class Sandbox(ImmutableSandboxedEnvironment):
    """For one thread. `note` gets the text of each generation block, and returns it."""

    intercepted_binops = frozenset({"*", "**"})

    def __init__(self, strftime_now: Callable[[str], str], note: Callable[[str], str]) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        self.budget = Budget()
        self.binop_table |= {"*": self.budget.product, "**": self.budget.power}
        self.filters |= {"tojson": _to_json, GENERATION: note, **self.budget.filters()}
        self.globals |= {
            "raise_exception": _raise_exception,
            "strftime_now": strftime_now,
            "dict": _Dict(),
            "namespace": _Namespace,
        }


class QuickSandbox(Sandbox):
    """Answers at once what the sandbox always allows. Its checks are most of the time that a rendering takes."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict:
            if attribute not in _DICT_ATTRIBUTES:
                return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
            if attribute in ("get", "items"):
                return getattr(obj, attribute)
        elif (kind is LoopContext and attribute in _LOOP_ATTRIBUTES) or (kind is str and attribute in _TEXT_METHODS):
            return getattr(obj, attribute)
        elif kind is _Namespace and attribute[0] != "_" and type(value := getattr(obj, attribute, ...)) in _DATA:
            return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is BuiltinMethodType and type(function.__self__) in _DATA:
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            return function(*args, **kwargs)
        return super().call(context, function, *args, **kwargs)
