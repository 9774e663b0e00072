"""Finds characters in UTF-8 buffers, and brings texts to NFC, without a pass of Python over the text."""

import unicodedata
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from databundle.arrays.ragged import Indexes, Ragged
from databundle.tokenizers import bits

CODE_POINTS = 0x110000
Table = npt.NDArray[np.bool_]  # One entry for each code point.

# For each first byte of a UTF-8 sequence, the bits of it that belong to the code point.
_LEAD_BITS = np.repeat(np.array([0x7F, 0x1F, 0x0F, 0x07], np.uint8), [0xC0, 0x20, 0x10, 0x10])
_FEW_MARKS = 128


class Characters(NamedTuple):
    positions: Indexes
    code_points: npt.NDArray[np.int32]

    @classmethod
    def at(cls, data: npt.NDArray[np.uint8], positions: Indexes) -> "Characters":
        leads = data.take(positions)
        points = (leads & _LEAD_BITS.take(leads)).astype(np.int32)
        for offset, least_lead in enumerate((0xC0, 0xE0, 0xF0), 1):
            if (longer := leads >= least_lead).any():
                points = np.where(longer, points << 6 | data[offset:].take(positions, mode="clip") & 0x3F, points)
        return cls(positions, points)

    def within(self, table: Table) -> "Characters":
        chosen = np.flatnonzero(table.take(self.code_points))
        return Characters(self.positions[chosen], self.code_points[chosen])


class Finder:
    """Finds at least the characters of a table that are beyond ASCII. Two bytes rule out most of the others."""

    def __init__(self, table: Table) -> None:
        self._openings = np.zeros((256, 256), bool)
        second = slice(0x80, 0xC0)
        self._openings[0xC2:0xE0, second] = table[0x80:0x800].reshape(-1, 64)
        self._openings[0xE0:0xF0, second] = table[:0x10000].reshape(-1, 64, 64).any(axis=2)
        self._openings[0xE0, :0xA0] = False  # Those have shorter spellings.
        self._openings[0xF0:, second] = table[0x10000:].any()
        self._least_lead = min(np.flatnonzero(self._openings.any(axis=1)).tolist(), default=None)

    def find(self, data: npt.NDArray[np.uint8]) -> Characters:
        if (least := self._least_lead) is None:
            return Characters.at(data, np.zeros(0, np.int64))
        positions = bits.places_of(bits.where(data, lambda block: block >= least))
        openings = data.take(positions).astype(np.uint16) << 8 | data[1:].take(positions)
        return Characters.at(data, positions.take(np.flatnonzero(self._openings.take(openings))))


def unsettled_table(assigned: list[str]) -> Table:
    """The characters that NFC may change, move, or join to the one before. It leaves text without them alone."""
    table = np.zeros(CODE_POINTS, bool)
    table[0x1161:0x11C3] = True  # Hangul vowels and finals compose by rule, not by table.
    for character in assigned:
        if unicodedata.combining(character) or not unicodedata.is_normalized("NFC", character):
            table[ord(character)] = True
        elif (parts := unicodedata.decomposition(character)) and not parts.startswith("<"):
            table[int(parts.split()[-1], 16)] = True
    return table


def rows_outside_nfc(texts: Ragged, unsettled: Characters) -> Indexes:
    """NFC restarts at every settled character, so each unsettled run and the character before it tell."""
    positions, points = unsettled
    if not len(positions):
        return positions
    rows = texts.rows_at(positions)
    stops = positions + 2 + (points >= 0x800) + (points >= 0x10000)
    starts = positions - 1
    for _ in range(3):
        starts -= texts.values.take(starts, mode="clip") & 0xC0 == 0x80
    starts = np.maximum(starts, np.maximum(texts.offsets[rows], np.concatenate([[0], stops[:-1]])))
    runs = texts.between(starts, stops)
    if unicodedata.is_normalized("NFC", str(runs.values.data, "utf-8")):
        return positions[:0]
    rows, firsts = np.unique(rows, return_index=True)
    by_row = Ragged(runs.values, runs.offsets[np.append(firsts, len(runs))])
    changed: Indexes = rows[[not unicodedata.is_normalized("NFC", text) for text in by_row.texts()]]
    return changed


def in_nfc(texts: Ragged) -> Ragged:
    # Line by line, as most lines pass the quick check that spares them the work.
    lines = (text.split("\n") for text in texts.texts())
    return Ragged.of_texts(["\n".join(map(nfc, text)) for text in lines])


def nfc(text: str) -> str:
    """Python puts combining marks in order by insertion, in quadratic time, so it gets a long run of them sorted."""
    if len(text) > _FEW_MARKS and _has_many_marks(text):
        parts = (unicodedata.normalize("NFD", text[at : at + _FEW_MARKS]) for at in range(0, len(text), _FEW_MARKS))
        points = np.frombuffer("".join(parts).encode("utf-32-le", "surrogatepass"), "<u4")
        distinct = np.unique(points)
        table = np.zeros(distinct[-1] + 1, np.uint8)
        table[distinct] = [unicodedata.combining(chr(point)) for point in distinct.tolist()]
        classes = table[points]
        text = str(points[np.lexsort((classes, np.cumsum(classes == 0)))].data, "utf-32-le", "surrogatepass")
    return unicodedata.normalize("NFC", text)


def _has_many_marks(text: str) -> bool:
    """A long run of marks fills one of the blocks, and the first character rules out nearly every other block."""
    blocks = range(0, len(text) - _FEW_MARKS + 1, _FEW_MARKS)
    return any(_is_mark(text[at]) and all(map(_is_mark, text[at : at + _FEW_MARKS])) for at in blocks)


def _is_mark(character: str) -> bool:
    return character >= "\u0300" and unicodedata.combining(unicodedata.normalize("NFD", character)[0]) > 0
