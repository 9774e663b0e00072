"""A schema in a saved bundle, where it is called `marks`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from databundle.arrays.schema import IDS, SENTENCES, Field, Limit, Parallel, Schema
from databundle.recipe.steps import Description

_KEEP_A_LIMIT = ("Tokenize", "AppendEOD", "Truncate", "Pad", "FixText")


def encode_schema(schema: Schema) -> dict[str, Any]:
    return {name: _encoded(field) for name, field in schema.items() if field != Field()}


def _encoded(field: Field) -> dict[str, Any]:
    limit, parallel = field.limit, field.parallel
    optional = {
        "text": field.text,
        "of_sentences": field.of_sentences,
        "vocabulary": field.vocabulary,
        "parallel": parallel and [parallel.ids, parallel.role, parallel.fill],
        "train_on": field.train_on,
        "limit": limit and [limit.max_length, limit.keep],
        "packed_length": field.packed_length,
        "replaced_words": field.replaced_words,
    }
    return {
        "kind": field.kind,
        "key": field.key,
        "head": field.head,
        "tail": field.tail,
        "eod": field.eod,
        "eod_appended": field.eod_appended,
        "pad": field.pad,
        "pad_side": field.pad_side,
        **({} if field.middle is None else {"middle": field.middle}),
        **{name: value for name, value in optional.items() if value},
    }


def decode_schema(names: Sequence[str], marks: Mapping[str, Any], applied: Sequence[Description]) -> Schema:
    schema = {name: _decoded(marks[name]) if name in marks else Field() for name in names}
    if any("kind" in each for each in marks.values()):
        return schema
    return {name: _migrated(name, field, name in marks, applied) for name, field in schema.items()}


def _decoded(stored: Mapping[str, Any]) -> Field:
    return Field(
        kind=stored.get("kind"),
        key=stored["key"],
        text=stored.get("text"),
        of_sentences=stored.get("of_sentences", False),
        vocabulary=stored.get("vocabulary"),
        parallel=Parallel(*stored["parallel"]) if "parallel" in stored else None,
        train_on=stored.get("train_on"),
        head=tuple(stored["head"]),
        tail=tuple(stored["tail"]),
        middle=tuple(stored["middle"]) if "middle" in stored else None,
        eod=stored["eod"],
        eod_appended=stored["eod_appended"],
        limit=Limit(*stored["limit"]) if "limit" in stored else None,
        pad=stored["pad"],
        pad_side=stored["pad_side"],
        packed_length=stored.get("packed_length"),
        replaced_words=stored.get("replaced_words", False),
    )


def _migrated(name: str, field: Field, has_marks: bool, applied: Sequence[Description]) -> Field:
    """Marks without a `kind` left sentences and limits to be found among the steps."""
    splitters = [step["arguments"] for step in applied if step["pipe"] == "SplitSentences"]
    sentences = {each["new_field_name"] or each["field_name"] for each in splitters}
    if not has_marks:
        return Field(SENTENCES) if name in sentences else field
    field = replace(field, kind=IDS, text=field.key, of_sentences=field.key in sentences)
    for step in reversed(applied):
        arguments = step.get("arguments", {})
        if step["pipe"] not in _KEEP_A_LIMIT or arguments.get("new_field_name") == name:
            break
        if step["pipe"] == "Truncate" and arguments["field_name"] == name:
            return replace(field, limit=Limit(arguments["max_length"], arguments["keep"]))
    return field
