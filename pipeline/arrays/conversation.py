"""One conversation, and how it is found in a record of each shape."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

MESSAGES = "messages"  # The field that a loader gives conversations.
ROLES = ("system", "user", "assistant", "tool")
MALFORMED, UNKNOWN_ROLE, NO_CONVERSATION = "malformed conversation", "unknown role", "no conversation"

LIST_KEYS = (MESSAGES, "conversations", "conversation")
SHAPE_KEYS = (*LIST_KEYS, "instruction", "prompt", "chosen")  # A record of any shape has one of these.
SIDE_KEYS = ("system", "tools", "chat_template_kwargs")
KEYS = (*SHAPE_KEYS, *SIDE_KEYS, "input", "context", "output", "response", "history", "completion", "rejected", "label")
SHAPES = "messages, conversations, instruction with output, or prompt with completion"

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"} | {role: role for role in ROLES}
_KINDS = {str: "text", list: "a list", dict: "an object", bool: "true or false", int: "a number", float: "a number"}

Message = dict[str, Any]


class Malformed(Exception):
    """The arguments are the `reason` and `detail` of a bad record."""


class Conversation(NamedTuple):
    messages: list[Message]  # With the source's keys, order and types, but for the keys that are null.
    tools: list[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] | None = None
    prompt_turns: int = 0  # Of a prompt and a completion, the messages of the prompt. They are never learned.
    is_plain: bool = False  # Two strings, held as a user's and an assistant's message, which take no template.

    def record(self) -> dict[str, Any]:
        """Under the keys that TRL reads."""
        turns, border = self.messages, self.prompt_turns
        record: dict[str, Any] = {MESSAGES: turns}
        if self.is_plain:
            record = {"prompt": turns[0]["content"], "completion": turns[1]["content"]}
        elif border:
            record = {"prompt": turns[:border], "completion": turns[border:]}
        if self.tools:
            record["tools"] = self.tools
        if self.template_kwargs:
            record["chat_template_kwargs"] = self.template_kwargs
        return record


def has_shape(keys: Collection[str]) -> bool:
    """Whether a record or a table with these keys seems to hold conversations."""
    pairs = ("instruction", "output"), ("instruction", "response"), ("prompt", "completion")
    return any(key in keys for key in LIST_KEYS) or any(one in keys and other in keys for one, other in pairs)


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def conversation_in(record: Mapping[str, Any]) -> Conversation:
    """The record is left unchanged. In a table of mixed shapes, the columns of the others are null or empty."""
    if not record.get(MESSAGES) and record.get("chosen") and record.get("rejected"):
        remedy = "If 'chosen' holds whole conversations, --json-keys 'chosen' trains on those."
        raise Malformed("preference data", f"The record is a preference pair, which cannot be written. {remedy}")
    border, is_plain = 0, False
    if key := next((key for key in LIST_KEYS if record.get(key)), None):
        turns = _turns(record[key], key)
    elif record.get("instruction") or (record.get("instruction") == "" and record.get("input")):
        turns = _alpaca(record)
    elif _is_completion(record):
        turns, border, is_plain = _prompt_and_completion(record)
    else:
        raise _no_conversation(record)
    if record.get("system") and turns[0]["role"] != "system":
        turns, border = [{"role": "system", "content": _text(record, "system")}, *turns], border + bool(border)
    tools = _objects(record["tools"], "'tools'") if record.get("tools") else None
    kwargs = _parsed(record.get("chat_template_kwargs") or None, "'chat_template_kwargs'")
    if kwargs is not None and not isinstance(kwargs, dict):
        raise _wrong("'chat_template_kwargs'", kwargs, "an object")
    if is_plain and (tools or len(turns) > 2):
        problem = "A prompt and a completion that are strings take no template, so 'system' and 'tools' would be lost."
        raise Malformed(MALFORMED, f"{problem} Make both lists of messages.")
    return Conversation(turns, tools or None, kwargs or None, border, is_plain)


def _no_conversation(record: Mapping[str, Any]) -> Malformed:
    if (empty := next((key for key in SHAPE_KEYS if key in record and not record[key]), None)) is not None:
        return Malformed(MALFORMED, f"{empty!r} is empty. Fill it, or remove the record.")
    found = ", ".join(repr(str(key)[:60]) for key in list(record)[:20]) or "none"
    remedy = "Name another list of messages with --json-keys, or leave out --chat for plain text."
    return Malformed(NO_CONVERSATION, f"A conversation has the keys {SHAPES}; the keys found are: {found}. {remedy}")


def _wrong(what: str, value: Any, wanted: str) -> Malformed:
    found = "missing" if value is None else _KINDS.get(type(value), f"of the type {type(value).__name__}")
    return Malformed(MALFORMED, f"{what} is {found}, but must be {wanted}.")


def _parsed(value: Any, what: str) -> Any:
    """Tables hold lists and objects as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        remedy = "Python's notation, which pandas writes to CSV, is not JSON: " * value.startswith(("[{'", "{'"))
        remedy += "write it with json.dumps." if remedy else "It must be a list or an object, or the JSON of one."
        raise Malformed(MALFORMED, f"{what} is text that is not valid JSON: {value[:40]!r}. {remedy}") from None


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    if (items := _parsed(value, what)) is None:
        return []
    if not isinstance(items, list | tuple):
        raise _wrong(what, items, "a list of objects")
    found = [item if type(item) is dict else _parsed(item, f"An item of {what}") for item in items]
    for item in found:
        if not isinstance(item, dict):
            raise _wrong(f"An item of {what}", item, "an object")
    return found


def _turns(value: Any, key: str) -> list[Message]:
    if not (turns := _objects(value, repr(key))):
        raise Malformed(MALFORMED, f"{key!r} is empty. Fill it, or remove the record.")
    for number, turn in enumerate(turns):
        if len(turn) == 2 and turn.get("role") in ROLES and type(turn.get("content")) is str:
            continue
        try:
            turns[number] = _message(turn)
        except Malformed as error:
            raise Malformed(error.args[0], f"In message {number + 1:,} of {key!r}: {error.args[1]}") from None
    return turns


def _without_nulls(value: Mapping[str, Any]) -> dict[str, Any]:
    return {key: each for key, each in value.items() if each is not None}


def _message(turn: Mapping[str, Any]) -> Message:
    message, known = _without_nulls(turn), list(ROLES)
    if "role" not in message and "from" in message:
        message = {{"from": "role", "value": "content"}.get(key, key): value for key, value in message.items()}
        known = list(_SHAREGPT_ROLES)
    if not isinstance(role := message.get("role"), str):
        raise _wrong("'role' (or 'from')", role, "text")
    if role not in known:
        raise Malformed(UNKNOWN_ROLE, f"The role {role[:60]!r} is unknown. Rename it to one of {', '.join(known)}.")
    message["role"] = role = _SHAREGPT_ROLES[role]
    if calls := _objects(message.get("tool_calls") or None, "'tool_calls'"):
        if role != "assistant":
            raise Malformed(MALFORMED, f"Only the assistant can have 'tool_calls', and the role is {role!r}.")
        message["tool_calls"] = list(map(_tool_call, calls))
    else:
        message.pop("tool_calls", None)  # Templates ask whether the key is there.
    if isinstance(content := message.get("content"), list | tuple):
        message["content"] = list(map(_part, content))
    elif not isinstance(content, str) and not (content is None and calls):
        raise _wrong("'content' (or 'value')", content, "text or a list of parts")
    if role == "assistant" and message.get("weight") == 0:
        remedy = "Remove the key to learn it, or make the turns up to it a 'prompt' and the rest a 'completion'."
        raise Malformed(MALFORMED, f"The answer has a 'weight' of 0, but weights are not applied. {remedy}")
    return message


def _tool_call(given: Mapping[str, Any]) -> dict[str, Any]:
    function = call = _without_nulls(given)
    if isinstance(call.get("function"), dict):
        function = call["function"] = _without_nulls(call["function"])
    if not isinstance(function.get("name"), str):
        raise _wrong("The 'name' of a tool call's function", function.get("name"), "text")
    if not isinstance(function.get("arguments", {}), dict | str):
        raise _wrong("A tool call's 'arguments'", function["arguments"], "an object")
    return call


def _part(part: Any) -> dict[str, Any]:
    if not isinstance(part, dict):
        raise _wrong("A part of 'content'", part, "an object with 'type' and 'text'")
    if part.get("type") != "text":
        kind = repr(part.get("type"))[:60]
        raise Malformed("not text", f"A part of 'content' has the type {kind}. Only text can be tokenized: remove it.")
    _text(part, "text")
    return _without_nulls(part)


def _text(record: Mapping[str, Any], key: str) -> str:
    if not isinstance(value := record.get(key), str):
        raise _wrong(repr(key), value, "text")
    return value


def _round(question: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _alpaca(record: Mapping[str, Any]) -> list[Message]:
    asked = [_text(record, key) for key in ("instruction", "input", "context") if record.get(key) not in (None, "")]
    answer = "response" if not record.get("output") and record.get("response") is not None else "output"
    history = _parsed(record.get("history") or [], "'history'")
    if not isinstance(history, list) or any(not isinstance(p, list) or [*map(type, p)] != [str, str] for p in history):
        raise Malformed(MALFORMED, "'history' must be a list of pairs, each of a question and its answer.")
    return [turn for pair in (*history, ("\n\n".join(asked), _text(record, answer))) for turn in _round(*pair)]


def _is_completion(record: Mapping[str, Any]) -> bool:
    prompt, completion = record.get("prompt"), record.get("completion")
    return prompt is not None and completion is not None and bool(prompt or completion)


def _prompt_and_completion(record: Mapping[str, Any]) -> tuple[list[Message], int, bool]:
    if record.get("label") is False or record.get("label") in ("False", "false", "FALSE"):
        problem = "'label' is false, which marks a completion that is not to be learned."
        raise Malformed("preference data", f"{problem} Remove such records, or the key.")
    prompt, completion = (_messages_or_text(record[key]) for key in ("prompt", "completion"))
    if isinstance(prompt, str) and isinstance(completion, str):
        return _round(prompt, completion), 1, True
    if isinstance(prompt, str) or isinstance(completion, str):
        raise Malformed(MALFORMED, "'prompt' and 'completion' must both be text, or both be lists of messages.")
    asked = _turns(prompt, "prompt")
    return [*asked, *_turns(completion, "completion")], len(asked), False


def _messages_or_text(value: Any) -> Any:
    """Text that is the JSON of messages, as in a CSV cell, stands for them."""
    if isinstance(value, str) and value.startswith("[") and ('"role"' in value or '"from"' in value):
        try:
            turns = json.loads(value)
        except (ValueError, RecursionError):
            return value
        return turns if all(map(is_turn, turns)) else value
    if isinstance(value, str) and value.startswith(("[{'role': ", "[{'content': ", "[{'from': ")):
        return _parsed(value, "A list of messages")
    return value
