"""Puts finished output in place of what was there, so that no moment shows a pair that does not belong together.

Everything is first complete under temporary names. A journal then lists the moves, and from that point on the
replacement is carried through, by this run or the next. Each step can be repeated, and none needs an atomic rename.
"""

import json
import posixpath
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatch
from itertools import chain, groupby
from typing import NamedTuple

from databundle.base import bulk, storage
from databundle.base.addresses import redact
from databundle.base.errors import InputError
from databundle.store.dropped import DROPPED_LIST
from databundle.store.manifest import KEYS_FOLDER, Manifest, Pair, Places, to_json

_VERSION = 1
_REPORTS = "report*.html"
_SIDECARS = ("tokenizer-*.json", "words-*.json", "bad_records.jsonl", DROPPED_LIST, _REPORTS)
_USUAL_LAST = ".idx"  # Of a journal that names none.


class Staged(NamedTuple):
    """A complete shard that is not yet under its final name."""

    pair: Pair
    files: dict[str, str]  # Where each is now, by extension, in the order in which they are to appear.
    provenance: str


class StagedFile(NamedTuple):
    """A complete sidecar that may be too large to hold."""

    address: str
    record: storage.FileRecord


Sidecars = Mapping[str, bytes | StagedFile]


def work_folder(places: Places) -> str:
    return f"{places.meta}/work"


def journal_of(places: Places) -> str:
    return f"{places.meta}/commit.json"


def commit(
    places: Places,
    manifest: Manifest,
    pairs: Sequence[Staged],
    extensions: Sequence[str],
    sidecars: Sidecars,
    settings: Mapping[str, bytes],
    earlier: Sequence[str],
) -> None:
    """`manifest` gains the records of the sidecars. The `earlier` files that nothing replaces are removed."""
    staging = f"{work_folder(places)}/{uuid.uuid4().hex}"
    moves = {staged.files[end]: places.pair(staged.pair["name"]) + end for end in extensions for staged in pairs}
    moves |= {staged.provenance: places.provenance(staged.pair["name"]) for staged in pairs}
    # Settings are for editing, so the manifest holds no checksum of them.
    for name, data in {**sidecars, **settings}.items():
        address = f"{staging}/{name}"
        address, record = data if isinstance(data, StagedFile) else (address, storage.put(address, data))
        is_key = name.startswith(f"{KEYS_FOLDER}/")
        moves[address] = places.stored_key(name) if is_key else places.sidecar(name)
        if is_key:
            manifest.setdefault("stored_keys", {})[name] = record
        elif name in sidecars:
            manifest["sidecars"][name] = record
    storage.put(f"{staging}/manifest", to_json(manifest))
    moves[f"{staging}/manifest"] = places.manifest

    targets = set(moves.values())
    folder = posixpath.dirname(places.prefix).rstrip("/") + "/"
    journal = {
        "version": _VERSION,
        "stale": [address.removeprefix(folder) for address in earlier if address not in targets],
        "moves": [[source.removeprefix(folder), target.removeprefix(folder)] for source, target in moves.items()],
    }
    if extensions[-1] != _USUAL_LAST:
        journal["last"] = extensions[-1]
    storage.put(journal_of(places), to_json(journal))
    carry_through(places)


def earlier_files(
    places: Places, shards: Sequence[str], extensions: Sequence[str], patterns: Sequence[str]
) -> list[str]:
    """Found from the .meta folder and not from the manifest, which may be the very thing that is damaged."""
    kinds = (*_SIDECARS, *patterns)
    sidecars = [name for name in storage.names_in(places.meta) if any(fnmatch(name, kind) for kind in kinds)]
    files = [places.pair(name) + extension for extension in reversed(extensions) for name in shards]
    keys = map(places.stored_key, storage.names_in(f"{places.meta}/{KEYS_FOLDER}"))
    return [*files, *map(places.provenance, places.recorded_shards()), *map(places.sidecar, sidecars), *keys]


def earlier_reports(places: Places) -> list[str]:
    return [places.sidecar(name) for name in storage.names_in(places.meta) if fnmatch(name, _REPORTS)]


def carry_through(places: Places) -> None:
    """Finish the replacement that the journal describes, if there is one."""
    if not storage.exists(journal_of(places)):
        return
    journal = json.loads(storage.read(journal_of(places)))
    if journal["version"] > _VERSION:
        raise InputError(f"{redact(journal_of(places))} is from a newer databundle. Upgrade to finish that run.")
    folder = posixpath.dirname(places.prefix)
    stale = [posixpath.join(folder, name) for name in journal["stale"]]
    moves = [(posixpath.join(folder, source), posixpath.join(folder, target)) for source, target in journal["moves"]]
    if any(".." in name.split("/") or name.startswith("/") for name in chain(journal["stale"], *journal["moves"])):
        raise InputError(f"{redact(journal_of(places))} names files outside its folder. Delete it and run again.")
    sizes = bulk.sizes(source for source, _ in moves)
    sources = {target: source for source, target in moves if source in sizes}
    # Without its last file a shard is none, so all of those go before any other is touched.
    seals = (journal.get("last", _USUAL_LAST), "/manifest.json")
    unsealed = [target for target in reversed(sources) if target.endswith(seals)]
    for phase in chain(_phases(unsealed, seals), _phases(stale, seals)):
        bulk.remove(phase)
    for phase in _phases(sources, seals):
        bulk.move({sources[target]: target for target in phase}, sizes)
    for emptied in {posixpath.dirname(address) for address in stale} - {folder}:
        storage.remove_if_empty(emptied)
    storage.remove_folder(work_folder(places))
    storage.remove(journal_of(places))


def _phases(addresses: Iterable[str], seals: tuple[str, ...]) -> Iterator[list[str]]:
    """Runs of files of one kind in one folder. Order matters between kinds, but not between shards."""

    def kind(address: str) -> tuple[str, str, bool]:
        folder, name = posixpath.split(address)
        return folder, name.rpartition("_")[2].partition(".")[2], address.endswith(seals)

    return (list(phase) for _, phase in groupby(addresses, kind))
