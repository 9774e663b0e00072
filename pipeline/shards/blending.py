"""blend: trainer settings that mix several runs by weight."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from databundle.addresses import redact
from databundle.errors import UsageError
from databundle.shards import storage
from databundle.shards.manifest import output_places
from databundle.shards.stored import Prefix, StoredRun, require_one_vocabulary
from databundle.shards.trainer_settings import (
    ROLES,
    Weighted,
    by_role,
    megatron_json,
    neox_yaml,
    settings_names,
    warn_of_unknown_splits,
)
from databundle.terminal import log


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
    places = output_places(output_prefix)
    if isinstance(sources, str) or not sources:
        raise UsageError("Give a list of prefixes to blend, or a dict of prefixes and weights.")
    if storage.exists(places.manifest):
        raise UsageError(f"{redact(places.meta)} belongs to a run. Choose another --output-prefix for the blend.")
    runs = [StoredRun.open(prefix) for prefix in sources]
    require_one_vocabulary([(run, pair) for run in runs for pair in run.pairs], "blend")
    pairs = [_pairs_of(run) for run in runs]
    sizes = [int(sum(tokens for tokens, _ in each["train"])) for each in pairs]
    weights = list(sources.values()) if isinstance(sources, Mapping) else sizes
    for prefix, size, weight in zip(sources, sizes, weights, strict=True):
        if not size or not 0 < weight < math.inf:
            raise UsageError(redact(f"{prefix} needs a train split and a positive weight. Leave it out otherwise."))
    blends = {role: _mix([each[role] for each in pairs], weights) for role in ROLES}
    files = [places.sidecar(name) for name in settings_names([], "")]
    for address, data in zip(files, (megatron_json(blends), neox_yaml(blends)), strict=True):
        storage.put(address, data)
    shares = [weight / sum(weights) for weight in weights]
    ingredients = [
        Ingredient(redact(str(prefix)), share, size, None if total_tokens is None else total_tokens * share / size)
        for prefix, share, size in zip(sources, shares, sizes, strict=True)
    ]
    return Blend(ingredients, *map(redact, files))


def _pairs_of(run: StoredRun) -> dict[str, Weighted]:
    run.only_key()
    if not run.manifest:
        log.warning("%s has no manifest, so its tokenizer cannot be compared.", redact(run.places.prefix))
    warn_of_unknown_splits([pair.split for pair in run.pairs])
    return by_role([(pair.split, pair.dataset.num_tokens, pair.address) for pair in run.pairs])


def _mix(sources: Sequence[Weighted], weights: Sequence[float]) -> Weighted:
    """Each source's weight is divided among its shards by their tokens."""
    present = [
        (pairs, sum(n for n, _ in pairs), weight) for pairs, weight in zip(sources, weights, strict=True) if pairs
    ]
    total = sum(weight for _, _, weight in present)
    return [(weight / total * tokens / size, path) for pairs, size, weight in present for tokens, path in pairs]
