"""How kernels are compiled and cached, and the types in their signatures."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import xxhash

from databundle.base.errors import require

numba, extending = require("numba", "curate"), require("numba.extending", "curate")

Function = TypeVar("Function", bound=Callable[..., Any])
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}


def reads(dtype: str, dimensions: int = 1) -> Any:
    """The type of a contiguous array that a kernel only reads, as it must Arrow's."""
    return numba.types.Array(getattr(numba.types, dtype), dimensions, "C", readonly=True)


def writes(dtype: str, dimensions: int = 1) -> Any:
    return reads(dtype, dimensions).copy(readonly=False)


INT, FLOAT, BOOL = numba.types.int64, numba.types.float64, numba.types.boolean
TEXTS = (reads("uint8"), reads("int64"))  # The values and the offsets of a Ragged.


def kernel(*argument_types: Any) -> Callable[[Function], Function]:
    """With types, a kernel for Python to call. It is compiled or loaded on import, and so before any worker is forked.

    Without, a helper that is compiled into its callers. It cannot allocate, which spares it the counting of
    references. Import helpers and constants by name, not their module.
    """

    def decorate(function: Function) -> Function:
        # Numba names the cache after the function, and would notice changes in its own file only.
        function.__qualname__ += "_" + _fingerprint(function)
        if not argument_types:
            return cast(Function, extending.register_jitable(forceinline=True, _nrt=False, **_OPTIONS)(function))
        compiled: Any = numba.njit(nogil=True, **_OPTIONS)(function)
        # Numba tries the package's folder and then the user's cache folder. With neither, every run compiles.
        with suppress(RuntimeError):
            compiled.enable_caching()
        compiled.compile(argument_types)
        compiled.disable_compile()
        return cast(Function, compiled)

    return decorate


def _fingerprint(function: Callable[..., Any]) -> str:
    """Of its file, and of the kernels and constants that the file has imported or computed so far."""
    digest = xxhash.xxh3_64(Path(inspect.getfile(function)).read_bytes() + Path(__file__).read_bytes())
    for name, value in function.__globals__.items():
        if extending.is_jitted(value) or inspect.isfunction(value):
            digest.update(value.__qualname__.encode())
        elif isinstance(value, np.ndarray | np.generic):
            digest.update(value.tobytes())
        elif isinstance(value, int | float | bytes | str) and not name.startswith("__"):
            digest.update(repr(value).encode())
    return digest.hexdigest()
