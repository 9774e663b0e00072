"""Every record that was read is either written or dropped for a reason, and is counted as a source document."""

import pytest

from databundle import write_megatron
from databundle.loaders import load
from databundle.pipes import AppendEOD, Pack, Pad, Shuffle, Split, Tokenize, Truncate

TEXTS = [f"{n:02} and more" for n in range(40)]  # 11 bytes each.


@pytest.fixture
def tokenized(corpus):
    return lambda pipe, texts=TEXTS: (Tokenize("byte") | pipe).process(load(corpus(texts)[0]))


@pytest.fixture
def counts(tmp_path):
    def write(bundle):
        found = write_megatron(bundle, tmp_path / "a").manifest["counts"]["text"]
        assert found["records_read"] == found["written"] + sum(found["dropped"].values())
        return found

    return write


@pytest.mark.parametrize(("row", "documents"), [(0, 2), (1, 0), (2, 1), (3, 1)])
def test_a_dropped_packed_row_counts_the_documents_that_end_in_it(tokenized, counts, row, documents):
    bundle = tokenized(Pack(4), ["a", "bc", "defghij", "klm"])
    first = b"aeim"[row]  # The rows are abcd, efgh, ijkl and m.
    found = counts(bundle.drop(lambda packed: packed["input_ids"][0] == first))
    assert (found["records_read"], found["written"]) == (4, 4 - documents)


@pytest.mark.parametrize("left_out", [["train"], ["test"], ["train", "valid"]], ids="-".join)
@pytest.mark.parametrize("then", [Shuffle(), Pack(16)], ids=["shuffle", "pack"])
def test_a_side_that_is_not_written_is_counted(tokenized, counts, left_out, then):
    sides = tokenized(Split((2, 1, 1)))
    lost, bundle = sum(len(sides[name]) for name in left_out), tokenized(Split((2, 1, 1)) | then)
    for name in left_out:
        bundle.delete_dataset(name)
    found = counts(bundle)
    assert (found["records_read"], found["dropped"]) == (40, {"split not written": lost})


def test_a_pipe_counts_only_the_splits_that_it_was_applied_to(tokenized, counts):
    bundle = tokenized(Split((2, 1, 1)))
    train = bundle["train"]
    Truncate(8).process(bundle.delete_dataset("train"))
    found, held_out = counts(bundle.set_dataset(train, "train")), 40 - len(train)
    assert (found["written"], found["other"]["documents truncated"]) == (40, held_out)
    assert found["other"]["tokens removed by truncation"] == 3 * held_out


def test_two_cuts_count_a_document_once(tokenized, counts):
    pipe = Truncate(5) | Shuffle() | Truncate(3, "tail") | AppendEOD()
    other = counts(tokenized(pipe, ["a", "abc", "abcd", "abcdefg"]))["other"]
    assert (other["documents truncated"], other["tokens removed by truncation"]) == (3, 1 + 2 + 5)


@pytest.mark.parametrize(
    ("pipe", "rows"),
    [(Shuffle(), 3), (AppendEOD() | Pad(4), 3), (AppendEOD() | Pack(2), 2)],
    ids=["moved", "padded", "packed"],
)
def test_an_empty_document_is_a_row_until_it_is_packed_or_written(tokenized, counts, pipe, rows):
    bundle = tokenized(pipe, ["a", "", "b"])
    assert len(list(bundle["train"])) == rows
    found = counts(bundle)
    assert (found["written"], found["dropped"]) == (2, {"empty document": 1})
