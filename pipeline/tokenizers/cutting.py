"""Where a text may be cut so that its pieces, encoded apart, give the ids of the whole.

A cut lies after a plain letter or digit and before a boundary character. That is safe if no added token can
span it, the normalizer treats the two sides apart, and the pre-tokenizer always splits there without looking
across. Each is shown from the tokenizer's definition; a component that is not known here allows no cut.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from databundle.arrays.ragged import Indexes, Ragged

Component = Mapping[str, Any]

SPACE_TO_BAR = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}

_SPACE, _WHITESPACE, _ALL = " ", " \n", " \n,.，。"
_LOOK_BACK = 32

_NORMAL_FORMS = {"NFC", "NFD", "NFKC", "NFKD"}
# These map each character, or each character with its marks, alone. Strip touches only the ends of the text.
_LOCAL_NORMALIZERS = {*_NORMAL_FORMS, "Lowercase", "StripAccents", "BertNormalizer", "Precompiled", "Nmt"}
_SPACE_RUNS = {" {2,}", " +", r"\s+"}

# The branches of the split patterns of GPT-2, GPT-4, Llama 3, Qwen and Mistral. None looks behind, and none
# can match or look past a letter or digit that a boundary character follows.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER, _LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
_MARKS_AS_LETTERS = (rf"{_LEAD}[\p{{L}}\p{{M}}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")  # Qwen 3.5
_BRANCHES = [
    *(_CONTRACTION, r"'(?i:[sdmt]|ll|ve|re)", r"'(?:[sdmt]|ll|ve|re)", r"'s|'t|'re|'ve|'m|'ll|'d"),
    *(f"{_LEAD}{_UPPER}{a}{_LOWER}{b}{end}" for a, b in ("*+", "+*") for end in ("", f"{_CONTRACTION}?")),
    *(rf"{lead}\p{{L}}+" for lead in (" ?", _LEAD)),
    *(r" ?\p{N}+", r"\p{N}{1,3}", r"\p{N}{1,3}+", r"\p{N}"),
    *(rf" ?[^\s\p{{L}}\p{{N}}]+{end}" for end in ("", r"[\r\n]*", r"[\r\n/]*")),
    *(r"\s*[\r\n]+", r"\s*[\r\n]", r"\s+$", r"\s+(?!\S)", r"\s+", r"\s"),
    *_MARKS_AS_LETTERS,
]

# DeepSeek V3 splits three times. The first two set digits and runs of Chinese or Japanese apart, and match no
# boundary. In the third, every other letter is part of a match that ends before a boundary, and nothing looks behind.
_DEEPSEEK_PATTERNS = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
_DEEPSEEK_SPLITS = [
    {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    for pattern in _DEEPSEEK_PATTERNS
]


@dataclass(frozen=True)
class Cuts:
    boundaries: str
    # The tokenizer puts a space before every text, which stands in for the one at the cut.
    drops_space: bool = False

    @cached_property
    def _candidates(self) -> re.Pattern[bytes]:
        boundaries = b"|".join(re.escape(boundary.encode()) for boundary in self.boundaries)
        # Then a letter must follow: the stand-in is not put before an added token, or before nothing.
        following = rb"(?=[0-9A-Za-z\xc2-\xe1\xe3-\xef])" if self.drops_space else b""
        return re.compile(rb"(?<=[0-9A-Za-z\x80-\xbf])(?:%b)%b" % (boundaries, following))

    def after(self, data: memoryview, position: int, stop: int) -> int:
        """The first cut from `position` on, or `stop` if none comes before it."""
        for candidate in self._candidates.finditer(data, position, stop):
            cut = candidate.start()
            if _is_plain(str(data[max(cut - 4, 0) : cut], "utf-8", "ignore")[-1]):
                return cut
        return stop

    def before(self, data: memoryview, position: int, start: int) -> int:
        """A cut shortly before `position`, or `start` if there is none after it."""
        reach, stop = _LOOK_BACK, position
        while stop > start:
            begin = max(stop - reach, start)
            if (cut := self.after(data, begin, stop)) < stop:
                return cut
            reach, stop = 2 * reach, begin
        return start

    def every(self, texts: Ragged, distance: int) -> list[int]:
        """Cuts that leave pieces of about `distance` bytes."""
        found = []
        for row in np.flatnonzero(texts.lengths > distance).tolist():
            cut, stop = texts.offsets[row : row + 2].tolist()
            while (cut := self.after(texts.values.data, cut + distance, stop)) < stop:
                found.append(cut)
        return found

    def around(self, texts: Ragged, positions: Indexes) -> list[int]:
        """Cuts that leave each of some sorted positions in a short piece."""
        found, index, stop, data = [], 0, 0, texts.values.data
        rows = texts.rows_at(positions)
        while index < len(positions):
            position = int(positions[index])
            start, end = texts.offsets[rows[index] : rows[index] + 2].tolist()
            found.append(self.before(data, position, max(start, stop)))
            found.append(stop := self.after(data, position + 1, end))
            index = int(np.searchsorted(positions, stop))
        return found


def cut(texts: Ragged, cuts: Cuts | None, positions: list[int]) -> tuple[Ragged, Indexes, Indexes]:
    """The pieces, where each starts in `texts`, and the first piece of each text (then their number)."""
    inner = np.array(sorted(set(positions)), np.int64)
    inner = inner[texts.offsets[np.searchsorted(texts.offsets, inner)] != inner]
    if cuts is None or not len(inner):
        return texts, texts.offsets, np.arange(len(texts) + 1)
    places = np.searchsorted(texts.offsets, inner)
    offsets = np.insert(texts.offsets, places, inner)
    is_cut = np.insert(np.zeros(len(texts.offsets), bool), places, True)
    pieces = texts.between((offsets + is_cut)[:-1], offsets[1:]) if cuts.drops_space else Ragged(texts.values, offsets)
    return pieces, offsets, np.flatnonzero(~is_cut)


@cache
def _is_plain(character: str) -> bool:
    """Whether it is a letter or digit in every Unicode that a library may follow, and no normalizer splits it up."""
    categories = {table.category(character) for table in (unicodedata, unicodedata.ucd_3_2_0)}
    return categories <= {"Lu", "Ll", "Lo", "Nd"} and unicodedata.is_normalized("NFKC", character)


def steps(component: Component | None) -> list[Component]:
    """A normalizer, pre-tokenizer or decoder as a flat list."""
    if not component:
        return []
    if component.get("type") != "Sequence":
        return [component]
    children = next(value for value in component.values() if isinstance(value, list))
    return [step for child in children for step in steps(child)]


def splitters_of(definition: Component) -> list[Component]:
    """Its pre-tokenizer's steps, less Gemma's split at spaces, of which the normalizer has left none."""
    splitters = steps(definition.get("pre_tokenizer"))
    idle = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
    return [] if splitters == [idle] and steps(definition.get("normalizer")) == [SPACE_TO_BAR] else splitters


def pattern_cuts(pattern: str) -> Cuts | None:
    """The cuts for a tokenizer that encodes each match of a pattern alone."""
    greedy = re.sub(r"(?<=[?*+])\+", "", pattern)  # A possessive branch matches no more than a greedy one.
    branch = "|".join(map(re.escape, _BRANCHES))
    known = re.fullmatch(rf"(?:(?:{branch})\|)+", greedy + "|")
    # Text that no branch matches would be left in stretches that span a cut.
    letters = r"?\p{L}+" in greedy or (f"{_UPPER}*" in greedy and f"{_UPPER}+" in greedy)
    letters_and_signs = (letters and r" ?[^\s\p{L}\p{N}]+" in greedy) or all(p in greedy for p in _MARKS_AS_LETTERS)
    digits = re.search(r"(?:^|\|)(?: \?)?\\p\{N\}", greedy)
    covers_all = letters_and_signs and digits and r"\s+(?!\S)|\s" in greedy
    return Cuts(_ALL) if known and covers_all else None


def avoiding(cuts: Cuts | None, added_tokens: Iterable[Component], *, bar_is_space: bool = True) -> Cuts | None:
    """Without the boundaries at which a cut could change how an added token matches."""
    if cuts is None:
        return None
    unsafe: set[str] = set()
    for token in added_tokens:
        content = unicodedata.normalize("NFKC", token["content"])
        if bar_is_space:  # The normalizer may turn either into the other.
            content = content.replace("▁", " ")
        unsafe.update(re.findall(r"(?<=[^\s!-/:-@\[-`{-~]).", content, re.DOTALL))
        if token.get("single_word"):
            unsafe.update(content[:1])
        if token.get("rstrip") and content[-1:].isalnum():
            unsafe.update(_WHITESPACE)
        if cuts.drops_space and not re.match(r"[!-/:-@\[-`{-~\s]", content):
            unsafe.add(_SPACE)
    kept = "".join(boundary for boundary in cuts.boundaries if unicodedata.normalize("NFKC", boundary) not in unsafe)
    return Cuts(kept, cuts.drops_space) if kept else None


def definition_cuts(definition: Component) -> Cuts | None:
    """The cuts for a tokenizer.json."""
    if definition.get("piece_normalizer"):
        return None
    normalizers, splitters = steps(definition.get("normalizer")), splitters_of(definition)
    added = definition.get("added_tokens") or []
    if (cuts := _unsplit_cuts(normalizers, splitters, definition["model"])) is not None:
        return avoiding(cuts, added)
    if not all(map(_is_local, normalizers)) or (cuts := _splitter_cuts(splitters)) is None:
        return None
    if any(step["type"] in ("Precompiled", "Nmt", "Replace") for step in normalizers):
        cuts = Cuts(_SPACE)  # They may turn the other boundaries into anything.
    return avoiding(cuts, added, bar_is_space=any(step["type"] not in _NORMAL_FORMS for step in normalizers))


def _is_local(normalizer: Component) -> bool:
    if normalizer.get("type") == "Replace":
        return normalizer["pattern"].get("Regex") in _SPACE_RUNS and normalizer["content"] == " "
    if normalizer.get("type") == "Strip":
        return not normalizer.get("strip_left")
    return normalizer.get("type") in _LOCAL_NORMALIZERS


def _splitter_cuts(splitters: list[Component]) -> Cuts | None:
    """The first step that splits at spaces decides, as later ones see each of its splits alone."""
    if any(step.get("prepend_scheme") == "first" for step in splitters[1:]):
        return None  # It depends on the place in the text.
    if splitters[: len(_DEEPSEEK_SPLITS)] == _DEEPSEEK_SPLITS:
        return Cuts(_ALL)
    for step in splitters:
        match step.get("type"):
            case "Digits":
                continue
            case "ByteLevel" if step.get("use_regex", True):
                if step.get("add_prefix_space"):
                    return Cuts(_SPACE) if step is splitters[0] else None
                return Cuts(_ALL)
            # OLMo 2 removes what does not match, which is nothing if the pattern covers all text.
            case "Split" if step.get("behavior") == ("Removed" if step.get("invert") else "Isolated"):
                return pattern_cuts(step["pattern"].get("Regex", ""))
            case "BertPreTokenizer" | "Whitespace":
                return Cuts(_ALL)
            case "WhitespaceSplit":
                return Cuts(_WHITESPACE)
            case "Metaspace" if step.get("split", True) and step is splitters[0]:
                return Cuts(_SPACE)
        break
    return None


def _unsplit_cuts(normalizers: list[Component], splitters: list[Component], model: Component) -> Cuts | None:
    """Llama 2 and its kin run BPE over the whole text, but cannot merge across a space if no token spans one."""
    prepends = normalizers == [{"type": "Prepend", "prepend": "▁"}, SPACE_TO_BAR]
    by_normalizer = not splitters and (prepends or normalizers == [SPACE_TO_BAR])
    kinds = [(step.get("type"), step.get("replacement"), step.get("split")) for step in splitters]
    if not (by_normalizer or (not normalizers and kinds == [("Metaspace", "▁", False)])):
        return None
    affixed = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if "merges" not in model or not model.get("byte_fallback") or model.get("ignore_merges") or affixed:
        return None
    # Byte tokens end in ">", and stand for letters too.
    spans_space = re.compile(r"[^▁!-/:-@\[-`{-~]▁|<0x..>▁")
    if "▁" not in model["vocab"] or any(map(spans_space.search, model["vocab"])):
        return None
    return Cuts(_SPACE, drops_space=prepends)
