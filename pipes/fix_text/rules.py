"""What ftfy would do to a character or a line, read from ftfy's own tables and functions."""

import re
import sys
import unicodedata
from functools import cache

import ftfy
import numpy as np
import numpy.typing as npt
from ftfy import badness, chardata

# The traits of a character, as bits.
NOT_ASCII = 1  # ftfy looks for mojibake only in lines that have one.
MAPPED = 2  # It is replaced or removed, whatever stands around it.
COMBINES = 4  # NFC may change it, or what it is mapped to, or join that to a neighbour.
AMPERSAND = 8  # It may start an HTML entity.
HARD = 16  # What becomes of it depends on its neighbours, so its line is left to ftfy.
_UNSEEN = 255

# In the order in which ftfy applies them. Apart from CR LF, they take one character at a time.
_CHARACTER_FIXERS = (
    "fix_c1_controls",
    "fix_latin_ligatures",
    "fix_character_width",
    "uncurl_quotes",
    "fix_line_breaks",
    "remove_control_chars",
)
_ENCODING_OPTIONS = ("fix_encoding", "restore_byte_a0", "replace_lossy_sequences", "decode_inconsistent_utf8")
_OTHER_OPTIONS = ("unescape_html", "remove_terminal_escapes", "fix_surrogates", "normalization", "max_decode_length")

# RE2's \s and \w are ASCII only. These match all that Python's do, and more, which only sends more lines to ftfy.
_WIDER = {r"\s": r"[^\x00-\x08\x21-\x7f]", r"\w": r"[0-9A-Za-z_\x{80}-\x{10ffff}]"}
_PATTERN_PART = re.compile(r"\[(?:\\.|[^]\\])+]|\\.|#[^\n]*|\(\?|.", re.DOTALL)
_NOT_PORTABLE = re.compile(r"\\[^x\W]|^\(\?$|^\$$")


class Rules:
    """The rules under one configuration. A character is looked up when it first occurs, which keeps set-up short."""

    def __init__(self, config: ftfy.TextFixerConfig) -> None:
        self.config = config
        self.mojibake = to_re2(badness.BADNESS_RE)
        self.entity = to_re2(chardata.HTML_ENTITY_RE)
        self._fixers = [ftfy.FIXERS[name] for name in _CHARACTER_FIXERS if getattr(config, name)]
        self._traits = np.full(sys.maxunicode + 1, _UNSEEN, np.uint8)

    def mapped(self, text: str) -> str:
        for fixer in self._fixers:
            text = fixer(text)
        return text

    def traits(self, code_points: npt.NDArray[np.int32]) -> npt.NDArray[np.uint8]:
        traits = self._traits.take(code_points)
        if not len(unseen := code_points[traits == _UNSEEN]):
            return traits
        for code_point in set(unseen.tolist()):
            self._traits[code_point] = self._traits_of(chr(code_point))
        return self._traits.take(code_points)

    def _traits_of(self, character: str) -> int:
        mapped = self.mapped(character)
        starts_escape = character == "\x1b" and self.config.remove_terminal_escapes
        return (
            NOT_ASCII * (not character.isascii())
            | MAPPED * (mapped != character)
            | COMBINES * (self.config.normalization is not None and any(map(_combines, mapped)))
            | AMPERSAND * (character == "&" and bool(self.config.unescape_html))
            | HARD * (starts_escape or unicodedata.category(character) == "Cs")
        )


@cache
def rules_for(config: ftfy.TextFixerConfig) -> Rules | None:
    """None if this release of ftfy has a fix that is unknown here: then all text must go through ftfy."""
    known = {*_CHARACTER_FIXERS, *_ENCODING_OPTIONS, *_OTHER_OPTIONS, "explain"}
    printable = "".join(map(chr, range(0x20, 0x7F)))
    if set(config._fields) != known or config.normalization not in ("NFC", None):
        return None
    rules = Rules(config)
    return rules if rules.mapped(printable) == printable else None


def to_re2(pattern: re.Pattern[str]) -> str:
    """A pattern for Arrow that matches wherever this one does: everywhere, if RE2 might misread its syntax."""
    parts = _PATTERN_PART.findall(pattern.pattern)
    if pattern.flags & re.VERBOSE:
        parts = [part for part in parts if not part.startswith("#") and part not in " \t\n\r\v\f"]
    if pattern.flags & ~(re.VERBOSE | re.UNICODE) or any(_NOT_PORTABLE.search(p) for p in parts if p not in _WIDER):
        return ""
    return "".join(_WIDER.get(part, part) for part in parts)


def _combines(character: str) -> bool:
    """Judged by Python's Unicode data, which ftfy uses. Arrow's is of another version."""
    if character.isascii():
        return False
    first = unicodedata.normalize("NFD", character)[0]
    return (
        bool(unicodedata.combining(first)) or not unicodedata.is_normalized("NFC", character) or first in _followers()
    )


@cache
def _followers() -> frozenset[str]:
    """The characters that come after the first in some decomposition, and so may be joined to what precedes them."""
    separated = np.zeros((sys.maxunicode, 2), "<u4")
    separated[:, 0] = np.arange(1, sys.maxunicode + 1)
    text = unicodedata.normalize("NFD", str(separated.data, "utf-32-le", "ignore"))
    decomposed = np.frombuffer(text.encode("utf-32-le"), "<u4")
    return frozenset(map(chr, set(decomposed[1:][(decomposed[1:] > 0) & (decomposed[:-1] > 0)].tolist())))
