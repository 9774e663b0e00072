"""Applies the rules of choosing/ to the files that one address gives, and to the members of their zips."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from databundle.base.errors import InputError
from databundle.loaders.choosing import names, splits
from databundle.loaders.choosing.chooser import Chooser, entry_for, is_code, is_document
from databundle.loaders.cutting import Kind, Options, Scope
from databundle.loaders.declaring.declaration import Declared
from databundle.loaders.declaring.declared import declared, has_table_log
from databundle.loaders.files import File, is_web, open_file
from databundle.loaders.formats.archives import ZIP, zip_listing
from databundle.loaders.formats.catalog import KNOWN
from databundle.loaders.partitions import Input
from databundle.recipe.partition import LeftOut

Splits = dict[str, list[Input]]

_MOST_LISTED = 256  # More zips than this are looked into only when they are read, as a tar is.


class MissingInputError(InputError, FileNotFoundError):
    """A path names nothing."""


class _Item(NamedTuple):
    """A file, or one member of a zip."""

    path: str
    kind: Kind
    input: Input
    member: str | None = None


def unknown_format(file: File) -> InputError:
    return InputError(f"{file.name}: unknown format. Name it with --format: {KNOWN}. Save a spreadsheet as CSV.")


class Listing:
    """`split` is the name that the user gave to all of it, and `is_alone` says that there is no other input."""

    def __init__(self, place: str, options: Options, split: str | None, *, is_alone: bool) -> None:
        self._place, self._options, self._split, self._is_alone = place, options, split, is_alone
        self._has_splits = options.conventions.finds_splits and not is_code(options)
        self.left_out: dict[str, LeftOut] = {}  # By relative path.
        self.matched: set[str] = set()  # The globs that have met a file.
        self.has_unlisted = False  # Whether there are archives whose members are still unknown.

    def admits(self, each: Input, path: str) -> bool:
        """Whether --include and --exclude let in a file that was named. For an archive, they choose the members."""
        options, is_archive = self._options, each.kind.format.is_archive
        if not (options.include or options.exclude) or (is_archive and self._is_alone):
            return True
        chooser = Chooser(self._place, options)
        included = is_archive or not options.include or chooser.matching(options.include, path)
        if reason := names.EXCLUDED if chooser.matching(options.exclude, path) else not included and names.NOT_INCLUDED:
            self.left_out[path] = LeftOut(each.file.name, reason)
        self.matched |= chooser.matched
        return not reason

    def of_file(self, each: Input) -> Splits:
        return self._split_up([each], is_folder=False) if each.kind.format.is_archive else {splits.TRAIN: [each]}

    def of_files(self, files: Mapping[str, File], root: str, *, is_folder: bool) -> Splits:
        """`files` has relative paths as keys, and `root` is what may be shown before them."""

        def read(path: str) -> bytes:
            with open_file(files[path]) as stream:
                return stream.read()

        chooser = Chooser(self._place, self._options)
        if is_folder and (found := self._declared(files, read, self._place, chooser, root)):
            return {
                name: [self._declared_input(files[path], path, found.options) for path in paths]
                for name, paths in found.splits.items()
            }
        if not is_folder and self._has_splits and has_table_log(files):
            raise InputError(f"{self._place} matches a table whose log says which files count. Give its folder.")
        kinds = chooser.choose_all({path: file.size for path, file in files.items()})
        for path in [path for path, reason in chooser.left_out.items() if reason in (names.NOT_A_FILE, names.UNKNOWN)]:
            if path in files and files[path].size < 0 and not is_code(self._options):
                self._check_link(path, files[path])
        chooser.check()
        self._note(chooser, root)
        inputs = [Input(files[path], kind, self._options, path) for path, kind in kinds.items()]
        return self._split_up(inputs, is_folder=is_folder, chooser=chooser)

    def _check_link(self, path: str, file: File) -> None:
        is_data = not path.endswith("/") and self._options.conventions.listed_kind(path, self._options.format)
        if is_data and not os.path.exists(file.address):
            raise MissingInputError(f"{file.name} is a link to a file that does not exist. Mend or remove it.")

    def _declared_input(self, file: File, path: str, options: Options) -> Input:
        if (kind := options.conventions.kind(path, options.format)) is None:
            raise unknown_format(file)
        if file.size < 0:
            raise MissingInputError(f"{file.name} is a link to a file that does not exist. Mend or remove it.")
        return Input(file, kind, options, path, Scope(is_given=True))

    def _declared(
        self, paths: Mapping[str, object], read: Callable[[str], bytes], place: str, chooser: Chooser, root: str
    ) -> Declared | None:
        """--include and --exclude choose among the declared files. An --include of other files overrides a card."""
        include, exclude = self._options.include, self._options.exclude
        may_override = bool(include) and not has_table_log(paths)
        try:
            found = declared(paths, read, self._options, place) if self._has_splits else None
        except InputError:
            if not may_override:
                raise
            return None
        if not found:
            return None
        listed = [path for its in found.splits.values() for path in its]
        unasked = {path for path in listed if not chooser.matching(include, path)} if include else set()
        if may_override and not set(include) <= chooser.matched:
            return None
        excluded = {path for path in listed if chooser.matching(exclude, path)} if exclude else set()
        chooser.left_out |= found.left_out
        chooser.left_out |= dict.fromkeys(sorted(unasked), names.NOT_INCLUDED)
        chooser.left_out |= dict.fromkeys(sorted(excluded), names.EXCLUDED)
        gone = unasked | excluded
        kept = {name: [path for path in its if path not in gone] for name, its in found.splits.items()}
        if not any(kept.values()):
            raise chooser.no_data()
        self._note(chooser, root)
        return found._replace(splits={name: its for name, its in kept.items() if its or not found.splits[name]})

    def _note(self, chooser: Chooser, root: str) -> None:
        self.matched |= chooser.matched
        inside = chooser.prefix + "/" * bool(chooser.prefix)
        self.left_out |= {inside + path: LeftOut(root + path, reason) for path, reason in chooser.left_out.items()}

    def _split_up(self, inputs: Sequence[Input], *, is_folder: bool, chooser: Chooser | None = None) -> Splits:
        """Only a folder, or a zip in which there are several splits, gives another split than train."""
        self._is_alone &= len(inputs) == 1
        if not any(each.kind.format.is_archive for each in inputs):
            paths, kinds = [each.path for each in inputs], [each.kind for each in inputs]
            plain: Splits = {name: [] for name in splits.ORDER}
            for each, name in zip(inputs, self._split_names(paths, kinds, is_folder), strict=True):
                plain[name].append(each)
            return {name: its for name, its in plain.items() if its}
        return self._split_with_archives(inputs, is_folder, chooser)

    def _split_with_archives(self, inputs: Sequence[Input], is_folder: bool, chooser: Chooser | None) -> Splits:
        lists_zips = self._options.conventions.finds_splits and sum(map(_can_list, inputs)) <= _MOST_LISTED
        items: list[_Item] = []
        settled: Splits = {}
        for each in inputs:
            if each.kind.format.is_archive and lists_zips and _can_list(each):
                items += self._open_zip(each, settled, chooser)
            else:
                items.append(_Item(each.path, each.kind, each))
        if not items and not settled:
            raise InputError(f"{self._place} has no data files, in its archives either. See --format and --include.")
        paths, kinds = [item.path for item in items], [item.kind for item in items]
        is_folder &= all(item.member is None for item in items)
        found = self._gathered(items, self._split_names(paths, kinds, is_folder)) if items else {}
        for name, its in settled.items():
            found.setdefault(name, []).extend(its)
        return found

    def _open_zip(self, each: Input, settled: Splits, outer: Chooser | None) -> list[_Item]:
        file, options = each.file, self._options
        chooser, root = Chooser(file.name, options, each.kind, each.path), f"{file.name}, member "
        with contextlib.ExitStack() as stack:
            if (listing := zip_listing(stack.enter_context(open_file(file, indexed=True)), file.name)) is None:
                return [_Item(each.path, each.kind, each)]
            sizes, read = listing
            if found := self._declared(sizes, read, file.name, chooser, root):
                for name, paths in found.splits.items():
                    scope = Scope(name, is_given=True, is_listed=True, members=frozenset(paths))
                    settled.setdefault(name, []).append(each._replace(options=found.options, scope=scope))
                return []
        kinds = chooser.choose_all({path: sizes[path] for path in sizes if not options.conventions.is_litter(path)})
        chooser.check(may_be_empty=outer is not None or not chooser.reasons)
        litter = filter(options.conventions.is_litter, sizes)
        chooser.left_out |= {entry_for(path, names.BOOKKEEPING, options): names.BOOKKEEPING for path in litter}
        self._note(chooser, root)
        self.has_unlisted |= chooser.has_archives
        if outer and self._has_splits:
            outer.check_unpacked(each.path, kinds)
        if not kinds:
            return [] if chooser.reasons else [_Item(each.path, each.kind, each)]
        if not self._has_splits or splits.mark_of(each.path)[0]:  # Its own name has settled its split.
            return [_Item(each.path, each.kind, each)]
        each, inside = each._replace(scope=Scope(is_listed=True)), each.path + "/" * bool(each.path)
        return [_Item(inside + path, kind, each, path) for path, kind in kinds.items()]

    def _split_names(self, paths: Sequence[str], kinds: Sequence[Kind], is_folder: bool) -> list[str]:
        if self._has_splits and self._split in (None, splits.TRAIN):
            tally, marks = splits.tallied(paths, [is_document(kind, self._options) for kind in kinds])
            if self._split is None and tally.is_clear:
                is_named = is_folder and marks[0][0] in splits.USUAL
                if len(tally.marks) > 1 or is_named:
                    return [name for (name,) in marks]
            if self._split is None and tally.is_mixed:
                raise tally.refusal(self._place)
            tally.warn(self._place)
        return [splits.TRAIN] * len(paths)

    def _gathered(self, items: Sequence[_Item], split_names: Sequence[str]) -> Splits:
        found: Splits = {name: [] for name in splits.ORDER}
        for each, its in _by_input(items, split_names):
            for name, members in its.items():
                if each.kind.format.is_archive:
                    is_given = self._split is not None or (name == splits.TRAIN and _is_held_out(each.path))
                    wanted = frozenset(members) if len(its) > 1 else None
                    scope = Scope(self._split or name, is_given, self._is_alone, each.scope.is_listed, wanted)
                    self.has_unlisted |= not scope.is_listed
                    if scope.is_alone and not scope.is_listed:  # It reports on the globs itself, once it is read.
                        self.matched.update(self._options.include, self._options.exclude)
                    found[name].append(each._replace(scope=scope))
                else:
                    found[name].append(each)
        return {name: inputs for name, inputs in found.items() if inputs}


def _by_input(items: Sequence[_Item], split_names: Sequence[str]) -> Iterator[tuple[Input, dict[str, list[str]]]]:
    """Each input, with its members in each split."""
    last, members = items[0].input, dict[str, list[str]]()
    for item, name in zip(items, split_names, strict=True):
        if item.input is not last:
            yield last, members
            last, members = item.input, {}
        members.setdefault(name, []).append(item.member or "")
    yield last, members


def _can_list(each: Input) -> bool:
    return each.kind.format is ZIP and not each.kind.compression and not is_web(each.file.address)


def _is_held_out(path: str) -> bool:
    return splits.is_held_out(splits.mark_of(path)[0])
