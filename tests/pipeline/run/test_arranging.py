import bisect
import json
from collections import Counter, defaultdict
from itertools import chain

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from databundle import DataBundle, DataBundleError, DataSet, IndexedDataset, TokenWindows, verify, write_megatron
from databundle.layout import packing, plan
from databundle.layout.spans import PADDING, Opens, make_spans, row_starts
from databundle.loaders import load
from databundle.pipes import AppendEOD, Pack, Shard, Shuffle, Split, Tokenize

EOD, PAD = 256, 257
lengths = st.lists(st.integers(1, 40), min_size=1, max_size=60)


def blocks_of(document_lengths, block_size):
    """Token `n` of the input has the id `n`."""
    sizes = np.array(document_lengths)
    spans = make_spans(len(sizes), length=sizes, start=np.cumsum(sizes) - sizes, line=np.arange(len(sizes)), last=True)
    spans["opens"] = Opens.DOCUMENT
    return np.split(spans, range(block_size, len(spans), block_size))


def rows_of(blocks):
    def ids(span):
        return (
            [-1] * span["length"] if span["file"] == PADDING else range(span["start"], span["start"] + span["length"])
        )

    spans = np.concatenate(list(blocks))
    return [[n for span in row for n in ids(span)] for row in np.split(spans, row_starts(spans)[1:])]


@given(lengths, st.integers(1, 9), st.integers(0, 99), st.sampled_from([3, 1000]))
def test_shuffle_is_one_permutation_whatever_the_blocks_and_the_memory(document_lengths, block_size, seed, window):
    expected = rows_of(plan.shuffled(blocks_of(document_lengths, 1000), seed))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "WINDOW", window)
        assert rows_of(plan.shuffled(blocks_of(document_lengths, block_size), seed)) == expected
    assert sorted(expected) == rows_of(blocks_of(document_lengths, 1000))


@settings(max_examples=4 * settings().max_examples)
@given(
    lengths, st.integers(1, 9), st.integers(1, 20), st.sampled_from(["concat", "best-fit"]), st.sampled_from([7, 99])
)
def test_packers_keep_every_token(document_lengths, block_size, row_length, method, window):
    how = method, row_length
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "WINDOW", window)
        rows = rows_of(plan.packed(blocks_of(document_lengths, block_size), *how))
        assert rows == rows_of(plan.packed(blocks_of(document_lengths, 1000), *how))
    assert {len(row) for row in rows} == {row_length}
    kept = [n for row in rows for n in row if n >= 0]
    assert (kept if method == "concat" else sorted(kept)) == list(range(sum(document_lengths)))
    assert all(row[0] >= 0 and set(row[len(row) - row.count(-1) :]) <= {-1} for row in rows)
    if method == "concat":
        assert -1 not in chain(*rows[:-1])
    else:
        whole = [document for document in rows_of(blocks_of(document_lengths, 1000)) if len(document) <= row_length]
        assert all(any(row[row.index(d[0]) :][: len(d)] == d for row in rows if d[0] in row) for d in whole)


def test_best_fit_fills_gaps_that_whole_documents_cannot():
    how = "best-fit", 100
    rows = rows_of(plan.packed(blocks_of([60] * 10 + [400], 4), *how))
    assert (len(rows), sum(row.count(-1) for row in rows)) == (10, 0)


@given(st.lists(st.integers(0, 30), min_size=1, max_size=40).filter(any), st.integers(1, 9), st.integers(1, 50))
def test_shards_are_as_full_as_whole_documents_allow(document_lengths, block_size, limit):
    expected, number, tokens = [], 0, 0
    for length in document_lengths:
        if tokens and length and tokens + length > limit:
            number, tokens = number + 1, 0
        tokens += length
        expected.append(number)
    shards = plan.sharded(blocks_of(document_lengths, block_size), limit)
    assert [number for number, block in shards for _ in block] == expected


def recipe(split, shuffle, pack, shard):
    steps = [AppendEOD(), split and Split((2, 1, 1), seed=3), shuffle and Shuffle(5), pack and Pack(24, pack)]
    pipe = Tokenize("byte")
    for step in filter(None, [*steps, shard and Shard(shard)]):
        pipe |= step
    return pipe


@settings(max_examples=settings().max_examples // 2, phases=[Phase.generate])
@given(
    texts=st.lists(st.text("abé ", max_size=40) | st.lists(st.text("xy", max_size=9), max_size=3), max_size=20),
    options=st.tuples(
        st.booleans(), st.booleans(), st.sampled_from([None, "concat", "best-fit"]), st.sampled_from([None, 150])
    ),
    batch_bytes=st.sampled_from([16, 100]),
)
def test_every_combination_keeps_the_tokens_and_verifies(tmp_path_factory, pairs_in, texts, options, batch_bytes):
    folder, texts = tmp_path_factory.mktemp("run"), texts + [f"text {n}" for n in range(20)]
    (path := folder / "in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    written = write_megatron(recipe(*options).process(load(path)), folder / "one/a", num_proc=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DATABUNDLE_BATCH_BYTES", str(batch_bytes))
        write_megatron(recipe(*options).process(load(path)), folder / "two/a", num_proc=2)
        indexed = recipe(*options).process(load(path))
        for dataset in indexed.datasets.values():
            dataset[0]
        write_megatron(indexed, folder / "three/a")
    assert pairs_in(folder / "one") == pairs_in(folder / "two") == pairs_in(folder / "three")
    documents = [data for text in texts if (data := "".join(text).encode())]
    stored = Counter(int(n) for path in written.paths for ids in IndexedDataset(path) for n in ids if n != PAD)
    assert stored == Counter(b"".join(documents)) + Counter({EOD: len(documents)})
    assert verify(folder / "two/a", source=recipe(*options).process(load(path))).skipped == {}
    assert "counts add up" in verify(folder / "three/a").passed


def texts_bundle(texts):
    return DataBundle(datasets={"train": DataSet({"text": list(texts)})})


def test_the_order_for_a_seed_is_the_same_in_every_release():
    assert "".join(Shuffle(1).process(texts_bundle("abcdefgh"))["train"]["text"]) == "hebcgfad"
    sides = Split((1, 1, 1), seed=1).process(texts_bundle("abcdefgh"))
    assert ["".join(dataset["text"]) for dataset in sides.datasets.values()] == ["cg", "bdeh", "af"]


def test_split_keeps_its_shares_and_more_data_moves_nothing():
    texts = [f"document {n}" for n in range(4000)]
    before = Split("80,15,5").process(texts_bundle(texts))
    after = Split("80,15,5").process(texts_bundle(["new", *texts[::-1], *texts]))
    assert [len(dataset) / 4000 for dataset in before.datasets.values()] == pytest.approx([0.8, 0.15, 0.05], abs=0.02)
    assert all(set(before[name]["text"]) == set(after[name]["text"]) - {"new"} for name in before.datasets)


def test_an_empty_split_is_an_error_with_advice(tmp_path):
    with pytest.raises(DataBundleError, match=r"received no documents.*larger share"):
        write_megatron((Tokenize("byte") | Split("98,1,1")).process(texts_bundle(["one"])), tmp_path / "a")
    assert list(tmp_path.iterdir()) == []


def test_packed_rows_carry_their_boundaries_to_the_collator():
    dataset = (Tokenize("byte") | AppendEOD() | Pack(4)).process(texts_bundle(["a", "", "bcde"]))["train"]
    assert list(dataset["input_ids"]) == [[97, EOD, 98, 99], [100, 101, EOD, PAD]]
    assert list(dataset["document_lengths"]) == [[2, 2], [3]]
    dataset.collator.set_backend("numpy")
    batch = dataset.collator([dataset[0], dataset[1]])
    assert batch["position_ids"].tolist() == [[0, 1, 0, 1], [0, 1, 2, 0]]
    assert batch["cu_seqlens"].tolist() == [0, 2, 4, 7, 8]


def test_steps_out_of_the_usual_order_act_on_the_result_so_far():
    def rows(pipe):
        return list((Tokenize("byte") | pipe).process(texts_bundle("abcdefghijkl"))["train"]["input_ids"])

    packed = [list(pair.encode()) for pair in ("ab", "cd", "ef", "gh", "ij", "kl")]
    order = Shuffle(1).process(texts_bundle("012345"))["train"]["text"]
    assert rows(Pack(2) | Shuffle(1)) == [packed[int(n)] for n in order] != packed

    once = Shuffle(1).process(texts_bundle("abcdefghijkl"))["train"]["text"]
    twice = Shuffle(2).process(texts_bundle(once))["train"]["text"]
    assert rows(Shuffle(1) | Shuffle(2)) == [[ord(letter)] for letter in twice] != rows(Shuffle(2))

    sides = (Tokenize("byte") | Pack(2) | Split((1, 1), field_name="input_ids")).process(texts_bundle("abcdefghijkl"))
    assert sorted(row for side in sides.datasets.values() for row in side["input_ids"]) == packed
    assert all(map(len, sides.datasets.values()))


def test_windows_cover_the_shards_once_in_a_seeded_order(tmp_path, corpus):
    path, texts = corpus(40)
    write_megatron(recipe(False, False, None, 300).process(load(path)), tmp_path / "a")
    stream = [n for text in texts for n in [*text.encode(), EOD]]
    expected = [stream[start : start + 17] for start in range(0, len(stream) - 16, 16)]
    plain, first, again, other = (
        [w.tolist() for w in TokenWindows(tmp_path / "a", 16, seed=s)] for s in (None, 1, 1, 2)
    )
    assert plain == expected
    assert first == again != other != plain
    assert sorted(first) == sorted(expected)


def choose_rows_one_by_one(lengths, row_length):
    """For each piece, the number of the piece that opened its row."""
    leaders = np.arange(len(lengths))
    short = np.flatnonzero(lengths < row_length)
    short = short[np.argsort(-lengths[short], kind="stable")]
    rooms = []  # The sizes of gap that exist, sorted.
    rows_with_room = defaultdict(list)
    chosen = []
    for piece, length in zip(short.tolist(), lengths[short].tolist(), strict=True):
        place = bisect.bisect_left(rooms, length)
        if place == len(rooms):
            leader, room = piece, row_length
        else:
            room = rooms[place]
            leader = rows_with_room[room].pop()
            if not rows_with_room[room]:
                del rooms[place]
        chosen.append(leader)
        if room := room - length:
            if not rows_with_room[room]:
                bisect.insort(rooms, room)
            rows_with_room[room].append(leader)
    leaders[short] = chosen
    return leaders


@settings(max_examples=6 * settings().max_examples)
@given(
    st.integers(1, 40).flatmap(lambda n: st.tuples(st.lists(st.integers(1, n), max_size=120), st.integers(n, 3 * n)))
)
def test_placing_equal_lengths_together_changes_nothing(drawn):
    lengths, row_length = np.array(drawn[0], np.int64), drawn[1]
    assert packing._choose_rows(lengths, row_length).tolist() == choose_rows_one_by_one(lengths, row_length).tolist()
