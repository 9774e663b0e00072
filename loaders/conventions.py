"""What names mean and what counts as a document: our own rules. neox.py overrides them."""

import functools
import re
from typing import Any

import pyarrow as pa

from databundle.base.errors import UsageError
from databundle.loaders.choosing import names
from databundle.loaders.compression import COMPRESSIONS
from databundle.loaders.cutting import Kind
from databundle.loaders.formats.catalog import FORMATS, KNOWN, ONLY_BY_FLAG

_SHORT_FORMS = {"tgz": "tar.gz", "tbz2": "tar.bz2", "txz": "tar.xz", "tzst": "tar.zst"}
_EXTENSIONS = {*FORMATS, *COMPRESSIONS, *_SHORT_FORMS}
_OPENWEBTEXT_PART = re.compile(r"urlsf_subset.*_data\.xz$")
_WIKITEXT = re.compile(r"(?i)(^|[./])(train|valid|test)\.(raw|tokens)(?=(\.\w+)?$)")


@functools.cache
def _kind(suffixes: tuple[str, ...]) -> Kind | None:
    """With no suffix but that of a compression, a file is text."""
    if suffixes and suffixes[-1] in _SHORT_FORMS:
        return _kind((*suffixes[:-1], *_SHORT_FORMS[suffixes[-1]].split(".")))
    compression = COMPRESSIONS.get(suffixes[-1]) if suffixes else None
    *inner, last = (suffixes[:-1] if compression else suffixes) or ["text"]
    if (format := FORMATS.get(last)) is None:
        return None
    return Kind(format, compression, _kind(tuple(inner)) if format.is_archive and inner else None)


def _suffixes(name: str) -> tuple[str, ...]:
    """The last few, with "?" for any that means nothing here."""
    _, dot, ending = name.rpartition("/")[2].lstrip(".").partition(".")
    return _meanings(ending, ONLY_BY_FLAG) if dot else ()


@functools.lru_cache(1024)
def _meanings(ending: str, ignored: frozenset[str] = frozenset()) -> tuple[str, ...]:
    parts = ending.lower().split(".")[-4:]
    return tuple(part if part in _EXTENSIONS and part not in ignored else "?" for part in parts)


@functools.cache
def named_kind(format: str) -> Kind:
    """The meaning of --format."""
    suffixes = _meanings(format.lstrip("."))
    if "?" in suffixes or (kind := _kind(suffixes)) is None:
        raise UsageError(f"--format {format!r} is unknown. It is {KNOWN}, or parallel or megatron.")
    return kind


def without_extensions(name: str) -> str:
    while True:
        stem, _, last = name.rpartition(".")
        if not stem or _suffixes("name." + last) == ("?",):
            return name
        name = stem


class Conventions:
    recursive = True
    finds_splits = True
    keeps_bom = False
    checks_content = True  # Whether a file is refused if it holds something else than its name says.

    def kind(self, name: str, format: str | None) -> Kind | None:
        """What a file is. `format` overrides its name, but for the compression or archive that the name shows."""
        suffixes = ("tar", "xz") if _OPENWEBTEXT_PART.search(name) else _suffixes(name)
        by_name = _kind(suffixes) or _kind(_suffixes(_WIKITEXT.sub(r"\1\2.txt", name)))
        if format is None:
            return by_name
        given = named_kind(format)
        if by_name and by_name.format.is_archive and not given.format.is_archive:
            return by_name._replace(members=given._replace(compression=given.compression or _packing(by_name.members)))
        compression = by_name.compression if by_name else COMPRESSIONS.get(suffixes[-1])
        return given._replace(compression=given.compression or compression)

    def listed_kind(self, path: str, format: str | None) -> Kind | None:
        """The same for a file that a folder or glob brought; `path` is relative to that."""
        folder, _, name = path.rpartition("/")
        return None if names.of_folder(folder) or names.of_file(name) else self.kind(path, format)

    def member_kind(self, name: str, archive: Kind, format: str | None) -> Kind | None:
        if format and named_kind(format).format.is_archive:
            format = None
        kind = self.kind(name, format)
        return archive.members if archive.members and (kind is None or not _suffixes(name)) else kind

    def is_litter(self, path: str) -> bool:
        """What macOS leaves in folders and archives."""
        name = path.rpartition("/")[2]
        return name.startswith("._") or name == ".DS_Store" or "__MACOSX/" in path

    def document(self, value: Any) -> Any:
        """What a value that is not a string stands for."""
        return value

    def documents(self, column: pa.Array) -> pa.Array:
        """`document` for a whole column of texts or lists of texts, without nulls."""
        return column


def _packing(kind: Kind | None) -> str | None:
    return kind.compression if kind else None
