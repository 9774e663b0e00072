import contextlib
import errno
import gzip
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from itertools import count

import pytest

from databundle import (
    DataBundle,
    DataBundleError,
    DataSet,
    IndexedDataset,
    load_tokenizer,
    merge,
    verify,
    write_megatron,
)
from databundle.loaders import load
from databundle.pipes import AppendEOD, Pack, Pad, Shard, Shuffle, Split, Tokenize
from databundle.recipe.recipe import recipe_of, set_recipe
from databundle.recipe.steps import Stage
from databundle.store.lease import lease
from databundle.tokenizers import Tokenizer

pytestmark = pytest.mark.usefixtures("small_batches")


def tokenized(path, *more):
    bundle = (Tokenize("byte") | AppendEOD()).process(load(path))
    for pipe in more:
        pipe.process(bundle)
    return bundle


@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("pipes", [(), (Shuffle(), Shard(2500))], ids=["plain", "assembled"])
def test_a_stop_at_every_step_of_a_replacement_is_safe(tmp_path, corpus, pairs_in, dies_at_step, pipes, stride):
    old, new = corpus(36, "old.jsonl")[0], corpus(16, "new.jsonl")[0]
    write_megatron(tokenized(old, *pipes), tmp_path / "before/a")
    write_megatron(tokenized(new, *pipes), tmp_path / "after/a")
    before, after, folder = pairs_in(tmp_path / "before"), pairs_in(tmp_path / "after"), tmp_path / "run"
    for step in count(0, stride):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(tmp_path / "before", folder)
        if not dies_at_step(
            step, lambda: write_megatron(tokenized(new, *pipes), folder / "a", overwrite=True, num_proc=1)
        ):
            break
        shown = pairs_in(folder)
        paired = {name: data for name, data in shown.items() if name[:-4] + ".idx" in shown}
        assert paired.items() <= before.items() or paired.items() <= after.items()
        assert all(name[:-4] + ".bin" in shown for name in paired)
        if shown != before and shown != after:
            assert (folder / "a.meta/commit.json").exists()
        if (folder / "a.meta/manifest.json").exists():
            verify(folder / "a")
        try:
            write_megatron(tokenized(new, *pipes), folder / "a")
        except DataBundleError:  # Stopped before its first checkpoint, the replacement must be asked for again.
            assert shown == before
            write_megatron(tokenized(new, *pipes), folder / "a", overwrite=True)
        assert pairs_in(folder) == after
        assert not (folder / "a.meta/work").exists()
    assert step > 25


class Tripwire(Stage):
    """Counts the rows that it sees, and fails after some."""

    def __init__(self, limit=None, error=KeyboardInterrupt):
        self.limit, self.error, self.rows = limit, error, 0

    def __call__(self, batch):
        if self.limit is not None and self.rows >= self.limit:
            raise self.error
        self.rows += len(batch)
        return batch

    def describe(self):
        return {"pipe": "Tripwire"}

    def process(self, bundle):
        set_recipe(bundle["train"], recipe_of(bundle["train"]).then(self))


ARRANGED = (Split((8, 1, 1)), Shuffle(), Pack(32, "best-fit"), Shard("9k"))


@pytest.mark.parametrize(
    ("compressed", "pipes"),
    [
        (True, ()),
        (False, ARRANGED),
        pytest.param(False, (), marks=pytest.mark.slow),
        pytest.param(True, ARRANGED, marks=pytest.mark.slow),
    ],
)
def test_resuming_within_a_file_repeats_little_and_changes_nothing(tmp_path, corpus, pairs_in, compressed, pipes):
    path = corpus(600)[0]
    if compressed:
        (zipped := path.with_suffix(".jsonl.gz")).write_bytes(gzip.compress(path.read_bytes()))
        path = zipped
    whole = write_megatron(tokenized(path, Tripwire(), *pipes), tmp_path / "whole/a")
    with pytest.raises(KeyboardInterrupt):
        write_megatron(tokenized(path, Tripwire(480), *pipes), tmp_path / "run/a", num_proc=1)
    assert pairs_in(tmp_path / "run") == {}
    resumed = write_megatron(tokenized(path, seen := Tripwire(), *pipes), tmp_path / "run/a", num_proc=2)
    assert 100 < seen.rows < 160
    assert resumed.manifest == whole.manifest
    assert pairs_in(tmp_path / "run") == pairs_in(tmp_path / "whole")


@pytest.mark.parametrize("finished", [False, True])
def test_a_changed_run_is_refused_with_the_difference(tmp_path, corpus, finished):
    path, prefix = corpus()[0], tmp_path / "a"
    try:
        write_megatron(tokenized(path, Tripwire(None if finished else 250)), prefix, num_proc=1)
    except KeyboardInterrupt:
        assert not finished
    with pytest.raises(DataBundleError, match=r"(?s)shuffle_seed: was null, is now 7.*overwrite=True"):
        write_megatron(tokenized(path, Tripwire(), Shuffle(7)), prefix)
    with pytest.raises(DataBundleError, match='tokenizer: was "byte", is now "gpt2"'):
        write_megatron((Tokenize("gpt2") | AppendEOD()).process(load(path)), prefix)
    corpus(["changed"])
    with pytest.raises(DataBundleError, match=r"input .*corpus.jsonl, size"):
        write_megatron(tokenized(path, Tripwire()), prefix)
    assert len(IndexedDataset(write_megatron(tokenized(path), prefix, overwrite=True).paths[0])) == 1


def test_finished_output_is_left_alone_unless_it_is_damaged(tmp_path, corpus, caplog):
    path, data = corpus()[0], tmp_path / "a_text_document.bin"
    write_megatron(tokenized(path, Tripwire()), tmp_path / "a")
    original = data.read_bytes()
    assert write_megatron(tokenized(path, Tripwire(0)), tmp_path / "a").seconds is None
    data.write_bytes(b"\xff" + original[1:])
    write_megatron(tokenized(path, Tripwire()), tmp_path / "a")
    assert data.read_bytes() == original
    assert "index caches" in caplog.text


@pytest.mark.parametrize("limit", [None, 250])
def test_a_run_that_was_stored_under_another_spelling_of_its_tokenizer(tmp_path, corpus, limit):
    path, shouted = corpus()[0], Tokenizer.from_json(load_tokenizer("byte").to_json())
    shouted.name = "BYTE"
    Tripwire(limit).process(bundle := (Tokenize(shouted) | AppendEOD()).process(load(path)))
    with contextlib.suppress(KeyboardInterrupt):
        write_megatron(bundle, tmp_path / "a", num_proc=1)
    assert "BYTE" in next(tmp_path.rglob("run.json" if limit else "manifest.json")).read_text()
    assert len(IndexedDataset(write_megatron(tokenized(path, seen := Tripwire()), tmp_path / "a").paths[0])) == 300
    assert seen.rows < 100


def test_a_damaged_checkpoint_is_noticed(tmp_path, corpus):
    path = corpus()[0]
    with pytest.raises(KeyboardInterrupt):
        write_megatron(tokenized(path, Tripwire(250)), tmp_path / "a", num_proc=1)
    with next(tmp_path.rglob("*.tokens")).open("r+b") as file:
        file.write(b"\xff")
    with pytest.raises(DataBundleError, match="changed since its checkpoint"):
        write_megatron(tokenized(path, Tripwire()), tmp_path / "a")


@pytest.mark.parametrize("pipes", [(), (Pack(500, "best-fit"),)])
def test_damage_to_a_finished_share_gains_no_checksum(tmp_path, corpus, pipes):
    path = corpus()[0]
    for rank in range(2):
        write_megatron(tokenized(path, *pipes), tmp_path / "a", rank=rank, world_size=2)
    with next(tmp_path.rglob("*.tokens")).open("r+b") as file:
        file.write(b"\xff")
    with pytest.raises(DataBundleError, match="changed since its checkpoint"):
        write_megatron(tokenized(path, *pipes), tmp_path / "a", world_size=2)


def test_the_world_size_may_change_between_attempts(tmp_path, corpus, pairs_in):
    path = corpus(400)[0]
    for rank, world_size in [(0, 3), (0, 2), (1, 2), (None, 2)]:
        write_megatron(tokenized(path), tmp_path / "array/a", rank=rank, world_size=world_size)
    write_megatron(tokenized(path), tmp_path / "one/a")
    assert pairs_in(tmp_path / "array") == pairs_in(tmp_path / "one") != {}


def test_keys_in_another_order_do_not_resume(tmp_path, corpus):
    path, second = corpus()[0], Tokenize("byte", new_field_name="bare")
    with pytest.raises(KeyboardInterrupt):
        write_megatron(tokenized(path, second, Tripwire(250)), tmp_path / "a", fields=["bare", "input_ids"], num_proc=1)
    with pytest.raises(DataBundleError, match="order of keys"):
        write_megatron(tokenized(path, second, Tripwire()), tmp_path / "a", fields=["input_ids", "bare"])


@pytest.mark.parametrize("workers", [1, 2])
def test_stop_iteration_in_a_users_function_is_no_end_of_data(tmp_path, corpus, workers):
    bundle = load(corpus()[0]).apply_field(lambda text: text[:3] == "200" and next(iter(())), "text", "x", lazy=True)
    with pytest.raises(RuntimeError, match="line 201"):
        write_megatron(Tokenize("byte").process(bundle), tmp_path / "a", num_proc=workers)
    assert not list(tmp_path.glob("a*"))


def test_an_input_that_is_briefly_gone_costs_no_checkpoint(tmp_path, corpus):
    paths = [corpus()[0], corpus(name="second.jsonl")[0]]
    bundle = tokenized(paths)
    paths[1].rename(tmp_path / "away")
    with pytest.raises(DataBundleError, match="second"):
        write_megatron(bundle, tmp_path / "a")
    assert list(tmp_path.rglob("*.part"))


def test_files_that_are_not_this_runs_to_replace(tmp_path, corpus):
    path = corpus()[0]
    write_megatron(tokenized(path), tmp_path / "a_valid")
    with pytest.raises(DataBundleError, match="output of another run"):
        write_megatron(tokenized(path, Split((1, 1))), tmp_path / "a")
    merge([tmp_path / "a_valid"], tmp_path / "merged")
    with pytest.raises(DataBundleError, match="different run"):
        write_megatron(tokenized(path), tmp_path / "merged")
    shutil.rmtree(tmp_path / "merged.meta")
    with pytest.raises(DataBundleError, match="own input"):
        write_megatron(load(tmp_path / "merged"), tmp_path / "merged")


def test_a_users_function_always_rebuilds_unless_vouched_for(tmp_path, corpus):
    def write(function, **options):
        bundle = load(corpus(["a"])[0] if not options else path).apply_field(function, "text", "text", lazy=True)
        return IndexedDataset(write_megatron(Tokenize("byte").process(bundle), tmp_path / "a", **options).paths[0])[0]

    path = corpus(["a"], "fixed.jsonl")[0]
    assert [write(str.upper)[0], write(str.lower)[0]] == [65, 97]
    assert [write(str.upper, run_id="1", overwrite=True)[0], write(str.lower, run_id="1")[0]] == [65, 65]
    with pytest.raises(DataBundleError, match="run_id"):
        write(str.lower, run_id="2")


def in_memory(*texts):
    return Tokenize("byte").process(DataBundle(datasets={"train": DataSet({"text": list(texts)})}))


def test_what_is_always_written_afresh_does_not_replace_another_run(tmp_path, corpus, pairs_in):
    def upper(path, *more):
        return tokenized(path, *more).apply_field(str.upper, "text", "text", lazy=True)

    one, other = corpus(["one"], "one.jsonl")[0], corpus(["two"], "two.jsonl")[0]
    bundles = [
        lambda: tokenized(one),
        lambda: upper(one),
        lambda: upper(other),
        lambda: upper(one, Shuffle()),
        lambda: in_memory("ab", "c"),
        lambda: in_memory("a", "bc"),
        lambda: AppendEOD().process(in_memory("ab", "c")),
    ]
    for number, first in enumerate(bundles):
        write_megatron(first(), prefix := tmp_path / f"{number}/a")
        before = pairs_in(prefix.parent)
        for second in set(bundles) - {first}:
            with pytest.raises(DataBundleError, match="different run"):
                write_megatron(second(), prefix)
        write_megatron(first(), prefix)
        assert pairs_in(prefix.parent) == before


def test_a_cell_that_splits_at_random_can_be_run_again(tmp_path):
    for _ in range(2):
        valid, train = in_memory(*map(str, range(50)))["train"].split(0.2)
        written = write_megatron(DataBundle(datasets={"train": train, "valid": valid}), tmp_path / "a")
    assert [len(IndexedDataset(path)) for path in written.paths] == [40, 10]


def test_a_file_that_changed_after_load_is_not_reported_as_finished(tmp_path, corpus):
    bundle = tokenized(corpus(["old"])[0])
    write_megatron(bundle, tmp_path / "a")
    os.utime(corpus(["new"])[0], ns=(1, 1))
    with pytest.raises(DataBundleError, match=r"corpus\.jsonl has changed"):
        write_megatron(bundle, tmp_path / "a")


def test_a_finished_run_is_recognised_on_read_only_storage(tmp_path, corpus, monkeypatch):
    def refuse(path, *_, **__):
        raise OSError(errno.EROFS, "Read-only file system", path)

    path = corpus(3)[0]
    write_megatron(tokenized(path), tmp_path / "a")
    for name in ("mkdir", "replace", "remove", "unlink", "rmdir"):  # File modes would not stop root.
        monkeypatch.setattr(os, name, refuse)
    assert write_megatron(tokenized(path), tmp_path / "a").seconds is None
    with pytest.raises(DataBundleError, match="different run"):
        write_megatron(tokenized(path, Shuffle()), tmp_path / "a")
    with pytest.raises(DataBundleError, match="Read-only"):
        write_megatron(tokenized(path), tmp_path / "a", overwrite=True)


def test_a_run_resumes_between_chunks_that_grew(tmp_path, corpus, pairs_in):
    path = corpus(120)[0]
    whole = write_megatron(tokenized(path, Pad(600), Tripwire()), tmp_path / "whole/a")
    with pytest.raises(KeyboardInterrupt):
        write_megatron(tokenized(path, Pad(600), Tripwire(99)), tmp_path / "run/a", num_proc=1)
    resumed = write_megatron(tokenized(path, Pad(600), seen := Tripwire()), tmp_path / "run/a")
    assert seen.rows < 60 and resumed.manifest == whole.manifest
    assert pairs_in(tmp_path / "run") == pairs_in(tmp_path / "whole")


def test_a_replacement_removes_our_stale_shards_and_nothing_else(tmp_path, corpus, pairs_in):
    path = corpus()[0]
    (tmp_path / "a_00099_text_document.bin").write_bytes(b"not ours")
    write_megatron(tokenized(path, Shard("5k")), tmp_path / "a")
    (tmp_path / "a.meta/report.html").touch()
    (tmp_path / "a.meta/manifest.json").write_text("damaged")
    write_megatron(tokenized(path), tmp_path / "a", overwrite=True)
    assert not (tmp_path / "a.meta/report.html").exists()
    assert sorted(pairs_in(tmp_path)) == ["a_00099_text_document.bin", "a_text_document.bin", "a_text_document.idx"]
    assert [p.name for p in (tmp_path / "a.meta/provenance").iterdir()] == ["a_text_document.parquet"]


def test_two_runs_on_one_prefix_cannot_both_proceed(tmp_path, corpus):
    bundle = tokenized(corpus(3)[0])
    with lease(str(tmp_path / "a.meta")), pytest.raises(DataBundleError, match="Another run"):
        write_megatron(bundle, tmp_path / "a")
    (claim := tmp_path / "a.meta/running/rank1@elsewhere@1@0.lease").parent.mkdir(parents=True)
    claim.touch()
    with pytest.raises(DataBundleError, match="process 1 on elsewhere"):
        write_megatron(bundle, tmp_path / "a")
    assert write_megatron(bundle, tmp_path / "a", rank=0, world_size=2) is None
    os.utime(claim, (0, 0))
    claim.with_name(f"all@{socket.gethostname()}@{2**22 + 1}@0.lease").touch()
    assert write_megatron(bundle, tmp_path / "a").paths


def command(path, prefix, *more):
    flags = ["--input", path, "--tokenizer", "byte", "--output-prefix", prefix, *more]
    return [sys.executable, "-m", "databundle.scripts.main", "preprocess", *map(str, flags)]


def test_a_full_disk_is_explained_and_the_run_resumes(tmp_path, corpus, pairs_in, cli, monkeypatch):
    path = corpus(600)[0]
    full = subprocess.run(
        command(path, tmp_path / "run/a"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
        capture_output=True,
        text=True,
    )
    assert full.returncode == 1
    assert "Make room" in full.stderr and "Traceback" not in full.stderr
    assert pairs_in(tmp_path / "run") == {}
    assert "Resuming" in cli(*command(path, tmp_path / "run/a")[3:]).err
    monkeypatch.delenv("DATABUNDLE_BATCH_BYTES")
    cli(*command(path, tmp_path / "whole/a")[3:])
    assert pairs_in(tmp_path / "run") == pairs_in(tmp_path / "whole") != {}


@pytest.mark.parametrize("sign", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_real_signal(tmp_path, corpus, pairs_in, cli, monkeypatch, sign):
    path = corpus(600)[0]
    child = subprocess.Popen(
        command(path, tmp_path / "run/a"),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while child.poll() is None and not any(tmp_path.glob("run/a.meta/work/*/0/*.part")):
        time.sleep(0.002)
    child.send_signal(sign)
    assert "Traceback" not in child.communicate()[1]
    assert child.returncode == (-9 if sign == signal.SIGKILL else 130)
    assert "Resuming" in cli(*command(path, tmp_path / "run/a", "--workers", 3)[3:]).err
    monkeypatch.delenv("DATABUNDLE_BATCH_BYTES")
    cli(*command(path, tmp_path / "whole/a")[3:])
    assert pairs_in(tmp_path / "run") == pairs_in(tmp_path / "whole") != {}


@pytest.mark.parametrize("more", [[], ["--split", "8,1,1", "--shuffle", "--pack", "concat", "--seq-length", 32]])
def test_a_job_array_equals_one_run(tmp_path, corpus, pairs_in, cli, monkeypatch, more):
    path = corpus(300)[0]
    array = command(path, tmp_path / "array/a", "--world-size", 3, *more)[3:]
    assert [cli(*array, "--rank", rank).status for rank in (2, 0)] == [0, 0]
    early = cli(*array, "--finish")
    assert early.status == 1 and "share: 1." in early.err
    assert [cli(*array, "--rank", 1).status, cli(*array, "--finish").status] == [0, 0]
    monkeypatch.delenv("DATABUNDLE_BATCH_BYTES")
    cli(*command(path, tmp_path / "one/a", *more)[3:])
    assert pairs_in(tmp_path / "array") == pairs_in(tmp_path / "one") != {}
    assert cli("verify", tmp_path / "array/a", "--source").status == 0
