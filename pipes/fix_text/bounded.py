"""`ftfy.fix_text` in a time that grows no faster than the text.

ftfy repeats its fixes on a line until nothing changes, and one pass undoes only one layer of damage. It has no setting
that bounds this, so its own code runs here in a second copy of its modules, which other users of ftfy never see.
"""

import importlib.util
import os
import re
import threading
import unicodedata
from types import ModuleType, SimpleNamespace
from typing import Any

import ftfy

from databundle.base.errors import InputError, RowError
from databundle.tokenizers.characters import nfc

MOST_PASSES = 32
LEAST_LENGTH = 8192  # A shorter line may take as much work as one of this length.

_PASSES_BEFORE_TRIAL = 2
_KEPT_LAYERS = 2
_NEST = re.compile(rf"&(?:amp;){{{_KEPT_LAYERS + 1},}}+")

_line = threading.local()  # For the line at hand: the work left, the long passes made, and its last unescaped text.


class _TooDeepError(Exception):
    pass


def fix_text(text: str, config: ftfy.TextFixerConfig, row: int) -> str:
    """`row` gets the blame for a line that needs too many passes."""
    try:
        fixed: str = _ftfy.fix_text(text, config)
    except _TooDeepError:
        problem = (
            f"ftfy needs more than {MOST_PASSES} passes, the limit, over a line of this document: it has mojibake "
            "or entities nested too deeply. Mend or remove the document, or leave out --ftfy."
        )
        raise RowError(row, InputError(problem)) from None
    return fixed


def _fix_line(line: str, config: ftfy.TextFixerConfig) -> Any:
    _line.work, _line.unescaped, _line.long_passes = MOST_PASSES * max(len(line), LEAST_LENGTH), None, 0
    return _plain_fix_line(line, config)


def _counted_pass(text: str, config: ftfy.TextFixerConfig) -> Any:
    _line.work -= len(text)
    if _line.work < 0:
        raise _TooDeepError
    result = _plain_pass(text, config)
    if len(text) > 4 * LEAST_LENGTH and result.text != text:
        _line.long_passes += 1
        if _line.long_passes == _PASSES_BEFORE_TRIAL:
            unchanged = os.path.commonprefix([text, result.text])  # noqa: RUF071  # These are no paths.
            _try_excerpt(text, len(unchanged), config)
    return result


def _try_excerpt(text: str, position: int, config: ftfy.TextFixerConfig) -> None:
    """Passes over mojibake are slow, and the text around a change shows far sooner that there would be too many."""
    work, _line.work = _line.work, MOST_PASSES * LEAST_LENGTH
    _ftfy.fix_encoding(text[max(position - LEAST_LENGTH // 4, 0) :][: LEAST_LENGTH // 2], config)
    _line.work = work


def _unescape_html(text: str) -> str:
    """Skips the rounds that would do nothing but take one layer from each "&amp;amp;amp;"."""
    unescaped = ftfy.fixes.unescape_html(text)
    if text == _line.unescaped and (nests := _NEST.findall(text)) and unescaped == _peeled(text, 1):
        unescaped = _peeled(text, min(nest.count(";") for nest in nests) - _KEPT_LAYERS)
    _line.unescaped = unescaped
    return unescaped


def _peeled(text: str, layers: int) -> str:
    return _NEST.sub(lambda nest: nest[0][: -layers * len("amp;")], text)


def _normalize(form: Any, text: str) -> str:
    return nfc(text) if form == "NFC" else unicodedata.normalize(form, text)


def _copy_of(module: ModuleType) -> Any:
    spec: Any = module.__spec__
    copy = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(copy)
    return copy


_ftfy = _copy_of(ftfy)
_ftfy.fixes = _copy_of(ftfy.fixes)
_ftfy.fixes.ftfy = _ftfy  # It calls back, for mojibake within other text.
_ftfy.FIXERS["unescape_html"] = _unescape_html
_ftfy.unicodedata = SimpleNamespace(normalize=_normalize)
_plain_fix_line, _ftfy.fix_and_explain = _ftfy.fix_and_explain, _fix_line
_plain_pass, _ftfy._fix_encoding_one_step_and_explain = _ftfy._fix_encoding_one_step_and_explain, _counted_pass
