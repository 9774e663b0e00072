"""A large input is written by forked workers. Here every input counts as large."""

import gzip
import json
import os
import signal
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import multiprocess
import psutil
import pytest

from databundle import DataBundleError, verify, write, write_megatron
from databundle.base.errors import WorkerDiedError
from databundle.execution import choice
from databundle.loaders import load, partitions
from databundle.pipes import AppendEOD, FixText, Pack, Shard, Shuffle, Split, Tokenize
from databundle.recipe.recipe import recipe_of, set_recipe
from databundle.recipe.steps import Stage
from databundle.run import writing

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="other systems stay on threads"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]
PRELUDE = """
import sys
from databundle import write_megatron
from databundle.execution import choice
from databundle.loaders import load
from databundle.pipes import Tokenize
choice._LEAST_BYTES_TO_FORK = 0
"""


@pytest.fixture(autouse=True)
def forking(monkeypatch, small_batches):
    monkeypatch.setattr(choice, "_LEAST_BYTES_TO_FORK", 0)


class Witness(Stage):
    """Counts the rows that reach it outside the process that made it. It may die at a given line."""

    def __init__(self, fatal_line=None):
        self.home, self.fatal_line = os.getpid(), fatal_line

    def __call__(self, batch):
        away = os.getpid() != self.home
        if away and self.fatal_line in [int(text.split()[0]) for text in batch["text"].to_pylist()]:
            os.kill(os.getpid(), signal.SIGKILL)
        return batch.counted("in a child", len(batch) * away)

    def describe(self):
        return {"pipe": "Witness"}


def watched(path, tokenizer="byte", fatal_line=None, **options):
    bundle = (FixText() | Tokenize(tokenizer) | AppendEOD()).process(load(path, **options))
    set_recipe(bundle["train"], recipe_of(bundle["train"]).then(Witness(fatal_line)))
    return bundle


def in_children(written):
    return written.manifest["counts"]["text"]["other"].pop("in a child", 0)


@pytest.mark.parametrize(("tokenizer", "pipes"), [("20B", ()), ("byte", (Split((8, 1, 1)), Shuffle()))])
def test_children_write_what_one_process_does(tmp_path, corpus, pairs_in, tokenizer, pipes):
    texts = [f"{n} schÃ¶n   e\u0301\v x\u088f's" for n in range(300)]
    texts[100] = "100 " + "a huge document  " * 500
    path = corpus(texts)[0]
    path.write_text(path.read_text().replace('{"text": "250 ', "{oops"))
    written = {}
    for workers in (1, 2):
        bundle = watched(path, tokenizer, on_error="skip")
        for pipe in pipes:
            pipe.process(bundle)
        written[workers] = write_megatron(bundle, tmp_path / f"{workers}/a", num_proc=workers)
    assert in_children(written[1]) == 0
    assert 280 < in_children(written[2]) < 299  # The huge document stays, so that all cores can share it.
    assert pairs_in(tmp_path / "1") == pairs_in(tmp_path / "2") != {}
    for section in ("counts", "pairs"):
        assert written[1].manifest[section] == written[2].manifest[section]
    assert json.loads((tmp_path / "2/a.meta/bad_records.jsonl").read_text())["line"] == 251


@pytest.fixture
def zipped(corpus, tmp_path):
    """Compressed files that are a partition each, so that several lanes read them at once."""
    for number in range(6):
        path = corpus(30, f"{number}.jsonl")[0]
        (tmp_path / f"{number}.jsonl.gz").write_bytes(gzip.compress(path.read_bytes(), compresslevel=0))
    return sorted(tmp_path.glob("*.gz"))


@pytest.mark.parametrize(
    "pipes", [(), pytest.param((Shuffle(),), marks=pytest.mark.slow), (Split((8, 1, 1)), Pack(32), Shard("20k"))]
)
def test_several_lanes_write_what_one_process_does(tmp_path, zipped, pairs_in, monkeypatch, pipes):
    openers, real = tmp_path / "openers", partitions.open_file

    def open_file(*arguments, **options):
        with openers.open("a") as file:
            print(os.getpid(), file=file)
        return real(*arguments, **options)

    written = {}
    for workers in (1, 8):
        bundle = watched(zipped)
        for pipe in pipes:
            pipe.process(bundle)
        written[workers] = write_megatron(bundle, tmp_path / f"{workers}/a", num_proc=workers)
        monkeypatch.setattr(partitions, "open_file", open_file)
    readers = set(map(int, openers.read_text().split()))
    assert len(readers) > 1 and os.getpid() not in readers
    assert pairs_in(tmp_path / "1") == pairs_in(tmp_path / "8") != {}
    assert written[1].manifest["pairs"] == written[8].manifest["pairs"]


def test_several_lanes_leave_no_second_copy_of_a_plain_run(tmp_path, zipped, monkeypatch):
    real, sizes = writing.publish, []

    def publish(*arguments):
        sizes.extend(path.stat().st_size for path in tmp_path.rglob("*.tokens"))
        real(*arguments)

    monkeypatch.setattr(writing, "publish", publish)
    write_megatron(watched(zipped), tmp_path / "a", num_proc=8)
    assert sizes == [(tmp_path / "a_text_document.bin").stat().st_size]


def test_several_lanes_leave_room_for_a_header(tmp_path, zipped):
    pair = write_megatron(watched(zipped), tmp_path / "pair", num_proc=1).paths[0]
    shard = write(watched(zipped), tmp_path / "a", "llmc", num_proc=8).paths[0]
    assert Path(shard + ".bin").read_bytes()[1024:] == Path(pair + ".bin").read_bytes()
    assert "checksums" in verify(tmp_path / "a").passed


@pytest.mark.parametrize(("step", "again"), [pytest.param(3, 8, marks=pytest.mark.slow), (16, 1), (30, 8)])
def test_lanes_that_are_stopped_resume_with_any_number_of_workers(tmp_path, zipped, pairs_in, monkeypatch, step, again):
    real, steps = os.replace, count()

    def replace(source, target):
        if target.endswith(".part") and next(steps) == step:
            raise KeyboardInterrupt
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        write_megatron(watched(zipped), tmp_path / "run/a", num_proc=8)
    write_megatron(watched(zipped), tmp_path / "run/a", num_proc=again)
    monkeypatch.setattr(os, "replace", real)
    monkeypatch.delenv("DATABUNDLE_BATCH_BYTES")
    write_megatron(watched(zipped), tmp_path / "whole/a", num_proc=1)
    assert pairs_in(tmp_path / "run") == pairs_in(tmp_path / "whole") != {}


def test_the_error_of_one_lane_is_not_hidden_by_the_end_of_the_others(tmp_path, zipped):
    zipped[3].write_bytes(gzip.compress(gzip.decompress(zipped[3].read_bytes()) + b"{oops\n"))
    with pytest.raises(DataBundleError, match=r"3.jsonl.gz, line 31: Bad JSON"):
        write_megatron(watched(zipped), tmp_path / "a", num_proc=8)
    with pytest.raises(WorkerDiedError):
        write_megatron(watched(zipped[:3], fatal_line=20), tmp_path / "b", num_proc=8)


def test_a_child_names_the_true_line_of_a_bad_record(tmp_path, corpus):
    path = corpus(400)[0]
    path.write_text(path.read_text().replace('{"text": "390 ', "{oops"))
    with pytest.raises(DataBundleError, match=r"corpus.jsonl, line 391: Bad JSON") as failure:
        write_megatron(watched(path), tmp_path / "a", num_proc=2)
    assert "In the worker" in failure.value.__notes__[0]


def test_a_killed_child_stops_the_run_and_it_resumes(tmp_path, corpus, pairs_in, caplog, monkeypatch):
    path = corpus(400)[0]
    with pytest.raises(WorkerDiedError):
        write_megatron(watched(path, fatal_line=300), tmp_path / "run/a", num_proc=2)
    assert pairs_in(tmp_path / "run") == {}
    with caplog.at_level("INFO"):
        write_megatron(watched(path), tmp_path / "run/a", num_proc=2)
    assert "Resuming" in caplog.text
    monkeypatch.delenv("DATABUNDLE_BATCH_BYTES")
    write_megatron(watched(path), tmp_path / "whole/a", num_proc=1)
    assert pairs_in(tmp_path / "run") == pairs_in(tmp_path / "whole") != {}


def test_a_users_function_keeps_its_side_effects(tmp_path, corpus):
    path, texts = corpus()
    seen, bundle = [], watched(path)
    bundle.apply_field(seen.append, "text", "nothing", lazy=True)
    assert in_children(write_megatron(bundle, tmp_path / "a", num_proc=2)) == 0
    assert set(seen) == set(texts)


def test_a_worker_of_a_pool_may_write(tmp_path, corpus):
    path = corpus()[0]
    with multiprocess.get_context("fork").Pool(1) as pool:
        assert pool.apply(lambda: in_children(write_megatron(watched(path), tmp_path / "a", num_proc=2))) == 0


def test_children_do_not_wait_for_the_thread_pool_of_tokenizers(tmp_path, corpus):
    program = """
bundle = Tokenize("gpt2", engine="reference").process(load(sys.argv[1]))
choice._LEAST_BYTES_TO_FORK = 1 << 40
write_megatron(bundle, sys.argv[2] + "/threads", num_proc=2)
choice._LEAST_BYTES_TO_FORK = 0
write_megatron(bundle, sys.argv[2] + "/children", num_proc=2)
"""
    command = [sys.executable, "-c", PRELUDE + program, corpus(100)[0], tmp_path]
    subprocess.run(command, env=os.environ | {"TOKENIZERS_PARALLELISM": "true"}, check=True, timeout=60)
    threads, children = ((tmp_path / f"{name}_text_document.bin").read_bytes() for name in ("threads", "children"))
    assert threads == children


def test_no_child_outlives_a_killed_run(tmp_path, corpus):
    program = "write_megatron(Tokenize('byte').process(load(sys.argv[1])), sys.argv[2], num_proc=2)"
    run = psutil.Popen([sys.executable, "-c", PRELUDE + program, corpus(5000)[0], tmp_path / "a"])
    while run.poll() is None and not any(tmp_path.glob("a.meta/work/*/0/*.part")):
        time.sleep(0.002)
    children = run.children()
    run.kill()
    run.wait()
    assert len(children) == 4  # Two workers, a reader and a porter.
    deadline = time.monotonic() + 30
    while any(map(is_alive, children)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
