"""One compiled chat template: messages become text, with the places of its generation blocks."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from jinja2 import TemplateSyntaxError, nodes

from databundle.base.errors import InputError
from databundle.pipes.chat.limits import MOST_STEPS, RunawayError, add_checks, check_size
from databundle.pipes.chat.sandbox import GENERATION, QuickSandbox, Sandbox

Span = tuple[int, int]  # In characters.
Messages = Sequence[Mapping[str, Any]]


class RefusalError(Exception):
    """A conversation cannot be given the right ids or labels. `reason` is a fixed phrase to count by."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail


class Rendering(NamedTuple):
    text: str
    spans: list[Span]


class Template:
    """For one thread at a time. `date` is in ISO form."""

    def __init__(self, source: str, tokens: Mapping[str, str], date: str, *, quick: bool) -> None:
        self._parts: list[str] = []
        self._blocks: list[tuple[int, str]] = []
        now = datetime.fromisoformat(date)
        sandbox = (QuickSandbox if quick else Sandbox)(now.strftime, self._note)
        sandbox.optimized = False  # It would run filters while compiling, outside any rendering.
        try:
            tree = sandbox.parse(source)
            self.names = frozenset(name.name for name in tree.find_all(nodes.Name))
            self.is_tagged = any(each.name == GENERATION for each in tree.find_all(nodes.Filter))
            add_checks(tree)
            self._compiled = sandbox.from_string(tree.set_environment(sandbox))  # type: ignore[arg-type]
        except TemplateSyntaxError as error:
            raise InputError(f"The chat template is not valid Jinja, at line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError) as error:
            raise InputError(f"The chat template cannot be compiled: {error}") from None
        if "messages" not in self.names:
            raise InputError("The chat template never uses `messages`. Give a Jinja template with --chat-template.")
        self._budget = sandbox.budget
        self._constants = {**sandbox.globals, **tokens, "documents": None}

    def _note(self, block: str) -> str:
        self._blocks.append((len(self._parts), block))
        return block

    def text(self, messages: Messages, variables: Mapping[str, Any], *, prompt: bool = False) -> str:
        """With `prompt`, it ends in the generation prompt."""
        given = {**self._constants, **variables, "messages": messages, "add_generation_prompt": prompt}
        self._parts, self._blocks, self._budget.left = [], [], MOST_STEPS
        try:
            # `extend` adds the parts one by one, so `_note` can tell how many there are so far.
            self._parts.extend(self._compiled.root_render_func(self._compiled.new_context(given, shared=True)))
            check_size(sum(map(len, self._parts)))
            return "".join(self._parts)
        except (RunawayError, MemoryError):
            raise
        except Exception as error:  # A template can fail as any Python expression can.
            detail = f"The chat template cannot render this conversation: {str(error)[:300].rstrip('.')}."
            remedy = "Mend the conversation, or choose another template with --chat-template."
            raise RefusalError("refused by the chat template", f"{detail} {remedy}") from None

    def tagged(self, messages: Messages, variables: Mapping[str, Any]) -> Rendering:
        """The text, and its generation blocks."""
        text, start, done = self.text(messages, variables), 0, 0
        spans: list[Span] = []
        for part, block in self._blocks:
            start += sum(map(len, self._parts[done:part]))
            done = part
            if not text.startswith(block, start) or (block and spans and start < spans[-1][1]):
                raise RefusalError(
                    "generation tag out of place",
                    "The chat template has a generation tag inside a macro or another block, where its place in the "
                    "text is unknown. Move the tag to where that text is written out, or pass --train-on all.",
                )
            spans.append((start, start + len(block)))
        return Rendering(text, spans)
