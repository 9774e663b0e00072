"""The files that tell Megatron-LM and GPT-NeoX which pairs to read, and how often."""

import json
from collections.abc import Mapping, Sequence

from databundle.addresses import redact
from databundle.shards.manifest import Manifest, Places, to_json
from databundle.terminal import log

Weighted = Sequence[tuple[float, str]]  # Weights and pair paths.

ROLES = ("train", "valid", "test")
_ROLE_OF = {"train": "train", "dev": "valid", "valid": "valid", "validation": "valid", "test": "test"}


def by_role(pairs: Sequence[tuple[str, int, str]]) -> dict[str, Weighted]:
    """Sort (split, tokens, path) by role. A run's only split is its training data, whatever its name."""
    several = len({split for split, _, _ in pairs}) > 1
    roles = [(_ROLE_OF.get(split.lower()) if several else "train", tokens, path) for split, tokens, path in pairs]
    return {role: [(tokens, redact(path)) for its, tokens, path in roles if its == role] for role in ROLES}


def warn_of_unknown_splits(splits: Sequence[str]) -> None:
    if len(set(splits)) > 1 and (unknown := sorted({split for split in splits if split.lower() not in _ROLE_OF})):
        log.warning("The trainer settings leave out the splits %s. `databundle blend` can mix their pairs.", unknown)


def weighted_by_tokens(places: Places, manifest: Manifest, key: str) -> dict[str, Weighted]:
    return by_role([(p["split"], p["tokens"], places.pair(p["name"])) for p in manifest["pairs"] if p["key"] == key])


def settings_names(keys: Sequence[str], key: str) -> tuple[str, str]:
    tag = f".{key}" if len(keys) > 1 else ""
    return f"megatron_data_args{tag}.json", f"neox{tag}.yml"


def settings_of(places: Places, manifest: Manifest) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for key in (keys := list(manifest["run"]["keys"])):
        blends = weighted_by_tokens(places, manifest, key)
        files.update(zip(settings_names(keys, key), (megatron_json(blends), neox_yaml(blends)), strict=True))
    return files


def megatron_blend(weighted: Weighted) -> list[str]:
    """A lone pair takes no weight: with one, Megatron needs to be told a sample count for it."""
    if len(weighted) == 1:
        return [weighted[0][1]]
    return [word for weight, path in weighted for word in (_number(weight), path)]


def megatron_json(blends: Mapping[str, Weighted]) -> bytes:
    return to_json({role: megatron_blend(blends[role]) or None for role in ROLES})


def neox_yaml(blends: Mapping[str, Weighted]) -> bytes:
    lines = ["data_impl: mmap"]
    missing = [role for role in ROLES if not blends[role]]
    if missing == ["valid", "test"] and len(blends["train"]) == 1:
        lines.append(f"data_path: {_quoted(blends['train'][0][1])}")
    else:
        for role in (role for role in ROLES if blends[role]):
            lines += [f"{role}_data_paths:", *(f"  - {_quoted(path)}" for _, path in blends[role])]
            lines.append(f"{role}_data_weights: [{', '.join(_number(weight) for weight, _ in blends[role])}]")
        lines += [f"# GPT-NeoX also needs {role}_data_paths: add some, or write with --split." for role in missing]
    return "\n".join([*lines, ""]).encode(errors="backslashreplace")


def _quoted(path: str) -> str:
    return json.dumps(path, ensure_ascii=False)  # A JSON string is also a YAML string.


def _number(weight: float) -> str:
    return f"{weight:.15f}".rstrip("0").rstrip(".")  # YAML would read 1e-05 as text.
