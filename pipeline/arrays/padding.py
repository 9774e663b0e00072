"""Pads the cells of one field into an array, and hands it to a framework."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from databundle.base.errors import InputError, UsageError

# Each framework's function from NumPy, in the order that "auto" prefers them.
FRAMEWORKS = {"torch": "from_numpy", "paddle": "to_tensor", "jittor": "array", "oneflow": "from_numpy"}
_NUMBER_KINDS = {"b": "bool", "i": "int", "u": "int", "f": "float", "c": "complex"}


class InconsistencyError(InputError):
    """The cells of a field differ in depth, or in the kind of their elements."""


class EleDtypeUnsupportedError(InputError):
    """The elements of a field are not numbers."""


def automatic_backend() -> str:
    """The framework that is calling, else the first one imported, else NumPy."""
    imported = [name for name in FRAMEWORKS if sys.modules.get(name)]
    frame = inspect.currentframe() if len(imported) > 1 else None
    while frame := frame and frame.f_back:
        if (package := frame.f_globals.get("__name__", "").partition(".")[0]) in imported:
            return str(package)
    return imported[0] if imported else "numpy"


def dtype_name(dtype: Any) -> str:
    """One spelling for the types of Python, NumPy and the frameworks. "float" is the backend's usual float."""
    name = getattr(dtype, "__name__", str(dtype)).rpartition(".")[2].lower()
    if name in ("float", "bfloat16"):
        return name
    with contextlib.suppress(TypeError):
        if np.dtype(name).kind in _NUMBER_KINDS:
            return np.dtype(name).name
    raise UsageError(f"dtype must be a type of number, such as int, 'float32' or torch.int32, not {dtype!r}.")


def _is_torch(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


@dataclass
class _Layout:
    """Cells taken apart into blocks, each an array that fills one corner of the batch."""

    blocks: list[tuple[tuple[int, ...], Any]]
    shape: list[int]

    @classmethod
    def of(cls, cells: Sequence[Any]) -> _Layout:
        layout = cls([], [])
        layout._add(cells, ())
        if len({len(path) + block.ndim for path, block in layout.blocks} | {len(layout.shape)}) > 1:
            raise InconsistencyError("its cells are nested to different depths")
        return layout

    def _add(self, value: Any, path: tuple[int, ...]) -> None:
        if isinstance(value, list | tuple):
            self._reach(len(path), [len(value)])
            types = set(map(type, value))
            if not all(issubclass(kind, int | float | complex | np.number | np.bool_) for kind in types):
                for place, item in enumerate(value):
                    self._add(item, (*path, place))
            elif types:
                self.blocks.append((path, _numbers(value, types)))
        else:
            block = value if _is_torch(value) else np.asarray(value if hasattr(value, "dtype") else _scalar(value))
            self._reach(len(path), block.shape)
            self.blocks.append((path, block))

    def _reach(self, depth: int, sizes: Sequence[int]) -> None:
        self.shape += [0] * (depth + len(sizes) - len(self.shape))
        for axis, size in enumerate(sizes, depth):
            self.shape[axis] = max(self.shape[axis], size)

    def fill(self, batch: Any, side: str) -> Any:
        for path, block in self.blocks:
            corner = [slice(size) for size in block.shape]
            if side == "left" and corner:
                corner[-1] = slice(self.shape[-1] - block.shape[-1], None)
            batch[(*path, *corner)] = block
        return batch


def _scalar(value: Any) -> Any:
    return value if isinstance(value, int | float | complex) else None  # None stands for all that is no number.


def _numbers(values: Sequence[Any], types: set[type]) -> npt.NDArray[Any]:
    # An IntEnum is an int, but not to NumPy.
    dtypes: list[Any] = [
        np.dtype(next((base for base in (bool, int) if issubclass(kind, base)), kind)) for kind in types
    ]
    try:
        return np.array(values, _common_dtype(dtypes))
    except OverflowError:
        raise EleDtypeUnsupportedError("it holds an integer that does not fit in 64 bits") from None


def _common_dtype(dtypes: Sequence[np.dtype[Any]]) -> np.dtype[Any]:
    kinds = sorted({_NUMBER_KINDS.get(dtype.kind, "other") for dtype in dtypes})
    if len(kinds) > 1:
        raise InconsistencyError(f"it mixes {' and '.join(kinds)} values")
    if kinds == ["other"]:
        raise EleDtypeUnsupportedError("it does not hold numbers")
    return np.result_type(*dtypes) if dtypes else np.dtype(np.int64)


def _holds(dtype: np.dtype[Any], value: Any) -> bool:
    if dtype.kind in "fc":
        return True
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return bool(low <= value <= high and value == int(value))


def pad(cells: Sequence[Any], value: Any, dtype: str | None, backend: str, side: str = "right") -> Any:
    """One batch, as long as its longest cell in each dimension. `side` applies to the last dimension."""
    layout = _Layout.of(cells)
    if not isinstance(value, int | float):
        raise EleDtypeUnsupportedError(f"the pad value {value!r} is not a number")
    if backend == "torch" and layout.blocks and all(_is_torch(block) for _, block in layout.blocks):
        return _pad_tensors(layout, value, dtype, side)
    layout.blocks = [(path, _from_tensor(block) if _is_torch(block) else block) for path, block in layout.blocks]
    # An empty array is float64 by default, which says nothing about its neighbours.
    telling = [block for _, block in layout.blocks if block.size] or [block for _, block in layout.blocks]
    found = _common_dtype(list({block.dtype for block in telling}))
    if not _holds(found, value):
        found = np.result_type(found, type(value))
    return convert(layout.fill(np.full(layout.shape, value, found), side), dtype, backend)


def _from_tensor(tensor: Any) -> Any:
    return (tensor.float() if dtype_name(tensor.dtype) == "bfloat16" else tensor).numpy(force=True)


def _pad_tensors(layout: _Layout, value: Any, dtype: str | None, side: str) -> Any:
    """Stays in torch, which keeps the device, the gradients and the types that NumPy lacks."""
    tensors = [block for _, block in layout.blocks]
    names = {dtype_name(tensor.dtype) for tensor in [tensor for tensor in tensors if tensor.numel()] or tensors}
    found = _common_dtype([np.dtype(name.replace("bfloat16", "float32")) for name in names])
    name = names.pop() if len(names) == 1 else found.name
    if not _holds(found, value):
        name = "int64" if isinstance(value, int) else "float32"
    torch = sys.modules["torch"]
    batch = layout.fill(tensors[0].new_full(layout.shape, value, dtype=getattr(torch, name)), side)
    if dtype and np.dtype(dtype.replace("bfloat16", "float32")).kind in "iu" and batch.numel():
        _check_range(batch.min().item(), batch.max().item(), dtype)
    return batch.to(getattr(torch, dtype)) if dtype else batch


def _check_range(low: Any, high: Any, dtype: str) -> None:
    limits = np.iinfo(dtype)
    if not limits.min <= low <= high <= limits.max:
        raise InputError(f"its values run from {low} to {high}, which {dtype} cannot hold")


def convert(array: npt.NDArray[Any], dtype: str | None, backend: str) -> Any:
    """The array in the given backend."""
    if dtype == "bfloat16":
        if backend != "torch":
            raise UsageError("bfloat16 needs the torch backend")
        return convert(array, "float32", backend).bfloat16()
    if backend in FRAMEWORKS and (dtype == "float" or (dtype is None and array.dtype == np.float64)):
        dtype = "float32"
    elif backend in FRAMEWORKS and dtype is None and array.dtype in (np.uint16, np.uint32):
        dtype = "int64"  # No framework's embedding takes these, and shards hold them.
    if dtype:
        if np.dtype(dtype).kind in "iu" and array.size:
            _check_range(array.min().item(), array.max().item(), dtype)
        array = array.astype(dtype, copy=False)
    if backend not in FRAMEWORKS:
        return array.tolist() if backend == "raw" else array
    try:
        framework = importlib.import_module(backend)
    except ImportError as error:
        raise UsageError(f"the backend {backend!r} is not installed") from error
    return getattr(framework, FRAMEWORKS[backend])(array)
