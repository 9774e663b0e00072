"""Works out from a bundle what is to be written: the keys, the passes over the input, and their description."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import pyarrow as pa
import xxhash

from databundle.arrays.cells import has_boxes
from databundle.arrays.digests import digest
from databundle.arrays.ids import Marks, is_list
from databundle.base.errors import UsageError
from databundle.formats.writer import Writer
from databundle.layout.arrangement import Arrangement
from databundle.recipe.stream import Stream
from databundle.run.parts import Flatten
from databundle.store.manifest import USUAL_FORMAT, Key, Promises, Reading, Run
from databundle.tables.bundle import DataBundle
from databundle.tables.dataset import stream_of
from databundle.tokenizers import TokenVocabulary
from databundle.vocab.vocabulary import Vocabulary

_USUAL_FIELD = "input_ids"
_UNFIT_FOR_A_FILE_NAME = re.compile(r"[/\x00-\x1f]|^$")
_PADDING_MULTIPLE = 128  # The trainers' default for make_vocab_size_divisible_by.


@dataclass(frozen=True)
class Pass:
    """Splits that differ only in their arrangement share one pass over their input."""

    stream: Stream  # Ends in Flatten.
    splits: dict[str, Stream]

    @property
    def is_assembled(self) -> bool:
        """Whether the output holds the ids in another order than they are made in, or in several files."""
        return any(split.arrangement != Arrangement() for split in self.splits.values())


@dataclass(frozen=True)
class Job:
    run: Run
    passes: list[Pass]
    sidecars: dict[str, bytes]
    writer: Writer

    @classmethod
    def of(
        cls,
        bundle: DataBundle,
        fields: str | Sequence[str] | Mapping[str, str] | None,
        run_id: str | None,
        writer: Writer,
    ) -> "Job":
        streams = {name: stream_of(dataset) for name, dataset in bundle.datasets.items()}
        if not streams:
            raise UsageError("The bundle has no splits, so there is nothing to write.")
        keys: dict[str, Key] = {}
        sidecars: dict[str, bytes] = {}
        for name, field in _choose_fields(bundle, streams, fields).items():
            keys[name], stored = _describe_key(field, bundle.vocabs.get(field), next(iter(streams.values())), writer)
            sidecars |= stored
            if _is_split_into_sentences(next(iter(streams.values())), field):
                keys[name]["level"] = "sentence"
        for name in [*streams, *keys]:
            if _UNFIT_FOR_A_FILE_NAME.search(name):
                raise UsageError(f"{name!r} cannot be part of a file name. Rename that split or key.")
        passes: dict[tuple[int, ...], Pass] = {}
        for name, stream in streams.items():
            flatten = Flatten([*keys.values()], [promises_of(stream, key["field"])["eod_id"] for key in keys.values()])
            flattened = replace(stream, stages=(*stream.stages, flatten), arrangement=Arrangement())
            # Without a Split, two names for one dataset are two readings, and each has its own counts.
            shared = (id(stream.partitions), *map(id, stream.stages))
            identity = (len(passes),) if stream.arrangement.side is None else shared
            passes.setdefault(identity, Pass(flattened, {})).splits[name] = stream
        run: Run = {
            "repeatable": run_id is not None or all(map(_has_fingerprint, streams.values())),
            "run_id": run_id,
            "keys": keys,
            "readings": [_describe_reading(each.splits) for each in passes.values()],
        }
        if writer.name != USUAL_FORMAT:
            run["format"] = writer.name
        made_here = [each.stream for each in passes.values() if not each.stream.origin.files]
        if made_here and run_id is None:
            run["contents"] = digest(chunk.read() for s in made_here for p in s.partitions for chunk in p.chunks())
        return cls(json.loads(json.dumps(run)), list(passes.values()), sidecars, writer)

    def check_inputs(self) -> None:
        for each in self.passes:
            each.stream.origin.check_unchanged()

    @property
    def names_splits(self) -> bool:
        return sum(len(each.splits) for each in self.passes) > 1


def promises_of(stream: Stream, field: str) -> Promises:
    marks, packing = stream.marks.get(field, Marks()), stream.arrangement.packing
    pad_id = packing.pad_id if packing else marks.pad
    return {
        "head_ids": list(marks.head),
        "tail_ids": list(marks.tail),
        "eod_id": marks.eod,
        "pad_id": pad_id,
        "pad_side": None if pad_id is None else marks.pad_side,
        "packed_length": packing.seq_length if packing else None,
    }


def _choose_fields(
    bundle: DataBundle, streams: Mapping[str, Stream], asked: str | Sequence[str] | Mapping[str, str] | None
) -> dict[str, str]:
    """Each key, which names a pair, and the field that fills it."""
    first = next(iter(streams.values()))
    if isinstance(asked, Mapping):
        chosen = dict(asked)
    else:
        fields = _fields_of_ids(bundle, first) if asked is None else [asked] if isinstance(asked, str) else list(asked)
        keys = [first.marks.get(name, Marks()).key or ("text" if name == _USUAL_FIELD else name) for name in fields]
        chosen = dict(zip(keys if len(set(keys)) == len(keys) else fields, fields, strict=True))
    if not chosen:
        raise UsageError(f"None of the fields {first.fields()} holds token ids. Apply Tokenize first, or pass fields=.")
    for split, stream in streams.items():
        present = stream.fields()
        if missing := [field for field in chosen.values() if field not in present]:
            raise UsageError(f"The split {split!r} has no field {missing[0]!r}. Its fields are {present}.")
        if (packing := stream.arrangement.packing) and set(chosen.values()) != {packing.field}:
            raise UsageError(f"Of packed rows, only the field {packing.field!r} can be written.")
    return chosen


def _fields_of_ids(bundle: DataBundle, stream: Stream) -> list[str]:
    names = stream.fields()
    if tokenized := [name for name in names if isinstance(bundle.vocabs.get(name), TokenVocabulary)]:
        return tokenized
    candidates = [name for name in names if name in bundle.vocabs or name in stream.marks or name == _USUAL_FIELD]
    kinds = {name: _type_of(stream, name) for name in candidates}
    return [name for name, kind in kinds.items() if kind is None or is_list(kind) or has_boxes(kind)]


def _type_of(stream: Stream, field: str) -> pa.DataType | None:
    first = replace(stream, arrangement=Arrangement()).peek()
    return first[field].type if first is not None and field in first else None


def undescribed_key(field: str, dtype: str) -> Key:
    return {
        "field": field,
        "level": "document",
        "dtype": dtype,
        "tokenizer": None,
        "fingerprint": None,
        "vocabulary_file": None,
        "vocab_size": None,
        "padded_vocab_size": None,
        "special_ids": {},
    }


def _describe_key(
    field: str, vocabulary: Vocabulary | None, stream: Stream, writer: Writer
) -> tuple[Key, dict[str, bytes]]:
    if vocabulary is None:
        kind = _type_of(stream, field)
        while kind is not None and is_list(kind):
            kind = kind.value_type
        return undescribed_key(field, "uint16" if kind == pa.uint16() else "int32"), {}
    key = undescribed_key(field, writer.dtype(len(vocabulary)).name)
    if isinstance(vocabulary, TokenVocabulary):
        tokenizer = vocabulary.tokenizer
        stored, fingerprint = tokenizer.to_json().encode(), tokenizer.fingerprint
        key["tokenizer"] = tokenizer.name
        special = {"eod": vocabulary.eod_id, "pad": vocabulary.pad_id, "bos": tokenizer.bos_id, "unk": tokenizer.unk_id}
    else:
        stored = json.dumps(vocabulary.build_vocab().to_state()).encode()
        fingerprint = xxhash.xxh3_128_hexdigest(stored)
        special = {"pad": vocabulary.padding_idx, "unk": vocabulary.unknown_idx}
    name = f"{'tokenizer' if key['tokenizer'] else 'words'}-{fingerprint[-16:]}.json"
    key["fingerprint"], key["vocabulary_file"], key["special_ids"] = fingerprint, name, special
    key["vocab_size"] = len(vocabulary)
    key["padded_vocab_size"] = -(-len(vocabulary) // _PADDING_MULTIPLE) * _PADDING_MULTIPLE
    return key, {name: stored}


def _is_split_into_sentences(stream: Stream, field: str) -> bool:
    steps = [step["arguments"] for step in stream.history() if step["pipe"] == "SplitSentences"]
    return stream.marks.get(field, Marks()).key in [step["new_field_name"] or step["field_name"] for step in steps]


def _has_fingerprint(stream: Stream) -> bool:
    files_known = stream.origin.arguments is not None and all(file.fingerprint for file in stream.origin.files)
    return files_known and all(stage.describe() is not None for stage in stream.stages)


def _describe_reading(splits: Mapping[str, Stream]) -> Reading:
    stream = next(iter(splits.values()))
    arguments: Any = stream.origin.arguments
    return {
        "splits": {name: asdict(split.arrangement) for name, split in splits.items()},
        "inputs": {file.name: {"size": file.size, "fingerprint": file.fingerprint} for file in stream.origin.files},
        "load": arguments and dict(arguments),
        "pipes": [dict(pipe) for pipe in stream.history()],
    }
