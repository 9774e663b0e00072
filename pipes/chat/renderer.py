"""One conversation becomes a text, with the spans that are learned."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from databundle.arrays.conversation import Conversation
from databundle.arrays.labels import ALL
from databundle.base.errors import UsageError
from databundle.pipes.chat.answers import learned_spans
from databundle.pipes.chat.controls import Controls
from databundle.pipes.chat.forms import rendered, with_aliases
from databundle.pipes.chat.omissions import omissions
from databundle.pipes.chat.template import RefusalError, Span, Template
from databundle.tokenizers.chat_templates import DEFAULT, TOOL_USE, ChatTemplates


class Rendered(NamedTuple):
    text: str
    learned: Sequence[Span]
    as_text: Sequence[Span]  # The control strings that are to be ordinary text.
    notes: Sequence[str]  # What to count.


class Renderer:
    """For one thread at a time."""

    def __init__(self, templates: ChatTemplates, date: str, train_on: str, *, quick: bool) -> None:
        self._templates = {
            name: Template(source, templates.tokens, date, quick=quick) for name, source in templates.sources.items()
        }
        self._eos = templates.tokens.get("eos_token", "")
        self._train_on = train_on

    @property
    def reads_date(self) -> bool:
        return any("strftime_now" in template.names for template in self._templates.values())

    def __call__(self, conversation: Conversation, controls: Controls | None) -> Rendered:
        """With `controls`, it finds those that the conversation spells."""
        if conversation.is_plain:
            prompt, completion = (message["content"] for message in conversation.messages)
            text = prompt + completion.removesuffix(self._eos)  # The EOS is added as an id.
            start = 0 if self._train_on == ALL else len(prompt)
            return Rendered(
                text, [(start, len(text))][: start < len(text)], controls.spans(text) if controls else (), ()
            )
        template = self._template(conversation)
        variables: dict[str, Any] = {**(conversation.template_kwargs or {}), "tools": conversation.tools}
        given = [each if len(each) == 2 else with_aliases(each) for each in conversation.messages]
        messages, whole, changes = rendered(template, given, variables, tags=self._train_on != ALL)
        if not whole.text.isascii():
            _check_encodable(whole.text)
        if self._train_on == ALL:
            learned = [(0, len(whole.text))]
        else:
            first = conversation.prompt_turns
            turns = [number for number in range(first, len(messages)) if messages[number]["role"] == "assistant"]
            turns = turns[-1:] if self._train_on == "last" else turns
            learned = learned_spans(template, messages, variables, whole, turns)
        return Rendered(
            whole.text,
            learned,
            controls.rendered_spans(template, messages, variables, whole.text) if controls else (),
            [*changes, *omissions(template, messages, variables, whole.text)],
        )

    def _template(self, conversation: Conversation) -> Template:
        if not self._templates:
            raise UsageError(
                "The tokenizer has no chat template. Give a Jinja file with --chat-template, "
                "or the tokenizer of a model that was tuned for chat."
            )
        return self._templates[TOOL_USE if conversation.tools and TOOL_USE in self._templates else DEFAULT]


def _check_encodable(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        detail = "The chat template writes a lone surrogate, which is not text. Mend the template."
        raise RefusalError("lone surrogate", detail) from None
