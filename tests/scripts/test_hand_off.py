"""What the trainers are told, and what the user is told about them."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
import yaml

from databundle import DataBundleError, TokenWindows

TEXTS = [f"number {n}" for n in range(30)]
PACKED = ("--pack", "best-fit", "--seq-length", 16)


@pytest.fixture
def make(cli, corpus):
    def make(prefix, *flags, texts=TEXTS):
        path = Path(f"{Path(prefix).name}.jsonl")
        if not path.exists():
            corpus(texts, path.name)
        outcome = cli("preprocess", "--input", path, "--tokenizer", "byte", "--output-prefix", prefix, *flags)
        assert outcome.status == 0, outcome.err
        return outcome

    return make


def neox(prefix):
    return yaml.safe_load(Path(f"{prefix}.meta/neox.yml").read_bytes())


def test_a_lone_pair_overrides_the_data_of_earlier_neox_files(make, tmp_path):
    assert 'a.meta/neox.yml last, and set split: "100,0,0"' in make("a").out
    lists = {f"{role}-data-paths": None for role in ("train", "valid", "test")}
    assert neox("a") == {"data-impl": "mmap", "data-path": str(tmp_path / "a_text_document"), **lists}
    assert '\n# split: "100,0,0"\n' in Path("a.meta/neox.yml").read_text()


@pytest.mark.parametrize(
    ("flags", "valid", "test", "evaluates"),
    [
        ("--split 1,1,1", "a_valid", "a_test", True),
        ("--split 1,1,0", "a_valid", "a_valid", True),
        ("--split 1,0,1", "a_train", "a_test", False),
        ("--shard-size 100", "a_00000", "a_00000", False),
    ],
)
def test_neox_gets_three_lists_and_nobody_evaluates_without_data(make, tmp_path, flags, valid, test, evaluates):
    summary, settings = make("a", *flags.split()).out, neox("a")
    assert all("-" in key and "_" not in key for key in settings) and settings["data-path"] is None
    assert settings["valid-data-paths"] == [f"{tmp_path}/{valid}_text_document"]
    assert settings["test-data-paths"] == [f"{tmp_path}/{test}_text_document"]
    assert (settings.get("eval-iters") == 0) == ("--eval-iters 0" in summary) == (not evaluates)


def test_any_path_survives_neox_yml(make, tmp_path):
    folder = 'x\x01\t\n\x7f\x85\x9b\u2028\ufffe"\\ é😀'
    make(f"{folder}/a")
    assert neox(f"{folder}/a")["data-path"] == str(tmp_path / folder / "a_text_document")


@pytest.mark.parametrize(
    ("flags", "padded"), [((), False), (PACKED, True), (("--max-length", 16, "--pad"), True)], ids=str
)
def test_padding_turns_off_megatrons_cached_mask(cli, make, flags, padded):
    for outcome in (make("a", *flags), cli("blend", "a"), cli("merge", "a", "--output-prefix", "m")):
        assert ("--reset-position-ids" in outcome.out) == ("GPT-NeoX masks no padding" in outcome.err) == padded
        assert "will train on the padding" not in outcome.err


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (("--pad-token", "65"), "(id 257)"),
        (("--pad-token", "256"), "(id 257)"),
        (("--eod-token", "257"), "a pad token of its own"),
    ],
)
def test_padding_that_megatron_will_not_mask_is_warned_of(make, flags, remedy):
    warnings = make("a", *PACKED, *flags).err
    assert "Megatron will train on the padding" in warnings and remedy in warnings


def test_packed_rows_come_with_advice_on_attention(make):
    assert make("a", *PACKED).err.count("--dataloader-inter-document-masking") == 1
    assert "--dataloader-inter-document-masking" not in make("b").err


def test_more_pairs_than_neox_takes_are_warned_of(cli, make):
    assert "at most 254" in make("a", "--shard-size", 1, texts=["x"] * 255).err
    pairs = sorted(Path().glob("a_*.bin"))
    shutil.rmtree("a.meta")
    assert "train has 255" in cli("blend", *pairs).err
    assert "at most 254" not in cli("blend", *pairs[1:]).err


def test_several_validation_pairs_are_also_listed_without_weights(cli, make):
    name = "megatron_data_args_full_validation.json"
    assert name in make("a", "--split", "1,1,1", "--shard-size", 40).err
    assert name in cli("blend", "a").err
    weighted, plain = (json.loads(Path("blend.meta", file).read_text()) for file in ("megatron_data_args.json", name))
    assert plain == weighted | {"valid": weighted["valid"][1::2]}
    make("a", "--split", "1,1,1", "--overwrite")
    cli("blend", "a")
    assert not list(Path().rglob(name))


def test_blend_names_the_sources_that_the_validation_mix_lacks(cli, make):
    make("a", "--split", "1,1,0")
    make("b")
    warnings = cli("blend", "a", "b").err
    assert "validation mix leaves out b," in warnings and "test mix" not in warnings
    assert "leaves out" not in cli("blend", "a").err + cli("blend", "b").err


def test_blend_warns_of_sources_that_are_not_packed_alike(cli, make):
    make("a")
    make("b", *PACKED)
    make("c", *PACKED)
    make("d", *PACKED[:-1], 32)
    assert "a is unpacked, b is packed in rows of 16" in cli("blend", "a", "b").err
    assert "d is packed in rows of 32" in cli("blend", "b", "d").err
    assert "packed alike" not in cli("blend", "b", "c").err


@pytest.mark.parametrize("folder", ["old", 'o"l\\d é'])
def test_a_moved_run_gets_its_new_paths_and_keeps_its_edits(cli, make, tmp_path, folder):
    flags = ("--split", "1,1,1", "--shard-size", 40)
    make("new/a", *flags)
    expected = {path.name: path.read_text() for path in Path("new/a.meta").glob("*[xs]*.*") if "tok" not in path.name}
    shutil.rmtree("new")
    make(f"{folder}/a", *flags)
    edit = 'vocab-file: "/somewhere/vocab.json"\n'
    with open(f"{folder}/a.meta/neox.yml", "a") as file:
        file.write(edit)
    assert "folder that the run was in" not in cli("verify", f"{folder}/a").err
    Path(folder).rename("new")
    assert "folder that the run was in" in cli("verify", "new/a").err
    assert "nothing to do" in make("new/a", *flags).err
    assert Path("new/a.meta/neox.yml").read_text() == expected["neox.yml"] + edit
    for name in ("megatron_data_args.json", "megatron_data_args_full_validation.json"):
        assert Path("new/a.meta", name).read_text() == expected[name]
    assert "folder that the run was in" not in cli("verify", "new/a").err


def test_the_first_releases_neox_yml_is_pointed_out_and_can_be_renewed(make, tmp_path):
    make("a")
    Path("a.meta/neox.yml").write_text(f'data_impl: mmap\ndata_path: "{tmp_path}/a_text_document"\n')
    assert "Delete it and run" in make("a").err
    Path("a.meta/neox.yml").unlink()
    make("a")
    assert neox("a")["data-impl"] == "mmap"


def test_windows_follow_their_weights_until_every_window_has_come(make):
    for prefix, letters in (("a", "abcdefghijklm"), ("b", "ABCDEFGHIJKLMNOPQRSTUVWXYZ"), ("c", "0123456789")):
        make(prefix, texts=[letters])
    windows = TokenWindows({"a": 5, "b": 3, "c": 2}, 1)
    firsts = [chr(window[0]) for window in windows]
    assert [0 if c.islower() else 1 if c.isupper() else 2 for c in firsts[:10]] == [0, 1, 2, 0, 1, 0, 2, 0, 1, 0]
    assert len(set(firsts)) == 13 + 26 + 10 > len(set(firsts[:-1]))
    lower = [c for c in firsts if c.islower()]
    assert lower[:13] == [chr(window[0]) for window in TokenWindows("a", 1)]
    assert lower[:13] != lower[13:26] and sorted(lower[:13]) == sorted(lower[13:26])
    for weights in ({"a": 0, "b": 1}, {"a": float("nan")}, {}):
        with pytest.raises(DataBundleError, match="weight"):
            TokenWindows(weights, 1)


def test_a_long_mix_repeats_its_pattern_and_skips_no_sample(monkeypatch):
    from databundle.tools import blend_order

    monkeypatch.setattr(blend_order, "PERIOD", 100)
    order, taken = blend_order.BlendOrder([0.61, 0.29, 0.1], [50, 50, 100]), Counter()
    for position in range(order.length):
        source, sample = order.at(position)
        assert sample == taken[source]
        taken[source] += 1
    assert taken[2] == 100 and source == 2 and (taken[0], taken[1]) == pytest.approx((610, 290), abs=6)
    huge = blend_order.BlendOrder([1, 1], [10**15, 10**15])
    assert huge.at(huge.length - 1) == (1, 10**15 - 1)
    with pytest.raises(DataBundleError, match="less than one sample in 100"):
        blend_order.BlendOrder([1, 1e-9], [5, 5])
