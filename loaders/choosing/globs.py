"""The globs of --include and --exclude, and advice that is written with them."""

import fnmatch
import functools
import glob
import os
import re
from collections.abc import Iterable, Sequence

from databundle.base.flags import in_command
from databundle.base.terminal import log, printable

_NAMES_SHOWN = 5


def some_names(names: Sequence[str], total: int) -> str:
    shown = ", ".join(map(printable, names[:_NAMES_SHOWN]))
    return shown + (f" and {total - _NAMES_SHOWN:,} more" if total > _NAMES_SHOWN else "")


@functools.cache
def _steps(pattern: str) -> tuple[re.Pattern[str] | None, ...]:
    """One for each part of a path; None stands for any number of folders."""
    pattern = pattern.rstrip("/")
    parts = [part for part in pattern.split("/") if part not in ("", ".")] if "/" in pattern else ["**", pattern]
    return tuple(None if part == "**" else re.compile(fnmatch.translate(part)) for part in parts)


def _ends(pattern: str, parts: Sequence[str]) -> set[int]:
    """The numbers of leading parts that the glob matches."""
    ends = {0}
    for step in _steps(pattern):
        if step is None:
            ends = set(range(min(ends), len(parts) + 1))
        elif not (ends := {end + 1 for end in ends if end < len(parts) and step.match(parts[end])}):
            break
    return ends


def covers(pattern: str, path: str) -> bool:
    """Whether the glob matches the file, or a folder or archive that it lies in."""
    return bool(_ends(pattern, path.rstrip("/").split("/")))


def names(pattern: str, path: str) -> bool:
    """Whether the glob matches the file itself."""
    parts = path.split("/")
    return len(parts) in _ends(pattern, parts)


def asks_for_hidden(pattern: str) -> bool:
    """As in a shell, a wildcard does not stand for a leading dot."""
    return bool(re.search(r"(^|/)\.(?!\.?(/|$))", pattern))


def exactly(path: str) -> str:
    """The glob of one path."""
    return glob.escape(path) if "/" in path else "./" + glob.escape(path)


def quoted(patterns: Iterable[str]) -> str:
    """As they would be typed in a shell, or in Python."""
    each = ["'" + printable(pattern).replace("'", "?") + "'" for pattern in dict.fromkeys(patterns)]
    return " ".join(each) if in_command() or len(each) < 2 else f"[{', '.join(each)}]"


def shared_folder(paths: Sequence[str]) -> int:
    """The length of the folder, with its slash, that all the paths lie in."""
    return os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071


def by_extension(paths: Iterable[str]) -> list[str]:
    """Globs for these files and their like."""
    parts = (path.rpartition("/")[2].rpartition(".") for path in paths)
    return list(dict.fromkeys("*." * bool(dot) + glob.escape(last) for _, dot, last in parts))


def report_unmatched(patterns: Iterable[str], place: str, *, has_archives: bool) -> None:
    """With `has_archives`, some members are not known yet."""
    if (shown := quoted(patterns)) and has_archives:
        log.warning("No file in %s matches %s, so it applies only inside archives.", printable(place), shown)
    elif shown:
        log.warning("Nothing in %s matches %s. Check --include and --exclude.", printable(place), shown)
