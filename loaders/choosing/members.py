"""Chooses among the members of an archive while it is read, when it is too late to make splits of them."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping

from databundle.base.errors import InputError
from databundle.base.terminal import log, printable
from databundle.loaders.choosing import globs
from databundle.loaders.choosing.chooser import Chooser, is_code, is_document
from databundle.loaders.choosing.names import NOT_INCLUDED
from databundle.loaders.choosing.splits import TRAIN, Tally
from databundle.loaders.cutting import Entry, Kind
from databundle.loaders.declaring.declared import declared, has_table_log


def relative(member: str) -> str:
    return member.lstrip("/").removeprefix("./")


class Members:
    """Paths are `relative`. What was settled when the archive was listed is neither checked nor said again."""

    def __init__(self, archive: Entry) -> None:
        self._archive = archive
        self._options = options = archive.options
        self._place = archive.source.place()
        self._chooser = Chooser(self._place, options, archive.kind, archive.path)
        self._tally = Tally()
        self._has_splits = options.conventions.finds_splits and not is_code(options) and not archive.scope.is_listed
        self.may_declare = self._has_splits

    def choose_all(self, sizes: Mapping[str, int]) -> dict[str, Kind]:
        conventions, wanted = self._options.conventions, self._archive.scope.members
        if wanted is not None:
            kinds = {path: conventions.member_kind(path, self._archive.kind, self._options.format) for path in wanted}
            if unknown := sorted(path for path, kind in kinds.items() if kind is None):
                raise InputError(f"{self._place}, member {unknown[0]}: unknown format. Name it with --format.")
            if any(path not in wanted and not conventions.is_litter(path) for path in sizes):
                self._chooser.reasons[NOT_INCLUDED] = 0  # Already listed, but the count weighs on chunk borders.
            return {path: kind for path, kind in kinds.items() if kind}
        found = self._chooser.choose_all({path: sizes[path] for path in sizes if not conventions.is_litter(path)})
        for path, kind in found.items() if self._has_splits else ():
            self._tally.add(path, is_document(kind, self._options))
        return found

    def choose(self, path: str, size: int) -> Kind | None:
        if self._options.conventions.is_litter(path) or isinstance(kind := self._chooser.choose(path, size), str):
            return None
        if self._has_splits:
            self._tally.add(path, is_document(kind, self._options))
            if self._tally.is_firm and self._tally.is_mixed and not self._archive.scope.is_given:
                raise self._tally.refusal(self._place, is_streamed=True)
        return kind

    def check_declaration(self, paths: Collection[str], read: Callable[[str], bytes]) -> None:
        """Refuse if a card or a table's log among the members asks for something else than their names do."""
        if self._options.include and not has_table_log(paths):
            return
        try:
            found = declared(paths, read, self._options, self._place)
            agrees = found is None or (
                found.options == self._options
                and len(found.splits) == 1
                and (TRAIN in found.splits or self._archive.scope.is_given)
                and set(self._chooser.data) == set(*found.splits.values()) - set(self._excluded(paths))
            )
        except (InputError, KeyError):
            agrees = False
        if not agrees:
            raise InputError(
                f"{self._place} holds a dataset that lists its own files, as a card, the Hub's cache, save_to_disk and "
                "Delta do. Unpack it and give the folder"
                + ("." if has_table_log(paths) else ", or choose the members with --include.")
            )

    def _excluded(self, paths: Collection[str]) -> list[str]:
        include, exclude, matching = self._options.include, self._options.exclude, self._chooser.matching
        return [path for path in paths if matching(exclude, path) or (include and not matching(include, path))]

    def finish(self) -> Counter[str]:
        """The members that were left out, by reason."""
        chooser, tally, options, scope = self._chooser, self._tally, self._options, self._archive.scope
        if scope.is_listed:
            return chooser.reasons
        is_filtered = bool(options.include or options.exclude)
        chooser.check(may_be_empty=not chooser.reasons or (is_filtered and not scope.is_alone))
        among_train = tally.is_firm and scope.split == TRAIN and not scope.is_alone
        if not scope.is_given and (tally.is_mixed or among_train):
            raise tally.refusal(self._place, is_streamed=True)
        if scope.split == TRAIN:
            tally.warn(self._place)
        if scope.is_alone:
            unmatched = [each for each in options.include + options.exclude if each not in chooser.matched]
            globs.report_unmatched(unmatched, self._place, has_archives=chooser.has_archives)
        warn_of_left_out(self._place, chooser.left_out)
        return chooser.reasons


def warn_of_left_out(place: str, left_out: Mapping[str, str]) -> None:
    for reason in dict.fromkeys(left_out.values()):
        paths = [path for path, its in left_out.items() if its == reason]
        log.warning("Left out of %s (%s): %s", printable(place), reason, globs.some_names(paths, len(paths)))
