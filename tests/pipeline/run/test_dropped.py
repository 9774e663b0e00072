"""Every record is written or listed as dropped, whatever the steps, the workers and the interruptions."""

import json
import os
import random
import re
import shlex
import shutil
from collections import Counter
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from databundle import DataBundle, DataBundleError, merge, verify, write_megatron, write_report
from databundle.execution.crew import Crew
from databundle.loaders import load
from databundle.pipes import Deduplicate, Pack, Shuffle, Split, Tokenize
from databundle.pipes.filtering import Filter, Verdicts
from databundle.recipe.recipe import recipe_of
from databundle.run.part_writing import PartWriting
from databundle.run.parts import Parts

pytestmark = pytest.mark.usefixtures("small_batches")


class Without(Filter):
    """Drops the texts, or the byte ids, that have one of some letters."""

    def __init__(self, letters, field_name="text", holds_gil=False):
        self.letters, self.field_name, self.holds_gil = letters, field_name, holds_gil

    def code(self, text):
        return next((number for number, letter in enumerate(self.letters, 1) if letter in text), 0)

    def judge(self, batch):
        cells = batch[self.field_name].to_pylist()
        texts = [cell if isinstance(cell, str) else "".join(map(chr, cell)) for cell in cells]
        return Verdicts(np.array(list(map(self.code, texts)), int), [f"has {letter}" for letter in self.letters])

    def describe(self):
        return {"pipe": "Without", "arguments": {"letters": self.letters, "field_name": self.field_name}}


def make_input(folder, chance):
    """Two files, of which the first spans partitions. Returns each place's record, with None for a bad one."""
    records = {}
    for name, lines in (("a.jsonl", 70), ("b.jsonl", 12)):
        rows = []
        for line in range(1, lines + 1):
            text = (
                "".join(chance.choices("abcdefghijklmnopé", k=3))
                if chance.random() < 0.8
                else chance.choice(["", "zz"])
            )
            record = {"text": text, "title": chance.choice(["", "t"]), "filler": "." * 100}
            records[str(folder / name), line] = record = None if chance.random() < 0.04 else record
            rows.append(json.dumps(record) if record else "{broken")
        (folder / name).write_text("\n".join(rows) + "\n")
    return records


def expected_drops(records, steps, keys):
    """The plain model: for each dropped place, the reason and the size in bytes."""
    dropped = {place: ("bad JSON", 0) for place, record in records.items() if record is None}
    for step in steps:
        seen = set()
        for place, record in records.items():
            if place in dropped:
                continue
            text = record["text"]
            if isinstance(step, Without) and (code := step.code(text)):
                dropped[place] = f"has {step.letters[code - 1]}", len(text.encode())
            elif isinstance(step, Deduplicate) and text and text in seen:
                dropped[place] = "exact duplicate", len(text.encode())
            seen.add(text)
    empty = (place for place, record in records.items() if place not in dropped and not any(map(record.get, keys)))
    return dropped | dict.fromkeys(empty, ("empty document", 0))


def listed(prefix):
    return pq.read_table(f"{prefix}.meta/dropped.parquet").to_pylist()


def written_places(prefix, key):
    files = Path(f"{prefix}.meta/provenance").glob(f"*_{key}_document.parquet")
    return [(row["file"], row["line"]) for file in files for row in pq.read_table(file).to_pylist() if row["last"]]


def killed_at(step, action):
    """Runs `action` in a child that vanishes before it puts its nth file in place."""
    if child := os.fork():
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, 9)
        return
    steps, real = count(), os.replace
    os.replace = lambda *names: os._exit(9) if next(steps) == step else real(*names)
    try:
        action()
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.parametrize("seed", range(14))
def test_read_equals_written_plus_dropped(tmp_path, seed):
    chance = random.Random(seed)
    records, keys = make_input(tmp_path, chance), chance.choice([["text"], ["text"], ["text", "title"]])
    steps = [Without("ba"), Without("c", holds_gil=seed % 4 == 0), Shuffle(seed), Split((2, 1)), Deduplicate()]
    steps = chance.sample(steps, chance.randint(1, 5))
    moved = [isinstance(step, Shuffle) for step in steps]
    if any(moved):  # The model keeps the first copy in the order of the input.
        steps = [step for n, step in enumerate(steps) if n <= moved.index(True) or not isinstance(step, Deduplicate)]
    steps += [Tokenize("byte", field_name=key, new_field_name=f"{key}_ids") for key in keys]
    steps += [Without("ed", "text_ids")] * chance.randint(0, 1)
    if len(keys) == 1 and chance.random() < 0.5:
        steps += [Pack(8, field_name="text_ids"), Without("~", "text_ids")][: chance.randint(1, 2)]

    def write(**options):
        bundle = load([tmp_path / "a.jsonl", tmp_path / "b.jsonl"], json_keys=keys, on_error="skip")
        assert any(partition.continues for partition in recipe_of(bundle["train"]).partitions)
        for step in steps:
            step.process(bundle)
        return write_megatron(bundle, tmp_path / "out/a", show_progress_bar=False, **options)

    if seed % 3 == 0:
        killed_at(chance.randint(2, 14), lambda: write(num_proc=1))
    elif seed % 6 == 1:
        write(rank=1, world_size=2), write(rank=0, world_size=2, num_proc=1)
    manifest = write(num_proc=chance.randint(1, 3), world_size=2 if seed % 6 == 1 else None).manifest

    dropped, rows = expected_drops(records, steps, keys), listed(tmp_path / "out/a")
    found = [((row["file"], row["line"]), (row["reason"], row["text_bytes"])) for row in rows]
    assert sorted(found) == sorted(dropped.items())
    reasons = Counter(reason for reason, _ in dropped.values())
    for key in keys:
        counts = manifest["counts"][key]
        assert (counts["records_read"], counts["written"]) == (len(records), len(records) - len(dropped))
        assert counts["dropped"] == reasons
        assert sorted(written_places(tmp_path / "out/a", key)) == sorted(records.keys() - dropped.keys())
    order = ["bad JSON"]
    for step in steps:
        order += [f"has {letter}" for letter in getattr(step, "letters", "")]
        order += ["exact duplicate"] * isinstance(step, Deduplicate)
    assert list(manifest["dropped"]) == [reason for reason in [*order, "empty document"] if reason in reasons]
    assert not any("unlisted" in loss for loss in manifest["dropped"].values())
    verify(tmp_path / "out/a")


def filtered(path, *steps):
    bundle = load(path)
    for step in [*steps, Tokenize("byte")]:
        step.process(bundle)
    return bundle


def test_forked_lanes_list_in_the_order_of_the_input(tmp_path, corpus, monkeypatch):
    path, texts = corpus(400)
    bundle, lanes, write = filtered(path, Without("7")), [], PartWriting._write_at_once
    for partition in recipe_of(bundle["train"]).partitions:
        partition.reading_share = 1
    monkeypatch.setattr("databundle.recipe.passes.choose", lambda workers, needs: Crew(workers, workers))
    monkeypatch.setattr(PartWriting, "_write_at_once", lambda *a, **k: (lanes.extend(a[1]), write(*a, **k)))
    write_megatron(bundle, tmp_path / "a", num_proc=2)
    assert len(lanes) == 2
    assert [row["line"] for row in listed(tmp_path / "a")] == [n for n, text in enumerate(texts, 1) if "7" in text]


def test_a_run_that_drops_nothing_has_no_list(tmp_path, corpus):
    path = corpus(["x", "a"])[0]
    write_megatron(filtered(path, Without("x")), tmp_path / "a")
    assert "dropped" not in write_megatron(filtered(path), tmp_path / "a", overwrite=True).manifest
    assert not (tmp_path / "a.meta/dropped.parquet").exists()


def test_cached_rows_and_a_side_that_is_not_written(tmp_path, corpus):
    path, texts = corpus(300)
    bundle = (Without("7") | Split((1, 1)) | Tokenize("byte")).process(load(path).apply_field(str, "text", "text"))
    left_out = set(bundle["valid"]["text"])
    write_megatron(bundle.delete_dataset("valid"), tmp_path / "a")
    reasons = {
        n: "has 7" if "7" in t else "split not written" for n, t in enumerate(texts, 1) if "7" in t or t in left_out
    }
    assert sorted((row["line"], row["reason"]) for row in listed(tmp_path / "a")) == sorted(reasons.items())


def test_ids_are_measured_in_tokens_and_packed_rows_list_their_documents(tmp_path, corpus):
    path = corpus(["aaaa", "bx", "cé", "dddd"])[0]
    for name, steps, expected in [("ids", [], [(2, 2)]), ("rows", [Pack(6)], [(1, 4), (2, 2)])]:
        bundle = filtered(path)
        for step in [*steps, Without("x", "input_ids")]:
            step.process(bundle)
        write_megatron(bundle, tmp_path / name)
        assert [(row["line"], row["tokens"]) for row in listed(tmp_path / name)] == expected


def test_an_edit_reaches_the_kept_rows_and_not_the_sizes(tmp_path, corpus):
    class Shortening(Without):
        def judge(self, batch):
            return super().judge(batch)._replace(edited=pa.array([text[:1] for text in batch["text"].to_pylist()]))

    bundle = filtered(corpus(["ab", "xyz", "cd"])[0], Shortening("x"))
    assert list(bundle["train"]["text"]) == ["a", "c"]
    assert "Dropped        1 (has x), 3 bytes" in repr(write_megatron(bundle, tmp_path / "a"))


def test_checkpoints_without_places_are_said_to_be_missing(tmp_path, corpus, cli):
    path, texts = corpus(300)
    write_megatron(filtered(path, Without("7")), "a", rank=0, world_size=2)
    parts = Parts(str(next(Path("a.meta/work").glob("*/0"))))
    for part in parts.read():  # As a release that kept no list wrote them.
        tables, part.drops = parts.tables_of(part)[: sum(part.table_sizes)], None
        parts.put(part, [tables])
    written = write_megatron(filtered(path, Without("7")), "a")
    lacking = sum("7" in text for text in texts) - len(listed("a"))
    assert written.manifest["dropped"]["has 7"]["unlisted"] == lacking > 0
    assert json.loads(pq.read_metadata("a.meta/dropped.parquet").metadata[b"unlisted"]) == {"has 7": lacking}
    assert f"{lacking} not listed" in repr(written)
    assert f"The list lacks {lacking} of them" in cli("inspect", "a", "--dropped").out
    verify("a")


@pytest.mark.parametrize("entry", ["listed", "text_bytes", "unlisted"])
def test_verify_holds_the_list_against_the_counts(tmp_path, corpus, entry):
    manifest = write_megatron(filtered(corpus(30)[0], Without("7")), tmp_path / "a").manifest
    manifest["dropped"]["has 7"][entry] = 1
    (tmp_path / "a.meta/manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(DataBundleError, match="'has 7'"):
        verify(tmp_path / "a")


def test_verify_with_the_source_and_merge(tmp_path, corpus):
    for name in "ab":
        bundle = filtered(corpus(40, f"{name}.jsonl")[0], Without("73"))
        write_megatron(bundle, tmp_path / name)
        assert "encoded again" in verify(tmp_path / name, source=bundle).passed[-1]
    merge([tmp_path / "a", tmp_path / "b"], tmp_path / "m")
    assert listed(tmp_path / "m") == listed(tmp_path / "a") + listed(tmp_path / "b")
    verify(tmp_path / "m")


def test_inspect_reads_examples_again(corpus, cli):
    path = corpus([*["fine " * 30] * 100, "x\x1b[2J\nmore" + "y" * 400, ""])[0]
    write_megatron(filtered(path, Without("x")), "a")
    assert cli("inspect", "a", "--dropped").out.startswith("1 (has x), 410 bytes\n1 (empty document)\n")
    shown = cli("inspect", "a", "--dropped", "has x").out
    assert f"{path}, line 101\n    x\\x1b[2J\\nmore{'y' * 290}…\n" in shown
    assert json.loads(cli("inspect", "a", "--dropped", "empty document", "--json").out)["examples"][0]["line"] == 102
    assert "'has x', 'empty document'" in cli("inspect", "a", "--dropped", "other").err
    path.write_text('{"text": "other"}\n' * 200)
    assert "line 101\n    (the source is gone or has changed" in cli("inspect", "a", "--dropped", "has x").out
    shutil.rmtree("a.meta")
    assert "have none" in cli("inspect", "a", "--dropped").err


def test_the_funnel_follows_the_steps(tmp_path, corpus):
    path = corpus(["a", "", "<", "zz", "b"])[0]
    write_megatron(filtered(path, Without("z<"), Without("a")), tmp_path / "a")
    page = Path(write_report(tmp_path / "a")).read_text()
    text = " ".join(re.sub("<[^>]*>", " ", page).split())
    fates = "read 5 100% – – 5 dropped: has z 1 20.0% 2 B – 4 dropped: has &lt; 1 20.0% 1 B – 3 dropped: has a 1 "
    assert fates + "20.0% 1 B – 2 dropped: empty document 1 20.0% – – 1 written 1 20.0% – – 1" in text


def test_a_filter_that_drops_most_of_a_file_warns(tmp_path, corpus, caplog, cli):
    class English(Without):
        hint = "The language is a likely cause."

    paths = [
        corpus(["plain"] * 90 + ["中"] * 9, "en.jsonl")[0],
        corpus(["中"] * 11 + ["ok"] + ["q"] * 12, "zh.jsonl")[0],
    ]
    write_megatron(filtered(paths, Without("q"), English("中")), tmp_path / "a")
    (warning,) = (message for message in caplog.messages if "dropped most" in message)
    assert warning.startswith(f"Without dropped most of {paths[1]} (11 of 12 documents). The language is a likely")
    advised = cli(*shlex.split(warning.split("`")[1])[1:])
    assert advised.status == 0
    assert "has 中" in advised.out
    with pytest.raises(DataBundleError, match=r"No documents are left after filtering.*has 中 \(3\). The language"):
        write_megatron(filtered(corpus(["中"] * 3)[0], English("中")), tmp_path / "b")


def test_a_saved_bundle_keeps_only_the_counts(tmp_path, corpus):
    filtered(corpus(["x", "a"])[0], Without("x")).save(tmp_path / "saved")
    manifest = write_megatron(DataBundle.load(tmp_path / "saved"), tmp_path / "a").manifest
    assert manifest["dropped"] == {"has x": {"listed": 0, "text_bytes": 0, "tokens": 0, "unlisted": 1}}
    verify(tmp_path / "a")
