"""The searches on bytes and bits, against the same searches in plain Python."""

from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from databundle.tokenizers import bits
from databundle.tokenizers.characters import CODE_POINTS, Finder

EDGES = "a\x7f\x80\u02ff\u0300\u07ff\u0800\u083f\u0840\u0fff\u1000\ud7ff\ue000\uffff\U00010000\U0003ffff\U0010ffff"
CHARACTERS = st.sampled_from(EDGES) | st.characters(codec="utf-8")


@given(st.lists(st.integers(0, 2), max_size=200))
def test_bits_across_blocks_and_words(numbers):
    values = np.array(numbers, np.uint8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bits, "_BLOCK", 24)
        mask = bits.where(values, lambda block: block > 0)
    places = [place for place, number in enumerate(numbers) if number]
    assert bits.places_of(mask).tolist() == places
    assert bits.places_of(bits.shifted(mask)).tolist() == [place + 1 for place in places]
    assert bits.selected(values, mask).tolist() == list(filter(None, numbers))


@given(st.text(CHARACTERS), st.sets(CHARACTERS))
def test_the_finder_misses_no_character_of_its_table(text, wanted):
    wanted |= set(text[::3])
    table = np.zeros(CODE_POINTS, bool)
    table[list(map(ord, wanted))] = True
    found = Finder(table).find(np.frombuffer(text.encode(), np.uint8)).within(table)
    places = zip(accumulate((len(c.encode()) for c in text), initial=0), text, strict=False)
    assert list(zip(*found, strict=True)) == [(at, ord(c)) for at, c in places if c in wanted and not c.isascii()]
