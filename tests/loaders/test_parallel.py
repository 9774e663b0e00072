"""Parallel text."""

import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from databundle import DataBundleError
from databundle.loaders import load

_LINE = st.text("ab é\u2028\x0c\r", max_size=200).map(lambda line: line.rstrip("\r"))


@given(st.lists(st.tuples(_LINE, _LINE), max_size=30), st.sampled_from(["\n", "\r\n"]), st.integers(1, 30))
def test_lines_stay_together(read, write, small_batches, pairs, end, limit):
    left, right = ([pair[side] for pair in pairs] for side in (0, 1))
    paths = [
        write("a.de", "\ufeff" + "".join(line + end for line in left)),
        write("a.en.gz", gzip.compress("".join(line + "\n" for line in right).encode())),
    ]
    for plainly in ({}, {"json_keys": "source", "columns": "target"}):
        found = read(paths, format="parallel", **plainly)
        assert (found["source"], found["target"], found.lines) == (left, right, list(range(1, len(pairs) + 1)))
    assert read(paths, format="parallel", limit=limit)["target"] == right[:limit]


def test_splits_names_and_globs(write, tmp_path):
    for name, text in {"a.de": "eins\rzwei\r", "a.en": "one\ntwo", "b.de": "drei", "b.en": "three\n"}.items():
        write(name, text)
    paths = {"train": [tmp_path / "*.de", tmp_path / "*.en"], "dev": [tmp_path / "b.de", tmp_path / "b.en"]}
    bundle = load(paths, format="parallel", headers=["de", "en"])
    assert [(row["de"], row["en"]) for row in bundle["train"]] == [("eins", "one"), ("zwei", "two"), ("drei", "three")]
    assert bundle["dev"]["en"] == ["three"]
    write("c.de", "vier")
    with pytest.raises(DataBundleError, match=r"\*.de has 3, .*\*.en has 2"):
        load(paths, format="parallel")


@pytest.mark.parametrize("options", [{}, {"limit": 1}, {"on_error": "skip"}])
def test_unequal_files_are_refused_at_once(write, options):
    with pytest.raises(DataBundleError, match=r"a\.de has 2 lines and .*a\.en has 3 lines"):
        load([write("a.de", "a\nb\n"), write("a.en", "a\nb\n\n")], format="parallel", **options)


def test_wrong_arguments(write):
    path = write("a.de", "a")
    with pytest.raises(DataBundleError, match="one path for each of the fields"):
        load([path] * 3, format="parallel")
    with pytest.raises(DataBundleError, match="without 'de'"):
        load([path] * 2, format="parallel", json_keys=["de", "en"])


def test_a_bad_line_takes_its_partner(read, write, any_batches):
    paths = [write("a.de", "a\nb\nc\n"), write("a.en", b"A\n\xff\nC\n")]
    with pytest.raises(DataBundleError, match=r"a\.en, line 2"):
        read(paths, format="parallel")
    found = read(paths, format="parallel", on_error="skip")
    assert (found["source"], found["target"]) == (["a", "c"], ["A", "C"])


def test_a_change_of_the_second_file_is_noticed(write):
    bundle = load([write("a.de", "a\n"), write("a.en", "A\n")], format="parallel")
    write("a.en", "Another\n")
    with pytest.raises(DataBundleError, match=r"a\.en has changed"):
        list(bundle["train"])


def test_a_run_grows_and_is_verified(cli, write, small_batches):
    command = "preprocess --input *.de *.en --format parallel --headers de en --json-keys de en --tokenizer byte"
    command += " --no-append-eod --output-format jsonl --output-prefix out/pairs --incremental"
    pairs = [(f"Satz {n}" * (n != 3), f"sentence {n}") for n in range(60)]
    for name, part in {"a": pairs[:40], "b": pairs[40:]}.items():
        write(f"{name}.de", "".join(de + "\n" for de, _ in part))
        write(f"{name}.en", "".join(en + "\n" for _, en in part))
        assert (outcome := cli(*command.split())).status == 0, outcome.err
    assert (outcome := cli("verify", "out/pairs", "--source")).status == 0, outcome.err
    rows = [json.loads(line) for path in sorted(Path("out").glob("*.jsonl")) for line in path.read_text().splitlines()]
    assert [tuple(bytes(ids).decode() for ids in row.values()) for row in rows] == pairs


def test_dropped_pairs_are_shown(cli, write):
    write("a.de", "ein langer Satz\nkurz\n"), write("a.en", "a long sentence\nbrief\n")
    command = "preprocess --input a.de a.en --format parallel --json-keys source target --tokenizer byte"
    assert (outcome := cli(*command.split(), "--min-length", 10, "--output-prefix", "out/a")).status == 0, outcome.err
    assert "kurz" in cli("inspect", "out/a", "--dropped", "under 10 tokens").out
