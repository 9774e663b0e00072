"""Text and settings that could make a tokenizer take too long, or too much memory."""

import os
import subprocess
import sys
import unicodedata

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from databundle.base.errors import RowError
from databundle.tokenizers import Tokenizer, characters, load_tokenizer
from databundle.tokenizers.conversion import definition_of

MARKS = "\u0301\u0323\u0334\u0344\u0345\u0f71\u0f73\u0f75\U0001d165"
RUNS = st.builds(str.__mul__, st.text(MARKS, min_size=1, max_size=4), st.sampled_from([1, 70, 300]))


@given(
    st.lists(RUNS | st.sampled_from([*"aeǖ가\u1100\u1161\u11a8\u212b\u0b47\u0b3e\ud800😀 "]), max_size=8).map("".join)
)
def test_nfc_equals_pythons(text):
    assert characters.nfc(text) == unicodedata.normalize("NFC", text)


def test_python_is_never_left_to_sort_a_long_run_of_marks(monkeypatch):
    tokenizer, texts = load_tokenizer("20B"), pa.array(["so a" + "\u0301\u0323" * 1000 + " on"])
    expected, normalize, seen = tokenizer.encode_batch(texts, engine="reference").ids, unicodedata.normalize, []
    tokenizer.encode_batch(pa.array(["builds the fast path"]))
    monkeypatch.setattr(unicodedata, "normalize", lambda form, text: seen.append(text) or normalize(form, text))
    assert tokenizer.encode_batch(texts).ids.tolist() == expected.tolist()
    assert {unicodedata.is_normalized("NFD", text) for text in seen if len(text) > 256} == {True}


@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_a_document_that_cannot_be_cut_is_refused(cli, corpus, engine):
    path, _ = corpus(["fine", "some words " + "\n" * 12_500_000])
    status, _, err = cli("preprocess", "--input", path, "--tokenizer", "gpt2", "--engine", engine, "--workers", 1)
    assert status == 1
    assert all(part in err for part in ("corpus.jsonl", "line 2", "the limit is", "DATABUNDLE_UNCUT_BYTES"))


@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_the_limit_can_be_moved_and_spares_text_that_can_be_cut(monkeypatch, engine):
    tokenizer, texts = load_tokenizer("20B"), pa.array(["some words " * 20_000, "", " " * 200_000])
    expected = tokenizer.encode_batch(texts, engine=engine).ids.tolist()
    monkeypatch.setenv("DATABUNDLE_UNCUT_BYTES", "1k")
    with pytest.raises(RowError) as failure:
        tokenizer.encode_batch(texts, engine=engine)
    assert failure.value.row == 2
    monkeypatch.setenv("DATABUNDLE_UNCUT_BYTES", "200k")
    assert tokenizer.encode_batch(texts, engine=engine).ids.tolist() == expected


def test_a_routed_passage_that_is_too_long_blames_its_own_document(monkeypatch):
    tokenizer = load_tokenizer("20B")
    monkeypatch.setattr(tokenizer._model, "uncut_bytes", 1000, raising=False)
    with pytest.raises(RowError) as failure:
        tokenizer.encode_batch(pa.array(["a", "b", "some words \U000f0000" + " " * 200_000]))
    assert failure.value.row == 2


def test_a_child_can_load_a_tokenizer_after_its_parent_used_the_librarys_pool():
    program = """
import multiprocessing, tokenizers
def work():
    from databundle.tokenizers import load_tokenizer
    return load_tokenizer("gpt2").encode_batch(["a b"] * 50, engine="reference").ids.tolist()
built = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
(built.compile() if hasattr(built, "compile") else built).encode_batch(["a"] * 50)
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(work).get(30) == [64, 275] * 50
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"TOKENIZERS_PARALLELISM": "true"}, check=True)


def test_a_panic_of_the_library_is_a_plain_error(monkeypatch):
    import tokenizers

    if hasattr(tokenizers, "CompiledTokenizer"):
        pytest.skip("1.0 has another regex engine")
    monkeypatch.setenv("RUST_BACKTRACE", "0")
    split = {"type": "Split", "pattern": {"Regex": "(a|aa)+b|."}, "behavior": "Isolated", "invert": False}
    source = definition_of({"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}, pre_tokenizer=split)
    with pytest.raises(RowError) as failure:
        Tokenizer("backtracks", "tokenizers", source, {}).encode_batch(["a", "a" * 60])
    assert (failure.value.row, "Split or remove" in str(failure.value.error)) == (1, True)
