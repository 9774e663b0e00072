"""The same messages in the form that a template takes, as templates disagree on arguments and on typed parts."""

import json
from collections.abc import Callable, Iterator, Mapping
from itertools import combinations
from typing import Any

from databundle.arrays.conversation import Message
from databundle.pipes.chat.template import Messages, RefusalError, Rendering, Template

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def with_aliases(message: Message) -> Message:
    """Reasoning goes under each name that templates read."""
    key = next((key for key in REASONING_KEYS if key in message), None)
    return message if key is None else {"thinking": message[key], **message, "reasoning_content": message[key]}


def functions_of(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    return list(map(function_of, message.get("tool_calls", ())))


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """The name and arguments of a tool or a call, which may or may not be wrapped."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    function = function_of(call)
    return call | (changes if function is call else {"function": function | changes})


def _with_arguments(message: Message, change: Callable[[Any], Any]) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [
        with_function(call, arguments=change(function["arguments"])) if "arguments" in function else call
        for call, function in zip(message["tool_calls"], functions_of(message), strict=True)
    ]
    return message | {"tool_calls": calls}


def _as_object(arguments: Any) -> Any:
    try:
        parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        json.dumps(parsed, ensure_ascii=False).encode()  # An escape may stand for a lone surrogate.
    except (ValueError, RecursionError):
        return arguments
    return parsed if isinstance(parsed, dict) else arguments


def _as_string(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _with_joined_parts(message: Message) -> Message:
    parts = message.get("content")
    return message | {"content": "".join(part["text"] for part in parts)} if isinstance(parts, list) else message


_CHANGES: dict[str, Callable[[Message], Message]] = {
    "conversations whose tool arguments were parsed for the template": lambda each: _with_arguments(each, _as_object),
    "conversations whose tool arguments became JSON for the template": lambda each: _with_arguments(each, _as_string),
    "conversations whose text parts were joined for the template": _with_joined_parts,
    "conversations whose tool calls got an empty content for the template": lambda each: {"content": ""} | each,
}


def _forms(messages: list[Message]) -> Iterator[tuple[list[Message], tuple[str, ...]]]:
    """With the fewest changes first."""
    yield messages, ()
    useful = [name for name, change in _CHANGES.items() if list(map(change, messages)) != messages]
    for size in range(1, len(useful) + 1):
        for names in combinations(useful, size):
            changed = messages
            for name in names:
                changed = list(map(_CHANGES[name], changed))
            yield changed, names


def rendered(
    template: Template, messages: list[Message], variables: Mapping[str, Any], *, tags: bool
) -> tuple[list[Message], Rendering, tuple[str, ...]]:
    """The first form that the template renders soundly, its rendering, and what was changed to get it."""
    refusals = []
    for form, changes in _forms(messages):
        try:
            whole = template.tagged(form, variables) if tags else Rendering(template.text(form, variables), [])
            _check_sound(form, whole.text)
            return form, whole, changes
        except RefusalError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _check_sound(messages: Messages, text: str) -> None:
    """A template that gets the wrong form often prints it without complaint."""
    for number, message in enumerate(messages, 1):
        if isinstance(parts := message.get("content"), list) and parts and repr(parts) in text:
            raise _garbled(f"prints the parts of message {number} as a Python list", "Make its content a string")
        for function in functions_of(message) if "tool_calls" in message else ():
            arguments = function.get("arguments")
            if isinstance(arguments, str) and '"' in arguments and json.dumps(arguments, ensure_ascii=False) in text:
                raise _garbled(f"encodes the arguments in message {number} twice", "Make them a JSON object")


def _garbled(what: str, remedy: str) -> RefusalError:
    return RefusalError("garbled by the chat template", f"The chat template {what}. {remedy}.")
