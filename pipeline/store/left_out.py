"""The files that lay among a run's input and were not read, in a list of bounded size."""

from collections import Counter
from collections.abc import Iterable
from typing import TypedDict

from databundle.recipe.partition import Origin

_MOST_FILES, _MOST_REASONS = 1000, 50


class _File(TypedDict):
    name: str
    reason: str


class LeftOutFiles(TypedDict):
    count: int
    reasons: dict[str, int]  # The commonest.
    files: list[_File]  # The first of each reason, then the second of each, and so on.


def list_left_out(origins: Iterable[Origin]) -> LeftOutFiles | None:
    shared = {id(origin.left_out): origin.left_out for origin in origins}  # The splits of one load have one list.
    files = dict.fromkeys(file for each in shared.values() for file in each)
    counts: Counter[str] = Counter()
    turns = {}
    for file in files:
        counts[file.reason] += 1
        turns[file] = counts[file.reason]
    if not files:
        return None
    listed = sorted(files, key=turns.__getitem__)[:_MOST_FILES]
    return {
        "count": len(files),
        "reasons": dict(counts.most_common(_MOST_REASONS)),
        "files": [{"name": name, "reason": reason} for name, reason in listed],
    }


def first_left_out(left_out: LeftOutFiles, count: int) -> list[str]:
    """A line for each of the first files, and one for all the others."""
    lines = [f"{file['name']} ({file['reason']})".replace("\n", r"\n") for file in left_out["files"][:count]]
    more = left_out["count"] - len(lines)
    return lines + [f"and {more:,} more"] * (more > 0)
