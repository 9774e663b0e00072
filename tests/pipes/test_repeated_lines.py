import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import xxhash
from hypothesis import example, given
from hypothesis import strategies as st

from databundle import DataBundle, DataSet
from databundle.arrays.batch import DROPPED, LINE, SOURCE, Batch, Source
from databundle.arrays.drops import Matches
from databundle.base.errors import InputError
from databundle.loaders import load
from databundle.pipes import Deduplicate, FixText
from databundle.pipes.deduplicate.line_hashes import VERSION
from databundle.pipes.deduplicate.lines import BYTES, LINES, REASON, RepeatedLines

BANNER, FOOTER = "We use cookies to improve this site.", "版权所有，未经许可不得转载。"
PIECES = [BANNER, BANNER, BANNER.upper(), " " + BANNER, FOOTER, "x" * 31, "x" * 32, "x" * 33, "\u3000" * 12, "", "}"]
TEXT = st.lists(st.tuples(st.sampled_from(PIECES), st.sampled_from(["\n", "\n", "\r\n", "", "\r"])), max_size=5).map(
    lambda lines: "".join(map("".join, lines))
)


def model(documents):
    """Of lists of texts: what stays, the counts, and for each dropped document the first with its first long line."""
    first_with, kept, counts, matches = {}, [], Counter(), []
    for number, texts in enumerate(documents):
        left, removed = [], []
        for text in texts or []:
            rest = ""
            for line in re.findall(r"[^\n]*\n|[^\n]+", text or ""):
                bare = line.removesuffix("\n").removesuffix("\r")
                if len(bare.strip().encode()) >= 32 and first_with.setdefault(bare, number) != number:
                    removed.append((len(line.encode()), first_with[bare]))
                else:
                    rest += line
            left.append(text and rest)
        if removed and not "".join(filter(None, left)).strip():
            counts[DROPPED + REASON] += 1
            matches.append(removed[0][1])
        else:
            kept.append(texts and left)
            counts += Counter({LINES: len(removed), BYTES: sum(size for size, _ in removed)})
    return kept, counts, matches


def run(cells, kind):
    scan, positions = RepeatedLines("text"), np.arange(len(cells))
    batch = Batch(pa.RecordBatch.from_pydict({"text": pa.array(cells, kind)})).with_places([Source("a")], 0, positions)
    verdicts = scan.reduce(np.sort(scan.keys(batch, positions)))
    verdicts = verdicts[np.argsort(verdicts["position"], kind="stable")]
    matches = Matches(batch[SOURCE].take(verdicts["kept"].copy()), batch[LINE].to_numpy()[verdicts["kept"]])
    batch = scan.apply(batch, verdicts["position"], verdicts, matches)
    matched = [each[0]["line"] for drops in batch.drops for each in drops.places()["matches"].to_pylist()]
    return batch["text"].to_pylist(), Counter({what: count for (_, what), count in batch.counts.items()}), matched


@given(st.lists(TEXT | st.none(), max_size=6))
@example([f"{BANNER}\n{BANNER}", FOOTER, f"a\r\n{BANNER}\r\n\r\nb", f"{FOOTER}\n\u3000\n{BANNER}", " ", " "])
def test_texts_equal_the_model(texts):
    kept, counts, matches = model([[text] for text in texts])
    assert run(texts, pa.string()) == ([text for (text,) in kept], counts, matches)


@given(st.lists(st.lists(TEXT | st.none(), max_size=3) | st.none(), max_size=5))
@example([[BANNER, BANNER], None, [BANNER, None, "a"], [], [None, BANNER]])
def test_lists_equal_the_model(documents):
    assert run(documents, pa.list_(pa.string())) == model(documents)


@pytest.mark.parametrize("workers", [1, 2])
def test_over_many_batches(small_batches, workers):
    texts = [f"{BANNER}\r\n\n{n // 2:040}\n" + "end" * (n % 3) for n in range(60)]
    bundle = Deduplicate("lines", num_proc=workers).process(DataBundle(datasets={"train": DataSet({"text": texts})}))
    assert [[row["text"]] for row in bundle.datasets["train"]] == model([[text] for text in texts])[0]


def test_keys_are_those_that_runs_have_stored():
    keys = RepeatedLines("text").keys(Batch(pa.RecordBatch.from_pydict({"text": [BANNER, FOOTER]})), np.arange(2))
    assert (VERSION, xxhash.xxh3_64_hexdigest(keys.tobytes())) == (1, "9091a59e2a776b0d")


def test_a_lone_surrogate_is_a_bad_record_unless_it_is_repaired_first(corpus):
    path, _ = corpus([BANNER, f"{BANNER}\na\ud83d"])
    repaired = (FixText() | Deduplicate("lines")).process(load(path))
    assert [row["text"] for row in repaired.datasets["train"]] == [BANNER, "a\ufffd"]
    with pytest.raises(InputError, match="lone surrogate"):
        list((Deduplicate("lines") | FixText()).process(load(path)).datasets["train"])
