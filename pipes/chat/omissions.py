"""What a template leaves out of a conversation, as many do without a word.

Templates also trim, escape and rearrange. So what is not plainly there gets a mark, and a second rendering is searched.
"""

import re
from collections.abc import Mapping
from typing import Any

from databundle.arrays.conversation import Message
from databundle.pipes.chat.forms import REASONING_KEYS, function_of, with_function
from databundle.pipes.chat.template import RefusalError, Template
from databundle.store.conversations import LEFT_OUT

_MESSAGES, _REASONING = f"messages {LEFT_OUT}", f"reasoning passages {LEFT_OUT}"
_CALLS, _TOOLS = f"tool calls {LEFT_OUT}", f"tool definitions {LEFT_OUT}"
_MARK = re.compile(r"Zq(\d+)qZ")
_END_OF_THOUGHT = "</think>"
# Shorter text may be found by chance.
_TELLING_LENGTH = 16


def omissions(template: Template, messages: list[Message], variables: Mapping[str, Any], text: str) -> list[str]:
    """What to count, once for each thing that is missing."""
    if not variables["tools"] and _are_all_there(messages, text):
        return []
    kinds: list[str] = []

    def mark(kind: str) -> str:
        kinds.append(kind)
        return f"Zq{len(kinds) - 1}qZ"

    def marked_text(content: str) -> str:
        thought, end, answer = content.rpartition(_END_OF_THOUGHT)
        thought += mark(_REASONING) if thought.replace("<think>", "").strip() else ""
        return thought + end + answer + (mark(_MESSAGES) if answer.strip() else "")

    def marked_name(call: dict[str, Any], kind: str) -> dict[str, Any]:
        name = function_of(call).get("name")
        return with_function(call, name=name + mark(kind)) if isinstance(name, str) else call

    def marked(message: Message) -> Message:
        message = dict(message)
        if isinstance(content := message.get("content"), str):
            message["content"] = marked_text(content)
        elif content:
            message["content"] = [part | {"text": marked_text(part["text"])} for part in content]
        if isinstance(reasoning := message.get(REASONING_KEYS[0]), str) and reasoning.strip():
            message |= dict.fromkeys(message.keys() & REASONING_KEYS, reasoning + mark(_REASONING))
        if "tool_calls" in message:
            message["tool_calls"] = [marked_name(call, _CALLS) for call in message["tool_calls"]]
        return message

    tools = variables["tools"] and [marked_name(tool, _TOOLS) for tool in variables["tools"]]
    try:
        found = set(_MARK.findall(template.text(list(map(marked, messages)), {**variables, "tools": tools})))
    except RefusalError:
        return [f"conversations not checked for what is {LEFT_OUT}"]
    return [kind for number, kind in enumerate(kinds) if str(number) not in found]


def _are_all_there(messages: list[Message], text: str) -> bool:
    place = 0
    for message in messages:
        if len(message) > 2 or type(content := message.get("content")) is not str:
            return False
        if len(content := content.strip()) < _TELLING_LENGTH:
            return False
        # Searching for a long text costs more than comparing it.
        place = text.find(content[:_TELLING_LENGTH], place)
        if place < 0 or not text.startswith(content, place):
            return False
        place += len(content)
    return True
