import json
import os
import random
import shutil
from itertools import count

import pyarrow.parquet as pq
import pytest

from databundle import DataBundleError, IndexedDataset, TokenWindows, merge, verify, write_megatron
from databundle.base import storage
from databundle.loaders import load
from databundle.pipes import AppendEOD, Deduplicate, MinLength, Pack, Shard, Shuffle, Split, Tokenize

COMMAND = ("preprocess", "--input", "data", "--tokenizer", "byte", "--output-prefix", "out/a", "--workers", 1)


@pytest.fixture
def add(tmp_path, corpus, monkeypatch):
    """Puts a file in the input folder, and returns its texts."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    return lambda name, texts=12: corpus(texts, f"data/{name}.jsonl")[1]


def bundle(*pipes, before=(), paths="data", **options):
    loaded = load(paths, **options)
    for pipe in (*before, Tokenize("byte"), AppendEOD(), *pipes):
        pipe.process(loaded)
    return loaded


def grow(loaded, prefix="out/a", **options):
    return write_megatron(loaded, prefix, incremental=True, num_proc=1, **options)


def texts_in(written, split="train"):
    paths = [
        path for path, pair in zip(written.paths, written.manifest["pairs"], strict=True) if pair["split"] == split
    ]
    return [bytes(ids[:-1].tolist()).decode() for path in paths for ids in IndexedDataset(path)]


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("pipes", [(), (Shard(300),), (Shuffle(),)], ids=["plain", "sharded", "shuffled"])
def test_growth_appends_and_opens_no_old_shard(tmp_path, add, pairs_in, monkeypatch, small_batches, pipes):
    expected = add("m") + add("t")
    write_megatron(bundle(*pipes), "out/a")
    for names in (["a", "p"], ["z"]):
        old, opened, real = pairs_in("out"), [], storage.reading
        expected += [text for name in names for text in add(name)]
        with monkeypatch.context() as patch:
            patch.setattr(storage, "reading", lambda at, log=opened, real=real: log.append(at) or real(at))
            written = grow(bundle(*pipes))
        assert not old.keys() & {os.path.basename(address) for address in opened}
        assert old.items() < pairs_in("out").items()
        order = sorted if any(isinstance(pipe, Shuffle) for pipe in pipes) else list
        assert order(texts_in(written)) == order(expected)
        assert written.manifest["counts"]["text"]["written"] == len(expected)
        verify("out/a", source=bundle(*pipes))
    if not pipes:
        names = ["a_text_document", "a_00001_text_document", "a_00002_text_document"]
        assert [pair["name"] for pair in written.manifest["pairs"]] == names
    assert json.loads((tmp_path / "out/a.meta/megatron_data_args.json").read_text())["train"][1::2] == written.paths
    assert written.manifest["version"] == 2
    done = files_in(tmp_path / "out")
    assert grow(bundle(*pipes)).seconds is write_megatron(bundle(*pipes), "out/a").seconds is None
    assert files_in(tmp_path / "out") == done


@pytest.mark.parametrize("seed", range(2))
def test_growth_equals_a_plain_model(tmp_path, add, seed):
    chance, seen, kept, dropped = random.Random(seed), {}, [], []
    pool = [f"text {number}" + "!" * (number % 7) for number in range(60)]

    def piped():
        return bundle(Split((3, 1), seed), before=[Deduplicate()])

    names = chance.sample("abcdefg", 7)
    for group in (names[:3], names[3:4], names[4:6], names[6:]):
        for name in sorted(group):
            texts = add(name, chance.choices(pool, k=20 if name in names[:3] else chance.choice([1, 2, 15])))
            for line, text in enumerate(texts, 1):
                place = (str(tmp_path / f"data/{name}.jsonl"), line)
                dropped += [(*place, *seen[text])] if text in seen else []
                kept += [] if text in seen else [text]
                seen.setdefault(text, place)
        written = grow(piped())
    whole = write_megatron(piped(), "whole/a")
    for split in ("train", "valid"):
        side = set(texts_in(whole, split))
        assert texts_in(written, split) == [text for text in kept if text in side]
    assert written.manifest["counts"] == whole.manifest["counts"]
    listed = pq.read_table("out/a.meta/dropped.parquet", columns=["file", "line", "match_file", "match_line"])
    assert [tuple(row.values()) for row in listed.to_pylist()] == dropped
    verify("out/a", source=piped())


def test_every_method_goes_against_what_is_there(tmp_path, add, cli):
    chance, flags = random.Random(0), (*COMMAND, "--dedup", "exact", "near", "lines", "--incremental")
    one, two, three, banner = (" ".join(f"w{chance.random():.6f}"[3:] for _ in range(n)) for n in (60, 60, 60, 9))
    add("m", [one, f"{banner}\n{two}"])
    assert cli(*flags).status == 0
    add("a", [one, one.replace(" ", ", "), f"{banner}\n{three}"])
    assert cli(*flags).status == 0
    (added,) = IndexedDataset("out/a_00001_text_document")
    assert bytes(added[:-1].tolist()).decode().strip() == three
    add("b", [one, one])
    assert "Added 0 of the 2 records in 1 new file, as 0 new shards" in cli(*flags).err
    assert "nothing to do" in cli(*flags).err
    manifest = json.loads((tmp_path / "out/a.meta/manifest.json").read_text())
    assert sorted(manifest["counts"]["text"]["dropped"].values()) == [1, 3]
    assert cli("merge", "out/a", "--output-prefix", "out/merged").status == 0
    add("0", [three])  # It is no part of the run, so it takes no document's place.
    for prefix in ("out/a", "out/merged"):
        assert cli("verify", prefix, "--source").status == 0
    add("a", [one, one, f"{banner}\n{three} more"])
    assert "a.jsonl" in cli("verify", "out/a", "--source").err
    assert cli("verify", "out/a", "--source").status == 1


def test_keys_are_checked_and_replaced_with_the_run(tmp_path, add, cli):
    add("m")
    cli(*COMMAND, "--dedup", "exact")
    add("n")
    cli(*COMMAND, "--dedup", "exact", "--incremental")
    keys = sorted(path for path in (tmp_path / "out/a.meta/keys").rglob("*") if path.is_file())
    assert len(keys) >= 2
    largest = max(keys, key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[::-1])
    assert largest.name in cli("verify", "out/a").err
    largest.unlink()
    add("o")
    assert "is missing or has changed" in cli(*COMMAND, "--dedup", "exact", "--incremental").err
    assert cli(*COMMAND, "--overwrite").status == 0
    assert not any(path.exists() for path in keys)
    assert sorted(os.listdir("out")) == ["a.meta", "a_text_document.bin", "a_text_document.idx"]


def test_loaded_splits_filters_bad_records_and_several_keys(tmp_path, add, cli):
    def write(name, *pairs, bad=""):
        lines = "".join(json.dumps({"q": q, "r": r}) + "\n" for q, r in pairs)
        (tmp_path / f"data/{name}.jsonl").write_text(lines + bad)

    def run():
        inputs = [f"{path.stem[:-1]}={path}" for path in sorted((tmp_path / "data").iterdir())]
        options = ("--json-keys", "q", "r", "--on-error", "skip", "--min-length", 3, "--dedup", "exact")
        assert cli("preprocess", "--input", *inputs, *COMMAND[3:], *options, "--incremental").status == 0
        assert cli("verify", "out/a", "--source").status == 0
        return json.loads((tmp_path / "out/a.meta/manifest.json").read_text())

    write("train5", ("first", "answer"), ("x", "short"), bad="{\n")
    write("valid5", ("held", "back"))
    run()
    write("train1", ("held", "back"), ("second", "answer"), bad="{{\n")
    assert [name[2:-9] for name in run()["growths"][0]["pairs"]] == ["train_00001_q", "train_00001_r"]
    write("valid1", ("x", "only this"), bad="{{{\n")
    manifest = run()
    assert manifest["growths"][1]["pairs"] == []
    assert [(each["records_read"], each["written"]) for each in manifest["counts"].values()] == [(9, 3)] * 2
    bad = (tmp_path / "out/a.meta/bad_records.jsonl").read_text().splitlines()
    assert [json.loads(line)["file"][-12:-6] for line in bad] == ["train5", "train1", "valid1"]


def test_the_tools_read_a_grown_run(tmp_path, add, cli):
    pipes = (MinLength(8, field_name="input_ids"), Shuffle(), Pack(16, "concat"))
    add("m")
    grow(bundle(*pipes))
    add("a")
    written = grow(bundle(*pipes))
    assert len(TokenWindows("out/a", 15)) >= sum(pair["tokens"] // 16 for pair in written.manifest["pairs"])
    assert (
        sum(pair["tokens"] for pair in written.manifest["pairs"])
        == IndexedDataset(merge(["out/a"], "out/one").paths[0]).num_tokens
    )
    assert "a.jsonl" in cli("inspect", "out/a_00001_text_document", "--doc", 0).out
    assert cli("report", "out/a").status == cli("verify", "out/a", "--source").status == 0
    assert cli("blend", "out/a", "--output-prefix", "out/mix").status == 0
    add("b")
    grow(bundle(*pipes))
    assert not list((tmp_path / "out/a.meta").glob("report*"))


def test_refusals_give_the_reason_and_change_nothing(tmp_path, add, cli):
    add("m")
    add("n")
    cli(*COMMAND)
    add("a")
    done, old = files_in(tmp_path / "out"), tmp_path / "data/m.jsonl"
    assert "Pass --incremental" in cli(*COMMAND).err
    assert "--incremental" not in cli(*COMMAND, "--shuffle").err
    assert "shuffle_seed: was null" in cli(*COMMAND, "--shuffle", "--incremental").err
    old.rename(tmp_path / "away")
    assert "m.jsonl: gone" in cli(*COMMAND, "--incremental").err
    add("m", 3)
    assert "m.jsonl, size: was" in cli(*COMMAND, "--incremental").err
    (tmp_path / "away").rename(old)
    own = load("data")
    own.apply_field(str.lower, "text", "text", lazy=True)
    with pytest.raises(DataBundleError, match="run_id"):
        grow((Tokenize("byte") | AppendEOD()).process(own))
    assert files_in(tmp_path / "out") == done
    assert cli(*COMMAND, "--incremental").status == 0
    (tmp_path / "out/a_text_document.bin").write_bytes(b"")
    done = files_in(tmp_path / "out")
    assert "Restore it from a copy" in cli(*COMMAND).err
    assert files_in(tmp_path / "out") == done
    assert cli(*COMMAND, "--incremental", "--overwrite").status == 0
    assert sorted(os.listdir("out")) == ["a.meta", "a_text_document.bin", "a_text_document.idx"]


def test_a_growth_does_not_take_the_name_of_another_run(add, corpus):
    add("m")
    grow(bundle())
    write_megatron(bundle(paths=corpus(3)[0]), "out/a_00001")
    add("n")
    with pytest.raises(DataBundleError, match="the output of another run"):
        grow(bundle())


def test_a_run_cannot_go_against_itself(add, cli):
    add("m")
    cli(*COMMAND, "--dedup", "exact")
    assert "cannot be written and also" in cli(*COMMAND, "--dedup", "exact", "--dedup-against", "out/a").err


def test_a_run_that_went_against_another_grows_and_outlives_its_growth(add, corpus, cli):
    other = (*COMMAND[:2], corpus(["one", "two"])[0], *COMMAND[3:6], "other/a", "--dedup", "exact", "--incremental")
    cli(*other)
    for name, texts in (("m", ["one", "three"]), ("a", ["two", "three", "four"])):
        add(name, texts)
        written = grow(bundle(before=[Deduplicate(against="other/a")]))
    assert texts_in(written) == ["three", "four"]
    assert cli(*other, "--input", corpus(["four"], "more.jsonl")[0]).status == 0
    assert cli("verify", "out/a", "--source").status == 0


def test_a_job_array_grows_a_run_alike(add, pairs_in, small_batches):
    def piped():
        return bundle(before=[Deduplicate()])

    texts = add("m")
    for prefix in ("one/a", "array/a"):
        grow(piped(), prefix)
    add("a", 120)
    add("b", texts)
    for rank in (1, 0, None):
        grow(piped(), "array/a", rank=rank, world_size=2)
    assert grow(piped(), "one/a").manifest["counts"]["text"]["written"] == 132
    assert pairs_in("array") == pairs_in("one")


def test_an_unfinished_growth_gives_way_to_a_larger_one(add):
    texts = add("m")
    grow(bundle())
    texts += add("n")
    grow(bundle(), rank=0, world_size=1)
    texts += add("o")
    assert texts_in(grow(bundle())) == texts


@pytest.mark.parametrize("stride", [17, pytest.param(1, marks=pytest.mark.slow)])
def test_a_stop_at_every_step_of_a_growth_is_safe(tmp_path, add, pairs_in, dies_at_step, stride):
    def again(prefix="out/a"):
        return grow(bundle(before=[Deduplicate()]), prefix)

    texts = add("m", ["one", "two", "one"])
    before = again("before/a").manifest
    add("a", [*texts, "three"])
    shutil.copytree("before", "after")
    after = again("after/a").manifest
    for step in count(0, stride):
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("before", "out")
        if not dies_at_step(step, again):
            break
        assert pairs_in("before").items() <= pairs_in("out").items() <= pairs_in("after").items()
        if (manifest := tmp_path / "out/a.meta/manifest.json").exists():
            assert json.loads(manifest.read_text()) in (before, after)
            verify("out/a")
        assert again().manifest == after
        assert pairs_in("out") == pairs_in("after")
        verify("out/a")
    assert step > 25
