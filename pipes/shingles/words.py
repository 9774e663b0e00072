"""The rule for words, in plain Python."""

import unicodedata
from itertools import groupby

from databundle.pipes.shingles.characters import ALONE, FOLDS, KINDS, LETTER, MARK


def normal_words(text: str) -> list[str]:
    """Runs of letters and digits with their marks, decomposed and without case. Anything else only parts them.

    In a script without spaces, each character with its marks is a word. The order of adjacent marks is ignored.
    """
    words: list[str] = []
    last = None  # The kind of the last character that was no mark.
    for kind, run in groupby(text.translate(FOLDS), lambda character: KINDS[ord(character)]):
        if kind == MARK:
            if last in (LETTER, ALONE):
                words[-1] += "".join(sorted(run, key=lambda mark: (unicodedata.combining(mark), -ord(mark))))
            continue
        if kind == ALONE:
            words += run
        elif kind == last == LETTER:
            words[-1] += "".join(run)
        elif kind == LETTER:
            words.append("".join(run))
        last = kind
    return words
