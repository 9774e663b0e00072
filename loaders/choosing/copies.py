"""Finds a file that lies beside a packed copy of itself."""

import re
from collections.abc import Collection, Sequence

from databundle.base.errors import InputError
from databundle.base.terminal import printable
from databundle.loaders.choosing import globs
from databundle.loaders.compression import COMPRESSIONS

_PACKING = re.compile(rf"(?i)(\.(?:zip|tar|tgz|tbz2|txz|tzst))?(\.(?:{'|'.join(COMPRESSIONS)}))?$")
_ADVISED = 50


def copies(paths: Collection[str], packed: Sequence[str]) -> dict[str, str]:
    """Each of the `packed` paths whose contents seem to be among `paths` once more, and that other file or folder."""
    if not packed:
        return {}
    others = {path: path for path in set(paths).difference(packed)}
    found, archives = {}, []
    for path in packed:
        ending = _PACKING.search(path, max(len(path) - 10, 0))
        assert ending
        stem = path[: ending.start()]
        if (other := others.setdefault(stem, path)) != path:
            found[path] = other
        elif ending[1]:
            archives.append((path, stem))
    if archives:
        unpacked = {}
        for path in sorted(set(paths).difference(packed)):
            unpacked[path.rpartition(".")[0]] = folder = path
            while (folder := folder.rpartition("/")[0]) and unpacked.get(folder) != folder + "/":
                unpacked[folder] = folder + "/"
        for path, stem in archives:
            # What a zip holds is known from its listing, so a file of the same stem proves nothing.
            if stem in unpacked and (unpacked[stem].endswith("/") or not path.lower().endswith(".zip")):
                found[path] = unpacked[stem]
    return found


def read_twice(place: str, found: dict[str, str], paths: Collection[str], for_both: str) -> InputError:
    packed, other = next(iter(found.items()))
    patterns = globs.by_extension(found)
    if any(globs.covers(pattern, path) for path in paths if path not in found for pattern in patterns):
        patterns = [globs.exactly(path) for path in list(found)[:_ADVISED]]
    more = f", and so do {len(found) - 1:,} more" if len(found) > 1 else ""
    return InputError(
        f"In {place}, {printable(packed)} lies beside {printable(other)}{more}, so the same documents may be read "
        f"twice. If one is a copy of the other, pass --exclude {globs.quoted(patterns)}. "
        f"If they differ, pass {for_both}."
    )
