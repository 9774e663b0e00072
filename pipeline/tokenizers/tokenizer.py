"""A tokenizer of any kind: its special ids, its stored form, and encoding in bulk."""

from __future__ import annotations

import hashlib
import json
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from databundle.arrays.ids import Ids, Offsets
from databundle.arrays.ragged import Ragged
from databundle.base.errors import DataBundleError, InputError, RowError, UsageError
from databundle.tokenizers.encoding import encode_texts
from databundle.tokenizers.huggingface import HuggingFaceModel
from databundle.tokenizers.model import ByteModel, IdsModel, Model, Template
from databundle.tokenizers.other_libraries import SentencePieceModel, TiktokenModel

ENGINES = ("auto", "reference")
SPECIAL_STRINGS = ("match", "text", "error")
SPECIAL_STRINGS_FOUND = "special-token strings in the text"
ROLES = ("eod", "pad", "bos", "unk", "cls", "sep")
STORED_FORMAT = "databundle tokenizer"

_STORED_VERSION = 1
_MODELS: dict[str, Callable[[str], Model]] = {
    "tokenizers": HuggingFaceModel,
    "sentencepiece": SentencePieceModel,
    "tiktoken": TiktokenModel,
    "byte": ByteModel,
    "ids": IdsModel,
}


class Encoded(NamedTuple):
    """Text `t` has the ids `ids[offsets[t]:offsets[t + 1]]`."""

    ids: Ids
    offsets: Offsets
    counts: Counter[str]


@lru_cache(maxsize=8)
def build_model(kind: str, source: str) -> Model:
    """Once for each process, however often a tokenizer is loaded or unpickled."""
    try:
        return _MODELS[kind](source)
    except (DataBundleError, ImportError, MemoryError):
        raise
    except Exception as error:  # The libraries raise anything from plain Exception down.
        raise InputError(f"The tokenizer's definition is not valid ({type(error).__name__}: {error}).") from None


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


class Tokenizer:
    """Made by `load_tokenizer`. It is pickled with its content, so the other side needs neither file nor Hub."""

    def __init__(self, name: str, kind: str, source: str, special_ids: Mapping[str, int | None]) -> None:
        self.name = name
        self._kind = kind
        self._source = source
        self._model = build_model(kind, source)
        self._special_ids = {role: special_ids.get(role) for role in ROLES}
        self.eod_id, self.pad_id, self.bos_id, self.unk_id, self.cls_id, self.sep_id = self._special_ids.values()
        self.size: int = self._model.size  # The highest id + 1.
        self.template: Template = self._model.template  # The ids that it puts before and after a text.

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the definition and the special ids. The name has no part in it."""
        return hashlib.sha256(f"{self._kind}{json.dumps(self._special_ids)}{self._source}".encode()).hexdigest()

    @property
    def versions(self) -> dict[str, str]:
        """The library that defines its ids, if it has one, with its version."""
        library = self._model.library
        return {library: __import__(library).__version__} if library else {}

    @property
    def special_tokens(self) -> dict[str, int]:
        """The special tokens that text can spell."""
        return dict(self._model.specials)

    def token_to_id(self, token: str) -> int | None:
        return self._model.token_to_id(token)

    def id_to_token(self, token_id: int) -> str | None:
        """The token as the vocabulary spells it, such as "Ġthe"; None if the id is unused."""
        return self._model.token(int(token_id)) if 0 <= token_id < self.size else None

    def piece(self, token_id: int) -> bytes:
        """The text of one token, such as b" the". It may be a part of a character."""
        return self._model.piece(*self._known([token_id]))

    def decode(self, ids: Iterable[int]) -> str:
        """The text of some ids, special tokens included."""
        return self._model.decode(self._known(ids))

    def _known(self, ids: Iterable[int]) -> list[int]:
        listed: list[int] = ids.tolist() if hasattr(ids, "tolist") else list(map(operator.index, ids))
        for token_id in (min(listed, default=0), max(listed, default=0)):
            if not 0 <= token_id < self.size:
                raise InputError(f"{self.name} has the ids 0 to {self.size - 1}, and no id {token_id}.")
        return listed

    def encode(self, text: str) -> list[int]:
        """The ids of one text, inside the template's."""
        try:
            ids, _ = encode_texts(self._model, Ragged.of_texts([text]), fast=False, match_specials=True)
        except UnicodeEncodeError:
            raise InputError("The text has a lone surrogate, or bytes that were not UTF-8.") from None
        except RowError as failure:
            raise failure.error from None
        return [*self.template[0], *ids.values.tolist(), *self.template[1]]

    def encode_batch(self, texts: pa.Array, *, engine: str = "auto", special_strings: str = "match") -> Encoded:
        """The ids of many texts, without the template's. A null is an empty text. RowError blames one of them."""
        return self._encode_batch(texts, engine, special_strings, are_words=False)

    def _encode_batch(self, texts: pa.Array, engine: str, special_strings: str, *, are_words: bool) -> Encoded:
        check_choice("engine", engine, ENGINES)
        check_choice("special_strings", special_strings, SPECIAL_STRINGS)
        texts = texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts
        texts = (texts if isinstance(texts, pa.Array) else pa.array(texts, pa.large_string())).cast(pa.large_string())
        texts = texts.fill_null("") if texts.null_count else texts
        _check_utf8(texts)
        found = self._count_special_strings(texts, refuse=special_strings == "error")
        match_specials = special_strings == "match"
        ids, counts = encode_texts(
            self._model,
            Ragged.of_arrow(texts),
            fast=engine == "auto",
            match_specials=match_specials,
            are_words=are_words,
        )
        return Encoded(ids.values, ids.offsets, counts + Counter({SPECIAL_STRINGS_FOUND: found}))

    def _count_special_strings(self, texts: pa.Array, *, refuse: bool) -> int:
        if not (pattern := self._model.special_pattern):
            return 0
        counts = np.from_dlpack(pc.count_substring_regex(texts, pattern))
        if refuse and counts.any():
            row = int(np.flatnonzero(counts)[0])
            token = re.findall(pattern, texts[row].as_py())[0]
            remedy = "Pass --special-strings match to encode it as that token, or text to encode it as ordinary text."
            raise RowError(row, InputError(f"The text spells the special token {token!r}. {remedy}"))
        return int(counts.sum())

    def to_json(self) -> str:
        """All that `from_json` needs to rebuild it."""
        stored = {"name": self.name, "kind": self._kind, "special_ids": self._special_ids, "source": self._source}
        return json.dumps({"format": STORED_FORMAT, "version": _STORED_VERSION, **stored})

    @classmethod
    def from_json(cls, text: str) -> Tokenizer:
        try:
            stored = json.loads(text)
            if stored["version"] <= _STORED_VERSION:
                return cls(stored["name"], stored["kind"], stored["source"], stored["special_ids"])
        except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"The stored tokenizer is damaged ({error!r}).") from None
        raise InputError(f"The tokenizer was stored in the newer format {stored['version']}. Upgrade databundle.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.name, self._kind, self._source, self._special_ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __repr__(self) -> str:
        return f"Tokenizer({self.name!r}, size={self.size})"


def _check_utf8(texts: pa.Array) -> None:
    """Arrow trusts whoever made its buffers, and gigatoken would turn a bad byte into id 0."""
    try:
        texts.validate(full=True)
    except pa.ArrowInvalid as error:
        row = int(re.findall(r"\d+", str(error))[-1])
        raise RowError(row, InputError("The text is not valid UTF-8. Mend the file that it came from.")) from None
