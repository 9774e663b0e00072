"""Dataset cards: the configurations and splits in the YAML of a README, as `datasets` understands them."""

import posixpath
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from databundle.base.errors import DataBundleError, InputError
from databundle.base.terminal import log
from databundle.loaders.choosing.splits import ORDER, mark_of
from databundle.loaders.cutting import Options
from databundle.loaders.declaring.declaration import Declared, Folder

CARD = "README.md"

Config = dict[str, Any]

_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?\s*---[ \t]*[\r\n]+(.*?)[\r\n]---", re.DOTALL)
_NEVER_DATA = ("config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "dummy_data.zip")
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_KEYWORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_IN_FOLDER_NAME = r"(^|[-._ 0-9/])({})([-._ 0-9][^/]*)?/"
_IN_FILE_NAME = r"(^|[-._ 0-9/])({})[-._ 0-9][^/]*$"
_CONFIGS_SHOWN = 8


def from_card(folder: Folder, name: str | None = None) -> Declared | None:
    """The configuration with this name, or else the default one. None if the card declares no file that is here."""
    try:
        configs = _configs(folder)
        splits_of = cache(lambda name: _splits(folder, configs[name]))
        if not configs or (chosen := _choose(folder, configs, name, splits_of)) is None:
            return None
        splits = splits_of(chosen)
        options = _options(folder, configs[chosen], [path for paths in splits.values() for path in paths])
    except DataBundleError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(
            f"The configs in {folder.address(CARD)} are not valid ({' '.join(str(error).split())}). "
            "Mend them, or give the data files themselves."
        ) from None
    for split in [split for split, paths in splits.items() if not paths]:
        log.warning("%s declares the split %s, but none of its files is there.", folder.address(CARD), split)
        del splits[split]
    other = f"not in the card's configuration {chosen}"
    found = folder.reading(splits, lambda path: "the dataset's card" if path == CARD else other)
    if repeats_the_names(folder, found):  # Such a folder is read in the same order with its card and without.
        found = found._replace(splits={split: sorted(splits[split]) for split in ORDER if split in splits})
    return found._replace(options=options)


def repeats_the_names(folder: Folder, found: Declared) -> bool:
    """Whether all the data is read, each file in the split that its name gives."""
    if any(map(folder.is_data, found.left_out)) or found.options != folder.options:
        return False
    named = {(split, *mark_of(path)[0]) for split, paths in found.splits.items() for path in paths}
    return named <= {("train",), ("train", "train")} or named == {(split, split) for split in found.splits}


def _configs(folder: Folder) -> dict[str, Config]:
    front = _FRONT_MATTER.match(folder.read(CARD))
    if not front or b"config_name" not in front[1] or b"configs" not in front[1]:
        return {}
    import yaml  # type: ignore[import-untyped,unused-ignore]

    try:
        card = yaml.load(front[1], getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.YAMLError as error:
        raise ValueError(error) from None
    # Older cards list only the names.
    return {str(each["config_name"]): each for each in card.get("configs") or () if not isinstance(each, str)}


def _choose(
    folder: Folder, configs: dict[str, Config], name: str | None, splits_of: Callable[[str], dict[str, list[str]]]
) -> str | None:
    def is_here(name: str) -> bool:
        return any(splits_of(name).values())

    if name is not None:
        if name not in configs or not is_here(name):
            here = list(filter(is_here, configs))[:_CONFIGS_SHOWN]
            raise InputError(f"Configuration {name!r} not found in {folder.place}, which has the files of {here}.")
        return name
    defaults = [name for name, config in configs.items() if name == "default" or config.get("default")]
    if len(defaults) == 1 and is_here(defaults[0]):
        return defaults[0]
    here = list(filter(is_here, configs))  # A download often has only some.
    if len(here) > 1:
        one, both = (folder.flag(f"hf:{folder.place}:{name}" for name in here[:count]) for count in (1, 2))
        names = ", ".join(here[:_CONFIGS_SHOWN]) + ", ..." * (len(here) > _CONFIGS_SHOWN)
        raise InputError(
            f"{folder.address(CARD)} declares several configurations ({names}), which may overlap, and no default "
            f"among them. Choose one with {one}, or several with {both}."
        )
    if not here:
        log.warning("None of the files that %s declares is there, so it is ignored.", folder.address(CARD))
    return here[0] if here else None


def _splits(folder: Folder, config: Config) -> dict[str, list[str]]:
    base, given = config.get("data_dir") or "", config.get("data_files")
    if given is None:
        return _by_name(_matches(folder, posixpath.join(base, "**")), posixpath.normpath(base) + "/")
    if isinstance(given, list) and any(isinstance(entry, dict) for entry in given):
        if len(patterns := {str(entry["split"]): entry["path"] for entry in given}) < len(given):
            raise ValueError("a split is named twice")
    else:
        patterns = {"train": given}
    return {
        split: [
            path
            for pattern in (its if isinstance(its, list) else [its])
            for path in _matches(folder, posixpath.join(base, pattern))
        ]
        for split, its in patterns.items()
    }


def _matches(folder: Folder, pattern: str) -> list[str]:
    from fsspec.utils import glob_translate

    pattern = posixpath.normpath(pattern)
    if not (candidates := folder.under(re.split(r"[*?\[]", pattern)[0])):
        return []
    fits = re.compile(glob_translate(pattern)).match
    unasked = set(_NEVER_DATA) - {posixpath.basename(pattern)}
    hidden = _hidden_parts(pattern)
    return [
        path
        for path in filter(fits, candidates)
        if (name := path.rpartition("/")[2]) not in unasked and _hidden_parts(path) == hidden and folder.is_data(name)
    ]


def _hidden_parts(path: str) -> int:
    """A pattern reaches such files and folders only by spelling out how their names begin."""
    return f"/{path}".count("/.") + f"/{path}".rpartition("/")[0].count("/__")


def _by_name(paths: list[str], base: str) -> dict[str, list[str]]:
    """For a configuration that lists no files: the first of these rules that finds any."""
    splits: dict[str, list[str]] = {}
    for path in paths:
        if shard := _SHARD.fullmatch(path.removeprefix(base)):
            splits.setdefault(shard[1], []).append(path)
    for rule in (_IN_FOLDER_NAME, _IN_FILE_NAME):
        splits = splits or {
            split: found
            for split, words in _KEYWORDS.items()
            if (found := [path for path in paths if re.search(rule.format(words), path.removeprefix(base))])
        }
    return splits or {"train": paths}


def _options(folder: Folder, config: Config, paths: list[str]) -> Options:
    """What the card says on reading the files, unless a flag says otherwise."""
    options = folder.options
    kinds = (options.conventions.kind(path, options.format) for path in paths)
    formats = {kind.format.name for kind in kinds if kind}
    if formats == {"text"} and not (options.split_docs or options.doc_separator):
        unit = config.get("sample_by", "line")
        options = replace(options, split_docs=None if unit == "document" else unit)
    names, delimiter = config.get("column_names") or config.get("names"), config.get("delimiter") or config.get("sep")
    if options.is_utf8 and not (decoded := replace(options, encoding=config.get("encoding") or "utf-8")).is_utf8:
        options = decoded
    return replace(
        options,
        headers=options.headers or (tuple(map(str, names)) if names else None),
        delimiter=options.delimiter or (None if delimiter == ("\t" if formats == {"TSV"} else ",") else delimiter),
        records_key=options.records_key or config.get("field"),
    )
