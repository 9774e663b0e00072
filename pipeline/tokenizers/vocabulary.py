"""A tokenizer's tokens as a Vocabulary."""

from collections.abc import Mapping
from typing import Any

from databundle.base.errors import UsageError
from databundle.tokenizers.tokenizer import Tokenizer
from databundle.vocab.vocabulary import Vocabulary


class TokenVocabulary(Vocabulary):
    """Read-only, and filled at the first lookup. The EOD and pad ids are the tokenizer's unless others are given."""

    def __init__(self, tokenizer: Tokenizer, eod_id: int | None = None, pad_id: int | None = None) -> None:
        self.tokenizer = tokenizer
        self.eod_id = tokenizer.eod_id if eod_id is None else eod_id
        self.pad_id = tokenizer.pad_id if pad_id is None else pad_id
        padding, unknown = (None if i is None else tokenizer.id_to_token(i) for i in (self.pad_id, tokenizer.unk_id))
        super().__init__(padding=padding, unknown=unknown)

    def _first_table(self) -> dict[Any, int]:
        tokens = map(self.tokenizer.id_to_token, range(self.tokenizer.size))
        return {token: token_id for token_id, token in enumerate(tokens) if token is not None}

    def _before_change(self) -> None:
        raise UsageError("A tokenizer's vocabulary cannot be changed. Use load_tokenizer(..., added_tokens=[...]).")

    @property
    def padding_idx(self) -> int | None:
        return self.pad_id

    @property
    def unknown_idx(self) -> int | None:
        return self.tokenizer.unk_id

    def to_state(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer.to_json(), "eod_id": self.eod_id, "pad_id": self.pad_id}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "TokenVocabulary":
        return cls(Tokenizer.from_json(state["tokenizer"]), state["eod_id"], state["pad_id"])

    def __len__(self) -> int:
        return self.tokenizer.size

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenVocabulary, (self.tokenizer, self.eod_id, self.pad_id)

    def __repr__(self) -> str:
        return f"TokenVocabulary({self.tokenizer.name!r}, size={len(self)})"
