import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from databundle import IndexedDataset

ROOT = Path(__file__).parents[2]
TEXT = "中国\ngood job一个人去哪里"
IDS = [13609, 23197, 187, 12311, 2628, 27896, 13484, 44781, 20833, 105, 42013]


def test_the_main_job_from_the_script(tmp_path):
    with zipfile.ZipFile(tmp_path / "enwik8.zip", "w") as archive:
        archive.writestr("enwik8", TEXT)
    command = [sys.executable, ROOT / "scripts/preprocess.py", "--input", "enwik8.zip", "--tokenizer", "20B"]
    summary = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert np.fromfile(tmp_path / "enwik8_text_document.bin", "<u2").tolist() == [*IDS, 0]
    for line in ("Documents      1", "Tokens         12", "Bytes a token  2.75", "Dropped        nothing", "gigatoken"):
        assert line in summary
    assert summary.endswith(f"--data-path {tmp_path}/enwik8_text_document --split 100,0,0 --eval-iters 0\n")


def test_help_imports_nothing_heavy():
    code = "import sys; from databundle.scripts.main import parse; parse(['preprocess']); print(*sys.modules)"
    imported = set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split())
    assert "argparse" in imported
    assert not imported & {"datasets", "transformers", "pandas", "gigatoken", "ftfy", "torch", "tokenizers"}


def test_several_keys_give_a_pair_each_with_its_own_counts(cli):
    Path("in.jsonl").write_text('{"q": "a", "r": {"s": ""}}\n{"q": "b", "r": {"s": "c"}}\n')
    assert cli("preprocess", "--input", "in.jsonl", "--tokenizer", "byte", "--json-keys", "q", "r.s").status == 0
    assert [[ids[0] for ids in IndexedDataset(f"in_{key}_document")] for key in ("q", "r.s")] == [[97, 98], [256, 99]]
    counts = json.loads(Path("in.meta/manifest.json").read_text())["counts"]
    assert (counts["q"]["dropped"], counts["r.s"]["dropped"]) == ({}, {})
    assert cli("verify", "in", "--source").status == 0


def test_a_second_run_on_a_folder_that_holds_its_output_does_nothing(cli, corpus):
    corpus(5)
    command = ["preprocess", "--input", ".", "--tokenizer", "byte", "--output-prefix", "out"]
    assert cli(*command).status == 0
    assert "nothing to do" in cli(*command).err


def test_the_summary_tells_of_truncation_and_keeps_the_true_rate(cli, corpus):
    path = corpus(["a" * 999, "b" * 999])[0]
    summary = cli("preprocess", "--input", path, "--tokenizer", "byte", "--max-length", 10).out
    assert "Bytes a token  1.00" in summary and "Dropped        1,980 tokens removed by truncation" in summary


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shufle", "Did you mean --shuffle?"),
        ("--output-prefix corpus.jsonl/a", "corpus.jsonl is a file, where a folder is needed"),
        ("--json-keys body --on-error skip", "the keys found are: 'text'"),
    ],
)
def test_slips_are_explained(cli, corpus, flags, message):
    assert message in cli("preprocess", "--input", corpus(3)[0], "--tokenizer", "byte", *flags.split()).err


def test_special_strings_are_warned_of(cli, corpus):
    command = ["preprocess", "--input", corpus(["a <|endoftext|> b"])[0], "--tokenizer", "gpt2", "--overwrite"]
    assert "--special-strings text" in cli(*command).err
    assert "--special-strings text" not in cli(*command, "--special-strings", "text").err


@pytest.mark.parametrize(
    ("name", "content", "messages"),
    [
        ("missing.jsonl", None, ["missing.jsonl"]),
        ("a.docx", b"x", ["a.docx", "--format"]),
        ("a.zip", b"PK\x03\x04 broken", ["a.zip"]),
        ("a.jsonl", b'{"text": "a"}\n{oops\n', ["a.jsonl, line 2"]),
        ("a.jsonl", b'{"body": "a"}\n', ["a.jsonl, line 1", "body"]),
        ("a.txt", b"fine\n\xff", ["a.txt", "line 2", "--encoding"]),
        ("a.jsonl", b'{"text": ""}\n', ["No documents"]),
        ("a.jsonl", b"", ["No documents"]),
    ],
)
def test_bad_input_gives_one_message_and_no_files(cli, tmp_path, name, content, messages):
    if content is not None:
        Path(name).write_bytes(content)
    outcome = cli("preprocess", "--input", name, "--tokenizer", "byte")
    assert outcome.status != 0 and outcome.out == "" and outcome.err.count("error: ") == 1
    assert all(message in outcome.err for message in messages), outcome.err
    assert [path.name for path in tmp_path.iterdir()] == [name] * (content is not None)


@pytest.mark.parametrize(
    "flags",
    [
        "--pack concat",
        "--seq-length 8",
        "--pack concat --seq-length 0",
        "--pack concat --seq-length 8 --pad 8",
        "--seed 1",
        "--split 1",
        "--split a,b",
        "--shard-size 0",
        "--rank 0",
        "--world-size 2",
        "--rank 2 --world-size 2",
        "--rank 0 --world-size 2 --executor ray",
        "--ray-address 127.0.0.1:1",
        "--workers -1",
        "--output-prefix folder/",
    ],
)
def test_contradictions_are_refused_before_any_work(cli, corpus, tmp_path, flags):
    outcome = cli("preprocess", "--input", corpus(3)[0], "--tokenizer", "byte", *flags.split())
    assert outcome.status == 2 and "error: " in outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["corpus.jsonl"]
