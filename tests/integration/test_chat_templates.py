"""Ids and masks against transformers', for the chat templates that TRL ships.

`pytest -m slow -s tests/integration/test_chat_templates.py` takes all of them, and prints the counts.
"""

import datetime
import json
from collections import Counter
from pathlib import Path

import pytest
from transformers import PreTrainedTokenizerFast

from databundle import load_tokenizer
from databundle.base.errors import RecordError
from databundle.loaders import load
from databundle.pipes import TokenizeChat

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path(pytest.importorskip("trl").__file__).parent / "chat_templates"
PLACE = {"type": "object", "properties": {"city": {"type": "string", "description": "Où?"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Le temps <là>", "parameters": PLACE}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}


def turns(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


ROUNDS = turns("Wie heißt du?", "Ich heiße Änne.", "你好，世界 🌍", "  Привет!\n\nمرحبا", "And 2 + 2?", "4")
CALLING = [
    {"role": "user", "content": "Weather in Zürich?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "weather", "tool_call_id": "call00001", "content": "21 °C"},
    {"role": "assistant", "content": "Il fait 21 °C."},
]
RECORDS = {
    "one round": {"messages": turns("Hi", "Hello!")},
    "rounds": {"messages": ROUNDS},
    "straddling": {"messages": turns("A", "\n\nB ", "C", "\n1.\n")},
    "system": {"messages": [{"role": "system", "content": "Sé breve."}, *ROUNDS[:4]]},
    "tools": {"messages": CALLING, "tools": TOOLS},
    "tools and a round": {"messages": CALLING + turns("Merci", "De rien"), "tools": TOOLS},
    "reasoning": {
        "messages": [each | {"reasoning_content": "Hm…"} if n % 2 else each for n, each in enumerate(ROUNDS[:4])]
    },
    "thinking": {"messages": turns("Один?", "<think>\nHm\n</think>\n\nOne", "Два?", "<think>\nOh\n</think>\n\nTwo")},
    "parts": {"messages": [each | {"content": [{"type": "text", "text": each["content"]}]} for each in ROUNDS[:4]]},
}


@pytest.fixture(scope="module")
def tokenizers():
    # AutoTokenizer would leave out the step of this tokenizer.json that sets digits apart.
    return load_tokenizer(SMOL), PreTrainedTokenizerFast.from_pretrained(SMOL)


def theirs(tokenizer, path, record):
    """The ids and the mask, or None if it cannot render the record."""
    source = path.read_text()
    try:
        made = tokenizer.apply_chat_template(
            record["messages"],
            tools=record.get("tools"),
            chat_template=source,
            return_dict=True,
            return_assistant_tokens_mask=True,
        )
    except Exception:
        return None
    return made["input_ids"], made["assistant_masks"]


def ours(tokenizer, path, file, train_on):
    """The ids and the mask, or None if the record is refused."""
    pipe = TokenizeChat(tokenizer, chat_template=path, train_on=train_on, date=datetime.date.today(), num_proc=1)
    try:
        rows = list(pipe.process(load(file, chat=True))["train"])
    except RecordError:
        return None
    return (list(rows[0]["input_ids"]), [int(label != -100) for label in rows[0]["labels"]]) if rows else None


def compare(tokenizers, paths, folder):
    (our_tokenizer, their_tokenizer), counts, wrong = tokenizers, Counter(), []
    for name, record in RECORDS.items():
        (folder / f"{name}.jsonl").write_text(json.dumps(record))
    for path in paths:
        for name, record in RECORDS.items():
            file = folder / f"{name}.jsonl"
            if not (expected := theirs(their_tokenizer, path, record)):
                counts["transformers cannot render"] += 1
                continue
            if "{'type': 'text'" in their_tokenizer.decode(expected[0]):
                counts["transformers prints a Python list"] += 1
                continue
            checks = [("ids", ours(our_tokenizer, path, file, "all")[0], expected[0])]
            found, twin = ours(our_tokenizer, path, file, "assistant"), path.with_stem(path.stem + "_training")
            if any(expected[1]):
                checks.append(("masks by tags", found, expected))
            elif twin.exists() and (tagged := theirs(their_tokenizer, twin, record)) and tagged[0] == expected[0]:
                checks += [("masks by prefixes, against the twin", found, tagged)] * bool(found)
                counts["refused, with a twin"] += not found
            counts.update(what for what, _, _ in checks)
            wrong += [(path.stem, name, what, one, other) for what, one, other in checks if one != other]
    return counts, wrong


def test_some_templates(tokenizers, tmp_path):
    names = ["qwen2_5", "qwen3", "llama3_2_training"]
    counts, wrong = compare(tokenizers, [FOLDER / f"{name}.jinja" for name in names], tmp_path)
    assert not wrong
    assert min(counts[what] for what in ("ids", "masks by tags", "masks by prefixes, against the twin")) >= 5


@pytest.mark.slow
def test_every_template(tokenizers, tmp_path):
    paths = sorted(FOLDER.glob("*.jinja"))
    counts, wrong = compare(tokenizers, paths, tmp_path)
    print(f"\n{len(paths)} templates and {len(RECORDS)} conversations: {dict(counts)}")
    assert not [each[:3] for each in wrong]
    assert counts["ids"] > 5 * len(paths)
