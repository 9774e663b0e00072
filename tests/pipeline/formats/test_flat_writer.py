"""A second format, to show that all but the Writer is the same for every one."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from databundle import DataBundleError, IndexedDataset, inspect_shards, merge, verify, write_megatron
from databundle.base import storage
from databundle.formats.catalog import WRITERS
from databundle.formats.shard import FlatShard
from databundle.formats.writer import Writer
from databundle.loaders import load
from databundle.pipes import AppendEOD, Pack, Shard, Shuffle, Split, Tokenize
from databundle.run.writing import write_shards


class Flat(Writer):
    name = "flat"
    extensions = (".ids", ".ends")

    def index_files(self, outline):
        return {".ends": (ends.astype("<i8").tobytes() for ends in outline.document_ends())}

    def read(self, address, dtype):
        ends = storage.read(address + ".ends")
        return FlatShard(address, ".ids", dtype, np.frombuffer(ends, "<i8", len(ends) // 8))


@pytest.fixture(autouse=True)
def listed(monkeypatch, small_batches):
    monkeypatch.setitem(WRITERS, "flat", Flat())


@pytest.fixture
def bundle(corpus):
    path, _ = corpus(200)

    def make(*moves):
        made = (Tokenize("byte") | AppendEOD()).process(load(path))
        for move in moves:
            move.process(made)
        return made

    return make


def arranging():
    return Split("80,20,0"), Shuffle(seed=1), Shard(4000)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("moves", [tuple, arranging, lambda: [Pack(64)]], ids=["plain", "arranged", "packed"])
def test_it_holds_megatrons_documents_and_verifies(tmp_path, bundle, moves):
    flat = write_shards(bundle(*moves()), tmp_path / "flat/a", Flat())
    pairs = write_megatron(bundle(*moves()), tmp_path / "pairs/a")
    for ours, theirs in zip(flat.paths, pairs.paths, strict=True):
        assert Path(ours + ".ids").read_bytes() == Path(theirs + ".bin").read_bytes()
        assert np.fromfile(ours + ".ends", "<i8").tolist() == IndexedDataset(theirs).sequence_lengths.cumsum().tolist()
    assert verify(flat.prefix, source=bundle(*moves())) == verify(pairs.prefix, source=bundle(*moves()))
    assert inspect_shards(flat.prefix, document=3)["text"] == inspect_shards(pairs.prefix, document=3)["text"]
    assert "Train with" not in repr(flat)
    assert not list(tmp_path.glob("flat/a.meta/neox*"))
    assert "format" not in pairs.manifest["run"]
    assert not any("files" in pair for pair in pairs.manifest["pairs"])


@pytest.mark.parametrize("stop_at", [".part", ".ids", ".ends"])
def test_it_resumes(tmp_path, bundle, monkeypatch, stop_at):
    move, moved = os.replace, []

    def interrupted(source, target):
        moved.extend([target] * target.endswith(stop_at))
        if target.endswith(stop_at) and moved[1:2] == [target] and moved.count(target) == 1:
            raise KeyboardInterrupt
        move(source, target)

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_shards(bundle(*arranging()), tmp_path / "resumed/a", Flat())
    assert not (tmp_path / "resumed/a.meta/manifest.json").exists()
    write_shards(bundle(*arranging()), tmp_path / "resumed/a", Flat())
    assert moved.count(moved[0]) == 1
    assert write_shards(bundle(*arranging()), tmp_path / "resumed/a", Flat()).seconds is None
    monkeypatch.setattr(os, "replace", move)
    write_shards(bundle(*arranging()), tmp_path / "whole/a", Flat())
    assert files_in(tmp_path / "resumed") == files_in(tmp_path / "whole")
    assert "checksums" in verify(tmp_path / "resumed/a").passed


@pytest.mark.parametrize(
    ("extension", "message"), [(".ids", "document 0: its ids have changed"), (".ends", "checksum")]
)
def test_verify_finds_damage(tmp_path, bundle, extension, message):
    path = Path(write_shards(bundle(), tmp_path / "a", Flat()).paths[0] + extension)
    data = path.read_bytes()
    path.write_bytes(bytes([data[0] ^ 1]) + data[1:])
    with pytest.raises(DataBundleError, match=message):
        verify(tmp_path / "a")


def test_another_format_is_another_run_and_replaces_all_its_files(tmp_path, bundle):
    write_megatron(bundle(), tmp_path / "out/a")
    with pytest.raises(DataBundleError, match='format: was "megatron", is now "flat"'):
        write_shards(bundle(), tmp_path / "out/a", Flat())
    write_shards(bundle(), tmp_path / "out/a", Flat(), overwrite=True)
    assert sorted(files_in(tmp_path / "out")) == ["a_text_document.ends", "a_text_document.ids"]
    assert not (tmp_path / "out/a.meta/neox.yml").exists()
    with pytest.raises(DataBundleError, match="needs Megatron's pairs"):
        merge([tmp_path / "out/a"], tmp_path / "merged")


def test_an_unknown_format_is_refused(tmp_path, bundle):
    manifest = write_shards(bundle(), tmp_path / "a", Flat()).manifest
    manifest["run"]["format"] = "later"
    (tmp_path / "a.meta/manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(DataBundleError, match="'later', from a newer databundle"):
        verify(tmp_path / "a")
