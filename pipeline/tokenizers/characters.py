"""Finds characters in UTF-8 buffers, and brings texts to NFC, without a pass of Python over the text."""

import unicodedata
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from databundle.ragged import Indexes, Ragged

CODE_POINTS = 0x110000
Table = npt.NDArray[np.bool_]  # One entry for each code point.


class Characters(NamedTuple):
    positions: Indexes
    code_points: npt.NDArray[np.int32]

    @classmethod
    def find(cls, data: npt.NDArray[np.uint8], lowest: int) -> "Characters":
        """At least all the characters from the code point `lowest` on, which is beyond ASCII."""
        positions = np.flatnonzero(data >= chr(lowest).encode(errors="surrogatepass")[0])
        lead, second, third = (data.take(positions + step, mode="clip").astype(np.int32) for step in range(3))
        points = (lead & 0x1F) << 6 | second & 0x3F
        points = np.where(lead >= 0xE0, points << 6 | third & 0x3F, points)
        longest = np.flatnonzero(lead >= 0xF0)
        points[longest] = (points[longest] & 0x7FFF) << 6 | data[positions[longest] + 3] & 0x3F
        return cls(positions, points)

    def within(self, table: Table) -> "Characters":
        chosen = np.flatnonzero(table.take(self.code_points))
        return Characters(self.positions[chosen], self.code_points[chosen])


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
    return Ragged.of_texts(["\n".join([unicodedata.normalize("NFC", line) for line in text]) for text in lines])
