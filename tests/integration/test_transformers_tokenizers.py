"""Tokenize with a tokenizer of transformers gives what calling it gives."""

import json

import pytest
from transformers import AutoTokenizer, ByT5Tokenizer

from databundle import DataBundle, DataSet, write
from databundle.base.errors import UsageError
from databundle.loaders import load
from databundle.pipes import Pad, Tokenize, Truncate


def test_pairs_with_added_tokens_are_replayed_without_the_object(cli, tmp_path):
    theirs = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    theirs.add_tokens(["databundle"])
    first, second = ["A DataBundle holds splits.", "Yes"], ["It has no splits at all.", "No"]
    expected = theirs(first, second, truncation=True, max_length=10, padding="max_length")
    rows = (json.dumps({"a": a, "b": b}) for a, b in zip(first, second, strict=True))
    (tmp_path / "in.jsonl").write_text("\n".join(rows))
    recipe = Tokenize(theirs, field_name="a", pair_field_name="b", attention_mask=True) | Truncate(10) | Pad()
    bundle = recipe.process(load("in.jsonl", json_keys=["a", "b"]))
    assert {name: list(bundle["train"][name]) for name in expected} == dict(expected)
    write(bundle, "out/run", "parquet")
    assert cli("verify", "out/run", "--source").status == 0


def test_words_with_a_space_before_each(caplog):
    theirs = AutoTokenizer.from_pretrained("FacebookAI/roberta-base", add_prefix_space=True)
    words = ["Snow", "", "in", "Tromsø", "<mask>", " ", "."]
    bundle = DataBundle(datasets={"train": DataSet({"text": [words]})})
    row = Tokenize(theirs, is_split_into_words=True).process(bundle)["train"][0]
    expected = theirs(words, is_split_into_words=True)
    assert (row["input_ids"], row["word_ids"]) == (expected["input_ids"], expected.word_ids())
    assert "add_prefix_space" not in caplog.text


def test_a_tokenizer_in_python_is_refused():
    with pytest.raises(UsageError, match="backend_tokenizer, not as ByT5Tokenizer"):
        Tokenize(ByT5Tokenizer())
