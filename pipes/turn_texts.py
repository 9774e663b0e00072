"""The texts in a conversation: what filters read of it, and what a pipe that edits text may change."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from databundle.arrays.batch import Batch, unrepaired
from databundle.arrays.conversation import Conversation, Malformed, Message
from databundle.arrays.conversations import as_json, conversation_columns, conversations_of, from_cell
from databundle.arrays.ragged import Ragged
from databundle.base.errors import InputError, RowError

_TEXT_KEYS = ("content", "reasoning_content", "reasoning", "thinking")

T = TypeVar("T")
Edit = Callable[[str], str]


def conversation_texts(batch: Batch, field: str, *, with_system: bool) -> Ragged:
    """One text for each row, whose lines are those of its messages."""

    def text(conversation: Conversation) -> str:
        return "\n".join(_texts([each for each in conversation.messages if with_system or each["role"] != "system"]))

    return Ragged.of_texts(_each(text, conversations_of(batch, field)), "replace")


def spelled(conversations: list[Conversation], *, sort_keys: bool = False) -> Iterator[str]:
    return _each(partial(as_json, sort_keys=sort_keys), conversations)


def _each(function: Callable[[Conversation], T], conversations: list[Conversation]) -> Iterator[T]:
    for row, conversation in enumerate(conversations):
        try:
            yield function(conversation)
        except Malformed as error:
            raise RowError(row, InputError(error.args[1])) from None
        except RecursionError:
            raise RowError(row, InputError("A tool call's arguments are nested too deeply. Remove it.")) from None


def edit_conversations(batch: Batch, field: str, new_field: str, edit_lists: Callable[[Batch], Batch]) -> Batch:
    """`edit_lists` gets each conversation as the list of its texts, and must keep their number."""
    conversations = conversations_of(batch, field)
    for row, raw in enumerate(batch[unrepaired(field)].to_pylist() if unrepaired(field) in batch else ()):
        if raw is not None:
            conversations[row] = from_cell(json.loads(raw.decode(errors="surrogatepass")))
    lists = _each(lambda each: _texts(each.messages), conversations)
    texts = [[text.encode(errors="surrogatepass") for text in each] for each in lists]
    raw_lists = pa.array(texts, pa.large_list(pa.large_binary()))
    shown = [[text.decode(errors="replace") for text in each] for each in texts]
    done = edit_lists(batch.with_field(field, pa.array(shown, pa.large_list(pa.large_string())), unrepaired=raw_lists))
    after = iter(done[new_field].flatten().to_pylist())
    edited = list(
        _each(lambda each: each._replace(messages=_edited(each.messages, lambda _: next(after))), conversations)
    )
    if new_field != field:
        done = done.with_field(field, batch[field])
    return done.with_field(new_field, conversation_columns(new_field, list(spelled(edited)))[new_field])


def _texts(messages: list[Message]) -> list[str]:
    found: list[str] = []

    def note(text: str) -> str:
        found.append(text)
        return text

    _edited(messages, note)
    return found


def _edited(messages: list[Message], edit: Edit) -> list[Message]:
    return [{key: _value(key, value, edit) for key, value in message.items()} for message in messages]


def _value(key: str, value: Any, edit: Edit) -> Any:
    if key in _TEXT_KEYS and isinstance(value, str):
        return edit(value)
    if key == "content":
        return [{**part, "text": edit(part["text"])} for part in value]
    return [_call(call, edit) for call in value] if key == "tool_calls" else value


def _call(call: dict[str, Any], edit: Edit) -> dict[str, Any]:
    if isinstance(call.get("function"), dict):
        return {**call, "function": _call(call["function"], edit)}
    if not isinstance(arguments := call.get("arguments"), str):
        return call if arguments is None else {**call, "arguments": _leaves(arguments, edit)}
    try:
        before = json.loads(arguments)
        after = _leaves(before, edit)  # An edit of the JSON itself could break its quotes and escapes.
    except ValueError:
        return {**call, "arguments": edit(arguments)}
    return call if after == before else {**call, "arguments": json.dumps(after, ensure_ascii=False)}


def _leaves(value: Any, edit: Edit) -> Any:
    if isinstance(value, dict):
        return {key: _leaves(each, edit) for key, each in value.items()}
    if isinstance(value, list):
        return [_leaves(each, edit) for each in value]
    return edit(value) if isinstance(value, str) else value
