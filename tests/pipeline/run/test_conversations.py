"""Conversations from their ids to each trainer's files, against a model made of lists."""

import json
import random
import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml

from databundle import (
    DataBundle,
    DataBundleError,
    DataSet,
    IndexedDataset,
    TokenSamples,
    TokenWindows,
    blend,
    inspect_shards,
    load_tokenizer,
    merge,
    verify,
    write,
)
from databundle.loaders import load
from databundle.pipes import AppendEOD, Pack, Pad, Tokenize, TokenizeChat, Truncate
from databundle.run.parts import Parts

TEMPLATE = (
    "{% for m in messages %}<{{ m.role[0] }}>{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}.{% endgeneration %}{% else %}{{ m.content }}{% endif %};{% endfor %}"
)
EOD, NO = 256, -100
ARRANGED = "--split 8,2,0 --shuffle --max-length 40 --pack best-fit --seq-length 64 --shard-size 600"


def conversations(count, seed=0):
    chance = random.Random(seed)
    for number in range(count):
        turns = [f"{number}{'x' * chance.randint(0, 18)}" for _ in range(2 * chance.randint(1, 2))]
        yield [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]


def modelled(chats, limit=None, keep="head", eod=False):
    """The ids and labels of those that stay."""
    rows = []
    for messages in chats:
        tokens = []
        for message in messages:
            learns = message["role"] == "assistant"
            pieces = [(f"<{message['role'][0]}>", False), (message["content"] + "." * learns, learns), (";", False)]
            tokens += [(byte, byte if learned else NO) for text, learned in pieces for byte in text.encode()]
        end = [(EOD, EOD)] * eod
        if limit and len(tokens) + eod > limit:
            room = limit - eod
            front = {"head": limit, "tail": 0, "both": (room + 1) // 2}[keep]
            tokens, end = (tokens[:limit], []) if keep == "head" else (tokens[:front] + tokens[front - room :], end)
        if any(label != NO for _, label in tokens[1:]):
            rows.append(tuple(map(list, zip(*tokens + end, strict=True))))
    return rows


CHATS = list(conversations(40))


def save(chats, name):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))


@pytest.fixture
def run(cli):
    Path("chat.jinja").write_text(TEMPLATE)
    save(CHATS, "in/0.jsonl")

    def run(prefix, flags="", status=0):
        chat = "--input in --tokenizer byte --chat --chat-template chat.jinja --workers 1"
        outcome = cli("preprocess", *chat.split(), "--output-prefix", prefix, *flags.split())
        assert outcome.status == status, outcome.err
        return outcome

    return run


def tokenized():
    bundle = DataBundle(datasets={"train": DataSet({"messages": CHATS})})
    return TokenizeChat("byte", chat_template="chat.jinja").process(bundle)


def stored(folder, format):
    """Each conversation's ids and labels, read without our tools where the format allows."""
    rows = []
    if format in ("parquet", "jsonl"):
        for file in sorted(Path(folder).glob(f"*.{format}")):
            lines = map(json.loads, file.open()) if format == "jsonl" else pq.read_table(file).to_pylist()
            for row in lines:
                edges = np.cumsum([0, *row.get("seq_lengths", [len(row["labels"])])])
                rows += [(row["input_ids"][a:b], row["labels"][a:b]) for a, b in pairwise(edges)]
        return rows
    for file in sorted(Path(folder).glob("*_messages_document.bin" if format == "megatron" else "*_messages_0*.npy")):
        other = str(file).replace("_messages_", "_messages_label_")
        ids = np.fromfile(file, np.uint16).astype(int)
        if format == "megatron":
            labels = np.fromfile(other, np.int32)
            assert IndexedDataset(other).sequence_lengths.tolist() == IndexedDataset(file).sequence_lengths.tolist()
        else:
            labels = np.where(np.fromfile(other, bool), ids, NO)
        assert len(labels) == len(ids)
        start = 0
        spans = pq.read_table(f"{folder}/a.meta/provenance/{file.stem}.parquet").to_pylist()
        padded, previous = sum(span["tokens"] for span in spans) < len(ids), 0
        for span in spans:
            if padded and span["document"] != previous:
                assert set(labels[start : 64 * span["document"]]) <= {NO}
                start, previous = 64 * span["document"], span["document"]
            rows.append(tuple(each[start : start + span["tokens"]].tolist() for each in (ids, labels)))
            start += span["tokens"]
    return rows


@pytest.mark.parametrize("keep", ["head", "tail", "both"])
@pytest.mark.parametrize("limit", [3, 25])
def test_a_cut_answer_gets_no_end_and_a_row_without_labels_goes(run, keep, limit):
    cut = Truncate(limit, keep)
    for pipe, eod in ((cut, False), (cut | AppendEOD(), True), (AppendEOD() | cut, True)):
        rows = pipe.process(tokenized())["train"]
        assert [(row["input_ids"], row["labels"]) for row in rows] == modelled(CHATS, limit, keep, eod)


def test_a_second_cut_cannot_hide_the_first(run):
    rows = (Truncate(20) | Truncate(30) | AppendEOD()).process(tokenized())["train"]
    assert [(row["input_ids"], row["labels"]) for row in rows] == modelled(CHATS, 20, eod=True)
    with pytest.raises(DataBundleError, match="one way"):
        (Truncate(20) | Truncate(10, "tail")).process(tokenized())


@pytest.mark.parametrize("format", ["megatron", "parquet", "jsonl", "olmo"])
@pytest.mark.parametrize("flags", ["--max-length 20 --append-eod", ARRANGED], ids=["cut", "arranged"])
def test_every_format_holds_whole_conversations_and_their_labels(run, cli, format, flags):
    expected = modelled(CHATS, 40) if flags == ARRANGED else modelled(CHATS, 20, eod=True)
    summary = run("out/a", f"{flags} --output-format {format}").out
    assert sorted(stored("out", format)) == sorted(expected)
    learned = sum(label != NO for _, labels in expected for label in labels)
    assert f"{learned:,} tokens ({learned / sum(len(ids) for ids, _ in expected):.1%})" in summary
    assert summary.count("Documents") == 1 and inspect_shards("out/a")["learned_tokens"] == learned
    assert cli("verify", "out/a", "--source", "--tokenizer", "byte").status == 0
    shown = inspect_shards("out/a", document=0)
    marks = [each["learned"] for each in shown["stretches"] for _ in range(each["tokens"])]
    labels = [label for source in shown["sources"] for label in by_line(flags, source["line"])]
    assert marks == [label != NO for label in labels]


def by_line(flags, line):
    chat = [CHATS[line - 1]]
    return (modelled(chat, 40) if flags == ARRANGED else modelled(chat, 20, eod=True))[0][1]


def test_what_truncation_drops_is_listed(run):
    lost = [line for line, chat in enumerate(CHATS, 1) if not modelled([chat], 20)]
    assert f"{len(lost)} (no label left after truncation)" in run("out/a", "--max-length 20").out
    assert pq.read_table("out/a.meta/dropped.parquet")["line"].to_pylist() == lost != []
    assert "--max-length cuts off" in run("none/a", "--max-length 5", 1).err


def test_padding_is_not_learned_nor_counted(run):
    written = write((Truncate(30) | Pad(pad_token=0)).process(tokenized()), "out/a", "parquet")
    expected = modelled(CHATS, 30)
    assert [labels for _, labels in stored("out", "parquet")] == [(its + [NO] * 30)[:30] for _, its in expected]
    learned = sum(label != NO for _, labels in expected for label in labels)
    assert f"({learned / sum(len(ids) for ids, _ in expected):.1%})" in str(written)


def test_labels_mask_the_padding_even_if_it_is_the_eod(run, caplog):
    tokenizer = load_tokenizer("byte", pad_token=EOD)
    pipes = TokenizeChat(tokenizer, chat_template="chat.jinja") | AppendEOD() | Pad(200)
    row = pipes.process(load("in", chat=True))["train"][0]
    assert row["input_ids"][-1] == EOD and row["labels"].count(EOD) == 1 and "Padding with" not in caplog.text


def test_packing_never_splits(run):
    assert "--pack best-fit" in run("a", "--pack concat --seq-length 64", 2).err
    line = next(line for line, (ids, _) in enumerate(modelled(CHATS), 1) if len(ids) > 64)
    assert re.search(f"line {line}: .*--max-length 64", run("a", "--pack best-fit --seq-length 64", 1).err)
    run("a", "--pack best-fit --seq-length 64 --max-length 64")
    with pytest.raises(DataBundleError, match="never split"):
        list(Pack(64, "best-fit").process(tokenized())["train"])


@pytest.mark.parametrize("format", ["nanogpt", "llmc", "nanotron"])
def test_a_format_without_labels_needs_train_on_all(run, format):
    assert "--train-on all" in run("out/a", f"--output-format {format}", 2).err
    run("out/a", f"--output-format {format} --train-on all")
    assert inspect_shards("out/a", document=1)["ids"] == modelled(CHATS)[1][0]


def neox_lists(file):
    settings = yaml.safe_load(Path(file).read_text())
    assert settings["data-path"] is None
    roles = ("train", "valid", "test")
    lists = [zip(settings[f"{role}-data-paths"], settings[f"{role}-label-data-paths"], strict=True) for role in roles]
    return settings.get("pack-impl"), [[tuple(Path(path).name for path in both) for both in each] for each in lists]


def test_neox_is_told_of_the_labels_also_in_a_blend(run, corpus):
    outcome, chat = run("a"), ("a_messages_document", "a_messages_label_document")
    assert "Megatron-LM would learn every token" in outcome.err and "Train with" not in outcome.out
    assert neox_lists("a.meta/neox.yml") == ("pack_until_overflow", [[chat]] * 3)
    assert neox_lists(blend(["a_messages_document"], "one").neox_file) == neox_lists("a.meta/neox.yml")
    write(Tokenize("byte").process(load(corpus(5)[0])), "web")
    method, lists = neox_lists(blend({"web": 3, "a": 1}, "mix").neox_file)
    assert method is None and lists[0] == [("web_text_document", "web_text_document"), chat]
    with pytest.raises(DataBundleError, match="which has none"):
        merge(["a", "web"], "both")


def test_the_tools_keep_the_labels_or_refuse(run, cli):
    run("one")
    run("two", "--shard-size 500")
    assert "Learned" in str(merge(["one", "two"], "out/a"))
    assert stored("out", "megatron") == modelled(CHATS) * 2 and verify("out/a").pairs == 2
    assert neox_lists("out/a.meta/neox.yml")[1][0] == [("a_messages_document", "a_messages_label_document")]
    assert "Learned" not in str(merge(["one", "two_00001_messages_document"], "part"))
    ids, labels = modelled(CHATS)[0]
    assert TokenSamples("one_messages_document", len(ids), seed=None)[0]["labels"].tolist() == labels
    for refusing in (lambda: TokenWindows("one", 8), lambda: load("one"), lambda: load("one_messages_document")):
        with pytest.raises(DataBundleError, match="labels"):
            refusing()


def test_the_report_gives_the_share_learned(run, cli):
    run("a")
    assert cli("report", "a").status == 0
    page = Path("a.meta/report.html").read_text()
    assert "of tokens learned" in page and "No EOD" not in page and "messages_label" not in page


def test_inspect_marks_what_no_message_can_imitate(run, cli):
    save([[{"role": "user", "content": "a\n+ | b\x1b"}, {"role": "assistant", "content": "c\né"}]], "in/0.jsonl")
    run("a")
    assert "  | <u>a↵\n  | + | b\\x1b;<a>\n+ | c↵\n+ | é.\n  | ;\n" in cli("inspect", "a", "--doc", 0).out


@pytest.mark.parametrize(("format", "flags"), [("megatron", "--max-length 20"), ("parquet", ARRANGED)])
def test_a_resumed_run_equals_a_whole_one(run, cli, monkeypatch, small_batches, format, flags):
    run("whole/a", flags := f"{flags} --output-format {format}")
    put = Parts.put

    def interrupted(parts, part, tables):
        if part.first_chunk:
            raise KeyboardInterrupt
        put(parts, part, tables)

    with monkeypatch.context() as patch:
        patch.setattr(Parts, "put", interrupted)
        run("out/a", flags, 130)
    assert "Resuming" in run("out/a", flags).err
    whole, resumed = (json.loads(Path(each, "a.meta/manifest.json").read_text()) for each in ("whole", "out"))
    assert (whole["pairs"], whole["counts"]) == (resumed["pairs"], resumed["counts"])
    assert "nothing to do" in run("out/a", flags).err


@pytest.mark.parametrize("format", ["megatron", "parquet", "olmo"])
def test_a_growth_keeps_ids_and_labels_together(run, cli, format):
    run("out/a", flags := f"--max-length 30 --dedup exact --incremental --output-format {format}")
    save(CHATS[:5] + (more := list(conversations(10, 1))), "in/1.jsonl")
    summary, expected = run("out/a", flags).out, modelled(CHATS + more, 30)
    assert sorted(stored("out", format)) == sorted(expected)
    assert f"{sum(label != NO for _, labels in expected for label in labels):,} tokens (" in summary
    assert cli("verify", "out/a", "--source").status == 0
    if format == "megatron":
        assert neox_lists("out/a.meta/neox.yml")[1][0][1] == (
            "a_00001_messages_document",
            "a_00001_messages_label_document",
        )


@pytest.mark.parametrize("format", ["megatron", "parquet", "olmo"])
def test_the_source_check_sees_other_labels_on_the_same_ids(run, format):
    write(TokenizeChat("byte", chat_template="chat.jinja").process(load("in", chat=True)), "a", format)
    other = TokenizeChat("byte", chat_template="chat.jinja", train_on="last").process(load("in", chat=True))
    with pytest.raises(DataBundleError, match="gives other ids"):
        verify("a", source=other)


def test_a_saved_bundle_still_knows_its_conversations(run):
    tokenized().save("saved")
    write(DataBundle.load("saved"), "out/a")
    assert stored("out", "megatron") == modelled(CHATS)


@pytest.mark.parametrize(
    ("format", "file"), [("megatron", "a_labels_document.bin"), ("olmo", "a_train_labels_000000.npy")]
)
def test_labels_of_ones_own_need_no_pipe_after_them(cli, format, file):
    bundle = Tokenize("byte").process(DataBundle(datasets={"train": DataSet({"text": ["abc"]})}))
    bundle.apply_field(lambda ids: [NO, *ids[1:]], "input_ids", "labels")
    write(bundle, "a", format, fields=["input_ids", "labels"])
    found = np.fromfile(file, np.int32 if format == "megatron" else np.uint8).tolist()
    assert found == ([NO, 98, 99] if format == "megatron" else [0, 1, 1])
