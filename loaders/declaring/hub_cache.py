"""The Hub's cache: each file is a blob, and a link to it in the snapshot of every revision that has it."""

import re

from databundle.base.errors import InputError
from databundle.loaders.declaring.declaration import Folder

SNAPSHOT = r"snapshots/[0-9a-f]{40}/"

_MAIN = "refs/main"


def current_snapshot(folder: Folder) -> str | None:
    """The folder of the main branch, or of the only revision. None if this is no such cache."""
    snapshots = sorted({found[0] for found in map(re.compile(SNAPSHOT).match, folder.under("snapshots/")) if found})
    if not snapshots or not (folder.under("refs/") or folder.under("blobs/")):
        return None
    if _MAIN in folder.under(_MAIN):
        main = f"snapshots/{folder.read(_MAIN).decode(errors='replace').strip()}/"
        if main in snapshots:
            return main
    if len(snapshots) > 1:
        choices = " or ".join(folder.flag([folder.address(each)]) for each in snapshots[:4])
        raise InputError(f"{folder.place} has several snapshots, and none is the main branch. Choose one: {choices}.")
    return snapshots[0]
