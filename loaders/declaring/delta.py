"""Delta tables. A file that a commit has replaced stays on the disk, so only the log knows which files count."""

import json
import re
from typing import Any
from urllib.parse import unquote

from databundle.base.errors import InputError
from databundle.loaders.declaring.declaration import Declared, Folder

LOG = "_delta_log/"

_COMMIT = re.compile(LOG + r"(\d{20})\.json")
_SPLIT_PARTITION = re.compile(r"(?:^|/)split=([\w-]+)/")
# The features that leave the rows of a file as they are, or whose use `from_delta` can see.
_HARMLESS = {"columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "v2Checkpoint", "vacuumProtocolCheck"}


def unreadable_table(folder: Folder, kind: str, problem: str) -> InputError:
    export = f'spark.read.format("{kind.lower()}").load(TABLE).write.parquet(FOLDER)'
    return InputError(
        f"The {kind} table {folder.place} {problem}, so its files may hold other rows than it does. "
        f"Export it as plain Parquet, as with `{export}`, and give that folder."
    )


def from_delta(folder: Folder) -> Declared:
    try:
        live = _live_files(folder)
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError, RecursionError):
        raise unreadable_table(folder, "Delta", "has a damaged log") from None
    if absent := sorted(live - set(folder.paths)):
        raise InputError(f"The Delta table {folder.place} lacks its file {absent[0]}. Copy the whole table again.")
    if not live:
        raise InputError(f"The Delta table {folder.place} is empty: its log leaves no file. Give another input.")
    splits: dict[str, list[str]] = {}
    for path in sorted(live):
        splits.setdefault(named[1] if (named := _SPLIT_PARTITION.search(path)) else "train", []).append(path)
    return folder.reading(
        splits, lambda path: "the Delta table's log" if path.startswith(LOG) else "not in the Delta table as it is now"
    )


def _live_files(folder: Folder) -> set[str]:
    commits = [found for found in map(_COMMIT.fullmatch, folder.under(LOG)) if found]
    versions = [int(found[1]) for found in map(re.compile(LOG + r"(\d{20})\.").match, folder.under(LOG)) if found]
    if [int(commit[1]) for commit in commits] != list(range(min(max(versions, default=0), len(commits)) + 1)):
        raise unreadable_table(folder, "Delta", "has commits that are gone, or kept only in a checkpoint")
    files: dict[str, Any] = {}
    latest: dict[str, Any] = {}
    for commit in commits:
        actions = [json.loads(line) for line in folder.read(commit[0]).splitlines() if line.strip()]
        for action in actions:  # A commit may remove a file and add it again, in either order.
            latest |= action
            if "remove" in action:
                files.pop(unquote(action["remove"]["path"]), None)
        files |= {unquote(each["add"]["path"]): each["add"].get("deletionVector") for each in actions if "add" in each}
    unknown = sorted(set(latest["protocol"].get("readerFeatures") or ()) - _HARMLESS)
    mapping = (latest["metaData"].get("configuration") or {}).get("delta.columnMapping.mode", "none")
    problems = {
        "has deletion vectors": any(files.values()),
        "maps its columns to other names": mapping != "none",
        f"uses {', '.join(unknown)}": unknown,
        "names files by their full address": any(re.match(r"(\w+:)?/", path) for path in files),
    }
    for problem, applies in problems.items():
        if applies:
            raise unreadable_table(folder, "Delta", problem)
    return set(files)
