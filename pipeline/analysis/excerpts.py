"""Tokens as a reader sees them: alone, and in sample documents with their boundaries coloured."""

import codecs
from collections.abc import Iterator
from itertools import chain, islice, zip_longest

from databundle.analysis.findings import Review
from databundle.analysis.markup import Content, Html, tag
from databundle.analysis.survey import SAMPLES, Excerpt, Survey
from databundle.tokenizers import TokenVocabulary
from databundle.vocab.vocabulary import Vocabulary

_HEAD, _TAIL = 140, 12
_MOST_LINES = 10
_LONGEST_PIECE = 200


def _piece(vocabulary: Vocabulary | None, token_id: int) -> bytes:
    if vocabulary is None or not 0 <= token_id < len(vocabulary):
        return str(token_id).encode()
    if isinstance(vocabulary, TokenVocabulary):
        return vocabulary.tokenizer.piece(token_id)
    return str(vocabulary.to_word(token_id))[:_LONGEST_PIECE].encode(errors="backslashreplace")


def spelled(vocabulary: Vocabulary | None, token_id: int) -> str:
    """One token, with its white space visible."""
    text = _piece(vocabulary, token_id).decode(errors="backslashreplace")
    return text.replace(" ", "·").replace("\n", "↵").replace("\t", "⇥")


def samples(review: Review) -> Iterator[Html]:
    """A document from each of the sources that stand out, and then from the largest."""
    sources = dict.fromkeys([*review.much_unknown[:2], *review.odd_rates[:2], *review.ranked[: 2 * SAMPLES]])
    in_turn = chain.from_iterable(zip_longest(*(review.survey.excerpts[source] for source in sources)))
    for excerpt in islice(filter(None, in_turn), SAMPLES):
        place = f" · document {excerpt.document:,} of {excerpt.pair.name}"
        caption = tag("figcaption", tag("b", review.name(excerpt.source, excerpt.line)), place)
        yield tag("figure", caption, tag("div.tokens", _shortened(review.survey, excerpt), dir="auto"))


def _shortened(survey: Survey, excerpt: Excerpt) -> Iterator[Content]:
    read, start, stop = excerpt.pair.dataset.tokens, excerpt.start, excerpt.stop
    head, lines = [], 0
    for token_id in read(start, min(start + _HEAD, stop)).tolist():
        head.append(token_id)
        if (lines := lines + _piece(survey.vocabulary, token_id).count(b"\n")) >= _MOST_LINES:
            break
    resume = max(start + len(head), stop - _TAIL)
    if left_out := resume - start - len(head):
        yield _coloured(survey, head)
        yield tag("i", f" … {left_out:,} more … ")
        head = []
    yield _coloured(survey, head + read(resume, stop).tolist())
    if not excerpt.is_whole:
        yield tag("i", " … continues")


def _separator(vocabulary: Vocabulary | None, ids: list[int]) -> str:
    """A space, for tokens that bring none of their own: words, word pieces and bare ids."""
    if not isinstance(vocabulary, TokenVocabulary) or not all(0 <= i < len(vocabulary) for i in ids):
        return " "
    tokenizer = vocabulary.tokenizer
    return " " * (" " in tokenizer.decode(ids) and not any(b" " in tokenizer.piece(i) for i in ids))


def _coloured(survey: Survey, ids: list[int]) -> Iterator[Content]:
    """A span for each token, or for several that share a character."""
    vocabulary, eod_id, unknown_id = survey.vocabulary, survey.eod_id, survey.unknown_id
    special = {eod_id, None if vocabulary is None else vocabulary.padding_idx}
    if isinstance(vocabulary, TokenVocabulary):
        special |= set(vocabulary.tokenizer.special_tokens.values())
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    text, group, separator = "", [], _separator(vocabulary, ids)
    for number, token_id in enumerate(ids, 1):
        text += decoder.decode(_piece(vocabulary, token_id), final=number == len(ids))
        group.append(token_id)
        if not decoder.getstate()[0]:
            kind = ".unknown" if token_id == unknown_id else ".special" if token_id in special else ""
            title = f"id{'s' * (len(group) > 1)} {', '.join(map(str, group))}"
            yield tag("span" + kind + ".several" * (len(group) > 1), text.replace("\n", "↵\n"), title=title)
            yield separator
            text, group = "", []
