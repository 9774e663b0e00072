"""The rules of C4, which remove lines as well as documents."""

import re
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from databundle.arrays.ids import Offsets
from databundle.arrays.ragged import Mask, Ragged
from databundle.pipes.quality.characters import CLASSES, DECIMAL, LINE_BREAK, LINE_BREAKS, SPACE
from databundle.pipes.quality.compiling import BOOL, INT, TEXTS, kernel, reads, writes
from databundle.pipes.quality.rule_set import Codes, RuleSet
from databundle.pipes.quality.sentence_kernels import sentence_end
from databundle.pipes.quality.sentences import SENTENCE_SHAPES, sentences
from databundle.pipes.quality.utf8 import Bytes, decode, strip

_CITATION = re.compile(r"\[(?:\d*|edit|citation needed)\]")
_LINE_ENDS = ".?!\"'"
_POLICIES = ("terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies")


@dataclass(frozen=True)
class C4(RuleSet):
    name: ClassVar[str] = "c4"
    edits: ClassVar[bool] = True

    split_paragraph: bool = True
    remove_citations: bool = True
    filter_no_terminal_punct: bool = True
    min_num_sentences: int = 5
    min_words_per_line: int = 3
    max_word_length: int = 1000
    filter_lorem_ipsum: bool = True
    filter_javascript: bool = True
    filter_curly_bracket: bool = True
    filter_policy: bool = True

    @property
    def reasons(self) -> tuple[str, ...]:
        return "lorem_ipsum", "curly_bracket", "too_few_sentences"

    def _for_spaceless(self) -> "C4":
        """Thai does not mark its sentences either. Blank lines still go, as does a document with no line left."""
        return replace(
            self,
            filter_no_terminal_punct=False,
            max_word_length=-1,
            min_words_per_line=min(self.min_words_per_line, 1),
            min_num_sentences=min(self.min_num_sentences, 1),
        )

    def plain(self, text: str, spaceless: bool = False) -> tuple[str | None, str]:
        if spaceless:
            return self._for_spaceless().plain(text)
        kept, sentence_count = [], 0
        for line in map(str.strip, text.splitlines() if self.split_paragraph else sentences(text)):
            words = line.split()
            if self.max_word_length != -1 and any(len(word) > self.max_word_length for word in words):
                continue
            if self.remove_citations:
                line = _CITATION.sub("", line)
            if self.filter_no_terminal_punct and (line.endswith("...") or not line.endswith(tuple(_LINE_ENDS))):
                continue
            if len(words) < self.min_words_per_line:
                continue
            lowered = line.lower()
            if self.filter_lorem_ipsum and "lorem ipsum" in lowered:
                return "lorem_ipsum", text
            if self.filter_javascript and "javascript" in lowered:
                continue
            if self.filter_curly_bracket and "{" in line:
                return "curly_bracket", text
            if self.filter_policy and any(policy in lowered for policy in _POLICIES):
                continue
            sentence_count += sum(1 for _ in sentences(line)) if self.split_paragraph else 1
            kept.append(line)
        if sentence_count < self.min_num_sentences:
            return "too_few_sentences", text
        return None, ("\n" if self.split_paragraph else " ").join(kept).strip()

    def fast(self, texts: Ragged, spaceless: Mask) -> tuple[Codes, Ragged]:
        limits = np.array([rules._limits() for rules in (self, self._for_spaceless())], np.int64)
        switches = (self.filter_lorem_ipsum, self.filter_javascript, self.filter_curly_bracket, self.filter_policy)
        sought = sum(bit for bit, on in zip((_LOREM, _JAVASCRIPT, _CURLY, _POLICY), switches, strict=True) if on)
        # Each sentence may gain a space. Only the part in use takes memory.
        edited = np.empty((1 if self.split_paragraph else 2) * int(texts.lengths.sum()) + 1, np.uint8)
        codes, ends = np.empty(len(texts), np.int64), np.zeros(len(texts) + 1, np.int64)
        settings = (limits, self.split_paragraph, self.remove_citations, sought)
        _clean(texts.values, texts.offsets, spaceless, *settings, CLASSES, SENTENCE_SHAPES, edited, edited, ends, codes)
        return codes, Ragged(edited[: ends[-1]], ends)

    def edit_counts(self, before: Ragged, after: Ragged) -> dict[str, int]:
        """Of the texts that it kept. Blank lines count too. Cutting by sentences leaves no lines to compare."""
        if not self.split_paragraph:
            return {}
        had, have = (_count_lines(texts.values, texts.offsets, CLASSES) for texts in (before, after))
        return {"lines removed by the C4 rules": had - have}

    def _limits(self) -> list[int]:
        limits = (self.filter_no_terminal_punct, self.max_word_length, self.min_words_per_line, self.min_num_sentences)
        return [max(-_NO_LIMIT, min(limit, _NO_LIMIT)) for limit in limits]


_NO_LIMIT = 1 << 62
_LOREM, _JAVASCRIPT, _CURLY, _POLICY = 1, 2, 4, 8
_LOREM_IPSUM, _CURLY_BRACKET, _TOO_FEW_SENTENCES = 1, 2, 3
_OPEN, _CLOSE, _BRACE, _DOT, _CR, _LF, _SPACE, _K = b"[]{.\r\n k"
_KELVIN_SIGN = 0x212A  # Of all that is not ASCII, only this is lowered to a letter that can lie within a phrase.

_SOUGHT = {"lorem ipsum": _LOREM, "javascript": _JAVASCRIPT} | dict.fromkeys(_POLICIES, _POLICY)
_KINDS = np.array(list(_SOUGHT.values()))
_PHRASES = np.array([list(each.encode().ljust(17, b"\0")) for each in [*_SOUGHT, "edit]", "citation needed]"]])
_EDIT, _NEEDED = len(_SOUGHT), len(_SOUGHT) + 1
# By the low five bits, which case does not touch, of three bytes: whether a phrase may begin with them.
_OPENINGS = np.zeros(1 << 15, np.bool_)
_OPENINGS[(_PHRASES[:_EDIT, :3] & 31) @ [1 << 10, 1 << 5, 1]] = True
_MAY_BREAK = np.isin(np.arange(256), [each.encode()[0] for each in LINE_BREAKS])
_ENDS_LINE = np.isin(np.arange(256), list(_LINE_ENDS.encode()))


@kernel()
def _line_end(data: Bytes, at: int, stop: int, classes: Bytes) -> tuple[int, int]:
    """Where the line ends, and where the next one starts."""
    while at < stop:
        if _MAY_BREAK[data[np.uint64(at)]]:
            code, following = decode(data, at)
            if classes[code] & LINE_BREAK:
                return at, following + int(code == _CR and following < stop and data[following] == _LF)
        at += 1
    return stop, stop


@kernel(*TEXTS, reads("uint8"))
def _count_lines(data: Bytes, offsets: Offsets, classes: Bytes) -> int:
    count = 0
    for row in range(len(offsets) - 1):
        at = offsets[row]
        while at < offsets[row + 1]:
            count, at = count + 1, _line_end(data, at, offsets[row + 1], classes)[1]
    return count


@kernel()
def _words_pass(data: Bytes, at: int, stop: int, max_length: int, min_words: int, classes: Bytes) -> bool:
    count = size = 0
    # Once there are enough words, it reads only as long as one that is too long could still fit.
    while at < stop and (count < min_words or (max_length != -1 and size + stop - at > max_length)):
        code, at = decode(data, at)
        size = (size + 1) * (classes[np.uint64(code)] & SPACE == 0)
        count += size == 1
        if size > max_length and max_length != -1 and size:
            return False
    return count >= min_words


@kernel()
def _past_phrase(data: Bytes, at: int, stop: int, phrase: int, any_case: bool) -> int:
    """Where the phrase ends if it begins here, or else 0."""
    index = 0
    while _PHRASES[phrase, index]:
        if at == stop:
            return 0
        code, at = decode(data, at)
        if any_case:
            code = code | 0x20 if 0x41 <= code <= 0x5A else _K if code == _KELVIN_SIGN else code
        if code != _PHRASES[phrase, index]:
            return 0
        index += 1
    return at


@kernel()
def _past_citation(data: Bytes, opened: int, stop: int, classes: Bytes) -> int:
    """Where the citation ends whose bracket lies just before, or else 0."""
    at = opened
    while at < stop:
        code, at = decode(data, at)
        if code == _CLOSE:
            return at
        if not classes[code] & DECIMAL:
            break
    past = 0
    for phrase in range(_EDIT, _NEEDED + 1):
        past += _past_phrase(data, opened, stop, phrase, False)
    return past


@kernel()
def _copy(data: Bytes, at: int, stop: int, uncited: bool, classes: Bytes, edited: Bytes, filled: int) -> int:
    while at < stop:
        byte = data[np.uint64(at)]
        at += 1
        edited[np.uint64(filled)] = byte
        filled += 1
        if byte == _OPEN and uncited:
            past = _past_citation(data, at, stop, classes)
            if past:
                at, filled = past, filled - 1
    return filled


@kernel()
def _found_in(data: Bytes, start: int, stop: int) -> int:
    found = recent = 0
    for at in range(start, stop):
        byte = data[np.uint64(at)]
        recent = recent << 5 | byte & 31
        if byte == _BRACE:
            found |= _CURLY
        if _OPENINGS[np.uint64(recent & 0x7FFF)] and at - 2 >= start:
            first = data[at - 2] | 0x20
            for phrase in range(len(_KINDS)):
                if first == _PHRASES[phrase, 0] and _past_phrase(data, at - 2, stop, phrase, True):
                    found |= _KINDS[phrase]
    return found


@kernel()
def _is_punctuated(data: Bytes, start: int, stop: int) -> bool:
    if stop - start >= 3 and data[stop - 3] == data[stop - 2] == data[stop - 1] == _DOT:
        return False
    return stop > start and bool(_ENDS_LINE[data[stop - 1]])


@kernel(
    *(*TEXTS, reads("boolean"), reads("int64", 2), BOOL, BOOL, INT, reads("uint8"), reads("uint8")),
    *(reads("uint8"), writes("uint8"), writes("int64"), writes("int64")),
)
def _clean(
    data: Bytes,
    offsets: Offsets,
    spaceless: Mask,
    limits: Offsets,
    by_lines: bool,
    uncited: bool,
    sought: int,
    classes: Bytes,
    shapes: Bytes,
    written: Bytes,
    edited: Bytes,
    ends: Offsets,
    codes: Codes,
) -> None:
    """`written` is `edited` with the type of `data`, so that no helper is compiled twice."""
    for row in range(len(codes)):
        kind = 1 if spaceless[row] else 0
        needs_mark, max_length, min_words, missing = limits[kind, 0], limits[kind, 1], limits[kind, 2], limits[kind, 3]
        at, stop, filled, code = offsets[row], offsets[row + 1], ends[row], 0
        if at == stop and not by_lines and not needs_mark and min_words <= 0:
            missing -= 1  # Empty text has no line, but one sentence.
        while at < stop and not code:
            start = at
            if by_lines:
                end, at = _line_end(data, at, stop, classes)
            else:
                end = at = sentence_end(data, at, stop, shapes)
            start, end = strip(data, start, end, classes)
            if not _words_pass(data, start, end, max_length, min_words, classes):
                continue
            start, end = filled, _copy(data, start, end, uncited, classes, edited, filled)
            if needs_mark and not _is_punctuated(written, start, end):
                continue
            found = _found_in(written, start, end) & sought
            if found & _LOREM:
                code = _LOREM_IPSUM
            elif found & (_JAVASCRIPT | _CURLY) == _CURLY:
                code = _CURLY_BRACKET
            elif not found:
                missing -= 1
                while by_lines and missing > 0 and start < end:
                    start = sentence_end(written, start, end, shapes)
                    missing -= start < end
                edited[end] = _LF if by_lines else _SPACE
                filled = end + 1
        codes[row] = code if code or missing <= 0 else _TOO_FEW_SENTENCES
        start, end = strip(written, ends[row], ends[row] if codes[row] else filled, classes)
        if start > ends[row]:
            for index in range(end - start):
                edited[ends[row] + index] = edited[start + index]
        ends[row + 1] = ends[row] + end - start
