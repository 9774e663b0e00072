import json
import re
import shlex
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from databundle.base.errors import InputError
from databundle.loaders import load
from databundle.recipe.recipe import recipe_of
from databundle.scripts.input_options import load_input
from databundle.scripts.main import parse

MAIN, OTHER = "a" * 40, "b" * 40


@pytest.fixture
def tree(write, tmp_path):
    """Each JSON Lines file has one document: its own path."""

    def make(*names, root="repo", card=None):
        for name in names:
            write(f"{root}/{name}", json.dumps({"text": name}) + "\n")
        if card:
            write(f"{root}/README.md", f"---\nconfigs: {json.dumps(card)}\n---\n# About\n")
        return tmp_path / root

    return make


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return datasets


def contents(bundle):
    return {name: list(dataset["text"]) for name, dataset in bundle.datasets.items()}


def left_out(bundle):
    return dict(recipe_of(bundle["train"]).origin.left_out)


def advised(path):
    """What each command in the refusal reads."""
    with pytest.raises(InputError) as caught:
        load(path)
    commands = re.findall(r"`(--input [^`]*)`", str(caught.value))
    return [contents(load_input(parse(["preprocess", *shlex.split(flags)]))) for flags in commands]


def config(name, files, **others):
    files = [{"split": split, "path": path} for split, path in files.items()] if isinstance(files, dict) else files
    return {"config_name": name, "data_files": files, **others}


@pytest.mark.parametrize(
    "card",
    [
        [config("default", {"train": "a/*", "held": ["b/2.jsonl", "b/1.jsonl"]})],
        [config("x", "b/*"), config("y", "a/**", default=True)],
        [config("x", ["**/1.jsonl", "./b/[2-3].jsonl"])],
        [config("x", {"test": "*.jsonl"}, data_dir="b")],
        [{"config_name": "x", "data_dir": "c"}],
        [{"config_name": "x", "data_dir": "d"}],
    ],
)
def test_a_card_means_what_it_does_to_datasets(tree, datasets, card):
    names = ["a/1", "a/deep/1", "a/.hidden", "a/__x/1", "b/1", "b/2", "c/training_1", "c/eval", "d/dev/1", "d/train2/1"]
    folder = tree(*(f"{name}.jsonl" for name in names), "a/config.json", card=card)
    assert contents(load(folder)) == contents(load(f"hf:{folder}"))


def test_a_card_says_how_to_read(tree, write):
    write("repo/a.csv", "1;x,y\n2;z\n")
    folder = tree(card=[config("x", "*.csv", sep=";", names=["id", "text"])])
    assert contents(load(folder)) == {"train": ["x,y", "z"]}
    write("repo/a.txt", "one\ntwo\n")
    whole = recipe_of(load(folder / "a.txt")["train"]).origin.files
    bundle = load(tree(card=[config("x", "*.txt")]))
    assert contents(bundle) == {"train": ["one", "two"]}
    assert recipe_of(bundle["train"]).origin.files != whole


def test_configurations_with_no_default_are_offered(tree, datasets):
    folder = tree("en/1.jsonl", "fr/1.jsonl", card=[config(name, f"{name}/*") for name in ("de", "en", "fr")])
    assert advised(folder) == [{"train": ["en/1.jsonl"]}, {"train": ["en/1.jsonl", "fr/1.jsonl"]}]


def test_a_download_of_one_configuration(tree):
    folder = tree("sample/1.jsonl", card=[config("default", "data/*"), config("sample", "sample/*")])
    assert contents(load(folder)) == {"train": ["sample/1.jsonl"]}


def test_a_card_in_a_subfolder(tree):
    tree("a/1.jsonl", "b/1.jsonl", "c/1.jsonl", root="all/x", card=[config("default", {"train": "a/*", "test": "b/*"})])
    folder = tree("more.jsonl", root="all")
    bundle = load(folder)
    assert contents(bundle) == {"train": ["more.jsonl", "a/1.jsonl"], "test": ["b/1.jsonl"]}
    assert "configuration default" in left_out(bundle)[f"{folder}/x/c/1.jsonl"]


def test_a_card_that_repeats_the_names_keeps_the_order(tree):
    card = [config("x", {"test": "test*", "train": ["train-2*", "train-1*"]})]
    found = contents(load(tree("train-1.jsonl", "train-2.jsonl", "test.jsonl", card=card)))
    assert list(found.items()) == [("train", ["train-1.jsonl", "train-2.jsonl"]), ("test", ["test.jsonl"])]


@pytest.mark.parametrize("text", ["configs: [{config_name: x", "configs: [{config_name: x, data_files: [{split: a}]}]"])
def test_a_broken_card(tree, write, text):
    write("repo/README.md", f"---\n{text}\n---\n")
    with pytest.raises(InputError, match=r"README\.md are not valid"):
        load(tree("a.jsonl"))


def test_the_hubs_cache(tree, write, datasets):
    card = [config("default", {"train": "a/*", "test": "b/*"}), config("small", "c/*")]
    tree("a/1.jsonl", "b/1.jsonl", "c/1.jsonl", root=f"repo/snapshots/{MAIN}", card=card)
    folder = tree("old.jsonl", root=f"repo/snapshots/{OTHER}").parents[1]
    write("repo/blobs/1f", "a blob")
    current = {"train": ["a/1.jsonl"], "test": ["b/1.jsonl"]}
    assert advised(folder) == [current, {"train": ["old.jsonl"]}]
    write("repo/refs/main", MAIN)
    assert contents(load(folder)) == contents(load(f"hf:{folder}")) == current
    assert contents(load(f"hf:{folder}:small")) == {"train": ["c/1.jsonl"]}


def test_saved_datasets_side_by_side(tmp_path, datasets):
    for name in ("books", "web"):
        splits = {split: datasets.Dataset.from_dict({"text": [f"{name} {split}"]}) for split in ("train", "test")}
        datasets.DatasetDict(splits).save_to_disk(tmp_path / "dicts" / name)
    expected = {split: [f"books {split}", f"web {split}"] for split in ("train", "test")}
    assert contents(load(tmp_path / "dicts")) == expected
    for name in ("books", "unit_test"):
        datasets.Dataset.from_dict({"text": [name]}).save_to_disk(tmp_path / "lone" / name)
    assert advised(tmp_path / "lone") == [
        {"train": ["books"], "test": ["unit_test"]},
        {"train": ["books", "unit_test"]},
    ]


@pytest.fixture
def delta(write, tmp_path):
    def make(*commits, first=0, protocol=(), configuration=()):
        head = [{"protocol": dict(protocol)}, {"metaData": {"configuration": dict(configuration)}}]
        for version, actions in enumerate([head, *commits], first):
            write(f"lake/t/_delta_log/{version:020}.json", "\n".join(map(json.dumps, actions)))
        for name in ("a", "b c", "uncommitted"):
            pq.write_table(pa.table({"text": [name]}), tmp_path / f"lake/t/{name}.parquet")
        return tmp_path / "lake"

    return make


def action(kind, name, **others):
    return {kind: {"path": f"{name}.parquet", **others}}


def test_a_delta_table_in_a_subfolder(delta):
    again = [action("add", "b%20c"), action("remove", "b%20c"), action("remove", "a")]
    bundle = load(folder := delta([action("add", "a"), action("add", "b%20c")], again))
    assert contents(bundle) == {"train": ["b c"]}
    assert "Delta" in left_out(bundle)[f"{folder}/t/a.parquet"]


def test_include_chooses_among_the_live_files_of_a_table(delta, tmp_path):
    folder = delta([action("add", "a"), action("add", "b%20c")], [action("remove", "a")])
    assert contents(load(folder, include="*.parquet")) == {"train": ["b c"]}
    with pytest.raises(InputError, match="no data files"):
        load(folder, include="a.parquet")
    with pytest.raises(InputError, match=r"Unpack it and give the folder.$"):
        contents(load(shutil.make_archive(tmp_path / "packed", "tar", folder), include="*.parquet"))


def test_include_keeps_the_splits_of_a_card_unless_it_names_other_files(tree):
    folder = tree("a/1.jsonl", "b/1.jsonl", "c/1.jsonl", card=[config("default", {"train": "a/*", "test": "b/*"})])
    assert contents(load(folder, include="*.jsonl")) == {"train": ["a/1.jsonl"], "test": ["b/1.jsonl"]}
    assert contents(load(folder, include="c/*")) == {"train": ["c/1.jsonl"]}


@pytest.mark.parametrize(
    ("added", "options", "problem"),
    [
        (action("add", "a", deletionVector={"cardinality": 1}), {}, "deletion vectors"),
        (action("add", "a"), {"first": 10}, "checkpoint"),
        (action("add", "a"), {"configuration": {"delta.columnMapping.mode": "name"}}, "maps its columns"),
        (action("add", "a"), {"protocol": {"readerFeatures": ["catalogManaged"]}}, "catalogManaged"),
        (action("add", "s3://bucket/a"), {}, "full address"),
        (action("add", "gone"), {}, "lacks its file gone"),
        ({"add": 1}, {}, "damaged log"),
    ],
)
def test_a_delta_table_that_is_not_certain(delta, added, options, problem):
    with pytest.raises(InputError, match=problem):
        load(delta([added], **options))


@pytest.mark.parametrize(
    ("kind", "names"), [("Hudi", [".hoodie/1.commit"]), ("Iceberg", ["metadata/v1.metadata.json", "metadata/s.avro"])]
)
def test_other_tables_are_refused(tree, kind, names):
    with pytest.raises(InputError, match=f"{kind} table .*Export it"):
        load(tree("data/1.jsonl", *names, root="lake/t").parent)


def test_an_excluded_table_is_not_looked_at(tree):
    folder = tree("a.jsonl", "t/.hoodie/1.commit", "t/1.jsonl")
    assert contents(load(folder, exclude="t")) == {"train": ["a.jsonl"]}


def test_what_lies_beside_a_table_and_is_read_otherwise(delta, write):
    write("lake/story.txt", "once\nupon")
    assert advised(delta([action("add", "a")])) == [{"train": ["a", "once\nupon"]}]


def test_a_card_in_a_zip(tree, tmp_path):
    tree("a/1.jsonl", "b/1.jsonl", "c/1.jsonl", card=[config("default", {"train": "a/*", "test": "b/*"})])
    archive = shutil.make_archive(tmp_path / "packed", "zip", tmp_path, "repo")
    assert contents(load(archive)) == {"train": ["a/1.jsonl"], "test": ["b/1.jsonl"]}
