"""What gigatoken is given in place of the parts of a tokenizer that it refuses."""

import json
import unicodedata
from functools import cache

import numpy as np

from databundle.arrays.ragged import Indexes, Ragged
from databundle.tokenizers.characters import CODE_POINTS, Finder, Table
from databundle.tokenizers.cutting import Component, steps
from databundle.tokenizers.huggingface import BYTE_LETTERS, HuggingFaceModel

_DIGITS = {"type": "Digits", "individual_digits": True}
_UTF8_BYTES = (*range(0xC0), *range(0xC2, 0xF5))  # gigatoken does without the others, as GPT-NeoX's vocabulary does.


def lacking_bytes(model: HuggingFaceModel) -> list[int]:
    """The bytes of UTF-8 that a byte-level vocabulary has no token for."""
    if not any(step.get("type") == "ByteLevel" for step in steps(model.outline.get("pre_tokenizer"))):
        return []
    return [byte for byte in _UTF8_BYTES if model.token_to_id(BYTE_LETTERS[byte]) is None]


def with_bytes(source: str, lacking: list[int], first_id: int) -> str:
    """The definition with made-up ids for some bytes. Text that holds one of them must not be encoded with it."""
    if not lacking:
        return source
    definition = json.loads(source)
    definition["model"]["vocab"] |= {BYTE_LETTERS[byte]: number for number, byte in enumerate(lacking, first_id)}
    return json.dumps(definition)


def after_digits(pre_tokenizer: Component | None) -> Component | None:
    """The step that remains if the first sets each digit apart, as in SmolLM2. `digits_apart` then does that."""
    match steps(pre_tokenizer):
        case [first, {"type": "ByteLevel", "add_prefix_space": False} as second] if first == _DIGITS:
            return second
    return None


def has_digit(text: str) -> bool:
    return any(unicodedata.category(character)[0] == "N" for character in text)


@cache
def _wide_digits() -> tuple[Finder, Table]:
    points = np.concatenate([np.arange(0x80, 0xD800), np.arange(0xE000, 0x20000)]).astype("<u4")
    numeric = filter(str.isnumeric, str(points.data, "utf-32-le"))
    table = np.zeros(CODE_POINTS, bool)
    table[[ord(character) for character in numeric if has_digit(character)]] = True
    return Finder(table), table


def digits_apart(texts: Ragged) -> tuple[Ragged, Indexes]:
    """The texts in pieces, each digit being one, and the first piece of each text (then their number)."""
    edges = np.zeros(len(texts.values) + 1, bool)
    digits = texts.values - np.uint8(ord("0")) < 10
    edges[:-1] = digits
    edges[1:] |= digits
    finder, table = _wide_digits()
    positions, points = finder.find(texts.values).within(table)
    edges[positions] = edges[positions + 2 + (points >= 0x800) + (points >= 0x10000)] = True
    edges[texts.offsets] = True
    offsets = np.flatnonzero(edges)
    return Ragged(texts.values, offsets), np.searchsorted(offsets, texts.offsets)
