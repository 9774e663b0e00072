"""Control strings: special tokens that are spelled inside a conversation, and would pass for the template's own."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from databundle.arrays.conversation import Conversation, Message
from databundle.arrays.ids import Offsets
from databundle.pipes.chat.template import RefusalError, Span, Template
from databundle.tokenizers.model import any_of


class Controls:
    def __init__(self, strings: Sequence[str]) -> None:
        self._pattern = any_of(list(strings))

    def counts(self, conversations: Sequence[Conversation]) -> Offsets:
        if not self._pattern:
            return np.zeros(len(conversations), np.int64)
        texts = pa.array(map(_all_text, conversations), pa.large_string(), size=len(conversations))
        return np.asarray(pc.count_substring_regex(texts, self._pattern))

    def first(self, conversation: Conversation) -> str:
        return str(re.findall(self._pattern, _all_text(conversation))[0])

    def spans(self, text: str) -> list[Span]:
        return [found.span() for found in re.finditer(self._pattern, text)]

    def rendered_spans(
        self, template: Template, messages: list[Message], variables: Mapping[str, Any], text: str
    ) -> list[Span]:
        """Where those of the conversation are in its text: they are the ones that go when they are disguised."""
        other = template.text(self._disguised(messages), self._disguised(variables))
        if len(other) != len(text) or self._disguised(other) != self._disguised(text):
            raise RefusalError(
                "control string read by the chat template",
                "The chat template acts on a special token that this conversation spells, so it cannot be made "
                "ordinary text. Remove it, or pass --special-strings match to encode it as that token.",
            )
        return [(start, stop) for start, stop in self.spans(text) if other[start] != text[start]]

    def _disguised(self, value: Any) -> Any:
        """With another first character in each control string."""
        if isinstance(value, str):
            return re.sub(f"(?s)(?={self._pattern}).", lambda found: "Y" if found[0] == "X" else "X", value)
        if isinstance(value, Mapping):
            return {self._disguised(key): self._disguised(item) for key, item in value.items()}
        if _are_parts(value):
            rest = iter(self._disguised("".join(part["text"] for part in value)))
            return [part | {"text": "".join(next(rest) for _ in part["text"])} for part in value]
        return list(map(self._disguised, value)) if isinstance(value, list | tuple) else value


def _are_parts(value: Any) -> bool:
    """Templates join them, so a control string may lie across two."""
    return isinstance(value, list) and all(type(each) is dict and type(each.get("text")) is str for each in value)


def _all_text(conversation: Conversation) -> str:
    found: list[str] = []
    if conversation.tools or conversation.template_kwargs:
        found += _strings([conversation.tools, conversation.template_kwargs])
    for message in conversation.messages:
        if len(message) == 2 and type(content := message.get("content")) is str:
            found.append(content)
        else:
            found += _strings(message)
    return "\0".join(found)


def _strings(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), str):
            yield value
        elif isinstance(value, dict):
            waiting += [*value, *value.values()]
        elif _are_parts(value):
            yield "".join(part["text"] for part in value)
            waiting += [part | {"text": ""} for part in value]
        elif isinstance(value, list | tuple):
            waiting += value
