"""Decides which files of one folder, glob or archive are data: from a whole listing, or one name at a time."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial

from databundle.base.errors import InputError
from databundle.base.terminal import counted, log, printable
from databundle.loaders.choosing import globs, names
from databundle.loaders.choosing.copies import copies, read_twice
from databundle.loaders.cutting import Kind, Options

CODE = "code"
_REMEMBERED = 200_000  # Names, so that memory does not grow with an archive.
_ADVISED = 50
_NOTHING_TO_DESCRIBE = {names.NOTES, names.HIDDEN, names.VERSION_CONTROL}
_CODE_SHARE = 4  # Text that is this many times as large as the code beside it is a corpus with its scripts.


def is_code(options: Options) -> bool:
    return (options.format or "").lower().lstrip(".").partition(".")[0] == CODE


def is_document(kind: Kind, options: Options) -> bool:
    """Whether the file is one document, so that its name may be a title."""
    return kind.format.name == "text" and not options.split_docs and not options.doc_separator


def entry_for(path: str, reason: str, options: Options) -> str:
    """What stands for a file in the list of those left out: itself, or a whole folder."""
    folder = names.of_folder(path.rpartition("/")[0], is_code=is_code(options))
    return folder[0] if folder and folder[1] == reason else path


class Chooser:
    """A verdict is a file's kind, or the reason for leaving it out. A size of -1 marks what is not a file."""

    def __init__(self, place: str, options: Options, archive: Kind | None = None, prefix: str = "") -> None:
        self._place, self._options, self._archive = place, options, archive
        self.prefix = prefix  # The path of the archive, if it lies in a folder or another archive.
        self._is_code = is_code(options)
        self._judges = options.conventions.finds_splits and not self._is_code
        self._opens_archives = archive is not None  # Those that no --include matches, as a member may.
        self.matched: set[str] = set()
        self.reasons = Counter[str]()
        self.left_out: dict[str, str] = {}
        self.data: list[str] = []
        self.has_archives = False
        self._packed: list[str] = []
        self._taken: set[str] = set()
        self._kinds: set[Kind] = set()
        self._doubted: dict[Kind | None, str] = {}
        self._text_files = self._text_bytes = self._code_files = self._code_bytes = 0

    def choose_all(self, sizes: Mapping[str, int]) -> dict[str, Kind]:
        """The data among a whole listing. Doubtful names come last, when their company is known."""
        self._opens_archives = any(self._reaches_members(pattern, sizes) for pattern in self._options.include)
        doubtful = [path for path in sizes if names.is_doubtful(path[path.rfind("/") + 1 :])] if self._judges else []
        late = set(doubtful)
        verdicts = {path: self.choose(path, size, False) for path, size in sizes.items() if path not in late}
        verdicts |= {path: self.choose(path, sizes[path], True) for path in doubtful}
        kinds = {path: kind for path in sizes if not isinstance(kind := verdicts[path], str)}
        if not kinds and self.reasons[names.NOTES] > 1 and set(self.reasons) <= _NOTHING_TO_DESCRIBE:
            return self._take_notes([path for path in sizes if verdicts[path] == names.NOTES])
        if self._is_code and self._archive is None:
            named = partial(self._options.conventions.kind, format=self._options.format)
            if all((own := named(path)) and own.format.is_archive for path in kinds):  # Packed repositories.
                return {path: named(path) or kind for path, kind in kinds.items()}
        return kinds

    def _take_notes(self, notes: list[str]) -> dict[str, Kind]:
        """Several notes with nothing to describe are the corpus."""
        kinds = {path: kind for path in notes if (kind := self._kind(path))}
        self.data += kinds
        self.reasons -= Counter({names.NOTES: len(kinds)})
        self.left_out = {path: reason for path, reason in self.left_out.items() if path not in kinds}
        return kinds

    def choose(self, path: str, size: int, is_doubtful: bool | None = None) -> Kind | str:
        verdict = self._verdict(path, size, is_doubtful)
        if isinstance(verdict, str):
            self.reasons[verdict] += 1
            if len(self.left_out) < _REMEMBERED or self._archive is None:
                self.left_out[entry_for(path, verdict, self._options)] = verdict
        elif len(self.data) < _REMEMBERED or self._archive is None:
            self.data.append(path)
            if verdict.compression or verdict.format.is_archive:
                self._packed.append(path)
                self.has_archives |= verdict.format.is_archive
        return verdict

    def _verdict(self, path: str, size: int, is_doubtful: bool | None) -> Kind | str:
        options, asked = self._options, []
        if options.exclude and self.matching(options.exclude, path):
            self.matching(options.include, path)
            return names.EXCLUDED
        kind = self._kind(path) if size >= 0 else None
        if options.include:
            matching = self.matching(options.include, path)
            if not matching and not (self._opens_archives and kind and kind.format.is_archive):
                return names.NOT_INCLUDED
            asked = [each for each in matching if any(globs.names(each, form) for form in self._forms(path))]
        folder, _, name = path.rpartition("/")
        if self._is_code:
            found = names.of_folder(path, is_code=True)
            return found[1] if found else kind or names.NOT_A_FILE
        if not self._judges:
            return kind or names.UNKNOWN
        found = names.of_folder(folder)
        if reason := found[1] if found else names.of_file(name):
            if reason in (names.HIDDEN, names.VERSION_CONTROL):
                if not options.include or not any(map(globs.asks_for_hidden, matching)):
                    return reason
            elif not asked or kind is None:
                return reason
        if size < 0:
            return names.NOT_A_FILE
        if kind is None:
            if name.rpartition(".")[2].lower() in names.SOURCE_EXTENSIONS:
                self._code_files += 1
                self._code_bytes += size
            return names.UNKNOWN
        if not asked and (names.is_doubtful(name) if is_doubtful is None else is_doubtful):
            own = options.conventions.kind(name, None)
            if any(_describes(own, other) for other in self._kinds):
                return names.NOTES
            self._doubted[own] = path
            return kind
        self._text_files += 1
        self._text_bytes += size
        if kind not in self._kinds:
            self._kinds.add(kind)
            self._check_doubted(kind, path)
        return kind

    def _kind(self, path: str) -> Kind | None:
        conventions, format = self._options.conventions, self._options.format
        if self._is_code:
            return conventions.kind("", CODE)
        if self._archive:
            return conventions.member_kind(path, self._archive, format)
        return conventions.kind(path, format) if self._judges else conventions.listed_kind(path, format)

    def _forms(self, path: str) -> list[str]:
        """A member has a path in its archive, and one through it."""
        return [path, f"{self.prefix}/{path}"] if self.prefix else [path]

    def matching(self, patterns: tuple[str, ...], path: str) -> list[str]:
        found = [each for each in patterns if any(globs.covers(each, form) for form in self._forms(path))]
        self.matched.update(found)
        return found

    def _reaches_members(self, pattern: str, sizes: Mapping[str, int]) -> bool:
        """A glob that picks among the files at hand opens no other archive, unless it picks by extension."""
        kinds = [self._kind(path) for path in sizes if any(globs.covers(pattern, form) for form in self._forms(path))]
        by_extension = pattern.removeprefix("**/").startswith("*.")
        return not kinds or (by_extension and not any(kind and kind.format.is_archive for kind in kinds))

    def _check_doubted(self, kind: Kind, path: str) -> None:
        for own, doubted in self._doubted.items():
            if _describes(own, kind):
                raise InputError(
                    f"In {self._place}, {printable(doubted)} may describe {printable(path)}, or be data too. To leave "
                    f"it out, pass --exclude {globs.quoted([globs.exactly(doubted)])}. To read it, pass "
                    f"{self._including([*self.data, path])}."
                )

    def _including(self, paths: Iterable[str]) -> str:
        """The flags that take these files, and bring back nothing that has been left out."""
        patterns = globs.by_extension(paths)
        others = [path for path in self.left_out if any(globs.names(each, path) for each in patterns)]
        excluded = globs.quoted(map(globs.exactly, others[:_ADVISED]))
        return f"--include {globs.quoted(patterns)}" + f" --exclude {excluded}" * bool(others)

    def check(self, *, may_be_empty: bool = False) -> None:
        """Once all names are seen: refuse what has no data, or two plausible readings."""
        if (self.data or not may_be_empty) and self._is_mostly_code():
            few = f", or {self._including(self.data)} for those files alone" * bool(self.data)
            raise InputError(
                f"{self._place} is mostly source code, with {counted(len(self.data), 'file')} of text or JSON. "
                f"Pass --format code for one document a file{few}."
            )
        if not self.data and not may_be_empty:
            raise self.no_data()
        if self._judges and (found := copies(self.data, self._packed)):
            self._check_copies(found)

    def check_unpacked(self, archive: str, members: Iterable[str]) -> None:
        """Refuse a listed archive whose members lie beside it."""
        beside = archive[: archive.rfind("/") + 1]
        self._taken = self._taken or set(self.data)
        if twin := min(self._taken.intersection(beside + member for member in members) - {archive}, default=None):
            self._check_copies({archive: twin})

    def _check_copies(self, found: dict[str, str]) -> None:
        if not self._options.include or not all(self._is_named(path) for pair in found.items() for path in pair):
            raise read_twice(self._place, found, self.data, self._including(self.data))
        log.warning("Read beside what may be a copy: %s", globs.some_names(list(found), len(found)))

    def _is_named(self, path: str) -> bool:
        return path.endswith("/") or any(globs.names(pattern, path) for pattern in self._options.include)

    def _is_mostly_code(self) -> bool:
        return (
            self._code_files > self._text_files
            and self._code_bytes * _CODE_SHARE >= self._text_bytes
            and not self._options.include
            and all(kind.format.name in ("text", "json") and not kind.compression for kind in self._kinds)
        )

    def no_data(self) -> InputError:
        if not self.left_out:
            return InputError(f"{self._place} has no data files.")
        unknown = [path for path, reason in self.left_out.items() if reason == names.UNKNOWN]
        paths = unknown or list(self.left_out)
        if unknown:
            remedy = "If that is data, name its format, as in --format text or --format jsonl."
        elif self._options.include or self._options.exclude:
            remedy = f"Check --include and --exclude: {globs.quoted(self._options.include + self._options.exclude)}."
        else:
            remedy = "If that is data, choose it with --include."
        if self.prefix:
            remedy += f" If it is not, pass --exclude {globs.quoted([globs.exactly(self.prefix)])}."
        return InputError(f"{self._place} has no data files, only {globs.some_names(paths, len(paths))}. {remedy}")


def _describes(doubtful: Kind | None, other: Kind) -> bool:
    return doubtful != other and (
        other.format.name != "text" or (doubtful is not None and doubtful.format.name != "text")
    )
