import json
from pathlib import Path

import pytest

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
CHAT = ("preprocess", "--input", "chats.jsonl", "--chat", "--tokenizer", "byte", "--chat-template", "t.jinja")
ROWS = ("--output-format", "jsonl", "--output-prefix", "out")
TURNS = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "QARB", strict=True)]
RECORDS = [
    {"messages": TURNS, "stars": 5},
    {"instruction": "Mail?", "output": "ann@mail.org", "stars": 4},
    {"conversations": [{"from": "human", "value": "Mail?"}, {"from": "gpt", "value": "bob@mail.org"}], "stars": 3},
    {"instruction": "Low", "output": "x", "stars": 1},
]


@pytest.fixture(autouse=True)
def _files(tmp_path):
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))


def written():
    return [json.loads(line) for line in Path("out_00000_messages.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("flags", "end", "learned"),
    [((), [], "A;B;"), (("--train-on", "last"), [], "B;"), (("--append-eod", "--eod-token", "10"), [10], "A;B;\n")],
)
def test_ids_and_labels(cli, flags, end, learned):
    assert cli(*CHAT, *ROWS, "--limit", 1, *flags).status == 0
    [row] = written()
    assert row["input_ids"] == [*b"u:Q;a:A;u:R;a:B;", *end]
    assert bytes(label for label in row["labels"] if label != -100).decode() == learned


def test_curation_is_listed_and_verified(cli):
    flags = "--where", "stars > 1", "--mask-pii", "--dedup", "exact", "--min-length", 17, "--columns", "stars"
    size = len('[{"role":"user","content":"Low"},{"role":"assistant","content":"x"}]')
    assert f"1 (where stars > 1), {size} bytes" in cli(*CHAT, *ROWS, *flags).out
    assert [(bytes(row["input_ids"]), row["stars"]) for row in written()] == [(b"u:Mail?;a:email@example.com;", 4)]
    assert "bob@mail.org" in cli("inspect", "out", "--dropped", "exact duplicate").out
    assert "encoded again" in (checked := cli("verify", "out", "--source")).out
    assert checked.status == 0


def test_a_dry_run_shows_conversations(cli):
    assert "messages: [{'role': 'user', 'content': 'Mail?'}" in cli(*CHAT, "--dry-run").out


@pytest.mark.parametrize("flags", [(), ("--json-keys", "messages")])
def test_chat_data_without_the_flag(cli, flags):
    outcome = cli("preprocess", "--input", "chats.jsonl", "--tokenizer", "byte", *flags)
    assert outcome.status and "pass --chat" in outcome.err


@pytest.mark.parametrize("flags", [("--chat", "X"), ("--chat=X",), ("--cha", "X"), ("--chat-template", "X")])
def test_megatrons_flag_and_its_short_forms_stay_idle(cli, corpus, flags):
    outcome = cli("preprocess", "--input", corpus(3)[0], "--tokenizer", "byte", *flags)
    assert outcome.status == 0 and "without effect on the output: --chat-template" in outcome.err


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ((*CHAT, "--add-bos"), "the template writes the special tokens"),
        ((*CHAT, "--eod-token", "1"), "needs --append-eod"),
        ((*CHAT, "--split-sentences"), "stays whole"),
        ((*CHAT[:4], "--tokenizer-type", "NullTokenizer"), "leave out --tokenizer-type"),
        ((*CHAT[:4], *ROWS), "Name a tokenizer"),
        ((*CHAT[:3], "--train-on", "all"), "--train-on needs --chat"),
    ],
)
def test_contradictions(cli, command, said):
    outcome = cli(*command)
    assert outcome.status and said in outcome.err
