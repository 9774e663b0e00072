"""Finds the pairs, and the manifest if there is one, behind what a user gives as PREFIX."""

import os
import posixpath
import re
from collections.abc import Iterator, Sized
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from databundle.arrays.labels import LABELS
from databundle.base import storage
from databundle.base.addresses import redact
from databundle.base.errors import InputError, UsageError
from databundle.base.storage import FileRecord
from databundle.formats.catalog import WRITERS, writer_of
from databundle.formats.megatron import MEGATRON
from databundle.formats.megatron_reader import IndexedDataset, pair_address
from databundle.formats.row_reader import RowShard
from databundle.formats.shard import Shard
from databundle.formats.writer import Writer
from databundle.store.conversations import label_keys, label_pairs, needs_labels
from databundle.store.finding import find_run
from databundle.store.manifest import Key, Manifest, Pair, Places, file_records
from databundle.store.provenance import read_provenance
from databundle.store.vocabularies import stored_vocabulary
from databundle.tokenizers import Tokenizer, TokenVocabulary, load_tokenizer
from databundle.vocab.vocabulary import Vocabulary

Prefix = str | os.PathLike[str]

_SPLITS = "train|valid|validation|dev|test"
_SPLIT = re.compile(rf"_({_SPLITS})(_\d+)?_[^_]+_[^_]+$")
_ENDING = re.compile(r"_(?P<key>[^_]+)_(document|sentence)$")


@dataclass(frozen=True)
class StoredPair:
    address: str
    record: Pair | None = None  # None, like the next, for a pair with no manifest.
    provenance_file: str | None = None
    writer: Writer = MEGATRON
    dtype: str | None = None

    @property
    def name(self) -> str:
        return posixpath.basename(self.address)

    @property
    def split(self) -> str:
        if self.record:
            return self.record["split"]
        return named[1] if (named := _SPLIT.search(self.name)) else "train"

    @property
    def key(self) -> str:
        if self.record:
            return self.record["key"]
        ending = _ENDING.search(self.name)
        return ending["key"] if ending else "text"

    @property
    def level(self) -> str:
        return "sentence" if self.name.endswith("_sentence") else "document"

    @cached_property
    def dataset(self) -> Shard:
        if self.record and self.provenance_file:
            return self.writer.read(self.address, np.dtype(self.dtype), self.record, self.provenance_file)
        return IndexedDataset(self.address)

    @property
    def indexed(self) -> IndexedDataset:
        """For what works on Megatron's pairs alone."""
        if not isinstance(self.dataset, IndexedDataset):
            raise UsageError(
                f"{redact(self.address)} has the format {self.writer.name}. This needs Megatron's pairs: "
                "write the run without --output-format."
            )
        return self.dataset

    @property
    def num_sequences(self) -> int:
        if isinstance(self.dataset, Sized):
            return len(self.dataset)
        return self.record["sequences"] if self.record else self.dataset.num_documents

    @property
    def files(self) -> dict[str, FileRecord]:
        """What the manifest says of each, with the file of ids first."""
        records = file_records(self.record) if self.record else {}
        return {self.address + posixpath.basename(extension): record for extension, record in records.items()}

    def check_structure(self) -> None:
        self.writer.check(self.dataset)

    def provenance(self, document: int | None = None) -> Iterator[pa.RecordBatch]:
        return read_provenance(self.provenance_file, document) if self.provenance_file else iter(())


@dataclass(frozen=True)
class StoredRun:
    places: Places
    manifest: Manifest | None
    pairs: list[StoredPair]

    @classmethod
    def open(cls, prefix: Prefix) -> "StoredRun":
        address = pair_address(prefix).rstrip("/").removesuffix(".meta")
        extensions = [each for writer in WRITERS.values() for each in writer.extensions if address.endswith(each)]
        if run := cls._find(address) or (extensions and cls._find(address.removesuffix(extensions[0]))):
            return run
        if {"work", "commit.json"} & set(storage.names_in(Places(address).meta)):
            raise InputError(f"The run at {redact(address)} has not finished. Run its command again to carry on.")
        raise InputError(f"There are no shards at {redact(address)}. Give a run's --output-prefix, or a .bin or .idx.")

    @classmethod
    def _find(cls, address: str) -> "StoredRun | None":
        if ours := find_run(address):
            places, manifest, records = ours
            return cls(places, manifest, [_listed_pair(places, manifest, record) for record in records])
        folder, name = posixpath.split(address)
        if storage.exists(address + ".idx") or storage.exists(address + ".bin"):
            return cls(Places(address), None, [StoredPair(address)])
        if storage.exists(f"{address}.meta/commit.json"):
            return None
        stems = {file[:-4] for file in storage.names_in(folder) if file.endswith((".idx", ".bin"))}
        found = sorted(stem for stem in stems if stem.startswith(name + "_") and _ENDING.search(stem))
        # `a` must not claim the pairs of a run named `a_b`.
        own = re.compile(rf"{re.escape(name)}(_({_SPLITS}))?(_\d+)?_[^_]+_[^_]+")
        pairs = [StoredPair(posixpath.join(folder, stem)) for stem in found if own.fullmatch(stem)]
        return cls(Places(address), None, pairs) if pairs else None

    @property
    def is_whole(self) -> bool:
        """Whether these are all the pairs of a run of ours."""
        return self.manifest is not None and len(self.pairs) == len(self.manifest["pairs"])

    def without_labels(self) -> "StoredRun":
        """Without the shards of its conversations' labels, unless nothing else was named."""
        keys = label_keys(self.manifest["run"]).values() if self.manifest else ()
        return replace(self, pairs=[pair for pair in self.pairs if pair.key not in keys] or self.pairs)

    @property
    def needs_labels(self) -> bool:
        return any(needs_labels(self.described(pair.key)) for pair in self.pairs)

    def labels_of(self, pair: StoredPair) -> Shard | None:
        """Of a shard of conversations: their labels, or their mask if the format stores that."""
        if not (self.manifest and pair.record and "train_on" in self.manifest["run"]["keys"][pair.key]):
            return None
        if isinstance(rows := pair.dataset, RowShard):
            has_labels = any(column["name"] == LABELS for column in self.manifest["run"]["columns"])
            return rows.column(LABELS, np.dtype(np.int32)) if has_labels else None
        record = label_pairs(self.manifest).get(pair.record["name"])
        return _listed_pair(self.places, self.manifest, record).dataset if record else None

    def only_key(self) -> str:
        keys = list(dict.fromkeys(pair.key for pair in self.without_labels().pairs))
        if len(keys) > 1:
            raise UsageError(f"This run has the keys {keys}. Name one pair, such as {redact(self.pairs[0].address)}.")
        return keys[0]

    def described(self, key: str) -> Key | None:
        return self.manifest["run"]["keys"][key] if self.manifest else None

    @property
    def holds_text(self) -> bool:
        return "holds" in (self.described(self.pairs[0].key) or {})

    def vocabulary(self, key: str, tokenizer: str | Tokenizer | None = None) -> Vocabulary | None:
        """The one that is stored with the run, unless a tokenizer is given."""
        if tokenizer is not None and self.holds_text:
            raise UsageError(f"{redact(self.places.prefix)} holds text, and no ids. Leave out --tokenizer.")
        if tokenizer is not None:
            return TokenVocabulary(tokenizer if isinstance(tokenizer, Tokenizer) else load_tokenizer(tokenizer))
        if self.holds_text:  # It is read as its bytes.
            return TokenVocabulary(load_tokenizer("byte"))
        described = self.described(key)
        return stored_vocabulary(self.places, described) if described else None


def _listed_pair(places: Places, manifest: Manifest, record: Pair) -> StoredPair:
    name, dtype = record["name"], manifest["run"]["keys"][record["key"]]["dtype"]
    return StoredPair(places.pair(name), record, places.provenance(name), writer_of(manifest), dtype)


def require_one_vocabulary(pairs: list[tuple[StoredRun, StoredPair]], action: str) -> None:
    """Refuse pairs whose ids mean different things, as far as that can be known."""
    seen: dict[str, tuple[object, str]] = {}
    for run, pair in pairs:
        described = run.described(pair.key)
        facts: dict[str, tuple[object, object]] = {"dtypes": (pair.dataset.dtype, pair.dataset.dtype)}
        if described and described["fingerprint"]:
            facts = {"tokenizers": (described["fingerprint"], described["tokenizer"] or "a word vocabulary"), **facts}
        for what, (value, shown) in facts.items():
            description = f"{redact(pair.address)} has {shown}"
            first_value, first = seen.setdefault(what, (value, description))
            if value != first_value:
                raise InputError(f"Cannot {action} different {what}: {first}, but {description}. Tokenize them alike.")
