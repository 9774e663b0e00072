"""Exact deduplication keeps the first copy, however the work is shared out or interrupted."""

import shutil
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from databundle import DataBundle, DataBundleError, DataSet, IndexedDataset, write_megatron
from databundle.loaders import load
from databundle.pipes import AppendEOD, Deduplicate, FixText, Pack, Shuffle, Split, Tokenize

pytestmark = pytest.mark.usefixtures("small_batches")

# Copies lie far apart, in other batches and partitions.
REPEATING = [f"text {n * n % 211} " * 4 if n % 50 else "" for n in range(500)]


def first_copies(splits):
    seen, kept = set(), {name: [] for name in splits}
    for name in sorted(splits, key=lambda name: "train" in name):
        for number, text in enumerate(splits[name]):
            if not text or text not in seen:
                kept[name].append((number, text))
            seen.add(text)
    return kept


def texts_in(bundle, field="text"):
    return {name: [row[field] for row in bundle[name]] for name in bundle}


def recipe(path, *more):
    bundle = (Deduplicate() | Tokenize("byte") | AppendEOD()).process(load(path))
    for pipe in more:
        pipe.process(bundle)
    return bundle


@settings(max_examples=30)
@given(
    st.dictionaries(
        st.sampled_from(["train", "valid", "pretrain_2", "test"]),
        st.lists(st.sampled_from(["", " ", "a", "A", "a ", "é", "e\u0301", "a\0", "long " * 60]), min_size=1),
        min_size=1,
    )
)
def test_rows_equal_a_model_with_a_set(splits):
    datasets = {name: DataSet({"body": texts, "number": list(range(len(texts)))}) for name, texts in splits.items()}
    bundle = Deduplicate(field_name="body").process(DataBundle(datasets=datasets))
    assert list(bundle) == list(splits)
    assert {name: [(row["number"], row["body"]) for row in bundle[name]] for name in bundle} == first_copies(splits)


def test_held_out_splits_keep_their_copy(corpus, tmp_path):
    splits = {"train": ["a", "b", "", "c", "c", ""], "test": ["b", "d"], "valid": ["d", "a", "e"]}
    bundle = recipe({name: corpus(texts, f"{name}.jsonl")[0] for name, texts in splits.items()})
    counts = write_megatron(bundle, tmp_path / "a").manifest["counts"]["text"]
    assert texts_in(bundle) == {"train": ["", "c", ""], "test": ["b", "d"], "valid": ["a", "e"]}
    assert (counts["records_read"], counts["written"]) == (11, 5)
    assert counts["dropped"] == {"exact duplicate": 4, "empty document": 2}


def test_first_means_first_in_the_present_order(corpus):
    path = corpus(REPEATING)[0]
    kept = first_copies(texts_in(Shuffle(4).process(load(path))))["train"]
    assert texts_in((Shuffle(4) | Deduplicate()).process(load(path))) == {"train": [text for _, text in kept]}


def test_texts_are_compared_as_they_are_at_that_step(corpus):
    path = corpus(["cafÃ©", "café"])[0]
    assert texts_in((FixText() | Deduplicate()).process(load(path))) == {"train": ["café"]}
    assert texts_in((Deduplicate() | FixText()).process(load(path))) == {"train": ["café", "café"]}


def test_mistakes_are_refused_at_once(corpus):
    with pytest.raises(DataBundleError, match="exact"):
        Deduplicate("roughly")
    with pytest.raises(DataBundleError, match="body"):
        Deduplicate(field_name="body").process(load(corpus(3)[0]))


def test_written_ids_and_counts_equal_the_model(corpus, tmp_path, cli):
    written = write_megatron(recipe(corpus(REPEATING)[0]), tmp_path / "a")
    kept, pair = [text for _, text in first_copies({"": REPEATING})[""] if text], IndexedDataset(written.paths[0])
    assert [pair[n].tolist() for n in range(len(pair))] == [[*text.encode(), 256] for text in kept]
    assert written.manifest["counts"]["text"]["dropped"] == {"exact duplicate": 490 - len(kept), "empty document": 10}
    assert written.manifest["run"]["repeatable"]
    assert cli("verify", "a", "--source").status == 0


def test_workers_and_a_job_array_give_the_same_bytes(corpus, tmp_path, pairs_in):
    path, more = corpus(REPEATING[:250])[0], (Split((2, 1, 1)), Shuffle(), Pack(32))
    one = write_megatron(recipe(path, *more), tmp_path / "one/a", num_proc=1)
    two = write_megatron(recipe(path, *more), tmp_path / "two/a", num_proc=2)
    for rank in (2, 0, 1):
        assert write_megatron(recipe(path, *more), tmp_path / "array/a", rank=rank, world_size=3) is None
    array = write_megatron(recipe(path, *more), tmp_path / "array/a", world_size=3)
    assert pairs_in(tmp_path / "one") == pairs_in(tmp_path / "two") == pairs_in(tmp_path / "array") != {}
    assert one.manifest == two.manifest == array.manifest


@pytest.mark.slow
def test_a_stop_at_any_disk_operation_changes_nothing(corpus, tmp_path, pairs_in, dies_at_step):
    paths = [corpus([f"text {n % 7} " * 5 for n in range(start, start + 8)], f"{start}.jsonl")[0] for start in (0, 4)]
    paths.append(corpus(["new", "text 3 " * 5], "last.jsonl")[0])
    whole, folder = write_megatron(recipe(paths), tmp_path / "whole/a", num_proc=1), tmp_path / "run"
    assert whole.manifest["counts"]["text"]["dropped"] == {"exact duplicate": 10}

    def run():
        return write_megatron(recipe(paths), folder / "a", num_proc=1, show_progress_bar=False)

    for step in count():
        shutil.rmtree(folder, ignore_errors=True)
        if not dies_at_step(step, run):
            break
        assert run().manifest == whole.manifest
        assert pairs_in(folder) == pairs_in(tmp_path / "whole")
        assert not (folder / "a.meta/work").exists()
    assert step > 10
