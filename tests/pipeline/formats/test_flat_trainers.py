"""What is particular to nanoGPT, llm.c, OLMo-core and nanotron."""

import glob
import gzip
import os
import pickle
import shlex
from pathlib import Path

import numpy as np
import pytest

from databundle import DataBundleError, verify, write
from databundle.formats.llmc import LlmC
from databundle.loaders import load
from databundle.pipes import AppendEOD, Pack, Shard, Shuffle, Tokenize
from databundle.run import writing
from databundle.store import provenance
from databundle.tokenizers.loading import name_for_transformers


@pytest.fixture
def run(cli, corpus):
    """Preprocesses texts of ids, such as "1 2 3", whose EOD is the highest id."""

    def run(format, *flags, texts=("1 2 3", "4"), size=1000, prefix="out/a", name="corpus.jsonl"):
        if not Path(name).exists():
            corpus(list(texts), name)
        options = ["--tokenizer", f"ids:{size}", "--output-prefix", prefix, "--output-format", format]
        return cli("preprocess", "--input", name, *options, *flags)

    return run


MANY = [f"{n} {n}" for n in range(100)]


@pytest.mark.parametrize(
    ("format", "size", "file", "dtype"),
    [
        ("nanogpt", 65536, "train.bin", "<u2"),
        ("olmo", 256, "a_train_000000.npy", "u1"),
        ("olmo", 257, "a_train_000000.npy", "<u2"),
        ("olmo", 65537, "a_train_000000.npy", "<u4"),
        ("nanotron", 65536, "a_train/a_train_000000.ds", "<u2"),
        ("nanotron", 65537, "a_train/a_train_000000.ds", "<u4"),
    ],
)
def test_the_width_of_the_ids(run, format, size, file, dtype):
    assert np.dtype(dtype).name in run(format, size=size).out
    assert np.fromfile(f"out/{file}", dtype).tolist() == [1, 2, 3, size - 1, 4, size - 1]
    verify("out/a")


@pytest.mark.parametrize(
    ("flags", "size", "message"),
    [([], 65537, "at most 65,536"), (["--shard-size", "1M"], 9, "--shard-size"), (["--incremental"], 9, "cannot grow")],
)
def test_nanogpt_refuses_before_any_work(run, flags, size, message):
    outcome = run("nanogpt", *flags, size=size)
    assert outcome.status and message in outcome.err
    assert not Path("out").exists()


def test_nanogpt_is_told_the_folder_and_the_vocabulary(run):
    outcome = run("nanogpt", "--split", "8,2,0", texts=MANY)
    assert sorted(os.listdir("out")) == ["a.meta", "train.bin", "val.bin"]
    assert f"--dataset={os.path.abspath('out')}" in outcome.out and "meta.pkl" in outcome.out
    assert pickle.loads(Path("out/a.meta/meta.pkl").read_bytes()) == {"vocab_size": 1024}
    assert "needs a val.bin" not in outcome.err
    outcome = run("nanogpt", size=50257, prefix="gpt2/a")
    assert "meta.pkl" not in outcome.out and "needs a val.bin" in outcome.err


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_nanogpt_replaces_only_its_own_files(run, flags):
    run("nanogpt")
    assert "belongs to the run" in run("nanogpt", *flags, size=9, prefix="out/b").err
    assert "checksums" in verify("out/train.bin").passed
    Path("out/train.bin").unlink()  # That run would write it again.
    assert "belongs to the run" in run("nanogpt", *flags, size=9, prefix="out/b").err
    Path("theirs").mkdir()
    Path("theirs/val.bin").write_bytes(b"kept")
    assert "is not this run's" in run("nanogpt", *flags, prefix="theirs/a").err
    assert os.listdir("theirs") == ["val.bin"]


@pytest.mark.parametrize("flags", [[], ["--shuffle"]], ids=["in place", "assembled"])
@pytest.mark.parametrize(("size", "start", "dtype"), [(65536, [20240520, 1], "<u2"), (65537, [20240801, 7], "<u4")])
def test_the_header_of_llmc(run, flags, size, start, dtype):
    assert ("train_llama3.py" in run("llmc", *flags, texts=["1 2 3"], size=size).out) == (size > 65536)
    file = Path("out/a_train_000000.bin")
    assert (
        file.read_bytes()
        == np.array([*start, 4, *[0] * 253], "<i4").tobytes() + np.array([1, 2, 3, size - 1], dtype).tobytes()
    )
    verify("out/a")
    file.write_bytes(file.read_bytes()[:8] + b"\5" + file.read_bytes()[9:])
    with pytest.raises(DataBundleError, match="header"):
        verify("out/a")


def test_llmc_gets_its_header_without_a_copy_and_notices_damage_to_the_ids(run, monkeypatch):
    finish, seen = writing.finish, []

    def watched(*arguments):
        (tokens,) = Path("out").rglob("*.tokens")
        seen.append(tokens.stat().st_ino)
        if len(seen) == 2:
            tokens.write_bytes(tokens.read_bytes()[:-1] + b"\7")
        return finish(*arguments)

    monkeypatch.setattr(writing, "finish", watched)
    run("llmc")
    assert seen == [Path("out/a_train_000000.bin").stat().st_ino]
    assert "has changed since its checkpoint" in run("llmc", "--overwrite").err


@pytest.mark.parametrize("flags", [[], ["--shuffle"], ["--shard-size", "1M"]])
def test_llmc_closes_a_shard_that_its_loader_could_not_read(run, monkeypatch, flags):
    monkeypatch.setattr(LlmC, "max_tokens", 200)
    assert "a_train_000001.bin has 102" in run("llmc", *flags, texts=MANY).err
    assert [np.fromfile(file, "<i4", 3)[2] for file in sorted(glob.glob("out/*.bin"))] == [198, 102]
    verify("out/a")


def test_the_patterns_for_llmc_find_each_split_alone(run):
    run("megatron", "--split", "8,2,0", texts=MANY, prefix="o[u]t/a_train")
    summary = run("llmc", "--split", "8,2,0", "--shard-size", "200", prefix="o[u]t/a").out
    _, _, train, _, val = shlex.split(summary.partition("Train with")[2])
    assert sorted(map(os.path.basename, glob.glob(train))) == ["a_train_000000.bin", "a_train_000001.bin"]
    assert list(map(os.path.basename, glob.glob(val))) == ["a_val_000000.bin"]


@pytest.mark.parametrize("rows_per_group", [1, 3])
@pytest.mark.parametrize(
    ("flags", "documents", "index"),
    [
        ([], [(0, 4, 0, 1), (4, 8, 1, 2), (8, 10, 2, 4)], [4, 8, 10]),
        (
            ["--pack", "concat", "--seq-length", "7"],
            [(0, 4, 0, 1), (4, 7, 0, 2), (7, 8, 1, 2), (8, 10, 1, 4)],
            [4, 7, 8, 10, 14],
        ),
        (["--pack", "best-fit", "--seq-length", "7"], None, None),
    ],
    ids=["plain", "concat", "best-fit"],
)
def test_the_indexes_say_where_documents_end(run, monkeypatch, rows_per_group, flags, documents, index):
    monkeypatch.setattr(provenance, "_ROWS_PER_GROUP", rows_per_group)
    for format in ("olmo", "nanotron"):
        run(format, *flags, texts=["1 2 3", ["4", "5 6"], "", "7"], prefix=format, name='a,"b".jsonl')
    rows = [line.split(",") for line in gzip.decompress(Path("olmo_train_000000.csv.gz").read_bytes()).decode().split()]
    ends = np.fromfile("nanotron_train/nanotron_train_000000.ds.index", "<u8").tolist()
    assert {row[3] for row in rows} == {os.path.abspath("a%2C%22b%22.jsonl")}
    found = [(int(start), int(end), int(number), int(line)) for start, end, number, _, line in rows]
    if documents:
        assert (found, ends) == (documents, index)
    else:
        ids = np.fromfile("olmo_train_000000.npy", "<u2").tolist()
        assert {line: ids[a:b] for a, b, _, line in found} == {1: [1, 2, 3, 999], 2: [4, 5, 6, 999], 4: [7, 999]}
        assert ends == sorted({7, 14, *(end for _, end, _, _ in found)})


@pytest.fixture
def labelled(corpus):
    path, _ = corpus([f"{n} {'word' * (n % 5)}" if n % 9 else "" for n in range(30)])

    def make(*pipes):
        bundle = Tokenize("byte").process(load(path))
        bundle.apply_field(
            lambda ids: [-100 if n in b"0123456789" else n for n in ids], "input_ids", "labels", lazy=True
        )
        for pipe in pipes:
            pipe.process(bundle)
        return bundle

    return make


@pytest.mark.parametrize("more", [(), (Shuffle(), Pack(32, "best-fit"), Shard(100))], ids=["plain", "arranged"])
def test_labels_become_olmos_masks(tmp_path, labelled, more):
    written = write(labelled(AppendEOD(), *more), tmp_path / "a", "olmo", fields=["input_ids", "labels"])
    ids, masks = (sorted(tmp_path.glob(f"a_train_{key}0*.npy")) for key in ("", "labels_"))
    assert len(ids) > 1 if more else len(ids) == 1
    for one, mask in zip(ids, masks, strict=True):
        assert np.fromfile(mask, "u1").tolist() == [n != 257 and not 48 <= n <= 57 for n in np.fromfile(one, "<u2")]
    assert f"label_mask_paths=['{tmp_path}/a_train_labels_0*.npy']" in repr(written)
    verify(written.prefix, source=labelled(AppendEOD(), *more))


@pytest.mark.parametrize(
    ("format", "pipes", "fields", "message"),
    [
        ("llmc", [AppendEOD()], ["input_ids", "labels"], "no place for 'labels'"),
        ("olmo", [AppendEOD()], ["labels"], "beside 'input_ids'"),
        ("olmo", [], ["labels"], "set_per_token"),
        ("nanogpt", [], {"a": "input_ids", "b": "input_ids"}, "one key"),
    ],
)
def test_fields_that_a_trainer_cannot_take(tmp_path, labelled, format, pipes, fields, message):
    with pytest.raises(DataBundleError, match=message):
        write(labelled(*pipes), tmp_path / "out/a", format, fields=fields)
    assert not (tmp_path / "out").exists()


def test_declared_labels_become_masks_too(tmp_path, labelled):
    bundle = labelled()
    bundle.set_per_token("labels", pad_val=-100)
    write(bundle, tmp_path / "a", "olmo", fields=["input_ids", "labels"])
    assert np.fromfile(tmp_path / "a_train_labels_000000.npy", "u1")[:4].tolist() == [0, 1, 1, 1]


def test_nanotrons_metadata_and_traps(run):
    Path("out/a_train").mkdir(parents=True)
    Path("out/a_train/theirs.ds").touch()
    outcome = run("nanotron", "--pack", "concat", "--seq-length", "64", "--no-append-eod", texts=["1 2"] * 608)
    assert Path("out/a_train/a_train_000000.ds.metadata").read_text() == "ids:1000|2\n1216\n1.22 kT"
    for trap in ("AutoTokenizer", "--seq-length of 65", "theirs.ds", "EOD"):
        assert trap in outcome.err
    assert f'dataset_folder: "{os.path.abspath("out/a_train")}"' in outcome.out


def test_tokenizers_under_the_names_that_transformers_takes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine").mkdir()
    for file in ("mine/tokenizer.json", "mine/other.json"):
        Path(file).touch()
    names = {"20B": "EleutherAI/pythia-70m", "gpt2": "openai-community/gpt2", "org/model@v1": "org/model"}
    names |= dict.fromkeys(["mine", "mine/tokenizer.json"], str(tmp_path / "mine"))
    names |= dict.fromkeys(["byte", "ids:9", "cl100k_base", "mine/other.json", "gone.model", ""])
    assert {name: name_for_transformers(name) for name in names} == names
