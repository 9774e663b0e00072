import random
from itertools import pairwise
from typing import ClassVar

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from databundle import DataBundle, DataSet, load_tokenizer
from databundle.base.errors import InputError, UsageError
from databundle.pipes import ErnieTextFieldReader, FieldReader

WORDS = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", "the", "cat", "##s", "sat", ".", "dog"]
KEYS = ["src_ids", "sent_ids", "pos_ids", "mask_ids", "task_ids", "seq_lens"]


@pytest.fixture(scope="module")
def vocab_path(tmp_path_factory):
    (path := tmp_path_factory.mktemp("bert") / "vocab.txt").write_text("\n".join(WORDS) + "\n")
    return str(path)


@pytest.fixture(scope="module")
def reader(vocab_path):
    tokenizer = load_tokenizer(vocab_path)
    return lambda **settings: ErnieTextFieldReader(tokenizer, **settings)


def lists(arrays):
    return [array.tolist() for array in arrays]


def truncated(ids, room, kind):
    if len(ids) <= room or kind not in (1, 2) or room == 0:
        return ids[:room]
    return ids[: room - 2 if kind == 2 and room >= 3 else room - 1] + ids[-1:]


def test_example(reader):
    arrays = reader(need_convert=False).convert_texts_to_ids(["7 8 9", "5"])
    zeros, positions = [[0] * 5] * 2, [[0, 1, 2, 3, 4], [0, 1, 2, 0, 0]]
    mask = [[1] * 5, [1, 1, 1, 0, 0]]
    assert lists(arrays) == [[[1, 7, 8, 9, 2], [1, 5, 2, 0, 0]], zeros, positions, mask, zeros, [5, 3]]
    assert [array.dtype for array in arrays] == ["int64", "int64", "int64", "float32", "int64", "int64"]


def test_padding_id_pads_all_but_the_mask(reader):
    arrays = reader(need_convert=False, padding_id=3).convert_texts_to_ids([[7, 8, 9], np.array([3])])
    second = [[1, 3, 2, 3, 3], [0, 0, 0, 3, 3], [0, 1, 2, 3, 3], [1, 1, 1, 0, 0], [0, 0, 0, 3, 3], 3]
    assert [rows[1] for rows in lists(arrays)] == second


@pytest.mark.parametrize(
    ("kind", "room", "expected"),
    [
        *[(0, 5, [1, 2, 3, 4, 5]), (9, 5, [1, 2, 3, 4, 5]), (1, 5, [1, 2, 3, 4, 10]), (2, 5, [1, 2, 3, 10])],
        *[(2, 2, [1, 10]), (2, 1, [10]), (2, 0, []), (1, 0, []), (2, 10, list(range(1, 11)))],
    ],
)
def test_truncation(reader, kind, room, expected):
    convert = reader(need_convert=False, max_seq_len=room + 2, truncation_type=kind).convert_texts_to_ids
    assert convert([list(range(1, 11))])[0].tolist() == [[1, *expected, 2]]


id_lists = st.lists(st.integers(0, 10), max_size=9)


@given(st.lists(id_lists | st.tuples(id_lists, id_lists), min_size=1), st.integers(3, 14), st.integers(0, 2))
def test_rows_match_the_definition(reader, items, limit, kind):
    arrays = reader(need_convert=False, max_seq_len=limit, truncation_type=kind).convert_texts_to_ids(items)
    for item, ids, segments, *_, length in zip(items, *lists(arrays), strict=True):
        texts = item if isinstance(item, tuple) else [item]
        rooms = list(map(len, texts))
        while sum(rooms) > limit - 1 - len(texts):
            rooms[0 if rooms[0] > rooms[-1] else -1] -= 1
        parts = [[*truncated(text, room, kind), 2] for text, room in zip(texts, rooms, strict=True)]
        expected = [(1, 0)] + [(id_, segment) for segment, part in enumerate(parts) for id_ in part]
        assert list(zip(ids, segments, strict=True))[:length] == expected


def test_texts_and_pairs(reader):
    ids, segments, *_ = lists(reader().convert_texts_to_ids(["The cats sat.", ("dog", "zebra"), ""]))
    assert ids == [[1, 5, 6, 7, 8, 9, 2], [1, 10, 2, 3, 2, 0, 0], [1, 2, 0, 0, 0, 0, 0]]
    assert segments[1] == [0, 0, 0, 1, 1, 0, 0]


def test_random_positions(reader):
    def positions(**settings):
        return (
            reader(**settings).convert_texts_to_ids(["cat " * 200, ""], use_random_pos=True, max_pos_id=9)[2].tolist()
        )

    long, short = positions(seed=1)
    assert (long[0], set(long[1:]), short[2:]) == (0, set(range(1, 9)), [0] * 200)
    assert all(after in [(before + step) % 9 or 1 for step in (1, 2, 3)] for before, after in pairwise(long[1:]))
    assert positions(seed=1) == [long, short] != positions(seed=2)
    random.seed(1)
    assert positions() == [long, short]


@pytest.mark.parametrize("bad", ["", "1  2", "1 x", [-1], [1.5], None])
def test_bad_ids(reader, bad):
    with pytest.raises(ValueError, match="Item 1 of the batch"):
        reader(need_convert=False).convert_texts_to_ids(["1", bad])


def test_refusals(reader):
    for batch in ([], "a bare text", [[1, 2, 3]], ["\ud800"]):
        with pytest.raises(InputError if isinstance(batch, list) and batch else UsageError):
            reader().convert_texts_to_ids(batch)
    with pytest.raises(TypeError, match="data_type"):
        reader(data_type="int").init_reader()
    with pytest.raises(UsageError, match="max_seq_len"):
        reader(max_seq_len=1)
    with pytest.raises(UsageError, match="no CLS"):
        ErnieTextFieldReader("byte")


def test_an_ernie_config(vocab_path):
    config = {
        "name": "text_a",
        "data_type": "string",
        "reader": {"type": "ErnieTextFieldReader"},
        "tokenizer": {"type": "FullTokenizer", "split_char": " ", "unk_token": "[UNK]"},
        "vocab_path": vocab_path,
        "max_seq_len": 3,
        "embedding": None,
    }
    reader = FieldReader.from_config(config)
    arrays = reader.convert_texts_to_ids(["cat sat"])
    assert (arrays[0].tolist(), reader.get_field_length()) == ([[1, 6, 2]], 6)
    described = [(f"text_a_{key}", (-1,) * array.ndim, array.dtype) for key, array in zip(KEYS, arrays, strict=True)]
    assert reader.init_reader() == described
    for change, message in [({"reader": "Nope"}, "must be one of"), ({"max_len": 1}, "max_len")]:
        with pytest.raises(UsageError, match=message):
            FieldReader.from_config(config | change)


def test_structure_fields_dict(reader):
    named = dict(zip(KEYS, range(2, 8), strict=True))
    assert reader().structure_fields_dict(range(9), 2) == {"id": named, "emb": None}
    assert reader(embedding=str).structure_fields_dict(range(9), 2)["emb"] == "2"
    assert reader(embedding=str).structure_fields_dict(range(9), 2, need_emb=False)["emb"] is None


def test_the_pipe_and_the_collator_give_the_same_arrays(reader):
    columns = {"text": ["the cats sat. the dog sat.", "dog", ""], "other": ["cat", "the dog", "."]}
    pipe = reader(pair_field_name="other", max_seq_len=9, padding_id=4, truncation_type=1)
    bundle = pipe.process(DataBundle(datasets={"train": (dataset := DataSet(columns))}))
    batch = dataset.collator.set_backend("numpy")(list(dataset))
    for key, array in zip(KEYS, pipe.convert_texts_to_ids(list(zip(*columns.values(), strict=True))), strict=True):
        np.testing.assert_array_equal(batch[f"text_{key}"], array, strict=True)
    assert bundle.vocabs["text_src_ids"].to_word(6) == "cat"
    with pytest.raises(UsageError, match="lacks the field 'nope'"):
        reader(pair_field_name="nope").process(bundle)


def test_random_positions_in_the_pipe_ignore_the_neighbours(reader):
    def last_row(texts, seed):
        bundle = DataBundle(datasets={"train": DataSet({"text": texts})})
        return reader(use_random_pos=True, seed=seed).process(bundle)["train"]["text_pos_ids"][-1]

    assert last_row(["dog", "the cat"], 1) == last_row(["the cat"], 1) != last_row(["the cat"], 2)


def test_a_reader_of_ones_own():
    class CodePoints(FieldReader):
        outputs: ClassVar = {"codes": ((-1, -1), "int32")}

        def convert_texts_to_ids(self, batch_text):
            width = max(map(len, batch_text))
            return [np.array([list(map(ord, text.ljust(width, "\0"))) for text in batch_text], np.int32)]

    reader = FieldReader.from_config({"reader": "CodePoints", "name": "t"})
    bundle = reader.process(DataBundle(datasets={"train": DataSet({"t": ["ab", "c"]})}))
    assert list(bundle["train"]["t_codes"]) == [[97, 98], [99]]
