"""Finds the assistant's turns in a rendered conversation: by generation tags, or by prefixes that are checked."""

from collections.abc import Mapping, Sequence
from typing import Any

from databundle.pipes.chat.template import Messages, RefusalError, Rendering, Span, Template

# Each answer takes two renderings of all that comes before it.
MOST_ANSWERS = 500

_HEADER_END = 8  # The characters by which a generation prompt is suspected at the end of an answer.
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
        if not (len(before) < len(through) and through.startswith(before) and text.startswith(through)):
            return None
        if through.endswith(before[-_HEADER_END:]) and before == template.text(messages[:turn], variables):
            return None  # It writes the generation prompt unasked, so the next header would be learned.
        if turn and messages[turn - 1]["role"] != "user" and _has_header(template, messages, variables, text, before):
            return None
    except RefusalError:
        return None
    return _evened(text, len(before), len(through), messages[turn])


def _has_header(template: Template, messages: Messages, variables: Mapping[str, Any], text: str, before: str) -> bool:
    """Whether an answer opens with the usual generation prompt, which some templates omit after a tool's result."""
    asked = messages[: next(number for number, each in enumerate(messages) if each["role"] == "assistant")]
    bare, prompted = (template.text(asked, variables, prompt=prompt) for prompt in (False, True))
    header = prompted[len(bare) :].strip().partition("\n")[0] if prompted.startswith(bare) else ""
    return bool(header) and text.startswith(header, len(before))


def _evened(text: str, start: int, stop: int, message: Mapping[str, Any]) -> Span:
    """The template's own white space at a border goes to the side whose token it joins, as in TRL's templates."""
    if text.startswith("\n\n", max(start - 1, 0)) and not _is_own_text(text, start, message):
        start = stop - len(text[start:stop].lstrip("\n"))
    if text[stop - 1] == " ":
        return start, start + len(text[start:stop].rstrip(" "))
    return start, stop + (text[stop - 1] != "\n" and text.startswith("\n", stop))


def _is_own_text(text: str, start: int, message: Mapping[str, Any]) -> bool:
    content = message.get("content")
    texts = [content[0]["text"] if content and isinstance(content, list) else content, message.get("reasoning_content")]
    return any(isinstance(each, str) and each and text.startswith(each.rstrip() or each, start) for each in texts)


def _unstable(
    template: Template, messages: Messages, variables: Mapping[str, Any], text: str, turn: int, turns: Sequence[int]
) -> RefusalError:
    ways = ["pass --train-on all to learn every token", _TAGGED]
    if len(turns) > 1 and _by_prefixes(template, messages, variables, text, turns[-1]):
        ways.insert(0, "pass --train-on last to learn the last answer (with a record for each answer, all are learned)")
    return RefusalError(
        "answer rewritten by the chat template",
        f"The tokens of the answer in message {turn + 1} cannot be told: what the chat template makes of the messages "
        f"up to it is not how the whole conversation begins. You can {'; '.join(ways[:-1])}; or {ways[-1]}.",
    )
