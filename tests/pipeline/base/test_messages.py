"""Messages suit their reader: flags for the command, arguments for Python, and no traceback."""

import ast
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import databundle
from databundle import DataBundleError, DataSet, write_megatron, write_report
from databundle.base.errors import InputError, UsageError
from databundle.base.terminal import log
from databundle.loaders import load
from databundle.pipes import Pad, Tokenize

ROOT = Path(__file__).parents[3]
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z_-]*")
NO_MESSAGES = {"flags.py", "markup.py", "megatron_settings.py"}  # The table, CSS, and files for trainers.
TRAINERS_FLAGS = {"--data-path", "--per-split-data-args-path", "--full-validation", "--reset-position-ids"}
TRAINERS_FLAGS |= {"--reset-attention-mask", "--dataloader-inter-document-masking"}
TRAINERS_FLAGS |= {"--dataset", "--input_bin", "--input_val_bin"}


def texts_in(node):
    """Every string but docstrings, with a stand-in for whatever is filled in."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(
            part.value if isinstance(part, ast.Constant) else "'x'" if part.conversion == ord("r") else "x"
            for part in node.values
        )
        for part in node.values:
            yield from () if isinstance(part, ast.Constant) else texts_in(part)
    elif isinstance(node, ast.Constant):
        yield from [node.value] * isinstance(node.value, str)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from texts_in(child)


def test_every_flag_in_a_message_has_a_python_spelling():
    files = [path for folder in ("pipeline", "loaders", "pipes") for path in (ROOT / folder).rglob("*.py")]
    texts = [(p.name, text) for p in files if p.name not in NO_MESSAGES for text in texts_in(ast.parse(p.read_text()))]
    assert sum(bool(FLAG.search(text)) for _, text in texts) > 50
    left = {(name, flag) for name, text in texts for flag in FLAG.findall(re.sub("`.*?`", "", str(UsageError(text))))}
    assert {pair for pair in left if pair[1] not in TRAINERS_FLAGS} == set(), "Add them to flags.IN_PYTHON."


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("--max-errors needs --on-error skip.", 'max_errors needs on_error="skip".'),
        ("Did you mean --json-keys 'a --seed b'?", "Did you mean json_keys='a --seed b'?"),
        ("Give a run's --seed (see --format): it's --workers 1.", "Give a run's seed (see format): it's num_proc=1."),
        (
            "/a --seed 3/b --rank.txt, line 2: pass --overwrite.",
            "/a --seed 3/b --rank.txt, line 2: pass overwrite=True.",
        ),
        ('Near "it\'s --seed 3", a--seed, --seed.txt, --seeds and `ray --seed`.', None),
    ],
)
def test_only_our_own_flags_are_respelled(written, read):
    error = pickle.loads(pickle.dumps(InputError(written)))
    assert str(error) == str(InputError(f"{error}")) == (read or written)


def test_a_log_message_is_respelled_but_not_its_arguments(caplog):
    log.warning("Skipped (see --format): %s", "--format")
    assert caplog.messages == ["Skipped (see format): --format"]


@pytest.mark.parametrize("workers", [1, 2])
def test_one_fault_names_flags_in_the_command_and_arguments_in_python(cli, corpus, small_batches, monkeypatch, workers):
    monkeypatch.setattr("databundle.execution.choice._LEAST_BYTES_TO_FORK", 0)
    path = corpus(name="my --seed 1.jsonl")[0]
    printed = cli("preprocess", "--input", path, "--tokenizer", "byte", "--pad", 2, "--workers", workers).err
    assert f"{path}, line 1: " in printed and "--max-length" in printed
    with pytest.raises(DataBundleError) as caught:
        write_megatron((Tokenize("byte") | Pad(2)).process(load(path)), "a", num_proc=workers)
    place, _, message = str(caught.value).partition(": ")
    assert place == f"{path}, line 1" and "Truncate" in message and "--" not in message


@pytest.mark.parametrize("folder", ["file", "file/cache"])
def test_a_cache_folder_that_cannot_be_made_names_its_variable(tmp_path, monkeypatch, small_batches, folder):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DATABUNDLE_CACHE", str(tmp_path / folder))
    with pytest.raises(DataBundleError, match=f"{folder} as the cache folder.*DATABUNDLE_CACHE"):
        DataSet({"n": range(500)}).apply_field(str, "n", "text")


INTERRUPTED = """
import os, runpy, signal, sys

class CtrlC:
    def find_spec(self, name, *_):
        if name == sys.argv[1]:
            os.kill(os.getpid(), signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, CtrlC())
runpy.run_path(sys.argv.pop(), run_name="__main__")
"""


@pytest.mark.parametrize("program", [Path(sys.executable).with_name("databundle"), ROOT / "scripts/preprocess.py"])
@pytest.mark.parametrize(("module", "printed"), [("argparse", ""), ("numpy", "error: Interrupted.\n")])
def test_ctrl_c_during_imports_prints_no_traceback(program, module, printed):
    ended = subprocess.run([sys.executable, "-c", INTERRUPTED, module, program], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (130, printed)


def test_the_package_offers_all_its_names():
    assert [getattr(databundle, name).__name__ for name in databundle.__all__] == databundle.__all__
    assert set(databundle.__all__) <= set(dir(databundle)) and not hasattr(databundle, "nothing")


def test_one_of_anything_is_singular(tmp_path, corpus, caplog):
    bundle = load(corpus(["a"])[0])
    texts = [repr(databundle.compare(bundle, "byte"))]
    write_megatron(Tokenize("byte").process(bundle), tmp_path / "a")
    texts.append(re.sub("<[^>]*>", " ", Path(write_report(tmp_path / "a")).read_text()))
    caplog.clear()
    (dataset := DataSet({"a": ["=1"]})).to_csv(os.path.join(tmp_path, "a.csv"))
    for mistake in (lambda: dataset[1], lambda: dataset.add_field("b", [])):
        with pytest.raises(DataBundleError) as caught:
            mistake()
        texts.append(str(caught.value))
    assert (
        re.findall(
            r"(?<![\d.,])1 {1,2}(?:document|token|byte|row|cell|shard|id)s\b", "\n".join(texts + caplog.messages)
        )
        == []
    )


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_mistyped_column_gets_advice_about_columns(tmp_path, name):
    frame = DataSet({"text": ["a"], "label": [1]}).to_pandas()
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    with pytest.raises(InputError, match="Did you mean columns='label'"):
        list(load(tmp_path / name, columns="labels")["train"])
