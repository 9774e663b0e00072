"""The one adapter for Hugging Face tokenizers, which serves both 0.23 and 1.0."""

import json
import os
import re
from collections.abc import Mapping
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np

from databundle.arrays.ids import id_dtype, offsets_of
from databundle.arrays.ragged import Indexes, Ragged
from databundle.base.errors import InputError, RowError, UsageError
from databundle.tokenizers.cutting import Component, definition_cuts, steps
from databundle.tokenizers.model import Model, PairTemplate, Template

_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHER_BYTES = sorted(set(range(256)) - set(_PRINTABLE_BYTES))
# How byte-level vocabularies spell each byte.
BYTE_LETTERS = {byte: chr(byte) for byte in _PRINTABLE_BYTES} | {b: chr(256 + n) for n, b in enumerate(_OTHER_BYTES)}
_LETTER_BYTES = {letter: byte for byte, letter in BYTE_LETTERS.items()}
_JSON_KEY = re.compile(r'\s*[{,]\s*"([^"]*)"\s*:\s*')
_LIST_IDS = 32  # Up to this many ids a text, lists are cheaper than arrays.


def _members(source: str) -> tuple[dict[str, Any], dict[str, slice]]:
    """A JSON object, and where the text of each of its values lies."""
    values, places, position = {}, {}, 0
    while key := _JSON_KEY.match(source, position):
        values[key[1]], position = json.JSONDecoder().raw_decode(source, key.end())
        places[key[1]] = slice(key.end(), position)
    if source[position:].strip() != "}":
        return dict(json.loads(source)), places  # Which says what is wrong with it.
    return values, places


def _turn_pool_off() -> None:
    """0.23 reads this at every call. If a parent process used the pool, a call to it would wait for ever."""
    if os.environ.get("TOKENIZERS_PARALLELISM") != "false":
        os.environ["TOKENIZERS_PARALLELISM"] = "false"


class HuggingFaceModel(Model):
    engine = library = "tokenizers"

    def __init__(self, source: str) -> None:
        import tokenizers

        # Our own threads share out the cores. The library's pool would overrun --workers, and not survive a fork.
        self._compiles = hasattr(tokenizers, "CompiledTokenizer")
        self.has_offsets = not self._compiles
        if self._compiles:
            tokenizers.set_max_threads(1)
            self.job_bytes = 1 << 20
        else:
            _turn_pool_off()
            self.uncut_bytes = 3_000_000
        self.source = source
        definition, self._places = _members(source)
        self.cuts = definition_cuts(definition)
        vocab = definition["model"]["vocab"]
        highest = len(vocab) - 1 if isinstance(vocab, list) else max(vocab.values())
        self.spellings = "".join(vocab) if isinstance(vocab, dict) else ""  # Of all its tokens.
        # All but the two large tables.
        self.outline = {**definition, "model": {**definition["model"], "vocab": None, "merges": None}}
        del definition, vocab
        self._matching = self._build()
        added = self._matching.added_tokens if self._compiles else self._matching.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: token_id for token_id, token in added.items()}
        self.specials = {token.content: token_id for token_id, token in added.items() if token.special}
        self.template = self._template()
        self.size = max([highest, *added, *self.template[0], *self.template[1]]) + 1
        if self.has_offsets:  # Only the template was wanted of it. It may trim a token's spaces from its offsets.
            self._matching.post_processor = None

    def source_with(self, changes: Mapping[str, Any]) -> str:
        """Its definition with other parts beside the model, whose large tables need not be parsed again."""
        others = {key: value for key, value in {**self.outline, **changes}.items() if key != "model"}
        return f'{json.dumps(others)[:-1]}, "model": {self.source[self._places["model"]]}}}'

    def _build(self) -> Any:
        import tokenizers

        built = tokenizers.Tokenizer.from_str(self.source)
        if self.outline["model"].get("dropout"):
            built.model.dropout = None
        if self._compiles:
            built.truncation = built.padding = None
            return built.compile()
        built.no_truncation()
        built.no_padding()
        return built

    @cached_property
    def _literal(self) -> Any:
        """In 0.23, reading special tokens as text is a setting of the object, which threads share."""
        built = self._build()
        built.encode_special_tokens, built.post_processor = True, None
        return built

    def _template(self) -> Template:
        whole: list[int] = self._matching.encode("").ids
        if not whole:
            return (), ()
        # A text's ids lie between the head and the tail. Any one text might be mistaken for a part of them.
        splits = set(range(len(whole) + 1))
        for text in ("a", "0", *list(self.added)[:3]):
            bare, ids = self._matching.encode(text, add_special_tokens=False).ids, self._matching.encode(text).ids
            splits = {split for split in splits if whole[:split] + bare + whole[split:] == ids}
        if not splits:
            raise ValueError("its post-processor does more than put special tokens around the text")
        return tuple(whole[: max(splits)]), tuple(whole[max(splits) :])

    def pair_template(self, special_tokens: bool) -> PairTemplate:
        """Its post-processor is tried on a vocabulary of two ids, which cannot be mistaken for special ones."""
        import tokenizers

        first, second = self.size, self.size + 1
        model = {"type": "WordLevel", "vocab": {"a": first, "b": second}, "unk_token": "a"}
        definition: dict[str, Any] = {
            "version": "1.0",
            "added_tokens": [],
            "post_processor": self.outline.get("post_processor"),
        }
        probe = tokenizers.Tokenizer.from_str(json.dumps({**definition, "model": model}))
        probe = probe.compile() if self._compiles else probe
        (pair,) = probe.encode_batch([("a", "b")], add_special_tokens=special_tokens)
        ids, types = tuple(pair.ids), tuple(pair.type_ids)
        if [each for each in ids if each >= first] != [first, second]:
            raise UsageError("This tokenizer's template has no form for a pair. Pass special_tokens=False.")
        a, b = ids.index(first), ids.index(second)
        parts = [slice(*edges) for edges in pairwise((0, a, a + 1, b, b + 1, len(ids)))]
        return PairTemplate(ids[parts[0]], ids[parts[2]], ids[parts[4]], tuple(types[part] for part in parts))

    @property
    def glues_words(self) -> bool:
        first_step = next(iter(steps(self.outline.get("pre_tokenizer"))), {})
        return first_step.get("type") == "ByteLevel" and not first_step.get("add_prefix_space", True)

    def encode(self, texts: Ragged, match_specials: bool) -> Ragged:
        encodings, dtype = self._encodings(texts, match_specials, offsets=False), id_dtype(self.size)
        if self._compiles and len(texts.values) > 4 * _LIST_IDS * len(texts):
            rows = [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
            return Ragged(np.concatenate(rows, dtype=dtype, casting="unsafe"), offsets_of(list(map(len, rows))))
        return Ragged.of_lists([encoding.ids for encoding in encodings], dtype)

    def encode_with_offsets(self, texts: Ragged, match_specials: bool) -> tuple[Ragged, Indexes]:
        """If it `has_offsets`: the ids, and each one's start and stop among its text's characters."""
        encodings = self._encodings(texts, match_specials, offsets=True)
        pairs = chain.from_iterable(encoding.offsets for encoding in encodings)
        ids = Ragged.of_lists([encoding.ids for encoding in encodings], id_dtype(self.size))
        return ids, np.fromiter(chain.from_iterable(pairs), np.int64).reshape(-1, 2)

    def _encodings(self, texts: Ragged, match_specials: bool, *, offsets: bool) -> Any:
        strings = texts.texts()
        try:
            return self._encode(strings, match_specials, offsets)
        except Exception:  # The library raises plain Exception, as for an unknown word with no token to stand for it.
            for row, text in enumerate(strings):
                try:
                    self._encode([text], match_specials, offsets)
                except Exception as error:
                    raise RowError(row, InputError(f"The tokenizer cannot encode this text: {error}")) from None
            raise

    def _encode(self, texts: list[str], match_specials: bool, offsets: bool) -> Any:
        if self._compiles:
            return self._matching.encode_batch(
                texts, add_special_tokens=False, encode_special_tokens=not match_specials
            )
        _turn_pool_off()
        built = self._matching if match_specials else self._literal
        try:
            return (built.encode_batch if offsets else built.encode_batch_fast)(texts, add_special_tokens=False)
        except BaseException as error:  # Its regex engine panics on some ten million characters of one kind.
            if type(error).__name__ != "PanicException":  # The class cannot be imported.
                raise
            raise ValueError(f"{error}. Split or remove the document.") from None

    def token(self, token_id: int) -> str | None:
        token: str | None = self._matching.id_to_token(token_id)
        return token

    def token_to_id(self, token: str) -> int | None:
        token_id: int | None = self._matching.token_to_id(token)
        return token_id

    @cached_property
    def is_byte_level(self) -> bool:
        parts = [step for name in ("pre_tokenizer", "decoder") for step in steps(self.outline.get(name))]
        return any(step.get("type") == "ByteLevel" for step in parts)

    @cached_property
    def added_settings(self) -> dict[int, Component]:
        return {self.added[token["content"]]: token for token in self.outline.get("added_tokens") or []}

    def piece(self, token_id: int) -> bytes:
        token = self.token(token_id) or ""
        if token in self.added:
            return token.encode()
        if self.is_byte_level and _LETTER_BYTES.keys() >= set(token):
            return bytes(map(_LETTER_BYTES.__getitem__, token))
        if self.outline["model"].get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        return token.replace("▁", " ").encode()

    def decode(self, ids: list[int]) -> str:
        return str(self._matching.decode(ids, skip_special_tokens=False))
