"""Tokenizers whose ids are defined by SentencePiece or by tiktoken, both optional."""

import base64
import json
import re

from databundle.arrays.ids import id_dtype
from databundle.arrays.ragged import Ragged
from databundle.base.errors import InputError, RowError, require
from databundle.tokenizers.cutting import avoiding, pattern_cuts
from databundle.tokenizers.model import Model, spell


class SentencePieceModel(Model):
    """From {"model": base64, "specials": the strings to match, or null for its control symbols, "added": more}.

    It has no cuts: the library scores a whole text in floating point, so a cut could change how a tie falls.
    """

    engine = library = "sentencepiece"

    def __init__(self, source: str) -> None:
        definition = json.loads(source)
        module = require("sentencepiece", "sentencepiece")
        self.processor = processor = module.SentencePieceProcessor(model_proto=base64.b64decode(definition["model"]))
        self._own_size = processor.get_piece_size()
        self._tokens: list[str] = processor.id_to_piece(list(range(self._own_size)))
        specials = definition["specials"]
        if specials is None:
            specials = [token for i, token in enumerate(self._tokens) if processor.is_control(i)]
        specials = list(dict.fromkeys([*specials, *definition["added"]]))
        self._tokens += [token for token in specials if token not in self._tokens]
        self.size = len(self._tokens)
        self.specials = {token: self.table[token] for token in specials}

    def encode(self, texts: Ragged, match_specials: bool) -> Ragged:
        encode = self._encode_matching if match_specials and self.specials else self.processor.encode
        return Ragged.of_lists(list(map(encode, texts.texts())), id_dtype(self.size))

    def _encode_matching(self, text: str) -> list[int]:
        """As Megatron-LM does it, which drops a lone space between two special tokens' stretches of text."""
        parts = re.split(f"({self.special_pattern})", text)
        ids: list[int] = []
        for before, special in zip(parts[::2], parts[1::2], strict=False):
            stretch = self.processor.encode(before)
            ids += stretch[1:] if ids and stretch[:1] == [self.table.get("▁")] else stretch
            ids.append(self.specials[special])
        return [*ids, *self.processor.encode(parts[-1])]

    def token(self, token_id: int) -> str:
        return self._tokens[token_id]

    def piece(self, token_id: int) -> bytes:
        if token_id < self._own_size and self.processor.is_byte(token_id):
            return bytes.fromhex(self._tokens[token_id][3:5])
        return self._tokens[token_id].replace("▁", " ").encode()

    def decode(self, ids: list[int]) -> str:
        text = super().decode(ids)  # The library's own would drop the special tokens.
        return text.removeprefix(" ") if self.processor.normalize("a").startswith("▁") else text


class TiktokenModel(Model):
    """From {"pattern": regex, "ranks": {base64: id}, "specials": {string: id}}."""

    engine = library = "tiktoken"

    def __init__(self, source: str) -> None:
        definition = json.loads(source)
        ranks = {base64.b64decode(token): rank for token, rank in definition["ranks"].items()}
        self.specials = specials = definition["specials"]
        self._pieces = {rank: piece for piece, rank in ranks.items()} | {i: s.encode() for s, i in specials.items()}
        # The library would panic on either, which no handler for exceptions catches.
        if len(set(ranks.values())) != len(ranks) or any(bytes([byte]) not in ranks for byte in range(256)):
            raise ValueError("each token needs a rank of its own, and each single byte a token")
        self._encoding = require("tiktoken", "tiktoken").Encoding(
            "databundle", pat_str=definition["pattern"], mergeable_ranks=ranks, special_tokens=specials
        )
        self.size = max(self._pieces) + 1
        self.cuts = avoiding(pattern_cuts(definition["pattern"]), [{"content": token} for token in specials])

    def encode(self, texts: Ragged, match_specials: bool) -> Ragged:
        rows = []
        for row, text in enumerate(texts.texts()):
            # Allowing a thousand special tokens costs more than encoding a short text.
            matches = match_specials and self.specials and re.search(self.special_pattern, text)
            try:
                rows.append(
                    self._encoding.encode(text, allowed_special="all" if matches else set(), disallowed_special=())
                )
            except ValueError as error:
                raise RowError(row, InputError(f"tiktoken cannot encode this text: {error}")) from None
        return Ragged.of_lists(rows, id_dtype(self.size))

    def token(self, token_id: int) -> str | None:
        return spell(self._pieces[token_id]) if token_id in self._pieces else None

    def token_to_id(self, token: str) -> int | None:
        return self.specials[token] if token in self.specials else super().token_to_id(token)

    def piece(self, token_id: int) -> bytes:
        return self._pieces.get(token_id, b"")
