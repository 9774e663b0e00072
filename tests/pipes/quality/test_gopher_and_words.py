import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from databundle.arrays.ragged import Ragged
from databundle.pipes.quality import characters
from databundle.pipes.quality.gopher_quality import GopherQuality
from databundle.pipes.quality.gopher_repetition import GopherRepetition
from databundle.pipes.quality.word_kernels import are_spaceless, room_for, split, word_counts
from databundle.pipes.quality.words import SHAPES, is_spaceless, words

PIECES = [
    *"aAbé1Ж.'’\"-–+$%€,:/=(){#•…©😀中ก。\0\x1c\x85\u2028\xa0\r\t",
    *["\n", "\n\n", "\r\n", " ", " ", " ", "...", "--", "n't", "'s", "'ll", "http://", "www.", "the", "of"],
]
marks = st.lists(st.sampled_from(PIECES) | st.characters(codec="utf-8"), max_size=25).map("".join)
phrases = st.sampled_from(["ab c ", "a bc ", "the ", "of ", "internationalisation ", "één lang woord ", "\n", "\n\n"])
repetitive = st.lists(marks | phrases, min_size=1, max_size=6).flatmap(
    lambda pool: st.lists(st.sampled_from(pool) | phrases, max_size=40).map("".join)
)
batches = st.lists(marks | repetitive, max_size=5)
thorough = settings(max_examples=4 * settings().max_examples, deadline=None, derandomize=True)


def fast_words(text):
    texts = Ragged.of_texts([text])
    joined, edges, shape = room_for(texts)
    count = split(texts.values, 0, len(texts.values), SHAPES, joined, edges, shape)
    return [joined[edges[word] : edges[word + 1]].tobytes().decode() for word in range(count)]


def assert_fast_is_plain(rules, texts, spaceless=False):
    codes, _ = rules.fast(Ragged.of_texts(texts), np.full(len(texts), spaceless))
    assert [[None, *rules.reasons][code] for code in codes] == [rules.plain(text, spaceless)[0] for text in texts]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("Don't re-use U.S.", "Do n't re - use U.S."),
        ('("It’s $5.50," e.g. 10%...)', '( " It ’s $ 5.50 , " e.g. 10 % ... )'),
        ("See https://a.org/b-c, and/or 1990-91.", "See https://a.org/b-c , and / or 1990 - 91 ."),
    ],
)
def test_words_are_split_as_spacy_splits_them(text, wanted):
    assert words(text) == fast_words(text) == wanted.split()


def test_the_table_agrees_with_str():
    every = list(map(chr, range(sys.maxunicode + 1)))
    methods = {characters.SPACE: str.isspace, characters.ALPHA: str.isalpha, characters.DECIMAL: str.isdecimal}
    for bit, method in methods.items():
        assert np.array_equal(characters.CLASSES & bit != 0, list(map(method, every)))
    assert (len(characters.TERMINAL), len(characters.PUNCT)) == (159, 129)


@thorough
@given(batches)
def test_the_compiled_splitter_is_the_plain_one(texts):
    wanted = list(map(words, texts))
    assert list(map(fast_words, texts)) == wanted
    assert word_counts(Ragged.of_texts(texts)).tolist() == list(map(len, wanted))
    assert are_spaceless(Ragged.of_texts(texts)).tolist() == list(map(is_spaceless, texts))


shares = st.floats(0, 1)
pairs = st.lists(st.tuples(st.integers(1, 6), shares), max_size=2).map(tuple)


@thorough
@given(batches, st.tuples(*[st.none() | shares] * 4), pairs, pairs, st.booleans())
def test_fast_repetition_is_plain(texts, on_lines, tops, dups, spaceless):
    assert_fast_is_plain(GopherRepetition(*on_lines, tops, dups), texts, spaceless)
    assert_fast_is_plain(GopherRepetition(0, 0, 0, 0, tops, ()), texts)
    assert_fast_is_plain(GopherRepetition(0, 0, 0, 0, (), dups), texts)


@thorough
@given(batches, st.integers(1, 12), shares, st.booleans())
def test_each_fast_quality_rule_is_plain(texts, number, share, spaceless):
    limits = [number] * 4 + [share] * 4 + [number % 3 + 1]
    for chosen in range(len(limits)):
        alone = [limit if index == chosen else None for index, limit in enumerate(limits)]
        assert_fast_is_plain(GopherQuality(*alone, stop_words=("the", "of", "één", "the")), texts, spaceless)
