"""What holds for all the flat formats. Their files are read here as their trainers' documentation describes them."""

import json
import os
import pickle
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest

from databundle import DataBundleError, IndexedDataset, blend, inspect_shards, merge, verify, write, write_report
from databundle.loaders import load
from databundle.pipes import AppendEOD, Pack, Shard, Shuffle, Split, Tokenize
from databundle.tools.stored_run import StoredRun

EXTENSIONS = {"nanogpt": ".bin", "llmc": ".bin", "olmo": ".npy", "nanotron": ".ds"}
each_format = pytest.mark.parametrize("format", EXTENSIONS)
MOVES = {
    "plain": list,
    "arranged": lambda: [Split("80,20,0"), Shuffle(seed=1), Shard(1500)],
    "packed": lambda: [Shuffle(), Pack(65, "best-fit"), Shard(2000)],
}


@pytest.fixture
def bundle(corpus, monkeypatch):
    monkeypatch.setenv("DATABUNDLE_BATCH_BYTES", "2048")
    path, _ = corpus(60)

    def make(format, moves="plain"):
        made = (Tokenize("byte") | AppendEOD()).process(load(path))
        for move in MOVES[moves]():
            if not (format == "nanogpt" and isinstance(move, Shard)):
                move.process(made)
        return made

    return make


def ids_in(path, format):
    return np.fromfile(path + EXTENSIONS[format], "<u2", offset=1024 * (format == "llmc")).tolist()


def files_in(folder):
    found = (path for path in Path(folder).rglob("*") if path.is_file() and ".meta/" not in str(path))
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


@each_format
@pytest.mark.parametrize("moves", MOVES)
def test_it_holds_the_ids_and_documents_of_megatrons_pairs(tmp_path, bundle, format, moves):
    flat, pairs = (write(bundle(format, moves), tmp_path / name / "a", name) for name in (format, "megatron"))
    for ours, theirs in zip(flat.paths, pairs.paths, strict=True):
        assert ids_in(ours, format) == np.fromfile(theirs + ".bin", "<u2").tolist()
    assert verify(flat.prefix, source=bundle(format, moves)) == verify(pairs.prefix, source=bundle(format, moves))
    ours, theirs = (inspect_shards(each.prefix, token_offset=3000) | {"path": None} for each in (flat, pairs))
    assert ours == theirs
    ours, theirs = (load(each.prefix)["train"]["input_ids"] for each in (flat, pairs))
    assert list(map(list, ours)) == list(map(list, theirs))


@each_format
def test_documents_of_several_sequences_stay_whole(cli, corpus, format):
    path, _ = corpus(["1 2 3", ["4", "5 6"], "7"])
    cli("preprocess", "--input", path, "--tokenizer", "ids:999", "--output-prefix", "a", "--output-format", format)
    assert inspect_shards("a", document=1)["ids"] == [4, 5, 6, 998]
    assert verify("a").skipped.keys() == {"a sample of the source, encoded again"}


@each_format
def test_a_bucket_gets_the_same_bytes(tmp_path, bundle, format):
    write(bundle(format), tmp_path / "disk/a", format)
    write(bundle(format), f"memory://{tmp_path.name}/a", format)
    for name, data in files_in(tmp_path / "disk").items():
        assert fsspec.filesystem("memory").cat_file(f"/{tmp_path.name}/{name}") == data
    assert "checksums" in verify(f"memory://{tmp_path.name}/a").passed


@pytest.mark.parametrize(
    ("format", "stop_at"),
    [("llmc", ".part"), ("llmc", "commit.json"), ("nanogpt", ".parquet"), ("olmo", ".part"), ("nanotron", ".ds.index")],
)
def test_it_resumes(tmp_path, bundle, monkeypatch, small_batches, format, stop_at):
    move, moved = os.replace, []

    def interrupted(source, target):
        moved.extend([target] * target.endswith(stop_at))
        if len(moved) == 1 + (stop_at == ".part"):
            monkeypatch.setattr(os, "replace", move)
            raise KeyboardInterrupt
        move(source, target)

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write(bundle(format), tmp_path / "resumed/a", format)
    assert not (tmp_path / "resumed/a.meta/manifest.json").exists()
    write(bundle(format), tmp_path / "resumed/a", format)
    assert write(bundle(format), tmp_path / "resumed/a", format).seconds is None
    write(bundle(format), tmp_path / "whole/a", format)
    assert files_in(tmp_path / "resumed") == files_in(tmp_path / "whole")


@pytest.mark.slow
@each_format
@pytest.mark.parametrize("moves", ["plain", "arranged"])
def test_a_replacement_may_stop_at_any_step(tmp_path, bundle, dies_at_step, format, moves):
    write(bundle(format, moves), tmp_path / "whole/a", format)
    write(bundle(format, "packed"), tmp_path / "before/a", format)
    for step in range(1000):
        prefix = shutil.copytree(tmp_path / "before", tmp_path / str(step)) / "a"
        died = dies_at_step(step, lambda p=prefix: write(bundle(format, moves), p, format, overwrite=True))
        try:
            write(bundle(format, moves), prefix, format)
        except DataBundleError as error:  # Nothing had been done yet.
            assert "different run" in str(error)
            write(bundle(format, moves), prefix, format, overwrite=True)
        assert files_in(prefix.parent) == files_in(tmp_path / "whole")
        if not died:
            break
    assert 5 < step < 999


@pytest.mark.parametrize("format", ["llmc", "olmo", "nanotron"])
def test_a_growth_adds_a_shard(cli, corpus, tmp_path, format):
    (tmp_path / "in").mkdir()
    command = ["preprocess", "--input", "in", "--tokenizer", "byte", "--output-prefix", "out/a"]
    for name in "xy":
        corpus([name], f"in/{name}.jsonl")
        assert cli(*command, "--output-format", format, "--incremental").status == 0
    shards = sorted(Path("out").rglob("a_train_00000?" + EXTENSIONS[format]))
    assert [ids_in(str(path.with_suffix("")), format) for path in shards] == [[ord("x"), 256], [ord("y"), 256]]
    assert cli("verify", "out/a", "--source").status == 0


@each_format
def test_verify_finds_damage(tmp_path, bundle, format):
    path = Path(write(bundle(format), tmp_path / "a", format).paths[0] + EXTENSIONS[format])
    data = path.read_bytes()
    damages = {data[:-4] + bytes([data[-4] ^ 1]) + data[-3:]: "document 59: its ids have changed", data[:-2]: "bytes"}
    for damaged, message in damages.items():
        path.write_bytes(damaged)
        with pytest.raises(DataBundleError, match=message):
            verify(tmp_path / "a")


@each_format
def test_the_tools_find_a_shard_and_workers_can_read_it(tmp_path, bundle, format):
    written = write(bundle(format, "arranged"), tmp_path / "a", format)
    (pair,) = StoredRun.open(written.paths[-1]).pairs
    copy = pickle.loads(pickle.dumps(pair.dataset))
    assert copy.tokens(0, copy.num_tokens).tolist() == ids_in(written.paths[-1], format)
    assert copy.document_starts([0, copy.num_documents]).tolist() == [0, copy.num_tokens]
    for tool in (merge, blend):
        with pytest.raises(DataBundleError, match="needs Megatron's pairs"):
            tool([written.prefix], tmp_path / "other")
    assert not (tmp_path / "other.meta").exists()


@pytest.mark.slow
def test_the_report_reads_a_flat_run(tmp_path, bundle):
    written = write(bundle("llmc"), tmp_path / "a", "llmc")
    assert f"{written.manifest['pairs'][0]['tokens']:,}" in Path(write_report(written.prefix)).read_text()


def test_another_format_is_another_run_and_replaces_all_its_files(tmp_path, bundle):
    expected = {
        "megatron": ["a_text_document.bin", "a_text_document.idx"],
        "nanotron": ["a_train", *(f"a_train/a_train_000000.ds{end}" for end in ("", ".index", ".metadata"))],
        "nanogpt": ["train.bin"],
        "olmo": ["a_train_000000.csv.gz", "a_train_000000.npy"],
        "llmc": ["a_train_000000.bin"],
    }
    for format, names in expected.items():
        write(bundle(format), tmp_path / "out/a", format, overwrite=True)
        found = (str(path.relative_to(tmp_path / "out")) for path in (tmp_path / "out").rglob("*"))
        assert sorted(name for name in found if not name.startswith("a.meta")) == names
    assert not {"neox.yml", "meta.pkl"} & set(os.listdir(tmp_path / "out/a.meta"))
    with pytest.raises(DataBundleError, match='format: was "llmc", is now "olmo"'):
        write(bundle("olmo"), tmp_path / "out/a", "olmo")


def test_flat_shards_convert_to_megatrons_pair(cli, bundle):
    write(bundle("llmc"), "a", "llmc")
    assert cli("preprocess", "--input", "a", "--output-prefix", "b").status == 0
    direct = write(bundle("megatron"), "c")
    assert list(map(list, IndexedDataset("b_text_document"))) == list(map(list, IndexedDataset(direct.paths[0])))


def test_a_name_in_a_manifest_never_leads_out_of_the_folder(tmp_path, bundle):
    manifest = write(bundle("nanotron"), tmp_path / "a", "nanotron").manifest
    for name in ("../x", "a_/../../x", "/a_train/x", "b/x"):
        manifest["pairs"][0]["name"] = name
        (tmp_path / "a.meta/manifest.json").write_text(json.dumps(manifest))
        assert StoredRun.open(tmp_path / "a").pairs[0].address == str(tmp_path / "x")


def test_an_unknown_format_is_refused(tmp_path, bundle):
    manifest = write(bundle("olmo"), tmp_path / "a", "olmo").manifest
    manifest["run"]["format"] = "later"
    (tmp_path / "a.meta/manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(DataBundleError, match="'later', from a newer databundle"):
        verify(tmp_path / "a")
