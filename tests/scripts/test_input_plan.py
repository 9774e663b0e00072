import json
from pathlib import Path

import pytest

from databundle import DataBundle, DataSet
from databundle.loaders import load
from databundle.pipes import AppendEOD, Tokenize, Truncate
from databundle.recipe.partition import LeftOut, Origin
from databundle.store.left_out import list_left_out

BYTE = ("--tokenizer", "byte")


@pytest.fixture
def folder(tmp_path, corpus):
    (tmp_path / "in").mkdir()
    corpus(["red \x1b[31m\u202e", "x" * 5000, "third", "fourth"], "in/train.jsonl")
    corpus(["held"], "in/test.jsonl")
    (tmp_path / "in/<b>.png").write_bytes(b"\x89PNG")
    return tmp_path / "in"


def test_a_dry_run_shows_the_start_and_writes_nothing(cli, folder, tmp_path):
    before = set(tmp_path.rglob("*"))
    status, out, _ = cli("preprocess", "--input", folder, "--dry-run", "--output-prefix", "out/a")
    assert status == 0
    assert set(tmp_path.rglob("*")) == before
    for shown in (
        "train: 1 file, 5.08 kB, JSON Lines",
        "test.jsonl, line 1",
        "'held'",
        r"red \x1b[31m\u202e",
        "third",
        "<b>.png",
    ):
        assert shown in out
    assert "fourth" not in out
    assert len(out) < 2000


def test_a_dry_run_reads_only_the_start(cli, corpus, small_batches):
    path, _ = corpus(300)
    path.write_text(path.read_text() + "{broken\n")
    assert cli("preprocess", "--input", path, "--dry-run").status == 0
    status, _, err = cli("preprocess", "--input", path, "--dry-run", "--json-keys", "body")
    assert status == 1
    assert "line 1" in err


def test_files_left_out_are_told_of_and_are_no_part_of_the_run(cli, folder):
    command = ("preprocess", "--input", folder, *BYTE, "--output-prefix", "out/a")
    _, out, err = cli(*command)
    assert "Reading test: 1 file, 17 B, " in err
    assert f"Left out       {folder}/<b>.png (" in out
    assert json.loads(Path("out/a.meta/manifest.json").read_text())["left_out"]["count"] == 1
    assert cli("report", "out/a").status == 0
    assert "&lt;b&gt;.png" in Path("out/a.meta/report.html").read_text()
    (folder / "<b>.png").unlink()
    assert cli(*command).status == 0
    assert "Left out" not in cli(*command, "--overwrite").out
    assert "left_out" not in json.loads(Path("out/a.meta/manifest.json").read_text())


def test_the_list_is_bounded_and_has_the_rare_reason():
    files = (*(LeftOut(f"{n}.png", "binary") for n in range(5000)), LeftOut("z", "a copy"))
    listed = list_left_out([Origin(left_out=files)] * 2)
    assert (listed["count"], listed["reasons"]) == (5001, {"binary": 5000, "a copy": 1})
    assert len(listed["files"]) == 1000
    assert listed["files"][1]["name"] == "z"


@pytest.mark.parametrize(
    ("saved", "flags"),
    [
        (lambda bundle: bundle, BYTE),
        (lambda bundle: DataBundle(datasets={"train": DataSet({"text": list(bundle["train"]["text"])})}), BYTE),
        (lambda bundle: (Tokenize("byte") | Truncate(3)).process(bundle), BYTE),
        (lambda bundle: (Tokenize("byte") | AppendEOD()).process(bundle), ()),
        (lambda bundle: Tokenize("byte").process(bundle), ("--json-keys", "input_ids", "--append-eod")),
        (lambda bundle: Tokenize("byte").process(bundle).rename_field("input_ids", "ids"), ("--append-eod",)),
    ],
)
@pytest.mark.parametrize("arranging", [(), ("--shuffle", "--max-length", 40)])
def test_a_saved_bundle_gives_what_its_source_does(cli, corpus, pairs_in, small_batches, saved, flags, arranging):
    path, _ = corpus(25)
    direct = cli("preprocess", "--input", path, *BYTE, *arranging, "--output-prefix", "direct/a")
    saved(load(path)).save("saved")
    path.unlink()
    command = ("preprocess", "--input", "saved", *flags, *arranging, "--output-prefix", "out/a")
    assert cli(*command, "--dry-run").status == 0
    status, out, err = cli(*command)
    assert status == 0, err
    assert pairs_in("out") == pairs_in("direct")
    assert next(line for line in direct.out.splitlines() if line.startswith("Dropped")) in out
    assert cli("verify", "out/a", "--source").status == 0
    assert "Time" not in cli(*command).out


def test_a_run_on_a_saved_bundle_resumes(cli, corpus, pairs_in, small_batches, monkeypatch):
    from databundle.recipe.partition import HeldChunk

    load(corpus(600)[0]).save("saved")
    command = ("preprocess", "--input", "saved", *BYTE, "--workers", 1, "--output-prefix")
    read, starts, stop = HeldChunk.read, [], [400]

    def watched(chunk):
        if stop and chunk.first_row > stop[0]:
            raise KeyboardInterrupt
        starts.append(chunk.first_row)
        return read(chunk)

    monkeypatch.setattr(HeldChunk, "read", watched)
    assert cli(*command, "out/a").status == 130
    stop.clear()
    starts.clear()
    assert cli(*command, "out/a").status == 0
    assert not any(50 < start < 200 for start in starts)
    monkeypatch.delenv("DATABUNDLE_BATCH_BYTES")
    assert cli(*command, "whole/a").status == 0
    assert pairs_in("out") == pairs_in("whole")
    load(corpus(5)[0]).save("saved")
    assert "gone" in cli(*command, "out/a").err


def test_a_saved_bundle_is_read_alone(cli, corpus):
    load(corpus(3)[0]).save("all/saved")
    assert "is a saved bundle" in cli("preprocess", "--input", "all", *BYTE).err
    assert "fields are ['text']" in cli("preprocess", "--input", "all/saved", "--json-keys", "body", *BYTE).err
