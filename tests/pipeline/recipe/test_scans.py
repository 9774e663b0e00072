"""A Scan names the copy that stayed, meets the keys of earlier runs, and goes on from every phase."""

import json
import os
import re
import uuid
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from databundle import DataBundle, DataBundleError, DataSet, write_megatron
from databundle.base import storage
from databundle.loaders import load
from databundle.pipes import AppendEOD, Deduplicate, Shuffle, Tokenize
from databundle.pipes.deduplicate.exact import ExactCopies
from databundle.recipe.keys import by_hash, firsts

pytestmark = pytest.mark.usefixtures("small_batches")

ALL = ("exact", "near", "lines")
BANNER = "Subscribe to our newsletter to hear about all of our offers."


def write(source, prefix, *methods, against=(), threshold=None, **options):
    pipe = Deduplicate(*methods, against=against, threshold=threshold) | Tokenize("byte") | AppendEOD()
    bundle = source if isinstance(source, DataBundle) else load(source)
    return write_megatron(pipe.process(bundle), prefix, show_progress_bar=False, **options)


def matches(prefix):
    rows = pq.read_table(f"{prefix}.meta/dropped.parquet").to_pylist()
    return {(Path(r["file"]).stem, r["line"]): (Path(r["match_file"]).stem, r["match_line"]) for r in rows}


def essay(number, start=0, stop=12):
    return " ".join(f"w{number}x{word}" for word in range(start, stop))


@given(st.lists(st.tuples(st.sampled_from([0, 1, 2, 2**63, 2**63 + 1, 2**64 - 1]), st.integers(0, 2))))
def test_keys_are_sorted_and_grouped_even_where_hashes_collide(pairs):
    keys = np.array([(*pair, n) for n, pair in enumerate(pairs)], [("hash", "<u8"), ("rest", "<u8"), ("at", "<i8")])
    ordered = by_hash(keys)
    assert ordered.tolist() == sorted(keys.tolist(), key=lambda key: key[0])
    assert ordered["at"][firsts(ordered, ("hash", "rest"))].tolist() == [pairs.index(pairs[n]) for n in ordered["at"]]


ROWS = st.lists(
    st.tuples(st.sampled_from(["", "a", "ab", "long " * 300]), st.sampled_from([(), ("b",), ("a", "b"), ("ab",)])),
    min_size=1,
    max_size=8,
)


@settings(max_examples=8)
@given(earlier=st.lists(ROWS, max_size=2), train=ROWS, valid=ROWS)
def test_exact_equals_a_set_with_splits_fields_and_earlier_runs(tmp_path, earlier, train, valid):
    def bundle(**splits):
        columns = {name: ([a for a, _ in rows], [[*b] for _, b in rows]) for name, rows in splits.items()}
        return DataBundle(datasets={name: DataSet({"text": a, "more": b}) for name, (a, b) in columns.items()})

    prefixes = [tmp_path / uuid.uuid4().hex for _ in earlier]
    for prefix, rows in zip(prefixes, earlier, strict=True):
        pipe = Deduplicate(field_name=["text", "more"]) | Tokenize("byte")
        write_megatron(pipe.process(bundle(train=[*rows, ("never empty", ("x",))])), prefix, show_progress_bar=False)
    seen, expected = {row for rows in earlier for row in rows}, {"valid": [], "train": []}
    for name, rows in (("valid", valid), ("train", train)):
        for row in rows:
            expected[name] += [row] * (row not in seen or row == ("", ()))
            seen.add(row)
    found = Deduplicate(field_name=["text", "more"], against=prefixes).process(bundle(train=train, valid=valid))
    assert {name: [(row["text"], tuple(row["more"])) for row in found[name]] for name in found} == expected


@pytest.mark.parametrize("shuffled", [False, True])
def test_the_copy_that_stayed_has_its_final_line(corpus, tmp_path, shuffled):
    """The first file has three partitions, and each has copies that stay."""
    texts = {"a": [f"text {n % 110} " * 20 for n in range(130)], "b": [f"text {n} " * 20 for n in range(105, 115)] * 2}
    bundle = load([corpus(each, f"{name}.jsonl")[0] for name, each in texts.items()])
    rows = [((name, line), text) for name, each in texts.items() for line, text in enumerate(each, 1)]
    if shuffled:
        order = Shuffle(1).process(DataBundle(datasets={"train": DataSet({"n": list(range(len(rows)))})}))
        rows, bundle = [rows[row["n"]] for row in order["train"]], Shuffle(1).process(bundle)
    write(bundle, tmp_path / "out")
    first = {text: place for place, text in reversed(rows)}
    assert matches(tmp_path / "out") == {place: first[text] for place, text in rows if first[text] != place}


@pytest.mark.parametrize("earlier", ["same", "other"])
def test_one_text_with_very_many_copies_is_reduced_in_portions(corpus, tmp_path, monkeypatch, earlier):
    write(corpus([earlier], "old.jsonl")[0], tmp_path / "old")
    sizes, reduce = [], ExactCopies.reduce
    monkeypatch.setattr(ExactCopies, "reduce", lambda scan, keys: sizes.append(len(keys)) or reduce(scan, keys))
    write(corpus(["same"] * 300 + ["last"], "new.jsonl")[0], tmp_path / "new", against=tmp_path / "old")
    assert max(sizes) < 200
    first = ("old", 1) if earlier == "same" else ("new", 1)
    assert matches(tmp_path / "new") == {("new", line): first for line in range(1, 301) if ("new", line) != first}
    later = load(corpus(["same", "last"], "later.jsonl")[0])
    assert len(Deduplicate(against=tmp_path / "new").process(later)["train"]) == (earlier == "same")


def test_against_drops_old_and_new_copies_and_names_them(corpus, tmp_path, cli):
    write(corpus([essay(n) for n in range(120)], "old.jsonl")[0], tmp_path / "old", "exact", "near")
    new = corpus([essay(119), essay(500), essay(500), essay(110).upper(), essay(3), essay(501)], "new.jsonl")[0]
    write(new, tmp_path / "new", "exact", "near", against=tmp_path / "old")
    kept = {1: ("old", 120), 3: ("new", 2), 4: ("old", 111), 5: ("old", 4)}
    assert matches(tmp_path / "new") == {("new", line): place for line, place in kept.items()}
    assert cli("verify", "new", "--source").status == 0

    write(corpus([essay(500)], "other.jsonl")[0], tmp_path / "old", "exact", "near", overwrite=True)
    with pytest.raises(DataBundleError, match="against_keys"):
        write(new, tmp_path / "new", "exact", "near", against=tmp_path / "old")
    assert "no longer those" in cli("verify", "new", "--source").err


def test_the_keys_of_a_dropped_document_lead_to_the_survivor(corpus, tmp_path):
    chain = [essay(0, start, start + 200) for start in range(0, 200, 5)]
    write(corpus(["other", *chain], "old.jsonl")[0], tmp_path / "old", "near")
    assert set(matches(tmp_path / "old").values()) == {("old", 2)}
    write(corpus([chain[-1], "new"], "new.jsonl")[0], tmp_path / "new", "near", against=tmp_path / "old")
    assert matches(tmp_path / "new") == {("new", 1): ("old", 2)}


def test_lines_meet_the_same_field_of_a_run_in_an_object_store():
    def bundle(text, title):
        return DataBundle(datasets={"train": DataSet({"text": [text], "title": [title]})})

    prefix, lines = f"memory://{uuid.uuid4().hex}/a", partial(Deduplicate, "lines", field_name=["text", "title"])
    write_megatron((lines() | Tokenize("byte")).process(bundle(BANNER, "a")), prefix, show_progress_bar=False)
    (row,) = lines(against=prefix).process(bundle(f"{BANNER}\nb", f"{BANNER}\nb"))["train"]
    assert (row["text"], row["title"]) == ("b", f"{BANNER}\nb")


def test_unfit_keys_are_refused_before_any_work(corpus, tmp_path):
    path, old = corpus([essay(1), essay(2)])[0], tmp_path / "old"

    def refused(message, *methods, **options):
        with pytest.raises(DataBundleError, match=message):
            write(path, tmp_path / "new", *methods, against=old, **options)
        assert not list(tmp_path.glob("new.meta/**/*.keys"))

    refused("no finished run")
    write_megatron(Tokenize("byte").process(load(path)), old)
    refused("not deduplicated. Write it again with")
    write(path, old, "exact", "near", overwrite=True)
    refused("no keys for lines", "lines")
    refused("bands was 14 and is now", "near", threshold=0.5)
    for ending in ("keys", "places", "json"):
        file = next(tmp_path.glob(f"old.meta/keys/*near*.{ending}"))
        data = file.read_bytes()
        file.write_bytes(bytes([data[0] ^ 1]) + data[1:])
        refused(re.escape(f"{file} is damaged"), "exact", "near")
        file.unlink()
        refused(re.escape(f"{file} is missing"), "exact", "near")
        file.write_bytes(data)


def test_every_phase_goes_on_after_a_kill_and_on_any_workers(corpus, tmp_path, pairs_in, dies_at_step, monkeypatch):
    texts = [(essay(n % 14).upper() if n % 3 else essay(n % 14)) + f"\n{BANNER}" for n in range(40)]
    paths = [corpus(texts * 2)[0], corpus([BANNER, essay(20)], "more.jsonl")[0]]
    write(corpus([texts[5]], "old.jsonl")[0], tmp_path / "old", *ALL)

    def run(name, **options):
        return write(paths, tmp_path / name / "a", *ALL, against=tmp_path / "old", **options)

    whole = run("whole", num_proc=2).manifest
    assert set(whole["counts"]["text"]["dropped"]) == {"exact duplicate", "near duplicate", "only repeated lines"}
    for rank in (1, 0):
        run("array", rank=rank, world_size=2)
    assert run("array", world_size=2).manifest == whole

    put = storage.put

    def put_or_die(last, address, data):
        assert not (address.endswith(".done") and "/scan" in address and os.path.exists(address)), "done twice"
        return os._exit(9) if last and re.search(last, address) else put(address, data)

    phases = ["keys/1.done", "reduced/0.done", "concluded.done", "placed/0.done", r"stored/1.done", "decided"]
    for last in [f"scan{n}/{phase}" for n in range(3) for phase in phases if n == 1 or "concluded" not in phase]:
        monkeypatch.setattr(storage, "put", partial(put_or_die, last))
        assert dies_at_step(-1, partial(run, "killed", num_proc=1)), last
    monkeypatch.setattr(storage, "put", partial(put_or_die, None))
    assert run("killed", num_proc=1).manifest == whole
    assert pairs_in(tmp_path / "killed") == pairs_in(tmp_path / "whole") == pairs_in(tmp_path / "array") != {}
    assert json.loads((tmp_path / "killed/a.meta/manifest.json").read_text())["stored_keys"]
