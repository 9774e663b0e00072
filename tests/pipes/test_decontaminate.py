"""Decontaminate against a plain model of sets, and benchmarks as users have them."""

import json
import pickle
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from databundle import DataBundle, DataSet, merge, verify, write_megatron
from databundle.arrays.batch import Batch
from databundle.base.errors import InputError, UsageError
from databundle.loaders import load
from databundle.pipes import AppendEOD, Decontaminate, Tokenize
from databundle.pipes.decontaminate.benchmarks import split_spec
from databundle.pipes.shingles import normal_words

LONG = "A baker sells 12 loaves in the morning and 7 more after lunch. How many loaves does she sell that day?"
WHOLE = "Which gas do plants take from the air by day?"


def save(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def kept(pipe, texts):
    return list(pipe.process(DataBundle(datasets={"train": DataSet({"text": texts})}))["train"]["text"])


def runs(words, size):
    return {tuple(words[at : at + size]) for at in range(len(words) - size + 1)}


def model(text, items, size):
    """The numbers of the items that a text matches, those with the most shared runs first."""
    own = {run for length in range(1, size + 1) for run in runs(normal_words(text), length)}
    shared = {}
    for number, texts in enumerate(items, 1):
        long_enough = [words for words in map(normal_words, texts) if len(words) >= min(8, size)]
        shared[number] = len(own & {run for words in long_enough for run in runs(words, min(size, len(words)))})
    return sorted(filter(shared.get, shared), key=lambda number: -shared[number])


@given(st.integers(0, 2**32), st.sampled_from([1, 3, 8, 9, 13, 13, 13, 20]))
def test_it_equals_the_model(seed, size):
    chance = random.Random(seed)
    common = chance.choices(["a", "É", "12", "中", "b", *map(str, range(chance.choice([0, 200])))], k=60)

    def text(most):
        start = chance.randrange(len(common))
        words = common[start : start + chance.randint(0, most)]
        return "".join(chance.choice([w, w.lower()]) + chance.choice([" ", ", ", "\n"]) for w in words)

    items = [[text(22) for _ in range(chance.randint(0, 2))] for _ in range(6)] + [[" ".join(common[:20])]]
    texts = [text(25) + chance.choice(["", "other "]) + text(10) for _ in range(20)]
    pipe = pickle.loads(pickle.dumps(Decontaminate(DataSet({"q": items}), words=size)))
    expected = [model(each, items, size) for each in texts]
    for stage in (pipe, pipe.plain()):
        verdicts = stage.judge(Batch(pa.record_batch({"text": texts})))
        assert verdicts.codes.tolist() == [bool(each) for each in expected]
        found = [[place["line"] for place in row] for row in verdicts.matches.as_lists().to_pylist()]
        assert found == list(filter(None, expected))


def test_a_run_does_not_span_documents_and_digits_count():
    words = LONG.split()
    texts = [" ".join(words[:12]), " ".join(words[12:]), LONG.replace("7", "8"), "", "so: " + LONG.upper()]
    assert kept(Decontaminate(DataSet({"q": [LONG]})), texts) == texts[:4]
    assert kept(Decontaminate(DataSet({"q": [LONG]})), [texts[:2], texts[:1]]) == [texts[:1]]


def test_a_template_counts_for_its_first_item_only():
    items = [f"{LONG} and {n}" for n in range(101)]
    verdicts = Decontaminate(DataSet({"q": items})).judge(Batch(pa.record_batch({"text": [items[50]]})))
    assert verdicts.matches.lines.tolist() == [1, 51]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("a.jsonl", ("a.jsonl", "")),
        ("a.jsonl:x.y,z", ("a.jsonl", "x.y,z")),
        ("at 12:30/a.jsonl", ("at 12:30/a.jsonl", "")),
        ("here:now.jsonl", ("here:now.jsonl", "")),
        ("here:now.jsonl:dc:title", ("here:now.jsonl", "dc:title")),
        ("http://localhost:80", ("http://localhost:80", "")),
        ("http://u:p@localhost:80/a.csv", ("http://u:p@localhost:80/a.csv", "")),
        ("s3://bucket/a.csv:q", ("s3://bucket/a.csv", "q")),
        ("s3://bucket/a:b.csv:", ("s3://bucket/a:b.csv", "")),
        ("hf:org/name:main", ("hf:org/name:main", "")),
        ("hf:org/name:main:q", ("hf:org/name:main", "q")),
        ("hf:org/name::q", ("hf:org/name", "q")),
    ],
)
def test_colons(spec, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("here:now.jsonl").touch()
    assert split_spec(spec) == expected


def test_keys_and_formats(tmp_path):
    record = {"id": 1, "q": LONG, "choices": [{"text": "no"}, {"text": WHOLE}]}
    lines, texts = save(tmp_path / "b.jsonl", [record, {"q": None}]), [LONG, WHOLE, "no"]
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "b.parquet")
    (tmp_path / "b.csv").write_text(f'\ufeffQ;n\r\n"{LONG}";1\r\n')
    (tmp_path / "b.txt").write_text(f"{LONG}\n\n{WHOLE}\n")
    for whole in (lines, f"{lines}:q,choices", tmp_path / "b.parquet", tmp_path / "b.txt", load(lines, columns="*")):
        assert kept(Decontaminate(whole), texts) == ["no"]
    assert kept(Decontaminate(f"{lines}:choices.text"), texts) == [LONG, "no"]
    assert kept(Decontaminate(f"{tmp_path}/b.csv:q"), texts) == [WHOLE, "no"]
    assert Decontaminate(lines).describe()["benchmarks"][0]["keys"] == ["q", "choices.text"]


def test_a_benchmark_that_could_match_nothing_is_refused(tmp_path):
    good = save(tmp_path / "good.jsonl", [{"q": LONG, "a": "19"}])
    (tmp_path / "bad.jsonl").write_text('{"q": "a"}\n{"q": \n')
    with pytest.raises(InputError, match=r"good\.jsonl:a could match nothing"):
        Decontaminate(good, f"{good}:a")
    with pytest.raises(InputError, match="keys with text are: 'q', 'a'"):
        Decontaminate(f"{good}:question")
    with pytest.raises(InputError, match=r"Cannot read the benchmark .*bad.jsonl, line 2"):
        Decontaminate(tmp_path / "bad.jsonl")
    with pytest.raises(InputError, match=r"empty\.jsonl"):
        Decontaminate(save(tmp_path / "empty.jsonl", []))
    with pytest.raises(UsageError):
        Decontaminate(good, words=0)


def test_planted_items_from_the_command_to_the_lists(cli, corpus, small_batches, pairs_in, monkeypatch):
    texts = corpus(200)[1]
    texts[50], texts[199] = f"{'Intro. ' * 40}{LONG.upper()} {WHOLE}", WHOLE
    corpus(texts)
    save("b.jsonl", [{"q": "Too short"}, {"q": WHOLE}, {"q": LONG}, {"q": "x"}, {"q": "y"}, {"q": "unseen " * 20}])
    command = ["preprocess", "--input", "corpus.jsonl", "--tokenizer", "byte", "--decontaminate", "b.jsonl"]
    summary = cli(*command, "--output-prefix", "one/a", "--workers", 1).out
    assert "b.jsonl: 6 items (text from q), 3 too short to match" in summary
    assert "2 items found" in summary
    clean = DataBundle(datasets={"train": DataSet({"text": texts[:50] + texts[51:199]})})
    write_megatron((Tokenize("byte") | AppendEOD()).process(clean), "clean/a")
    cli(*command, "--output-prefix", "two/a", "--workers", 2)
    assert pairs_in("one") == pairs_in("two") == pairs_in("clean")

    found = json.loads(cli("inspect", "one/a", "--benchmarks", "--json").out)
    assert [(each["line"], each["documents"], each["text"]) for each in found["hits"]] == [(2, 2, WHOLE), (3, 1, LONG)]
    assert [each["line"] for each in found["too_short"]] == [1, 4, 5]
    assert "b.jsonl, line 1\n           Too short" in cli("inspect", "one/a", "--benchmarks").out
    shown = cli("inspect", "one/a", "--dropped", "contaminated").out
    assert "b.jsonl, line 3 (and 1 more)" in shown
    assert "[[A BAKER" in shown
    assert "| [[A baker" in shown

    assert "2 items found" in repr(merge(["one/a", "two/a"], "both/a"))
    assert json.loads(cli("inspect", "both/a", "--benchmarks", "--json").out)["hits"][0]["documents"] == 4
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir("one")
        assert cli("verify", "a", "--source").status == 0

    save("b.jsonl", [{"q": LONG}])
    assert "--overwrite" in cli(*command, "--output-prefix", "one/a").err
    assert "A benchmark has changed" in cli("verify", "one/a", "--source").err
    assert "(the benchmark is gone" in cli("inspect", "one/a", "--dropped", "contaminated").out


def test_a_loaded_benchmark_is_verified_from_python(cli, corpus):
    path = corpus(["one", LONG, "two"])[0]
    bundle = (Decontaminate(DataSet({"q": [LONG]})) | Tokenize("byte") | AppendEOD()).process(load(path))
    write_megatron(bundle, "a")
    assert "benchmark 1, row 1" in cli("inspect", "a", "--benchmarks").out
    assert "Only Python" in cli("verify", "a", "--source").err
    verify("a", source=bundle)
