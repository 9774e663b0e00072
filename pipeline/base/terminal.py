"""What the library shows while it works: messages, progress bars, and users' text made harmless."""

import functools
import logging
import re
import sys
from typing import Any

from databundle.base.flags import respelled

log = logging.getLogger("databundle")

# C0 and C1 controls can drive a terminal; the bidirectional overrides can reorder a line.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LOG_FILE_INTERVAL = 30


def _respell(record: logging.LogRecord) -> bool:
    record.msg = respelled(str(record.msg))  # The arguments are the user's text.
    return True


log.addFilter(_respell)


def counted(number: int, noun: str) -> str:
    """Such as "1 document" and "2,000 documents"."""
    return f"{number:,} {noun_for(number, noun)}"


def noun_for(number: int, noun: str) -> str:
    return noun + "s" * (number != 1)


def printable(text: str) -> str:
    """Spell out control characters, keeping tabs and newlines."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)


class _LogLines:
    """Turns a bar's redraws into whole lines, for a log file."""

    def write(self, text: str) -> None:
        if line := text.strip():
            print(line, file=sys.stderr)

    def flush(self) -> None:
        sys.stderr.flush()


@functools.cache
def _bar_class() -> Any:
    from tqdm import tqdm

    return type("Bar", (tqdm,), {"monitor_interval": 0})  # No thread of its own, which a fork would cut short.


def progress_bar(total: int | None, description: str, *, unit: str = "B", show: bool = True, initial: int = 0) -> Any:
    """A tqdm bar on stderr. Outside a terminal or notebook it prints a line twice a minute."""
    options: dict[str, Any] = {"delay": 0 if unit == "B" else 0.5, "miniters": 1}
    if not sys.stderr.isatty() and "ipykernel" not in sys.modules:
        options = {"file": _LogLines(), "mininterval": _LOG_FILE_INTERVAL, "maxinterval": 3600, "delay": 1, "ncols": 0}
    return _bar_class()(
        total=total, initial=initial, desc=description, unit=unit, unit_scale=True, disable=not show, **options
    )
