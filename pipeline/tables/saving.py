"""A bundle as a folder: `bundle.json`, and a subfolder of Arrow streams. Nothing in it is pickled.

Each save fills a new subfolder and then replaces `bundle.json`, so a reader finds the old bundle or the new one, whole.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from databundle.arrays.batch import BadRecord, Batch
from databundle.arrays.boxing import Shelf
from databundle.arrays.cells import has_boxes, to_cells, to_column
from databundle.base.errors import DataBundleError, InputError, UnavailableError, UsageError
from databundle.recipe import reading
from databundle.recipe.partition import InputFile, Origin, hold
from databundle.recipe.recipe import Recipe
from databundle.tables.collator import Collator
from databundle.tables.stored_schema import decode_schema, encode_schema
from databundle.tokenizers import TokenVocabulary
from databundle.vocab.vocabulary import Vocabulary

_FORMAT = "databundle"
_VERSION = 1
_INDEX = "bundle.json"
_DATA_FOLDER = re.compile("data-[0-9a-f]{32}")

Splits = Mapping[str, tuple[Recipe, Collator]]


class _NotSavedError(InputError, FileNotFoundError):
    pass


def save(path: str | os.PathLike[str], splits: Splits, vocabs: Mapping[str, Vocabulary]) -> None:
    folder = Path(path).expanduser()
    if folder.is_file():
        raise UsageError(f"{folder} is a file, and a bundle is saved as a folder. Choose another name.")
    previous = _read_index(folder)["data"] if (folder / _INDEX).exists() else None
    collators = {name: collator.to_state() for name, (_, collator) in splits.items()}
    data, is_new = folder / f"data-{uuid.uuid4().hex}", not folder.exists()
    try:
        data.mkdir(parents=True)
        index = {
            "format": _FORMAT,
            "version": _VERSION,
            "data": data.name,
            "vocabs": [_write_vocab(data / f"vocab-{n}.json", *entry) for n, entry in enumerate(vocabs.items())],
            "splits": [
                {"name": name, "collator": collators[name], **_write_split(data, number, name, recipe)}
                for number, (name, (recipe, _)) in enumerate(splits.items())
            ],
        }
        _write_text(data / _INDEX, json.dumps(index))
        os.replace(data / _INDEX, folder / _INDEX)
    except BaseException as error:
        shutil.rmtree(data, ignore_errors=True)
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()
        if isinstance(error, OSError) and not isinstance(error, DataBundleError):
            raise UnavailableError(f"Cannot save in {folder}: {error}. What was there is unchanged.") from error
        raise
    if previous:
        shutil.rmtree(folder / previous, ignore_errors=True)  # Whoever has its files mapped can go on reading them.


@contextlib.contextmanager
def _durable(path: Path) -> Iterator[IO[bytes]]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _write_text(path: Path, text: str) -> None:
    with _durable(path) as file:
        file.write(text.encode())


def _write_vocab(path: Path, field_name: str, vocab: Vocabulary) -> dict[str, Any]:
    _write_text(path, json.dumps(vocab.to_state()))
    return {"field": field_name, "kind": "tokenizer" if hasattr(vocab, "tokenizer") else "words"}


def _write_split(data: Path, number: int, split: str, recipe: Recipe) -> dict[str, Any]:
    writers: dict[bytes, tuple[int, Any]] = {}  # An Arrow file has one schema, and batches may differ in theirs.
    names: dict[str, None] = {}
    entries = []
    with contextlib.ExitStack() as stack:
        for batch in reading.batches(recipe):
            _refuse_objects(batch, split)
            if (schema := batch.rows.schema.serialize().to_pybytes()) not in writers:
                file = stack.enter_context(_durable(data / f"{number}-{len(writers)}.arrow"))
                writers[schema] = len(writers), stack.enter_context(pa.ipc.new_stream(file, batch.rows.schema))
            file_number, writer = writers[schema]
            writer.write_batch(batch.rows)
            names |= dict.fromkeys(batch.fields if len(batch) else ())
            counts = [[*key, count] for key, count in batch.counts.items()]
            entries.append(
                {
                    "file": file_number,
                    "rows": len(batch),
                    "counts": counts,
                    "bad": [record.to_json() for record in batch.bad],
                }
            )
    return {
        "fields": list(names or recipe.fields()),
        "marks": encode_schema(recipe.schema),
        "shard_size": recipe.shard_size,
        "inputs": [[file.name, file.size, file.fingerprint] for file in recipe.origin.files],
        "max_errors": recipe.origin.max_errors,
        "applied": recipe.history(),
        "batches": entries,
    }


def _refuse_objects(batch: Batch, split: str) -> None:
    for name in batch.fields:
        if has_boxes(batch[name].type):
            to_column(to_cells(batch[name]), shelf := Shelf())
            if shelf.objects:
                raise InputError(
                    f"The field {name!r} of {split!r} holds an object of type {type(shelf.objects[0]).__name__}, which "
                    "cannot be saved, as nothing is pickled. Turn it into plain data with apply_field, or delete it."
                )


def _read_index(folder: Path) -> dict[str, Any]:
    path = folder / _INDEX
    if not path.is_file():
        raise _NotSavedError(
            f"{folder} is not a folder with a {_INDEX}. Give one that save() wrote; fastNLP's pickles are not read."
        )
    try:
        index: dict[str, Any] = json.loads(path.read_bytes())
        is_newer = index["format"] == _FORMAT and index["version"] > _VERSION
        is_ours = index["format"] == _FORMAT and (is_newer or _DATA_FOLDER.fullmatch(index["data"]))
    except (ValueError, KeyError, TypeError):
        is_ours = False
    if not is_ours:
        raise InputError(f"{path} is damaged, or save() did not write it. Remove it, or use another folder.")
    if is_newer:
        raise InputError(
            f"{path} has format version {index['version']}, and this reads up to {_VERSION}. Upgrade databundle."
        )
    return index


def load(path: str | os.PathLike[str]) -> tuple[Splits, dict[str, Vocabulary]]:
    folder = Path(path).expanduser()
    index = _read_index(folder)
    data = folder / index["data"]
    try:
        splits = {
            split["name"]: (_read_split(data, number, split), Collator.from_state(split["collator"]))
            for number, split in enumerate(index["splits"])
        }
        vocabs = {each["field"]: _read_vocab(data / f"vocab-{n}.json", each) for n, each in enumerate(index["vocabs"])}
    except DataBundleError:
        raise
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
        raise InputError(f"The bundle in {folder} is damaged: {error}. Copy or save it again.") from error
    return splits, vocabs


def _read_vocab(path: Path, entry: Mapping[str, Any]) -> Vocabulary:
    state = json.loads(path.read_bytes())
    if entry["kind"] == "words":
        return Vocabulary.from_state(state)
    return TokenVocabulary.from_state(state)


def _read_split(data: Path, number: int, split: Mapping[str, Any]) -> Recipe:
    readers: dict[Path, Iterator[pa.RecordBatch]] = {}
    batches = []
    for entry in split["batches"]:
        if (path := data / f"{number}-{entry['file']:d}.arrow") not in readers:
            with pa.memory_map(str(path)) as file:
                readers[path] = iter(pa.ipc.open_stream(file.read_buffer()))
        rows = next(readers[path], None)
        if rows is None or rows.num_rows != entry["rows"]:
            raise ValueError(f"{path.name} lacks rows")
        rows.validate()
        counts = Counter({(field_name, what): count for field_name, what, count in entry["counts"]})
        batches.append(Batch(rows, counts, tuple(map(BadRecord.from_json, entry["bad"]))))
    files, applied = tuple(InputFile(*file) for file in split["inputs"]), tuple(split["applied"])
    origin = Origin(files, max_errors=split["max_errors"], applied=applied, shard_size=split["shard_size"])
    return Recipe(hold(batches), decode_schema(split["fields"], split["marks"], applied), origin)
