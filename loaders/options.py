"""How to read: the checked options of `load`, and the limits on one record."""

from __future__ import annotations

import codecs
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

from databundle.base.errors import InputError, UsageError

if TYPE_CHECKING:
    from databundle.loaders.conventions import Conventions

MAX_RECORD_BYTES = 1 << 30
MAX_NESTING = 200


def check_record_size(size: int, place: str, remedy: str, share: int = 1) -> None:
    """Refuse a record that is over the limit, or over 1/`share` of it."""
    if size > (limit := MAX_RECORD_BYTES // share):
        raise InputError(f"{place}: a record is larger than the limit of {limit:,} bytes. {remedy}")


@dataclass(frozen=True)
class Options:
    conventions: Conventions
    format: str | None = None
    keys: tuple[str, ...] = ("text",)
    columns: tuple[tuple[str, str], ...] = ()  # Pairs of a key in the input and its field.
    all_columns: bool = False  # A record may then lack a column. With no `columns`, each batch has what it meets.
    headers: tuple[str, ...] | None = None
    delimiter: str | None = None
    encoding: str = "utf-8"
    split_docs: str | None = None
    doc_separator: str | None = None
    max_errors: int = sys.maxsize  # A batch with more bad records fails its run, so parsing stops there.

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding)
        except (LookupError, ValueError):
            raise UsageError(f"--encoding {self.encoding!r} is unknown. Try utf-16, cp1252 or gb18030.") from None
        if self.split_docs not in (None, "line", "paragraph"):
            raise UsageError(f"--split-docs is line or paragraph, not {self.split_docs!r}.")
        if self.doc_separator == "":
            raise UsageError("--doc-separator is empty.")
        if self.doc_separator and self.split_docs:
            raise UsageError("Pass --split-docs or --doc-separator, not both.")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise UsageError(f"--delimiter is one character, and no quote or line end: not {self.delimiter!r}.")
        if len(set(self.fields)) < len(self.fields):
            raise UsageError(f"A field is named twice in {list(self.fields)}.")
        if not self.fields and not self.all_columns:
            raise UsageError("There is nothing to read: name a field in json_keys or columns.")

    @property
    def fields(self) -> tuple[str, ...]:
        return (*self.keys, *(name for _, name in self.columns))

    @property
    def required(self) -> tuple[str, ...]:
        """The keys that every record must have."""
        return self.keys if self.all_columns else (*self.keys, *(key for key, _ in self.columns))

    @property
    def lone_key(self) -> str | None:
        """The key that a bare text stands for, unless more than one is asked of each record."""
        return None if len(self.required) > 1 else (*self.required, "text")[0]

    @property
    def is_utf8(self) -> bool:
        return codecs.lookup(self.encoding).name in ("utf-8", "utf-8-sig")
