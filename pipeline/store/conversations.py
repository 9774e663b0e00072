"""What a manifest says of conversations: where their labels are, and how much of them is learned."""

from databundle.arrays.ids import PADDED
from databundle.arrays.labels import ALL, LEARNED
from databundle.store.manifest import Key, Manifest, Pair, Run

LEFT_OUT = "left out by the chat template"  # The end of several counts.
NO_END_LEARNED = "conversations in which no special token is learned"


def label_key(key: str) -> str:
    """It names the shards of labels, as GPT-NeoX's own script does."""
    return f"{key}_label"


def label_keys(run: Run) -> dict[str, str]:
    """For each key of conversations that has shards of labels, their key."""
    keys = run["keys"]
    return {key: label_key(key) for key in keys if "train_on" in keys[key] and label_key(key) in keys}


def leading_keys(run: Run) -> list[str]:
    """All but those of labels, which users see as a part of their conversations."""
    return [key for key in run["keys"] if key not in label_keys(run).values()]


def label_pairs(manifest: Manifest) -> dict[str, Pair]:
    """By the name of the pair that they label."""
    found: dict[str, Pair] = {}
    for keys in label_keys(manifest["run"]).items():
        ids, labels = ([pair for pair in manifest["pairs"] if pair["key"] == key] for key in keys)
        found |= {pair["name"]: its for pair, its in zip(ids, labels, strict=False)}
    return found


def needs_labels(key: Key | None) -> bool:
    """Whether the ids alone would teach what they should not."""
    return key is not None and key.get("train_on", ALL) != ALL


def learned_share(manifest: Manifest, key: str) -> tuple[int, float] | None:
    """The tokens that are learned, and their share of those that are no padding."""
    other = manifest["counts"][key]["other"]
    if LEARNED not in other:
        return None
    tokens = sum(pair["tokens"] - pair["padding"] for pair in manifest["pairs"] if pair["key"] == key)
    return other[LEARNED], other[LEARNED] / (tokens - other.get(PADDED, 0))
