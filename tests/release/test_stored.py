"""What a release stored opens whole, and its runs are still the same runs."""

import json
import sys
import zipfile
from pathlib import Path

import pytest

from databundle import DataBundle, IndexedDataset, write_megatron
from databundle.loaders import load
from databundle.pipes import AppendEOD, Tokenize

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The runs name their input through /proc.")
REPEATABLE = ["plain", "padded", "arranged", "two_keys", "dealt", "arranged_first", "words"]
UNDESCRIBED = ["shuffled_first", "dealt_and_split"]


@pytest.fixture(autouse=True)
def stored(recorder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATABUNDLE_BATCH_BYTES", recorder.BATCH_BYTES)
    zipfile.ZipFile(Path(__file__).with_name("1487bea.zip")).extractall()
    recorder.write_corpus()


def manifest(name):
    return json.loads(Path(name, "a.meta/manifest.json").read_text())


@pytest.mark.parametrize("name", REPEATABLE)
def test_a_finished_run_is_recognised_and_verified(recorder, cli, name):
    written = [path.stat().st_mtime_ns for path in sorted(Path(name).glob("*.bin"))]
    recorder.RUNS[name](name)
    assert [path.stat().st_mtime_ns for path in sorted(Path(name).glob("*.bin"))] == written != []
    assert cli("verify", f"{name}/a", "--source").out.count("ok  ") >= 5


@pytest.mark.parametrize("name", REPEATABLE + UNDESCRIBED)
def test_the_same_program_writes_the_same(recorder, pairs_in, name):
    recorder.RUNS[name]("again")
    assert pairs_in("again") == pairs_in(name) != {}
    assert manifest("again")["counts"] == manifest(name)["counts"]


@pytest.mark.parametrize("name", UNDESCRIBED)
def test_a_run_that_could_not_be_described_may_be_run_again(recorder, pairs_in, name):
    before = pairs_in(name)
    recorder.RUNS[name](name)
    assert pairs_in(name) == before


@pytest.mark.parametrize("name", ["plain", "arranged", "arranged_first"])
def test_an_interrupted_run_carries_on(recorder, pairs_in, caplog, name):
    caplog.set_level("INFO", "databundle")
    recorder.RUNS[name](f"{name}_interrupted")
    assert "Resuming" in caplog.text
    assert pairs_in(f"{name}_interrupted") == pairs_in(name) != {}
    assert manifest(f"{name}_interrupted")["counts"] == manifest(name)["counts"]


@pytest.mark.parametrize("folder", ["shifted_keys", "shifted_keys_interrupted"])
def test_keys_that_were_shifted_against_each_other_are_written_again(recorder, folder):
    recorder.RUNS["shifted_keys"](folder)
    texts, titles = (IndexedDataset(f"{folder}/a_{key}_document") for key in ("text", "title"))
    assert len(texts) == len(titles) == 259
    assert (texts[5].tolist(), titles[5].tolist()) == ([256], [*b"Empty", 256])


def test_a_saved_bundle(recorder):
    saved, made = DataBundle.load("bundle"), recorder.saved_bundle()
    assert list(saved) == ["train", "valid"]
    assert [list(map(dict, saved[name])) for name in saved] == [list(map(dict, made[name])) for name in made]
    assert saved.get_vocab("words").word2idx == made.get_vocab("words").word2idx
    assert saved["valid"].collator([{"input_ids": [1]}, {"input_ids": [1, 2]}])["input_ids"][0].tolist() == [1, 257]
    train = AppendEOD().process(saved.delete_dataset("valid"))
    assert all(ids[-1] == 256 for ids in IndexedDataset(write_megatron(train, "out").paths[0]))


@pytest.mark.parametrize("name", ["plain", "arranged", "two_keys"])
def test_a_finished_run_grows(recorder, cli, pairs_in, name):
    before, old = manifest(name), pairs_in(name)
    Path("more.jsonl").write_text('{"text": "new", "title": "T", "id": "x"}\n{"text": "", "title": "", "id": ""}\n')
    flags = {
        "arranged": "--split 8,1,1 --shuffle --pack best-fit --seq-length 32 --shard-size 4k",
        "two_keys": "--json-keys title id --split 3,1",
    }
    command = f"preprocess --input more.jsonl {recorder.CORPUS} --tokenizer byte --on-error skip {flags.get(name, '')}"
    assert cli(*command.split(), "--output-prefix", f"{name}/a", "--incremental").status == 0
    assert old.items() < pairs_in(name).items()
    for key, counts in manifest(name)["counts"].items():
        assert counts["written"] == before["counts"][key]["written"] + 1
    assert cli("verify", f"{name}/a", "--source").status == 0


def test_labels_that_were_not_known_to_follow_the_ids_may_be_written_again(corpus, tmp_path):
    def run():
        bundle = Tokenize("byte").process(load(path)).apply_field(list, "input_ids", "labels")
        return write_megatron(bundle, tmp_path / "a", fields=["input_ids", "labels"]).manifest

    path = corpus(["one", "three"])[0]
    released = run()
    del released["run_version"], released["run"]["keys"]["labels"]["follows"]
    (tmp_path / "a.meta/manifest.json").write_text(json.dumps(released))
    assert run()["run"]["keys"]["labels"]["follows"] == "input_ids"
