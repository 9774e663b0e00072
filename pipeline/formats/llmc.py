"""The shards of llm.c and modded-nanogpt: a header of 256 int32, and then the ids."""

import glob
import shlex
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from databundle.base.errors import InputError
from databundle.base.terminal import log
from databundle.formats.flat import TRAIN_AND_VAL, FlatWriter, before_number
from databundle.formats.outline import Outline
from databundle.store.manifest import Manifest, Pair, Places

_HEADER = struct.Struct("<iiI1012x")
_MAGIC_AND_VERSION = {2: (20240520, 1), 4: (20240801, 7)}  # By the width of an id.
_MOST_TOKENS = 2**31 - 1
_GPT2_VOCABULARY = 50257
_LARGE_BATCH = 8 * 64 * 1024  # The tokens that eight GPUs take at once when they train GPT-2.


class LlmC(FlatWriter):
    name, trainer = "llmc", "llm.c"
    extensions = (".bin",)
    split_names = TRAIN_AND_VAL
    header_bytes = _HEADER.size
    max_tokens = 10**9  # The C loader seeks to an offset in bytes that it has cast to an int.

    def header(self, dtype: np.dtype[Any], tokens: int) -> bytes:
        return _HEADER.pack(*_MAGIC_AND_VERSION[dtype.itemsize], tokens % 2**32)  # `check_room` refuses more.

    def check_room(self, outline: Outline, lengths: npt.NDArray[Any]) -> None:
        if outline.tokens + int(lengths.sum()) > _MOST_TOKENS:
            raise InputError(
                "A shard of llm.c can hold only 2^31 - 1 tokens. Use --split-docs, --max-length or --pack."
            )

    def instructions(self, places: Places, manifest: Manifest, key: str) -> list[tuple[str, str]]:
        patterns = {
            split: glob.escape(before_number(places, pairs[0])) + "[0-9]" * 6 + ".bin"
            for split, pairs in self.by_split(manifest, key).items()
        }
        if "train" not in patterns:
            return []
        train, val = patterns["train"], patterns.get("val")
        if manifest["run"]["keys"][key]["dtype"] == "uint16":  # With no -j it would evaluate on Shakespeare.
            return [("Train with", shlex.join(["./train_gpt2cu", "-i", train, "-j", val or train]))]
        words = ["python", "train_llama3.py", "--input_bin", train, *(["--input_val_bin", val] if val else [])]
        return [("Train with", shlex.join(words))]

    def warn_of_own_traps(self, places: Places, manifest: Manifest, pairs: Sequence[Pair]) -> None:
        shortest = min(pairs, key=lambda pair: pair["tokens"])
        if shortest["tokens"] <= _LARGE_BATCH:
            log.warning(
                "llm.c needs more than GPUs x batch size x sequence length tokens in every shard, and %s.bin has %s. "
                "Keep the batch below that, or change --shard-size or --split.",
                *(shortest["name"], f"{shortest['tokens']:,}"),
            )
        for key, described in manifest["run"]["keys"].items():
            if described["dtype"] != "uint16":
                log.info("These are 32-bit ids. Of llm.c's programs, only train_llama3.py reads them.")
            else:
                if (size := described["vocab_size"] or 0) > _GPT2_VOCABULARY:
                    log.warning("llm.c's GPT-2 has %d ids. Raise its vocab_size to %d.", _GPT2_VOCABULARY, size)
                if "val" not in self.by_split(manifest, key):
                    log.info("With no validation split, llm.c evaluates on the training data. --split makes one.")
        self.warn_of_bucket(places)
