"""What is known of each field. Every step hands it on, so that no step has to search the steps before it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

# The kinds of field. Of one with no kind nothing is known.
SENTENCES = "sentences"
IDS = "ids"  # Ids in their own right: a tokenizer wrote them, or a pipe was pointed at them.
OTHER_IDS = "other ids"  # A copy of ids, or the indexes of words. They may turn out to follow another field.
FOLLOWING = "following"  # It has been cut, filled or packed along with some ids.

NOT_LEARNED = -100
# The per-token fields that are known by name, and what pads each.
PER_TOKEN: Mapping[str, Any] = {
    "labels": NOT_LEARNED,
    "attention_mask": 0,
    "token_type_ids": 0,
    "loss_mask": 0,
    "word_ids": None,
}
DECLARED = "declared"
TAGS = "tags"  # Labels that are no tokens, and so say nothing of an EOD.


class Parallel(NamedTuple):
    """A field has a value for each id of another, and is cut, filled and packed with it."""

    ids: str
    role: str  # A key of PER_TOKEN, DECLARED or TAGS.
    fill: Any

    @classmethod
    def by_name(cls, name: str, ids: str) -> Parallel | None:
        return cls(ids, name, PER_TOKEN[name]) if name in PER_TOKEN else None


class Limit(NamedTuple):
    max_length: int
    keep: str


@dataclass(frozen=True)
class Field:
    kind: str | None = None
    key: str | None = None  # The text field that the ids were made from, as it was called then. It names the output.
    text: str | None = None  # That field as it is called now. Its counts belong to the ids too.
    of_sentences: bool = False  # Whether each sequence is a sentence.
    vocabulary: str | None = None  # The fingerprint of the tokenizer.
    parallel: Parallel | None = None
    train_on: str | None = None  # Set where each row is a conversation, which stays whole and goes with its labels.
    # The promises. A function that rewrites the field voids them.
    head: tuple[int, ...] = ()  # Special ids at the start of every sequence.
    tail: tuple[int, ...] = ()  # Special ids at the end of every sequence.
    middle: tuple[int, ...] | None = None  # Special ids between the two texts of a pair; None if it is no pair.
    eod: int | None = None  # The id that ends every document, before any padding.
    eod_appended: bool = False  # True if the EOD follows `tail` in a document's last sequence; false if it is in it.
    limit: Limit | None = None
    pad: int | None = None  # The id that the rows were padded with.
    pad_side: str = "right"
    packed_length: int | None = None
    replaced_words: bool = False  # Whether a vocabulary's indexes have taken the place of its words.

    @property
    def holds_ids(self) -> bool:
        return self.kind in (IDS, OTHER_IDS)

    @property
    def template_length(self) -> int:
        return len(self.head) + len(self.middle or ()) + len(self.tail)

    def voided(self) -> Field:
        parallel = _if_declared(self.parallel)
        return Field(self.kind, self.key, self.text, self.of_sentences, parallel=parallel, train_on=self.train_on)


Schema = Mapping[str, Field]  # In the order of the fields.


def schema_of(names: Iterable[str]) -> Schema:
    return dict.fromkeys(names, Field())


def rewritten(schema: Schema, names: Iterable[str]) -> Schema:
    """After something unknown has added or replaced some fields. What ran parallel to them may no longer."""
    voided = {name: schema.get(name, Field()).voided() for name in names}
    loosened = {
        name: replace(field, parallel=_if_declared(field.parallel))
        for name, field in schema.items()
        if field.parallel and field.parallel.ids in voided
    }
    return {**schema, **loosened, **voided}


def _if_declared(parallel: Parallel | None) -> Parallel | None:
    return parallel if parallel and parallel.role == DECLARED else None


def renamed(schema: Schema, new_names: Mapping[str, str]) -> Schema:
    """Only the fields that `new_names` has, in its order and under those names."""

    def moved(field: Field) -> Field:
        parallel = field.parallel
        parallel = parallel._replace(ids=new_names[parallel.ids]) if parallel and parallel.ids in new_names else None
        return replace(field, text=field.text and new_names.get(field.text, field.text), parallel=parallel)

    return {new: moved(schema[old]) for old, new in new_names.items()}


def followers(schema: Schema, ids: str) -> dict[str, Parallel]:
    return {name: field.parallel for name, field in schema.items() if field.parallel and field.parallel.ids == ids}
