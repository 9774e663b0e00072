import logging
import random

import numpy as np
import pyarrow as pa
import pytest
import xxhash
from hypothesis import example, given
from hypothesis import strategies as st

from databundle import DataBundle, DataSet
from databundle.arrays.batch import Batch
from databundle.arrays.ragged import Ragged
from databundle.base.errors import UsageError
from databundle.pipes import Deduplicate
from databundle.pipes.deduplicate import clusters, minhash
from databundle.pipes.deduplicate.near import NearCopies
from databundle.pipes.shingles import hashing, shingles, word_hashes
from databundle.recipe.keys import by_hash


def keys_of(scan=None, **columns):
    batch = Batch(pa.RecordBatch.from_pydict(columns))
    return (scan or NearCopies(tuple(columns))).keys(batch, np.arange(len(batch)))


def kept_for(threshold=None, **columns):
    """The copy that stays, for each row that goes."""
    scan = NearCopies(tuple(columns), threshold)
    return dict(
        pair for part in scan.conclude([scan.reduce(by_hash(keys_of(scan, **columns)))]) for pair in part.tolist()
    )


def words(first, stop):
    return " ".join(f"w{number}" for number in range(first, stop))


@given(st.lists(st.text("ab中 .", max_size=30), max_size=6), st.sampled_from([1, 5, 1000]))
@example(["", "a b c d", "...", "a b c d e f g", "", "a"], 1)
def test_signatures_are_the_plain_minima_wherever_a_text_is_cut(texts, part_bytes):
    runs = shingles(word_hashes(Ragged.of_texts(texts)), 5, or_whole=True)
    expected = {
        row: [min((run * factor + (run >> 32)) % 2**32 for run in each) for factor in minhash._FACTORS.tolist()]
        for row in range(len(texts))
        if (each := runs[row].tolist())
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hashing, "_PART_BYTES", part_bytes)
        patch.setattr(minhash, "_TEXTS_AT_ONCE", 4)
        found = list(minhash.signatures(Ragged.of_texts(texts)))
    assert {row: each.tolist() for part in found for row, each in zip(*part, strict=True)} == expected


@given(st.lists(st.tuples(st.integers(-5, 40), st.integers(-5, 40)), max_size=50), st.sampled_from([8, 1000]))
def test_clusters_are_the_transitive_closure(links, slots_in_memory):
    members = {}
    for one, other in links:
        joined = members.get(one, {one}) | members.get(other, {other})
        members.update(dict.fromkeys(joined, joined))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in [("_AT_ONCE", 4), ("_SLOTS_AT_ONCE", 16), ("_SLOTS_IN_MEMORY", slots_in_memory)]:
            patch.setattr(clusters, name, value)
        found = list(clusters.clustered(np.array_split(np.array(links, clusters.LINK), 3)))
    expected = [(each, min(cluster)) for each, cluster in members.items() if each != min(cluster)]
    assert sorted(pair for part in found for pair in part.tolist()) == sorted(expected)


@pytest.mark.parametrize(
    ("similarity", "threshold", "chance"),
    [
        (0.5, None, 0.053),
        (0.6, None, 0.211),
        (0.7, None, 0.565),
        (0.75, None, 0.772),
        (0.8, None, 0.924),
        (0.9, None, 0.9996),
        (0.5, 0.5, 1 - (1 - 0.5**5) ** 22),
        (0.9, 0.9, 1 - (1 - 0.9**19) ** 5),
    ],
)
def test_the_share_of_linked_pairs_follows_the_curve(similarity, threshold, chance):
    pairs, own = 2000, round(20 * (1 - similarity))  # A pair has 40 shingles in all.
    pool = words(0, 44 * pairs).split()
    spans = [span for at in range(0, len(pool), 44) for span in (pool[at : at + 44 - own], pool[at + own : at + 44])]
    kept = kept_for(threshold, text=list(map(" ".join, spans)))
    assert all(row % 2 and first == row - 1 for row, first in kept.items())
    assert abs(len(kept) - pairs * chance) <= 3.5 * (pairs * chance * (1 - chance)) ** 0.5 + 1


def test_short_texts_link_only_to_their_like_and_texts_without_words_to_nothing():
    texts = ["Hi there", "hi, THERE!", "there hi", "hi", "", "", "?!", "?!", None, "12+7=19", "13+8=21", "กิน", "กัน"]
    assert kept_for(text=texts) == {1: 0}


def test_many_short_texts_do_not_collide():
    assert kept_for(text=list(map(str, range(200_000)))) == {}  # With 32 bits for each, about 5 pairs would.


@pytest.mark.parametrize("letters", [range(0x4E00, 0x5000), range(0xE01, 0xE2F)])
def test_scripts_without_spaces(letters):
    one, other = ("".join(map(chr, random.Random(seed).choices(letters, k=400))) for seed in (1, 2))
    assert kept_for(text=[one, other, one[:200] + other[0] + one[200:]]) == {2: 0}


def test_fields_and_the_items_of_lists_count_as_one_text():
    assert kept_for(question=["a b", "a", "a b", None], answer=[["c"], ["b", None, "c"], ["d"], None]) == {1: 0}


def test_copies_in_one_batch_have_one_key_each_and_spread_over_the_bands():
    keys = keys_of(text=["the same text"] * 141)
    assert np.unique(keys["hash"], return_counts=True)[1].tolist() == [11] * 14


def test_keys_are_those_that_runs_have_stored():
    digest = xxhash.xxh3_64_hexdigest(keys_of(text=[words(0, 50), "Short"]).tobytes())
    assert (minhash.VERSION, digest) == (1, "f4c8aa23d053fa30")


def test_the_first_of_a_chain_stays_though_its_ends_share_nothing(small_batches):
    texts = [words(start, start + 100) for start in range(0, 120, 2)]
    random.Random(0).shuffle(texts)
    bundle = Deduplicate("near").process(DataBundle(datasets={"train": DataSet({"text": [*texts, "other"]})}))
    assert [row["text"] for row in bundle.datasets["train"]] == [texts[0], "other"]


def test_the_implied_similarity_is_logged(caplog):
    with caplog.at_level(logging.INFO, "databundle"):
        Deduplicate("near", threshold=0.8)
    (message,) = caplog.messages
    assert "9 bands of 12 hashes, 50% of the pairs at a similarity of 0.81" in message


@pytest.mark.parametrize("threshold", [0.1, 1, 80, float("nan"), "0.8"])
def test_a_threshold_that_is_no_usable_similarity_is_refused(threshold):
    with pytest.raises(UsageError, match="threshold"):
        Deduplicate("near", threshold=threshold)
