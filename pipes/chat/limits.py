"""Stops a template that runs away: the sandbox guards what it can reach, but not how long it runs or what it builds."""

from collections.abc import Callable, Iterable, Sized
from typing import Any

from jinja2 import nodes, pass_context
from jinja2.runtime import Context

from databundle.base.errors import InputError

MOST_STEPS = 10_000_000
LARGEST_VALUE = 100_000_000

_LARGEST_NUMBER_BITS = 10_000
_STEPS_OF_A_MACRO = 20
# No template can spell these names.
_TURNS, _CALLED, _SIZED = "<turns>", "<called>", "<sized>"


class RunawayError(InputError):
    def __init__(self, what: str) -> None:
        super().__init__(f"The chat template {what}. Mend the template, or shorten the conversation.")


class Budget:
    """The steps that are left to one rendering."""

    def __init__(self) -> None:
        self.left = MOST_STEPS

    def filters(self) -> dict[str, Callable[..., Any]]:
        return {_TURNS: self._turns, _CALLED: self._called, _SIZED: _sized}

    def _spend(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            raise RunawayError(f"takes over {MOST_STEPS:,} steps for this conversation")

    def _turns(self, items: Iterable[Any]) -> Iterable[Any]:
        if type(items) is list or isinstance(items, Sized):
            self._spend(len(items))
            return items
        return self._turns(list(items))

    @pass_context  # Or Jinja would call it just once, while compiling.
    def _called(self, context: Context, _: None) -> None:
        self._spend(_STEPS_OF_A_MACRO)

    def product(self, left: Any, right: Any) -> Any:
        for items, times in ((left, right), (right, left)):
            if isinstance(items, Sized) and isinstance(times, int):
                check_size(len(items) * times)
        if isinstance(left, int) and isinstance(right, int):
            _check_bits(left.bit_length() + right.bit_length())
        return left * right

    def power(self, base: Any, exponent: Any) -> Any:
        if isinstance(base, int) and isinstance(exponent, int):
            _check_bits((base.bit_length() - 1) * exponent)
        return base**exponent


def _check_bits(bits: int) -> None:
    if bits > _LARGEST_NUMBER_BITS:
        raise RunawayError(f"makes a number of over {_LARGEST_NUMBER_BITS:,} bits")


def check_size(size: int) -> None:
    if size > LARGEST_VALUE:
        raise RunawayError(f"makes a text or list that is over {LARGEST_VALUE:,} long")


def _sized(value: Any) -> Any:
    if type(value) in (str, list, tuple):
        check_size(len(value))
    return value


def add_checks(tree: nodes.Template) -> None:
    """Make its loops and macros spend the budget. A value can grow only by being stored or passed on."""

    def through(name: str, value: nodes.Node) -> nodes.Expr:
        return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)

    def sized(value: Any) -> Any:
        growing = (nodes.Add, nodes.Concat, nodes.Call)
        return through(_SIZED, value) if isinstance(value, growing) or value.find(growing) else value

    for loop in list(tree.find_all(nodes.For)):
        loop.iter = through(_TURNS, loop.iter)
    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = sized(assignment.node)
    for call in list(tree.find_all(nodes.Call)):
        call.args = list(map(sized, call.args))
    for block in list(tree.find_all(nodes.AssignBlock)):
        block.filter = nodes.Filter(block.filter, _SIZED, [], [], None, None, lineno=block.lineno)
    recursive = (loop for loop in tree.find_all(nodes.For) if loop.recursive)
    callables: list[nodes.Macro | nodes.For] = [*tree.find_all(nodes.Macro), *recursive]
    for called in callables:
        called.body.insert(0, nodes.ExprStmt(through(_CALLED, nodes.Const(None, lineno=called.lineno))))
