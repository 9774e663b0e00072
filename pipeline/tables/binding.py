"""Fixes what the names in a function mean, so that one which runs later does not see a loop's last value."""

import builtins
import contextlib
import dis
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import Any

_READS = ("LOAD_GLOBAL", "LOAD_NAME")
_WRITES = ("STORE_GLOBAL", "DELETE_GLOBAL")
_WRITES_CELL = ("STORE_DEREF", "DELETE_DEREF")
_SEE_ALL_NAMES = {"globals", "eval", "exec"}


def bound(func: Callable[..., Any]) -> Callable[..., Any]:
    """A twin whose names, and those of the functions that it names, keep the objects that they have now.

    Names that have no value yet, and those that one of these functions assigns to, stay shared with the original.
    """
    twin: Callable[..., Any] = _Binder(func).twin(func)
    return twin


class _Globals(dict[str, Any]):
    """Some names of a module, in front of the module itself."""

    def __init__(self, live: dict[str, Any]) -> None:
        super().__init__({name: value for name, value in list(live.items()) if str(name).startswith("__")})
        self._live = live

    def __missing__(self, name: str) -> Any:
        return self._live[name]

    def __contains__(self, name: object) -> bool:  # cloudpickle asks before it reads.
        return super().__contains__(name) or name in self._live


class _Binder:
    def __init__(self, func: object) -> None:
        self._assigned_names: set[tuple[int, str]] = set()
        self._assigned_cells: set[int] = set()
        self._twins: dict[FunctionType, FunctionType] = {}
        self._seen: set[FunctionType] = set()
        self._find_assignments(func, None)

    def _find_assignments(self, value: object, module: dict[str, Any] | None) -> None:
        if type(value) is partial:
            for part in (value.func, *value.args, *value.keywords.values()):
                self._find_assignments(part, module)
        if not isinstance(value, FunctionType) or value in self._seen:
            return
        if _is_imported(value) and value.__globals__ is not module:
            return
        self._seen.add(value)
        code, names = value.__code__, value.__globals__
        self._assigned_names |= {(id(names), name) for name in _names(code, _WRITES)}
        assigned = _names(code, _WRITES_CELL)
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            if name in assigned:
                self._assigned_cells.add(id(cell))
            with contextlib.suppress(ValueError):  # It has no value yet.
                self._find_assignments(cell.cell_contents, names)
        for name in _names(code, _READS):
            self._find_assignments(names.get(name), names)

    def twin(self, value: Any) -> Any:
        if type(value) is partial:
            keywords = {name: self.twin(each) for name, each in value.keywords.items()}
            return partial(self.twin(value.func), *map(self.twin, value.args), **keywords)
        if not isinstance(value, FunctionType) or _is_imported(value):
            return value
        return self._twins.get(value) or self._new_twin(value)

    def _new_twin(self, func: FunctionType) -> FunctionType:
        code, live, old_cells = func.__code__, func.__globals__, func.__closure__ or ()
        read = _names(code, _READS)
        # Python assigns straight into a function's globals, which must then be the module's own.
        names = live if _names(code, _WRITES) or read & _SEE_ALL_NAMES else _Globals(live)
        cells = tuple(
            cell if id(cell) in self._assigned_cells or cell == CellType() else CellType() for cell in old_cells
        )
        twin = self._twins[func] = FunctionType(code, names, func.__name__, func.__defaults__, cells)
        for attribute in ("__kwdefaults__", "__dict__", "__qualname__", "__annotations__"):
            setattr(twin, attribute, getattr(func, attribute))
        # Filled last, as a function may name itself.
        for old, new in zip(old_cells, cells, strict=True):
            if new is not old:
                new.cell_contents = self.twin(old.cell_contents)
        for name in read if names is not live else ():
            known = live if name in live else vars(builtins)
            if name in known and (id(live), name) not in self._assigned_names:
                names[name] = self.twin(known[name])
        return twin


def _is_imported(func: FunctionType) -> bool:
    """Whether it is a function of some other module than the script or notebook, whose state is its own affair."""
    module = func.__globals__.get("__name__", "__main__")
    return module != "__main__" and getattr(sys.modules.get(module), func.__qualname__, None) is func


def _names(code: CodeType, operations: tuple[str, ...]) -> set[str]:
    return {each.argval for part in _parts(code) for each in dis.get_instructions(part) if each.opname in operations}


def _parts(code: CodeType) -> Iterator[CodeType]:
    """With the comprehensions and functions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _parts(constant)
