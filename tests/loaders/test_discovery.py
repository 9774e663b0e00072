import argparse
import builtins
import json
import logging
import os
import pickle

import pytest

from databundle.base.errors import InputError, UsageError
from databundle.loaders import CSVLoader, JsonLoader, Loader, load
from databundle.recipe.recipe import recipe_of
from databundle.scripts.input_options import add_input_arguments, default_prefix, load_input
from databundle.tables.dataset import DataSet


@pytest.fixture
def tree(write, tmp_path, monkeypatch):
    """Makes text files that hold their own names, in the working folder."""
    monkeypatch.chdir(tmp_path)
    return lambda *names: [write(name, name) for name in names]


def contents(bundle, field="text"):
    return {name: list(dataset[field]) for name, dataset in bundle.datasets.items()}


def test_lists_commas_and_globs_keep_their_order(tree, read):
    tree("b.txt", "a.txt", "c,d.txt", "e[1].txt", "x/2.txt", "x/y/1.txt")
    assert read(["b.txt, a.txt,", "c,d.txt", "e[1].txt"]).texts == ["b.txt", "a.txt", "c,d.txt", "e[1].txt"]
    assert read("x/**,[ab].txt").texts == ["x/2.txt", "x/y/1.txt", "a.txt", "b.txt"]


def test_a_folder_is_recursive_and_sorted_and_reports_what_it_skips(tree, write, read, caplog):
    tree("d/b.txt", "d/a/enwik", "d/a/z.png", "d/.git/config", "d/README", "d/_SUCCESS")
    write("d/c.jsonl", '"c"')
    os.symlink("..", "d/a/loop")
    assert read("d").texts == ["d/a/enwik", "d/b.txt", "c"]
    assert [message.rpartition(": ")[2] for message in caplog.messages] == [".git/", "README", "_SUCCESS", "a/z.png"]
    os.symlink("gone", "d/e.jsonl")
    with pytest.raises(InputError, match="link to a file that does not exist"):
        load("d")


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        (["Test.txt", "train/train-0.txt", "train/1.txt", "x_valid.txt"], {"train": 2, "valid": 1, "test": 1}),
        (["train.txt", "latest.txt"], {"train": 2}),
        (["a.txt", "b.txt"], {"train": 2}),
    ],
)
def test_a_folder_has_splits_only_if_every_file_names_one(names, splits, tree, caplog):
    caplog.set_level(logging.INFO, "databundle")
    tree(*(f"test/{name}" for name in names))
    assert {name: len(texts) for name, texts in contents(load("test")).items()} == splits
    assert ("Split valid: x_valid.txt" in caplog.text) == (len(splits) > 1)
    assert list(load({"all": "test"}).datasets) == ["all"]


def test_a_run_leaves_its_own_input_as_it_was(tree, caplog):
    tree("d/a.txt")
    before = recipe_of(load("d", format="text", output_prefix="d/out")["train"]).origin
    tree("d/out_text_document.bin", "d/out_text_document.idx", "d/out.meta/manifest.json")
    assert recipe_of(load("d", format="text", output_prefix="d/out")["train"]).origin == before
    assert not caplog.text
    assert recipe_of(load(**before.arguments)["train"]).origin == before
    with pytest.raises(UsageError, match="output of this run"):
        load("d/out.meta/manifest.json", output_prefix="d/out")


def test_arguments_read_the_same_from_another_folder(write, tmp_path, monkeypatch):
    write("o[d],d/a.csv", "é;1\n".encode("cp1252"))
    write("o[d],d/b.csv", "b;2\n")
    monkeypatch.chdir(tmp_path / "o[d],d")
    options = {"headers": ["t", "n"], "json_keys": "t", "columns": {"n": "label"}, "encoding": "cp1252"}
    bundle = load({"x": "a.*", "y": ["b.csv"]}, on_error="skip", **options)
    origin = recipe_of(bundle["x"]).origin
    monkeypatch.chdir("/")
    again = load(**json.loads(json.dumps(origin.arguments)))
    assert contents(again, "t") == contents(bundle, "t") == {"x": ["é"], "y": ["b"]}
    assert contents(again, "label") == {"x": ["1"], "y": ["2"]}
    path = tmp_path / "o[d],d/a.csv"
    assert (origin.files, origin.max_errors) == (((str(path), 4, str(path.stat().st_mtime_ns)),), 1000)


def test_planning_opens_only_zips_and_groups_small_files(tree, tmp_path, monkeypatch):
    tree(*(f"d/{number}.{kind}" for number in range(50) for kind in ["csv", "parquet", "json"]))
    tree(*(f"t/{number}.txt" for number in range(200)))
    with monkeypatch.context() as patch:
        patch.setattr(builtins, "open", None)
        patch.setattr(os, "open", None)
        (partition,) = recipe_of(load("d")["train"]).partitions
    assert len(pickle.dumps(partition)) < 150 * (len(str(tmp_path)) + 100)
    assert len(list(recipe_of(load("t")["train"]).partitions[0].chunks())) == 1


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("corpus.jsnl", "does not exist. Did you mean corpus.jsonl"),
        ("e/b.jsonl", "Did you mean b.jsonl.gz"),
        ("e/c.jsonl.gz", "Did you mean c.jsonl"),
        ("*.gz", "No file matches"),
        ("d/a.docx", "unknown format. Name it with the format"),
        ("d", r"no data files, only a\.docx"),
        ("pipe", "not a regular file"),
    ],
)
def test_a_wrong_path_says_why(path, message, tree):
    tree("corpus.jsonl", "d/a.docx", "e/b.jsonl.gz", "e/c.jsonl")
    os.mkfifo("pipe")
    with pytest.raises(InputError, match=message):
        load(path)


def test_empty_and_repeated_files_are_reported(write, read, caplog):
    empty, full = write("a.jsonl", ""), write("b.jsonl", '"b"')
    assert read([empty, full, full]).texts == ["b", "b"]
    assert [message.rpartition(": ")[2] for message in caplog.messages] == [str(empty), str(full)]


def test_a_file_that_changes_after_loading_is_not_read(write):
    bundle = load(write("a.txt", "a"))
    write("a.txt", "ab")
    with pytest.raises(InputError, match="has changed"):
        contents(bundle)


def test_hugging_face_folders_and_names(write, tmp_path, monkeypatch):
    import datasets

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    rows = {"train": list("abcde"), "held": ["f", "g"]}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": texts}) for name, texts in rows.items()})
    saved.save_to_disk("saved", num_shards={"train": 2, "held": 1})
    assert contents(load("saved")) == contents(load("hf:saved")) == rows
    assert contents(load({"held": "saved", "x": "saved/train"})) == {"held": rows["held"], "x": rows["train"]}

    files = "[{split: train, path: en/a.txt}, {split: test, path: en/b.txt}]"
    write("repo/README.md", f"---\nconfigs:\n- config_name: en\n  data_files: {files}\n---\n")
    write("repo/en/a.txt", "one\ntwo\n")
    write("repo/en/b.txt", "three\n")
    assert contents(load("hf:repo:en")) == {"train": ["one", "two"], "test": ["three"]}
    with pytest.raises(InputError, match=r"'fr' not found.*\['en'\]"):
        load("hf:repo:fr")


def flags(*argv):
    parser = argparse.ArgumentParser()
    add_input_arguments(parser)
    return parser.parse_args(argv)


def test_flags_name_splits_and_spell_control_characters(tree, write):
    tree("a.txt", "lang=en/b.txt")
    write("c.txt", "1\n--\n2")
    args = flags("--input", "a.txt", "valid=c.txt", "--input", "lang=en/b.txt", "--doc-separator", r"\n--\n")
    assert contents(load_input(args)) == {"train": ["a.txt", "lang=en/b.txt"], "valid": ["1", "2"]}
    assert contents(load_input(args, ["a.txt"])) == {"train": ["a.txt"]}
    assert flags("--delimiter", r"\t").delimiter == "\t"
    with pytest.raises(UsageError, match="--input"):
        load_input(flags())


@pytest.mark.parametrize(
    ("given", "prefix"),
    [
        ("enwik8.zip", "enwik8"),
        ("data/enwik8.JSONL.zst,b.txt", "enwik8"),
        ("train=wiki.v1.2.txt", "wiki.v1.2"),
        ("books/", "books"),
        ("books/**/*.gz", "books"),
        ("books/part-*.gz", "part"),
        ("https://me:secret@example.invalid/a%20b.jsonl?sig=secret", "a_b"),
        ("s3://bucket/c4/", "c4"),
        ("cc100-en", "cc100-en"),
        ("hf:allenai/c4:en", "c4_en"),
    ],
)
def test_default_prefix(given, prefix):
    assert default_prefix(flags("--input", given)) == prefix


class Names(Loader):
    def _load(self, path):
        return DataSet({"text": [os.path.basename(path)]})


def test_loader_finds_splits_as_fastnlp_does(tree):
    tree("d/my_train.txt", "d/latest.txt", "d/valid.txt")
    assert contents(Names().load("d")) == {"test": ["latest.txt"], "train": ["my_train.txt"]}
    assert contents(Names().load("d/latest.txt")) == {"train": ["latest.txt"]}
    given = {"x": "d/valid.txt"}
    assert contents(Names().load(given)) == {"x": ["valid.txt"]}
    assert given == {"x": "d/valid.txt"}


@pytest.mark.parametrize(
    ("paths", "error"),
    [
        (None, NotImplementedError),
        ("gone", FileNotFoundError),
        ("twice", FileExistsError),
        ("both", InputError),
        ("none", InputError),
        ({}, ValueError),
        ({"train": 1}, TypeError),
        ({"train": "gone"}, TypeError),
    ],
)
def test_loader_errors(paths, error, tree):
    tree("twice/train1", "twice/train2", "both/train_dev", "none/a")
    with pytest.raises(error):
        Names().load(paths)


def test_csv_and_json_loaders(write):
    path = write("a.txt", "a\t01\nshort\nb\t2\n")
    assert contents(CSVLoader(["w", "n"], "\t", dropna=True).load(path), "n") == {"train": ["01", "2"]}
    with pytest.raises(ValueError, match="line 2"):
        CSVLoader(["w", "n"], "\t").load(path)
    assert contents(CSVLoader().load(write("a.csv", "w;n\na;1\n")), "n") == {"train": ["1"]}

    path = write("a.data", '{"s": "a", "y": 1, "z": 0}\n{"s": "b"}\n')
    dataset = JsonLoader({"s": "words", "y": None}, dropna=True).load(path)["train"]
    assert (list(dataset["words"]), list(dataset["y"]), dataset.has_field("z")) == (["a"], [1], False)
    assert contents(JsonLoader().load(path), "z") == {"train": [0, None]}
    with pytest.raises(ValueError, match="line 2: There is no key 'y'"):
        JsonLoader({"y": None}).load(path)


def test_output_that_is_named_like_data_is_not_read_back(cli, read, write, tmp_path):
    write("data/web_2020.csv", "text\nkept\n")
    command = ("preprocess", "--input", "data", "--tokenizer", "byte", "--output-format", "olmo")
    assert not cli(*command, "--output-prefix", "data/web").status
    assert list(tmp_path.glob("data/web_*.csv.gz"))
    assert read("data", output_prefix="data/web").texts == ["kept"]
