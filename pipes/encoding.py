"""The stages of Tokenize: one for documents, and one for an encoder's pairs and lists of words."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from databundle.arrays.batch import Batch, Counts
from databundle.arrays.ids import Offsets, offsets_of
from databundle.arrays.ragged import Mask, Ragged, texts_of
from databundle.arrays.schema import FOLLOWING, PER_TOKEN, SENTENCES, Field, Parallel, Schema
from databundle.arrays.tokens import Fate, Tokens
from databundle.base.errors import InputError, RowError
from databundle.base.flags import in_command
from databundle.base.terminal import counted, log
from databundle.recipe.steps import Stage
from databundle.tokenizers import Encoded, Tokenizer
from databundle.tokenizers.model import PairTemplate

_EMPTY_SEQUENCES = "empty sequences left out"
_EMPTY_WORDS = "words without tokens"
_HALF_PAIRS = "pairs with one empty text"
_NO_WORD = -1


@dataclass(frozen=True)
class Options:
    field_name: str
    new_field_name: str
    engine: str
    add_bos: bool
    special_tokens: bool
    special_strings: str
    empty_documents: str
    join_with: str | None
    # These are described only when they are set, so that stored runs keep their identity.
    pair_field_name: str | None = None
    is_split_into_words: bool = False
    attention_mask: bool = False

    def described(self) -> dict[str, Any]:
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name)) != each.default}

    def followers(self) -> dict[str, str]:
        """The name of the field for each role. Beside "decoder_input_ids" it is "decoder_attention_mask"."""
        wanted = {
            "token_type_ids": self.pair_field_name is not None,
            "attention_mask": self.attention_mask,
            "word_ids": self.is_split_into_words,
        }
        ids = self.new_field_name
        prefix = ids.removesuffix("input_ids") if ids.endswith("input_ids") else f"{ids}_"
        return {role: prefix + role for role, is_wanted in wanted.items() if is_wanted}


class Encode(Stage):
    """Each text is a sequence, and a list of texts is a document of several."""

    def __init__(
        self, tokenizer: Tokenizer, options: Options, made: Field, pair: PairTemplate | None, num_proc: int | None
    ) -> None:
        self.tokenizer = tokenizer
        self.options = options
        self.made = made
        self.pair = pair
        self.num_proc = num_proc
        self.reads = tuple(name for name in (options.field_name, options.pair_field_name) if name is not None)
        self.writes = (options.new_field_name, *options.followers().values())

    def schema_after(self, schema: Schema) -> Schema:
        options, ids = self.options, self.options.new_field_name
        made = replace(self.made, of_sentences=schema[options.field_name].kind == SENTENCES)
        following = {
            name: Field(FOLLOWING, parallel=Parallel(ids, role, PER_TOKEN[role]))
            for role, name in options.followers().items()
        }
        return {**super().schema_after(schema), ids: made, **following}

    def __call__(self, batch: Batch) -> Batch:
        name, ids = self.options.field_name, self.options.new_field_name
        texts, documents = self._texts(batch, name)
        rows = np.arange(len(batch) + 1) if documents is None else documents
        encoded = self._encoded(texts, rows)
        sequences = Ragged(encoded.ids, encoded.offsets)
        text_bytes = np.diff(Ragged.of_arrow(texts).offsets[rows])
        kept = np.flatnonzero(self._are_kept(sequences.lengths))
        kept_rows = np.searchsorted(kept, rows)
        fates = self._fates(batch, np.diff(kept_rows) > 0, text_bytes)
        if documents is not None:
            batch = batch.counted(_EMPTY_SEQUENCES, len(sequences) - len(kept), ids)
            sequences, documents = Ragged(sequences.values, offsets_of(sequences.lengths[kept])), kept_rows
        sequences = sequences.surrounded(self.made.head, self.made.tail)
        for what, amount in encoded.counts.items():
            batch = batch.counted(what, amount, ids)
        return self._stored(batch, Tokens(sequences.values, sequences.offsets, documents, fates, text_bytes), {})

    def _texts(self, batch: Batch, name: str) -> tuple[pa.Array, Offsets | None]:
        """Every sequence's text, and if rows are lists, where each row starts among them."""
        texts, documents = texts_of(batch[name], name)
        if documents is None or self.options.join_with is None:
            return texts, documents
        separator = pa.scalar(self.options.join_with, pa.large_string())
        return pc.binary_join(pa.LargeListArray.from_arrays(documents, texts), separator), None

    def _encoded(self, texts: pa.Array, rows: Offsets) -> Encoded:
        options = self.options
        try:
            return self.tokenizer._encode_batch(
                texts, options.engine, options.special_strings, are_words=options.is_split_into_words
            )
        except RowError as failure:
            raise RowError(int(np.searchsorted(rows, failure.row, side="right")) - 1, failure.error) from None

    def _are_kept(self, lengths: Offsets) -> Mask:
        """For the two scripts, the template's ids make a sequence of an empty text."""
        has_template = bool(self.made.head or self.made.middle or self.made.tail)
        return (lengths > 0) | (self.options.empty_documents != "drop" and has_template)

    def _fates(self, batch: Batch, has_tokens: Mask, text_bytes: Offsets) -> npt.NDArray[np.int8]:
        rule, column = self.options.empty_documents, batch[self.options.field_name]
        fates = np.where(has_tokens, Fate.WRITE, Fate.DROP if rule == "drop" else Fate.HOLLOW).astype(np.int8)
        if rule == "neox":
            fates[text_bytes == 0] = Fate.DROP
        elif column.null_count:
            fates[np.asarray(column.is_null()) & (text_bytes == 0)] = Fate.DROP
        return fates

    def _stored(self, batch: Batch, tokens: Tokens, by_role: Mapping[str, pa.Array]) -> Batch:
        batch = tokens.store(batch, self.options.new_field_name)
        for role, name in self.options.followers().items():
            values = pa.array(np.ones(len(tokens.ids), np.int8)) if role == "attention_mask" else by_role[role]
            batch = tokens.store(batch, name, values)
        return batch

    def check_counts(self, counts: Counts, sample: Callable[[], Iterable[Batch]]) -> None:
        name, ids = self.options.field_name, self.options.new_field_name
        if (empty := counts[ids, _EMPTY_SEQUENCES]) and not in_command():
            log.warning(
                "%s in the lists of %r gave no tokens, so the lists of %r are shorter and later items have moved up. "
                "For words with tags, use Tokenize(is_split_into_words=True) and AlignLabels.",
                *(counted(empty, "text"), name, ids),
            )
        if empty := counts[ids, _EMPTY_WORDS]:
            log.warning("%s of %r gave no tokens. Such a word has no place for a label.", counted(empty, "word"), name)

    def describe(self) -> Mapping[str, Any]:
        tokenizer = self.tokenizer
        arguments = {"tokenizer": tokenizer.name, **self.options.described()}
        return {"pipe": "Tokenize", "arguments": arguments, "fingerprint": tokenizer.fingerprint, **tokenizer.versions}

    def plain(self) -> Stage:
        options = replace(self.options, engine="reference")
        return type(self)(self.tokenizer, options, self.made, self.pair, self.num_proc)


class _Input(NamedTuple):
    """One field's share of each row."""

    ids: Ragged
    words: Ragged  # For each id, the number of its word in the row.
    word_counts: Offsets
    text_bytes: Offsets


class EncodeInputs(Encode):
    """Each row is one sequence, made of a pair of texts, a list of words, or a pair of such lists."""

    def __call__(self, batch: Batch) -> Batch:
        inputs = []
        for name in self.reads:
            batch, encoded = self._input(batch, name)
            inputs.append(encoded)
        first, made = inputs[0], self.made
        sequences = _joined([each.ids for each in inputs], made.head, made.middle or (), made.tail)
        text_bytes = np.sum([each.text_bytes for each in inputs], axis=0)
        filled = np.count_nonzero([each.ids.lengths for each in inputs], axis=0)
        fates = self._fates(batch, self._are_kept(filled), text_bytes)
        tokens, by_role = Tokens(sequences.values, sequences.offsets, None, fates, text_bytes), {}
        if self.pair:
            batch = batch.counted(_HALF_PAIRS, int((filled == 1).sum()), self.options.new_field_name)
            lengths = first.ids.lengths
            tokens = replace(tokens, first_lengths=lengths, first_was_longer=lengths > inputs[1].ids.lengths)
            head, of_first, middle, of_second, tail = self.pair.types
            texts = zip((*of_first, *of_second), inputs, strict=True)
            types = [Ragged.repeated(type_id, each.ids.lengths, np.int8) for type_id, each in texts]
            by_role["token_type_ids"] = pa.array(_joined(types, head, middle, tail).values)
        if self.options.is_split_into_words:
            tokens = replace(tokens, word_counts=first.word_counts)
            blanks = ((_NO_WORD,) * len(part or ()) for part in (made.head, made.middle, made.tail))
            words = _joined([each.words for each in inputs], *blanks).values
            by_role["word_ids"] = pa.array(words, mask=words == _NO_WORD)
        return self._stored(batch, tokens, by_role)

    def _input(self, batch: Batch, name: str) -> tuple[Batch, _Input]:
        """With the batch, which has gained its counts."""
        of_words, ids = self.options.is_split_into_words, self.options.new_field_name
        texts, lists = self._texts(batch, name)
        if (lists is not None) != of_words and (held := np.flatnonzero(np.asarray(batch[name].is_valid()))).size:
            problem = (
                f"is_split_into_words needs lists of words, but {name!r} holds text. Split it first, as with str.split."
                if of_words
                else f"A pair is two texts, but {name!r} holds lists. Pass is_split_into_words=True or join_with."
            )
            raise RowError(int(held[0]), InputError(problem))
        rows = np.arange(len(batch) + 1) if lists is None else lists
        encoded = self._encoded(texts, rows)
        lengths, offsets = np.diff(encoded.offsets), encoded.offsets[rows]
        for what, amount in encoded.counts.items():
            batch = batch.counted(what.replace("documents", "words" if of_words else "texts"), amount, ids)
        if of_words and lists is not None:
            batch = batch.counted(_EMPTY_WORDS, int((lengths == 0).sum()), ids)
        numbers = (np.arange(len(texts)) - np.repeat(rows[:-1], np.diff(rows))).astype(np.int32)
        word_counts = np.zeros(len(batch), np.int64) if lists is None else np.diff(lists)
        words, text_bytes = Ragged(np.repeat(numbers, lengths), offsets), np.diff(Ragged.of_arrow(texts).offsets[rows])
        return batch, _Input(Ragged(encoded.ids, offsets), words, word_counts, text_bytes)


def _joined(texts: list[Ragged], head: tuple[int, ...], middle: tuple[int, ...], tail: tuple[int, ...]) -> Ragged:
    if len(texts) == 1:
        return texts[0].surrounded(head, tail)
    return Ragged.joined(texts[0].surrounded(head, middle), texts[1].surrounded((), tail))
