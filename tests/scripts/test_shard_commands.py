"""verify, inspect, merge and blend, and shards as input."""

import json
import shutil
import struct
import zipfile
from functools import reduce
from operator import getitem
from pathlib import Path

import pyarrow.parquet
import pytest
import yaml

from databundle import DataBundle, DataBundleError, IndexedDataset, inspect_shards, verify
from databundle.loaders import load

TEXTS = ["first", "second one", "third \x1b[31m", "fourth"]
PAIR = "a_text_document"


@pytest.fixture
def make(cli, corpus):
    def make(prefix="a", texts=TEXTS, *flags):
        path = corpus(texts, f"{Path(prefix).name}.jsonl")[0]
        outcome = cli("preprocess", "--input", path, "--tokenizer", "byte", "--output-prefix", prefix, *flags)
        assert outcome.status == 0, outcome.err

    return make


def patch(name, offset, data):
    with open(name, "r+b") as file:
        file.seek(offset)
        file.write(data)


def cut(name, size):
    Path(name).write_bytes(Path(name).read_bytes()[:-size])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: patch(PAIR + ".bin", 14, b"X"), "document 1: its ids have changed"),
        (lambda: cut(PAIR + ".bin", 2), "It ends in document 3"),
        (lambda: cut(PAIR + ".idx", 8), "cut short"),
        (lambda: shutil.copy("b_text_document.idx", PAIR + ".idx"), "checksum"),
        (lambda: patch(PAIR + ".bin", 32, b"A\0"), "document 1: it ends in the id 65"),
        (lambda: patch(PAIR + ".bin", 36, b"\xff\xff"), "document 2: the id 65535"),
        (lambda: patch(PAIR + ".idx", 18, struct.pack("<Q", 2**60)), "header claims"),
        (lambda: patch(PAIR + ".idx", 34 + 16 + 8, b"\x02"), "document 1: sequence 1"),
        (lambda: patch(PAIR + ".idx", 34 + 48 + 16, b"\x00"), "goes backwards"),
        (lambda: patch(PAIR + ".idx", 0, b"TNT"), "not a Megatron index"),
        (lambda: Path(PAIR + ".bin").unlink(), "does not exist"),
        (lambda: cut("a.meta/provenance/" + PAIR + ".parquet", 1), "checksum"),
        (lambda: cut("a.meta/manifest.json", 9), "damaged"),
    ],
)
def test_verify_catches(cli, make, damage, message):
    make()
    make("b", TEXTS[::-1])
    assert cli("verify", "a").status == 0
    damage()
    outcome = cli("verify", "a")
    assert outcome.status == 1 and message in outcome.err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"records_read": 4', '"records_read": 5', "add up"), ('"version": 1', '"version": 3', "Upgrade")],
)
def test_verify_reads_the_manifest_critically(cli, make, old, new, message):
    make()
    manifest = Path("a.meta/manifest.json")
    manifest.write_text(manifest.read_text().replace(old, new))
    assert message in cli("verify", "a").err


def places_in(value, path=()):
    """The path to every value in some JSON, but for the insides of those whose keys are free."""
    yield path
    if isinstance(value, dict | list) and not {"load", "arguments"} & set(path):
        for key in value if isinstance(value, dict) else range(len(value)):
            if not ("pipes" in path and isinstance(key, str) and key not in ("pipe", "arguments")):
                yield from places_in(value[key], (*path, key))


def test_verify_names_any_wrong_type_or_missing_key_in_a_manifest(make):
    make("a", TEXTS, "--pack", "concat", "--seq-length", 8)
    file = Path("a.meta/manifest.json")
    sound = file.read_text()
    named_by_the_run = ("libraries", "special_ids", "dropped", "other", "splits", "inputs")
    paths = [path for path in places_in(json.loads(sound)) if path]
    assert ("run", "readings", 0, "splits", "train", "packing", "pad_id") in paths
    for *parents, last in paths:
        optional = (
            isinstance(last, int)
            or last in ("arguments", "contents", "run_version")
            or {*parents[-1:]} & {*named_by_the_run}
        )
        for remove in (False,) if optional else (False, True):
            manifest = json.loads(sound)
            parent = reduce(getitem, parents, manifest)
            parent[last] = 0.5  # No entry is a fraction.
            if remove:
                del parent[last]
            file.write_text(json.dumps(manifest))
            with pytest.raises(DataBundleError, match=r"manifest\.json is damaged: .*overwrite"):
                verify("a")


def edit_manifest(change):
    file = Path("a.meta/manifest.json")
    manifest = json.loads(file.read_text())
    result = change(manifest)
    file.write_text(json.dumps(manifest))
    return result


def test_verify_allows_keys_that_it_does_not_know(make):
    make()
    for path in [(), ("splits", "train"), ("pipes", 0)]:
        edit_manifest(lambda m, path=path: reduce(getitem, path, m["run"]["readings"][0]).update(later=[1]))
    assert "checksums" in verify("a").passed


def test_verify_cannot_rebuild_the_source_from_damaged_steps(cli, make):
    make()
    edit_manifest(lambda manifest: manifest["run"]["readings"][0]["pipes"][0].pop("arguments"))
    assert "damaged: run.readings cannot be rebuilt" in cli("verify", "a", "--source").err


@pytest.mark.parametrize("files_too", [False, True])
@pytest.mark.parametrize("packing", [[], ["--pack", "concat"], ["--pack", "best-fit"]])
@pytest.mark.parametrize("parts", [[], ["--shard-size", 64], ["--split", "1,1,1"]])
def test_verify_misses_a_pair_that_was_removed_from_the_manifest(cli, make, parts, packing, files_too):
    make("a", [[f"number {n}", "x" * n] for n in range(1, 30)], *parts, *packing, *["--seq-length", 16] * bool(packing))
    assert cli("verify", "a").status == 0
    removed = edit_manifest(lambda manifest: manifest["pairs"].pop())
    for file in list(Path().rglob(removed["name"] + ".*")) if files_too else ():
        file.unlink()
    outcome = cli("verify", "a")
    assert outcome.status == 1 and "a.meta/manifest.json" in outcome.err


@pytest.mark.parametrize("name", ["a", PAIR, PAIR + ".bin", PAIR + ".idx"])
def test_without_a_manifest_verify_says_what_it_skipped(cli, make, name):
    make("a", TEXTS, "--no-append-eod")
    assert "ok       checksums" in cli("verify", name).out
    shutil.rmtree("a.meta")
    assert "skipped  EOD at each document's end: there is no manifest; pass --tokenizer" in cli("verify", name).out
    assert "document 0: it ends in the id 116" in cli("verify", name, "--tokenizer", "byte").err


def test_verify_compares_with_the_source(cli, make, corpus):
    make("a", [*TEXTS, "caf\xc3\xa9 \ud800"], "--ftfy", "--max-length", 9)
    assert "encoded again (5 documents)" in cli("verify", "a", "--source").out
    corpus([TEXTS[0], "edited", *TEXTS[2:]], "a.jsonl")
    assert "document 1: " in (error := cli("verify", "a", "--source").err)
    assert "a.jsonl, line 2 gives other ids" in error


def test_inspect_traces_a_token_to_its_line(cli, make):
    make("a", ["", *TEXTS], "--shard-size", 20)
    figures = json.loads(cli("inspect", "a", "--json").out)
    assert (figures["documents"], figures["tokens"], figures["dtype"]) == (4, 36, "uint16")
    assert (figures["document_lengths"]["min"], figures["document_lengths"]["max"]) == (6, 12)
    shown = cli("inspect", "a", "--token-offset", 18).out
    assert "a.jsonl, line 4  <- here" in shown
    assert "t[[h]]ird \\x1b[31m" in shown and "\x1b" not in shown
    assert json.loads(cli("inspect", "a", "--doc", 2, "--json").out)["text"].startswith(TEXTS[2])
    assert cli("inspect", "a", "--doc", 4).status == 2


@pytest.mark.parametrize("offset", [0, 600_003, 1_200_000])
def test_inspect_reads_only_the_context_of_a_token_in_a_huge_document(cli, make, offset):
    text = "0123456789" * 120_000
    make("a", ["first", [text[n : n + 1000] for n in range(0, len(text), 1000)]])
    found, first = inspect_shards("a", token_offset=6 + offset), max(offset - 200, 0)
    assert found["excerpt"] == {"position": first, "document_tokens": 1_200_001}
    assert found["ids"] == [*text.encode(), 256][first : offset + 201]
    assert found["context"][0] == text[first:offset] and "".join(found["context"]) == found["text"]
    assert len(found["sources"]) <= 2 and (found["position"], found["padding"]) == (offset, 0)
    shown = cli("inspect", "a", "--token-offset", 6 + offset).out
    token = [*text.encode(), 256][offset]
    assert f"1,200,001 tokens from offset 6; the token asked for is its number {offset:,}, id {token}" in shown
    assert shown.count("a.jsonl, line 2  <- here") == 1


def test_inspect_gives_an_ordinary_document_whole(make):
    make("a", ["x" * 5000])
    found = inspect_shards("a", token_offset=2500)
    assert len(found["ids"]) == 5001 and found["text"].startswith("x" * 5000) and "excerpt" not in found


def test_inspect_gives_every_source_of_a_packed_row(cli, make):
    make("a", TEXTS, "--pack", "concat", "--seq-length", 10)
    sources = json.loads(cli("inspect", "a", "--doc", 1, "--json").out)["sources"]
    assert [(s["line"], s["offset"], s["tokens"], s["position"]) for s in sources] == [(2, 4, 7, 0), (3, 0, 3, 7)]


def test_merge_equals_one_run(cli, make, pairs_in):
    make("a", TEXTS[:1])
    make("b", [["two", "sequences"], "", *TEXTS], "--shard-size", 20)
    make("whole/m", [*TEXTS[:1], ["two", "sequences"], "", *TEXTS])
    assert cli("merge", "a", "b", "--output-prefix", "joined/m").status == 0
    assert pairs_in("joined") == pairs_in("whole") != {}
    counts = [json.loads(Path(f"{run}/m.meta/manifest.json").read_text())["counts"] for run in ("joined", "whole")]
    assert counts[0] == counts[1]
    rows = pyarrow.parquet.read_table("joined/m.meta/provenance/m_text_document.parquet").to_pylist()
    assert [(row["document"], Path(row["file"]).stem, row["line"]) for row in rows[:4]] == [
        (0, "a", 1), (1, "b", 1), (1, "b", 1), (2, "b", 3),
    ]  # fmt: skip
    assert cli("verify", "joined/m", "--source").status == 0
    assert "--overwrite" in cli("merge", "a", "b", "--output-prefix", "joined/m").err


def test_merge_takes_pairs_from_elsewhere_but_not_damaged_ones(cli, make):
    make("a")
    make("b")
    shutil.rmtree("b.meta")
    assert cli("merge", "a", "b_text_document.bin", "--output-prefix", "m").status == 0
    assert cli("verify", "m", "--source").status == 0
    assert "b_text_document.bin, row 2" in cli("inspect", "m", "--doc", 5).out
    patch(PAIR + ".bin", 0, b"X")
    assert "checksum" in cli("merge", "a", "b", "--output-prefix", "n").err
    assert not list(Path().glob("n[._]*"))


@pytest.mark.parametrize("command", ["merge", "blend"])
def test_mixed_tokenizers_and_dtypes_are_refused(cli, make, command):
    make("a")
    make("b", ["1 2"], "--tokenizer", "ids:70000")
    assert "different tokenizers" in cli(command, "a", "b", "--output-prefix", "m").err
    shutil.rmtree("b.meta")
    assert "different dtypes" in cli(command, "a", "b", "--output-prefix", "m").err


def test_blend_divides_each_weight_among_shards_by_tokens(cli, make, tmp_path):
    make("a", ["x" * 29, "x" * 9], "--shard-size", 30)
    make("b", ["x" * 9])
    outcome = cli("blend", 4, "a", 1, "b", "--total-tokens", 100)
    assert [line.split() for line in outcome.out.splitlines()[1:3]] == [
        ["80.0%", "40", "2.00", "a"],
        ["20.0%", "10", "2.00", "b"],
    ]
    paths = [str(tmp_path / f"{name}_text_document") for name in ("a_00000", "a_00001", "b")]
    train = json.loads(Path("blend.meta/megatron_data_args.json").read_text())["train"]
    assert (train[::2], train[1::2]) == (["0.6", "0.2", "0.2"], paths)
    neox = yaml.safe_load(Path("blend.meta/neox.yml").read_text())
    assert (neox["train-data-paths"], neox["train-data-weights"]) == (paths, [0.6, 0.2, 0.2])
    assert [cli("blend", *words).status for words in (["1", "a", "b"], ["0", "a"], ["a", "a"])] == [2, 2, 2]


@pytest.mark.parametrize("flags", [["--max-length", 4], ["--shuffle", "--pack", "best-fit", "--seq-length", 8], []])
def test_shards_as_input_equal_text_as_input(cli, make, pairs_in, flags, small_batches):
    texts = [*TEXTS, ["two", "sequences"], *(f"number {n}" for n in range(900))]
    make("a", texts)
    make("direct/b", texts, *flags)
    assert cli("preprocess", "--input", "a", "--output-prefix", "again/b", *flags).status == 0
    assert pairs_in("again") == pairs_in("direct") != {}
    assert cli("verify", "again/b", "--source").status == 0


def test_damaged_shards_are_no_input(cli, make):
    make()
    patch(PAIR + ".bin", 0, b"X")
    assert "checksum" in cli("preprocess", "--input", "a", "--output-prefix", "b").err


def test_held_out_pairs_are_known_by_name_without_a_manifest(cli, make):
    make("a", [str(n) for n in range(30)], "--split", "1,1,1")
    assert "ok       checksums" in cli("verify", "a_valid").out
    shutil.rmtree("a.meta")
    cli("blend", "a")
    blends = json.loads(Path("blend.meta/megatron_data_args.json").read_text())
    assert {role: [Path(path).name for path in paths] for role, paths in blends.items()} == {
        role: [f"a_{role}_text_document"] for role in ("train", "valid", "test")
    }


def test_splits_that_trainers_do_not_know_are_warned_of(cli, corpus):
    outcome = cli("preprocess", "--input", f"en={corpus(3)[0]}", f"de={corpus(3, 'b.jsonl')[0]}", "--tokenizer", "byte")
    assert "leave out the splits ['de', 'en']" in outcome.err and "Train with" not in outcome.out


def test_packed_and_plain_runs_merge_into_one_that_verifies(cli, make):
    make("a")
    make("b", ["a", "b"], "--pack", "concat", "--seq-length", 4)
    assert [cli("merge", "a", "b", "--output-prefix", "m").status, cli("verify", "m", "--source").status] == [0, 0]


def test_shards_load_with_their_tokenizer(make):
    make()
    bundle = load(PAIR + ".bin")
    assert bundle["train"][1]["input_ids"] == IndexedDataset(PAIR)[1].tolist()
    assert bundle.get_vocab("input_ids").tokenizer.decode(bundle["train"][0]["input_ids"][:-1]) == "first"


def test_what_format_version_1_stored_opens(cli):
    zipfile.ZipFile(Path(__file__).parent / "stored_v1.zip").extractall()
    assert cli("verify", "v1").out.count("ok  ") == 5
    assert "second one" in cli("inspect", "v1", "--doc", 1).out
    bundle = DataBundle.load("bundle_v1")
    assert bundle["train"]["extra"] == [(1, 2), {"a": None}, 1.5]
    assert bundle["train"].collator(list(bundle["train"][:2]))["input_ids"][0].tolist()[4:7] == [116, 256, 7]
    assert (bundle.get_vocab("words")["a"], bundle.get_vocab("input_ids").eod_id) == (3, 256)
