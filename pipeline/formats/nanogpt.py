"""nanoGPT's train.bin and val.bin: bare uint16 ids, under names that leave room for one run in a folder."""

import pickle
import posixpath
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from databundle.arrays.schema import Field
from databundle.base import storage
from databundle.base.addresses import redact
from databundle.base.errors import InputError, UsageError
from databundle.base.terminal import log
from databundle.formats.flat import TRAIN_AND_VAL, UINT16_IDS, FlatWriter, splits_of
from databundle.store.finding import runs_with_shard
from databundle.store.manifest import Key, Manifest, Pair, Places, Run

_META = "meta.pkl"
_ASSUMED_VOCABULARY = 50304  # Without a meta.pkl.
_USUAL_BLOCK_SIZE = 1024


class NanoGPT(FlatWriter):
    name, trainer = "nanogpt", "nanoGPT"
    extensions = (".bin",)
    split_names = TRAIN_AND_VAL
    settings_patterns = (_META,)

    def shard_name(self, stem: str, split: str | None, number: int | None, key: str, level: str) -> str:
        return self.split_name(split)

    def own_shards(self, stem: str, recorded: Iterable[str]) -> list[str]:
        return list(recorded)

    def dtype(self, vocab_size: int) -> np.dtype[Any]:
        if vocab_size > UINT16_IDS:
            raise UsageError(
                f"nanoGPT reads 16-bit ids, so at most {UINT16_IDS:,}, and this vocabulary has {vocab_size:,}. "
                "Choose a smaller tokenizer, such as gpt2, or another --output-format."
            )
        return np.dtype("<u2")

    def stored_key(self, key: Key, field: Field) -> Key:
        return {**super().stored_key(key, field), "dtype": "uint16"}

    def check_run(self, run: Run, *, incremental: bool) -> None:
        super().check_run(run, incremental=incremental)
        one_file = "nanoGPT reads one file for each split"
        if len(run["keys"]) > 1:
            raise UsageError(f"{one_file}, so it takes one key, not {list(run['keys'])}. Write each to its own folder.")
        if any(split["shard_size"] for reading in run["readings"] for split in reading["splits"].values()):
            raise UsageError(f"{one_file}. Leave out --shard-size.")
        if incremental:
            raise UsageError(f"{one_file}, which cannot grow. Leave out --incremental, and pass --overwrite.")

    def check_place(self, places: Places, run: Run) -> None:
        splits, own = splits_of(run), places.recorded_shards()
        # Even without a val.bin of its own, a run must not be evaluated on another's.
        for name in dict.fromkeys(["train", "val", *(map(self.split_name, splits) if len(splits) > 1 else ())]):
            file = places.pair(name) + ".bin"
            if other := next((each for each in runs_with_shard(places.pair(name)) if each != places), None):
                problem, obstacle = f"belongs to the run {other.prefix}", f"that run, with {other.meta},"
            elif name not in own and storage.exists(file):
                problem, obstacle = "is not this run's", "that file"
            else:
                continue
            remedy = f"Choose an --output-prefix in another folder, or move {obstacle} away."
            raise InputError(redact(f"{file} {problem}, and nanoGPT allows no other name. {remedy}"))

    def settings(self, places: Places, manifest: Manifest) -> dict[str, bytes]:
        size = _size_to_declare(manifest)
        return {_META: pickle.dumps({"vocab_size": size}, protocol=4)} if size else {}

    def instructions(self, places: Places, manifest: Manifest, key: str) -> list[tuple[str, str]]:
        # nanoGPT joins this to "data/", which an absolute path overrides.
        folder = redact(posixpath.dirname(places.prefix))
        first = [("First", shlex.join(["cp", redact(places.sidecar(_META)), folder]))]
        train = ("Train with", shlex.join(["python", "train.py", f"--dataset={folder}"]))
        return [*(first if _size_to_declare(manifest) else []), train]

    def warn_of_own_traps(self, places: Places, manifest: Manifest, pairs: Sequence[Pair]) -> None:
        tokens = {pair["name"]: pair["tokens"] for pair in pairs}
        for name in ("train", "val"):
            if name not in tokens:
                log.warning(
                    "nanoGPT also needs a %s.bin. Write the run again with --split 99,1,0 and --overwrite.", name
                )
            elif tokens[name] <= _USUAL_BLOCK_SIZE:
                log.warning("%s.bin has %d tokens, and nanoGPT's block_size must be below that.", name, tokens[name])
        if any(pair["promises"]["packed_length"] for pair in pairs):
            log.warning("nanoGPT draws its windows at random places, whatever the rows. Leave out --pack.")
        if _size_to_declare(manifest):
            log.info("nanoGPT's %s gives the vocabulary's size. Change how its sample.py encodes and decodes.", _META)
        elif storage.exists(stale := places.pair(_META)):
            log.warning("nanoGPT will take the vocabulary's size from %s, which is not this run's.", redact(stale))
        self.warn_of_bucket(places)


def _size_to_declare(manifest: Manifest) -> int | None:
    """None where nanoGPT's own guess is right, as a meta.pkl without character maps breaks its sample.py."""
    (key,) = manifest["run"]["keys"].values()
    return None if key["padded_vocab_size"] == _ASSUMED_VOCABULARY else key["padded_vocab_size"]
