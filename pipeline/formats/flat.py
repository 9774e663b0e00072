"""What the formats share whose shards are one stream of ids, which the trainer cuts into windows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from databundle.arrays.schema import Field
from databundle.base.addresses import is_remote, redact
from databundle.base.errors import UsageError
from databundle.base.terminal import log
from databundle.formats.flat_reader import FlatShard
from databundle.formats.megatron_settings import ROLE_OF
from databundle.formats.outline import Outline
from databundle.formats.shard import Shard
from databundle.formats.writer import Writer
from databundle.store.manifest import Key, Manifest, Pair, Places, Run

UINT16_IDS = 1 << 16
TRAIN_AND_VAL = {split: "val" if role == "valid" else role for split, role in ROLE_OF.items()}
_USUAL_KEY = "text"


class FlatWriter(Writer):
    trainer: str  # As messages call it.
    split_names: Mapping[str, str] = {}  # Where it has its own.
    takes_labels = False

    def split_name(self, split: str | None) -> str:
        """A run's only split is its training data, whatever its name."""
        return self.split_names.get(split.lower(), split) if split else "train"

    def shard_name(self, stem: str, split: str | None, number: int | None, key: str, level: str) -> str:
        """Always with a number, so that one pattern finds a split's shards, also after a growth."""
        return "_".join([stem, self.split_name(split), *[key] * (key != _USUAL_KEY), f"{number or 0:06d}"])

    def dtype(self, vocab_size: int) -> np.dtype[Any]:
        return np.dtype("<u2" if vocab_size <= UINT16_IDS else "<u4")

    def stored_key(self, key: Key, field: Field) -> Key:
        if field.parallel:
            raise UsageError(
                f"{self.trainer} reads ids alone, and has no place for {key['field']!r}. "
                "Leave that field out, or use --output-format parquet."
            )
        return {**key, "dtype": "uint32"} if key["dtype"] == "int32" else key

    def check_run(self, run: Run, *, incremental: bool) -> None:
        named: dict[str, str] = {}
        for split in splits_of(run):
            if (other := named.setdefault(self.split_name(split), split)) != split:
                raise UsageError(f"The splits {other!r} and {split!r} would get the same file names. Rename one.")

    def index_files(self, outline: Outline) -> Mapping[str, Iterable[bytes]]:
        return {}

    def read(self, address: str, dtype: np.dtype[Any], record: Pair, provenance: str) -> Shard:
        return FlatShard(address, self.extensions[0], self.header(dtype, record["tokens"]), dtype, record, provenance)

    def check(self, shard: Shard) -> None:
        shard.document_starts([0])

    def by_split(self, manifest: Manifest, key: str) -> dict[str, list[Pair]]:
        """The shards of one key, under the names that `split_name` gives."""
        several, found = len(splits_of(manifest["run"])) > 1, dict[str, list[Pair]]()
        for pair in manifest["pairs"]:
            if pair["key"] == key:
                found.setdefault(self.split_name(pair["split"] if several else None), []).append(pair)
        return found

    def warn_of_traps(self, places: Places, manifest: Manifest) -> None:
        pairs = [pair for pair in manifest["pairs"] if "follows" not in manifest["run"]["keys"][pair["key"]]]
        has_masks, is_chat = len(pairs) < len(manifest["pairs"]), "train_on" in manifest["run"]["keys"][pairs[0]["key"]]
        if is_chat and has_masks:
            if not pairs[0]["promises"]["packed_length"]:
                log.warning(
                    "%s cuts its windows anywhere, also within a conversation. To keep each whole, write them with "
                    "--pack best-fit and the trainer's --seq-length.",
                    self.trainer,
                )
        elif any(pair["promises"]["eod_id"] is None for pair in pairs):
            log.warning(
                "The documents are not known to end in an EOD, and %s may see no border between them. "
                "Unless the ids have one already, write them with --append-eod.",
                self.trainer,
            )
        if not has_masks and any(map(_is_padded, pairs)):
            log.warning(
                "Nothing in these files marks the padding, so %s may train on it. Leave the documents unpadded"
                + (" and unpacked." if is_chat else ", or use --pack concat."),
                self.trainer,
            )
        self.warn_of_own_traps(places, manifest, pairs)

    def warn_of_own_traps(self, places: Places, manifest: Manifest, pairs: Sequence[Pair]) -> None:
        """`pairs` are the shards of ids."""

    def warn_of_bucket(self, places: Places) -> None:
        if is_remote(places.prefix):
            log.info("%s reads local files only. Copy these to a disk, and give it their paths there.", self.trainer)


def splits_of(run: Run) -> list[str]:
    return [split for reading in run["readings"] for split in reading["splits"]]


def before_number(places: Places, pair: Pair) -> str:
    """A shard's path up to its number."""
    return redact(places.pair(pair["name"])).rpartition("_")[0] + "_"


def _is_padded(pair: Pair) -> bool:
    """More than the end of the last row, which is what --pack concat leaves."""
    row = pair["promises"]["packed_length"]
    return pair["padding"] >= row if row else pair["promises"]["pad_id"] is not None
