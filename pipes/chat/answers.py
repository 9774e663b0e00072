"""Finds the assistant's turns in a rendered conversation: by generation tags, or by prefixes that are checked."""

from collections.abc import Mapping, Sequence
from typing import Any

from databundle.pipes.chat.template import Messages, RefusalError, Rendering, Span, Template

# Each answer takes two renderings of all that comes before it.
MOST_ANSWERS = 500

_TAGGED = "give a template with {% generation %} tags with --chat-template (TRL ships them for many models)"


def learned_spans(
    template: Template, messages: Messages, variables: Mapping[str, Any], whole: Rendering, turns: Sequence[int]
) -> list[Span]:
    """The spans of some of the assistant's messages, given by their numbers."""
    answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    if template.is_tagged and turns == answers:
        return whole.spans
    if len(turns) > MOST_ANSWERS:
        problem = f"This conversation has {len(turns):,} answers, and at most {MOST_ANSWERS} are looked for one by one."
        raise RefusalError("too many answers", f"{problem} Divide it, pass --train-on last or all, or {_TAGGED}.")
    if template.is_tagged:
        return _by_tags(template, messages, variables, whole, answers, turns)
    spans: list[Span] = []
    for turn in turns:
        span = _by_prefixes(template, messages, variables, whole.text, turn)
        if span is None or (spans and span[0] < spans[-1][1]):
            raise _unstable(template, messages, variables, whole.text, turn, turns)
        spans.append(span)
    return spans


def _by_tags(
    template: Template,
    messages: Messages,
    variables: Mapping[str, Any],
    whole: Rendering,
    answers: list[int],
    turns: Sequence[int],
) -> list[Span]:
    """A turn may have several blocks. Its first is known from how many the messages before it make."""
    firsts = {
        turn: len(template.tagged(messages[:turn], variables).spans) if turn > answers[0] else 0
        for earlier, turn in zip([None, *answers], answers, strict=False)
        if turn in turns or earlier in turns
    }
    spans: list[Span] = []
    for turn in turns:
        following = min((each for each in firsts if each > turn), default=None)
        if not (own := whole.spans[firsts[turn] : None if following is None else firsts[following]]):
            raise RefusalError(
                "answer without generation tags",
                f"The chat template's generation tags do not set message {turn + 1} apart from the other answers. "
                "Pass --train-on assistant, or choose another template with --chat-template.",
            )
        spans += own
    return spans


def _by_prefixes(
    template: Template, messages: Messages, variables: Mapping[str, Any], text: str, turn: int
) -> Span | None:
    try:
        before = template.text(messages[:turn], variables, prompt=True)
        through = text if turn == len(messages) - 1 else template.text(messages[: turn + 1], variables)
    except RefusalError:
        return None
    if len(before) < len(through) and through.startswith(before) and text.startswith(through):
        return len(before), len(through)
    return None


def _unstable(
    template: Template, messages: Messages, variables: Mapping[str, Any], text: str, turn: int, turns: Sequence[int]
) -> RefusalError:
    ways = ["pass --train-on all to learn every token", _TAGGED]
    if len(turns) > 1 and _by_prefixes(template, messages, variables, text, turns[-1]):
        ways.insert(0, "pass --train-on last to learn the last answer (with a record for each answer, all are learned)")
    return RefusalError(
        "answer rewritten by the chat template",
        f"The chat template renders the messages up to message {turn + 1} otherwise than it does in the whole "
        f"conversation, so that answer's tokens cannot be told. You can {'; '.join(ways[:-1])}; or {ways[-1]}.",
    )
