"""What is shown of the copies that stayed."""

import json
import random
import re
from collections import Counter
from pathlib import Path

from databundle import write_report
from databundle.scripts.side_by_side import columns, excerpts
from databundle.tools.matches import largest_clusters
from databundle.tools.stored_run import StoredRun


def deduplicate(cli, prefix, *arguments):
    outcome = cli("preprocess", "--tokenizer", "byte", "--output-prefix", prefix, "--dedup", "exact", *arguments)
    assert outcome.status == 0, outcome.err


def test_the_largest_clusters_are_exact_with_few_counters(cli, corpus, small_batches, monkeypatch):
    monkeypatch.setattr("databundle.run.dropped.ROWS_PER_GROUP", 20)
    texts = [f"text {n}" for n in range(100)] * 2 + ["a"] * 90 + ["b"] * 60 + ["c"] * 40
    random.Random(0).shuffle(texts)
    deduplicate(cli, "a", "--input", corpus(texts)[0])
    expected = [(texts.index(text) + 1, count - 1) for text, count in Counter(texts).most_common(3)]
    for counters in (10, 1000):
        clusters, unseen = largest_clusters(StoredRun.open("a"), 3, counters)
        assert [(each.kept[1], each.dropped) for each in clusters] == expected
        assert (unseen > 0) == (counters == 10)


def test_the_report_has_clusters_sources_and_items(cli, corpus):
    item = "one two three four five six seven eight nine"
    corpus(["<b>twice</b>", "alone", "<b>twice</b>", item], "a.jsonl")
    corpus(["<b>twice</b>"], "b.jsonl")
    corpus([item, "short"], "items.jsonl")
    deduplicate(cli, "a", "--input", "a.jsonl", "b.jsonl", "--decontaminate", "items.jsonl")
    text = " ".join(re.sub("<[^>]*>", " ", Path(write_report("a")).read_text()).split())
    assert "2 dropped · kept: a.jsonl, line 1 &lt;b&gt;twice&lt;/b&gt; `inspect" in text
    assert "a.jsonl 4 2 50.0% 56 B" in text
    assert "b.jsonl 1 1 100% 12 B exact duplicate" in text
    assert "1 too short to match item documents dropped items.jsonl, line 1 1 " in text


def test_the_kept_copy_is_shown_from_an_earlier_run_and_without_its_file(cli, corpus):
    old = corpus(["first", "the same\x1b[2J"], "old.jsonl")[0]
    new = corpus(["the same\x1b[2J", "other"], "new.jsonl")[0]
    deduplicate(cli, "old", "--input", old)
    deduplicate(cli, "new", "--input", new, "--dedup-against", "old")
    reason = next(iter(json.loads(cli("inspect", "new", "--dropped", "--json").out)["dropped"]))
    same = r"the same\x1b[2J"
    shown = cli("inspect", "new", "--dropped", reason).out
    assert f"Dropped  {new}, line 1\nKept     {old}, line 2\n  {same:<37} | {same}\n" in shown
    old.unlink()
    assert "| (decoded from the shards) the\n" in cli("inspect", "new", "--dropped", reason).out
    Path("old.meta").rename("gone")
    assert "| (the source is gone" in cli("inspect", "new", "--dropped", reason).out


def test_excerpts_begin_near_the_first_difference():
    start = " ".join(f"w{n}" for n in range(200))
    left, right = excerpts(f"{start} cat and so on", f"{start.upper()} big dog and so on", shared=False)
    assert left.startswith("…")
    assert left.endswith("w199 [[cat]] and so on")
    assert right.endswith("W199 [[big dog]] and so on")
    left, right = excerpts(start, f"{start} more", shared=False)
    assert right == f"{left} [[more]]"


def test_columns_line_up_with_wide_and_long_words():
    assert list(columns("中" * 20 + " e\u0301\t", "x" * 40)) == [
        f"  {'中' * 18}  | {'x' * 37}",
        f"  中中 e\u0301\\t{' ' * 29} | xxx",
    ]
