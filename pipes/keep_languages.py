"""Keeps the documents that are written in some languages, as Compact Language Detector 2 finds them."""

import difflib
import importlib.metadata
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from databundle.arrays.batch import Batch
from databundle.arrays.ids import Ids
from databundle.base.errors import UsageError, require
from databundle.pipes.filtering import Filter, Verdicts
from databundle.pipes.whole_texts import pieces, whole_texts
from databundle.tables.refusals import checked_name

_PIECE_BYTES = 1 << 16  # The detector's 32-bit sums overflow on a long text.
_UNKNOWN = "un"
_ISO_CODES = {"iw": "he", "jw": "jv", "zh-Hant": "zh"}
# The detector refuses a text that has controls or noncharacters.
_NONCHARACTERS = "".join(chr(plane << 16 | last) for plane in range(17) for last in (0xFFFE, 0xFFFF))
_REFUSED = re.compile(f"[\0-\x1f\x7f-\x9f\ufdd0-\ufdef{_NONCHARACTERS}]")


class KeepLanguages(Filter):
    """Keeps a document if at least `threshold` of its text is in these languages, taken together.

    The codes are those of ISO 639, such as "en", given one by one or as a list in `codes`. A list of texts is judged
    as one document.
    """

    def __init__(
        self, *languages: str, threshold: float = 0.65, field_name: str = "text", codes: Sequence[str] = ()
    ) -> None:
        known, codes = _languages(), [*languages, *([codes] if isinstance(codes, str) else codes)]
        if not codes:
            raise UsageError("Name at least one language to keep, by a code such as en.")
        for code in codes:
            if not isinstance(code, str):
                raise UsageError(f'Give each language as an argument of its own, as in ("en", "de"), not {code!r}.')
            if code not in known:
                raise UsageError(f"The language code {code!r} is unknown. {_nearest(code)}")
        if not isinstance(threshold, int | float) or not 0 <= threshold <= 0.99:  # The detector rounds shares down.
            raise UsageError(f"The language threshold is a share of the text from 0 to 0.99, not {threshold!r}.")
        self.codes = sorted(set(codes))
        self.threshold = float(threshold)
        self.field_name = checked_name(field_name)
        self.reads = (field_name,)

    def judge(self, batch: Batch) -> Verdicts:
        texts, numbers = whole_texts(batch, self.field_name), dict[str, int]()
        codes = np.zeros(len(texts), np.int32)
        for row in range(len(texts)):
            if reason := self._reason(texts[row]):
                codes[row] = numbers.setdefault(reason, len(numbers) + 1)
        return Verdicts(codes, list(numbers))

    def _reason(self, text: Ids) -> str | None:
        amounts, total = _amounts(text)
        if not amounts:
            return "language_unknown"
        wanted = sum(amounts[code] for code in self.codes)
        if wanted and wanted / total >= self.threshold:
            return None
        [(main, _)] = amounts.most_common(1)
        return f"language_{main}_below_threshold" if main in self.codes else f"language_{main}"

    def describe(self) -> Mapping[str, Any]:
        arguments = {"codes": self.codes, "threshold": self.threshold, "field_name": self.field_name}
        return {"pipe": "KeepLanguages", "arguments": arguments, "pycld2": importlib.metadata.version("pycld2")}

    def __repr__(self) -> str:
        return f"KeepLanguages({', '.join(map(repr, self.codes))})"


def _amounts(text: Ids) -> tuple[Counter[str], int]:
    """How much of a text's letters each language has, and how much there is, in hundredths of a byte."""
    import pycld2

    amounts, total = Counter[str](), 0
    for piece in pieces(text, _PIECE_BYTES):
        # Without the first it skips what follows a "<", and without the second it names no short text's language.
        options = {"isPlainText": True, "bestEffort": True}
        try:
            _, size, found = pycld2.detect(piece, **options)
        except pycld2.error:
            _, size, found = pycld2.detect(_REFUSED.sub(" ", piece.decode()), **options)
        total += 100 * size
        for _, code, percent, _ in found:
            if code != _UNKNOWN and percent * size:
                amounts[_ISO_CODES.get(code, code)] += percent * size
    return amounts, total


@cache
def _languages() -> dict[str, str]:
    """The name for each code that the detector can give."""
    detector = require("pycld2", "curate")
    named = [(name, code) for name, code in reversed(detector.LANGUAGES) if name in detector.DETECTED_LANGUAGES]
    names = {code: name.replace("_", " ").title() for name, code in named}
    return {_ISO_CODES[code]: names[code] for code in _ISO_CODES} | {
        code: name for code, name in names.items() if code not in _ISO_CODES
    }


def _nearest(code: str) -> str:
    known = _languages()
    spellings = {spelling.lower(): each for each, name in known.items() for spelling in (each, name)} | _ISO_CODES
    near = dict.fromkeys(spellings[match] for match in difflib.get_close_matches(code.lower(), spellings, 5, 0.5))
    if not near:
        return f"The codes are {', '.join(sorted(known))}."
    return f"The nearest are {', '.join(f'{each} ({known[each]})' for each in near)}."
