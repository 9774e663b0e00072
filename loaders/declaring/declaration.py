"""What the readers of cards, saved datasets and tables share: a folder to look at, and their answer."""

from __future__ import annotations

import json
import shlex
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from databundle.loaders.cutting import Options


class Declared(NamedTuple):
    """Paths are relative to the folder. Every file is in a split, or left out by its own name or a folder's."""

    splits: dict[str, list[str]]
    left_out: dict[str, str]
    options: Options


@dataclass(frozen=True)
class Folder:
    paths: list[str]  # Sorted.
    read: Callable[[str], bytes]
    options: Options
    place: str
    is_packed: bool = False  # Whether it lies in an archive, where --input cannot name it.

    def under(self, prefix: str) -> list[str]:
        return self.paths[bisect_left(self.paths, prefix) : bisect_left(self.paths, prefix + "\U0010ffff")]

    def inside(self, root: str) -> Folder:
        """`root` is empty, or ends in a slash."""
        paths = [path.removeprefix(root) for path in self.under(root)]
        return replace(self, paths=paths, read=lambda path: self.read(root + path), place=self.address(root))

    def address(self, path: str) -> str:
        return f"{self.place.rstrip('/')}/{path}".rstrip("/")

    def json(self, path: str) -> Any:
        """None if it is missing, or is no JSON."""
        try:
            return json.loads(self.read(path)) if path in self.under(path) else None
        except (json.JSONDecodeError, UnicodeError, RecursionError):
            return None

    def is_data(self, path: str) -> bool:
        if path.endswith("/"):
            return False
        return self.options.conventions.listed_kind(path, self.options.format) is not None

    def flag(self, inputs: Iterable[str]) -> str:
        return f"`--input {shlex.join(inputs)}`" + " (unpack the archive first, and name its folder)" * self.is_packed

    def reading(self, splits: dict[str, list[str]], reason: Callable[[str], str]) -> Declared:
        """These files, and a reason for each of the others."""
        chosen = {path for paths in splits.values() for path in paths}
        return Declared(splits, {path: reason(path) for path in self.paths if path not in chosen}, self.options)
