"""Derives the code points around which the fast path and tokenizers differ, by running both on all of them.

The libraries follow different versions of Unicode, in what counts as a letter, digit or space, and in NFC.
A real vocabulary hides most such differences, so the probes use one whose ids show every split.
"""

import contextlib
import hashlib
import json
import os
import unicodedata
from collections.abc import Sequence
from importlib.metadata import version
from itertools import groupby, product
from typing import NamedTuple

import numpy as np

from databundle.arrays.ragged import Ragged
from databundle.base.settings import cache_folder
from databundle.tokenizers.characters import CODE_POINTS, Table, in_nfc, unsettled_table
from databundle.tokenizers.conversion import definition_of
from databundle.tokenizers.cutting import Component
from databundle.tokenizers.giga import Gigatoken
from databundle.tokenizers.huggingface import BYTE_LETTERS, HuggingFaceModel

_VERSION = 2
_NEIGHBOURS = b"aA1!' "
_CLASS_PROBE = "aa'{0}aa{0}aa{0}AA{0}11{0}!!{0}'s  {0}  !"
_NFC_PROBE = "e\u0301{0}\u0323 e\u0345{0}\u0334"
_UNIFORM = ("Lo", "Co")  # Nine tenths of all characters. A run of them splits wherever one is of another class.
_RUN = 64
_PROBED = (range(0x40000), range(0xE0000, 0xE1000))  # The other planes are empty or private, and always routed.


class Rule(NamedTuple):
    routed: Table  # Text near these goes to tokenizers.
    unsettled: Table  # NFC may change text near these.


def routing_rule(pre_tokenizer: Component, nfc: bool) -> Rule:
    """Derived once for each pre-tokenizer and each release of the libraries, and then read from the cache."""
    releases = [version(library) for library in ("gigatoken", "tokenizers")]
    key = [_VERSION, releases, unicodedata.unidata_version, pre_tokenizer, nfc]
    name = f"routing-{hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]}.npz"
    with contextlib.suppress(Exception), np.load(cache_folder() / name) as stored:  # Zip checks its own CRC.
        return Rule(stored["routed"], stored["unsettled"])
    rule = derive(pre_tokenizer, nfc)
    with contextlib.suppress(OSError):  # Without a cache it is only slower.
        unfinished = cache_folder() / f"{os.getpid()}-{name}"
        np.savez_compressed(unfinished, routed=rule.routed, unsettled=rule.unsettled)
        unfinished.replace(cache_folder() / name)
    return rule


def derive(pre_tokenizer: Component, nfc: bool) -> Rule:
    model = HuggingFaceModel(_revealing_definition(pre_tokenizer, nfc))
    fast = Gigatoken(model, normalized=True)

    def differing(owners: Sequence[str], probes: Sequence[str]) -> list[str]:
        found: list[str] = []
        for start in range(0, len(probes), 2048):
            texts = Ragged.of_texts(probes[start : start + 2048])
            rows = fast.encode(in_nfc(texts) if nfc else texts).differing(model.encode(texts, True))
            found += [owners[start + row] for row in rows]
        return found

    # Whatever this Python's Unicode does not know is routed unseen. That costs little, as it is rare in text.
    characters = (chr(point) for points in _PROBED for point in points)
    assigned = [character for character in characters if unicodedata.category(character) not in ("Cn", "Cs")]
    unsettled = unsettled_table(assigned) if nfc else np.zeros(CODE_POINTS, bool)
    alone, runs = [], []
    for category, group in groupby(assigned, lambda c: "" if unsettled[ord(c)] else unicodedata.category(c)):
        members = "".join(group)
        if category in _UNIFORM:
            runs += [members[start : start + _RUN] for start in range(0, len(members), _RUN)]
        else:
            alone.append(members)
    suspects = "".join(alone + differing(runs, [run + _CLASS_PROBE.format(run[0]) for run in runs]))
    probes = [(_CLASS_PROBE + _NFC_PROBE * int(unsettled[ord(c)])).format(c) for c in suspects]
    routed = set(differing(suspects, probes))
    if nfc:
        parts = [unicodedata.normalize("NFD", c) for c in assigned if unicodedata.decomposition(c)]
        parts = [text for text in parts if len(text) > 1 and routed.isdisjoint(text)]
        routed.update(differing([text[-1] for text in parts], parts))
    table = np.ones(CODE_POINTS, bool)
    table[[ord(character) for character in assigned if character not in routed]] = False
    return Rule(table, unsettled)


def _revealing_definition(pre_tokenizer: Component, nfc: bool) -> str:
    """A vocabulary that merges the edges of two neighbouring characters, unless a split lies between them."""
    others = [byte for byte in range(0x80) if byte not in _NEIGHBOURS]
    firsts, lasts = [*others, *range(0xC2, 0xF5)], [*others, *range(0x80, 0xC0)]
    pairs = [
        *product(_NEIGHBOURS, firsts),
        *product(lasts, _NEIGHBOURS),
        *product(range(0x80, 0xC0), range(0xC2, 0xF5)),
    ]
    merges = [[BYTE_LETTERS[left], BYTE_LETTERS[right]] for left, right in pairs]
    vocab = {token: number for number, token in enumerate([*BYTE_LETTERS.values(), *map("".join, merges)])}
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    return definition_of(model, pre_tokenizer=pre_tokenizer, normalizer={"type": "NFC"} if nfc else None)
