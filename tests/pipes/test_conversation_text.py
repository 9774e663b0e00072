import json

import pytest

from databundle import DataBundle, DataSet
from databundle.base.errors import InputError, UsageError
from databundle.loaders import load
from databundle.pipes import Decontaminate, Deduplicate, FixText, KeepLanguages, MaskPII, QualityFilter, Split

ON = {"field_name": "messages"}
ENGLISH = "The river rose in the night, and by morning the people of the town had moved their boats to higher ground."
GERMAN = "Der Fluss stieg in der Nacht, und am Morgen hatten die Leute ihre Boote schon auf die Wiese gezogen."


def chat(*contents, roles=("user", "assistant")):
    return [{"role": roles[number % len(roles)], "content": content} for number, content in enumerate(contents)]


def call(arguments):
    return [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]


@pytest.fixture(params=["loaded", "made in Python"])
def through(request, tmp_path):
    def run(pipe, cells):
        path = tmp_path / "chats.jsonl"
        path.write_text("".join(json.dumps(c if isinstance(c, dict) else {"messages": c}) + "\n" for c in cells))
        made = DataBundle(datasets={"train": DataSet({"messages": cells})})
        return list(pipe.process(load(path, chat=True) if request.param == "loaded" else made)["train"]["messages"])

    return run


def test_exact_copies_are_told_from_lookalikes(through):
    distinct = [
        chat("a b", "c"),
        chat("a", "b c"),
        chat("a b", "c", roles=("assistant", "user")),
        {"messages": chat("a b", "c"), "tools": [{"name": "f"}]},
        {"prompt": "a b", "completion": "c"},
        call({"x": 1}),
        call({"x": 2}),
    ]
    sharegpt = {"conversations": [{"value": "a b", "from": "human"}, {"value": "c", "from": "gpt"}]}
    assert through(Deduplicate(**ON), [*distinct, sharegpt, call({"x": 2})]) == distinct


def test_a_shared_system_prompt_makes_no_near_copies(through):
    system = chat(" ".join(f"rule{number}" for number in range(900)), roles=("system",))
    chats = [system + chat(ENGLISH, "Yes."), system + chat(GERMAN, "Ja."), chat(ENGLISH.upper(), "Yes!")]
    assert through(Deduplicate("near", **ON), chats) == chats[:2]


def test_filters_judge_the_text(through):
    chats = [chat(ENGLISH, "Yes."), chat(GERMAN, "Ja."), chat("go on " * 50, "No."), chat(ENGLISH, roles=("system",))]
    assert through(KeepLanguages("de", **ON), chats) == chats[1:2]
    varied = chat(" ".join(f"word{number}" for number in range(100)), ENGLISH)
    assert through(QualityFilter("gopher-repetition", **ON), [varied, chats[2]]) == [varied]
    benchmark = DataSet({"question": [ENGLISH]})
    assert through(Decontaminate(benchmark, **ON), [*chats, call({"q": ENGLISH})]) == chats[1:3]


def test_masking_reaches_every_text_and_keeps_json_valid(through):
    def chats(email):
        thinking = [{"role": "assistant", "reasoning_content": email, "content": [{"type": "text", "text": email}]}]
        arguments = {"to": [f"Dear\n{email}"], "n": 1.0}
        plain = {"prompt": "x", "completion": email}
        return [chat(f"I am {email}.", "Hi"), thinking, call(arguments), call(json.dumps(arguments)), plain]

    assert through(MaskPII(**ON), chats("ann@mail.org")) == chats("email@example.com")


def test_arguments_past_all_nesting_blame_their_row(through):
    with pytest.raises(InputError, match="2: A tool call's arguments are nested too deeply"):
        through(MaskPII(**ON), [chat("a"), call("[" * 100_000)])


def test_repairs_edit_the_messages(through):
    assert through(FixText(**ON), [chat("cafÃ©", "a\ud800"), chat("“x”")]) == [chat("café", "a\ufffd"), chat('"x"')]


@pytest.mark.parametrize("pipe", [lambda: Deduplicate("lines", **ON), lambda: QualityFilter("c4", **ON)])
def test_what_cuts_lines_is_refused(through, pipe):
    with pytest.raises(UsageError, match="would cut lines out of messages"):
        through(pipe(), [chat(ENGLISH)])


def test_a_conversation_has_one_side_in_every_shape(tmp_path):
    records = [{"messages": chat(f"q{n}", "a")} for n in range(20)]
    records += [{"instruction": f"q{n}", "output": "a", "system": "S"} for n in range(20)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    bundle = Split("1,1", **ON).process(load(tmp_path / "a.jsonl", chat=True))
    train, valid = ({turns[-2]["content"] for turns in bundle[side]["messages"]} for side in ("train", "valid"))
    assert train and valid and train.isdisjoint(valid)
