"""Reads the vocabulary that a run keeps for a key."""

import json

from databundle.base import storage
from databundle.store.manifest import Key, Places
from databundle.tokenizers import Tokenizer, TokenVocabulary
from databundle.vocab.vocabulary import Vocabulary


def stored_vocabulary(places: Places, described: Key) -> Vocabulary | None:
    if not described["vocabulary_file"]:
        return None
    stored = storage.read(places.sidecar(described["vocabulary_file"])).decode()
    if described["tokenizer"] is None:
        return Vocabulary.from_state(json.loads(stored))
    special = described["special_ids"]
    return TokenVocabulary(Tokenizer.from_json(stored), special.get("eod"), special.get("pad"))
