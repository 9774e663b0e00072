"""The files that tell Megatron-LM and GPT-NeoX which pairs to read, and how often."""

import shlex
from collections.abc import Mapping, Sequence

from databundle.arrays.ids import PADDED
from databundle.base.addresses import redact
from databundle.base.terminal import log
from databundle.store.conversations import label_pairs, leading_keys, needs_labels
from databundle.store.manifest import Manifest, Pair, Places, to_json

Weighted = Sequence[tuple[float, str]]  # Weights and pair paths.
Labels = Mapping[str, str]  # For the path of each pair of conversations, that of its labels.

ROLES = ("train", "valid", "test")
ROLE_OF = {"train": "train", "dev": "valid", "valid": "valid", "validation": "valid", "test": "test"}
_ALL_FOR_TRAINING = "100,0,0"  # Both trainers otherwise cut a plain data path 969,30,1.
_PAIRS_ON_A_COMMAND_LINE = 4


def by_role(pairs: Sequence[tuple[str, int, str]]) -> dict[str, Weighted]:
    """Sort (split, tokens, path) by role. A run's only split is its training data, whatever its name."""
    several = len({split for split, _, _ in pairs}) > 1
    roles = [(ROLE_OF.get(split.lower()) if several else "train", tokens, path) for split, tokens, path in pairs]
    return {role: [(tokens, redact(path)) for its, tokens, path in roles if its == role] for role in ROLES}


def warn_of_unknown_splits(splits: Sequence[str]) -> None:
    if len(set(splits)) > 1 and (unknown := sorted({split for split in splits if split.lower() not in ROLE_OF})):
        log.warning("The trainer settings leave out the splits %s. `databundle blend` can mix their pairs.", unknown)


def weighted_by_tokens(places: Places, manifest: Manifest, key: str) -> dict[str, Weighted]:
    return by_role([(p["split"], p["tokens"], places.pair(p["name"])) for p in manifest["pairs"] if p["key"] == key])


def label_paths(places: Places, manifest: Manifest) -> Labels:
    pairs = label_pairs(manifest).items()
    return {redact(places.pair(name)): redact(places.pair(labels["name"])) for name, labels in pairs}


def settings_names(keys: Sequence[str], key: str) -> tuple[str, str]:
    tag = f".{key}" if len(keys) > 1 else ""
    return f"megatron_data_args{tag}.json", f"neox{tag}.yml"


def full_validation_name(keys: Sequence[str], key: str) -> str:
    return settings_names(keys, key)[0].replace("args", "args_full_validation", 1)


def settings_of(places: Places, manifest: Manifest) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for key in (keys := leading_keys(manifest["run"])):
        files |= settings_files(weighted_by_tokens(places, manifest, key), keys, key, label_paths(places, manifest))
    return files


def settings_files(blends: Mapping[str, Weighted], keys: Sequence[str], key: str, labels: Labels) -> dict[str, bytes]:
    megatron_name, neox_name = settings_names(keys, key)
    lists = {role: megatron_blend(blends[role]) or None for role in ROLES}
    files = {megatron_name: to_json(lists), neox_name: _neox_yaml(blends, labels)}
    if len(blends["valid"]) > 1:
        files[full_validation_name(keys, key)] = to_json(lists | {"valid": [path for _, path in blends["valid"]]})
    return files


def is_padded(manifest: Manifest, pair: Pair) -> bool:
    by_sequence = pair["promises"]["pad_id"] is not None and not pair["promises"]["packed_length"]
    # A merge of unlike runs promises nothing, but keeps their counts.
    return bool(pair["padding"] or by_sequence or manifest["counts"][pair["key"]]["other"].get(PADDED))


def instructions_for(places: Places, manifest: Manifest, key: str) -> list[tuple[str, str]]:
    blends = weighted_by_tokens(places, manifest, key)
    if not blends["train"]:
        return []
    megatron_file, neox_file = map(places.sidecar, settings_names(leading_keys(manifest["run"]), key))
    padded = any(is_padded(manifest, pair) for pair in manifest["pairs"] if pair["key"] == key)
    lines = [("For GPT-NeoX", neox_instructions(blends, neox_file, label_paths(places, manifest)))]
    if not needs_labels(manifest["run"]["keys"][key]):
        lines.append(("Train with", megatron_arguments(blends, megatron_file, padded=padded)))
    return lines


def megatron_arguments(blends: Mapping[str, Weighted], file: str, *, padded: bool, inline: bool = True) -> str:
    """What makes Megatron train on all the training data, as shell words. `inline` allows naming a few pairs."""
    if inline and not (blends["valid"] or blends["test"]) and len(blends["train"]) <= _PAIRS_ON_A_COMMAND_LINE:
        words = ["--data-path", *megatron_blend(blends["train"]), "--split", _ALL_FOR_TRAINING]
    else:
        words = ["--per-split-data-args-path", redact(file)]
    if not blends["valid"]:  # Megatron would evaluate all the same, and fail.
        words += ["--eval-iters", "0"]
    if padded:  # Megatron would reuse its first sample's loss mask for all the others.
        words.append("--reset-position-ids")
    return shlex.join(words)


def neox_instructions(blends: Mapping[str, Weighted], file: str, labels: Labels) -> str:
    instructions = f"list {shlex.quote(redact(file))} last"
    if _is_one_pair(blends, labels):
        return f'{instructions}, and set split: "{_ALL_FOR_TRAINING}"'
    if not blends["valid"]:
        return f"{instructions}; it turns evaluation off"
    return instructions if blends["test"] else f"{instructions}; it tests on the validation data"


def megatron_blend(weighted: Weighted) -> list[str]:
    """A lone pair takes no weight: with one, Megatron needs to be told a sample count for it."""
    if len(weighted) == 1:
        return [weighted[0][1]]
    return [word for weight, path in weighted for word in (_number(weight), path)]


def _is_one_pair(blends: Mapping[str, Weighted], labels: Labels) -> bool:
    """GPT-NeoX takes labels only beside the three lists."""
    return len(blends["train"]) == 1 and not (blends["valid"] or blends["test"] or blends["train"][0][1] in labels)


def _neox_yaml(blends: Mapping[str, Weighted], labels: Labels) -> bytes:
    lines = [
        "# List this file last. GPT-NeoX refuses a key that an earlier file has set,",
        "# unless the later file spells it with hyphens: then the later one wins.",
        "data-impl: mmap",
    ]
    if _is_one_pair(blends, labels):
        lines.append(f"data-path: {yaml_string(blends['train'][0][1])}")
        lines += [f"{role}-data-paths: null" for role in ROLES]  # An earlier file's lists would win over data-path.
        lines += [
            "# By default GPT-NeoX holds out 3.1% of data-path. To train on all of it, enable the next line,",
            "# or change `split` in the file that has it already: with no hyphen, it cannot be set twice.",
            f'# split: "{_ALL_FOR_TRAINING}"',
        ]
    else:
        lines.append("data-path: null")
        if not blends["valid"]:
            lines += ["# GPT-NeoX insists on three lists. Those with no data get a stand-in, and evaluation is off."]
            lines.append("eval-iters: 0")
        elif not blends["test"]:
            lines += ["# GPT-NeoX insists on three lists, so the validation data stands in for the test data."]
        stand_in = blends["valid"] or blends["train"][:1]
        labelled = {path in labels for weighted in blends.values() for _, path in weighted}
        if labelled == {True}:
            lines += ["# The default would cut conversations anywhere. This needs train_iters, and not train_epochs."]
            lines.append("pack-impl: pack_until_overflow")
        elif True in labelled:
            lines += ["# Every pair needs labels if one has them. Those of plain text are its own ids."]
        for role in ROLES:
            weighted = blends[role] or ([] if role == "train" else stand_in)
            lines += [f"{role}-data-paths:", *(f"  - {yaml_string(path)}" for _, path in weighted)]
            lines.append(f"{role}-data-weights: [{', '.join(_number(weight) for weight, _ in weighted)}]")
            if True in labelled:
                paths = (labels.get(path, path) for _, path in weighted)
                lines += [f"{role}-label-data-paths:", *(f"  - {yaml_string(path)}" for path in paths)]
    return "\n".join([*lines, ""]).encode()


def yaml_string(text: str) -> str:
    """In ASCII: YAML forbids or folds many raw characters, and GPT-NeoX reads the file in the locale's encoding."""
    return '"{}"'.format(text.encode("unicode_escape").decode().replace('"', '\\"'))


def _number(weight: float) -> str:
    return f"{weight:.15f}".rstrip("0").rstrip(".")  # YAML would read 1e-05 as text.
