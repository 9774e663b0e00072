"""A vocabulary at rest: as JSON values, and in fastNLP's text format.

That format has no way to spell a tab, a line end or anything but a str. Such words are written as JSON, and two more
header lines, which fastNLP skips, give our version and say which rows and settings those are.
"""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from databundle.base.errors import InputError, UsageError

VERSION = 1
_LEFT_OUT, _NEVER_BUILT = -1, -2
_SETTINGS = ("max_size", "min_freq", "unknown", "padding", "rebuild")
_UNFIT_IN_WORD = re.compile("[\t\n\r\ud800-\udfff]")
_FIT_SPECIAL = re.compile("(?!None$)[^\\s\ud800-\udfff]+")


def special_indexes(padding: Any, unknown: Any) -> dict[Any, int]:
    specials = dict.fromkeys(word for word in (padding, unknown) if word is not None)
    return {word: index for index, word in enumerate(specials)}


class Stored(NamedTuple):
    max_size: int | None
    min_freq: int | None
    unknown: Any
    padding: Any
    rebuild: bool
    counts: Mapping[Any, int]
    table: dict[Any, int] | None  # None if it was never built.
    no_create: set[Any]

    def rows(self) -> Iterator[tuple[Any, int, int, int]]:
        """Word, count, index and flag: the counted words, then whatever else the settings cannot bring back."""
        table, absent = self.table or {}, _NEVER_BUILT if self.table is None else _LEFT_OUT
        for word, count in self.counts.items():
            yield word, int(count), table.get(word, absent), int(word in self.no_create)
        implied = special_indexes(self.padding, self.unknown)
        for word, index in table.items():
            if word not in self.counts and implied.get(word) != index:
                yield word, 0, index, 0

    @classmethod
    def of(cls, settings: Mapping[str, Any], rows: Iterable[tuple[Any, int, int, int]]) -> Stored:
        counts, no_create, built = {}, set(), not settings["rebuild"]
        table = special_indexes(settings["padding"], settings["unknown"])
        for word, count, index, flag in rows:
            if count:
                counts[word] = count
            if flag:
                no_create.add(word)
            if index >= 0:
                table[word] = index
            built |= index != _NEVER_BUILT
        in_order = dict(sorted(table.items(), key=lambda entry: entry[1])) if built else None
        return cls(*(settings[name] for name in _SETTINGS), counts, in_order, no_create)  # type: ignore[call-arg]

    def to_json(self) -> dict[str, Any]:
        settings = {name: _to_json(getattr(self, name)) for name in _SETTINGS}
        return {"version": VERSION, **settings, "rows": [[_to_json(word), *rest] for word, *rest in self.rows()]}

    @classmethod
    def from_json(cls, state: Mapping[str, Any]) -> Stored:
        _check_version(state["version"], "The vocabulary")
        rows = ((_from_json(word), *rest) for word, *rest in state["rows"])
        return cls.of({name: _from_json(state[name]) for name in _SETTINGS}, rows)


def _to_json(word: Any) -> Any:
    if isinstance(word, np.generic):
        word = word.item()
    if word is None or isinstance(word, str | int | float):
        return word
    if isinstance(word, tuple):
        return list(map(_to_json, word))
    if isinstance(word, bytes):
        return {"bytes": word.hex()}
    raise UsageError(f"The word {word!r} cannot be saved. Use strings, numbers, bytes or tuples of them as words.")


def _from_json(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_from_json, value))
    return bytes.fromhex(value["bytes"]) if isinstance(value, dict) else value


def _check_version(version: int, subject: str) -> None:
    if version > VERSION:
        raise InputError(f"{subject} has format version {version}, and this reads up to {VERSION}. Upgrade databundle.")


def write(stored: Stored, target: str | os.PathLike[str] | IO[str]) -> None:
    as_json: list[str] = []

    def spelt(word: Any, place: int | str) -> str:
        as_json.append(str(place))
        return json.dumps(_to_json(word), separators=(",", ":")).replace(" ", "\\u0020")

    header = {name: getattr(stored, name) for name in _SETTINGS}
    for name in ("unknown", "padding"):
        if (word := header[name]) is not None and not (isinstance(word, str) and _FIT_SPECIAL.fullmatch(word)):
            header[name] = spelt(word, name)
    lines = []
    for row, (word, count, index, flag) in enumerate(stored.rows()):
        fits = isinstance(word, str) and not _UNFIT_IN_WORD.search(word)
        lines.append(f"{word if fits else spelt(word, row)}\t{count}\t{index}\t{flag}\n")
    if as_json:
        header |= {"databundle_version": VERSION, "as_json": ",".join(as_json)}
    text = "".join([*(f"{name}\t{value}\n" for name, value in header.items()), "\n", *lines])
    if isinstance(target, str | os.PathLike):
        Path(target).expanduser().write_text(text, encoding="utf-8", newline="\n")
    else:
        target.write(text)


def read(source: str | os.PathLike[str] | IO[str]) -> Stored:
    is_path = isinstance(source, str | os.PathLike)
    name = str(source if is_path else getattr(source, "name", "The vocabulary stream"))
    try:
        text = Path(source).expanduser().read_text("utf-8") if isinstance(source, str | os.PathLike) else source.read()
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    # Not `splitlines`, which also cuts at characters that words may hold.
    lines = enumerate((line.rstrip("\n") for line in io.StringIO(text.removeprefix("\ufeff"), newline=None)), 1)
    header: dict[str, str] = {}
    for _, line in lines:
        if header and not line.strip():
            break
        header.update([(parts[0], parts[1])] if len(parts := line.split(None, 1)) == 2 else [])
    settings, as_json = _settings(header, name)
    stored = Stored.of(settings, _rows(lines, as_json, name))
    if stored.table and list(stored.table.values()) != list(range(len(stored.table))):
        place = next(place for place, index in enumerate(stored.table.values()) if place != index)
        raise InputError(
            f"{name}: an index is missing or used twice, near {place}. Restore the file, or save it again."
        )
    return stored


def _settings(header: Mapping[str, str], name: str) -> tuple[dict[str, Any], set[str]]:
    if missing := [setting for setting in _SETTINGS if setting not in header]:
        raise InputError(
            f"{name} has no {missing[0]!r} line at its top, so Vocabulary.save did not write it. "
            "For a BERT vocab.txt, use load_tokenizer."
        )
    as_json = set(header.get("as_json", "").strip().split(","))
    readers: dict[str, Any] = {"max_size": int, "min_freq": int, "databundle_version": int}
    readers["rebuild"] = lambda value: bool(["false", "true"].index(value.lower()))
    settings = {}
    for setting, value in header.items():
        reader = _read_json if setting in as_json else readers.get(setting, str)
        try:
            settings[setting] = None if value.strip() == "None" else reader(value.strip())
        except (ValueError, KeyError):
            raise InputError(f"{name}: {setting} cannot be {value!r}. Mend that line.") from None
    _check_version(settings.get("databundle_version") or VERSION, name)
    return settings, as_json


def _read_json(text: str) -> Any:
    return _from_json(json.loads(text))


def _rows(lines: Iterable[tuple[int, str]], as_json: set[str], name: str) -> Iterator[tuple[Any, int, int, int]]:
    seen = set()
    for row, (number, line) in enumerate(entry for entry in lines if entry[1].strip()):
        try:
            text, count, index, flag = line.rsplit("\t", 3)
            word = _read_json(text) if str(row) in as_json else text
            parsed = word, int(count), int(index), int(flag)
        except (ValueError, KeyError):
            raise InputError(
                f"{name}, line {number}: expected a word, its count, its index and 0 or 1, with tabs between them, "
                f"not {line[:80]!r}. Mend that line."
            ) from None
        if word in seen:
            raise InputError(f"{name}, line {number}: {word!r} is listed twice. Remove one of its lines.")
        seen.add(word)
        yield parsed
