import subprocess
import sys
import unicodedata

import numpy as np
import pytest
import xxhash
from hypothesis import example, given
from hypothesis import strategies as st

from databundle.arrays.ragged import Ragged
from databundle.pipes.shingles import VERSION, hashing, normal_words, shingles, word_hashes
from databundle.pipes.shingles.characters import FOLDS, KINDS

ODD = "aAbß1 .\n\0é\u0301\u0323ệ中。ที่हिं\u00ad\u200bİıΣςﷺ㌖ｶﾞ한≠ᾳ😀\U0002f800"
TEXTS = st.lists(st.text(st.sampled_from(ODD) | st.integers(0, 0xD7FF).map(chr), max_size=20), max_size=5)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Hello, «WORLD»—Straße…x_y", "hello world strasse x y"),
        ("12+7=19", "12 7 19"),
        ("ΟΔΟΣ οδος İSTANBUL ıI ＡＢ ﬁn", "οδοσ οδοσ istanbul ii ab fin"),
        ("soft\u00adhyphen zero\u200bwidth", "softhyphen zero width"),
        ("हिंदी भाषा।", "हिंदी भाषा"),
        ("ที่นี่มี", "ที่ นี่ มี"),
        ("我用GPU4训练。", "我 用 gpu4 训 练"),
        ("… ❤️ \u0301 !", ""),
    ],
)
def test_the_rule_for_words(text, words):
    assert normal_words(text) == words.split()


@given(TEXTS, st.sampled_from([1, 7, 1000]))
@example(["ﷺ㌖" * 9, "", "ê\u0323 ệ e\u0301\u0323 e\u0323\u0301", "中\u0301a中", "a", "b", ""], 1000)
def test_hashes_are_equal_just_where_the_plain_words_are(texts, part_bytes):
    words = [normal_words(text) for text in texts]
    flat = [word for each in words for word in each]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hashing, "_PART_BYTES", part_bytes)
        hashes = word_hashes(Ragged.of_texts(texts))
    assert hashes.lengths.tolist() == list(map(len, words))
    assert hashes.values.tolist() == word_hashes(Ragged.of_texts(flat)).values.tolist()
    assert len(set(hashes.values.tolist())) == len(set(flat))


@given(st.text(ODD, max_size=20))
def test_composed_and_decomposed_text_agree(text):
    for form in ("NFC", "NFD"):
        assert normal_words(unicodedata.normalize(form, text)) == normal_words(text)


@given(st.lists(st.lists(st.sampled_from("ab"), max_size=9), max_size=6), st.integers(1, 5), st.booleans())
def test_shingles_are_equal_just_where_the_runs_are(texts, n, or_whole):
    runs = [[tuple(words[at : at + n]) for at in range(len(words) - n + 1)] for words in texts]
    runs = [each or [tuple(words)] * (or_whole and bool(words)) for each, words in zip(runs, texts, strict=True)]
    found = shingles(word_hashes(Ragged.of_texts(map(" ".join, texts))), n, or_whole=or_whole)
    assert found.lengths.tolist() == list(map(len, runs))
    pairs = set(zip((run for each in runs for run in each), found.values.tolist(), strict=True))
    assert len(pairs) == len(dict(pairs)) == len(set(found.values.tolist()))


def test_every_character_hashes_as_stored_keys_expect_on_any_python():
    codes = np.r_[:0xD800, 0xE000:0x40000, 0xE0000:0xE1000].astype("<u4")
    text = np.column_stack([codes, np.full_like(codes, ord("a"))]).tobytes().decode("utf-32-le")
    runs = shingles(word_hashes(Ragged.of_texts([text])), 5)
    assert (VERSION, xxhash.xxh3_64_hexdigest(runs.values)) == (1, "518c931e1c6edec1")


def test_no_character_gives_the_kernel_more_words_than_it_has_room_for():
    assert max(len(folded) / len(chr(code).encode()) for code, folded in FOLDS.items()) <= hashing._MOST_WORDS_A_BYTE
    assert KINDS.max() < 4


@pytest.mark.parametrize("method", ["near", "lines"])
def test_without_numba_the_message_names_the_extra(method):
    program = f"import sys; sys.modules['numba'] = None; import databundle.pipes as p; p.Deduplicate({method!r})"
    failed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert 'pip install ".[curate]"' in failed.stderr
