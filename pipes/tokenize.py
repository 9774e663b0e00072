"""Text becomes token ids."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from databundle.arrays.batch import Batch
from databundle.arrays.ids import Offsets, offsets_of
from databundle.arrays.ragged import Ragged, texts_of
from databundle.arrays.schema import IDS, SENTENCES, Field, Schema
from databundle.arrays.tokens import Fate, Tokens
from databundle.base.errors import RowError, UsageError
from databundle.pipes.pipe import Pipe, add_step
from databundle.recipe.steps import Stage
from databundle.tables.bundle import DataBundle
from databundle.tokenizers import Tokenizer, TokenVocabulary, load_tokenizer
from databundle.tokenizers.tokenizer import ENGINES, SPECIAL_STRINGS, check_choice

_EMPTY_RULES = ("drop", "megatron", "neox")


class Tokenize(Pipe):
    """Encodes a field of text, or of lists of texts (a document of several sequences), and sets its vocabulary.

    `special_tokens=False` leaves out what the tokenizer's template adds, and `add_bos` starts each sequence with
    BOS unless the template does. `special_strings` says what becomes of text that spells a special token: "match",
    "text" or "error". `join_with` makes one sequence of a list. `empty_documents` is "drop", or the rule of
    "megatron" or "neox".
    """

    def __init__(
        self,
        tokenizer: str | os.PathLike[str] | Tokenizer,
        *,
        field_name: str = "text",
        new_field_name: str = "input_ids",
        engine: str = "auto",
        add_bos: bool = False,
        special_tokens: bool = True,
        special_strings: str = "match",
        empty_documents: str = "drop",
        join_with: str | None = None,
        num_proc: int | None = None,
    ) -> None:
        check_choice("engine", engine, ENGINES)
        check_choice("special_strings", special_strings, SPECIAL_STRINGS)
        check_choice("empty_documents", empty_documents, _EMPTY_RULES)
        self.tokenizer = tokenizer = tokenizer if isinstance(tokenizer, Tokenizer) else load_tokenizer(tokenizer)
        head, tail = tokenizer.template if special_tokens else ((), ())
        if add_bos:
            bos = tokenizer.cls_id if tokenizer.bos_id is None else tokenizer.bos_id
            if bos is None:
                raise UsageError(f"The tokenizer {tokenizer.name} has no BOS token. Leave out --add-bos.")
            head = head if bos in head else (bos, *head)
        eod = tokenizer.eod_id if tail[-1:] == (tokenizer.eod_id,) else None
        made = Field(IDS, field_name, field_name, vocabulary=tokenizer.fingerprint, head=head, tail=tail, eod=eod)
        options = _Options(
            field_name, new_field_name, engine, add_bos, special_tokens, special_strings, empty_documents, join_with
        )
        self._stage = _Encode(tokenizer, options, made, num_proc)

    def process(self, data_bundle: DataBundle) -> DataBundle:
        stage, (ids_field,) = self._stage, self._stage.writes
        add_step(data_bundle, stage.options.field_name, stage)
        data_bundle.vocabs[ids_field] = TokenVocabulary(self.tokenizer)
        return data_bundle

    def __repr__(self) -> str:
        return f"Tokenize({self.tokenizer.name!r})"


@dataclass(frozen=True)
class _Options:
    field_name: str
    new_field_name: str
    engine: str
    add_bos: bool
    special_tokens: bool
    special_strings: str
    empty_documents: str
    join_with: str | None


class _Encode(Stage):
    def __init__(self, tokenizer: Tokenizer, options: _Options, made: Field, num_proc: int | None) -> None:
        self.tokenizer = tokenizer
        self.options = options
        self.made = made
        self.num_proc = num_proc
        self.reads, self.writes = (options.field_name,), (options.new_field_name,)

    def schema_after(self, schema: Schema) -> Schema:
        made = replace(self.made, of_sentences=schema[self.options.field_name].kind == SENTENCES)
        return {**super().schema_after(schema), self.options.new_field_name: made}

    def __call__(self, batch: Batch) -> Batch:
        options = self.options
        texts, documents = self._texts(batch)
        rows = np.arange(len(batch) + 1) if documents is None else documents
        try:
            encoded = self.tokenizer.encode_batch(texts, engine=options.engine, special_strings=options.special_strings)
        except RowError as failure:
            raise RowError(int(np.searchsorted(rows, failure.row, side="right")) - 1, failure.error) from None
        sequences = Ragged(encoded.ids, encoded.offsets)
        text_bytes = np.diff(Ragged.of_arrow(texts).offsets[rows])
        # For the two scripts, the template's ids make a sequence of an empty text.
        filled = options.empty_documents != "drop" and bool(self.made.head or self.made.tail)
        kept = np.flatnonzero((sequences.lengths > 0) | filled)
        kept_rows = np.searchsorted(kept, rows)
        no_tokens = Fate.DROP if options.empty_documents == "drop" else Fate.HOLLOW
        fates = np.where(np.diff(kept_rows) > 0, Fate.WRITE, no_tokens).astype(np.int8)
        if options.empty_documents == "neox":
            fates[text_bytes == 0] = Fate.DROP
        elif batch[options.field_name].null_count:
            fates[np.asarray(batch[options.field_name].is_null())] = Fate.DROP
        if documents is not None:
            batch = batch.counted("empty sequences left out", len(sequences) - len(kept), *self.writes)
            sequences, documents = Ragged(sequences.values, offsets_of(sequences.lengths[kept])), kept_rows
        sequences = sequences.surrounded(self.made.head, self.made.tail)
        for what, amount in encoded.counts.items():
            batch = batch.counted(what, amount, *self.writes)
        return Tokens(sequences.values, sequences.offsets, documents, fates, text_bytes).store(batch, *self.writes)

    def _texts(self, batch: Batch) -> tuple[pa.Array, Offsets | None]:
        """Every sequence's text, and if rows are lists, where each row starts among them."""
        texts, documents = texts_of(batch[self.options.field_name], self.options.field_name)
        if documents is None or self.options.join_with is None:
            return texts, documents
        separator = pa.scalar(self.options.join_with, pa.large_string())
        return pc.binary_join(pa.LargeListArray.from_arrays(documents, texts), separator), None

    def describe(self) -> Mapping[str, Any]:
        arguments = {"tokenizer": self.tokenizer.name, **vars(self.options)}
        tokenizer = self.tokenizer
        return {"pipe": "Tokenize", "arguments": arguments, "fingerprint": tokenizer.fingerprint, **tokenizer.versions}

    def plain(self) -> Stage:
        return _Encode(self.tokenizer, replace(self.options, engine="reference"), self.made, self.num_proc)
