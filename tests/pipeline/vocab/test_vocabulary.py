import io
import json
import os
import pickle
from collections import Counter
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from databundle import DataSet, Vocabulary
from databundle.arrays.batch import Batch
from databundle.base.errors import InputError, UsageError
from databundle.recipe.recipe import Recipe

EXAMPLE = list("bacabd")
HEADER = "max_size\tNone\nmin_freq\tNone\nunknown\t<unk>\npadding\t<pad>\nrebuild\tFalse\n\n"
FILE = HEADER + "b\t2\t2\t0\na\t2\t3\t0\nc\t1\t4\t0\nd\t1\t5\t0\n"


def words_of(vocab):
    assert [index for _, index in vocab] == list(range(len(vocab)))
    return [word for word, _ in vocab]


def text_of(vocab):
    vocab.save(stream := io.StringIO())
    return stream.getvalue()


def in_batches(columns, size):
    """Each batch infers its own types, and is a slice that starts inside its buffers."""
    batches = []
    for start in range(0, len(next(iter(columns.values()))), size):
        rows = {name: pa.array([cells[start], *cells[start : start + size]])[1:] for name, cells in columns.items()}
        batches.append(Batch(pa.RecordBatch.from_pydict(rows)))
    return DataSet(Recipe.of(batches))


def defined_order(words, max_size=None, min_freq=None, padding="<pad>", unknown="<unk>"):
    ranked = sorted(set(words), key=lambda word: (-words.count(word), words.index(word)))[: max_size or None]
    kept = [word for word in ranked if words.count(word) >= (min_freq or 0)]
    return list(dict.fromkeys([word for word in (padding, unknown) if word is not None] + kept))


def flattened(cell):
    return [word for item in cell for word in flattened(item)] if isinstance(cell, list) else [cell]


def looked_up(cell, order):
    if isinstance(cell, list):
        return [looked_up(item, order) for item in cell]
    return order.index(cell if cell in order else "<unk>")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "<pad> <unk> b a c d"),
        ({"max_size": 3}, "<pad> <unk> b a c"),
        ({"max_size": 0}, "<pad> <unk> b a c d"),
        ({"min_freq": 2}, "<pad> <unk> b a"),
        ({"padding": None}, "<unk> b a c d"),
        ({"padding": None, "unknown": None}, "b a c d"),
        ({"padding": "x", "unknown": "x"}, "x b a c d"),
        ({"unknown": "a", "max_size": 3}, "<pad> a b c"),
    ],
)
def test_order(settings, expected):
    assert words_of(Vocabulary(**settings).update(EXAMPLE)) == expected.split()


def test_lookups():
    vocab = Vocabulary().update(iter(EXAMPLE))
    assert (vocab["a"], vocab.to_index("z"), vocab.to_word(np.int64(2)), vocab.idx2word[5]) == (3, 1, "b", "d")
    assert (vocab.padding_idx, vocab.unknown_idx, vocab.has_word("c"), "z" in vocab) == (0, 1, True, False)
    assert repr(vocab) == "Vocabulary(['b', 'a', 'c', 'd']...)"
    assert vocab.word_count == Counter(EXAMPLE)
    with pytest.raises(KeyError):
        vocab.to_word(6)
    labels = Vocabulary(padding=None, unknown=None).add("x")
    assert (labels.padding_idx, labels.unknown_idx) == (None, None)
    with pytest.raises(ValueError, match="'z' is not in the vocabulary"):
        labels["z"]
    with pytest.raises(UsageError, match="max_size"):
        Vocabulary(max_size=-1)


def test_later_words_are_appended():
    vocab = Vocabulary(max_size=3).update(EXAMPLE)
    assert vocab.to_word(4) == "c"
    assert vocab.add_word_lst(["z"] * 9) is vocab.add("z") is vocab
    assert vocab.add_word("z") is None
    assert words_of(vocab) == ["<pad>", "<unk>", "b", "a", "c", "z"]
    assert vocab.to_word(5) == "z"
    assert words_of(vocab.clear()) == ["<pad>", "<unk>"]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.booleans())))
def test_a_word_is_flagged_while_all_its_occurrences_were(additions):
    vocab = Vocabulary()
    for word, flag in additions:
        vocab.add(word, no_create_entry=flag)
    for word, _ in additions:
        assert word in vocab
        assert vocab._is_word_no_create_entry(word) == ((word, False) not in additions)


def test_flagged_datasets_are_counted_last():
    train, dev = DataSet({"w": ["a b", "c"]}), DataSet({"w": ["d", "a b"]})
    vocab = Vocabulary().from_dataset(train, field_name="w", no_create_entry_dataset=dev)
    assert words_of(vocab)[2:] == ["a b", "c", "d"]
    assert text_of(vocab).endswith("a b\t2\t2\t0\nc\t1\t3\t0\nd\t1\t4\t1\n")


@st.composite
def tables(draw):
    size, columns = draw(st.integers(1, 8)), {}
    for name in draw(st.sampled_from(["x", "xy"])):
        cell = st.sampled_from(
            draw(st.sampled_from([["a", "b", "", "é", "<pad>"]] * 3 + [[3, 1, 2], [0.5, 1.0], ["a", "c", None]]))
        )
        for _ in range(draw(st.integers(0, 2))):
            cell = st.lists(cell, max_size=4)
        columns[name] = draw(st.lists(cell, min_size=size, max_size=size))
    return columns


@given(tables(), st.integers(1, 5), st.none() | st.integers(0, 4), st.none() | st.integers(0, 3), st.integers(1, 40))
def test_datasets_match_the_definition(columns, batch_size, max_size, min_freq, batch_bytes):
    dataset, names = in_batches(columns, batch_size), list(columns)
    with mock.patch.dict(os.environ, DATABUNDLE_BATCH_BYTES=str(batch_bytes)):
        vocab = Vocabulary(max_size, min_freq).from_dataset(dataset, field_name=names)
    words = flattened([list(row) for row in zip(*columns.values(), strict=True)])
    assert list(vocab.word_count.items()) == list(Counter(words).items())
    assert words_of(vocab) == (order := defined_order(words, max_size, min_freq))
    assert vocab.index_dataset(dataset, field_name=names, new_field_name=names[::-1]) is vocab
    for name, new_name in zip(names, names[::-1], strict=True):
        assert list(dataset[new_name]) == looked_up(columns[name], order)


@given(st.lists(st.text("a\0é", max_size=3)), st.lists(st.text("a\0é", max_size=3)), st.sampled_from(["", "\ud800", 7]))
def test_words_that_differ_only_in_the_middle(known, others, extra):
    known, others = ([*words, *(f"12345678{word}12345678" for word in words)] for words in (known, others))
    vocab, dataset = Vocabulary().update([*known, extra]), DataSet({"w": [others, known]})
    vocab.index_dataset(dataset, field_name="w")
    assert list(dataset["w"]) == looked_up([others, known], words_of(vocab))


def test_tuples_arrays_and_mixed_cells():
    dataset = DataSet({"w": [("a", 1), np.array([1, 2]), "a", []]})
    Vocabulary().from_dataset(dataset, field_name="w").index_dataset(dataset, field_name="w")
    assert list(dataset["w"]) == [[2, 3], [3, 4], 2, []]


def test_a_failure_changes_nothing():
    good, bad = DataSet({"w": [["a"]]}), DataSet({"w": [["a"], ["a", "z"]]})
    vocab = Vocabulary(unknown=None).add("a")
    with pytest.raises(ValueError, match="row 2: 'z' is not in"):
        vocab.index_dataset(good, bad, field_name="w")
    deep = DataSet({"w": [[], [[["a"]]]]})
    for method in (vocab.from_dataset, vocab.index_dataset):
        with pytest.raises(RuntimeError, match="row 2"):
            method(good, deep, field_name="w")
        with pytest.raises(KeyError, match=r"no field 'x'. Its fields are \['w'\]"):
            method(good, field_name="x")
        with pytest.raises(TypeError, match="not list"):
            method([good], field_name="w")
    with pytest.raises(UsageError, match="one new field name"):
        vocab.index_dataset(good, field_name="w", new_field_name=["a", "b"])
    assert (list(good["w"]), vocab.word_count) == ([["a"]], {"a": 1})


def test_the_text_format(tmp_path):
    vocab = Vocabulary().update(EXAMPLE)
    assert text_of(vocab).endswith("rebuild\tTrue\n\nb\t2\t-2\t0\na\t2\t-2\t0\nc\t1\t-2\t0\nd\t1\t-2\t0\n")
    vocab.build_vocab().save(path := tmp_path / "vocab.txt")
    assert path.read_bytes() == FILE.encode()
    with path.open() as read_only:
        assert list(Vocabulary.load(read_only)) == list(Vocabulary.load(str(path))) == list(vocab)
    assert text_of(Vocabulary(max_size=3).update(EXAMPLE).build_vocab()).endswith("d\t1\t-1\t0\n")


def test_a_file_saved_by_a_windows_editor(tmp_path):
    (path := tmp_path / "vocab.txt").write_bytes((FILE + "\n\n").replace("\n", "\r\n").encode("utf-8-sig"))
    assert text_of(Vocabulary.load(path)) == FILE


def test_only_unfit_words_are_written_as_json():
    text = text_of(Vocabulary(padding="a b").update(["3", 3, "x\ty"]).build_vocab())
    assert 'padding\t"a\\u0020b"\n' in text
    assert text.endswith('as_json\tpadding,1,2\n\n3\t1\t2\t0\n3\t1\t3\t0\n"x\\ty"\t1\t4\t0\n')


awkward = st.text(st.sampled_from('a1 \t\n\r\x0b\x85\u2028\ufeff"\\\ud800'), max_size=3) | st.just("None")
any_word = awkward | st.integers(-2, 2) | st.booleans() | st.none() | st.binary(max_size=1) | st.tuples(awkward)


@given(any_word, any_word, st.integers(0, 3), st.lists(st.tuples(st.lists(any_word), st.booleans(), st.booleans())))
def test_every_store_is_lossless(tmp_path, padding, unknown, max_size, steps):
    vocab = Vocabulary(max_size, None, padding, unknown)
    for words, flag, build in steps:
        vocab.update(words, flag)
        if build:
            vocab.build_vocab()
    vocab.save(tmp_path / "vocab.txt")
    copies = [Vocabulary.load(tmp_path / "vocab.txt"), pickle.loads(pickle.dumps(vocab))]
    copies.append(Vocabulary.from_state(json.loads(json.dumps(vocab.to_state()))))
    for copy in copies:
        assert (copy.padding, copy.unknown, copy.max_size) == (padding, unknown, max_size)
        assert repr(list(copy.word_count.items())) == repr(list(vocab.word_count.items()))
        assert (list(copy), copy._no_create) == (list(vocab), vocab._no_create)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[PAD]\n[UNK]\n", "no 'max_size' line"),
        (FILE.replace("max_size\tNone", "max_size\tten"), "max_size cannot be 'ten'"),
        (FILE + "e\t1\n", "line 11: expected a word"),
        (FILE + "a\t1\t6\t0\n", "line 11: 'a' is listed twice"),
        (FILE + "e\t1\t5\t0\n", "missing or used twice"),
        ("databundle_version\t2\n" + FILE, "Upgrade databundle"),
        (FILE + "é\t1\t6\t0\n", "not UTF-8"),
    ],
)
def test_bad_files(tmp_path, text, message):
    (path := tmp_path / "bad.txt").write_text(text, "latin-1")
    with pytest.raises(InputError, match=f"bad.txt.*{message}"):
        Vocabulary.load(path)


def test_what_cannot_be_stored(tmp_path):
    with pytest.raises(UsageError, match="cannot be saved"):
        Vocabulary().add(object()).save(tmp_path / "vocab.txt")
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="Upgrade"):
        Vocabulary.from_state({**Vocabulary().to_state(), "version": 2})


@pytest.mark.parametrize(("words", "indexes"), [([["a", "b"], ["b"]], [[3, 2], [2]]), ([7, 5, 5], [3, 2, 2])])
def test_indexing_twice_is_refused(tmp_path, caplog, words, indexes):
    dataset = DataSet({"w": words})
    vocab = Vocabulary().from_dataset(dataset, field_name="w")
    for _ in range(2):
        vocab.index_dataset(dataset, field_name="w", new_field_name="ids")
    vocab.index_dataset(dataset, field_name="w")
    dataset.save(tmp_path / "saved")
    for each in (dataset, dataset[:], DataSet.load(tmp_path / "saved")):
        caplog.clear()
        recounted = Vocabulary().from_dataset(each, field_name="w")
        assert recounted.word_count == {2: 2, 3: 1} and "its indexes are counted" in caplog.text
        for indexer in (vocab, recounted):
            with pytest.raises(UsageError, match="'w' is indexed already"):
                indexer.index_dataset(each, field_name="w")
        assert each["w"] == each["ids"] == indexes
    dataset.add_field("w", words)
    vocab.index_dataset(dataset, field_name="w")
    assert dataset["w"] == indexes


def test_numbers_are_not_indexed_by_a_vocabulary_of_text():
    with pytest.raises(ValueError, match="every word would be unknown"):
        Vocabulary().add("a").index_dataset(DataSet({"w": [[2, 1]]}), field_name="w")


def test_labels_keep_their_order(tmp_path):
    dataset = DataSet({"tags": [["I", "I", "B"], ["O"]]})
    vocab = Vocabulary.from_labels(np.array(["O", "B", "I", "unused"])).from_dataset(dataset, field_name="tags")
    vocab.index_dataset(dataset, field_name="tags").save(tmp_path / "v")
    assert dataset["tags"] == [[2, 2, 1], [0]] and vocab.word_count == {"I": 2, "B": 1, "O": 1}
    for each in (vocab, Vocabulary.load(tmp_path / "v"), Vocabulary.from_state(vocab.to_state())):
        assert words_of(each) == ["O", "B", "I", "unused"] and each.padding_idx is each.unknown_idx is None
    for labels, problem in [({"a"}, "not set"), ("ab", "not str"), (["a", "a"], "'a' is listed more than once")]:
        with pytest.raises(UsageError, match=problem):
            Vocabulary.from_labels(labels)
