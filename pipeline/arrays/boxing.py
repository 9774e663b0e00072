"""Cells that have no Arrow type, as JSON in which every object is one {tag: content} pair."""

from __future__ import annotations

import base64
import json
import os
import pickle
import sys
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from databundle.base.errors import InputError
from databundle.execution.processes import pickled

_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_PLAIN_DTYPES = "biufcmMSU"


class Shelf:
    """Holds arbitrary objects for the cells that refer to them. Whoever keeps the cells must keep the shelf.

    A shelf that `pickles` puts the object in the cell instead, to cross between processes. Such a cell is unpickled
    only if it bears the random token of a shelf that is alive here, which no data file can.
    """

    def __init__(self, *, pickles: bool = False, token: str | None = None) -> None:
        self.token = token or os.urandom(16).hex()
        self.pickles = pickles
        self.objects: list[Any] = []
        _shelves[self.token] = self
        if pickles:
            PICKLING_SHELVES.append(self)

    def put(self, value: Any) -> list[Any]:
        if self.pickles:
            return [self.token, _text(pickled(value))]
        self.objects.append(value)
        return [self.token, len(self.objects) - 1]

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.token, self.pickles, self.objects)


_shelves: weakref.WeakValueDictionary[str, Shelf] = weakref.WeakValueDictionary()
PICKLING_SHELVES: list[Shelf] = []  # Ours, and those of the processes that sent us work or data.
PICKLED = Shelf(pickles=True)


def _arrive(token: str, pickles: bool, objects: list[Any]) -> Shelf:
    if (shelf := _shelves.get(token)) is None:
        shelf = Shelf(pickles=pickles, token=token)
        shelf.objects = objects
    return shelf


def _take(token: str, place: int | str) -> Any:
    if (shelf := _shelves.get(token)) is None:
        raise InputError("A cell refers to a Python object of another process. Turn such cells into plain data first.")
    return shelf.objects[place] if isinstance(place, int) else pickle.loads(base64.b64decode(place))


def box(value: Any, shelf: Shelf) -> bytes:
    try:
        tagged = _tagged(value, shelf)
    except RecursionError:  # It contains itself.
        tagged = {"object": shelf.put(value)}
    # Escapes would not do: JSON reads two lone surrogates in a row as one character.
    return _encode_json(tagged).encode(errors="surrogatepass")


def unbox(data: bytes) -> Any:
    return _decode_json(data.decode(errors="surrogatepass"))


def _tagged(value: Any, shelf: Shelf) -> Any:
    kind = type(value)
    if value is None or kind in (str, bool, float):
        return value
    if kind is int:
        return value if value.bit_length() <= 64 else {"int": [hex(value)]}  # Python limits decimal digits.
    if kind is list:
        return [_tagged(item, shelf) for item in value]
    if kind in _COLLECTIONS.values():
        return {kind.__name__: [_tagged(item, shelf) for item in value]}
    if kind in _MAPPINGS.values():
        return {kind.__name__: [[_tagged(key, shelf), _tagged(item, shelf)] for key, item in value.items()]}
    return _tagged_leaf(value) or {"object": shelf.put(value)}


def _tagged_leaf(value: Any) -> dict[str, list[Any]] | None:
    kind = type(value)
    if kind in (bytes, bytearray):
        return {kind.__name__: [_text(value)]}
    if kind is complex:
        return {"complex": [value.real, value.imag]}
    if kind is range:
        return {"range": [value.start, value.stop, value.step]}
    if kind in (Decimal, date, np.str_):
        return {kind.__name__: [str(value)]}
    if kind is timedelta:
        return {"timedelta": [value.days, value.seconds, value.microseconds]}
    if kind in (datetime, time):
        zone = value.tzinfo.key if type(value.tzinfo) is ZoneInfo else None
        if zone or type(value.tzinfo) in (type(None), timezone):
            return {kind.__name__: [value.isoformat(), zone, value.fold]}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in _PLAIN_DTYPES:
        return {"ndarray" if kind is np.ndarray else "scalar": _array_content(np.asarray(value))}
    if kind is getattr(sys.modules.get("torch"), "Tensor", None):
        try:
            return {"tensor": _array_content(value.numpy())}
        except (TypeError, RuntimeError):  # On a GPU, in a graph, or of a dtype that NumPy lacks.
            return None
    return None


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _array_content(array: Any) -> list[Any]:
    return [array.dtype.str, array.shape, _text(array.tobytes())]


def _array(dtype: str, shape: list[int], data: str) -> Any:
    return np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()


def _tensor(*content: Any) -> Any:
    import torch

    return torch.from_numpy(_array(*content))


def _moment(kind: Any) -> Callable[..., Any]:
    def read(text: str, zone: str | None, fold: int) -> Any:
        moment = kind.fromisoformat(text)
        return moment.replace(tzinfo=ZoneInfo(zone) if zone else moment.tzinfo, fold=fold)

    return read


_LEAVES: dict[str, Callable[..., Any]] = {
    "int": lambda digits: int(digits, 16),
    "bytes": base64.b64decode,
    "bytearray": lambda data: bytearray(base64.b64decode(data)),
    "complex": complex,
    "range": range,
    "Decimal": Decimal,
    "date": date.fromisoformat,
    "str_": np.str_,
    "timedelta": timedelta,
    "datetime": _moment(datetime),
    "time": _moment(time),
    "ndarray": _array,
    "scalar": lambda *content: _array(*content)[()],
    "tensor": _tensor,
    "object": _take,
}


def _untagged(pair: dict[str, Any]) -> Any:
    ((tag, content),) = pair.items()
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](content)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(content))
    return _LEAVES[tag](*content)


_encode_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_decode_json = json.JSONDecoder(object_hook=_untagged).decode
