"""GPT-NeoX's way of reading, which is that of lm_dataformat, without its bugs."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import Batch
from databundle.loaders.blocks import NEWLINE, Joined, cut_blocks, find_all, spans, text_blocks
from databundle.loaders.conventions import Conventions
from databundle.loaders.cutting import Entry, Format, Kind, Options, Piece
from databundle.loaders.formats.archives import TAR, ZIP
from databundle.loaders.formats.dat import DAT
from databundle.loaders.formats.json_array import JSON
from databundle.loaders.formats.jsonl import JSON_LINES
from databundle.loaders.formats.text import PLAIN_TEXT, text_batch, whole_document
from databundle.loaders.records import TEXT

_BETWEEN_ITEMS = "\n\n"
_BOOKKEEPING = re.compile(r"(^|/)(\.(?!\.?/)|_SUCCESS$|_(common_)?metadata$)|\.meta/|\.(bin|idx)$")


def _cut_whole(entry: Entry) -> Iterator[Piece]:
    return whole_document(text_blocks(entry, verbatim=True), entry.source)


def _cut_raw_lines(entry: Entry) -> Iterator[Piece]:
    blocks = text_blocks(entry, verbatim=True)
    return cut_blocks(blocks, _parse_raw_lines, entry.source, "GPT-NeoX reads this file line by line.", ending=b"")


def _parse_raw_lines(pieces: Sequence[Piece], options: Options) -> Batch:
    joined = Joined.of(pieces)
    newlines = find_all(joined.data, NEWLINE)
    offsets = np.union1d(newlines + 1, joined.offsets)
    return text_batch(spans(joined.data, offsets), *joined.places(offsets[:-1], newlines), options)


_WHOLE = Kind(Format("text", _cut_whole))
_OPENWEBTEXT_PART = Kind(TAR, "xz", _WHOLE)
# The first match counts, and letter case matters.
_KINDS = {
    "openwebtext.tar.xz": Kind(TAR, "xz", _OPENWEBTEXT_PART),
    "*urlsf_subset*_data.xz": _OPENWEBTEXT_PART,
    "*.txt": Kind(PLAIN_TEXT),
    "*.zip": Kind(ZIP, None, _WHOLE),
    "*.tar.gz": Kind(TAR, "gzip", _WHOLE),
    "*.jsonl": Kind(JSON_LINES),
    "*.jsonl.zst": Kind(JSON_LINES, "zstd"),
    "*.jsonl.zst.tar": Kind(TAR, None, Kind(JSON_LINES, "zstd")),
    "*.json.zst": Kind(JSON, "zstd"),
    "*.dat.zst": Kind(DAT, "zstd"),
    "*.json.gz": Kind(JSON, "gzip"),
    "*.jsonl.gz": Kind(JSON_LINES, "gzip"),
    "*.gz": Kind(Format("text", _cut_raw_lines), "gzip"),
}


class NeoX(Conventions):
    recursive = False
    finds_splits = False
    keeps_bom = True
    checks_content = False

    def kind(self, name: str, format: str | None) -> Kind | None:
        """A file that GPT-NeoX would refuse is read by our own rules."""
        return (None if format else self.listed_kind(name, None)) or super().kind(name, format)

    def listed_kind(self, path: str, format: str | None) -> Kind | None:
        if format:
            return None if _BOOKKEEPING.search(path) else self.kind(path, format)
        name = path.rpartition("/")[2]
        return next((kind for pattern, kind in _KINDS.items() if fnmatchcase(name, pattern)), None)

    def member_kind(self, name: str, archive: Kind, format: str | None) -> Kind | None:
        if not format:
            return archive.members or _WHOLE
        return None if _BOOKKEEPING.search(name) else super().member_kind(name, archive, format)

    def is_litter(self, path: str) -> bool:
        return False

    def document(self, value: Any) -> Any:
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            return _BETWEEN_ITEMS.join(value)
        return "" if value is None else value

    def documents(self, column: pa.Array) -> pa.Array:
        if column.type == TEXT:
            return column
        import pyarrow.compute as pc

        return pc.binary_join(column, pa.scalar(_BETWEEN_ITEMS, TEXT))
