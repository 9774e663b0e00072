import csv
import io
import json
import os
import random
from pathlib import Path

import pyarrow as pa
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from databundle import DataBundle, DataSet, compare, load_tokenizer, write_megatron
from databundle.analysis import cache, round_trip
from databundle.arrays.ragged import Ragged
from databundle.base.errors import InputError, RecordError, UsageError
from databundle.loaders import load
from databundle.loaders.partitions import _Range
from databundle.pipes import AppendEOD, Split, Tokenize
from databundle.tokenizers import Tokenizer

TEXTS = [
    "The quick brown fox doesn't jump.",
    "all in lower case",
    "Größere Übungen für Äpfel,\n\nbitte.",
    "Съешь ещё этих мягких булок",
    "我能吞下玻璃而不伤身体。いろはにほへと",
    "أنا قادر على أكل الزجاج",
    "मैं काँच खा सकता हूँ",
    "e\u0301 is not composed, and \ufb01 is a ligature 🦜 \U00013000",
    "  def f():\n\treturn    1 ",
    "before <|endoftext|> after </s>",
    "",
    " ",
    "a long and plain line of words " * 120 + "With An End\n",
    "a long and plain line of words " * 120 + "and no more",
]
REAL = ["20B", "gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"]


@pytest.fixture(scope="module")
def real():
    return {name: load_tokenizer(name) for name in REAL}


@pytest.fixture
def encoded(monkeypatch, tmp_path):
    """An empty cache, and a list of the texts that get tokenized."""
    monkeypatch.setenv("DATABUNDLE_CACHE", str(tmp_path / "cache"))
    texts, encode_batch = [], Tokenizer.encode_batch

    def spy(self, batch, **options):
        texts.extend(batch.to_pylist())
        return encode_batch(self, batch, **options)

    monkeypatch.setattr(Tokenizer, "encode_batch", spy)
    return texts


@pytest.fixture
def uncached(monkeypatch):
    monkeypatch.setattr("databundle.analysis.measuring.remembered", lambda key, compute: compute())


def jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def words(path, *tokens):
    model = tokenizers.models.WordLevel({token: i for i, token in enumerate(["[UNK]", *tokens])}, "[UNK]")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["[UNK]"])
    tokenizer.save(str(path))
    return path


@pytest.mark.parametrize("special_tokens", [False, True])
def test_counts_equal_a_plain_loop_over_the_tokenizers_library(tmp_path, real, uncached, special_tokens):
    bundle = load(jsonl(tmp_path / "mixed.jsonl", TEXTS))
    rows = compare(bundle, real.values(), baseline="gpt2", special_tokens=special_tokens).rows
    assert [(row["corpus"], row["tokenizer"]) for row in rows] == [("mixed.jsonl", name) for name in REAL]
    for row in rows:
        plain = tokenizers.Tokenizer.from_str(json.loads(real[row["tokenizer"]].to_json())["source"])
        plain.no_truncation()
        bare = [plain.encode(text, add_special_tokens=False).ids for text in TEXTS]
        tokens = sum(len(plain.encode(text, add_special_tokens=special_tokens).ids) for text in TEXTS)
        unknown = sum(plain.id_to_token(i) in ("[UNK]", "<unk>") for ids in bare for i in ids)
        same = sum(plain.decode(ids, skip_special_tokens=False) == text for ids, text in zip(bare, TEXTS, strict=True))
        assert (row["n_tokens"], row["vocab_size"]) == (tokens, plain.get_vocab_size())
        assert (row["n_bytes"], row["n_chars"]) == (len("".join(TEXTS).encode()), len("".join(TEXTS)))
        assert (row["unknown_share"], row["unchanged_share"]) == (unknown / tokens, same / len(TEXTS))
        assert row["nsl"] == tokens / rows[1]["n_tokens"]
    assert [row["unknown_share"] > 0 for row in rows] == [False, False, True, True]
    assert [row["unchanged_share"] == 1 for row in rows] == [False, True, False, False]


def test_every_unit_for_1000_tokens_of_3000_characters_and_4500_bytes(tmp_path, uncached):
    corpus = DataSet({"text": ["éa " * 500, "éé " * 500]})
    comparison = compare(corpus, [words(tmp_path / "words.json", "éa", "éé")])
    expected = {
        "n_tokens": 1000,
        "n_chars": 3000,
        "n_bytes": 4500,
        "n_bytes/n_tokens": 4.5,
        "n_tokens/n_bytes": 0.22,
        "n_chars/n_tokens": 3.0,
        "n_tokens/n_chars": 0.33,
        "g_bytes/b_tokens": 4.19,
        "t_bytes/t_tokens": 4.09,
        "b_tokens/g_bytes": 0.24,
    }
    assert {unit: round(comparison.rows[0][unit], 2) for unit in expected} == expected
    assert {"1,000", "4.50", "3.00", "0.22", "0.33", "4.19", "4.09", "0.24"} <= set(str(comparison).split())


def test_800_tokens_against_a_baseline_of_1000_give_an_nsl_of_0_8(tmp_path, uncached):
    model = tokenizers.models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")])
    tokenizers.Tokenizer(model).save(str(path := tmp_path / "pairs.json"))
    rows = compare(DataSet({"text": ["abaaa" * 200]}), {"pairs": path}, baseline="byte").rows
    assert [(row["tokenizer"], row["n_tokens"], row["nsl"]) for row in rows] == [("pairs", 800, 0.8), ("byte", 1000, 1)]


PIECES = st.sampled_from([*TEXTS[:12], "\n", "  ", "▁", "\ufffd", "\0", "<unk>", "'s", " ."]) | st.text(max_size=4)


@pytest.mark.parametrize("name", REAL)
@given(texts=st.lists(st.lists(PIECES, max_size=4).map("".join), max_size=6))
def test_the_round_trip_in_bulk_equals_decoding_each_text(real, name, texts):
    tokenizer, texts = real[name], [*texts, *TEXTS[-4:]]
    ids = Ragged(*tokenizer.encode_batch(pa.array(texts))[:2])
    expected = [tokenizer.decode(ids[row]) == text for row, text in enumerate(texts)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(round_trip, "_IDS_AT_ONCE", 101)
        patch.setattr(round_trip, "_pays", lambda *_: True)
        assert round_trip.unchanged(tokenizer, Ragged.of_texts(texts), ids).tolist() == expected
    assert (round_trip._joiner(tokenizer) is None) == ("bert" in name)


def test_an_added_token_that_the_decoder_garbles_is_not_taken_on_trust(tmp_path, uncached):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    plain = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    plain.decoder = tokenizers.decoders.ByteLevel()
    plain.add_tokens(["café"])
    plain.save(str(path := tmp_path / "added.json"))
    texts = ["café", "tea " * 200]
    same = sum(plain.decode(plain.encode(text).ids) == text for text in texts)
    assert compare(DataSet({"text": texts}), path).rows[0]["unchanged_share"] == same / 2


@pytest.mark.parametrize("name", ["byte", "google-bert/bert-base-uncased"])
def test_the_shard_size_is_what_the_writer_writes(tmp_path, real, uncached, name):
    tokenizer = real.get(name, name)
    bundle = load(jsonl(tmp_path / "in.jsonl", [*TEXTS, ["one", "", "two"], []]))
    (row,) = compare(bundle, tokenizer).rows
    (path,) = write_megatron((Tokenize(tokenizer) | AppendEOD()).process(bundle), tmp_path / "out").paths
    assert row["shard_bytes"] == os.path.getsize(path + ".bin") + os.path.getsize(path + ".idx")
    assert row["n_documents"] == len(TEXTS) + 2


def test_batches_and_workers_do_not_change_the_rows(tmp_path, monkeypatch, uncached):
    path = jsonl(tmp_path / "in.jsonl", TEXTS * 5)
    whole = compare(load(path), "byte", num_proc=1)
    monkeypatch.setenv("DATABUNDLE_BATCH_BYTES", "256")
    assert compare(load(path), "byte", num_proc=3) == whole


def test_pending_pipes_and_splits_are_honoured(uncached):
    bundle = DataBundle(datasets={"train": DataSet({"text": [f"doc {n}" for n in range(100)]})})
    bundle.apply_field(lambda text: text * 2, "text", "text", lazy=True)
    Split("80,20,0").process(bundle)
    rows = compare({"all": bundle, **bundle.datasets}, "byte").rows
    sizes = [sum(map(len, dataset["text"])) for dataset in bundle.datasets.values()]
    assert [row["n_tokens"] for row in rows] == [1180, *sizes]


def test_the_corpus_is_read_once_for_all_tokenizers(tmp_path, small_batches, uncached, monkeypatch):
    reads, chunks = [], _Range.chunks
    monkeypatch.setattr(_Range, "chunks", lambda self: reads.append(self.start) or chunks(self))
    compare(load(jsonl(tmp_path / "in.jsonl", TEXTS * 3)), ["byte", words(tmp_path / "words.json", "a")])
    assert len(reads) == len(set(reads)) > 1


def test_a_repeat_call_tokenizes_nothing_from_memory_or_from_disk(tmp_path, encoded):
    bundle = load(jsonl(tmp_path / "in.jsonl", TEXTS))
    first = compare(bundle, "byte")
    assert encoded == TEXTS
    (entry,) = (path for path in (tmp_path / "cache" / "compare").rglob("*") if path.is_file())
    stored = entry.read_bytes()
    entry.unlink()
    assert compare(bundle, "byte") == first
    entry.write_bytes(stored)
    cache._in_memory.clear()
    assert compare(bundle, "byte") == first
    assert encoded == TEXTS


def rewrite_in_secret(path, old, new):
    before = path.stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def test_an_edit_that_keeps_name_size_and_time_gives_fresh_numbers(tmp_path, encoded):
    corpus, tokenizer = jsonl(tmp_path / "in.jsonl", ["aa bb cc dd"]), words(tmp_path / "words.json", "aa", "bb")

    def measured():
        (row,) = compare(load(corpus), tokenizer).rows
        return row["n_tokens"], row["unknown_share"]

    assert measured() == (4, 0.5)
    rewrite_in_secret(corpus, "cc dd", "cc_dd")
    assert measured() == (3, 1 / 3)
    rewrite_in_secret(tokenizer, '"bb"', '"zz"')
    assert measured() == (3, 2 / 3)


def test_document_boundaries_and_options_are_part_of_the_key(tmp_path, encoded):
    tokenizer = words(tmp_path / "words.json", "a")
    counts = [
        compare(DataSet({"text": texts}), tokenizer, special_strings=rule).rows[0]["n_tokens"]
        for texts, rule in [(["aa[UNK]"], "match"), (["aa[UNK]"], "text"), (["a", "a[UNK]"], "match")]
    ]
    assert counts == [2, 1, 3]


@pytest.mark.parametrize(
    "damage", [lambda s: s[:20], lambda s: "[]", lambda s: s.replace('"tokens": 5', '"tokens": 6')]
)
def test_a_damaged_entry_is_recomputed_and_mended(tmp_path, encoded, damage):
    first = compare(DataSet({"text": ["hello"]}), "byte")
    (entry,) = (tmp_path / "cache" / "compare").rglob("*.json")
    entry.write_text(damage(sound := entry.read_text()))
    cache._in_memory.clear()
    assert compare(DataSet({"text": ["hello"]}), "byte") == first
    assert (encoded, entry.read_text()) == (["hello"] * 2, sound)


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, encoded):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "compare").touch()
    assert compare(DataSet({"text": ["hello"]}), "byte").rows[0]["n_tokens"] == 5


def test_two_tokenizers_of_one_name_are_kept_apart(tmp_path, encoded):
    twins = [load_tokenizer(words(tmp_path / "words.json", token)) for token in "ab"]
    rows = compare(DataSet({"text": ["a"]}), [*twins, twins[0]]).rows
    assert [(Path(row["tokenizer"]).name, row["unknown_share"]) for row in rows] == [
        ("words.json", 0),
        ("words.json (2)", 1),
    ]


@pytest.fixture
def sorted_corpus(tmp_path, monkeypatch):
    """Some sixty partitions: short words in the first half, and long ones in the second."""
    monkeypatch.setenv("DATABUNDLE_BATCH_BYTES", "1024")
    lengths = random.Random(0)
    texts = [
        (word + " ") * lengths.randint(1, 600 // len(word + " ")) for word in ("a", "abcdefg") for _ in range(3000)
    ]
    return jsonl(tmp_path / "sorted.jsonl", texts), words(tmp_path / "words.json", "a"), texts


def test_a_sample_estimates_the_whole_from_a_part_of_it(sorted_corpus, uncached, encoded, monkeypatch):
    path, tokenizer, texts = sorted_corpus
    reads, chunks = [], _Range.chunks
    monkeypatch.setattr(_Range, "chunks", lambda self: reads.append(self.stored_bytes) or chunks(self))
    comparison = compare(load(path), tokenizer, sample_size=400)
    (row,) = comparison.rows
    assert (len(encoded), row["estimate"], row["sample_size"]) == (400, True, 400)
    assert sum(reads) < 0.3 * path.stat().st_size
    tokens = sum(len(text.split()) for text in texts)
    assert row["n_tokens"] == pytest.approx(tokens, rel=0.1)
    assert row["n_documents"] == pytest.approx(len(texts), rel=0.1)
    assert row["shard_bytes"] == pytest.approx(2 * tokens + 22 * len(texts), rel=0.1)
    assert "(estimate)" in str(comparison)
    assert all(f"~{row['n_tokens']:,}" in comparison.to_text(form) for form in ("table", "markdown"))


def test_a_sample_depends_on_the_seed_and_not_on_the_workers(sorted_corpus, uncached):
    path, tokenizer, _ = sorted_corpus
    one, same, other = (
        compare(load(path), tokenizer, sample_size=30, seed=seed, num_proc=workers)
        for seed, workers in [(0, 1), (0, 3), (1, 1)]
    )
    assert one == same != other


def test_a_sample_that_holds_everything_is_no_estimate(tmp_path, small_batches, uncached):
    bundle = load(jsonl(tmp_path / "in.jsonl", TEXTS * 6))
    assert compare(bundle, "byte", sample_size="1k") == compare(bundle, "byte")


@pytest.mark.parametrize("sample_size", [None, 1])
def test_bad_records_stop_the_run_or_are_counted(tmp_path, uncached, caplog, sample_size):
    (path := tmp_path / "in.jsonl").write_text('{"text": "a"}\n{oops\n{"text": "b"}\n{oops\n')
    with pytest.raises(RecordError, match=r"in\.jsonl, line 2"):
        compare(load(path), "byte", sample_size=sample_size)
    with pytest.raises(RecordError, match="over 1 bad"):
        compare(load(path, on_error="skip", max_errors=1), "byte", sample_size=sample_size)
    assert compare(load(path, on_error="skip"), "byte", sample_size=sample_size).rows[0]["n_tokens"] == 2
    assert "Bad records left out of in.jsonl: 2" in caplog.text


@pytest.mark.parametrize(
    ("corpus", "options", "error", "message"),
    [
        (DataSet({"text": ["", None]}), {}, InputError, "no text"),
        (DataSet(), {"sample_size": 5}, InputError, "no text"),
        (DataSet({"text": [1]}), {}, InputError, "must hold text"),
        (DataSet({"body": ["a"]}), {}, UsageError, "'body'"),
        ("corpus.jsonl", {}, UsageError, r"load\(path\)"),
        (DataSet({"text": ["a"]}), {"sample_size": 0}, UsageError, "^sample_size"),
    ],
)
def test_what_cannot_be_measured_is_refused(uncached, corpus, options, error, message):
    with pytest.raises(error, match=message):
        compare(corpus, "byte", **options)


def test_a_tokenizer_that_drops_everything_has_no_rate(tmp_path, uncached):
    comparison = compare(DataSet({"text": ["  "]}), words(tmp_path / "words.json"))
    assert (comparison.rows[0]["n_bytes/n_tokens"], comparison.rows[0]["unchanged_share"]) == (None, 0)
    assert "–" in str(comparison)
    comparison.plot(tmp_path / "chart.svg")
    assert "0% unchanged" in (tmp_path / "chart.svg").read_text()


def test_labels_stay_text_in_every_format(tmp_path, uncached):
    label = "=1+1,|<b>$\\oops$\x1b[2J\n中"
    comparison = compare({label: DataSet({"text": ["abc"]})}, {"@t": "byte"})
    assert json.loads(comparison.to_text("json")) == comparison.rows
    (row,) = csv.DictReader(io.StringIO(comparison.to_text("csv")))
    assert (row["corpus"][:5], row["tokenizer"], row["baseline"], row["n_tokens"]) == ("'=1+1", "'@t", "'@t", "3")
    assert r"| =1+1,\|\<b\>\$" in comparison.to_text("markdown").splitlines()[2]
    assert not any("\x1b" in comparison.to_text(form) for form in ("table", "markdown", "csv", "json"))
    comparison.plot(tmp_path / "chart.svg")
    assert "&lt;b&gt;$\\oops$" in (tmp_path / "chart.svg").read_text()
