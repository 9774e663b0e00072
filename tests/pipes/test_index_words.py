import json
import sys

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from databundle import DataBundle, DataSet, IndexedDataset, write_megatron
from databundle.base.errors import InputError, UsageError
from databundle.loaders import load
from databundle.pipes import IndexWords
from databundle.recipe.recipe import recipe_of
from databundle.vocab.words import split_words


@pytest.fixture
def bundle():
    train = DataSet({"text": ["b a  c", " a b d\n", ""], "label": ["yes", "no", "no"]})
    return DataBundle(datasets={"dev": DataSet({"text": ["z z z a"], "label": ["maybe"]}), "train": train})


def test_counts_the_training_split_and_indexes_all(bundle):
    assert IndexWords("text", "ids", split=True).process(bundle) is bundle
    assert list(bundle.vocabs["ids"].word2idx) == ["<pad>", "<unk>", "b", "a", "c", "d"]
    bundle.vocabs["ids"].add("z").build_vocab()
    assert list(bundle["train"]["ids"]) == [[2, 3, 4], [3, 2, 5], []]
    assert list(bundle["dev"]["ids"]) == [[1, 1, 1, 3]]


def test_labels(bundle):
    IndexWords("label", "strict", padding=None, unknown=None).process(bundle)
    assert list(bundle["train"]["strict"]) == [1, 0, 0]
    with pytest.raises(InputError, match="row 1: 'maybe' is not in the vocabulary"):
        list(bundle["dev"]["strict"])


def test_count_on(bundle):
    IndexWords("label", padding=None, unknown=None, count_on=["train", "dev"]).process(bundle)
    assert list(bundle["dev"]["label"]) == [2]


def test_refusals(bundle):
    with pytest.raises(UsageError, match="No split has the field 'words'"):
        IndexWords().process(bundle)
    with pytest.raises(UsageError, match="count_on"):
        IndexWords("text", count_on="test").process(bundle)
    with pytest.raises(UsageError, match="a training split"):
        IndexWords("text").process(DataBundle(datasets={"dev": bundle["dev"]}))
    with pytest.raises(InputError, match="row 1: Only text can be split"):
        IndexWords("n", split=True).process(DataBundle(datasets={"train": DataSet({"n": [1]})}))
    with pytest.raises(UsageError, match="ids already"):
        (IndexWords("text") | IndexWords("text")).process(bundle)
    assert not bundle.vocabs


def test_the_description_rebuilds_the_pipe(bundle):
    twin = DataBundle(datasets={name: DataSet(recipe_of(dataset)) for name, dataset in bundle.datasets.items()})
    IndexWords("text", "ids", split=True, min_freq=2).process(bundle)
    description = recipe_of(bundle["dev"]).history()[-1]
    IndexWords(**json.loads(json.dumps(description["arguments"]))).process(twin)
    assert recipe_of(twin["dev"]).history()[-1] == description


def test_every_character_splits_as_in_python():
    text = "x".join(chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000)
    assert split_words(pa.array([text])).to_pylist() == [text.split()]


texts = st.text(" \n\x1c\xa0\u3000\u200baé", max_size=6)


@given(st.lists(texts | st.none(), min_size=1), st.lists(st.lists(texts), min_size=1))
def test_splitting_matches_python(cells, documents):
    assert split_words(pa.array(cells)[1:]).to_pylist() == [(text or "").split() for text in cells[1:]]
    assert split_words(pa.array(documents)).to_pylist() == [[text.split() for text in texts] for texts in documents]


@pytest.mark.parametrize("num_proc", [1, 2])
def test_written_as_shards(tmp_path, small_batches, num_proc):
    lines = [f"w{row % 7} w{row % 3}\tend" for row in range(200)]
    (path := tmp_path / "in.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    bundle = IndexWords("text", "input_ids", split=True, num_proc=num_proc).process(load(str(path)))
    write_megatron(bundle, str(tmp_path / "out"))
    shards, vocab = IndexedDataset(str(tmp_path / "out_text_document")), bundle.vocabs["input_ids"]
    assert [list(map(vocab.to_word, shards[row])) for row in range(len(shards))] == [line.split() for line in lines]


def test_labels_in_a_given_order(bundle):
    IndexWords("label", labels=["yes", "no"]).process(bundle)
    assert bundle["train"]["label"] == [0, 1, 1] and list(bundle.vocabs["label"]) == [("yes", 0), ("no", 1)]
    with pytest.raises(InputError, match="'maybe' is not in the vocabulary"):
        bundle["dev"][0]
    with pytest.raises(UsageError, match="With labels, leave out"):
        IndexWords("label", labels=["yes"], unknown="other")


def test_a_run_with_labels_is_replayed(tmp_path, cli):
    (tmp_path / "a.jsonl").write_text('{"text": "b b a"}\n')
    bundle = IndexWords("text", "input_ids", split=True, labels=["c", "a", "b"]).process(load(tmp_path / "a.jsonl"))
    write_megatron(bundle, tmp_path / "out")
    assert bundle["train"]["input_ids"] == [[2, 2, 1]]
    assert cli("verify", tmp_path / "out", "--source").status == 0
