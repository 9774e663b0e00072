"""The kernels against the plain rules. tests/integration compares both with datatrove."""

import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from databundle.arrays.ragged import Ragged
from databundle.pipes.quality.c4 import C4
from databundle.pipes.quality.fineweb import FineWeb
from databundle.pipes.quality.sentences import sentences
from databundle.pipes.quality.words import is_spaceless

PIECES = [
    *"\n\n\r\v\f\x1c\x1d\x1e\x1f\x85\u2028\u2029\xa0\u2003\u3000\u200b\ufeff\t\0    ",
    *".....!?\"'’”…。！।{[]()<-/%1٣²aAéÉİß字😀",
    *["\r\n", "...", ". ", "[1]", "[]", "[٣1]", "[²]", "[edit]", "[Edit]", "[citation needed]", "[edit", "[1"],
    *["Lorem IPSUM", "lorem ", "ipsum", "JavaScript", "java", "script", "javascrİpt", "javaſcript", "terms of use"],
    *["use coo\u212aies", "Privacy Policy", "cookie policy", "uses cookies", "use of cookies", "use\0cookies"],
    *["Mr", "Messrs", "e.g", "US", "word", "One two three.", "One two three.\n", "It is so. And so! "],
]
TEXTS = st.lists(st.lists(st.sampled_from(PIECES), max_size=25).map("".join), max_size=12)
SHARES = st.sampled_from([0, 0.1, 0.25, 0.5, 1, 2])
SWITCHES = [name for name, value in vars(C4()).items() if value is True]
CHINESE = (
    "今天天气很好，我们一起去公园散步，看到了很多美丽的花和树木，大家都很开心。\n"
    "孩子们在草地上放风筝，老人们在树下一边下棋一边聊着过去的故事和往事。"
)
JAPANESE = (
    "今日はとても天気が良いので、家族みんなで近くの公園へ散歩に出かけました。\n"
    "子どもたちは芝生の上で凧をあげ、お年寄りは木陰で将棋を指していました。"
)
THAI = "วันนี้อากาศดีมากเราจึงไปเดินเล่นที่สวนสาธารณะด้วยกัน\nเด็กๆเล่นว่าวอยู่บนสนามหญ้าอย่างสนุกสนานตลอดบ่าย"


def agreed(rules, texts, spaceless=False):
    """The reason and the text for each, which must be the same by both paths."""
    mask = np.resize(spaceless, len(texts))
    codes, edited = rules.fast(Ragged.of_texts(texts), mask)
    after = texts if edited is None else edited.texts()
    fast = [(rules.reasons[c - 1], old) if c else (None, new) for c, old, new in zip(codes, texts, after, strict=True)]
    assert fast == [rules.plain(text, bool(flag)) for text, flag in zip(texts, mask, strict=True)]
    return fast


def scrambled(count):
    random = np.random.default_rng(0)
    return ["".join(PIECES[i] for i in random.integers(len(PIECES), size=n)) for n in random.integers(30, size=count)]


@settings(max_examples=2 * settings().max_examples)
@given(
    TEXTS,
    st.builds(
        C4,
        min_num_sentences=st.integers(-1, 3),
        min_words_per_line=st.integers(-1, 3),
        max_word_length=st.sampled_from([-2, -1, 0, 1, 6, 12, 1000, 10**30]),
        **dict.fromkeys(SWITCHES, st.booleans()),
    ),
)
def test_c4s_kernel_equals_its_plain_rules(texts, rules):
    agreed(rules, texts, [False, False, True])


@settings(max_examples=2 * settings().max_examples)
@given(
    TEXTS,
    st.builds(
        FineWeb,
        line_punct_exclude_zero=st.booleans(),
        stop_chars=st.none() | st.lists(st.sampled_from(["", ".", "é", "\n", "e.", "。"]), max_size=3).map(tuple),
        short_line_length=st.sampled_from([-1, 0, 1, 5, 30, 10**30]),
        **dict.fromkeys(["line_punct_thr", "short_line_thr", "char_duplicates_ratio", "new_line_ratio"], SHARES),
    ),
)
def test_finewebs_kernel_equals_its_plain_rules(texts, rules):
    agreed(rules, [*texts, *(f"{text}\n{text}" for text in texts)], [False, False, True])


@pytest.mark.parametrize("by_lines", [True, False])
def test_both_paths_cut_the_same_sentences(by_lines):
    lenient = {"filter_no_terminal_punct": False, "filter_lorem_ipsum": False, "filter_curly_bracket": False}
    agreed(C4(by_lines, min_num_sentences=3, min_words_per_line=0, **lenient), scrambled(3000))


def test_only_two_characters_are_lowered_to_ascii():
    """The kernel knows the Kelvin sign. The other gains a dot, and so could only end a phrase, but none ends in i."""
    lowered = {char: char.lower() for char in map(chr, range(128, sys.maxunicode + 1)) if min(char.lower()) < "\x80"}
    assert lowered == {"\u212a": "k", "İ": "i\u0307"}


@pytest.mark.parametrize(
    "expected",
    [
        [""],
        ["It rains. ", "Does it? ", "yes!"],
        ["Dr. Li met J. Doe (e.g. at 3.5 km) in the U.S. on example.com... or not."],
        ['He said "Go." ', "We went to the USA. ", "I can't. ", "Sorry"],
        ["No space.", "Here"],
        ["One.", "\n- two"],
        ["你好。", "再见！」", "好"],
    ],
)
def test_sentences(expected):
    assert list(sentences("".join(expected))) == expected


def test_c4_edits_what_it_keeps():
    text = "Home | About\r\n  One is here.[1] Two is[edit] here.\u2028Please enable JavaScript.\nWait for it...\nA b c!"
    assert agreed(C4(min_num_sentences=3), [text]) == [(None, "One is here. Two is here.\nA b c!")]
    assert agreed(C4(min_num_sentences=4), [text]) == [("too_few_sentences", text)]


def test_c4_counts_the_lines_that_it_removes():
    rules, before = C4(min_num_sentences=-1, min_words_per_line=1), scrambled(300)
    after = [text for _, text in agreed(rules, before)]
    removed = sum(len(old.splitlines()) - len(new.splitlines()) for old, new in zip(before, after, strict=True))
    assert removed > 100
    assert list(rules.edit_counts(Ragged.of_texts(before), Ragged.of_texts(after)).values()) == [removed]


@pytest.mark.parametrize("text", [CHINESE, JAPANESE, THAI], ids=["Chinese", "Japanese", "Thai"])
@pytest.mark.parametrize("rules", [C4(), FineWeb(new_line_ratio=0.01)], ids=["c4", "fineweb"])
def test_spaceless_text_is_kept_whole(rules, text):
    assert agreed(rules, [text], is_spaceless(text)) == [(None, text)]
    assert agreed(rules, [text])[0][0] is not None


def test_spaceless_text_meets_the_other_rules():
    outcomes = agreed(C4(), [CHINESE + "{", CHINESE + "\n\n请启用JavaScript", "请启用JavaScript"], True)
    assert [reason for reason, _ in outcomes] == ["curly_bracket", None, "too_few_sentences"]
    assert outcomes[1][1] == CHINESE
    assert agreed(FineWeb(), [f"{THAI}\n{THAI}"], True)[0][0] == "char_dup_ratio"


def test_repeats_are_found_among_more_lines_than_the_first_table_holds():
    lines = [f"{number:05}." for number in range(40_000)]
    rules = FineWeb(short_line_thr=1, char_duplicates_ratio=1 / 40_001, new_line_ratio=1)
    outcomes = agreed(rules, ["\n".join(lines + lines[:repeats]) for repeats in (1, 2)])
    assert [reason for reason, _ in outcomes] == [None, "char_dup_ratio"]
