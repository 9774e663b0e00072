"""Trainer settings hold absolute paths, which go stale when a run is moved or copied."""

import json
import re
from collections.abc import Iterator

from databundle.base import storage
from databundle.base.addresses import redact
from databundle.base.errors import UnavailableError
from databundle.base.terminal import log
from databundle.formats.megatron_settings import settings_of, yaml_string
from databundle.store.manifest import Manifest, Places

_PATH = re.compile(r'"((?:[^"\\\n]|\\.)*)/([^"/\n]*(?:\\"[^"/\n]*)*)(?<!\\)"')  # Its folder and its name.
_FIRST_NEOX_FORMAT = b"data_impl: mmap\n"


def refresh_settings(places: Places, manifest: Manifest) -> None:
    """Point a finished run's settings at where it is now, keeping the user's edits. Missing ones are written."""
    try:
        for address, data in _outdated(places, manifest):
            storage.put(address, data)
            log.info("Wrote %s with the run's present paths.", redact(address))
    except UnavailableError:
        log.warning("The trainer settings in %s are out of date and cannot be written. %s", *_folder_and_remedy(places))


def warn_of_stale_settings(places: Places, manifest: Manifest) -> None:
    if any(storage.exists(address) for address, _ in _outdated(places, manifest)):
        log.warning("The trainer settings in %s name the folder that the run was in. %s", *_folder_and_remedy(places))


def _folder_and_remedy(places: Places) -> tuple[str, str]:
    return redact(places.meta), f"`databundle blend {redact(places.prefix)}` writes new ones."


def _outdated(places: Places, manifest: Manifest) -> Iterator[tuple[str, bytes]]:
    """Each file that needs writing, with what it should hold."""
    paths = [redact(places.pair(pair["name"])) for pair in manifest["pairs"]]
    for name, fresh in settings_of(places, manifest).items():
        address = places.sidecar(name)
        if not storage.exists(address):
            yield address, fresh
            continue
        stored = storage.read(address)
        if stored.startswith(_FIRST_NEOX_FORMAT):
            log.warning(
                "GPT-NeoX refuses the keys of %s beside most of its configurations. "
                "Delete it and run the run's command again, for a new one.",
                redact(address),
            )
        quoted = [yaml_string(path) if name.endswith(".yml") else json.dumps(path) for path in paths]
        if (moved := _with_paths(stored.decode(errors="surrogateescape"), quoted, address)) is not None:
            yield address, moved.encode(errors="surrogateescape")


def _with_paths(text: str, quoted: list[str], address: str) -> str | None:
    """The text with the pairs in their present folder, or None if it is to stay as it is."""
    present = {path[2]: path[0] for path in map(_PATH.fullmatch, quoted) if path}
    ours = [path for path in _PATH.finditer(text) if path[2] in present]
    if not ours or any(path[0] == present[path[2]] for path in ours):
        return None
    if len({path[1] for path in ours}) > 1:  # The user has added another run's pairs, of the same names.
        log.warning("%s has been edited, and names none of this run's present paths. Mend them.", redact(address))
        return None
    return _PATH.sub(lambda path: present.get(path[2], path[0]), text)
