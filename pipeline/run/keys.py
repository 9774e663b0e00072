"""The keys of a run: which fields it writes, and what the manifest says of each."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pyarrow as pa
import xxhash

from databundle.arrays.batch import DOCUMENT_LENGTHS
from databundle.arrays.cells import has_boxes
from databundle.arrays.ids import is_list
from databundle.arrays.labels import ALL, LABELS, labels_field
from databundle.arrays.schema import FOLLOWING, Field
from databundle.base.errors import UsageError
from databundle.formats.writer import Writer
from databundle.recipe import reading
from databundle.recipe.followers import followers_of
from databundle.recipe.recipe import Recipe
from databundle.store.conversations import label_key
from databundle.store.manifest import Key
from databundle.tables.bundle import DataBundle
from databundle.tokenizers import TokenVocabulary
from databundle.vocab.vocabulary import Vocabulary

Fields = str | Sequence[str] | Mapping[str, str] | None

_USUAL_FIELD = "input_ids"
_ROWS_FOR_A_TYPE = 1000
_PADDING_MULTIPLE = 128  # The trainers' default for make_vocab_size_divisible_by.


def choose_fields(bundle: DataBundle, recipes: Mapping[str, Recipe], asked: Fields) -> dict[str, str]:
    """Each key, which names a pair, and the field that fills it."""
    first = next(iter(recipes.values()))
    if isinstance(asked, Mapping):
        chosen = dict(asked)
    else:
        fields = fields_of_ids(bundle, first) if asked is None else [asked] if isinstance(asked, str) else list(asked)
        keys = [first.schema.get(name, Field()).key or ("text" if name == _USUAL_FIELD else name) for name in fields]
        chosen = dict(zip(keys if len(set(keys)) == len(keys) else fields, fields, strict=True))
    if not chosen:
        raise UsageError(f"None of the fields {first.fields()} holds token ids. Apply Tokenize first, or pass fields=.")
    for split, recipe in recipes.items():
        if missing := [field for field in chosen.values() if field not in recipe.schema]:
            raise UsageError(f"The split {split!r} has no field {missing[0]!r}. Its fields are {recipe.fields()}.")
        packed = [name for name, field in recipe.schema.items() if field.packed_length]
        if DOCUMENT_LENGTHS in chosen.values() and packed:
            raise UsageError(f"Of packed rows, only the field {' or '.join(map(repr, packed))} can be written.")
    return chosen


def with_labels(chosen: Mapping[str, str], recipes: Mapping[str, Recipe], writer: Writer) -> dict[str, str]:
    """Conversations bring their labels, under a key that follows from their own."""
    result, schema = dict(chosen), next(iter(recipes.values())).schema
    for key, field in chosen.items():
        if not (labels := labels_field(schema, field)):
            continue
        if writer.takes_labels:
            result = {name: each for name, each in result.items() if each != labels} | {label_key(key): labels}
        elif schema[field].train_on != ALL:
            raise UsageError(
                f"The format {writer.name} has no place for labels, so every token of a conversation would be learned. "
                "Use --output-format parquet, jsonl, megatron or olmo, or say --train-on all."
            )
    return result


def describe_keys(
    bundle: DataBundle, recipes: Mapping[str, Recipe], fields: Mapping[str, str], writer: Writer
) -> tuple[dict[str, Key], dict[str, bytes]]:
    """With the files of their vocabularies."""
    keys: dict[str, Key] = {}
    sidecars: dict[str, bytes] = {}
    first = _knowing_labels(next(iter(recipes.values())), [*fields.values()])
    for name, field in fields.items():
        keys[name], stored = _describe_key(field, bundle.vocabs.get(field), first, writer)
        sidecars |= stored
        _check_vocabulary(keys[name], recipes)
    return keys, sidecars


def _knowing_labels(recipe: Recipe, fields: Sequence[str]) -> Recipe:
    """No pipe may have needed to find out which ids a user's labels go with."""
    if LABELS in fields and not recipe.schema[LABELS].parallel:
        for ids in fields:
            if parallel := followers_of(recipe, ids).get(LABELS):
                return recipe.knowing({LABELS: replace(recipe.schema[LABELS], kind=FOLLOWING, parallel=parallel)})
    return recipe


def fields_of_ids(bundle: DataBundle, recipe: Recipe) -> list[str]:
    if tokenized := [name for name in recipe.schema if isinstance(bundle.vocabs.get(name), TokenVocabulary)]:
        return tokenized
    fields = {name: field for name, field in recipe.schema.items() if field.kind != FOLLOWING}
    candidates = [
        name for name, field in fields.items() if name in bundle.vocabs or field.holds_ids or name == _USUAL_FIELD
    ]
    kinds = {name: type_of(recipe, name) for name in candidates}
    return [name for name, kind in kinds.items() if kind is None or is_list(kind) or has_boxes(kind)]


def type_of(recipe: Recipe, field: str) -> pa.DataType | None:
    rows = [] if reading.is_slow_to_start(recipe) else reading.first_rows(recipe, _ROWS_FOR_A_TYPE)
    return next((batch[field].type for batch in rows if field in batch), None)


def _check_vocabulary(key: Key, recipes: Mapping[str, Recipe]) -> None:
    for split, recipe in recipes.items():
        if key["tokenizer"] and recipe.schema[key["field"]].vocabulary not in (None, key["fingerprint"]):
            raise UsageError(
                f"{key['field']!r} in the split {split!r} was not made by {key['tokenizer']}, which is the bundle's "
                "vocabulary for it. Tokenize all the splits alike."
            )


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
    field: str, vocabulary: Vocabulary | None, recipe: Recipe, writer: Writer
) -> tuple[Key, dict[str, bytes]]:
    known = recipe.schema[field]
    sidecars: dict[str, bytes] = {}
    if known.kind == FOLLOWING and known.parallel:
        key = undescribed_key(field, "int32")
        key["follows"] = known.parallel.ids
    elif vocabulary is None:
        kind = type_of(recipe, field)
        while kind is not None and is_list(kind):
            kind = kind.value_type
        key = undescribed_key(field, "uint16" if kind == pa.uint16() else "int32")
    else:
        key, sidecars = _describe_vocabulary(field, vocabulary, writer)
    if known.train_on and labels_field(recipe.schema, field):
        key["train_on"] = known.train_on
    if known.of_sentences:
        key["level"] = "sentence"
    return writer.stored_key(key, known), sidecars


def _describe_vocabulary(field: str, vocabulary: Vocabulary, writer: Writer) -> tuple[Key, dict[str, bytes]]:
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
