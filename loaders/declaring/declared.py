"""Folders that say themselves which of their files are data, wherever they lie in a listing."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial

from databundle.base.errors import InputError
from databundle.base.flags import in_command
from databundle.loaders.choosing import globs, names
from databundle.loaders.choosing.splits import mark_of
from databundle.loaders.cutting import Options
from databundle.loaders.declaring.cards import CARD, from_card, repeats_the_names
from databundle.loaders.declaring.declaration import Declared, Folder
from databundle.loaders.declaring.delta import LOG, from_delta, unreadable_table
from databundle.loaders.declaring.hub_cache import SNAPSHOT, current_snapshot
from databundle.loaders.declaring.saved_datasets import DICT_INDEX, STATE, from_saved

_BUNDLE_DATA = r"data-[0-9a-f]{32}/"
# What follows the name of such a folder, in paths that are joined by NUL.
_TABLE_SIGNS = (LOG, r"\.hoodie/", r"metadata/[^/\0]*\.metadata\.json")
_TABLE_LOGS = "|".join(_TABLE_SIGNS)
_SIGNS = [
    *(re.escape(name) + "\0" for name in (CARD, DICT_INDEX, STATE, "bundle.json")),
    *(SNAPSHOT, *_TABLE_SIGNS),
]
_INPUTS_SHOWN = 6


def declared(paths: Collection[str], read: Callable[[str], bytes], options: Options, place: str) -> Declared | None:
    """What to read of a folder, bucket or archive, given all its paths. None if nothing in it declares that."""
    if options.format == "code" or not (roots := _roots(paths)):
        return None
    kind = options.conventions.kind(place.rpartition("/")[2], None)
    is_packed = "." in place.rpartition("/")[2] and bool(kind and kind.format.is_archive)
    folder = Folder(sorted(paths), read, options, place, is_packed)
    if not options.conventions.finds_splits:
        return from_saved(folder)
    wanted = [root for root in roots if not all(_is_excluded(folder, path) for path in folder.under(root))]
    return _among(folder, wanted)


def has_table_log(paths: Collection[str]) -> bool:
    """Such a table keeps files that no longer count, which no name gives away."""
    return bool(re.search(_TABLE_LOGS, "\0".join(paths)))


def _roots(paths: Collection[str]) -> list[str]:
    """The folders that may declare their files, each before those inside it."""
    text, roots = "\0".join(["", *paths, ""]), set()
    for sign in _SIGNS:
        for found in re.finditer(sign, text):
            if text[found.start() - 1] in "/\0":
                roots.add(text[text.rfind("\0", 0, found.start()) + 1 : found.start()])
    return sorted(root for root in roots if not names.of_folder(root.rstrip("/")))


def _among(folder: Folder, roots: list[str]) -> Declared | None:
    parts = dict(_parts(folder, roots))
    if "" in parts:
        return parts[""]
    if all(_is_plain_clone(folder.inside(root), part) for root, part in parts.items()):
        return None
    within = {path for root in parts for path in folder.under(root)}
    rest = _undeclared(replace(folder, paths=[path for path in folder.paths if path not in within]))
    if rest is None or len({part.options for part in [*parts.values(), *[rest] * bool(rest.splits)]}) > 1:
        others = (path.partition("/")[0] for path in folder.paths if path not in within and folder.is_data(path))
        inputs = [folder.address(name) for name in dict.fromkeys([*parts, *others])]
        raise InputError(
            f"{inputs[0]} declares its own files, and is read in another way than what lies beside it. Name each "
            f"input on its own, as in {folder.flag(inputs[:_INPUTS_SHOWN])}"
            + (f" and {len(inputs) - _INPUTS_SHOWN:,} more." if len(inputs) > _INPUTS_SHOWN else ".")
        )
    _refuse_unclear_splits(folder, parts)
    splits, left_out = rest.splits, rest.left_out
    for root, part in parts.items():
        piece = _under(root, _named_by_folder(root, part))
        left_out |= piece.left_out
        for name, paths in piece.splits.items():
            splits.setdefault(name, []).extend(paths)
    return Declared(splits, left_out, next(iter(parts.values())).options)


def _parts(folder: Folder, roots: list[str]) -> Iterator[tuple[str, Declared]]:
    outer = None
    for root in roots:
        if (outer is None or not root.startswith(outer)) and (part := _at_top(folder.inside(root))):
            yield (outer := root), part


def _at_top(folder: Folder) -> Declared | None:
    if folder.under(LOG):
        return from_delta(folder)
    if folder.under(".hoodie/"):
        raise unreadable_table(folder, "Hudi", "has a timeline that is not read here")
    if any(".metadata.json" in path for path in folder.under("metadata/")) and any(
        path.endswith(".avro") for path in folder.under("metadata/")
    ):
        raise unreadable_table(folder, "Iceberg", "has manifests that are not read here")
    if folder.under("bundle.json") and any(re.match(_BUNDLE_DATA, path) for path in folder.under("data-")):
        remedy = folder.flag([folder.place]) if in_command() or folder.is_packed else f"`load({folder.place!r})`"
        raise InputError(
            f"{folder.place} is a saved bundle, which is read alone, with its own splits and from a local disk: "
            f"{remedy}."
        )
    if snapshot := current_snapshot(folder):
        return _from_cache(folder, snapshot)
    return from_saved(folder) or (from_card(folder) if CARD in folder.under(CARD) else None)


def _from_cache(folder: Folder, snapshot: str) -> Declared:
    inner = folder.inside(snapshot)
    found = _among(inner, _roots(inner.paths)) or _undeclared(inner)
    if not found or not found.splits:
        raise InputError(f"{folder.place} is the Hub's cache. Name its snapshot: {folder.flag([inner.place])}.")
    others = {path.partition("/")[0] + "/" * ("/" in path) for path in folder.paths} - {"snapshots/"}
    left_out = dict.fromkeys(sorted(others), "the Hub's cache keeps it beside the snapshots")
    left_out |= {path: "of another revision" for path in folder.under("snapshots/") if not path.startswith(snapshot)}
    found = _under(snapshot, found)
    return found._replace(left_out=found.left_out | left_out)


def _undeclared(folder: Folder) -> Declared | None:
    """Ordinary files that came with declared ones, if they leave no doubt: tables of one kind, clearly named."""
    data = [path for path in folder.paths if folder.is_data(path) and not _is_excluded(folder, path)]
    if any(names.is_doubtful(path.rpartition("/")[2]) for path in data):
        return None
    kinds = {folder.options.conventions.listed_kind(path, folder.options.format) for path in data}
    words = [set(mark_of(path)[0]) for path in data]
    if len(kinds) > 1 or any(kind and kind.format.name == "text" for kind in kinds):
        return None
    if any(words) and any(len(each) != 1 for each in words):
        return None
    splits: dict[str, list[str]] = {}
    for path, its in zip(data, words, strict=True):
        splits.setdefault(min(its, default="train"), []).append(path)
    return folder.reading(splits, partial(_reason, folder))


def _reason(folder: Folder, path: str) -> str:
    above, _, name = path.rpartition("/")
    if within := names.of_folder(above):
        return within[1]
    return names.EXCLUDED if _is_excluded(folder, path) else names.of_file(name) or names.UNKNOWN


def _is_excluded(folder: Folder, path: str) -> bool:
    return any(globs.covers(pattern, path) for pattern in folder.options.exclude)


def _is_plain_clone(folder: Folder, part: Declared) -> bool:
    """Whether its card says nothing that the names of its files do not."""
    return CARD in part.left_out and not folder.under(LOG) and repeats_the_names(folder, part)


def _named_by_folder(root: str, part: Declared) -> Declared:
    words = set(mark_of(root)[0])
    if list(part.splits) == ["train"] and len(words) == 1:
        return part._replace(splits={words.pop(): part.splits["train"]})
    return part


def _refuse_unclear_splits(folder: Folder, parts: dict[str, Declared]) -> None:
    words = {root: set(mark_of(root)[0]) for root, part in parts.items() if list(part.splits) == ["train"]}
    held_out = {root: min(its - {"train"}) for root, its in words.items() if its - {"train"}}
    if held_out and any(len(its) != 1 for its in words.values()):
        apart = folder.flag(f"{held_out.get(root, 'train')}={folder.address(root)}" for root in parts)
        raise InputError(
            f"{folder.address(min(held_out))} may be held out, but not every dataset there names one split. "
            f"Keep it apart with {apart}, or train on all with {folder.flag(map(folder.address, parts))}."
        )


def _under(root: str, part: Declared) -> Declared:
    splits = {name: [root + path for path in paths] for name, paths in part.splits.items()}
    return Declared(splits, {root + path: reason for path, reason in part.left_out.items()}, part.options)
