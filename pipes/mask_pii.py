"""Emails and public IP addresses become fixed stand-ins."""

import copy
import re
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from ipaddress import ip_address, ip_network
from typing import Any

import numpy as np

from databundle.arrays.batch import Batch
from databundle.arrays.cells import evened
from databundle.arrays.conversations import holds_conversations
from databundle.arrays.ids import Offsets
from databundle.arrays.ragged import Mask, Ragged, shaped_like, texts_of
from databundle.pipes.pipe import Pipe, add_step
from databundle.pipes.turn_texts import edit_conversations
from databundle.recipe.steps import Stage
from databundle.tables.bundle import DataBundle
from databundle.tables.refusals import checked_name

EMAILS = "emails masked"
ADDRESSES = "IP addresses masked"

_RULES = 1  # Raise it with any change to what is masked, so that no run mixes the two.
# All are reserved for examples.
_STAND_INS = {"email": b"email@example.com", "ipv4": b"192.0.2.1", "ipv6": b"2001:db8::1"}
# Every repeat is bounded, which keeps the time linear. No match or look-around crosses a space or a control.
_CANDIDATE = re.compile(
    rb"""\b(?:
        (?P<email> \w[\w%+-]{0,63}+ (?:\.[\w%+-]{1,64}+){0,7}+
            @ (?:[a-z\d][a-z\d-]{0,62}+\.){1,8} (?:xn--[a-z\d-]{1,59}|[a-z]{2,24}) \b )
      | (?P<ipv4> (?<!\w\.) \d{1,3}+ (?:\.\d{1,3}+){3} (?!\.?\w) )
      | (?P<ipv6> (?=[23]) (?<!::) (?<!:H:) (?<!:HH:) (?<!:HHH:) (?<!\bHHHH:)   # Not the rest of a longer one,
            H{4} (?= (?::H{1,4}+){0,6}+:: | (?::H{1,4}+){6} )                   # nor a year and a time,
            (?: (?:::?H{1,4}+){2,7}+ (?:::|(?:\.\d{1,3}){3})? | :H{1,4}:: )     # nor the slice [2000::2].
            (?!\w|:H{1,4}:) )
    )""".replace(b"H", rb"[\da-f]"),
    re.VERBOSE | re.IGNORECASE,
)
# For RE2, which cannot look around. Every candidate holds a match of it.
_SCREEN = r"[\w%+-]@[[:alnum:]-]+\.[[:alnum:]]|\d\.\d{1,3}\.\d{1,3}\.\d|[23][[:xdigit:]]{3}:[[:xdigit:]:]+:"
_SCREENED_BYTES = 256
# None of these is a top-level domain.
_FILE_TYPES = frozenset(b"avif bmp css gif htm html ico jpeg jpg js json mjs pdf png svg tgz tif tiff txt webp".split())
# Python's `is_global` differs between its releases.
_NOT_PUBLIC = [
    ip_network(network)
    for network in (
        "0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12", "192.0.0.0/24",
        "192.0.2.0/24", "192.168.0.0/16", "198.18.0.0/15", "198.51.100.0/24", "203.0.113.0/24", "224.0.0.0/3",
        "2001:db8::/32", "3fff::/20",
    )
]  # fmt: skip


class MaskPII(Pipe, Stage):
    """Replaces emails and public IP addresses in text, or in each text of a list, and counts them."""

    _screens = True

    def __init__(self, field_name: str = "text") -> None:
        self.field_name = checked_name(field_name)
        self.reads = self.writes = (field_name,)

    def process(self, data_bundle: DataBundle) -> DataBundle:
        return add_step(data_bundle, self.field_name, self)

    def __call__(self, batch: Batch) -> Batch:
        if holds_conversations(batch.column(self.field_name)):
            return edit_conversations(batch, self.field_name, self.field_name, self)
        column = evened(batch.column(self.field_name), lambda cell: isinstance(cell, str))
        strings, documents = texts_of(column, self.field_name)
        texts = Ragged.of_arrow(strings)
        parts = Ragged(texts.values, _borders(texts)) if self._screens else texts
        everywhere = np.ones(len(parts), bool)
        masked, counts = _masked(parts, parts.search(_SCREEN, everywhere) if self._screens else everywhere)
        if not counts:
            return batch
        for what, count in counts.items():
            batch = batch.counted(what, count, self.field_name)
        strings = Ragged(masked.values, masked.offsets[np.searchsorted(parts.offsets, texts.offsets)]).strings()
        return batch.with_field(self.field_name, shaped_like(column, strings, documents))

    def describe(self) -> Mapping[str, Any]:
        return {"pipe": "MaskPII", "arguments": {"field_name": self.field_name}, "rules": _RULES}

    def plain(self) -> Stage:
        plain = copy.copy(self)
        plain._screens = False
        return plain

    def __repr__(self) -> str:
        return f"MaskPII({self.field_name!r})"


def _borders(texts: Ragged) -> Offsets:
    """Those of the texts, and a space or control in each block that has one, so that Python sees only short parts."""
    blocks = texts.values[: len(texts.values) // _SCREENED_BYTES * _SCREENED_BYTES].reshape(-1, _SCREENED_BYTES)
    lowest = np.arange(len(blocks)) * _SCREENED_BYTES + blocks.argmin(axis=1)
    return np.sort(np.concatenate([texts.offsets, lowest[texts.values[lowest] <= ord(" ")]]), kind="stable")


def _masked(parts: Ragged, among: Mask) -> tuple[Ragged, Counter[str]]:
    """The parts with their stand-ins, if any is counted."""
    source, result, done = parts.values.data, bytearray(), 0
    growth, counts = np.zeros_like(parts.offsets), Counter[str]()
    for part in np.flatnonzero(among).tolist():
        start, stop = parts.offsets[part : part + 2].tolist()
        for match in _CANDIDATE.finditer(source[start:stop]):
            if stand_in := _stand_in(str(match.lastgroup), match[0]):
                result += source[done : start + match.start()]
                result += stand_in
                done = start + match.end()
                growth[part + 1] += len(stand_in) - len(match[0])
                counts[EMAILS if match.lastgroup == "email" else ADDRESSES] += 1
    if not counts:
        return parts, counts
    result += source[done:]
    return Ragged(np.frombuffer(result, np.uint8), parts.offsets + np.cumsum(growth)), counts


@lru_cache(4096)
def _stand_in(kind: str, found: bytes) -> bytes | None:
    if kind == "email":
        stays = found == _STAND_INS[kind] or found.rpartition(b".")[2].lower() in _FILE_TYPES
        return None if stays else _STAND_INS[kind]
    try:
        address = ip_address(found.decode())
    except ValueError:
        return None
    return None if any(address in network for network in _NOT_PUBLIC) else _STAND_INS[kind]
