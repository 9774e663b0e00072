"""Conversations become token ids, and labels that say which of them are learned."""

import datetime
import os
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import BadRecord, Batch
from databundle.arrays.conversation import MESSAGES, Conversation
from databundle.arrays.conversations import conversations_of
from databundle.arrays.labels import ALL, LABELS, chat_schema, teaches_nothing
from databundle.arrays.ragged import Mask, Ragged
from databundle.arrays.schema import IDS, NOT_LEARNED, Field, Schema
from databundle.arrays.tokens import Tokens
from databundle.base.errors import DataBundleError, InputError, RowError, UsageError
from databundle.pipes.pipe import Pipe, add_step
from databundle.recipe.steps import Description, Stage
from databundle.store.conversations import NO_END_LEARNED
from databundle.tables.bundle import DataBundle
from databundle.tokenizers import Tokenizer, TokenVocabulary, load_tokenizer
from databundle.tokenizers.chat_templates import ChatTemplates, find_templates
from databundle.tokenizers.spans import Spans, check_offsets, encode_spans
from databundle.tokenizers.tokenizer import ENGINES, SPECIAL_STRINGS, SPECIAL_STRINGS_FOUND, check_choice

if TYPE_CHECKING:  # Jinja is imported on use.
    from databundle.pipes.chat.renderer import Rendered, Renderer

TRAIN_ON = ("assistant", "last", ALL)


class TokenizeChat(Pipe):
    """Renders conversations with a chat template, and writes their ids and `labels` (unshifted; -100 is not learned).

    `chat_template` is a Jinja file, a template's text, or the name of one of the tokenizer's. `train_on` is
    "assistant", "last" or "all". `special_strings` says what becomes of a message that spells a special token: "match",
    "text" or "error". `date` is what the template takes for today; by default, the day on which the output was begun.
    """

    def __init__(
        self,
        tokenizer: str | os.PathLike[str] | Tokenizer,
        *,
        chat_template: str | os.PathLike[str] | ChatTemplates | None = None,
        train_on: str = "assistant",
        special_strings: str = "match",
        date: str | datetime.date | None = None,
        field_name: str = MESSAGES,
        new_field_name: str = "input_ids",
        engine: str = "auto",
        num_proc: int | None = None,
    ) -> None:
        check_choice("train_on", train_on, TRAIN_ON)
        check_choice("special_strings", special_strings, SPECIAL_STRINGS)
        check_choice("engine", engine, ENGINES)
        if LABELS in (field_name, new_field_name):
            raise UsageError(f"TokenizeChat writes the field {LABELS!r} itself. Give the other another name.")
        if not isinstance(tokenizer, str | os.PathLike | Tokenizer):  # An object's own template would be passed over.
            raise UsageError("TokenizeChat takes a tokenizer by its name or path. Store yours with save_pretrained.")
        self.tokenizer = tokenizer = tokenizer if isinstance(tokenizer, Tokenizer) else load_tokenizer(tokenizer)
        check_offsets(tokenizer)
        if not isinstance(chat_template, ChatTemplates):
            chat_template = find_templates(tokenizer, chat_template)
        options = _Options(field_name, new_field_name, train_on, special_strings, engine)
        self._stage = _EncodeChat(tokenizer, chat_template, options, _day(date), date is not None, num_proc)
        self._stage.renderer()  # A template that does not compile is refused at once.

    def process(self, data_bundle: DataBundle) -> DataBundle:
        add_step(data_bundle, self._stage.options.field_name, self._stage)
        data_bundle.vocabs[self._stage.options.new_field_name] = TokenVocabulary(self.tokenizer)
        return data_bundle

    def __repr__(self) -> str:
        return f"TokenizeChat({self.tokenizer.name!r})"


def _day(date: str | datetime.date | None) -> str:
    try:
        day = datetime.date.fromisoformat(date) if isinstance(date, str) else date or _today()
        return day.isoformat()[:10]
    except (ValueError, AttributeError):
        raise UsageError(f"--chat-date must be a day such as 2025-07-26, not {date!r}.") from None


def _today() -> datetime.date:
    return datetime.date.today()


@dataclass(frozen=True)
class _Options:
    field_name: str
    new_field_name: str
    train_on: str
    special_strings: str
    engine: str


@lru_cache(maxsize=16)
def _renderer(
    sources: tuple[tuple[str, str], ...], tokens: tuple[tuple[str, str], ...], *settings: Any, thread: int
) -> "Renderer":
    from databundle.pipes.chat.renderer import Renderer

    date, train_on, engine = settings
    return Renderer(ChatTemplates(dict(sources), dict(tokens)), date, train_on, quick=engine == "auto")


class _EncodeChat(Stage):
    holds_gil = drops_rows = True

    def __init__(
        self,
        tokenizer: Tokenizer,
        templates: ChatTemplates,
        options: _Options,
        date: str,
        date_was_given: bool,
        num_proc: int | None,
    ) -> None:
        self.tokenizer = tokenizer
        self.templates = templates
        self.options = options
        self.date = date
        self.date_was_given = date_was_given
        self.num_proc = num_proc
        self.reads, self.writes = (options.field_name,), (options.new_field_name, LABELS)

    def renderer(self) -> "Renderer":
        sources, tokens = (tuple(each.items()) for each in self.templates)
        options = self.options
        return _renderer(sources, tokens, self.date, options.train_on, options.engine, thread=threading.get_ident())

    @property
    def leaves_a_choice(self) -> bool:  # type: ignore[override]
        return not self.date_was_given and self.renderer().reads_date

    def schema_after(self, schema: Schema) -> Schema:
        name = self.options.field_name
        ids = Field(IDS, name, name, vocabulary=self.tokenizer.fingerprint)
        return {**super().schema_after(schema), **chat_schema(self.options.new_field_name, ids, self.options.train_on)}

    def __call__(self, batch: Batch) -> Batch:
        options = self.options
        conversations = conversations_of(batch, options.field_name)
        done, bad, counts = self._rendered(batch, conversations)
        rows = list(done)
        texts = Ragged.of_texts(each.text for each in done.values())
        learned = Spans.of_characters(texts, [each.learned for each in done.values()])
        literals = [each.as_text for each in done.values()]
        as_text = Spans.of_characters(texts, literals) if any(literals) else None
        try:
            ids, mask, engines = encode_spans(self.tokenizer, texts, learned, engine=options.engine, as_text=as_text)
        except RowError as failure:
            raise RowError(rows[failure.row], failure.error) from None
        labels = Ragged(np.where(mask, ids.values.astype(np.int32), np.int32(NOT_LEARNED)), ids.offsets)
        if (plain := np.array([conversations[row].is_plain for row in rows], bool)).any():
            ids, labels = self._with_ends(ids, labels, plain)
        counts[NO_END_LEARNED] = self._count_endless(labels)
        batch = batch.rejecting(bad)
        for what, amount in (counts + engines).items():
            batch = batch.counted(what, amount, options.new_field_name)
        tokens = Tokens(ids.values, ids.offsets, None, np.zeros(len(ids), np.int8), texts.lengths)
        batch = tokens.store(tokens.store(batch, options.new_field_name), LABELS, pa.array(labels.values))
        nothing = teaches_nothing(batch, options.new_field_name)
        return batch.dropping(nothing, "nothing to learn", options.new_field_name)

    def _rendered(
        self, batch: Batch, conversations: Sequence[Conversation]
    ) -> tuple[dict[int, "Rendered"], dict[int, BadRecord], Counter[str]]:
        """By row, those that are rendered and those that are refused; and what was counted."""
        from databundle.pipes.chat.controls import Controls
        from databundle.pipes.chat.template import RefusalError

        render, rule = self.renderer(), self.options.special_strings
        controls = Controls(list(self.tokenizer.special_tokens))
        done, bad, counts = {}, {}, Counter[str]()
        for row, (conversation, spelled) in enumerate(
            zip(conversations, controls.counts(conversations).tolist(), strict=True)
        ):
            try:
                if spelled and rule == "error":
                    raise RefusalError("control string", _spells(controls.first(conversation)))
                done[row] = result = render(conversation, controls if spelled and rule == "text" else None)
            except RefusalError as refusal:
                bad[row] = BadRecord(*batch.place(row), refusal.reason, refusal.detail)
                continue
            except DataBundleError as error:
                raise RowError(row, error) from None
            if spelled or result.notes:
                counts.update([SPECIAL_STRINGS_FOUND] * spelled + list(result.notes))
        return done, bad, counts

    def _count_endless(self, labels: Ragged) -> int:
        """The rows that teach something, but no special token. A model learns from those never to stop."""
        if not (specials := list(self.tokenizer.special_tokens.values())):
            return 0
        kinds = (labels.values != NOT_LEARNED, np.isin(labels.values, specials))
        taught, ended = (np.diff(np.searchsorted(np.flatnonzero(kind), labels.offsets)) > 0 for kind in kinds)
        return int(np.count_nonzero(taught & ~ended))

    def _with_ends(self, ids: Ragged, labels: Ragged, plain: Mask) -> tuple[Ragged, Ragged]:
        """Two strings take no template, so they get the tokenizer's own first ids, and an EOS that is learned."""
        eos = self.tokenizer.token_to_id(self.templates.tokens.get("eos_token", ""))
        if (eos := self.tokenizer.eod_id if eos is None else eos) is None:
            problem = f"A completion must end in EOS, and {self.tokenizer.name} has none. Name one with --eod-token."
            raise RowError(0, InputError(problem))
        head, rows = self.tokenizer.template[0], np.flatnonzero(plain)
        head_labels = head if self.options.train_on == ALL else [NOT_LEARNED] * len(head)
        return (
            ids.replaced(rows, ids.take(rows).surrounded(head, [eos])),
            labels.replaced(rows, labels.take(rows).surrounded(head_labels, [eos])),
        )

    def describe(self) -> Description:
        tokenizer = self.tokenizer
        date = {"date": self.date} if self.renderer().reads_date else {}
        return {
            "pipe": "TokenizeChat",
            "arguments": {"tokenizer": tokenizer.name, **vars(self.options), **date},
            "templates": dict(self.templates.sources),
            "named_tokens": dict(self.templates.tokens),
            "fingerprint": tokenizer.fingerprint,
            **tokenizer.versions,
        }

    def continuing(self, earlier: Sequence[Description]) -> Stage:
        dates = [each["arguments"].get("date") for each in earlier if each["pipe"] == "TokenizeChat"]
        date = next(filter(None, dates), self.date)
        if date == self.date or not self.leaves_a_choice:
            return self
        return _EncodeChat(self.tokenizer, self.templates, self.options, date, False, self.num_proc)

    def plain(self) -> Stage:
        options = replace(self.options, engine="reference")
        return _EncodeChat(self.tokenizer, self.templates, options, self.date, self.date_was_given, self.num_proc)


def _spells(token: str) -> str:
    remedy = "Pass --special-strings match to encode it as that token, or text to encode it as ordinary text."
    return f"The conversation spells the special token {token!r}. {remedy}"
