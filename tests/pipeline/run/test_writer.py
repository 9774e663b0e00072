import json
import pickle
import struct

import numpy as np
import pyarrow.parquet
import pytest

from databundle import DataBundle, DataBundleError, DataSet, IndexedDataset, Vocabulary, verify, write_megatron
from databundle.formats.megatron import MEGATRON
from databundle.formats.megatron_index import HEADER, index_pieces
from databundle.formats.outline import Outline
from databundle.loaders import load
from databundle.pipes import AppendEOD, Pad, Shard, Tokenize, Truncate


def ids_bundle(rows, vocab_size=None):
    bundle = DataBundle(datasets={"train": DataSet({"input_ids": rows})})
    if vocab_size:
        bundle.set_vocab(Vocabulary(padding=None, unknown=None).update(range(vocab_size)), "input_ids")
    return bundle


def tokenized(paths, **options):
    return (Tokenize("byte") | AppendEOD()).process(load(paths, **options))


def test_the_bytes_of_the_format(tmp_path):
    write_megatron(ids_bundle([[1, 2, 3], [4, 5]], 10), tmp_path / "new" / "a")
    assert (tmp_path / "new/a_text_document.bin").read_bytes() == bytes.fromhex("01000200030004000500")
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q3q", 1, 8, 2, 3, 3, 2, 0, 6, 0, 1, 2)
    assert (tmp_path / "new/a_text_document.idx").read_bytes() == index
    assert sorted(p.name for p in (tmp_path / "new").iterdir()) == [
        "a.meta",
        "a_text_document.bin",
        "a_text_document.idx",
    ]


@pytest.mark.parametrize(("vocab_size", "dtype"), [(65499, np.uint16), (65500, np.int32), (None, np.int32)])
def test_the_dtype_follows_the_vocabulary(tmp_path, vocab_size, dtype):
    dataset = IndexedDataset(write_megatron(ids_bundle([[65498]], vocab_size), tmp_path / "a").paths[0])
    assert (dataset.dtype, dataset[0].tolist()) == (dtype, [65498])


@pytest.mark.parametrize("wrong", [10, -1, 65536 + 3])
def test_an_id_outside_the_vocabulary_is_refused_with_its_row(tmp_path, wrong):
    with pytest.raises(DataBundleError, match=f"row 3.*id {wrong}"):
        write_megatron(ids_bundle([[1], [], [2, wrong]], 10), tmp_path / "a")
    assert list(tmp_path.iterdir()) == []


def test_the_reader(tmp_path):
    path = write_megatron(ids_bundle([[[1, 2], [], [3]], [[]], [[4]]], 10), tmp_path / "a").paths[0]
    dataset = pickle.loads(pickle.dumps(IndexedDataset(path + ".idx")))
    assert [ids.tolist() for ids in dataset] == [[1, 2], [3], [4]]
    assert [ids.tolist() for ids in dataset[1:]] == [[3], [4]]
    assert (dataset[-1].tolist(), dataset.document(0).tolist()) == ([4], [1, 2, 3])
    assert dataset.document_indices.tolist() == [0, 2, 3]
    assert [dataset.document_at(offset) for offset in range(4)] == [0, 0, 0, 1]
    assert not dataset[0].flags.writeable
    with pytest.raises(IndexError):
        dataset[3]


def test_cells_of_mixed_shapes_and_kinds_are_written(tmp_path):
    rows = [[1, 2], np.array([3]), [[4], [5, 6]], (7,)]
    dataset = IndexedDataset(write_megatron(ids_bundle(rows, 10), tmp_path / "a").paths[0])
    assert [dataset.document(n).tolist() for n in range(4)] == [[1, 2], [3], [4, 5, 6], [7]]
    texts = Tokenize("byte").process(DataBundle(datasets={"train": DataSet({"text": ["a", ["b", "c"]]})}))
    assert [ids[0] for ids in IndexedDataset(write_megatron(texts, tmp_path / "b").paths[0])] == [97, 98, 99]


def test_offsets_past_4_gib_do_not_wrap():
    with Outline(np.dtype("<u2"), "", None, None) as outline:
        for _ in range(2):
            outline.add(np.full(2, 2**31 - 1, np.int32), np.arange(2, dtype=np.int32))
        index = b"".join(index_pieces(outline))
    assert np.frombuffer(index, "<i8", 4, HEADER.size + 16).tolist() == [n * (2**32 - 2) for n in range(4)]
    with pytest.raises(DataBundleError, match="2\\^31 - 1 tokens"):
        MEGATRON.check_room(outline, np.array([2**31]))


def test_a_shard_ends_before_the_limit_on_sequences(tmp_path, monkeypatch):
    monkeypatch.setattr(MEGATRON, "max_sequences", 2)
    with pytest.raises(DataBundleError, match="Shard"):
        write_megatron(ids_bundle([[1]] * 5), tmp_path / "a")
    written = write_megatron(Shard("1M").process(ids_bundle([[1]] * 5)), tmp_path / "a")
    assert [len(IndexedDataset(path)) for path in written.paths] == [2, 2, 1]


@pytest.mark.parametrize("workers", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_counts_add_up_and_lines_are_true_across_partitions(tmp_path, corpus, small_batches, workers):
    path, texts = corpus(400)
    lines = path.read_text().splitlines()
    lines[5], lines[250], lines[300], lines[390] = '{"text": ""}', "{oops", "", '{"body": 1}'
    path.write_text("\n".join(lines))
    written = write_megatron(tokenized(path, on_error="skip"), tmp_path / "a", num_proc=workers)
    kept = [number for number in range(400) if number not in (5, 250, 300, 390)]
    assert [ids.tolist() for ids in IndexedDataset(written.paths[0])] == [[*texts[n].encode(), 256] for n in kept]
    counts = written.manifest["counts"]["text"]
    assert (counts["records_read"], counts["written"], sum(counts["dropped"].values())) == (399, 396, 3)
    assert counts["dropped"]["empty document"] == 1
    provenance = pyarrow.parquet.read_table(tmp_path / "a.meta/provenance/a_text_document.parquet").to_pydict()
    assert (provenance["line"], set(provenance["file"])) == ([number + 1 for number in kept], {str(path)})
    bad = [json.loads(line) for line in (tmp_path / "a.meta/bad_records.jsonl").read_text().splitlines()]
    assert [record["line"] for record in bad] == [251, 391]
    with pytest.raises(DataBundleError, match=r"line 391.*max_errors"):
        write_megatron(tokenized(path, on_error="skip", max_errors=1), tmp_path / "b", num_proc=workers)


@pytest.mark.parametrize("side", ["left", "right"])
def test_an_empty_document_is_dropped_even_when_padded(tmp_path, corpus, side):
    bundle = (Truncate(4) | Pad(4, side=side)).process(tokenized(corpus(["a", "", "bcdef"])[0]))
    rows = [ids.tolist() for ids in IndexedDataset(write_megatron(bundle, tmp_path / "a").paths[0])]
    assert rows == [[97, 256, 257, 257] if side == "right" else [257, 257, 97, 256], [98, 99, 100, 256]]
    assert "EOD at each document's end" in verify(tmp_path / "a").passed


def test_loaded_splits_keep_their_names(tmp_path, corpus):
    paths = {"train": corpus(["a", "b"])[0], "dev": corpus(["c"], "other.jsonl")[0]}
    written = write_megatron(tokenized(paths), tmp_path / "a")
    assert written.paths == [str(tmp_path / f"a_{split}_text_document") for split in paths]
    blend = json.loads((tmp_path / "a.meta/megatron_data_args.json").read_text())
    assert blend == {"train": written.paths[:1], "valid": written.paths[1:], "test": None}


def test_text_that_was_never_tokenized_is_refused(tmp_path, corpus):
    with pytest.raises(DataBundleError, match="Tokenize"):
        write_megatron(load(corpus()[0]), tmp_path / "a")


@pytest.mark.parametrize(
    ("flags", "empty"),
    [([], [256]), (["--no-append-eod"], []), (["--split-sentences"], [256]), (["--pad", 3], [256, 257, 257])],
)
@pytest.mark.parametrize("order", [[], ["--shuffle"]])
def test_a_record_that_is_empty_in_one_key_stays_in_every_pair(cli, tmp_path, flags, empty, order):
    records = [("1", "a"), ("", "b"), ("", ""), ("3", ""), ("4", "d")]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"x": x, "y": y}) + "\n" for x, y in records))
    assert (
        cli("preprocess", "--input", "in.jsonl", "--tokenizer", "byte", "--json-keys", "x", "y", *flags, *order)[0] == 0
    )
    pairs = [[ids.tolist() for ids in IndexedDataset(next(tmp_path.glob(f"in_{key}_*.idx")))] for key in "xy"]
    wanted = [tuple([*text.encode(), *empty][:3] for text in record) for record in records if any(record)]
    assert sorted(zip(*pairs, strict=True)) == sorted(wanted)
    assert cli("verify", "in", "--source").status == 0
    assert json.loads((tmp_path / "in.meta/manifest.json").read_text())["counts"]["x"]["dropped"] == {
        "empty document": 1
    }


@pytest.mark.parametrize("workers", [1, 2])
def test_a_long_padding_is_made_a_few_rows_at_a_time(tmp_path, corpus, monkeypatch, workers):
    monkeypatch.setenv("DATABUNDLE_BATCH_BYTES", "4000")
    path, texts = corpus(["a", "", *"bcdefghijklmnopqrstuvwxyz"])
    sizes = []
    bundle = Pad(1000).process(tokenized(path))
    bundle.apply_field(lambda rows: sizes.append(len(rows)) or rows, "text", "text", lazy=True, batched=True)
    written = write_megatron(bundle, tmp_path / "a", num_proc=workers)
    assert max(sizes) <= 3
    assert [ids.tolist() for ids in IndexedDataset(written.paths[0])] == [
        [ord(t), 256] + [257] * 998 for t in texts if t
    ]
    counts = written.manifest["counts"]["text"]
    assert (counts["records_read"], counts["other"]["padding tokens"]) == (27, 26 * 998)
    with pytest.raises(DataBundleError, match="line 21: A sequence of 1,002"):
        write_megatron(Pad(1000).process(tokenized(corpus(["a"] * 20 + ["b" * 1001])[0])), tmp_path / "b")


def test_throwing_most_of_the_input_away_is_warned_of(tmp_path, corpus, caplog):
    write_megatron(Truncate(6).process(tokenized(corpus(["a" * 9, "", "b"])[0])), tmp_path / "little")
    assert not caplog.records
    write_megatron((Truncate(8) | Pad()).process(tokenized(corpus(["a" * 99999])[0])), tmp_path / "cut")
    assert "cut off 99.9% of the tokens" in caplog.text
    write_megatron(tokenized(corpus(["a", "", ""])[0]), tmp_path / "dropped")
    assert "66.6% of the records were dropped from 'text'. The main reason: empty document" in caplog.text
