"""Turns a list of samples into one padded batch."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from databundle.arrays.batch import DOCUMENT_LENGTHS
from databundle.arrays.ids import offsets_of
from databundle.arrays.padding import (
    FRAMEWORKS,
    EleDtypeUnsupportedError,
    InconsistencyError,
    automatic_backend,
    convert,
    dtype_name,
    pad,
)
from databundle.base.errors import InputError, UsageError
from databundle.base.terminal import log

_VERSION = 1
_BACKENDS = ("auto", "raw", "numpy", *FRAMEWORKS, None)
_SINGLE = "_single"

Key = tuple[Hashable, ...]  # The path to a field through nested mappings.


class _FieldError(UsageError, KeyError):
    __str__ = UsageError.__str__


class _MixedNamesError(UsageError, AssertionError):
    pass


class _Setting(NamedTuple):
    pad_val: Any = 0
    dtype: str | None = None
    backend: str | None = None
    pad_fn: Callable[[list[Any]], Any] | None = None


class _Default(NamedTuple):
    pad_val: Any = 0
    side: str = "right"
    dtype: str | None = None


class Collator:
    """Call it on a list of samples. Every numeric field is padded, and each batch is judged by itself."""

    def __init__(self, backend: str | None = "auto") -> None:
        self.backend = _checked(backend)
        self._settings: dict[Key, _Setting] = {}
        self._ignored: dict[Key, None] = {}
        self._defaults: dict[Key, _Default] = {}

    def __repr__(self) -> str:
        return f"Collator(backend={self.backend!r}, padded={list(self._settings)}, ignored={list(self._ignored)})"

    def set_backend(self, backend: str | None) -> Self:
        self.backend = _checked(backend)
        return self

    def set_pad(
        self,
        field_name: Hashable,
        pad_val: Any = 0,
        dtype: Any = None,
        backend: str | None = "auto",
        pad_fn: Callable[[list[Any]], Any] | None = None,
    ) -> Self:
        """Say how to pad a field. `pad_val=None` leaves it a list; `pad_fn(cells)` overrides everything else."""
        key = self._key(field_name)
        setting = _Setting(_plain(pad_val), None if dtype is None else dtype_name(dtype), _checked(backend), pad_fn)
        for other in (*self._settings, *self._ignored):
            if _inside(key, other) or _inside(other, key):
                raise _clash(key, other)
        if key in self._ignored:
            log.warning("%r was ignored, and is now padded.", _name(key))
            del self._ignored[key]
        self._settings[key] = setting
        return self

    def set_ignore(self, *field_names: Hashable) -> Self:
        """Leave fields out of the batch."""
        keys = [self._key(name) for name in field_names]
        for key in keys:
            if parent := next((other for other in self._settings if _inside(key, other)), None):
                raise _clash(key, parent)
        for key in keys:
            for other in [other for other in self._settings if other == key or _inside(other, key)]:
                log.warning("%r had pad settings, and is now ignored.", _name(other))
                del self._settings[other]
            self._ignored[key] = None
        return self

    def default_pad(self, field_name: str, pad_val: Any, side: str = "right", dtype: Any = None) -> Self:
        """Give the pad value for a field, if it is there and `set_pad` gives none, and the side that it goes on."""
        if side not in ("left", "right"):
            raise UsageError(f"side must be 'left' or 'right', not {side!r}.")
        self._defaults[(field_name,)] = _Default(_plain(pad_val), side, None if dtype is None else dtype_name(dtype))
        return self

    def _move_field(self, old: str, new: str | None) -> None:
        """For DataSet: the settings of a field follow it when it is renamed, and go when it is deleted."""
        tables: list[dict[Key, Any]] = [self._settings, self._ignored, self._defaults]
        for table in tables:
            moved = {(new, *key[1:]): value for key, value in table.items() if key[0] == old and new is not None}
            for key in [key for key in table if key[0] in (old, new)]:
                del table[key]
            table.update(moved)

    def _key(self, field_name: Hashable) -> Key:
        key = field_name if isinstance(field_name, tuple) else (field_name,)
        for other in self._settings:
            if _sample_kind(other) != _sample_kind(key):
                raise _MixedNamesError(
                    f"{_name(key)!r} names a field of {_sample_kind(key)}, but {_name(other)!r} names one of "
                    f"{_sample_kind(other)}. Use one collator for each kind of sample."
                )
        return key

    def __call__(self, batch: Iterable[Any]) -> Any:
        samples = list(batch)
        if not samples:
            raise UsageError("A batch needs at least one sample.")
        backend = automatic_backend() if self.backend == "auto" else self.backend
        rows = [_as_mapping(sample) for sample in samples]
        for key in self._settings:
            if not _has(rows[0], key):
                raise _FieldError(
                    f"set_pad was called for {_name(key)!r}, but the samples have only {list(rows[0])}. "
                    "Mend the name, or cancel the setting with set_ignore."
                )
        collated = self._collate(rows, (), backend, descends=isinstance(samples[0], Mapping))
        if isinstance(samples[0], Mapping):
            if DOCUMENT_LENGTHS in rows[0] and backend:
                collated |= self._boundaries(rows, backend)
            return collated
        return list(collated.values()) if _is_sequence(samples[0]) else collated.get(_SINGLE)

    def _collate(
        self, rows: Sequence[Mapping[Any, Any]], parent: Key, backend: str | None, *, descends: bool = True
    ) -> dict[Any, Any]:
        collated = {}
        for name in dict.fromkeys(name for row in rows for name in row):
            if (key := (*parent, name)) in self._ignored:
                continue
            if lacking := [number for number, row in enumerate(rows) if name not in row]:
                raise _FieldError(
                    f"Sample {lacking[0]} of the batch lacks {_name(key)!r}. Add it, or leave it out with set_ignore."
                )
            cells = [row[name] for row in rows]
            # As in fastNLP, dicts in samples that are lists stay whole, unless a setting names a part of them.
            opens = descends or any(_inside(other, key) for other in (*self._settings, *self._ignored))
            if opens and key not in self._settings and all(isinstance(cell, Mapping) for cell in cells):
                collated[name] = self._collate(cells, key, backend)
            else:
                collated[name] = self._pad(key, cells, backend)
        return collated

    def _pad(self, key: Key, cells: list[Any], backend: str | None) -> Any:
        default = self._defaults.get(key, _Default())
        setting = self._settings.get(key, _Setting(default.pad_val, default.dtype))
        if setting.pad_fn is not None:
            return setting.pad_fn(cells)
        if setting.backend not in ("auto", None):
            backend = setting.backend
        if backend is None or setting.pad_val is None:
            return cells
        try:
            return pad(cells, setting.pad_val, setting.dtype, backend, default.side)
        except (InputError, UsageError) as error:
            asked = key in self._settings and (setting.pad_val != 0 or setting.dtype is not None)
            if not asked and isinstance(error, InconsistencyError | EleDtypeUnsupportedError):
                return cells
            raise type(error)(
                f"Cannot pad {_name(key)!r}: {error}. Change its set_pad or the backend; pad_val=None keeps a list."
            ) from error.__cause__

    def _boundaries(self, rows: Sequence[Mapping[Any, Any]], backend: str) -> dict[str, Any]:
        """What attention over packed rows needs. A row's padding is a segment of its own."""
        first = rows[0]
        lists = [name for name in first if name != DOCUMENT_LENGTHS and _is_row(first[name])]
        wanted = [name for name in ("position_ids", "cu_seqlens") if name not in first and (name,) not in self._ignored]
        if not (lists and wanted and _is_row(first[DOCUMENT_LENGTHS])):
            return {}
        ids = min(lists, key=lambda name: (name != "input_ids", (name,) not in self._defaults))
        width = max(len(row[ids]) for row in rows)
        pads_left = self._defaults.get((ids,), _Default()).side == "left"
        segments: list[int] = []
        for number, row in enumerate(rows):
            lengths, size = [int(length) for length in row[DOCUMENT_LENGTHS]], len(row[ids])
            if sum(lengths) > size or min(lengths, default=0) < 0:
                raise InputError(
                    f"Sample {number} of the batch has {size} ids in {ids!r}, at odds with its {DOCUMENT_LENGTHS} "
                    f"{lengths}. Pack last, or leave out position_ids and cu_seqlens with set_ignore."
                )
            before = width - size if pads_left else 0
            segments += filter(None, [before, *lengths, width - before - sum(lengths)])
        starts = offsets_of(segments)
        positions = (np.arange(starts[-1]) - np.repeat(starts[:-1], segments)).reshape(len(rows), width)
        made = {"position_ids": convert(positions, None, backend), "cu_seqlens": convert(starts, "int32", backend)}
        return {name: made[name] for name in wanted}

    def to_state(self) -> dict[str, Any]:
        """All the settings, as JSON values."""
        for key, setting in self._settings.items():
            if setting.pad_fn is not None:
                raise UsageError(
                    f"The pad_fn of {_name(key)!r} cannot be saved, as no code is stored. "
                    "Call set_pad without it before saving, and with it after loading."
                )
        return {
            "version": _VERSION,
            "backend": self.backend,
            "padded": [[list(key), *setting[:3]] for key, setting in self._settings.items()],
            "ignored": [list(key) for key in self._ignored],
            "defaults": [[list(key), *default] for key, default in self._defaults.items()],
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        try:
            if (version := state["version"]) > _VERSION:
                raise InputError(
                    f"The pad settings have format version {version}, and this reads up to {_VERSION}. "
                    "Upgrade databundle."
                )
            collator = cls(state["backend"])
            collator._settings = {tuple(key): _Setting(*rest) for key, *rest in state["padded"]}
            collator._ignored = dict.fromkeys(map(tuple, state["ignored"]))
            collator._defaults = {tuple(key): _Default(*rest) for key, *rest in state["defaults"]}
        except (KeyError, TypeError) as error:
            raise InputError(f"The stored pad settings are damaged ({error!r}). Save them again.") from error
        return collator

    def __copy__(self) -> Self:
        """A copy whose settings are its own."""
        twin = object.__new__(type(self))
        vars(twin).update({name: dict(value) if type(value) is dict else value for name, value in vars(self).items()})
        return twin


def _checked(backend: str | None) -> str | None:
    if backend not in _BACKENDS:
        raise UsageError(f"The backend must be one of {_BACKENDS}, not {backend!r}.")
    return backend


def _plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value


def _name(key: Key) -> Hashable:
    return key[0] if len(key) == 1 else key


def _inside(key: Key, parent: Key) -> bool:
    return len(key) > len(parent) and key[: len(parent)] == parent


def _clash(key: Key, other: Key) -> Exception:
    return _FieldError(f"{_name(key)!r} overlaps {_name(other)!r}, which is set already. Set a whole or its parts.")


def _sample_kind(key: Key) -> str:
    if key[0] == _SINGLE:
        return "single values"
    return "sequences" if re.fullmatch(r"_\d+", str(key[0])) else "mappings"


def _is_sequence(sample: Any) -> bool:
    return isinstance(sample, Sequence) and not isinstance(sample, str | bytes)


def _is_row(cell: Any) -> bool:
    return _is_sequence(cell) or getattr(cell, "ndim", 0) == 1


def _as_mapping(sample: Any) -> Mapping[Any, Any]:
    if isinstance(sample, Mapping):
        return sample
    return {f"_{place}": cell for place, cell in enumerate(sample)} if _is_sequence(sample) else {_SINGLE: sample}


def _has(row: Any, key: Key) -> bool:
    return not key or (isinstance(row, Mapping) and key[0] in row and _has(row[key[0]], key[1:]))
