"""The same layouts as a folder, a glob, a bucket, a zip and a tar. Advice is tested by following it."""

import gzip
import io
import json
import re
import shlex
import tarfile
import zipfile

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from databundle.base.errors import InputError
from databundle.base.flags import spelling
from databundle.loaders import load
from databundle.loaders.choosing import globs
from databundle.recipe.recipe import recipe_of

LISTED = ["folder", "glob", "bucket", "zip"]
FORMS = [*LISTED, "tar"]
everywhere = pytest.mark.parametrize("form", FORMS)


def jsonl(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def parquet(*texts):
    pq.write_table(pa.table({"text": texts}), out := io.BytesIO())
    return out.getvalue()


def zipped(files):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return out.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w:gz") as archive:
        for name, data in files.items():
            info = tarfile.TarInfo("./" + name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


@pytest.fixture
def lay(write, tmp_path):
    bucket = fsspec.filesystem("memory")

    def lay(form, files):
        files = dict(sorted(files.items()))
        if form in ("zip", "tar"):
            return str(write("c.zip", zipped(files)) if form == "zip" else write("c.tgz", tarred(files)))
        for name, data in files.items():
            bucket.pipe(f"/choosing/{name}", data) if form == "bucket" else write(f"c/{name}", data)
        return {"folder": f"{tmp_path}/c", "glob": f"{tmp_path}/c/*", "bucket": "memory://choosing"}[form]

    yield lay
    if bucket.exists("/choosing"):
        bucket.rm("/choosing", recursive=True)


def texts(path, field="text", **options):
    return {name: list(dataset[field]) for name, dataset in load(path, **options).datasets.items()}


def left_out(path, **options):
    bundle = load(path, **options)
    return dict(recipe_of(next(iter(bundle.datasets.values()))).origin.left_out)


def advice(path, **options):
    """The refusal, and the options of each way out that it names."""
    with spelling(command=True):
        with pytest.raises(InputError) as caught:
            texts(path, **options)
        message = str(caught.value)
    flag = r"--(include|exclude)((?: '[^']*')+)|--(format) (\w+)"
    ways = [re.findall(flag, way[0]) for way in re.finditer(rf"(?:(?:{flag}) ?)+", message)]
    return message, [{a or c: shlex.split(b) if a else d for a, b, c, d in way} for way in ways]


BESIDE = [
    *("ReadMe.TXT", "LICENCE", "LICENSE-MIT", "CHANGELOG.txt", "MD5SUMS", "checksums.json", "c4.sha256sums.txt"),
    *("URLS.txt", "_committed_17", "_temporary/0/a.parquet", "Dataset_Infos.json", "metadata.json", "notes.txt"),
]


@everywhere
def test_what_describes_the_data_is_left_out_and_said(form, lay, read, caplog):
    path = lay(form, {"0.parquet": parquet("a"), **dict.fromkeys(BESIDE, b"words")})
    result = read(path)
    assert result.texts == ["a"]
    if form == "tar":
        counts = [pair for batch in result.batches for pair in batch.counts.items()]
        assert sum(count for (_, what), count in counts if what.startswith("archive members")) == len(BESIDE)
    else:
        start = path + ", member " if form == "zip" else path.removesuffix("/*") + "/"
        listed = {name.replace("0/a.parquet", "") for name in BESIDE}
        assert {each.name for each in result.recipe.origin.left_out} == {start + name for name in listed}
    assert "(checksums): MD5SUMS, c4.sha256sums.txt, checksums.json" in caplog.text


@everywhere
def test_a_doubtful_name_is_data_among_its_like(form, lay):
    path = lay(form, {"README": b"r", "a.txt": b"a", "notes.txt": b"n", "sub/index.txt": b"i"})
    assert texts(path) == {"train": ["a", "n", "i"]}


@pytest.mark.parametrize("form", LISTED)
def test_a_corpus_of_notes_is_read(form, lay):
    assert texts(lay(form, {"a/README": b"a", "b/README.txt": b"b"})) == {"train": ["a", "b"]}


def test_a_tar_that_turns_out_to_have_records_after_a_doubtful_file(lay):
    path = lay("tar", {"README.txt": b"r", "files.txt": b"f", "z.jsonl": jsonl("z")})
    _, (without, both) = advice(path)
    assert (texts(path, **without), texts(path, **both)) == ({"train": ["z"]}, {"train": ["f", "z"]})


@everywhere
def test_notes_are_not_read_in_place_of_unknown_shards(form, lay):
    path = lay(form, {"Readme.txt": b"r", "LICENSE": b"l", "news.de-001-of-002": b"a", "news.de-002-of-002": b"b"})
    _, (as_text, _) = advice(path)
    assert texts(path, **as_text) == {"train": ["a", "b"]}


@everywhere
@pytest.mark.parametrize(
    ("packed", "data"),
    [("a.txt.GZ", gzip.compress(b"b")), ("a.tar.gz", tarred({"a.txt": b"b"}))],
    ids=["gzip", "tar"],
)
def test_a_file_beside_its_packed_copy(form, packed, data, lay):
    path = lay(form, {"README.txt": b"r", "a.txt": b"a", packed: data, "z.txt.gz": gzip.compress(b"z")})
    _, (one, both) = advice(path)
    assert texts(path, **one) == {"train": ["a", "z"]}
    assert sorted(texts(path, **both)["train"]) == ["a", "b", "z"]


@pytest.mark.parametrize("unpacked", ["x.jsonl", "download/x.jsonl"])
def test_a_zip_beside_what_was_unpacked_from_it(unpacked, lay):
    path = lay("folder", {"download.zip": zipped({"x.jsonl": jsonl("a")}), unpacked: jsonl("a")})
    _, (one, both) = advice(path)
    assert (texts(path, **one), texts(path, **both)) == ({"train": ["a"]}, {"train": ["a", "a"]})


@pytest.mark.parametrize("form", LISTED)
@pytest.mark.parametrize(
    ("train", "held", "split"),
    [
        ("Train/0.txt", "VAL/0.txt", "val"),
        ("training/0.txt", "heldout/0.txt", "heldout"),
        ("wiki.train.tokens", "wiki.test.tokens", "test"),
        ("train1.txt", "testset.txt", "test"),
        ("dev_corpus/train.txt", "dev_corpus/eval.txt", "eval"),
    ],
)
def test_splits_by_name(form, train, held, split, lay):
    assert texts(lay(form, {train: b"a", held: b"b", "README": b"r"})) == {"train": ["a"], split: ["b"]}


@pytest.mark.parametrize(
    ("form", "names"),
    [
        *((form, ["latest.parquet", "af-Validation.0.parquet"]) for form in FORMS),
        *((form, ["a/0.parquet", "test/0.parquet"]) for form in FORMS),
        ("folder", ["train.parquet", "dev/test.parquet"]),
        ("tar", ["train.parquet", "val.parquet"]),
    ],
)
def test_held_out_files_never_land_in_train_unasked(form, names, lay, caplog):
    path = lay(form, {names[0]: parquet("a"), names[1]: parquet("held")})
    message, (without, alone) = advice(path)
    assert texts(path, **without) == {"train": ["a"]}
    assert list(texts(path, **alone).values()) == [["held"]]
    assert "train=PATH" in message
    caplog.clear()
    assert sorted(texts({"train": path})["train"]) == ["a", "held"]
    assert f"held out: {names[1]}" in caplog.text


@everywhere
def test_a_word_in_a_title_is_no_split(form, lay, caplog):
    assert texts(lay(form, {"A.txt": b"a", "B.txt": b"b", "Turing_test.txt": b"t"})) == {"train": ["a", "b", "t"]}
    assert "held out: Turing_test.txt" in caplog.text


def test_splits_reach_through_the_archives_of_a_folder(lay, small_batches):
    many = [str(number) * 40 for number in range(300)]
    inner = {f"{split}/{number}.txt": text for number, text in enumerate(many) for split in ("train", "test")}
    path = lay("folder", {"all.zip": zipped(inner), "test.tgz": tarred({"x.txt": b"x"}), "train.txt": b"y"})
    assert texts(path) == {"train": [*many, "y"], "test": [*many, "x"]}


def test_a_held_out_tar_among_other_input(lay):
    path = lay("folder", {"a.jsonl": jsonl("a"), "b.tgz": tarred({"test.jsonl": jsonl("held")})})
    assert texts(path, **advice(path)[1][0]) == {"train": ["a"]}


def test_held_out_files_that_are_named_one_by_one_are_said(write, read, caplog):
    assert read([write("test.jsonl", jsonl("t")), write("train.jsonl", jsonl("a"))]).texts == ["t", "a"]
    assert "held out: test.jsonl" in caplog.text


@everywhere
def test_include_and_exclude(form, lay, caplog):
    files = {"README.txt": b"r", "de/a.txt": b"d", "en/a.txt": b"e", "en/old/b.txt": b"o", "en/.x/c.txt": b"h"}
    path = lay(form, files | {"z.zip": zipped({"in.txt": b"i", "in.jsonl": jsonl("j")})})
    for options, expected in [
        ({"include": "en"}, "eo"),
        ({"include": "en/*.txt"}, "e"),
        ({"include": "*.txt", "exclude": "old"}, "rdei"),
        ({"include": "**/.x/*"}, "h"),
        ({"include": "*.zip", "exclude": "z.zip/*.txt"}, "j"),
        ({"exclude": ["en/**", "in.*"]}, "d"),
    ]:
        assert "".join(texts(path, **options)["train"]) == expected, options
    assert "Nothing in" not in caplog.text
    texts(path, exclude=["*.zip", "fr"])
    assert "matches 'fr'" in caplog.text
    assert "'fr'" in advice(path, include="fr", exclude="*.zip")[0]


def test_globs_choose_among_named_files(write):
    paths = [write("a.txt", "a"), write("b.txt", "b")]
    assert texts(paths, exclude="b*") == {"train": ["a"]}
    assert left_out(paths, include="a*") == {str(paths[1]): "not included"}
    assert "Nothing is left" in advice(paths, exclude="*")[0]


@pytest.mark.parametrize("path", ["a[1].txt", "x/it's *.txt"])
def test_advice_matches_odd_names(path):
    (pattern,) = shlex.split(globs.quoted([globs.exactly(path)]))
    assert globs.names(pattern, path)
    assert not globs.covers(pattern, "y/" + path)


@pytest.mark.parametrize("form", ["folder", "bucket", "zip", "tar"])
def test_a_tree_of_code(form, lay):
    names = [".github/ci.yml", ".gitignore", "README", "a.txt", "b.txt.gz", "src/a.rs", "src/b.rs", "test/c.rs"]
    path = lay(form, {name: name.encode() for name in [*names, ".git/HEAD", ".git/refs/x"] if name != "b.txt.gz"})
    names.remove("b.txt.gz")
    _, (as_code, texts_alone) = advice(path)
    assert texts(path, **as_code) == texts(path, "path", **as_code) == {"train": names}
    assert texts(path, **texts_alone) == {"train": ["a.txt"]}
    assert list(left_out(path, **as_code).values()) == ["version control"] * (form != "tar")


def test_packed_repositories_are_opened(lay):
    path = lay("glob", {"a.zip": zipped({"x.py": b"x"}), "b.tgz": tarred({"y.py": b"y"})})
    assert texts(path, "path", format="code") == {"train": ["a.zip/x.py", "b.tgz/y.py"]}


def test_a_corpus_with_its_scripts_is_no_tree_of_code(lay):
    path = lay("folder", {"a.jsonl": jsonl("a"), "get.sh": b"x" * 99, "clean.py": b"x" * 99})
    assert texts(path) == {"train": ["a"]}


CARD = b"---\nconfigs:\n- config_name: default\n  data_files:\n  - {split: train, path: a.jsonl}\n%b---\n"


def test_a_card_in_an_archive(lay):
    files = {"README.md": CARD % b"  - {split: test, path: b.jsonl}\n", "a.jsonl": jsonl("a"), "b.jsonl": jsonl("b")}
    assert texts(lay("zip", files)) == texts(lay("folder", files)) == {"train": ["a"], "test": ["b"]}
    assert "Unpack it" in advice(lay("tar", files))[0]
    assert texts(lay("tar", {"README.md": CARD % b"", "a.jsonl": jsonl("a")})) == {"train": ["a"]}


@pytest.mark.parametrize(("method", "name"), [(9, "Deflate64"), (98, "method 98")])
def test_a_zip_that_cannot_be_unpacked_here(method, name, write):
    data = bytearray(zipped({"a.txt": b"a"}))
    data[8] = data[data.index(b"PK\1\2") + 10] = method
    assert f"{name}, which cannot be read here. Unpack" in advice(write("a.zip", bytes(data)))[0]


def test_a_command_that_lists_nothing_itself_is_still_told(lay, caplog):
    with spelling(command=True):
        load(lay("folder", {"a.txt": b"a", "b.png": b"b"}))
    assert "(of no known format): b.png" in caplog.text
