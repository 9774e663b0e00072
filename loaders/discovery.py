"""From what the user typed to the files of each split."""

import difflib
import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from databundle.base.addresses import is_remote, redact
from databundle.base.errors import InputError, UsageError
from databundle.base.terminal import log, printable
from databundle.loaders import huggingface
from databundle.loaders.cutting import Options
from databundle.loaders.files import File, absolute, base_name, is_web, list_folder, look_up, match
from databundle.loaders.formats.archives import some_names
from databundle.loaders.formats.catalog import KNOWN
from databundle.loaders.formats.text import PLAIN_TEXT
from databundle.loaders.partitions import Input
from databundle.recipe.partition import LeftOut

Path = str | os.PathLike[str]
Splits = dict[str, list[Input]]

CC100_NAME = re.compile(r"cc100-([a-z]{2,3}(?:[-_][A-Za-z]+)?)")
_SPLITS = ("train", "dev", "valid", "validation", "test")
_WORD = re.compile(r"[^\W_]+")
_NOTES = re.compile(r"(^|/)(readme|licen[cs]e|copying|notice)(\.txt)?$", re.IGNORECASE)


class MissingInputError(InputError, FileNotFoundError):
    """A path names nothing."""


def addresses(paths: Path | Iterable[Path]) -> list[str]:
    """Each path, glob, URL or dataset on its own, in a form that means the same from any working folder."""
    found: list[str] = []
    for path in paths if isinstance(paths, Iterable) and not isinstance(paths, str | bytes) else [paths]:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"An input is a path or URL, not {type(path).__name__}. DataSet takes data in memory.")
        found += map(_anchored, _comma_list(os.fspath(path)))
    if not found:
        raise UsageError("No input is given.")
    return found


def _comma_list(text: str) -> list[str]:
    if is_remote(text.partition(",")[0]):
        return re.split(r",(?=\w+://)", text)
    if text and os.path.lexists(absolute(text)):
        return [text]
    first, *others = re.split(r",(?![^\[]*\])", text, maxsplit=1)
    return [first.strip()] * bool(first.strip()) + (_comma_list(others[0].lstrip()) if others else [])


def _anchored(address: str) -> str:
    if (language := CC100_NAME.fullmatch(address)) and not os.path.lexists(address):
        address = f"{huggingface.PREFIX}{huggingface.CC100}:{language[1]}"
    if huggingface.is_dataset_name(address):
        return huggingface.absolute_name(address)
    if is_remote(address) or os.path.lexists(path := absolute(address)):
        return absolute(address)
    if not _is_glob(address):
        return path
    here = glob.escape(os.getcwd()).replace(",", "[,]")
    return os.path.normpath(os.path.join(here, os.path.expanduser(address.removeprefix("file://"))))


def _is_glob(address: str) -> bool:
    return glob.has_magic(address.partition("?")[0] if is_web(address) else address)


@dataclass(frozen=True)
class Finder:
    options: Options
    output_prefix: str | None = None
    left_out: list[LeftOut] = field(default_factory=list)

    def splits(self, given: Sequence[str]) -> Splits:
        """Folders and datasets may bring splits of their own; all else is `train`."""
        splits: Splits = {}
        for address in given:
            for name, inputs in self._find(address, None).items():
                splits.setdefault(name, []).extend(inputs)
        return splits

    def split(self, name: str, given: Sequence[str]) -> list[Input]:
        inputs = []
        for address in given:
            found = self._find(address, name)
            if name not in found and len(found) > 1:
                raise UsageError(f"{redact(address)} has no split {name!r}. Its splits are {list(found)}.")
            inputs += found[name] if name in found else next(iter(found.values()))
        return inputs

    def _find(self, address: str, split: str | None) -> Splits:
        conventions = self.options.conventions
        if huggingface.is_dataset_name(address):
            return self._dataset(*huggingface.named_files(address, self.options))
        found = False if is_remote(address) and _is_glob(address) else look_up(address)
        if isinstance(found, File):
            return {"train": [self._named(found, self.options)]}
        if found:
            folder = address.rstrip("/")
            if saved := huggingface.saved_files(folder):
                return self._dataset(saved, self.options)
            inputs = self._listed(list_folder(address, recursive=conventions.recursive), folder + "/", address)
            return _by_split_word(inputs, folder) if split is None and conventions.finds_splits else {"train": inputs}
        if _is_glob(address):
            if files := match(address, recursive=conventions.recursive):
                fixed = re.split(r"[*?]|\[(?!.\])", address)[0].rpartition("/")[0]
                return {"train": self._listed(files, re.sub(r"\[(.)\]", r"\1", fixed) + "/", address)}
            if is_remote(address) and isinstance(found := look_up(address), File):
                return {"train": [self._named(found, self.options)]}
        raise missing_input(address)

    def _dataset(self, splits: huggingface.Splits, options: Options) -> Splits:
        def named(address: str) -> Input:
            if not isinstance(file := look_up(address), File):
                raise missing_input(address)
            return self._named(file, options)

        return {name: list(map(named, files)) for name, files in splits.items()}

    def _named(self, file: File, options: Options) -> Input:
        if self._is_output(file):
            raise UsageError(f"{file.name} is output of this run, and cannot be its input. Change --output-prefix.")
        if (kind := options.conventions.kind(base_name(file.address), options.format)) is None:
            raise InputError(f"{file.name}: unknown format. Name it with --format: {KNOWN}. Save a spreadsheet as CSV.")
        return Input(file, kind, options)

    def _listed(self, files: Sequence[File], root: str, address: str) -> list[Input]:
        options, inputs, skipped = self.options, [], []
        for file in files:
            path = file.address.removeprefix(root)
            if self._is_output(file):
                continue
            kind = None if path.endswith("/") else options.conventions.listed_kind(path, options.format)
            if kind and file.size < 0 and not os.path.exists(file.address):
                raise MissingInputError(f"{file.name} is a link to a file that does not exist. Mend or remove it.")
            if kind and file.size >= 0:
                inputs.append(Input(file, kind, options))
            else:
                skipped.append(path)
        if options.conventions.finds_splits and any(each.kind.format != PLAIN_TEXT for each in inputs):
            # Beside tables or archives, a README describes the data and is no part of it.
            skipped += (each.file.address.removeprefix(root) for each in inputs if _NOTES.search(each.file.address))
            inputs = [each for each in inputs if not _NOTES.search(each.file.address)]
        names = some_names(skipped, len(skipped))
        if not inputs:
            remedy = f", only {names}. If that is data, name it with --format: {KNOWN}" if skipped else ""
            raise InputError(f"{redact(address)} has no data files{remedy}.")
        if skipped:
            shown = printable(redact(address))
            log.warning("Skipped in %s, as hidden or of no known format (see --format): %s", shown, names)
        return inputs

    def _is_output(self, file: File) -> bool:
        if (prefix := self.output_prefix) is None or not file.address.startswith(prefix):
            return False
        return bool(re.match(r"\.meta/|_[^/]*\.(bin|idx)$", file.address[len(prefix) :]))


def missing_input(address: str) -> MissingInputError:
    if _is_glob(address):
        return MissingInputError(f"No file matches {redact(address)}. Check the pattern; ** reaches into folders.")
    folder, name = os.path.split(address)
    beside = os.listdir(folder) if not is_remote(address) and os.access(folder + "/", os.R_OK) else []
    near = difflib.get_close_matches(name, beside[:10_000], 1, 0.8)
    remedy = f"Did you mean {near[0]}?" if near else "Check the path."
    return MissingInputError(f"{redact(address)} does not exist. {remedy}")


def _by_split_word(inputs: list[Input], folder: str) -> Splits:
    paths = [each.file.address[len(folder) + 1 :] for each in inputs]
    words = [tuple(set(_WORD.findall(path.lower())).intersection(_SPLITS)) for path in paths]
    if unclear := [path for path, found in zip(paths, words, strict=True) if len(found) != 1]:
        if any(words):
            names = some_names(unclear, len(unclear))
            log.warning("All of %s is train, as these name no single split: %s", printable(redact(folder)), names)
        return {"train": inputs}
    splits: Splits = {name: [] for name in _SPLITS}
    for each, (word,) in zip(inputs, words, strict=True):
        splits[word].append(each)
    return {name: found for name, found in splits.items() if found}


def report(splits: Splits) -> None:
    """Say which files went where, and warn of any that is empty or read twice."""
    if list(splits) != ["train"]:
        for name, inputs in splits.items():
            names = [base_name(each.file.address) for each in inputs[:10]]
            log.info("Split %s: %s", printable(name), some_names(names, len(inputs)))
    files = [each.file for inputs in splits.values() for each in inputs]
    if empty := [file.name for file in files if not file.size and not is_web(file.address)]:
        log.warning("Empty, perhaps from a failed export or download: %s", some_names(empty, len(empty)))
    counts = Counter(file.address for file in files)
    if twice := [redact(address) for address, count in counts.items() if count > 1]:
        log.warning("Named more than once, and read each time: %s", some_names(twice, len(twice)))
