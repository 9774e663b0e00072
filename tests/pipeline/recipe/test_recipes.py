"""What a recipe knows of its data outlasts moves, renames, the user's functions and a look at the rows."""

import os
import threading
from collections import Counter

import pytest

from databundle import DataBundleError, IndexedDataset, verify, write_megatron
from databundle.loaders import load
from databundle.pipes import AppendEOD, FixText, IndexWords, Pack, Pad, Shuffle, Split, Tokenize, Truncate

EOD, PAD = 256, 257
TEXTS = [f"{n:02} is a Document" for n in range(40)]  # 16 bytes each.
IDS = [list(text.encode()) for text in TEXTS]
THIRDS = (2, 1, 1)

BETWEEN = {
    "split": Split(THIRDS).process,
    "shuffle": Shuffle(3).process,
    "delete": lambda bundle: bundle.delete_field("text"),
    "rename": lambda bundle: bundle.rename_field("text", "body"),
    "fix": FixText().process,
    "function": lambda bundle: bundle.apply_field(len, "text", "size", lazy=True),
    "look": lambda bundle: bundle["train"][0],
}
between = pytest.mark.parametrize("step", BETWEEN.values(), ids=BETWEEN)
looks = pytest.mark.parametrize("look", [lambda rows: rows[0], len, list], ids=["index", "len", "iterate"])


@pytest.fixture
def path(corpus):
    return corpus(TEXTS)[0]


@pytest.fixture
def write(tmp_path):
    return lambda bundle, prefix="a", **more: write_megatron(bundle, tmp_path / prefix, show_progress_bar=False, **more)


def tokenized(path, *more):
    bundle = Tokenize("byte").process(load(path))
    for pipe in more:
        pipe.process(bundle)
    return bundle


def all_ids(bundle):
    return sorted(row["input_ids"] for name in bundle for row in bundle[name])


def sequences(*paths):
    return [pair[n].tolist() for pair in map(IndexedDataset, paths) for n in range(len(pair))]


def counts(written):
    (only,) = written.manifest["counts"].values()
    return only


def totals(written):
    return tuple(counts(written)[name] for name in ("records_read", "written", "dropped"))


def noting(calls):
    return lambda text: calls.append(text) or text


@between
def test_a_limit_leaves_room_for_a_later_eod(path, step):
    step(bundle := tokenized(path, Truncate(6)))
    assert all_ids(AppendEOD().process(bundle)) == [[*ids[:5], EOD] for ids in IDS]


@between
def test_pad_finds_an_earlier_limit(path, step):
    step(bundle := tokenized(path, Truncate(19)))
    assert all_ids(Pad().process(bundle)) == [[*ids, PAD, PAD, PAD] for ids in IDS]


@between
def test_a_document_that_is_cut_twice_is_counted_once(path, write, step):
    step(bundle := tokenized(path, Truncate(6)))
    other = counts(write(AppendEOD().process(bundle)))["other"]
    assert (other["documents truncated"], other["tokens removed by truncation"]) == (40, 40 * 11)


def test_counts_follow_a_renamed_field(path, write):
    found = counts(write(tokenized(path, Truncate(6)).rename_field("input_ids", "ids")))
    assert (found["other"]["documents truncated"], found["other"]["tokens removed by truncation"]) == (40, 400)
    assert found == counts(write(tokenized(path, Truncate(6)), "plain"))


@pytest.mark.parametrize("method", ["concat", "best-fit"])
@pytest.mark.parametrize("move", [Shuffle(), Split(THIRDS, field_name="input_ids")], ids=["shuffle", "split"])
def test_moving_packed_rows_still_counts_documents(path, write, tmp_path, method, move):
    written = write(tokenized(path, AppendEOD(), Pack(40, method), move))
    assert totals(written) == (40, 40, {})
    assert sorted(sequences(*written.paths)) == all_ids(tokenized(path, AppendEOD(), Pack(40, method)))
    verify(tmp_path / "a")


@pytest.mark.parametrize("names", [["train", "valid", "test"], ["valid"]])
def test_functions_on_single_splits_count_each_document_once(path, write, names):
    bundle = Split(THIRDS).process(load(path))
    texts = [row["text"].upper() if name in names else row["text"] for name in bundle for row in bundle[name]]
    bundle = Split(THIRDS).process(load(path))
    for name in names:
        bundle[name].apply_field(str.upper, "text", "text", lazy=True)
    written = write(Tokenize("byte").process(bundle))
    assert totals(written) == (40, 40, {})
    assert sorted(sequences(*written.paths)) == sorted(list(text.encode()) for text in texts)


@pytest.mark.parametrize("lazy", [True, False])
def test_a_function_on_the_ids_does_not_revive_an_empty_document(corpus, write, lazy):
    bundle = tokenized(corpus(["a", "", "bc"])[0], AppendEOD())
    written = write(bundle.apply_field(list, "input_ids", "input_ids", lazy=lazy))
    assert sequences(*written.paths) == [[97, EOD], [98, 99, EOD]]
    assert totals(written) == (3, 2, {"empty document": 1})


@pytest.mark.parametrize("field", ["mask", "attention_mask"])
def test_a_derived_pair_leaves_out_the_same_documents(corpus, write, field):
    bundle = tokenized(corpus(["a", "", "bc"])[0], AppendEOD())
    bundle.apply_field(lambda ids: [1] * len(ids), "input_ids", field, lazy=True)
    ids, mask = write(bundle, fields=["input_ids", field]).paths
    assert (sequences(ids), sequences(mask)) == ([[97, EOD], [98, 99, EOD]], [[1, 1], [1, 1, 1]])


def test_mending_an_empty_split_does_not_repeat_the_others(path, corpus, write):
    calls = []

    def attempt(valid):
        bundle = load({"train": path, "valid": valid}).apply_field(noting(calls), "text", "text", lazy=True)
        return write(Tokenize("byte").process(bundle), run_id="same", num_proc=1)

    with pytest.raises(DataBundleError, match="valid"):
        attempt(corpus([""], "hollow.jsonl")[0])
    before = set(calls)
    calls.clear()
    written = attempt(corpus(["z"], "mended.jsonl")[0])
    assert not before & set(calls) & set(TEXTS)
    assert sorted(sequences(*written.paths)) == [*IDS, [122]]


def test_a_function_does_not_license_replacing_other_output(path, corpus, write):
    (pair,) = write(tokenized(path)).paths
    other = load(corpus(["z"], "other.jsonl")[0]).apply_field(str.upper, "text", "text", lazy=True)
    with pytest.raises(DataBundleError, match="overwrite"):
        write(Tokenize("byte").process(other))
    assert sequences(pair) == IDS
    assert sequences(*write(other, overwrite=True).paths) == [[90]]


ORDERS = {
    "shuffle-split": lambda seed: (Shuffle(seed), Split(THIRDS)),
    "shuffle-shuffle": lambda seed: (Shuffle(seed), Shuffle(9)),
    "pack-shuffle": lambda seed: (Pack(20), Shuffle(seed)),
}


@pytest.mark.parametrize("moves", ORDERS.values(), ids=ORDERS)
def test_another_seed_anywhere_is_another_run(path, write, moves):
    first = write(tokenized(path, *moves(1)))
    before = sequences(*first.paths)
    with pytest.raises(DataBundleError, match="overwrite"):
        write(tokenized(path, *moves(2)))
    assert sequences(*first.paths) == before
    assert write(tokenized(path, *moves(1))).seconds is None
    second = write(tokenized(path, *moves(2)), "b")
    assert second.manifest["run"] != first.manifest["run"] and sequences(*second.paths) != before


@pytest.mark.usefixtures("small_batches")
def test_one_serial_pipe_leaves_the_rest_parallel(path, write):
    def stays_on_this_thread(num_proc, prefix):
        threads = set()
        bundle = FixText(num_proc=num_proc).process(load(path))
        bundle.apply_field(lambda text: threads.add(threading.get_ident()) or text, "text", "text", lazy=True)
        assert sequences(*write(Tokenize("byte").process(bundle), prefix).paths) == IDS
        return threads == {threading.get_ident()}

    assert stays_on_this_thread(1, "one") == stays_on_this_thread(None, "all")


def test_workers_are_forked_before_any_thread_starts(path, write, monkeypatch):
    before, alive, fork = set(threading.enumerate()), [], os.fork
    monkeypatch.setattr(os, "fork", lambda: alive.extend(set(threading.enumerate()) - before) or fork())
    written = write((FixText() | Tokenize("byte")).process(load(path)), num_proc=2)
    assert alive == []
    assert sequences(*written.paths) == IDS


@pytest.mark.parametrize("names", [["body"], ["draft", "body"]])
def test_half_a_surrogate_pair_is_repaired_under_a_new_name(corpus, names):
    bundle = load(corpus(["x \ud83d y"])[0])
    for old, new in zip(["text", *names], names, strict=False):
        bundle.rename_field(old, new)
    assert [row["body"] for row in FixText(field_name="body").process(bundle)["train"]] == ["x \ufffd y"]


@pytest.mark.parametrize(
    ("pipe", "labels"),
    [
        (Truncate(2), [[97, 98], [100, 101]]),
        (AppendEOD(), [[97, 98, 99, EOD], [100, 101, EOD]]),
        (Pack(4), [[97, 98, 99, 100], [101, -100, -100, -100]]),
    ],
    ids=["truncate", "eod", "pack"],
)
def test_copied_labels_follow_the_ids(corpus, pipe, labels):
    bundle = tokenized(corpus(["abc", "de"])[0]).copy_field("input_ids", "labels")
    assert [row["labels"] for row in pipe.process(bundle)["train"]] == labels


def test_dropping_from_all_sides_reads_the_input_once(path, write):
    calls = []
    bundle = Split(THIRDS).process(load(path).apply_field(noting(calls), "text", "text", lazy=True))
    bundle.drop(lambda row: row["text"].startswith("1"))
    written = write(Tokenize("byte").process(bundle))
    assert Counter(calls) == Counter(TEXTS)
    assert sorted(sequences(*written.paths)) == IDS[:10] + IDS[20:]
    assert totals(written)[:2] == (40, 30)


@looks
@pytest.mark.parametrize("more", [(), (Split(THIRDS),), (Pack(24),)], ids=["plain", "split", "pack"])
def test_looking_at_rows_changes_nothing_that_is_written(path, write, look, more):
    look((bundle := tokenized(path, AppendEOD(), *more))["train"])
    seen, unseen = write(bundle, "seen/a"), write(tokenized(path, AppendEOD(), *more), "unseen/a")
    assert seen.manifest == unseen.manifest
    assert seen.manifest["run"]["repeatable"] and totals(seen) == (40, 40, {})
    assert {pair["promises"]["eod_id"] for pair in seen.manifest["pairs"]} == {EOD}


@pytest.mark.parametrize("move", [Split(THIRDS), Shuffle()], ids=["split", "shuffle"])
def test_words_counted_after_a_move_are_not_called_wrong(path, write, cli, move):
    write((move | IndexWords("text", "ids", split=True)).process(load(path)))
    outcome = cli("verify", "a", "--source")
    assert outcome.status == 0 or (outcome.status == 2 and "source=bundle" in outcome.err), outcome.err
