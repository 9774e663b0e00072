"""Works out from a bundle what is to be written: the keys, the passes over the input, and their description."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import xxhash

from databundle.arrays.batch import DOCUMENT_LENGTHS, Counts
from databundle.arrays.cells import has_boxes
from databundle.arrays.digests import digest
from databundle.arrays.ids import is_list
from databundle.arrays.schema import FOLLOWING, Field
from databundle.base.errors import UsageError
from databundle.formats.writer import Writer
from databundle.recipe import reading
from databundle.recipe.partition import Origin
from databundle.recipe.passes import Pass
from databundle.recipe.planner import Planner
from databundle.recipe.recipe import Recipe, recipe_of
from databundle.recipe.routes import Route, by_reading, shared_pass
from databundle.recipe.scans import Decision, Scanning
from databundle.run.description import describe_reading
from databundle.run.flattening import Flatten
from databundle.store.manifest import USUAL_FORMAT, Key, Manifest, Promises, Run
from databundle.tables.bundle import DataBundle
from databundle.tokenizers import TokenVocabulary
from databundle.vocab.vocabulary import Vocabulary

_USUAL_FIELD = "input_ids"
_UNFIT_FOR_A_FILE_NAME = re.compile(r"[/\x00-\x1f]|^$")
_ROWS_FOR_A_TYPE = 1000
_PADDING_MULTIPLE = 128  # The trainers' default for make_vocab_size_divisible_by.


@dataclass(frozen=True)
class SharedPass:
    """One pass over some input, for one split or for the sides of a Split."""

    flattened: Pass  # It ends in Flatten.
    routes: dict[str, Route]
    splits: dict[str, Recipe]

    @classmethod
    def of(cls, routes: dict[str, Route], recipes: Mapping[str, Recipe], keys: Sequence[Key]) -> "SharedPass":
        def flattened(name: str, route: Route) -> Route:
            side = route.side.move.side if route.side else None
            return route.then(Flatten(keys, recipes[name].schema, side, before_pack=bool(route.packing)))

        name, first = next(iter(routes.items()))
        alike = all(
            not route.branch and recipes[other].schema == recipes[name].schema for other, route in routes.items()
        )
        if first.side and alike and len(routes) == len(first.side.move.sides):  # The plan alone divides the rows.
            ends = [flattened(name, replace(first, side=None))]
        else:
            ends = [flattened(*named) for named in routes.items()]
        return cls(shared_pass(ends), routes, {name: recipes[name] for name in routes})

    @property
    def is_assembled(self) -> bool:
        """Whether the output holds the ids in another order than they are made in, or in several files."""
        moved = any(route.side or route.moves for route in self.routes.values())
        return moved or any(recipe.shard_size for recipe in self.splits.values())


@dataclass(frozen=True)
class Job:
    run: Run
    decisions: list[Decision]  # They come before the passes.
    passes: list[SharedPass]
    sidecars: dict[str, bytes]
    writer: Writer
    grows: Manifest | None = None  # The finished output that it adds to.

    @classmethod
    def of(
        cls,
        bundle: DataBundle,
        fields: str | Sequence[str] | Mapping[str, str] | None,
        run_id: str | None,
        writer: Writer,
    ) -> "Job":
        recipes = {name: recipe_of(dataset) for name, dataset in bundle.datasets.items()}
        if not recipes:
            raise UsageError("The bundle has no splits, so there is nothing to write.")
        keys: dict[str, Key] = {}
        sidecars: dict[str, bytes] = {}
        for name, field in _choose_fields(bundle, recipes, fields).items():
            keys[name], stored = _describe_key(field, bundle.vocabs.get(field), next(iter(recipes.values())), writer)
            sidecars |= stored
            _check_vocabulary(keys[name], recipes)
        for name in [*recipes, *keys]:
            if _UNFIT_FOR_A_FILE_NAME.search(name):
                raise UsageError(f"{name!r} cannot be part of a file name. Rename that split or key.")
        repeatable = run_id is not None or all(recipe.is_repeatable for recipe in recipes.values())
        # Checkpoints must not depend on what has been looked at, and only unmoved rows still have all their counts.
        planner = Planner(recipes.values(), lambda recipe: not repeatable and reading.is_unmoved(recipe))
        passes = _passes(planner, recipes, keys)
        readings = [describe_reading(each.splits, run_id) for each in passes]
        run: Run = {"repeatable": repeatable, "run_id": run_id, "keys": keys, "readings": readings}
        if writer.name != USUAL_FORMAT:
            run["format"] = writer.name
        made_here = {id(recipe.partitions): recipe.partitions for recipe in recipes.values() if not recipe.origin.files}
        if made_here and run_id is None:
            run["contents"] = digest(chunk.read() for each in made_here.values() for p in each for chunk in p.chunks())
        return cls(json.loads(json.dumps(run)), list(planner.decisions.values()), passes, sidecars, writer)

    def adding_to(self, manifest: Manifest, recipes: Mapping[str, Recipe]) -> "Job":
        """`recipes` are its own, narrowed to the files that the manifest lacks."""
        planner = Planner(recipes.values(), lambda _: False)
        passes = _passes(planner, recipes, self.run["keys"])
        run = {**self.run, "readings": [describe_reading(each.splits, self.run["run_id"]) for each in passes]}
        decisions = list(planner.decisions.values())
        return replace(self, run=json.loads(json.dumps(run)), decisions=decisions, passes=passes, grows=manifest)

    def first_shard(self, split: str, key: str) -> int:
        """A lone pair without a number counts as shard 0."""
        return sum((pair["split"], pair["key"]) == (split, key) for pair in self.grows["pairs"]) if self.grows else 0

    @property
    def recipes(self) -> dict[str, Recipe]:
        return {name: recipe for each in self.passes for name, recipe in each.splits.items()}

    @property
    def origins(self) -> list[Origin]:
        """Those of the splits, and of any others that a Scan goes over."""
        recipes = self.recipes.values()
        scanned = [other for r in recipes for s in r.steps if isinstance(s, Scanning) for other in s.survey.inputs]
        return list({id(recipe.origin): recipe.origin for recipe in [*recipes, *scanned]}.values())

    def check_inputs(self) -> None:
        for origin in self.origins:
            origin.check_unchanged()

    def check_counts(self, counts: Iterable[Counts]) -> None:
        total: Counts = sum(counts, Counter())
        for recipe in self.recipes.values():
            reading.check_counts(recipe, total)

    @property
    def names_splits(self) -> bool:
        return sum(len(each.splits) for each in self.passes) > 1


def _passes(planner: Planner, recipes: Mapping[str, Recipe], keys: Mapping[str, Key]) -> list[SharedPass]:
    # Stored keys go by the number of their decision, which must not depend on the order of the splits.
    planned = {name: planner.route(recipes[name]) for name in sorted(recipes)}
    groups = by_reading({name: planned[name] for name in recipes})
    return [SharedPass.of(routes, recipes, [*keys.values()]) for routes in groups]


def promises_of(field: Field) -> Promises:
    return {
        "head_ids": list(field.head),
        "tail_ids": list(field.tail),
        "eod_id": field.eod,
        "pad_id": field.pad,
        "pad_side": None if field.pad is None else field.pad_side,
        "packed_length": field.packed_length,
    }


def _choose_fields(
    bundle: DataBundle, recipes: Mapping[str, Recipe], asked: str | Sequence[str] | Mapping[str, str] | None
) -> dict[str, str]:
    """Each key, which names a pair, and the field that fills it."""
    first = next(iter(recipes.values()))
    if isinstance(asked, Mapping):
        chosen = dict(asked)
    else:
        fields = _fields_of_ids(bundle, first) if asked is None else [asked] if isinstance(asked, str) else list(asked)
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


def _fields_of_ids(bundle: DataBundle, recipe: Recipe) -> list[str]:
    if tokenized := [name for name in recipe.schema if isinstance(bundle.vocabs.get(name), TokenVocabulary)]:
        return tokenized
    fields = {name: field for name, field in recipe.schema.items() if field.kind != FOLLOWING}
    candidates = [
        name for name, field in fields.items() if name in bundle.vocabs or field.holds_ids or name == _USUAL_FIELD
    ]
    kinds = {name: _type_of(recipe, name) for name in candidates}
    return [name for name, kind in kinds.items() if kind is None or is_list(kind) or has_boxes(kind)]


def _type_of(recipe: Recipe, field: str) -> pa.DataType | None:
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
        kind = _type_of(recipe, field)
        while kind is not None and is_list(kind):
            kind = kind.value_type
        key = undescribed_key(field, "uint16" if kind == pa.uint16() else "int32")
    else:
        key, sidecars = _describe_vocabulary(field, vocabulary, writer)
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
