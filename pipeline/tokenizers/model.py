"""What every kind of tokenizer provides, and the two kinds that need no library."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from databundle.arrays.ids import id_dtype, unnest
from databundle.arrays.ragged import Ragged
from databundle.base.errors import InputError, RowError
from databundle.tokenizers.cutting import Cuts

END_OF_TEXT = "<|endoftext|>"
PADDING = "<|padding|>"

Template = tuple[tuple[int, ...], tuple[int, ...]]


class PairTemplate(NamedTuple):
    """The ids before, between and after the two texts of a pair."""

    head: tuple[int, ...] = ()
    middle: tuple[int, ...] = ()
    tail: tuple[int, ...] = ()
    # The type ids of the head, the first text, the middle, the second text and the tail. A text has one.
    types: tuple[tuple[int, ...], ...] = ((), (0,), (), (1,), ())

    def starting_with(self, head: tuple[int, ...]) -> "PairTemplate":
        """With more ids before its own head, which have the type of the first text."""
        added = self.types[1] * (len(head) - len(self.head))
        return self._replace(head=head, types=(added + self.types[0], *self.types[1:]))


class Model(ABC):
    """A vocabulary and the library that defines its ids. It is built from one string, and shared by threads."""

    engine: str  # The name that the summary gives it.
    library: str | None = None  # The distribution whose version decides the ids.
    size: int
    specials: Mapping[str, int] = {}  # The special tokens that text can spell.
    template: Template = ((), ())
    cuts: Cuts | None = None
    job_bytes: int = 1 << 18  # How much text one call to `encode` should get.
    uncut_bytes: int = 12_000_000  # The longest text that it encodes whole in about 600 MB.

    @abstractmethod
    def encode(self, texts: Ragged, match_specials: bool) -> Ragged:
        """The ids without the template's, in `id_dtype(size)`, computed on the calling thread."""

    @abstractmethod
    def token(self, token_id: int) -> str | None:
        """The token as the vocabulary spells it, or None for an unused id."""

    def pair_template(self, special_tokens: bool) -> PairTemplate:
        return PairTemplate()

    @property
    def glues_words(self) -> bool:
        """Whether it can be told to put a space before a text, and has not been."""
        return False

    def token_to_id(self, token: str) -> int | None:
        return self.table.get(token)

    def piece(self, token_id: int) -> bytes:
        return (self.token(token_id) or "").encode()

    def decode(self, ids: list[int]) -> str:
        return b"".join(map(self.piece, ids)).decode(errors="replace")

    @cached_property
    def table(self) -> dict[str, int]:
        return {token: token_id for token_id in range(self.size) if (token := self.token(token_id)) is not None}

    @cached_property
    def special_pattern(self) -> str:
        return any_of(list(self.specials))


def any_of(strings: list[str]) -> str:
    """A pattern for the longest of some strings, which Python and Arrow read alike."""
    longest_first = sorted(strings, key=len, reverse=True)
    return "|".join(re.sub(r"[\\.^$|?*+()\[\]{}]", r"\\\g<0>", string) for string in longest_first)


def spell(piece: bytes) -> str:
    """A name for a token that is only bytes."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "".join(f"<0x{byte:02X}>" for byte in piece)


class ByteModel(Model):
    """Each UTF-8 byte is its own id. No text spells the two special tokens, so any text survives a round trip."""

    engine = "the byte tokenizer"
    job_bytes = uncut_bytes = 1 << 40

    def __init__(self, size: str) -> None:
        self.size = int(size)

    def encode(self, texts: Ragged, match_specials: bool) -> Ragged:
        return texts.astype(id_dtype(self.size))

    def token(self, token_id: int) -> str | None:
        return spell(bytes([token_id])) if token_id < 256 else {256: END_OF_TEXT, 257: PADDING}.get(token_id)

    def piece(self, token_id: int) -> bytes:
        return bytes([token_id]) if token_id < 256 else super().piece(token_id)


class IdsModel(Model):
    """The text is already ids, in decimal, with white space between them."""

    engine = "reading their ids"
    cuts = Cuts(" \n")
    job_bytes = 1 << 21

    def __init__(self, size: str) -> None:
        self.size = int(size)

    def encode(self, texts: Ragged, match_specials: bool) -> Ragged:
        words, offsets = unnest(pc.ascii_split_whitespace(texts.strings()))
        lengths = Ragged.of_arrow(words).lengths
        kept = np.flatnonzero(lengths)
        words, offsets = words.take(kept), np.searchsorted(kept, offsets)
        numeric = np.asarray(pc.ascii_is_decimal(words)) & (lengths[kept] < 19)
        ids = pc.if_else(numeric, words, str(self.size)).cast(pa.int64()).to_numpy()
        for position in np.flatnonzero(ids >= self.size)[:1].tolist():
            problem = (
                f"{words[position].as_py()[:40]!r} is not an id from 0 to {self.size - 1}. "
                "The text must be ids with spaces between them, and the vocabulary size must exceed them all."
            )
            raise RowError(int(Ragged(ids, offsets).rows_at(position)), InputError(problem))
        return Ragged(ids.astype(id_dtype(self.size)), offsets)

    def token(self, token_id: int) -> str:
        return str(token_id)

    def token_to_id(self, token: str) -> int | None:
        return int(token) if re.fullmatch("[0-9]{1,18}", token) and int(token) < self.size else None

    def decode(self, ids: list[int]) -> str:
        return " ".join(map(str, ids))
