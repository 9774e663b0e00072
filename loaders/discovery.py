"""From what the user typed to the files of each split."""

import contextlib
import difflib
import glob
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from databundle.base.addresses import is_remote, redact
from databundle.base.errors import InputError, UsageError
from databundle.base.flags import in_command
from databundle.base.terminal import log, printable
from databundle.loaders import huggingface
from databundle.loaders.choosing import globs
from databundle.loaders.choosing.chooser import is_code
from databundle.loaders.choosing.globs import some_names
from databundle.loaders.choosing.members import warn_of_left_out
from databundle.loaders.choosing.splits import TRAIN, Tally
from databundle.loaders.cutting import Options, Scope
from databundle.loaders.files import File, absolute, base_name, is_web, list_folder, look_up, match
from databundle.loaders.listing import Listing, Splits, unknown_format
from databundle.loaders.listing import MissingInputError as MissingInputError
from databundle.loaders.partitions import Input
from databundle.recipe.partition import LeftOut
from databundle.store.manifest import Places, read_manifest

Path = str | os.PathLike[str]

CC100_NAME = re.compile(r"cc100-([a-z]{2,3}(?:[-_][A-Za-z]+)?)")
_NOT_LOOKED_UP = -2  # In place of a size. A listing has -1 for what is no file.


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
    looks_up_datasets: bool = True  # Each file takes a request. Without it, `looked_up` is left to the caller.
    left_out: list[LeftOut] = field(default_factory=list)

    def splits(self, given: Sequence[str]) -> Splits:
        """Folders, globs, zips and datasets may bring splits of their own; all else is `train`."""
        splits: Splits = {}
        for _, found in self._find_all(given, None):
            for name, inputs in found.items():
                splits.setdefault(name, []).extend(inputs)
        return splits

    def split(self, name: str, given: Sequence[str]) -> list[Input]:
        inputs = []
        for address, found in self._find_all(given, name):
            if name not in found and len(found) > 1:
                raise UsageError(f"{redact(address)} has no split {name!r}. Its splits are {list(found)}.")
            inputs += found[name] if name in found else next(iter(found.values()))
        return inputs

    def _find_all(self, given: Sequence[str], split: str | None) -> Iterator[tuple[str, Splits]]:
        options = self.options
        unmatched = dict.fromkeys(options.include + options.exclude)
        named, any_found, has_unlisted = Tally(), False, False
        for address in given:
            listing = Listing(redact(address), options, split, is_alone=len(given) == 1)
            found = self._find(address, listing)
            self.left_out.extend(listing.left_out.values())
            if not (in_command() and self.output_prefix):  # A command that writes shards lists them itself.
                warn_of_left_out(redact(address), {path: each.reason for path, each in listing.left_out.items()})
            unmatched = {pattern: None for pattern in unmatched if pattern not in listing.matched}
            has_unlisted |= listing.has_unlisted
            if found:
                any_found = True
                if len(given) > 1 and found.get(TRAIN) and found[TRAIN][0].file.address == address:
                    named.add(base_name(address), is_document=False)
                yield address, found
        place = some_names(list(map(redact, given[:10])), len(given))
        if not any_found:
            raise InputError(f"Nothing is left of {place}. Check --include and --exclude.")
        globs.report_unmatched(unmatched, place, has_archives=has_unlisted)
        if split in (None, TRAIN) and options.conventions.finds_splits and not is_code(options) and named.is_mixed:
            named.warn("what is named")  # As when a shell has expanded a glob.

    def _find(self, address: str, listing: Listing) -> Splits:
        options, conventions = self.options, self.options.conventions
        if huggingface.is_dataset_name(address):
            return self._dataset(*huggingface.named_files(address, options), listing)
        found = False if is_remote(address) and _is_glob(address) else look_up(address)
        if isinstance(found, File):
            return self._file(found, listing)
        hidden = is_code(options) or any(map(globs.asks_for_hidden, options.include))
        if found:
            folder = address.rstrip("/")
            if not conventions.finds_splits and (saved := huggingface.saved_files(folder)):
                return self._dataset(saved, options, listing)
            files = list_folder(address, recursive=conventions.recursive, hidden=hidden)
            return self._listed(files, folder + "/", listing, is_folder=True)
        if _is_glob(address):
            if files := match(address, recursive=conventions.recursive, hidden=hidden):
                fixed = re.split(r"[*?]|\[(?!.\])", address)[0].rpartition("/")[0]
                return self._listed(files, re.sub(r"\[(.)\]", r"\1", fixed) + "/", listing, is_folder=False)
            if is_remote(address) and isinstance(found := look_up(address), File):
                return self._file(found, listing)
        raise missing_input(address)

    def _dataset(self, splits: huggingface.Splits, options: Options, listing: Listing) -> Splits:
        shared = globs.shared_folder([address for files in splits.values() for address in files])
        found: Splits = {name: [] for name in splits}
        for name, files in splits.items():
            for address in files:
                file = _existing(address) if self.looks_up_datasets else File(address, _NOT_LOOKED_UP, None)
                each = self._named(file, options)._replace(scope=Scope(name, is_given=True))
                if listing.admits(each, address[shared:]):
                    found[name].append(each)
        return {name: inputs for name, inputs in found.items() if inputs or not splits[name]}

    def _file(self, file: File, listing: Listing) -> Splits:
        each = self._named(file, self.options)
        return listing.of_file(each) if listing.admits(each, base_name(file.address)) else {}

    def _named(self, file: File, options: Options) -> Input:
        if self._is_output(file):
            raise UsageError(f"{file.name} is output of this run, and cannot be its input. Change --output-prefix.")
        if (kind := options.conventions.kind(name := base_name(file.address), options.format)) is None:
            raise unknown_format(file)
        return Input(file, kind, options, "" if kind.format.is_archive else name)

    def _listed(self, files: Sequence[File], root: str, listing: Listing, *, is_folder: bool) -> Splits:
        by_path = {file.address.removeprefix(root): file for file in files if not self._is_output(file)}
        return listing.of_files(by_path, redact(root), is_folder=is_folder)

    def _is_output(self, file: File) -> bool:
        if (prefix := self.output_prefix) is None or not file.address.startswith(prefix):
            return False
        is_surely = re.match(r"\.meta/|_[^/]*\.(bin|idx)$", file.address[len(prefix) :])
        return bool(is_surely) or file.address in self._written

    @cached_property
    def _written(self) -> Collection[str]:
        """Output may be named as data is, and only the manifest tells them apart."""
        places = Places(self.output_prefix or "")
        with contextlib.suppress(InputError):  # The run will report it, or replace it.
            if manifest := read_manifest(places):
                return places.files(manifest)
        return ()


def looked_up(each: Input) -> Input:
    return each._replace(file=_existing(each.file.address)) if each.file.size == _NOT_LOOKED_UP else each


def _existing(address: str) -> File:
    if not isinstance(file := look_up(address), File):
        raise missing_input(address)
    return file


def missing_input(address: str) -> MissingInputError:
    if _is_glob(address):
        return MissingInputError(f"No file matches {redact(address)}. Check the pattern; ** reaches into folders.")
    folder, name = os.path.split(address)
    beside = os.listdir(folder)[:10_000] if not is_remote(address) and os.access(folder + "/", os.R_OK) else []
    # For b.jsonl, c.jsonl is the nearer spelling but other data than b.jsonl.gz.
    same_stem = [other for other in beside if other.partition(".")[0] == name.partition(".")[0]]
    near = difflib.get_close_matches(name, same_stem, 1, 0.6) or difflib.get_close_matches(name, beside, 1, 0.8)
    remedy = f"Did you mean {near[0]}?" if near else "Check the path."
    return MissingInputError(f"{redact(address)} does not exist. {remedy}")


def report(splits: Splits) -> None:
    """Say which files went where, and warn of any that is empty or read twice."""
    if list(splits) != ["train"] and not in_command():  # The command has its own account.
        for name, inputs in splits.items():
            names = [base_name(each.file.address) for each in inputs[:10]]
            log.info("Split %s: %s", printable(name), some_names(names, len(inputs)))
    files = [each.file for inputs in splits.values() for each in inputs]
    if empty := [file.name for file in files if not file.size and not is_web(file.address)]:
        log.warning("Empty, perhaps from a failed export or download: %s", some_names(empty, len(empty)))
    counts = Counter(file.address for file in files)
    if twice := [redact(address) for address, count in counts.items() if count > 1]:
        log.warning("Named more than once, and read each time: %s", some_names(twice, len(twice)))
