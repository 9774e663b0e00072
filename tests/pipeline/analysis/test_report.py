import html
import json
import random
import re
import shutil
import zipfile
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import tokenizers

from databundle import DataBundle, DataSet, merge, write_megatron, write_report
from databundle.analysis import survey as surveying
from databundle.analysis.findings import Review
from databundle.base import storage
from databundle.pipes import AppendEOD, IndexWords, Pad, Tokenize
from databundle.store import provenance
from databundle.tools.stored_run import StoredRun

EOD = 256
_lengths = random.Random(0)
SOURCES = {name: [word * _lengths.randint(1, 30) for _ in range(40)] for name, word in (("a", "ab "), ("b", "é😀"))}


def jsonl(path, texts):
    Path(path).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


@pytest.fixture
def preprocess(cli):
    for name, texts in SOURCES.items():
        jsonl(f"{name}.jsonl", texts)

    def run(*flags, inputs=("a.jsonl", "b.jsonl"), tokenizer="byte", prefix="out"):
        outcome = cli("preprocess", "--input", *inputs, "--tokenizer", tokenizer, "--output-prefix", prefix, *flags)
        assert outcome.status == 0, outcome.err
        return prefix

    return run


@pytest.fixture
def words(tmp_path):
    model = tokenizers.models.WordLevel({token: i for i, token in enumerate(["[UNK]", "</s>", *"abcdefghij"])}, "[UNK]")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["[UNK]", "</s>"])
    tokenizer.save(str(tmp_path / "words.json"))
    return tmp_path / "words.json"


def surveyed(prefix, tokenizer=None):
    run = StoredRun.open(prefix)
    survey = surveying.Survey(run, key := run.only_key(), run.vocabulary(key, tokenizer))
    survey.read(Mock())
    return survey


def titles(prefix, tokenizer=None):
    return [finding.title for finding in Review(surveyed(prefix, tokenizer)).findings()]


def text_of(path):
    body = storage.read(str(path)).decode().partition("<body>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", re.sub(r"</?span[^>]*>", "", body))).split())


def assert_describes_the_sources(survey):
    documents = [[*text.encode(), EOD] for texts in SOURCES.values() for text in texts]
    assert survey.lengths == Counter(map(len, documents))
    assert {i: n for i, n in enumerate(survey.frequencies.tolist()) if n} == Counter(np.concatenate(documents).tolist())
    for source, totals in survey.sources.items():
        size = len("".join(SOURCES[Path(source.file).stem]).encode())
        assert (totals["documents"], totals["tokens"], totals["text_bytes"]) == (40, size + 40, size)
        assert survey.bytes_a_token(totals) == size / (size + 40)
    total = survey.total
    assert (len(survey.sources), total["documents"], total["without_eod"]) == (2, 80, 0)
    assert total["tokens"] + total["padding"] == sum(pair.dataset.num_tokens for pair in survey.pairs)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--split 60,20,20 --shuffle --shard-size 1500",
        "--pack concat --seq-length 64 --shard-size 1024",
        "--pack best-fit --seq-length 64 --shuffle --shard-size 1024",
        "--pad-to-multiple-of 50",
        "--pad-to-multiple-of 50 --pad-side left",
        "--pad-to-multiple-of 50 --pad-token 256",
        "--pad-to-multiple-of 50 --pad-token 256 --pad-side left",
    ],
)
def test_the_figures_are_those_of_the_source_however_it_was_arranged(preprocess, monkeypatch, flags):
    monkeypatch.setattr(provenance, "_ROWS_PER_GROUP", 7)
    prefix = preprocess(*flags.split())
    monkeypatch.setenv("DATABUNDLE_BATCH_BYTES", "256")
    assert_describes_the_sources(survey := surveyed(prefix))
    for excerpt in (excerpt for held in survey.excerpts.values() for excerpt in held):
        source = [*SOURCES[Path(excerpt.source.file).stem][excerpt.line - 1].encode(), EOD]
        shown = excerpt.pair.dataset.tokens(excerpt.start, excerpt.stop).tolist()
        assert shown == (source if excerpt.is_whole else source[: len(shown)])


def test_each_sequence_of_a_document_has_its_own_padding(tmp_path, monkeypatch):
    monkeypatch.setattr(provenance, "_ROWS_PER_GROUP", 2)
    bundle = DataBundle(datasets={"train": DataSet({"text": [["a", "bb", "ccc"], ["dddd", "e"]]})})
    write_megatron((Tokenize("byte") | AppendEOD() | Pad(8, pad_token=EOD)).process(bundle), tmp_path / "out")
    survey = surveyed(tmp_path / "out")
    assert (survey.lengths, survey.total["padding"], survey.total["without_eod"]) == ({7: 1, 6: 1}, 27, 0)
    assert "data in memory, row 2" in text_of(write_report(tmp_path / "out"))


def test_a_merged_run_keeps_its_sources(preprocess):
    merge([preprocess(inputs=[f"{name}.jsonl"], prefix=name) for name in SOURCES], "both")
    assert_describes_the_sources(surveyed("both"))
    assert "b.jsonl 40" in text_of(write_report("both"))


def test_the_commonest_reason_for_a_loss_is_named_first(preprocess, cli):
    Path("c.jsonl").write_text('{"text": ""}\n{oops\n{"text": ""}\n')
    cli("report", preprocess("--on-error", "skip", inputs=["a.jsonl", "c.jsonl"]))
    assert re.search(r"Why: empty document \(2\).*bad JSON \(1\)", text_of("out.meta/report.html"))


def test_the_page_has_totals_losses_tokens_samples_and_the_command(preprocess, cli, tmp_path):
    Path("c.jsonl").write_text('{"text": "cafÃ©"}\n{"text": ""}\n{oops\n')
    preprocess("--ftfy", "--on-error", "skip", "--split", "70,30,0", inputs=["a.jsonl", "b.jsonl", "c.jsonl"])
    assert cli("report", "out")[:2] == (0, f"{tmp_path}/out.meta/report.html\n")
    text, tokens = text_of("out.meta/report.html"), len("".join(SOURCES["a"])) + 40
    for pair in StoredRun.open("out").pairs:
        assert f"{pair.split} {pair.dataset.num_documents} {pair.dataset.num_tokens:,}" in text
    assert f"a.jsonl 40 {tokens:,}" in text
    assert re.search("read 83 100% .* written 81 ", text)
    assert re.search("dropped: bad JSON 1 .* dropped: empty.* 1 .* changed by ftfy 1", text)
    assert "2.4% of the records were dropped" in text
    assert f"{1 - 12 / 258:.1%} of the vocabulary is unused" in text
    assert "café<|endoftext|>" in text
    assert "é😀é😀" in text
    assert "databundle preprocess --input a.jsonl b.jsonl c.jsonl --tokenizer byte" in text
    assert cli("verify", "out").status == 0


def test_pairs_with_no_manifest(preprocess, cli):
    preprocess("--no-append-eod")
    shutil.rmtree("out.meta")
    assert "The tokenizer is unknown" in text_of(write_report("out_text_document.bin"))
    assert cli("report", "out", "--tokenizer", "byte", "--output", "page.html").status == 0
    assert "No EOD at the end of 80 of 80 documents" in text_of("page.html")
    assert "ab ab" in text_of("page.html")
    assert f"{len(''.join(SOURCES['b'])) * 3:,} ids outside the vocabulary" in titles("out", "ids:128")


def test_one_shard_has_a_page_of_its_own(preprocess):
    preprocess("--shard-size", "2000")
    path = write_report("out_00001_text_document")
    assert path.endswith("out.meta/report-out_00001_text_document.html")
    assert "the counts of the whole run" in text_of(path)


def test_words_several_keys_and_a_bucket():
    rows = {"title": ["b a", "a"], "body": ["x y z z", "z y"]}
    bundle = DataBundle(datasets={"train": DataSet(rows)})
    (IndexWords("title", split=True) | IndexWords("body", split=True, min_freq=2)).process(bundle)
    write_megatron(bundle, "memory://report-test/words")
    path = write_report("memory://report-test/words")
    assert path == "memory://report-test/words.meta/report.html"
    title, body = text_of(path).split("Key: body")
    assert "Nothing looks wrong" in title
    assert "Many unknown tokens They are 16.7% of all" in body
    assert "<unk> y z z" in body
    assert "No EOD" not in title + body


def test_members_are_sources_where_they_hold_many_documents(preprocess):
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.write("a.jsonl")
        for number in range(3):
            archive.writestr(f"{number}.txt", "one document")
    review = Review(surveyed(preprocess(inputs=["all.zip", "b.jsonl"])))
    assert list(map(review.name, review.ranked)) == ["b.jsonl", "all.zip, member a.jsonl", "all.zip"]


def test_many_sources_are_summed_and_none_is_lost(preprocess, monkeypatch):
    monkeypatch.setattr(surveying, "MOST_SOURCES", 40)
    Path("many").mkdir()
    for number in range(50):
        Path(f"many/{number:02}.txt").write_text("text")
    text = text_of(write_report(preprocess(inputs=["many"])))
    assert "(other sources) 10 50 " in text
    assert "21 more 21 105 " in text
    assert "39.txt 1 5 " in text


def test_sources_that_stand_out_are_named(preprocess, words):
    sound = [jsonl(f"{name}.jsonl", ["a b c d e f g h i j"] * 120) for name in ("x", "y", "z")]
    assert titles(preprocess(inputs=sound, tokenizer=words, prefix="sound")) == []
    odd = jsonl("odd.jsonl", ["a b c d e f g h unheard-of-and-very-long-as-words-go j"] * 100)
    unknown, rate = Review(surveyed(preprocess(inputs=[*sound, odd], tokenizer=words))).findings()
    assert unknown.title == "Many unknown tokens in 1 source"
    assert "2.0% of all tokens, and common in odd.jsonl (9.1%)." in unknown.detail
    assert rate.detail.startswith("odd.jsonl has 4.91, where 1.73 is usual.")
    assert "g h [UNK] j </s>" in text_of(write_report("out"))


@pytest.mark.parametrize(
    ("texts", "flags", "expected"),
    [
        (["a b c"], "--no-append-eod", "No EOD at the end of 1 of 1 document"),
        (["a b c"], "--pad 16", "75.0% of the stored tokens are padding"),
        (["a b c"], "--max-length 2", "Truncation removed 50.0% of the tokens"),
        (["a </s> c"], "", "The text spells special tokens 1 time"),
        (["a </s> c" + " a" * 99], "--special-strings text", None),
        (["a"] * 600, "", "One token, id 1, is 50.0% of all"),
    ],
)
def test_what_looks_wrong_is_pointed_out(preprocess, words, texts, flags, expected):
    prefix = preprocess(*flags.split(), inputs=[jsonl("in.jsonl", texts)], tokenizer=words)
    assert titles(prefix) == [expected] * bool(expected)


def test_a_huge_document_and_an_idle_vocabulary_are_pointed_out(preprocess):
    prefix = preprocess(inputs=[jsonl("in.jsonl", ["1 2 3 4 5 6 7 8 9 0 " * 110_000])], tokenizer="ids:1100")
    assert titles(prefix) == ["One document has 1,100,001 tokens", "99.0% of the vocabulary never occurs"]


def test_an_eod_that_was_overwritten_is_missed(preprocess):
    preprocess("--pack", "concat", "--seq-length", "64")
    ids = np.memmap("out_text_document.bin", np.uint16, "r+")
    ids[np.flatnonzero(ids == EOD)[5]] = 0
    ids.flush()
    (finding,) = Review(surveyed("out")).findings()
    assert (finding.title, "damaged" in finding.detail) == ("No EOD at the end of 1 of 80 documents", True)


def test_refusals(preprocess, cli):
    preprocess()
    for arguments, status, message in [
        (["absent"], 1, "no shards"),
        (["out", "--tokenizer", "ids:300"], 1, "made with byte"),
        (["out", "--output", "out_text_document.bin"], 2, ".html"),
    ]:
        outcome = cli("report", *arguments)
        assert (outcome.status, message in outcome.err) == (status, True)
    Path("out.meta/provenance/out_text_document.parquet").write_text("damaged")
    assert "checksum" in cli("report", "out").err
    assert not Path("out.meta/report.html").exists()
