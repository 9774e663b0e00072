"""Removes the lines that an earlier document has too, such as banners."""

import numpy as np

from databundle.arrays.batch import Batch
from databundle.arrays.cells import evened
from databundle.arrays.conversations import holds_conversations
from databundle.arrays.drops import Matches
from databundle.arrays.ids import Offsets
from databundle.arrays.ragged import Ragged, shaped_like, texts_of
from databundle.base.errors import UsageError
from databundle.pipes.deduplicate.later import later_keys
from databundle.pipes.deduplicate.line_hashes import SHORTEST_LINE, VERSION, long_lines
from databundle.recipe.steps import Description, Records, Scan, StoredAs

REASON = "only repeated lines"
LINES = "repeated lines removed"
BYTES = "bytes of repeated lines removed"

# With 64 bits, 10 billion documents of 50 lines would lose 6,800 lines by chance. With these 96, most likely none.
# `line` counts the long lines of a document.
_KEY = np.dtype([("hash", "<u8"), ("position", "<i8"), ("rest", "<u4"), ("line", "<u4")])
_IDENTITY = ("hash", "rest")
_SETTINGS = {"shortest line": SHORTEST_LINE, "line hash version": VERSION}
_NOT_BLANK = r"[^\t-\r\x1c-\x1f\x85\p{Z}]"  # As for `str.isspace`.


class RepeatedLines(Scan):
    """A line stays, however often, in the first document that has it. It may end in LF, in CRLF, or with its text."""

    def __init__(self, field: str, num_proc: int | None = None) -> None:
        self.reads = self.writes = (field,)
        self.num_proc = num_proc
        self.stored = StoredAs("lines", _SETTINGS, _IDENTITY)

    def keys(self, batch: Batch, positions: Offsets) -> Records:
        if holds_conversations(batch.column(self.reads[0])):
            raise UsageError("The method lines would cut lines out of messages. For conversations, use exact or near.")
        strings, documents = texts_of(batch.column(self.reads[0]), self.reads[0])
        texts = Ragged.of_arrow(strings)
        lines = long_lines(texts)
        firsts = np.searchsorted(lines.starts, _edges(texts, documents))
        keys = np.empty(len(lines.starts), _KEY)
        keys["hash"], keys["rest"] = lines.hashes, lines.rests
        keys["position"] = np.repeat(positions, np.diff(firsts))
        keys["line"] = np.arange(len(keys)) - np.repeat(firsts[:-1], np.diff(firsts))
        return keys

    def reduce(self, keys: Records) -> Records:
        return later_keys(keys, _IDENTITY, ("position", "line"))

    def apply(self, batch: Batch, rows: Offsets, verdicts: Records, matches: Matches | None) -> Batch:
        if not len(rows):
            return batch
        field = self.reads[0]
        column = evened(batch[field], lambda cell: isinstance(cell, str))
        strings, documents = texts_of(column, field)
        texts = Ragged.of_arrow(strings)
        lines, edges = long_lines(texts), _edges(texts, documents)
        chosen = np.searchsorted(lines.starts, edges)[rows] + verdicts["line"]
        order = np.argsort(chosen)
        starts, stops = lines.starts[chosen[order]], lines.stops[chosen[order]]
        left = texts.spliced(starts, stops, Ragged.repeated(0, np.zeros_like(starts), np.uint8))

        is_changed = np.bincount(rows, minlength=len(batch)) > 0
        is_emptied = is_changed & ~Ragged(left.values, _edges(left, documents)).search(_NOT_BLANK, is_changed)
        stays = ~is_emptied[rows]
        batch = batch.counted(LINES, stays.sum(), field).counted(BYTES, (stops - starts)[stays].sum(), field)
        if matches is not None:
            firsts = order[np.searchsorted(rows, np.flatnonzero(is_emptied))]  # The verdict on each one's first line.
            matches = Matches(matches.sources.take(firsts), matches.lines[firsts])
        # First, so that the sizes recorded are those of the text as it came.
        batch = batch.dropping(is_emptied, REASON, field, matches)
        edited = shaped_like(column, left.strings(), documents)
        return batch.with_field(field, edited.filter(~is_emptied) if is_emptied.any() else edited)

    def describe(self) -> Description:
        arguments = {"methods": ["lines"], "field_name": self.reads[0]}
        return {"pipe": "Deduplicate", "arguments": arguments, "settings": _SETTINGS}


def _edges(texts: Ragged, documents: Offsets | None) -> Offsets:
    """Where the bytes of each row start."""
    return texts.offsets if documents is None else texts.offsets[documents]
