"""`limit` gives the beginning of what is read without it, and touches little else."""

import gzip
import io
import json
import tarfile
import zipfile
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from databundle import DataBundle, DataBundleError, IndexedDataset, write_megatron
from databundle.loaders import discovery, huggingface, load
from databundle.loaders.formats import mediawiki
from databundle.pipes import Tokenize

# Each format spoils the documents that begin with "bad".
TEXTS = [f"{'bad' if number % 7 in (3, 4) else 'text'} {number}" for number in range(28)]
RAW = [text.encode().replace(b"bad", b"\xff") for text in TEXTS]
LINES = [b'{"text": "%b"}\n' % raw for raw in RAW]


def parquet():
    table = pa.table({"text": [None if "bad" in text else text for text in TEXTS]})
    pq.write_table(table, sink := io.BytesIO(), row_group_size=9)
    return sink.getvalue()


def zipped():
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        for number, raw in enumerate(RAW):
            archive.writestr(f"{number}.txt", raw)
    return sink.getvalue()


def tarred():
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w") as archive:
        for start in range(0, len(LINES), 5):
            info, data = tarfile.TarInfo(f"{start}.jsonl"), b"".join(LINES[start : start + 5])
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return sink.getvalue()


def dump(texts):
    page = b"<page><title>T</title><revision><text>%b</text></revision></page>"
    return b"<mediawiki>%b</mediawiki>" % b"".join(page % text for text in texts)


WET = b"WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: %d\r\n\r\n%b\r\n\r\n"
INPUTS = {
    "lines": ({"a.jsonl": b"".join(LINES)}, {}),
    "clean lines": ({"a.jsonl": b"".join(LINES).replace(b"\xff", b"good")}, {}),
    "gzip": ({"a.jsonl.gz": gzip.compress(b"".join(LINES))}, {}),
    "array": ({"a.json": b"[%b]" % b",".join(LINES)}, {}),
    "files": ({f"{number:02}.txt": raw for number, raw in enumerate(RAW)}, {}),
    "mixed": ({"a.jsonl": b"".join(LINES[:4]), "b.jsonl": b"", "c.parquet": parquet()}, {}),
    "text lines": ({"a.txt": b"\n\n".join(RAW)}, {"split_docs": "line"}),
    "paragraphs": ({"a.txt": b"\n\n".join(RAW)}, {"split_docs": "paragraph"}),
    "separator": ({"a.txt": b"|".join(RAW)}, {"doc_separator": "|"}),
    "csv": ({"a.csv": b"\n".join([b"text", *RAW])}, {}),
    "parquet": ({"a.parquet": parquet()}, {}),
    "zip": ({"a.zip": zipped()}, {}),
    "tar": ({"a.tar": tarred()}, {}),
    "wet": ({"a.wet": b"".join(WET % (len(raw), raw) for raw in RAW)}, {}),
    "dump": ({"a.xml": dump(RAW)}, {"format": "mediawiki"}),
}


@pytest.mark.parametrize("batch", ["7", "1M"])
@pytest.mark.parametrize("name", INPUTS)
def test_it_gives_the_first_documents_and_the_bad_records_among_them(read, write, monkeypatch, batch, name):
    monkeypatch.setenv("DATABUNDLE_BATCH_BYTES", batch)
    monkeypatch.setattr("databundle.recipe.passes.core_count", lambda: 1)
    files, options = INPUTS[name]
    paths = [write(*file) for file in files.items()]
    whole = read(paths, on_error="skip", **options)
    assert read(paths, limit=99, on_error="skip", **options).bad == whole.bad
    for limit in (3, 4, 18):
        found = read(paths, limit=limit, on_error="skip", **options)
        assert (found.texts, found.lines) == (whole.texts[:limit], whole.lines[:limit])
        if name != "mixed":
            assert found.bad == whole.bad[: int(found.texts[-1].split()[1]) + 1 - limit]
    assert read(paths, limit=3, **options).texts == TEXTS[:3]
    if whole.bad:
        with pytest.raises(DataBundleError, match='on_error="skip"'):
            read(paths, limit=4, **options)


def test_a_block_of_very_many_records_is_divided(read, write, monkeypatch):
    for module in ("partitions", "blocks"):
        monkeypatch.setattr(f"databundle.loaders.{module}.MAX_RECORDS", 16)
    found = read(write("a.txt", "\n".join(map(str, range(200)))), split_docs="line", limit=101)
    assert found.texts == list(map(str, range(101)))
    assert max(map(len, found.batches)) <= 24


def test_what_follows_is_neither_read_nor_watched(read, write, small_batches):
    lines = "".join(f'"{number}"\n' for number in range(3000))
    paths = [write("a.jsonl.gz", gzip.compress(lines.encode())[:-20]), write("b.parquet", "damaged")]
    dataset = load(paths, limit=50)["train"]
    paths[1].unlink()
    assert list(dataset["text"]) == list(map(str, range(50)))
    assert len(read([write("c.txt", "c"), write("d.jsonl.gz", "damaged")], limit=1).texts) == 1
    with pytest.raises(DataBundleError, match="cut short"):
        load(paths[0], limit=3000)


def test_fields_and_counts_come_only_from_the_first(read, write):
    path = write("a.jsonl", '{"a": 1}\n{"b": 2}\n{"c": 3}\n')
    assert read(path, columns="*", limit=2).recipe.fields() == ["a", "b"]
    found = read(write("a.xml", dump([b"#REDIRECT [[A]]", b"text"] * 5)), format="mediawiki", limit=2)
    assert sum((batch.counts for batch in found.batches), Counter())["", mediawiki.REDIRECTS] == 2


def test_each_split_of_a_dataset_is_limited_and_its_later_files_are_not_looked_up(write, monkeypatch):
    names = {split: [str(write(f"{split}{n}.jsonl", f'"{split}{n}"')) for n in range(9)] for split in ("train", "test")}
    asked, look_up = [], discovery.look_up
    monkeypatch.setattr(huggingface, "named_files", lambda _, options: (names, options))
    monkeypatch.setattr(discovery, "look_up", lambda address: asked.append(address) or look_up(address))
    bundle = load("hf:someone/corpus", limit=2)
    assert [list(bundle[split]["text"]) for split in names] == [["train0", "train1"], ["test0", "test1"]]
    assert asked == names["train"][:2] + names["test"][:2]


def test_a_saved_bundle_and_shards(tmp_path, corpus, small_batches):
    path, texts = corpus(120)
    bundle = Tokenize("byte").process(load(path))
    bundle.save(tmp_path / "saved")
    (pair,) = write_megatron(bundle, tmp_path / "a").paths
    ids = [each.tolist() for each in IndexedDataset(pair)]
    for limit in (1, 110, 500):
        assert list(load(tmp_path / "saved", limit=limit)["train"]["text"]) == texts[:limit]
        for source in ("saved", "a"):
            written = write_megatron(load(tmp_path / source, limit=limit), tmp_path / f"from-{source}-{limit}")
            assert [each.tolist() for each in IndexedDataset(written.paths[0])] == ids[:limit]
            assert written.manifest["run"]["readings"][0]["load"]["limit"] == limit
    assert len(DataBundle.load(tmp_path / "saved")["train"]) == 120


@pytest.mark.parametrize("limit", [0, -1, 1.5, True, "few"])
def test_a_limit_is_a_positive_count(corpus, limit):
    with pytest.raises(DataBundleError, match="limit takes a positive count"):
        load(corpus(1)[0], limit=limit)


def test_another_batch_size_cannot_move_the_end(corpus, monkeypatch):
    dataset = load(corpus()[0], limit=5)["train"]
    monkeypatch.setenv("DATABUNDLE_BATCH_BYTES", "64")
    with pytest.raises(DataBundleError, match="Load it again"):
        len(dataset)


RUN = ("preprocess", "--tokenizer", "byte", "--dedup", "exact", "--shuffle", "--split", "8,2")


def test_a_limited_run_is_that_of_a_shorter_input(cli, corpus, pairs_in, small_batches):
    texts = [f"document {number % 230} " * 3 for number in range(600)]
    limited = (*RUN, "--input", corpus(texts)[0], "--limit", 270, "--output-prefix")
    assert not cli(*RUN, "--input", corpus(texts[:270], "head.jsonl")[0], "--output-prefix", "head/a").status
    outcome = cli(*limited, "one/a", "--workers", 1)
    assert "the first 270 documents" in outcome.out
    assert "the first 270 documents" in outcome.err
    for step in (("--rank", 1), ("--rank", 0), ("--finish",)):
        assert not cli(*limited, "array/a", "--world-size", 2, "--workers", 2, *step).status
    assert pairs_in("head") == pairs_in("one") == pairs_in("array") != {}
    assert not cli("verify", "one/a", "--source").status
    assert "document 0" in cli("inspect", "one/a", "--dropped", "exact duplicate").out


def test_the_limit_is_part_of_the_run(cli, write):
    write("data/b.jsonl", "".join(json.dumps(text) + "\n" for text in TEXTS))
    command = ("preprocess", "--input", "data", "--tokenizer", "byte", "--output-prefix", "a")
    assert not cli(*command, "--limit", 5).status
    write("data/c.jsonl", '"later"')
    assert "nothing to do" in cli(*command, "--limit", 5, "--incremental").err
    for other in (("--limit", 6), (), ("--incremental",)):
        outcome = cli(*command, *other)
        assert outcome.status
        assert "limit" in outcome.err
    write("data/a.jsonl", '"earlier"')
    outcome = cli(*command, "--limit", 5, "--incremental")
    assert outcome.status
    assert "cannot grow: with --limit" in outcome.err
