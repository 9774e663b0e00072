import pickle
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from databundle import DataBundle, DataBundleError, DataSet, ResumableSampler, TokenSamples, TokenWindows, merge, write
from databundle.formats.catalog import WRITERS
from databundle.pipes import AppendEOD, Pack, Pad, Shard, Shuffle, Tokenize, Truncate

EOD = 256
TEXTS = [chr(65 + n) * (1 + n * 7 % 23) for n in range(30)] + ["long " * 20]
FORMATS = list(WRITERS)


@pytest.fixture(autouse=True)
def _in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def made(prefix, *pipes, texts=TEXTS, format="megatron", eod=True, per_token=None):
    bundle = Tokenize("byte").process(DataBundle(datasets={"train": DataSet({"text": texts})}))
    for name, function in (per_token or {}).items():
        bundle.apply_field(function, "input_ids", name)
    for pipe in [AppendEOD()] * eod + list(pipes):
        bundle = pipe.process(bundle)
    write(bundle, prefix, format, fields=["input_ids", *(per_token or ())], num_proc=1)
    return bundle["train"]


def plain(pieces, length):
    """The sample for some parts of documents."""
    padding = length - sum(map(len, pieces))
    return {
        "labels": [label for piece in pieces for label in [-100, *piece[1:]]] + [-100] * padding,
        "position_ids": [place for size in [*map(len, pieces), padding] for place in range(size)],
    }


def as_lists(sample):
    assert {str(field.dtype) for field in sample.values()} == {"int64"}
    return {name: field.tolist() for name, field in sample.items()}


def cut(documents, length):
    tokens = [(number, token) for number, document in enumerate(documents) for token in document]
    for start in range(0, len(tokens) - 1, length):
        pieces = {}
        for number, token in tokens[start : start + length]:
            pieces.setdefault(number, []).append(token)
        ids = [token for piece in pieces.values() for token in piece]
        yield {"input_ids": ids + [0] * (length - len(ids)), **plain(list(pieces.values()), length)}


@pytest.mark.parametrize(("format", "eod"), [("megatron", False), *((format, True) for format in FORMATS)])
def test_unpacked_runs_are_cut_across_documents_and_shards(format, eod):
    documents = list(made("a", *[Shard(200)] * (format != "nanogpt"), format=format, eod=eod)["input_ids"])
    stream = [token for document in documents for token in document]
    for length in (7, 16, len(stream) - 1, len(stream), 1000):
        assert list(map(as_lists, TokenSamples("a", length, seed=None))) == list(cut(documents, length))
    windows = [stream[start : start + 17] for start in range(0, len(stream) - 16, 16)]
    assert [window.tolist() for window in TokenWindows("a", 16, seed=None)] == windows


@pytest.mark.parametrize(
    ("format", "method", "eod"),
    [("megatron", "concat", True), ("megatron", "best-fit", False), *((each, "best-fit", True) for each in FORMATS)],
)
def test_packed_rows_are_the_samples_even_if_the_pad_is_a_token_of_the_text(format, method, eod):
    pipes = [Shuffle(), Pack(16, method, pad_token="A"), *[Shard(200)] * (format != "nanogpt")]
    rows = made("a", *pipes, format=format, eod=eod)
    expected = []
    for row in rows:
        pieces = [row["input_ids"][a:b] for a, b in pairwise(np.cumsum([0, *row["document_lengths"]]))]
        expected.append({"input_ids": row["input_ids"], **plain(pieces, 16)})
    assert list(map(as_lists, TokenSamples("a", seed=None))) == expected
    for sample, row in zip(TokenSamples("a", 16, seed=None, separate_documents=False), rows, strict=True):
        filled = sum(row["document_lengths"])
        labels = row["input_ids"][:filled] + [-100] * (16 - filled)
        assert as_lists(sample) == {"input_ids": row["input_ids"], "labels": labels}


@pytest.mark.parametrize(
    ("format", "field", "packed"),
    [
        ("megatron", "labels", True),
        ("megatron", "loss_mask", False),
        ("olmo", "labels", False),
        ("parquet", "labels", False),
        ("jsonl", "loss_mask", True),
    ],
)
def test_only_what_the_run_marks_is_learned(format, field, packed):
    odd = {"labels": lambda ids: [n if n % 2 else -100 for n in ids], "loss_mask": lambda ids: [n % 2 for n in ids]}
    pipes = [Shuffle(), Pack(16, "best-fit")] if packed else [Truncate(50)]
    made("a", *pipes, Shard(200), per_token={field: odd[field]}, eod=False, format=format)
    made("b", *pipes, eod=False)
    for marked, whole in zip(TokenSamples("a", 16), TokenSamples("b", 16), strict=True):
        assert as_lists(marked) == as_lists(whole | {"labels": np.where(whole["labels"] % 2, whole["labels"], -100)})


def test_a_mix_of_packed_and_unpacked_runs():
    made("a", Pack(8), texts=["abcdefg" * 9])
    made("b", texts=["ABCDEFG" * 4])
    mix = list(map(as_lists, TokenSamples({"a": 2, "b": 1}, seed=3)))
    assert mix[1::3] == list(map(as_lists, TokenSamples("b", 8, seed=3)))
    assert [each for n, each in enumerate(mix) if n % 3 != 1] == list(map(as_lists, TokenSamples("a", seed=3)))


def test_a_mix_of_formats_is_that_of_megatrons_pairs():
    for format in FORMATS:
        made(f"{format}/a", format=format)
    mixed = TokenWindows({f"{format}/a": 1 + n for n, format in enumerate(FORMATS)}, 64)
    same = TokenWindows({"./" * n + "megatron/a": 1 + n for n in range(len(FORMATS))}, 64)
    np.testing.assert_array_equal(list(mixed), list(same))


def test_the_provenance_of_other_rows_is_refused():
    made("a", Pack(16))
    made("b", Pack(8))
    Path("a.meta/provenance/a_text_document.parquet").replace("b.meta/provenance/b_text_document.parquet")
    with pytest.raises(DataBundleError, match="does not describe"):
        TokenSamples("b")


def test_merged_rows_and_pairs_without_a_manifest():
    made("a", Pack(16, "best-fit"), Shard(200))
    merge(["a", "a"], "twice")
    once = list(map(as_lists, TokenSamples("a", seed=None)))
    assert list(map(as_lists, TokenSamples("twice", seed=None))) == once * 2
    assert list(map(as_lists, TokenSamples(["a", "a"], seed=None))) == once * 2
    documents = made("b")["input_ids"]
    shutil.rmtree("b.meta")
    assert list(map(as_lists, TokenSamples("b", 16, seed=None))) == list(cut(documents, 16))


def test_a_batch_has_the_boundaries_for_flash_attention():
    made("a", Pack(4), texts=["ab", "c", "d"])
    samples = TokenSamples("a", seed=None)
    batch = samples.collate(samples)
    assert batch["labels"].tolist() == [[-100, 98, EOD, -100], [-100, -100, EOD, -100]]
    assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == [0, 3, 4, 5, 7, 8]
    assert str(batch["cu_seq_lens_q"].dtype).endswith("int32")
    assert (batch["max_length_q"], batch["max_length_k"], batch["use_cache"]) == (3, 3, False)
    joined = TokenSamples("a", separate_documents=False)
    assert list(joined.collate(joined)) == ["input_ids", "labels"]
    with pytest.raises(DataBundleError, match="separate_documents=False"):
        samples.collate(joined)


def test_refusals():
    made("plain")
    made("packed", Pack(16, "best-fit"))
    made("padded", Pad(200))
    made("one", texts=["a"], eod=False)
    made("labelled", per_token={"labels": list})
    merge(["plain", "packed"], "merged")
    texts = DataBundle(datasets={"train": DataSet({"text": ["ab"], "input_ids": [[1, 2]], "other": [[3, 4]]})})
    write(texts, "two", "parquet", fields=["input_ids", "other"])
    write(DataBundle(datasets={"train": DataSet({"text": TEXTS})}), "text", "parquet")
    for arguments, message in [
        (["plain"], "not packed, so give a seq_length"),
        (["plain", 1], "at least 2"),
        (["packed", 8], "Use seq_length=16"),
        ([["plain", "packed"], 16], "dict of weights"),
        ([["plain", "labelled"], 16], "dict of weights"),
        (["padded", 200], "padding outside of packed rows"),
        (["merged", 16], "padding outside of packed rows"),
        (["two", 2], "has ids in the columns"),
        (["text", 2], "holds text"),
        (["one", 4], "too few tokens"),
        (["labelled_labels_document", 4], "holds no ids"),
    ]:
        with pytest.raises(DataBundleError, match=message):
            TokenSamples(*arguments)


@pytest.mark.parametrize("format", FORMATS)
def test_paths_are_pickled_and_tokens_are_not(format):
    made("a", texts=["some words " * 3000], format=format)
    windows, samples = TokenWindows("a", 16), TokenSamples("a", 16)
    pickled = pickle.dumps((windows, samples))
    assert len(pickled) < 10_000
    copies = pickle.loads(pickled)
    assert (copies[0][5].tolist(), as_lists(copies[1][5])) == (windows[5].tolist(), as_lists(samples[5]))


@pytest.mark.parametrize("kind", [TokenWindows, TokenSamples])
def test_a_saved_state_resumes_moved_data_and_refuses_other_data(kind):
    made("old/a", texts=["abcdefgh" * 4])
    made("b", texts=["hgfedcba" * 4])
    state = ResumableSampler(kind({"old/a": 1, "b": 1}, 8)).state(2)
    Path("old").rename("new")
    assert ResumableSampler(kind({"new/a": 1, "b": 1}, 8), start=state).start == 2
    for other in [
        kind({"b": 1, "new/a": 1}, 8),
        kind({"new/a": 1, "b": 1}, 8, seed=1),
        kind({"new/a": 1, "b": 1.01}, 8),
    ]:
        with pytest.raises(DataBundleError, match="fingerprint of the data"):
            ResumableSampler(other, start=state)


def test_torch_is_not_imported():
    made("a")
    code = (
        "import sys, databundle as d; s = d.TokenSamples('a', 8); s.collate(s[n] for n in d.ResumableSampler(s));"
        "d.TokenWindows('a', 8)[0]; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
