"""Drop documents by the rules of Gopher, C4 and FineWeb."""

import unicodedata
from collections import Counter
from copy import copy
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow.compute as pc

from databundle.arrays.batch import Batch
from databundle.arrays.conversations import holds_conversations
from databundle.arrays.ragged import Mask, Ragged, texts_of
from databundle.base.errors import InputError, RowError, UsageError
from databundle.pipes.filtering import Filter, Verdicts
from databundle.pipes.quality.catalog import RULE_SETS, rule_set
from databundle.pipes.quality.rule_set import Codes, RuleSet
from databundle.pipes.whole_texts import whole_texts
from databundle.recipe.steps import Description, Stage

EDITED = "documents edited by the quality filter"
SPACELESS = "documents spared the word rules, as their script has no spaces"
_VERSION = 1  # Raise it when a change to a rule or a splitter can change a verdict.
_LONGEST = 1 << 31  # The kernels keep places in a text in 32 bits.


class QualityFilter(Filter):
    """Applies rule sets, such as "gopher-quality" or "c4:min_words_per_line=5", each to what the one before leaves."""

    hint = "The rules are made for English prose, so another language, code or tables may be the cause."

    def __init__(self, *specs: str, field_name: str = "text") -> None:
        if not specs:
            raise UsageError(f"Name at least one rule set: {', '.join(RULE_SETS)}.")
        self.specs, self.field_name = specs, field_name
        self.reads = (field_name,)
        self._sets = [rule_set(spec) for spec in specs]
        self._fast = True
        # Before any worker is forked, so that each need not load the kernels again.
        from databundle.pipes.quality import word_kernels  # noqa: F401

    def judge(self, batch: Batch) -> Verdicts:
        given = self._texts(batch)
        texts, rows, spaceless = given, np.arange(len(given)), self._spaceless(given)
        codes, reasons = np.zeros(len(given), np.int64), list[str]()
        counts, is_edited = Counter({SPACELESS: int(spaceless.sum())}), False
        for rules in self._sets:
            found, edited = (
                rules.fast(texts, spaceless[rows]) if self._fast else _plainly(rules, texts, spaceless[rows])
            )
            codes[rows] = np.where(found, found + len(reasons), 0)
            reasons += rules.reasons
            kept = np.flatnonzero(found == 0)
            if found.any():
                texts, rows = texts.take(kept), rows[kept]
            if edited is not None:
                edited = edited.take(kept) if found.any() else edited
                counts.update(rules.edit_counts(texts, edited))
                texts, is_edited = edited, True
        changed = np.flatnonzero(pc.not_equal(given.take(rows).arrow(), texts.arrow())) if is_edited else rows[:0]
        if not len(changed):
            return Verdicts(codes, reasons, None, counts)
        # Dropped rows keep the text that they came with, since its bytes are counted.
        merged = given.replaced(rows[changed], texts.take(changed))
        return Verdicts(codes, reasons, merged.strings(), {**counts, EDITED: len(changed)})

    def _texts(self, batch: Batch) -> Ragged:
        if holds_conversations(batch[self.field_name]):
            for rules in (rules for rules in self._sets if rules.edits):
                raise UsageError(f"The rule set {rules.name} would cut lines out of messages. Leave it out for chats.")
            return whole_texts(batch, self.field_name)
        strings, documents = texts_of(batch[self.field_name], self.field_name)
        if documents is not None:
            raise UsageError(
                f"The quality filter needs whole texts, but {self.field_name!r} holds lists. "
                "Filter before you split the texts, or join each list first."
            )
        texts = Ragged.of_arrow(strings)
        if texts.lengths.max(initial=0) > _LONGEST:
            raise RowError(int(texts.lengths.argmax()), InputError("A text over 2 GiB cannot be filtered. Split it."))
        return texts

    def _spaceless(self, texts: Ragged) -> Mask:
        from databundle.pipes.quality.word_kernels import are_spaceless
        from databundle.pipes.quality.words import is_spaceless

        return are_spaceless(texts) if self._fast else np.array(list(map(is_spaceless, texts.texts())), bool)

    def describe(self) -> Description:
        return {
            "pipe": "QualityFilter",
            "arguments": {"specs": list(self.specs), "field_name": self.field_name},
            "rules": [{"name": rules.name, **_as_json(asdict(rules))} for rules in self._sets],
            "version": _VERSION,
            "unicode": unicodedata.unidata_version,
        }

    def plain(self) -> Stage:
        twin = copy(self)
        twin._fast = False
        return twin


def _plainly(rules: RuleSet, texts: Ragged, spaceless: Mask) -> tuple[Codes, Ragged]:
    results = [rules.plain(*each) for each in zip(texts.texts(), spaceless.tolist(), strict=True)]
    codes = [rules.reasons.index(reason) + 1 if reason else 0 for reason, _ in results]
    return np.array(codes, np.int64), Ragged.of_texts(text for _, text in results)


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(each) for key, each in value.items()}
    if isinstance(value, frozenset):
        return sorted(value)
    return list(map(_as_json, value)) if isinstance(value, tuple) else value
