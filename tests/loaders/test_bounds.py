"""Batches stay small whatever the input makes, and checkpoints keep their places."""

import json
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from databundle import write_megatron
from databundle.base.errors import RecordError, UnsoundWorkError
from databundle.loaders import load, partitions
from databundle.pipes import Tokenize
from databundle.recipe.passes import Pass
from databundle.recipe.recipe import recipe_of


def partition_of(path, **options):
    (partition,) = recipe_of(load(path, **options)["train"]).partitions
    return partition


def save(path, column, **options):
    table = pa.table({"text": column})
    if path.suffix == ".parquet":
        pq.write_table(table, path, **options)
    else:
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)
    return path


BAD = {
    "a.jsonl": b'"a"\n' + b"{oops\n" * 5000,
    "surrogates.jsonl": b'"a"\n' + b'"\\ud800"\n' * 5000,
    "a.json": b'["a"' + b",1" * 5000 + b"]",
    "a.txt": b"a\n" + b"\xff\n" * 5000,
    "a.csv": b"id,text\n" + b"a\n" * 5000,
    "a.dat": b"%016da" % 1 + b"%016d\xff" % 1 * 5000,
    "a.parquet": None,
    "a.arrow": None,
}


@pytest.mark.parametrize("name", BAD)
def test_parsing_stops_at_the_bad_record_that_is_one_too_many(name, write, read, tmp_path):
    path = write(name, BAD[name]) if BAD[name] else save(tmp_path / name, ["a"] + [None] * 5000)
    options = {"on_error": "skip", "split_docs": "line"}
    batch = next(Pass([partition_of(path, max_errors=3, **options)], max_errors=3).run({0: 0}, 1)).batch
    assert [record.line for record in batch.bad] == [2, 3, 4, 5]
    with pytest.raises(RecordError, match=r" 5: .*over 3 bad records"):
        read(path, max_errors=3, **options)
    assert len(read(path, max_errors=5000, **options).bad) == 5000


COUNT = 300_000
DIGITS = [str(number % 10) for number in range(COUNT)]
SHORT = {
    "a.txt": (lambda: "\n".join(DIGITS), {"split_docs": "line"}, 1),
    "paragraphs.txt": (lambda: "\n\n".join(DIGITS), {"split_docs": "paragraph"}, 2),
    "separated.txt": (lambda: "--".join(DIGITS), {"doc_separator": "--"}, 0),
    "a.jsonl": (lambda: "\n".join(f'{{"text":"{digit}"}}' for digit in DIGITS), {}, 1),
    "a.json": (lambda: json.dumps([{"text": digit} for digit in DIGITS]), {}, 1),
    "a.parquet": (None, {}, 1),
    "a.arrow": (None, {}, 1),
}


@pytest.mark.parametrize("name", SHORT)
def test_very_short_records_come_in_several_batches_between_the_same_borders(name, write, tmp_path):
    make, options, lines_each = SHORT[name]
    path = write(name, make()) if make else save(tmp_path / name, DIGITS)
    partition = partition_of(path, **options)
    chunks = list(partition.chunks())
    batches = [chunk.read() for chunk in chunks]
    assert max(map(len, batches)) < 200_000
    assert [text for batch in batches for text in batch["text"].to_pylist()] == DIGITS
    lines = np.concatenate([batch["\x1fline"] for batch in batches])
    assert (lines == 1 + np.arange(COUNT) * lines_each).all()
    assert sum(chunk.stored_bytes for chunk in chunks) == path.stat().st_size
    assert [chunk.ends_at_border for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert list(partition.chunks_after(1)[1]) == []


LONG = "x" * (1 << 20)


def repeated(count):
    return pa.DictionaryArray.from_arrays(np.arange(count, dtype=np.int32) % 2, [LONG, LONG + "y"])


def in_lists(column):
    return pa.ListArray.from_arrays(np.arange(len(column) + 1), column)


REPEATED = {
    "plain.parquet": (repeated, {"store_schema": False}),
    "typed.parquet": (repeated, {}),
    "lists.parquet": (lambda count: in_lists(repeated(count)), {"store_schema": False}),
    "delta.parquet": (
        lambda count: repeated(count).cast(pa.string()),
        {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"},
    ),
    "a.arrow": (repeated, {}),
    "lists.arrow": (lambda count: in_lists(repeated(count)), {}),
}


@pytest.mark.parametrize("name", REPEATED)
def test_repeated_texts_are_spelled_out_bit_by_bit(name, tmp_path):
    make, options = REPEATED[name]
    partition = partition_of(save(tmp_path / name, make(200), **options))
    before, lengths, lines = pa.total_allocated_bytes(), [], []
    for chunk in partition.chunks():
        assert pa.total_allocated_bytes() - before < 150 << 20
        batch = chunk.read()
        lengths += (len("".join(text)) if type(text) is list else len(text) for text in batch["text"].to_pylist())
        lines += batch["\x1fline"].to_pylist()
    assert (lengths, lines) == ([len(LONG), len(LONG) + 1] * 100, list(range(1, 201)))
    with pytest.raises(UnsoundWorkError, match="cannot find"):  # Such a checkpoint counts other chunks.
        partition.chunks_after(1)


@pytest.mark.parametrize("nulls", [False, True])
def test_a_table_that_is_decoded_in_steps_keeps_its_borders(nulls, tmp_path, monkeypatch):
    monkeypatch.setenv("DATABUNDLE_BATCH_BYTES", "300000")
    texts = ["x" * 100_000, *(None if nulls and number % 999 == 0 else f"{number:099}" for number in range(20_000))]
    partition = partition_of(save(tmp_path / "a.parquet", texts), on_error="skip")

    def borders():
        return [(chunk.nbytes, chunk.ends_at_border, chunk.read().rows) for chunk in partition.chunks()]

    in_steps = borders()
    monkeypatch.setattr("databundle.loaders.formats.parquet._safe_step", lambda *arguments: arguments[-1])
    assert len(in_steps) > 5 and in_steps == borders()


def test_a_run_of_short_lines_resumes_at_a_border(write, tmp_path, monkeypatch, pairs_in, caplog):
    monkeypatch.setenv("DATABUNDLE_BATCH_BYTES", "1000")
    for module in ("partitions", "blocks"):
        monkeypatch.setattr(f"databundle.loaders.{module}.MAX_RECORDS", 100)
    bundle = Tokenize("byte").process(load(write("a.txt", "\n".join(DIGITS[:3000])), split_docs="line"))
    write_megatron(bundle, tmp_path / "whole/a", num_proc=1)
    read, calls = partitions._Chunk.read, count()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(partitions._Chunk, "read", lambda chunk: 1 / 0 if next(calls) == 17 else read(chunk))
        write_megatron(bundle, tmp_path / "resumed/a", num_proc=1)
    with caplog.at_level("INFO", "databundle"):
        write_megatron(bundle, tmp_path / "resumed/a", num_proc=1)
    assert "Resuming" in caplog.text
    assert pairs_in(tmp_path / "resumed") == pairs_in(tmp_path / "whole")
