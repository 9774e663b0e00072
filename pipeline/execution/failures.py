"""Carries an exception from a worker to the caller, as itself."""

import contextlib
import io
import pickle
import traceback
from collections.abc import Sequence
from types import FunctionType
from typing import Any


def exception_classes() -> list[type]:
    """All that exist. A fork has the same ones, even those that pickle cannot find by name."""
    classes: list[type] = [BaseException]
    for kind in classes:
        classes += type.__subclasses__(kind)
    return classes


def packed(error: BaseException, pickler: Any, inherited: Sequence[type] = ()) -> bytes:
    """`pickler` is the class that pickles what the error holds. `inherited` are classes that the caller has too."""
    numbers = {id(kind): number for number, kind in enumerate(inherited)}

    class Packer(pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> int | None:
            return numbers.get(id(value))

        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, BaseException) and not _pickles_itself(type(value)):
                _, arguments, *state = tuple(value.__reduce__())
                return _rebuilt, (type(value), arguments), (state, _slots(value)), None, None, _restore
            return getattr(super(), "reducer_override", lambda _: NotImplemented)(value)

    report = "".join(traceback.format_exception(error))
    error.add_note("In the worker:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip())
    with contextlib.suppress(Exception):
        Packer(file := io.BytesIO()).dump(error)
        unpacked(file.getvalue(), inherited)
        return file.getvalue()
    return pickle.dumps(RuntimeError(report))  # Not every exception survives pickling; its text always does.


def unpacked(data: bytes, inherited: Sequence[type] = ()) -> BaseException:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, number: int) -> type:
            return inherited[number]

    error: BaseException = Unpacker(io.BytesIO(data)).load()
    return error


def _pickles_itself(kind: type) -> bool:
    return any(isinstance(getattr(kind, name), FunctionType) for name in ("__reduce__", "__reduce_ex__"))


def _slots(error: BaseException) -> dict[str, Any]:
    state = object.__getstate__(error)
    return state[1] if isinstance(state, tuple) else {}


def _rebuilt(kind: type, arguments: tuple[Any, ...]) -> Any:
    """Pickle would call the constructor with `args`, which a constructor of the user's need not take."""
    built_in: Any = next(b for b in kind.__mro__ if b.__module__ == "builtins")
    error = built_in.__new__(kind, *arguments)
    built_in.__init__(error, *arguments)
    return error


def _restore(error: BaseException, stored: tuple[list[dict[str, Any]], dict[str, Any]]) -> None:
    for attributes in (*stored[0], stored[1]):
        for name, value in attributes.items():
            object.__setattr__(error, name, value)
