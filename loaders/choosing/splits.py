"""Which split a file belongs to, by the words in its path."""

import functools
import glob
import re
from collections import Counter
from collections.abc import Sequence

from databundle.base.errors import InputError
from databundle.base.terminal import log, printable
from databundle.loaders.choosing import globs

Mark = tuple[str, ...]  # The splits that one path names.

TRAIN = "train"
USUAL = (TRAIN, "dev", "valid", "validation", "test")  # A folder that holds only one of these is that split.
_CLEAR = (TRAIN, "dev", "val", "valid", "validation", "test")
ORDER = (*_CLEAR, "devtest", "eval", "heldout", "holdout")
_SPELLINGS = {"training": TRAIN, "testing": "test", "evaluation": "eval", "held-out": "heldout", "held_out": "heldout"}
_HINT = re.compile("train|dev|val|test|held|hold")
_WORD = re.compile(rf"(?i)(?<![^\W_])({'|'.join([*_SPELLINGS, *ORDER])})(?:set|data|\d+)?(?![^\W_])")
_FILLER = re.compile(r"[-_. \d]*(of[-_\d]+)?((?<=\.)[a-z][\w.]*)?(/|$)")
_ZEROED = bytes.maketrans(b"123456789", b"0" * 9)  # Numbered shards then share one entry of the cache.
_NOT_HELD_OUT = ((), (TRAIN,))
_EXAMPLES = 50


def _split(word: str) -> str:
    return _SPELLINGS.get(word.casefold(), word.casefold())


def mark_of(path: str) -> tuple[Mark, bool]:
    """The splits that a path names, and whether some part of it is nothing but such a name."""
    if not _HINT.search(path := path.lower()):
        return (), False
    return _mark(path.encode(errors="replace").translate(_ZEROED))


@functools.lru_cache(4096)
def _mark(path: bytes) -> tuple[Mark, bool]:
    """A faint word, such as training or test2, counts only where there is no clear one."""
    clear, faint, any_bare = set[str](), set[str](), False
    for word in _WORD.finditer(text := path.decode()):
        is_bare = (not word.start() or text[word.start() - 1] == "/") and bool(_FILLER.match(text, word.end()))
        (clear if is_bare or word[0] in _CLEAR else faint).add(_split(word[1]))
        any_bare |= is_bare
    return tuple(sorted(clear or faint)), any_bare


def is_held_out(mark: Mark) -> bool:
    return mark not in _NOT_HELD_OUT


class Tally:
    """The splits that the paths so far name. It stays small, however many there are."""

    def __init__(self) -> None:
        self.marks = Counter[Mark]()
        self.is_firm = False  # Whether a held-out name is more than a word in the title of a document.
        self._held_out: list[str] = []
        self._globs: dict[str, None] = {}

    def add(self, path: str, is_document: bool) -> Mark:
        mark, is_bare = mark_of(path)
        self.marks[mark] += 1
        if mark not in _NOT_HELD_OUT:
            self.is_firm |= is_bare or not is_document
            if len(self._held_out) < _EXAMPLES:
                self._held_out.append(path)
            if len(self._globs) < _EXAMPLES:
                self._globs[_glob(path, mark)] = None
        return mark

    @property
    def held_out(self) -> int:
        return sum(count for mark, count in self.marks.items() if is_held_out(mark))

    @property
    def is_mixed(self) -> bool:
        """Whether held-out files lie among others. A few titles with such a word do not count."""
        return len(self.marks) > 1 and bool(self.held_out) and (self.is_firm or self.held_out >= self.marks[()])

    @property
    def is_clear(self) -> bool:
        return all(len(mark) == 1 for mark in self.marks)

    def warn(self, place: str) -> None:
        """For files that are all read as train."""
        if self.held_out:
            log.warning(
                "All of %s is train, with files whose names say that they are held out: %s. If they are, name their "
                "split, or leave them out with --exclude.",
                printable(place),
                globs.some_names(self._held_out, self.held_out),
            )

    def refusal(self, place: str, *, is_streamed: bool = False) -> InputError:
        named = " and ".join(name for name in ORDER[1:] if any(name in mark for mark in self.marks))
        why = "its members cannot be sorted while it is read" if is_streamed else "not every file names one split"
        unpack = "unpack it and give the folder, or " * is_streamed
        patterns = globs.quoted(self._globs)
        return InputError(
            f"{place} has files of the split {named} ({globs.some_names(self._held_out, self.held_out)}), but {why}. "
            f"If they are held out, {unpack}pass --exclude {patterns} and read them in a run of their own with "
            f"--include {patterns}. If all is for training, name the split: `train=PATH` for the input, or "
            '`{"train": PATH}` in Python.'
        )


def _glob(path: str, mark: Mark) -> str:
    """Matches the innermost word for a held-out split, with the characters that part it from its neighbours."""
    words = [word for word in _WORD.finditer(path) if _split(word[1]) in mark and _split(word[1]) != TRAIN]
    if not words:
        return globs.exactly(path)
    start, end = words[-1].span()
    before, after = path[max(start - 1, 0) : start].strip("/"), path[end : end + 1].strip("/")
    return "*" * bool(before) + glob.escape(before + words[-1][0] + after) + "*" * bool(after)


def tallied(paths: Sequence[str], are_documents: Sequence[bool]) -> tuple[Tally, list[Mark]]:
    """The mark of each path. A folder that they all share, such as test_corpus/, yields to the names below it."""
    tally = Tally()
    marks = list(map(tally.add, paths, are_documents))
    if any(len(mark) > 1 for mark in tally.marks) and (shared := globs.shared_folder(paths)):
        return tallied([path[shared:] for path in paths], are_documents)
    return tally, marks
