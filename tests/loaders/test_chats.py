import csv
import json

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from databundle import DataBundle, DataSet
from databundle.arrays.conversation import Conversation
from databundle.arrays.conversations import conversations_of
from databundle.base.errors import InputError, RowError, UsageError
from databundle.loaders import load
from databundle.recipe.recipe import recipe_of


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def calling(arguments):
    return {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": arguments}}],
    }


ROUND = [user("Q"), assistant("答")]
SYSTEM = {"role": "system", "content": "S"}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"z": 1, "a": 2.0, "default": None}}}]
CALLS = [user("Q"), calling({"z": 1, "a": 1.0, "none": None}), {"role": "tool", "content": "3"}, assistant("A")]
SHAPES = [
    ({"messages": ROUND, "prompt": "Q"}, Conversation(ROUND)),
    ({"messages": [{**user("Q"), "name": None}, {**assistant("答"), "tool_calls": []}]}, Conversation(ROUND)),
    ({"messages": CALLS, "tools": TOOLS}, Conversation(CALLS, TOOLS)),
    ({"messages": CALLS, "tools": json.dumps(TOOLS)}, Conversation(CALLS, TOOLS)),
    ({"messages": ROUND, "tools": [], "chat_template_kwargs": {"x": 1}}, Conversation(ROUND, None, {"x": 1})),
    ({"messages": [user([{"type": "text", "text": "Q"}])]}, Conversation([user([{"type": "text", "text": "Q"}])])),
    (
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "答"}], "system": "S"},
        Conversation([SYSTEM, *ROUND]),
    ),
    ({"instruction": "Q", "input": "", "output": "答"}, Conversation(ROUND)),
    ({"instruction": "Q", "context": "C", "response": "A"}, Conversation([user("Q\n\nC"), assistant("A")])),
    ({"instruction": "Q", "output": "答", "history": [["Q", "答"]]}, Conversation(ROUND * 2)),
    ({"prompt": "Q", "completion": "答"}, Conversation(ROUND, prompt_turns=1, is_plain=True)),
    ({"prompt": [*ROUND, ROUND[0]], "completion": ROUND[1:]}, Conversation(ROUND * 2, prompt_turns=3)),
    ({"prompt": ROUND[:1], "completion": ROUND[1:], "system": "S"}, Conversation([SYSTEM, *ROUND], prompt_turns=2)),
]
RECORDS = [record for record, _ in SHAPES]


def as_cells(records):
    names = list(dict.fromkeys(key for record in records for key in record))
    spelled = [{k: v if isinstance(v, str) else json.dumps(v) for k, v in record.items()} for record in records]
    return [{name: record.get(name) for name in names} for record in spelled]


def save(path, records):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif path.suffix == ".json":
        path.write_text(json.dumps({"data": records} if path.stem == "object" else records, indent=1))
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            rows = as_cells(records)
            writer = csv.writer(file, delimiter=";")
            writer.writerows([[name.title() for name in rows[0]], *(row.values() for row in rows)])
    else:
        write = pq.write_table if path.suffix == ".parquet" else pyarrow.feather.write_feather
        write(pa.Table.from_pylist(as_cells(records)), path)
    return path


def found(dataset, field="messages"):
    batches = [chunk.read() for partition in recipe_of(dataset).partitions for chunk in partition.chunks()]
    return [each for batch in batches for each in conversations_of(batch, field)]


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "object.json", "a.csv", "a.parquet", "a.arrow"])
def test_every_shape_mixed_in_every_format(tmp_path, name):
    dataset = load(save(tmp_path / name, RECORDS), chat=True)["train"]
    assert repr(found(dataset)) == repr([conversation for _, conversation in SHAPES])  # Order and types too.
    assert dataset[0]["messages"] == ROUND
    assert dataset[2]["messages"] == {"messages": CALLS, "tools": TOOLS}


def test_a_saved_or_rewritten_bundle_has_the_same_conversations(tmp_path):
    bundle = load(save(tmp_path / "a.jsonl", RECORDS), chat=True)
    bundle.save(tmp_path / "saved")
    rewritten = DataSet({"messages": list(bundle["train"]["messages"])})
    for dataset in (DataBundle.load(tmp_path / "saved")["train"], rewritten):
        assert repr(found(dataset)) == repr([conversation for _, conversation in SHAPES])


def test_the_nulls_of_parquet_structs_are_absent_keys(tmp_path):
    chats = [[user("Q"), calling({"a": 1})], [user("Q"), calling({"b": "x"})], ROUND]
    pq.write_table(pa.table({"messages": chats, "id": [7, 8, 9]}), tmp_path / "a.parquet")
    dataset = load(tmp_path / "a.parquet", chat=True, columns=["id"])["train"]
    assert list(dataset["messages"]) == chats
    assert list(dataset["id"]) == [7, 8, 9]


def test_tables_in_memory_lose_those_nulls_too():
    chats = [[user("Q"), calling({"a": "x"})], [user("Q"), calling({"b": "y"})]]
    table = pa.table({"messages": chats})
    for dataset in (DataSet.from_datasets(datasets.Dataset(table)), DataSet.from_pandas(table.to_pandas())):
        assert found(dataset) == list(map(Conversation, chats))


def test_json_typed_messages_of_parquet_keep_their_nulls(tmp_path):
    items = pa.ExtensionArray.from_storage(pa.json_(), pa.array(list(map(json.dumps, CALLS))))
    pq.write_table(pa.table({"messages": pa.ListArray.from_arrays([0, 4], items)}), tmp_path / "a.parquet")
    assert repr(found(load(tmp_path / "a.parquet", chat=True)["train"])) == repr([Conversation(CALLS)])


@pytest.mark.parametrize(
    ("record", "said"),
    [
        ({"messages": [user("Q"), {"role": "bot", "content": "A"}]}, "message 2 of 'messages': The role 'bot'"),
        ({"conversations": [{"from": "bing", "value": "A"}]}, "The role 'bing' is unknown"),
        ({"messages": [{"role": ["user"], "content": "A"}]}, "'role' .* is a list"),
        ({"messages": [{"role": "user"}]}, "'content' .* is missing"),
        ({"messages": [user([{"type": "image"}])]}, "has the type 'image'"),
        ({"messages": [calling([1])]}, "'arguments' is a list"),
        ({"messages": [{**calling({}), "role": "user"}]}, "Only the assistant"),
        ({"messages": [{**assistant("A"), "weight": 0}]}, "'weight' of 0"),
        ({"messages": []}, "'messages' is empty"),
        ({"messages": [3]}, "An item of 'messages' is a number"),
        ({"messages": str(ROUND)}, "json.dumps"),
        ({"messages": ROUND, "tools": "{"}, "'tools' is text that is not valid JSON"),
        ({"instruction": "Q"}, "'output' is missing"),
        ({"prompt": "Q", "completion": ROUND[1:]}, "both be text"),
        ({"prompt": "Q", "completion": "A", "system": "S"}, "would be lost"),
        ({"prompt": "Q", "completion": "A", "label": False}, "not to be learned"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "preference pair"),
        ({"messages": [user("\ud800")]}, "--ftfy|FixText"),
        ({"text": "Q"}, "the keys found are: 'text'"),
    ],
)
def test_a_bad_conversation_is_a_bad_record(tmp_path, record, said):
    path = save(tmp_path / "a.jsonl", [{"messages": ROUND}, record])
    with pytest.raises(InputError, match=f"a.jsonl, line 2: .*({said})"):
        len(load(path, chat=True)["train"])
    assert list(load(path, chat=True, on_error="skip")["train"]["messages"]) == [ROUND]


@pytest.mark.parametrize(("name", "place"), [("a.parquet", "row 2"), ("a.csv", "line 3")])
def test_bad_rows_of_tables(tmp_path, name, place):
    records = [{"messages": turns, "id": id} for turns, id in zip([ROUND, [{}], CALLS, ROUND], "abcd", strict=True)]
    path = save(tmp_path / name, records)
    with pytest.raises(InputError, match=f"{place}: In message 1"):
        len(load(path, chat=True)["train"])
    assert list(load(path, chat=True, on_error="skip", columns=["id"], limit=2)["train"]["id"]) == ["a", "c"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_another_key_and_all_columns(tmp_path, name):
    path = save(tmp_path / name, [{"chosen": ROUND, "rejected": CALLS, "messages": CALLS, "id": "x"}])
    dataset = load(path, chat=True, json_keys="chosen", columns="*")["train"]
    assert dataset[0]["messages"] == ROUND
    assert dataset[0]["id" if name != "a.csv" else "Id"] == "x"
    with pytest.raises(InputError, match="'dialog', but found only"):
        len(load(path, chat=True, json_keys="dialog")["train"])
    with pytest.raises(UsageError, match="one list of messages"):
        load(path, chat=True, json_keys=["chosen", "rejected"])


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
@pytest.mark.parametrize("number", [0, 6, 7, 10])
def test_chat_data_read_as_text_names_the_flag(tmp_path, name, number):
    with pytest.raises(InputError, match="pass chat=True"):
        len(load(save(tmp_path / name, [RECORDS[number]]))["train"])


def test_plain_text_is_no_conversation(tmp_path):
    (tmp_path / "a.txt").write_text("Hello")
    with pytest.raises(InputError, match="Leave out chat=True"):
        len(load(tmp_path / "a.txt", chat=True)["train"])


def test_rows_made_in_python():
    dataset = DataSet({"messages": [ROUND, CALLS], "tools": [None, TOOLS]})
    assert repr(found(dataset)) == repr([Conversation(ROUND), Conversation(CALLS, TOOLS)])
    assert found(DataSet({"instruction": ["Q"], "output": ["答"]}), "instruction") == [Conversation(ROUND)]
    with pytest.raises(RowError) as failure:
        found(DataSet({"messages": [ROUND, None]}))
    assert failure.value.row == 1
