"""The everyday verbs, against plain lists."""

import json
import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from databundle import DataBundle, DataSet, IndexedDataset, Vocabulary, verify, write_megatron
from databundle.arrays.batch import DROPPED, READ
from databundle.base.errors import InputError, UsageError
from databundle.loaders import load
from databundle.pipes import AppendEOD, Pack, Shuffle, Split, Tokenize
from databundle.recipe import reading
from databundle.recipe.recipe import recipe_of

pytestmark = pytest.mark.usefixtures("small_batches")


def bundled(dataset):
    return DataBundle(datasets={"train": dataset})


def in_shuffled_order(rows, seed):
    numbers = Shuffle(seed).process(bundled(DataSet({"n": range(len(rows))})))["train"]["n"]
    assert sorted(numbers) == list(range(len(rows)))
    return [rows[n] for n in numbers]


def counts_of(dataset):
    total = sum((batch.counts for batch in reading.batches(recipe_of(dataset))), Counter())
    return {what.removeprefix(DROPPED): n for (_, what), n in total.items() if what == READ or DROPPED in what}


def is_long(row):
    return len(row["text"]) % 3


# Each takes a dataset or a list of rows, and a number.
VERBS = {
    "filter": (lambda data, _: data.filter(is_long), lambda rows, _: list(filter(is_long, rows))),
    "mask": (
        lambda data, n: data[[len(text) != n for text in data["text"]]],
        lambda rows, n: [row for row in rows if len(row["text"]) != n],
    ),
    "sort": (
        lambda data, n: data.sort("label", reverse=n % 2 == 1),
        lambda rows, n: sorted(rows, key=lambda row: row["label"], reverse=n % 2 == 1),
    ),
    "shuffle": (lambda data, n: data.shuffle(seed=n), in_shuffled_order),
    "sample": (
        lambda data, n: data.sample(min(n, len(data)), seed=n),
        lambda rows, n: in_shuffled_order(rows, n)[:n],
    ),
    "head": (lambda data, n: data.head(n), lambda rows, n: rows[:n]),
    "fields": (
        lambda data, _: data[["label", "text"]],
        lambda rows, _: [{"label": row["label"], "text": row["text"]} for row in rows],
    ),
}
ROWS = [{"text": f"Line {n}" + "é" * (n % 7), "label": n * n % 5, "id": n} for n in range(40)]


@pytest.fixture
def source(tmp_path):
    lines = list(map(json.dumps, ROWS))
    (tmp_path / "in.jsonl").write_text("\n".join([lines[0], "{oops", *lines[1:]]) + "\n")
    return lambda: load(tmp_path / "in.jsonl", columns=["label", "id"], on_error="skip", max_errors=1)


@pytest.mark.parametrize("state", ["lazy", "read", "made", "edited"])
@given(steps=st.lists(st.tuples(st.sampled_from(list(VERBS)), st.integers(0, 45)), min_size=1, max_size=4))
def test_any_chain_equals_plain_lists(source, state, steps):
    data = source()["train"] if state in ("lazy", "read") else DataSet(ROWS if state == "made" else ROWS[:-1])
    if state == "read":
        data[0]
    if state == "edited":
        data.append(ROWS[-1])
    rows = ROWS
    for name, n in steps:
        result, wanted = VERBS[name][0](data, n), VERBS[name][1](rows, n)
        assert result is not data and list(data) == rows
        assert list(result) == wanted and len(result) == len(wanted)
        data, rows = result, wanted


KEYS = [
    st.integers(-2, 2),
    st.sampled_from([0.0, -0.0, 1.5, -math.inf, math.nan]),
    st.text("aZé\uffff😀", max_size=2),
    st.booleans(),
    st.sampled_from([1, 1.0, 0.5, 2**70, math.nan]),
    st.lists(st.integers(0, 2), max_size=2),
]


@pytest.mark.parametrize("keys", KEYS)
@given(draw=st.data(), reverse=st.booleans())
def test_sort_is_stable_with_missing_cells_last(keys, draw, reverse):
    parts = draw.draw(st.lists(st.lists(keys | st.none(), max_size=12), min_size=1, max_size=3))
    data, cells = DataSet({"key": []}), [cell for part in parts for cell in part]
    for part in parts:
        data.concat(DataSet({"key": part}))
    data.add_field("row", range(len(cells)))
    nans = [row for row, cell in enumerate(cells) if cell != cell]
    nones = [row for row, cell in enumerate(cells) if cell is None]
    others = sorted(sorted({*range(len(cells))} - {*nans, *nones}), key=cells.__getitem__, reverse=reverse)
    assert data.sort("key", reverse=reverse)["row"] == others + nans + nones


def test_sorting_keeps_batches_small_when_long_rows_meet():
    data = DataSet({"text": ["z" * 200 if n % 50 == 0 else "a" for n in range(1000)]}).sort("text")
    assert max(batch.rows.nbytes for batch in reading.batches(recipe_of(data))) < 600


def test_masks_select_rows_and_cells():
    data = DataSet({"label": ["neg", "pos", "pos"], "keep": [False, True, True], "n": [0, 1, 2]})
    for mask in ([False, True, True], np.array([False, True, True]), data["keep"], data.apply_field(bool, "n")):
        assert data[mask]["n"] == data["n"][mask] == [1, 2]
    assert data[data["label"] == "pos"]["n"] == data["n"][data["label"] != "neg"] == [1, 2]
    assert data[[False] * 3].get_field_names() == data.get_field_names() and len(data[[]]) == 0


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda data: data[False], "False is not a row number"),
        (lambda data: data[np.True_], "True is not a row number"),
        (lambda data: data["n"][True], "True is not a row number"),
        (lambda data: data.delete_instance(False), "not a row number"),
        (lambda data: data[[True]], "1 value, for 2 rows"),
        (lambda data: data["n"][[True]], "1 value, for 2 rows"),
        (lambda data: data[[True, 0]], "whole numbers only"),
        (lambda data: data[[True, None]], "whole numbers only"),
        (lambda data: data[["n", "m"]], "no field 'm'"),
        (lambda data: data.sort("m"), "no field 'm'"),
        (lambda data: data.sort(["n", "mixed"]), "each in turn"),
        (lambda data: data.sort("mixed"), "'mixed' have no order"),
        (lambda data: data.filter([True, False]), "must be a function"),
        (lambda data: data.sample(3), "sample of 3 from 2 rows"),
        (lambda data: data.sample(0.5), "whole number"),
        (lambda data: data.head(-1), "from 0 up"),
        (lambda data: data.shuffle("1"), "seed must be"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((UsageError, InputError), match=message):
        mistake(DataSet({"n": [1, 2], "mixed": [1, "a"]}))


def test_seeds():
    data = DataSet({"n": range(10)})
    first, second = data.split(0.3, seed=4)
    assert len(first) == 3 and first["n"] + second["n"] == in_shuffled_order(range(10), 4) != list(range(10))
    np.random.seed(0)
    unseeded = [data.shuffle()["n"].content for _ in range(2)]
    np.random.seed(0)
    assert unseeded[0] == data.shuffle()["n"].content != unseeded[1]


def test_head_reads_only_the_start(source):
    seen = []
    data = source().apply_field(lambda n: seen.append(n) or n, "id", "id", lazy=True)["train"]
    assert data.head(3)["id"] == [0, 1, 2] and len(seen) < 12


@pytest.mark.parametrize("name", VERBS)
def test_counts_places_schema_and_collator_stay(source, name, tmp_path):
    bundle = (Tokenize("byte") | AppendEOD()).process(source())
    data, rows = bundle["train"], VERBS[name][1](ROWS, 9)
    data.set_pad("input_ids", -7)
    result = data[["input_ids", "text"]] if name == "fields" else VERBS[name][0](data, 9)
    counts = counts_of(result)
    assert counts.pop(READ) == len(rows) + sum(counts.values()) == (10 if name == "head" else 41)
    assert counts["bad JSON"] == 1
    assert recipe_of(result).schema["input_ids"] == recipe_of(data).schema["input_ids"]
    assert result.collator([{"input_ids": [1]}, {"input_ids": [1, 2]}])["input_ids"][0][1] == -7
    number = int(rows[-1]["text"].split()[1].rstrip("é"))
    with pytest.raises(ZeroDivisionError) as failure:
        result.apply_field(lambda text: 1 / (text != rows[-1]["text"]), "text")
    assert f"line {number + 1 + (number > 0)}." in failure.value.__notes__[0]
    write_megatron(bundle.set_dataset(result, "train"), tmp_path / "out")
    assert [ids.tolist() for ids in IndexedDataset(tmp_path / "out_text_document")] == list(result["input_ids"])
    assert len(result) == len(rows) and "checksums" in verify(tmp_path / "out").passed


def test_verbs_follow_moves_and_keep_objects(source):
    packed = (Tokenize("byte") | Split([3, 1]) | Pack(16)).process(source())["train"]
    rows = list(packed)
    assert list(packed.head(2)) == rows[:2] and list(packed.shuffle(1)) == in_shuffled_order(rows, 1)
    assert list(packed.sort("input_ids")) == sorted(rows, key=lambda row: row["input_ids"])
    data = DataSet({"cell": [lambda: 0]}).concat(DataSet({"cell": [1, 2]}))
    assert data.shuffle(2)["cell"] == in_shuffled_order(data["cell"].content, 2)


def test_chosen_fields_come_in_order_and_stay_lazy(source):
    data = source()["train"][["id", "text"]]
    assert recipe_of(data).is_repeatable and list(next(iter(data))) == list(data[0]) == ["id", "text"]


def test_pending_verbs_are_replayed_from_the_source(source, cli):
    bundle = Tokenize("byte").process(source()).shuffle(5)
    write_megatron(bundle.set_dataset(bundle["train"][["input_ids", "id"]], "train"), "out")
    texts = [row["text"] for row in in_shuffled_order(ROWS, 5)]
    assert [bytes(ids.tolist()).decode() for ids in IndexedDataset("out_text_document")] == texts
    outcome = cli("verify", "out", "--source")
    assert outcome.status == 0, outcome.err


def test_a_bundle_gives_new_bundles():
    train = DataSet({"n": [2, 0, 1]})
    bundle = DataBundle(datasets={"train": train, "again": train, "test": DataSet({"m": [5, 4]})})
    assert [bundle.sort("n")["train"]["n"], bundle.sort("n")["test"]["m"]] == [[0, 1, 2], [5, 4]]
    assert bundle.filter(lambda row: row.get("n"), num_proc=2)["again"]["n"] == [2, 1]
    assert bundle.shuffle(3)["train"]["n"] == in_shuffled_order([2, 0, 1], 3)
    assert bundle.head(1)["test"]["m"] == [5] and train["n"] == [2, 0, 1]
    twin = bundle.copy()
    assert twin["train"] is twin["again"] is not train


@pytest.mark.parametrize("changed", [0, 1])
def test_nothing_done_to_a_copy_reaches_the_other(source, changed, tmp_path):
    bundle = Tokenize("byte").process(source())
    bundle.set_vocab(Vocabulary().add_word_lst(["a", "b"]).build_vocab(), "words").set_pad("input_ids", 3)
    pair = [bundle, bundle.copy()]
    assert reading.ready_batches(recipe_of(bundle["train"])) is None

    def state(each):
        each.save(tmp_path / "saved")
        (split,) = json.loads(Path(tmp_path, "saved", "bundle.json").read_text())["splits"]
        return list(each["train"]), split["collator"], {name: v.to_state() for name, v in each.vocabs.items()}

    before, one = state(pair[1 - changed]), pair[changed]
    assert state(one) == before
    one["train"]["label"][0] = 99
    one.get_vocab("words").add("c", no_create_entry=True).build_vocab()
    AppendEOD().process(one.set_pad("input_ids", 4).delete_field("id")).rename_field("input_ids", "ids")
    assert state(pair[1 - changed]) == before != state(one)
