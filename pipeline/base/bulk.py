"""The operations of `storage` on many files at once. Within a call there is no order; on return all is durable."""

import contextlib
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from databundle.base import storage
from databundle.base.addresses import is_remote, open_filesystem
from databundle.base.requests import concurrently, copy_object, remove_paths

_FEW = 8  # Asking for so few files is quicker than listing their folder, which may hold a great many others.


def sizes(addresses: Iterable[str]) -> dict[str, int]:
    """The sizes of those files that exist."""
    found: dict[str, int | None] = {}
    for folder, files in _by_folder(addresses).items():
        if not is_remote(folder):
            found.update(zip(files, concurrently(storage.size, files), strict=True))
        elif len(files) <= _FEW:
            found |= {file: storage.size(file) for file in files}
        else:
            listed = storage.sizes_in(folder)
            found |= {file: listed.get(posixpath.basename(file)) for file in files}
    return {file: size for file, size in found.items() if size is not None}


def move(targets: Mapping[str, str], known_sizes: Mapping[str, int]) -> None:
    """Each source to its target. Those are in one folder. On an object store, sources may outlive a crash."""
    (folder,) = _by_folder(targets.values())
    filesystem, folder_path = open_filesystem(folder)
    paths = _paths([*targets, *targets.values()])

    def move_one(source: str) -> None:
        with storage.explained(target := targets[source], "write"):
            if is_remote(folder):
                copy_object(filesystem, paths[source], paths[target], known_sizes[source])
            else:
                os.replace(paths[source], paths[target])

    if not is_remote(folder):
        with storage.explained(folder, "write"):
            os.makedirs(folder_path, exist_ok=True)
    concurrently(move_one, list(targets))
    if is_remote(folder):
        remove(list(targets))
    else:
        _sync_folders(targets.values())


def remove(addresses: Sequence[str]) -> None:
    """The files are all on one disk or in one bucket. Some may be gone already."""
    if not addresses:
        return
    with storage.explained(posixpath.dirname(addresses[0]), "write"):
        remove_paths(open_filesystem(addresses[0])[0], list(_paths(addresses).values()))
    if not is_remote(addresses[0]):
        _sync_folders(addresses)


def _paths(addresses: Sequence[str]) -> dict[str, str]:
    return {address: open_filesystem(address)[1] for address in addresses}


def _by_folder(addresses: Iterable[str]) -> dict[str, list[str]]:
    folders = defaultdict(list)
    for address in addresses:
        folders[posixpath.dirname(address)].append(address)
    return folders


def _sync_folders(addresses: Iterable[str]) -> None:
    for folder, files in _by_folder(addresses).items():
        with storage.explained(folder, "write"), contextlib.suppress(FileNotFoundError):
            storage.sync_folder(storage.absolute(files[0]))
