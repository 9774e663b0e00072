"""What a finished run says about itself, and where its files are. docs/formats.md explains each entry."""

import json
import os
import posixpath
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from typing import Annotated, Any, NamedTuple, NotRequired, TypedDict

from databundle.arrays.ids import Ids
from databundle.base import storage
from databundle.base.addresses import is_remote, redact
from databundle.base.errors import InputError, UsageError
from databundle.base.storage import FileRecord
from databundle.store.dropped import Loss
from databundle.store.left_out import LeftOutFiles
from databundle.store.shapes import misfits

FORMAT = "databundle-manifest"
VERSION = 1
GROWN_VERSION = 2  # A release that knows no growth would write such a run afresh to mend it.
_RUN_VERSION = 2
USUAL_FORMAT = "megatron"  # Of a run that names none.
KEYS_FOLDER = "keys"
TEXT, VALUES = "text", "values"

_LIBRARIES = ("databundle", "tokenizers", "gigatoken", "ftfy", "pyarrow", "numpy")
_DTYPES = {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}


class Key(TypedDict):
    """One field of ids, and the vocabulary behind it."""

    field: str
    level: str  # The last word of its file names: "document", or "sentence" as Megatron has it.
    dtype: str
    tokenizer: str | None
    fingerprint: str | None
    vocabulary_file: str | None
    vocab_size: int | None
    padded_vocab_size: int | None
    special_ids: dict[str, int | None]
    follows: NotRequired[str]  # The field of ids that it has a value for each token of.
    masked: NotRequired[int]  # It is stored as a mask: 0 where the field has this value, and 1 elsewhere.
    holds: NotRequired[str]  # In place of ids: TEXT, as its bytes, or any VALUES.
    train_on: NotRequired[str]  # Its documents are conversations, and this is what their labels keep.


class Column(Key):
    """Of a file of rows."""

    name: str


def as_stored(key: Key, values: Ids) -> Ids:
    return (values != key["masked"]).view("uint8") if "masked" in key else values


class _Packing(TypedDict):
    method: str
    seq_length: int
    field: str
    pad_id: int


class _Arrangement(TypedDict):
    hands: int | None
    side: int | None
    shuffle_seed: int | None
    packing: _Packing | None
    shard_size: int | None


class _Input(TypedDict):
    size: int
    fingerprint: str | None
    growth: NotRequired[int]  # From 1, for a file that was added to a finished run.


class _Step(TypedDict):
    pipe: str
    arguments: NotRequired[dict[str, Any]]  # A user's function has none.


class Reading(TypedDict):
    """One pass over some input, which feeds one split or several. The annotations name what every version stores."""

    splits: dict[str, Annotated[dict[str, Any], _Arrangement]]
    inputs: dict[str, Annotated[dict[str, Any], _Input]]
    load: dict[str, Any] | None
    pipes: list[Annotated[dict[str, Any], _Step]]
    steps: NotRequired[dict[str, list[Annotated[dict[str, Any], _Step]]]]  # Where the entries above cannot say it all.


class Run(TypedDict):
    """All that decides the output. Two runs with equal descriptions and `repeatable` write the same bytes."""

    repeatable: bool
    run_id: str | None
    keys: dict[str, Key]
    readings: list[Reading]
    contents: NotRequired[str]  # A hash of the data that was held in memory.
    format: NotRequired[str]
    columns: NotRequired[list[Column]]  # The first is the only key.


class KeyCounts(TypedDict):
    """records_read = written + the sum of dropped."""

    records_read: int
    written: int
    dropped: dict[str, int]
    other: dict[str, int]


class Promises(TypedDict):
    """What holds for every document of a pair."""

    head_ids: list[int]  # The template's special ids, around every sequence.
    tail_ids: list[int]
    eod_id: int | None
    pad_id: int | None
    pad_side: str | None
    packed_length: int | None


NO_PROMISES = Promises(head_ids=[], tail_ids=[], eod_id=None, pad_id=None, pad_side=None, packed_length=None)


class _Files(TypedDict):
    bin: NotRequired[FileRecord]
    idx: NotRequired[FileRecord]
    files: NotRequired[dict[str, FileRecord]]  # By extension, in place of those two; the ids come first.


class Pair(_Files):
    name: str
    split: str
    key: str
    documents: int
    sequences: int
    tokens: int
    padding: int  # The tokens that packing added.
    text_bytes: int
    promises: Promises
    provenance: FileRecord


def file_entries(records: Mapping[str, FileRecord]) -> _Files:
    """The entries of a Pair for its files, which are given by extension."""
    if list(records) == [".bin", ".idx"]:
        return {"bin": records[".bin"], "idx": records[".idx"]}
    return {"files": dict(records)}


def file_records(pair: Pair) -> dict[str, FileRecord]:
    """By extension, with the file of ids first."""
    return pair.get("files") or {".bin": pair["bin"], ".idx": pair["idx"]}


class Growth(TypedDict):
    """One addition of files to a finished run."""

    command: list[str] | None
    libraries: dict[str, str]
    pairs: list[str]


class Manifest(TypedDict):
    format: str
    version: int
    run_version: NotRequired[int]  # Of the way that `run` is described. Absent, it is 1.
    command: list[str] | None
    libraries: dict[str, str]
    run: Run
    counts: dict[str, KeyCounts]
    pairs: list[Pair]
    sidecars: dict[str, FileRecord]  # By their names in the .meta folder.
    left_out: NotRequired[LeftOutFiles]
    dropped: NotRequired[dict[str, Loss]]  # By reason, in the order of the steps.
    stored_keys: NotRequired[dict[str, FileRecord]]  # Of deduplication, by their paths in the .meta folder.
    growths: NotRequired[list[Growth]]


def losses_of(manifest: Manifest) -> dict[str, Loss]:
    """A release that kept no list has only counted them."""
    if "dropped" in manifest:
        return manifest["dropped"]
    counted = dropped_records(manifest["counts"])
    return {reason: {"listed": 0, "text_bytes": 0, "tokens": 0, "unlisted": n} for reason, n in counted.items()}


def dropped_records(counts: Mapping[str, KeyCounts]) -> Counter[str]:
    """By reason. A record is dropped from all the keys or from none."""
    counted: Counter[str] = Counter()
    for each in counts.values():
        counted |= Counter(each["dropped"])
    return counted


class Places(NamedTuple):
    """Where the files of a prefix are."""

    prefix: str

    @property
    def stem(self) -> str:
        return posixpath.basename(self.prefix)

    @property
    def meta(self) -> str:
        return f"{self.prefix}.meta"

    @property
    def manifest(self) -> str:
        return f"{self.meta}/manifest.json"

    def pair(self, name: str) -> str:
        # A manifest is data: a name in it never leads out of the folder.
        folder, file = posixpath.split(name)
        own = folder.startswith(self.stem + "_") and "/" not in folder
        return posixpath.join(posixpath.dirname(self.prefix), folder if own else "", file)

    def sidecar(self, name: str) -> str:
        return f"{self.meta}/{posixpath.basename(name)}"

    def stored_key(self, name: str) -> str:
        return f"{self.meta}/{KEYS_FOLDER}/{posixpath.basename(name)}"

    def provenance(self, pair_name: str) -> str:
        return f"{self.meta}/provenance/{posixpath.basename(pair_name)}.parquet"

    def recorded_shards(self) -> list[str]:
        """The names, without any folder, of those that have their provenance here."""
        files = storage.names_in(f"{self.meta}/provenance")
        return [file.removesuffix(".parquet") for file in files if file.endswith(".parquet")]

    def files_of(self, pair: Pair) -> dict[str, FileRecord]:
        files = {self.pair(pair["name"] + ending): record for ending, record in reversed(file_records(pair).items())}
        return files | {self.provenance(pair["name"]): pair["provenance"]}

    def files(self, manifest: Manifest) -> dict[str, FileRecord]:
        files = {address: record for pair in manifest["pairs"] for address, record in self.files_of(pair).items()}
        return files | self.files_beside(manifest)

    def files_beside(self, manifest: Manifest) -> dict[str, FileRecord]:
        """Those that belong to no pair."""
        keys = {self.stored_key(name): record for name, record in manifest.get("stored_keys", {}).items()}
        return {self.sidecar(name): record for name, record in manifest["sidecars"].items()} | keys


def output_places(prefix: str | os.PathLike[str]) -> Places:
    text = os.fspath(prefix)
    only_a_bucket = is_remote(text) and "/" not in text.partition("://")[2]
    if only_a_bucket or text.rpartition("/")[2] in ("", ".", ".."):
        example = redact(text.rstrip("/") or ".") + "/corpus"
        raise UsageError(f"The output prefix must end in the start of a file name, such as {example}.")
    return Places(storage.absolute(text))


def new_manifest(run: Run, counts: dict[str, KeyCounts], pairs: list[Pair], command: Sequence[str] | None) -> Manifest:
    installed = {name: next(iter(metadata.distributions(name=name)), None) for name in _LIBRARIES}
    return {
        "format": FORMAT,
        "version": VERSION,
        "run_version": _RUN_VERSION,
        "command": None if command is None else [redact(word) for word in command],
        "libraries": {name: found.version for name, found in installed.items() if found},
        "run": run,
        "counts": counts,
        "pairs": pairs,
        "sidecars": {},
    }


def to_json(value: object) -> bytes:
    return json.dumps(value, indent=1).encode() + b"\n"


def read_manifest(places: Places) -> Manifest | None:
    if not storage.exists(places.manifest):
        return None
    data = storage.read(places.manifest)
    try:
        manifest: Manifest = json.loads(data)
    except (ValueError, RecursionError):
        raise damaged(places, "it is not JSON") from None
    ours = isinstance(manifest, dict) and manifest.get("format") == FORMAT
    if ours and isinstance(version := manifest.get("version"), int) and version > GROWN_VERSION:
        name = redact(places.manifest)
        raise InputError(f"{name} has version {version}, from a newer databundle. Upgrade to read it.")
    if problem := next(misfits(manifest, Manifest), None) or next(_contradictions(manifest), None):
        raise damaged(places, problem)
    return manifest


def damaged(places: Places, problem: str) -> InputError:
    remedy = "Copy it again, or write the run again with --overwrite."
    return InputError(f"{redact(places.manifest)} is damaged: {problem}. {remedy}")


def _contradictions(manifest: Manifest) -> Iterator[str]:
    keys = manifest["run"]["keys"]
    if manifest["format"] != FORMAT:
        yield f"its format is not {FORMAT}"
    if not manifest["pairs"]:
        yield "it lists no pairs"
    for number, pair in enumerate(manifest["pairs"]):
        if not pair.get("files"):
            yield from (f"pairs[{number}].{name} is missing" for name in ("bin", "idx") if name not in pair)
    if manifest["run"].get("format") in ("parquet", "jsonl") and not manifest["run"].get("columns"):
        yield "run.columns is missing"
    if not keys.keys() == manifest["counts"].keys() == {pair["key"] for pair in manifest["pairs"]}:
        yield "run.keys, counts and pairs do not have the same keys"
    for described in [*keys.values(), *manifest["run"].get("columns", ())]:
        if described["dtype"] not in _DTYPES:
            yield f"{described['dtype']!r} is no type for ids"
        if (file := described["vocabulary_file"]) and file not in manifest["sidecars"]:
            yield f"sidecars lacks {file!r}"
