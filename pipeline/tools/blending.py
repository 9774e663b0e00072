"""blend: trainer settings that mix several runs by weight."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from databundle.base import storage
from databundle.base.addresses import redact
from databundle.base.errors import UsageError
from databundle.base.terminal import log
from databundle.formats.megatron_settings import (
    ROLES,
    Weighted,
    by_role,
    full_validation_name,
    is_padded,
    label_paths,
    megatron_arguments,
    neox_instructions,
    settings_files,
    settings_names,
    warn_of_unknown_splits,
)
from databundle.formats.megatron_traps import warn_of_many_pairs, warn_of_padding, warn_of_unread_labels
from databundle.store.manifest import output_places
from databundle.tools.stored_run import Prefix, StoredRun, require_one_vocabulary


class Ingredient(NamedTuple):
    prefix: str
    share: float  # Of the training tokens.
    tokens: int  # In its training split.
    epochs: float | None


class Blend(NamedTuple):
    sources: list[Ingredient]
    megatron_file: str
    neox_file: str


def blend(
    sources: Mapping[Prefix, float] | Sequence[Prefix], output_prefix: Prefix, *, total_tokens: int | None = None
) -> Blend:
    """Write the settings to `<output_prefix>.meta/`. Sources without weights count by their tokens.

    With `total_tokens`, the result says how many epochs of each source a job of that length sees.
    """
    result, usage = write_blend(sources, output_prefix, total_tokens)
    log.info("%s", usage)
    return result


def write_blend(
    sources: Mapping[Prefix, float] | Sequence[Prefix], output_prefix: Prefix, total_tokens: int | None
) -> tuple[Blend, str]:
    """The blend, and the lines that say how to give it to each trainer."""
    places = output_places(output_prefix)
    if isinstance(sources, str | os.PathLike) or not sources:
        raise UsageError("Give a list of prefixes to blend, or a dict of prefixes and weights.")
    if storage.exists(places.manifest):
        raise UsageError(f"{redact(places.meta)} belongs to a run. Choose another --output-prefix for the blend.")
    runs = [StoredRun.open(prefix).without_labels() for prefix in sources]
    require_one_vocabulary([(run, pair) for run in runs for pair in run.pairs], "blend")
    pairs = [_pairs_of(run) for run in runs]
    sizes = [int(sum(tokens for tokens, _ in each["train"])) for each in pairs]
    weights = list(sources.values()) if isinstance(sources, Mapping) else sizes
    for prefix, size, weight in zip(sources, sizes, weights, strict=True):
        if not size or not 0 < weight < math.inf:
            raise UsageError(redact(f"{prefix} needs a train split and a positive weight. Leave it out otherwise."))
    blends = {role: _mix([each[role] for each in pairs], weights) for role in ROLES}
    labels = {ids: its for run in runs if run.manifest for ids, its in label_paths(run.places, run.manifest).items()}
    files, variant = settings_files(blends, [], "", labels), full_validation_name([], "")
    storage.remove(places.sidecar(variant))  # An earlier blend's.
    for name, data in files.items():
        storage.put(places.sidecar(name), data)
    names = [redact(str(prefix)) for prefix in sources]
    _warn_of_missing_splits(names, pairs)
    _warn_of_unlike_rows(names, runs)
    warn_of_many_pairs(blends, places.sidecar(variant))
    shares = [weight / sum(weights) for weight in weights]
    ingredients = [
        Ingredient(name, share, size, None if total_tokens is None else total_tokens * share / size)
        for name, share, size in zip(names, shares, sizes, strict=True)
    ]
    megatron_file, neox_file = (redact(places.sidecar(name)) for name in settings_names([], ""))
    padded = any(is_padded(run.manifest, p.record) for run in runs for p in run.pairs if run.manifest and p.record)
    usage = f"GPT-NeoX     {neox_instructions(blends, neox_file, labels)}"
    if any(run.needs_labels for run in runs):
        warn_of_unread_labels()
    else:
        usage = f"Megatron-LM  {megatron_arguments(blends, megatron_file, padded=padded, inline=False)}\n{usage}"
    if {path in labels for _, path in blends["train"]} == {True, False}:
        log.warning("In a mix with plain text, GPT-NeoX cuts its samples anywhere, also within a conversation.")
    return Blend(ingredients, megatron_file, neox_file), usage


def _warn_of_missing_splits(names: Sequence[str], pairs: Sequence[Mapping[str, Weighted]]) -> None:
    for role, mix in (("valid", "validation"), ("test", "test")):
        lacking = [name for name, each in zip(names, pairs, strict=True) if not each[role]]
        if 0 < len(lacking) < len(names):
            log.warning(
                "The %s mix leaves out %s, for lack of a %s split, so it is not the training mix. "
                "Write every source with --split.",
                *(mix, ", ".join(lacking), role),
            )


def _warn_of_unlike_rows(names: Sequence[str], runs: Sequence[StoredRun]) -> None:
    kinds: dict[str, str] = {}
    for name, run in zip(names, runs, strict=True):
        for length in (pair.record["promises"]["packed_length"] for pair in run.pairs if pair.record):
            kinds.setdefault(f"packed in rows of {length:,}" if length else "unpacked", name)
    if len(kinds) > 1:
        log.warning(
            "The sources are not packed alike: %s. Samples begin at a row's start only where rows have the trainer's "
            "sequence length, and padding counts towards a source's share. Write all with the same --pack and "
            "--seq-length, or with neither.",
            ", ".join(f"{name} is {kind}" for kind, name in kinds.items()),
        )


def _pairs_of(run: StoredRun) -> dict[str, Weighted]:
    key = run.only_key()
    if run.manifest:
        warn_of_padding(run.places, run.manifest, key, [pair.record for pair in run.pairs if pair.record])
    else:
        log.warning("%s has no manifest, so its tokenizer cannot be compared.", redact(run.places.prefix))
    warn_of_unknown_splits([pair.split for pair in run.pairs])
    return by_role([(pair.split, pair.indexed.num_tokens, pair.address) for pair in run.pairs])


def _mix(sources: Sequence[Weighted], weights: Sequence[float]) -> Weighted:
    """Each source's weight is divided among its shards by their tokens."""
    present = [
        (pairs, sum(n for n, _ in pairs), weight) for pairs, weight in zip(sources, weights, strict=True) if pairs
    ]
    total = sum(weight for _, _, weight in present)
    return [(weight / total * tokens / size, path) for pairs, size, weight in present for tokens, path in pairs]
