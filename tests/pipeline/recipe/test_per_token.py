"""Fields with one value for each token stay beside their ids."""

import numpy as np
import pytest

from databundle import DataBundleError, IndexedDataset, verify, write_megatron
from databundle.loaders import load
from databundle.pipes import AppendEOD, Pack, Pad, Shuffle, Split, Tokenize, Truncate

EOD, PAD = 256, 257
A, B, C, D, E, F, G = b"abcdefg"
PADDING = {"labels": -100, "attention_mask": 0, "token_type_ids": 0, "loss_mask": 0, "word_ids": None}
known = pytest.mark.parametrize("field", PADDING)


@pytest.fixture
def tokenized(corpus):
    """A bundle of the texts, with a lazy field for each function of the ids."""

    def make(texts, **functions):
        bundle = Tokenize("byte").process(load(corpus(texts)[0]))
        for field, function in functions.items():
            bundle.apply_field(function, "input_ids", field, lazy=True)
        return bundle

    return make


def places(ids):
    return list(range(1, len(ids) + 1))


def column(bundle, field):
    return [row[field] for name in bundle for row in bundle[name]]


def sequences(path):
    pair = IndexedDataset(path)
    return [pair[n].tolist() for n in range(len(pair))]


@known
@pytest.mark.parametrize(("keep", "kept"), [("head", [1, 2, 3]), ("tail", [3, 4, 5]), ("both", [1, 2, 5])])
def test_truncate_cuts_the_same_places(tokenized, field, keep, kept):
    bundle = Truncate(3, keep).process(tokenized(["abcde", "fg"], **{field: places}))
    assert column(bundle, field) == [kept, [1, 2]]


@known
def test_each_field_has_its_own_padding(tokenized, field):
    fill = PADDING[field]
    assert column(Pad(3).process(tokenized(["ab", ""], **{field: places})), field) == [[1, 2, fill], [fill] * 3]
    assert column(Pad(multiple_of=2, side="left").process(tokenized(["a"], **{field: places})), field) == [[fill, 1]]


@known
def test_pack_keeps_it_beside_the_ids(tokenized, field):
    bundle = Pack(4).process(tokenized(["abcde", "", "fg"], **{field: places, "other": places}))
    assert [dict(row.items()) for row in bundle["train"]] == [
        {"input_ids": [A, B, C, D], field: [1, 2, 3, 4], "document_lengths": [4]},
        {"input_ids": [E, F, G, PAD], field: [5, 1, 2, PADDING[field]], "document_lengths": [1, 2]},
    ]


@pytest.mark.parametrize(
    ("field", "end", "alone"),
    [("attention_mask", 1, 1), ("word_ids", None, None), ("loss_mask", 2, 1), ("token_type_ids", 2, 0)],
)
def test_the_value_at_an_eod(tokenized, field, end, alone):
    assert column(AppendEOD().process(tokenized(["ab", ""], **{field: places})), field) == [[1, 2, end], [alone]]


def test_an_eod_is_learnt_only_after_a_learnt_token(tokenized):
    cases = {
        "abc": ([A, B, C], EOD),
        "bcd": ([-100, -100, D], EOD),
        "cde": ([C, D, -100], -100),
        "def": ([-100] * 3, -100),
        "efg": ([1, 0, 2], -100),  # Tags.
        "fga": ([1, G, A], -100),
        "": ([], EOD),
    }
    bundle = AppendEOD().process(tokenized(list(cases), labels=lambda ids: cases[bytes(ids).decode()][0]))
    assert column(bundle, "labels") == [[*labels, end] for labels, end in cases.values()]


def test_an_eod_within_a_limit_displaces_the_same_token(tokenized):
    bundle = tokenized(["abcde", "f"], word_ids=places).copy_field("input_ids", "labels")
    (Truncate(3) | AppendEOD() | Pad()).process(bundle)
    assert column(bundle, "input_ids") == [[A, B, EOD], [F, EOD, PAD]]
    assert column(bundle, "labels") == [[A, B, EOD], [F, EOD, -100]]
    assert column(bundle, "word_ids") == [[1, 2, None], [1, None, None]]


@pytest.mark.parametrize("label", [len, lambda ids: [7], lambda ids: "spam"], ids=["number", "short list", "text"])
def test_labels_of_whole_documents_are_left_alone(tokenized, label):
    bundle = (Truncate(3) | AppendEOD() | Pad()).process(tokenized(["abcde", "fg"], labels=label))
    assert column(bundle, "labels") == [label(b"abcde"), label(b"fg")]


def test_another_name_does_not_follow_unasked(tokenized):
    bundle = Truncate(2).process(tokenized(["abc"], tags=places).copy_field("input_ids", "whole"))
    assert (column(bundle, "tags"), column(bundle, "whole")) == ([[1, 2, 3]], [[A, B, C]])


def test_labels_from_a_tokenize_are_ids_of_their_own(tokenized):
    bundle = (Tokenize("byte", new_field_name="labels") | Truncate(2) | AppendEOD()).process(tokenized(["abc"]))
    assert (column(bundle, "input_ids"), column(bundle, "labels")) == ([[A, EOD]], [[A, B, C]])


def test_labels_that_a_pipe_was_pointed_at_go_their_own_way(tokenized):
    bundle = tokenized(["abcde"]).copy_field("input_ids", "labels")
    (Truncate(4, field_name="labels") | Truncate(2)).process(bundle)
    assert (column(bundle, "input_ids"), column(bundle, "labels")) == ([[A, B]], [[A, B, C, D]])


@pytest.mark.parametrize("order", [("input_ids", "labels"), ("labels", "input_ids")], ids="-".join)
def test_applying_each_pipe_to_both_by_hand_does_it_once(tokenized, order):
    bundle = tokenized(["abcde", "f"]).copy_field("input_ids", "labels")
    for pipe, arguments in [(Truncate, {"max_length": 4}), (AppendEOD, {"eod_token": EOD})]:
        for field in order:
            pipe(**arguments, field_name=field).process(bundle)
    assert column(bundle, "input_ids") == column(bundle, "labels") == [[A, B, C, EOD], [F, EOD]]


def test_padding_both_by_hand_is_no_error(tokenized):
    bundle = tokenized(["abcde", "f"]).copy_field("input_ids", "labels")
    for field in ("input_ids", "labels"):
        AppendEOD(EOD, field_name=field).process(bundle)
    for field in ("input_ids", "labels"):
        Pad(6, pad_token=PAD, field_name=field).process(bundle)
    assert column(bundle, "input_ids") == [[A, B, C, D, E, EOD], [F, EOD, *[PAD] * 4]]
    assert column(bundle, "labels") in [[[A, B, C, D, E, EOD], [F, EOD, *[fill] * 4]] for fill in (-100, PAD)]


@pytest.mark.parametrize("pipe", [Truncate(2), AppendEOD(), Pad(8), Pack(8)], ids=["truncate", "eod", "pad", "pack"])
def test_a_late_row_of_another_length_is_named(tokenized, tmp_path, pipe):
    bundle = pipe.process(tokenized(["abc"] * 69 + ["abcd", "abc"], labels=lambda ids: ids[:3]))
    with pytest.raises(DataBundleError, match=r"corpus\.jsonl\D+70\b") as failure:
        list(bundle["train"])
    assert "labels" in str(failure.value)
    with pytest.raises(DataBundleError, match=r"corpus\.jsonl\D+70\b"):
        write_megatron(bundle, tmp_path / "a", fields=["input_ids", "labels"])
    assert not list(tmp_path.glob("*.idx"))


@pytest.mark.usefixtures("small_batches")
def test_the_first_64_rows_decide_whatever_the_batches(tokenized):
    bundle = Truncate(2).process(tokenized(["abc"] * 63 + ["abcd"], labels=lambda ids: ids[:3]))
    assert column(bundle, "labels") == [[A, B, C]] * 64


@pytest.mark.parametrize(
    ("value", "fill"),
    [(int, -1), (lambda n: n / 2, 0.25), (chr, "O"), (lambda n: n % 2 == 0, False), (lambda n: [n, n + 1], [0, 0])],
    ids=["int", "float", "str", "bool", "pair"],
)
def test_a_declared_field_of_any_type_follows(tokenized, value, fill):
    def through(pipe):
        bundle = tokenized(["abcde", "", "f"], tags=lambda ids: [value(n) for n in ids])
        bundle.set_per_token("tags", pad_val=fill)
        return column(pipe.process(bundle), "tags")

    a, b, c, d, e, f = map(value, b"abcdef")
    assert through(Truncate(2, "tail")) == [[d, e], [], [f]]
    assert through(AppendEOD() | Pad(6)) == [[a, b, c, d, e, e], [fill] * 6, [f, f, *[fill] * 4]]
    assert through(Pack(4)) == [[a, b, c, d], [e, f, fill, fill]]


def test_a_declaration_names_its_ids_and_outlasts_a_rename(tokenized):
    bundle = tokenized(["ab"], tags=places).rename_field("input_ids", "ids")
    bundle.set_per_token("tags", ids_field="ids")
    bundle.rename_field("tags", "marks").rename_field("ids", "tokens")
    assert column(Pad(3, field_name="tokens").process(bundle), "marks") == [[1, 2, 0]]


def test_the_collator_pads_labels_so_that_the_loss_ignores_them(tokenized):
    rows = AppendEOD().process(tokenized(["abc", "d"]).copy_field("input_ids", "labels"))["train"]
    batch = rows.collator([rows[0], rows[1]])
    assert np.asarray(batch["input_ids"]).tolist() == [[A, B, C, EOD], [D, EOD, PAD, PAD]]
    assert np.asarray(batch["labels"]).tolist() == [[A, B, C, EOD], [D, EOD, -100, -100]]


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize(
    "more",
    [(), (Truncate(9), Pad()), (Pack(32),), (Split((2, 1, 1)), Shuffle(), Pack(32, "best-fit"), Shuffle(1))],
    ids=["plain", "padded", "packed", "arranged"],
)
def test_labels_are_written_token_for_token(tokenized, tmp_path, more):
    def hide_digits(ids):
        return [-100 if n in b"0123456789" else n for n in ids]

    bundle = tokenized([f"{n} {'word' * (n % 12)}" if n % 9 else "" for n in range(50)], labels=hide_digits)
    for pipe in (AppendEOD(), *more):
        pipe.process(bundle)
    written = write_megatron(bundle, tmp_path / "a", fields=["input_ids", "labels"], num_proc=2)
    paths = {(pair["split"], pair["key"]): p for pair, p in zip(written.manifest["pairs"], written.paths, strict=True)}
    assert len(paths) == 2 * bundle.num_dataset
    for split in bundle:
        ids, labels = sequences(paths[split, "text"]), paths[split, "labels"]
        assert IndexedDataset(labels)[0].dtype == np.int32
        assert sequences(labels) == [[-100 if n == PAD or 48 <= n <= 57 else n for n in row] for row in ids]
    assert {(count["records_read"], count["written"]) for count in written.manifest["counts"].values()} == {(50, 44)}
    verify(tmp_path / "a")
