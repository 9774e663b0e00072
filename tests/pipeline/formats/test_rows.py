"""Parquet and JSON Lines: the same ids as Megatron's pairs, cleaned text, further columns, and the tools."""

import json
import re
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from databundle import DataBundle, DataBundleError, DataSet, IndexedDataset, inspect_shards, verify, write
from databundle.loaders import load
from databundle.pipes import AppendEOD, Pack, Shard, Shuffle, Split, Tokenize, Truncate
from databundle.run import row_assembly
from databundle.run.parts import Parts

both = pytest.mark.parametrize("kind", ["parquet", "jsonl"])
PAD = 257


@pytest.fixture(autouse=True)
def _small_groups(monkeypatch):
    monkeypatch.setattr(row_assembly, "GROUP_BYTES", 2500)
    monkeypatch.setenv("DATABUNDLE_BATCH_BYTES", "5000")


def rows_in(file):
    if str(file).endswith(".parquet"):
        return pq.read_table(file, page_checksum_verification=True).to_pylist()
    return [json.loads(line) for line in Path(file).read_bytes().splitlines()]


def files_of(written):
    return [f"{path}.{written.manifest['run']['format']}" for path in written.paths]


def rows_of(written):
    return [row for file in files_of(written) for row in rows_in(file)]


def saved(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def piped(bundle, *pipes):
    for pipe in pipes:
        pipe.process(bundle)
    return bundle


@pytest.fixture
def source(tmp_path):
    def record(n):
        text = "" if n % 17 == 3 else f'{n} día "中国"\\\n\x01' * (n % 7 + 1)
        return {"text": text, "title": f"t{n}" * (n % 3), "n": n, "meta": {"url": f"u{n}", "tags": ["a"] * (n % 2)}}

    records = list(map(record, range(50)))
    return saved(tmp_path / "in.jsonl", records), records


ARRANGEMENTS = {
    "plain": list,
    "split": lambda: [Split("2,1,1")],
    "shuffle": lambda: [Shuffle(3)],
    "shards": lambda: [Shard(1500)],
    "concat": lambda: [Pack(64)],
    "all": lambda: [Split("3,1,0"), Shuffle(1), Pack(100, "best-fit"), Shard(1500)],
}


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_the_ids_and_labels_are_those_of_the_megatron_pairs(tmp_path, source, arrangement):
    def bundle():
        tokenized = Tokenize("byte").process(load(source[0]))
        tokenized.apply_field(lambda ids: [-100 if i % 2 else i for i in ids], "input_ids", "labels", lazy=True)
        return piped(tokenized, AppendEOD(), *ARRANGEMENTS[arrangement]())

    pairs = write(bundle(), tmp_path / "pairs", fields=["input_ids", "labels"])
    written, lines = (write(bundle(), tmp_path / kind, kind) for kind in ("parquet", "jsonl"))
    assert [*map(rows_in, files_of(written))] == [*map(rows_in, files_of(lines))]
    paths = [[path for path in pairs.paths if f"_{key}_document" in path] for key in ("text", "labels")]
    for file, ids, labels in zip(files_of(written), *paths, strict=True):
        for row, *padded in zip(rows_in(file), IndexedDataset(ids), IndexedDataset(labels), strict=True):
            real = padded[0] != PAD
            assert [row["input_ids"], row["labels"]] == [each[real].tolist() for each in padded]
            assert ("seq_lengths" in row) == (arrangement in ("concat", "all"))
            if arrangement == "concat":
                ends = {*(np.flatnonzero(padded[0] == 256) + 1).tolist(), real.sum()}
                assert np.cumsum(row["seq_lengths"]).tolist() == sorted(ends)
            assert sum(row.get("seq_lengths", [real.sum()])) == real.sum()
    assert written.manifest["counts"]["text"] == pairs.manifest["counts"]["text"]
    assert not verify(tmp_path / "parquet", source=bundle()).skipped


@pytest.mark.parametrize("kind", ["parquet", pytest.param("jsonl", marks=pytest.mark.slow)])
def test_columns_and_keys_stay_with_their_rows(tmp_path, source, kind):
    def bundle():
        keys = [Tokenize("byte", field_name=key, new_field_name=f"{key}_ids") for key in ("text", "title")]
        loaded = load(source[0], json_keys=["text", "title"], columns=["n", "meta"])
        return piped(loaded, *keys, Truncate(4, field_name="title_ids"), Split("2,1,0"), Shuffle(1), Shard(900))

    written = write(bundle(), tmp_path / "a", kind, columns=["n", "meta", "text"])
    expected = [
        {"text_ids": [*each["text"].encode()], "title_ids": [*each["title"].encode()][:4]}
        | {name: each[name] for name in ("n", "meta", "text")}
        for each in source[1]
        if each["text"] or each["title"]
    ]
    assert sorted(rows := rows_of(written), key=lambda row: row["n"]) == expected != rows
    cut = sum(len(each["title"]) > 4 for each in source[1])
    assert written.manifest["counts"]["text"]["other"]["documents truncated (title_ids)"] == cut
    verify(tmp_path / "a", source=bundle())
    saved(source[0], [{**each, "title": each["title"].upper()} for each in source[1]])
    with pytest.raises(DataBundleError, match="gives other ids"):
        verify(tmp_path / "a", source=bundle())


@both
def test_per_token_fields_need_no_pipe_to_be_found(tmp_path, kind):
    fields = {"input_ids": [[5, 6], [7]], "labels": [[-100, 6], [7]], "word_ids": [[None, 0], [0]], "other": [1, 2]}
    written = write(DataBundle(datasets={"train": DataSet(fields)}), tmp_path / "a", kind)
    assert rows_of(written) == [
        {"input_ids": [5, 6], "labels": [-100, 6], "word_ids": [None, 0]},
        {"input_ids": [7], "labels": [7], "word_ids": [0]},
    ]


@both
def test_cleaned_text_gives_the_ids_of_the_direct_run(cli, source, pairs_in, kind):
    saved(source[0], source[1] + source[1][:20])
    cleaning = ["--input", source[0], "--dedup", "exact", "--split", "2,1,1", "--shuffle"]
    assert cli("preprocess", *cleaning, "--tokenizer", "byte", "--output-prefix", "direct/a").status == 0
    options = ["--output-format", kind, "--shard-size", 1000, "--columns", "n", "--output-prefix", "clean/web"]
    summary = cli("preprocess", *cleaning, *options).out
    texts = [each["text"] for each in source[1] if each["text"]]
    assert f"Text           {len(''.join(texts).encode()):,} bytes" in summary
    for given in ("clean", "clean/web"):
        assert cli("preprocess", "--input", given, "--tokenizer", "byte", "--output-prefix", f"{given}_/a").status == 0
        assert pairs_in(f"{given}_") == pairs_in("direct")
    if kind == "jsonl":
        sentences = ["--input", "clean/web", "--tokenizer", "byte", "--split-sentences", "--dry-run"]
        assert cli("preprocess", *sentences).status == 0
    assert "encoded again" in cli("verify", "clean/web", "--source").out.partition("skipped")[0]
    first = rows_in(file := f"clean/web_valid_00001_text.{kind}")[0]
    found = inspect_shards(file, document=0)
    assert (found["text"], found["sources"][0]["line"]) == (first["text"], first["n"] + 1)


@both
def test_lists_of_texts_stay_lists(tmp_path, kind):
    records = [{"text": "alone " * 200}] * 4 + [{"text": ["a", "", "b"]}, {"text": []}]
    written = write(load(saved(tmp_path / "in.jsonl", records)), tmp_path / "a", kind)
    assert rows_of(written) == [{"text": ["alone " * 200]}] * 4 + records[4:5]
    assert written.manifest["counts"]["text"]["dropped"] == {"empty document": 1}
    verify(tmp_path / "a", source=load(tmp_path / "in.jsonl"))


@both
def test_the_bytes_depend_on_neither_workers_nor_batches_nor_a_stop(tmp_path, source, monkeypatch, kind):
    def run(name, workers):
        bundle = piped(load(source[0], columns=["n", "meta"]), Tokenize("byte"), Shuffle(2))
        (file,) = files_of(write(bundle, tmp_path / name, kind, columns=["n", "meta"], num_proc=workers))
        return Path(file).read_bytes()

    def put_some(self, part, tables, put=Parts.put):
        if part.first_chunk:
            raise KeyboardInterrupt
        put(self, part, tables)

    expected = run("one", 1)
    monkeypatch.setenv("DATABUNDLE_BATCH_BYTES", "500")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Parts, "put", put_some)
        run("three", 3)
    assert list((tmp_path / "three.meta").rglob("*.part"))
    assert run("three", 3) == expected


@both
def test_a_growth_adds_shards_with_the_same_types(cli, kind):
    Path("in").mkdir()
    saved("in/a.jsonl", [{"text": "one", "score": 0.5}])
    command = ["preprocess", "--input", "in", "--output-prefix", "in/out", "--output-format", kind, "--dedup", "exact"]
    assert cli(*command, "--columns", "score").status == 0
    saved("in/b.jsonl", [{"text": "one", "score": 1}, {"text": "two", "score": 2}])
    assert 'columns: was ["text", "score"], is now ["text"]' in cli(*command, "--incremental").err
    assert cli(*command, "--columns", "score", "--incremental").status == 0
    files = sorted(Path("in").glob(f"out_*.{kind}"))
    assert list(map(rows_in, files)) == [[{"text": "one", "score": 0.5}], [{"text": "two", "score": 2}]]
    assert kind == "jsonl" or pq.read_schema(files[0]) == pq.read_schema(files[1])
    assert cli("verify", "in/out", "--source").status == 0
    for name, score in (("c", None), ("d", "high")) if kind == "parquet" else ():
        saved(f"in/{name}.jsonl", [{"text": name, "score": score}])
        warnings = cli(*command, "--columns", "score", "--incremental").err
        assert ("is string in the new shards, and double in the first" in warnings) == bool(score)


@both
@pytest.mark.parametrize(
    "tokenizer",
    [pytest.param([], marks=pytest.mark.slow), ["--tokenizer", "byte", "--pack", "concat", "--seq-length", 50]],
)
def test_datasets_reads_what_the_summary_says(cli, source, tmp_path, kind, tokenizer):
    import datasets

    options = ["--output-format", kind, "--split", "2,1,0", "--shard-size", 2000, "--output-prefix", "out/a"]
    summary = cli("preprocess", "--input", source[0], *options, *(tokenizer or ["--columns", "meta"])).out
    call = re.search(r"Load with +(.*)\)", summary)[1]
    loaded = eval(f"{call}, cache_dir={str(tmp_path / 'cache')!r})", {"datasets": datasets})
    for split in ("train", "valid"):
        files = sorted(Path("out").glob(f"a_{split}_*"))
        assert loaded[split].to_list() == [row for file in files for row in rows_in(file)] != []


@both
@pytest.mark.parametrize("damage", ["flip", "cut", "end", "start"])
def test_verify_finds_damage(tmp_path, source, kind, damage):
    (file,) = map(Path, files_of(write(Tokenize("byte").process(load(source[0])), tmp_path / "a", kind)))
    data = bytearray(file.read_bytes())
    data[{"end": -1, "start": 0}.get(damage, len(data) // 3)] ^= 1
    file.write_bytes(data[:-5] if damage == "cut" else data)
    with pytest.raises(DataBundleError, match=r"a_00000_text.*(Copy it again|is damaged)"):
        verify(tmp_path / "a")


@pytest.mark.parametrize(
    ("pipes", "options", "message"),
    [
        ([Pack(8)], {"format": "jsonl", "columns": "n"}, "Leave out 'n' or Pack"),
        ([], {"format": "jsonl", "columns": ["lost"]}, "has no field 'lost'"),
        ([], {"columns": ["n"]}, "holds ids alone"),
        ([], {"format": "csv"}, "one of megatron, parquet"),
    ],
)
def test_refusals_come_before_any_work(tmp_path, source, pipes, options, message):
    with pytest.raises(DataBundleError, match=message):
        write(piped(load(source[0], columns="n"), Tokenize("byte"), *pipes), tmp_path / "out/a", **options)
    assert not (tmp_path / "out").exists()
