"""The .ds files that nanotron reads through datatrove, in a folder for each split."""

import json
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from databundle.base import storage
from databundle.base.addresses import redact
from databundle.base.terminal import log
from databundle.formats.flat import FlatWriter
from databundle.formats.flat_reader import stretches
from databundle.formats.outline import Outline
from databundle.store.manifest import Manifest, Pair, Places
from databundle.tokenizers.loading import name_for_transformers

_UNITS = ("T", "kT", "MT", "GT", "TT")


class Nanotron(FlatWriter):
    name, trainer = "nanotron", "nanotron"
    extensions = (".ds", ".ds.index", ".ds.metadata")

    def shard_name(self, stem: str, split: str | None, number: int | None, key: str, level: str) -> str:
        return _in_its_folder(super().shard_name(stem, split, number, key, level))

    def own_shards(self, stem: str, recorded: Iterable[str]) -> list[str]:
        return list(map(_in_its_folder, super().own_shards(stem, recorded)))

    def index_files(self, outline: Outline) -> Mapping[str, Iterable[bytes]]:
        power = (len(str(outline.tokens)) - 1) // 3
        readable = f"{outline.tokens / 1000**power:.3g} {_UNITS[power]}".replace("1e+03", "1000")
        metadata = f"{outline.tokenizer or 'unknown'}|{outline.dtype.itemsize}\n{outline.tokens}\n{readable}"
        return {".ds.index": _document_ends(outline), ".ds.metadata": [metadata.encode(errors="surrogateescape")]}

    def instructions(self, places: Places, manifest: Manifest, key: str) -> list[tuple[str, str]]:
        if not (pairs := self.by_split(manifest, key).get("train")):
            return []
        folder = json.dumps(redact(_folder_of(places, pairs[0])), ensure_ascii=False)
        lines = [("For nanotron", f"in a stage of data_stages, data: {{dataset: {{dataset_folder: {folder}}}}}")]
        if length := pairs[0]["promises"]["packed_length"]:
            lines.append(("", f"in tokens, sequence_length: {length - 1}"))
        return lines

    def warn_of_own_traps(self, places: Places, manifest: Manifest, pairs: Sequence[Pair]) -> None:
        for key in manifest["run"]["keys"].values():
            if not name_for_transformers(key["tokenizer"] or ""):
                log.warning(
                    "nanotron gives the tokenizer's name in each .ds.metadata to AutoTokenizer, which will not find "
                    "%r. For --tokenizer, use a name on the Hub or a folder that transformers has saved.",
                    key["tokenizer"] or "unknown",
                )
        for length in {pair["promises"]["packed_length"] for pair in pairs}:
            if length and length % 2 == 0:
                log.warning(
                    "nanotron reads rows of sequence_length + 1 tokens. For a sequence_length of %d, pack with a "
                    "--seq-length of %d.",
                    *(length, length + 1),
                )
        own = {places.pair(pair["name"]) + ".ds" for pair in pairs}
        for folder in dict.fromkeys(_folder_of(places, pair) for pair in pairs):
            files = [posixpath.join(folder, name) for name in storage.names_in(folder) if name.endswith(".ds")]
            if strays := [file for file in files if file not in own]:
                log.warning("nanotron will also read %s, which is not this run's. Move it away.", redact(strays[0]))


def _in_its_folder(name: str) -> str:
    return f"{name.rpartition('_')[0]}/{name}"


def _folder_of(places: Places, pair: Pair) -> str:
    return posixpath.dirname(places.pair(pair["name"]))


def _document_ends(outline: Outline) -> Iterator[bytes]:
    """Positions restart at each, so in packed rows every piece of a document counts, and so does the padding."""
    done = 0
    for starts, ends, _ in stretches(outline.provenance, outline.row_length):
        borders = np.column_stack([starts, ends]).ravel()
        yield borders[np.diff(borders, prepend=done) > 0].astype("<u8").tobytes()
        done = int(ends[-1])
    if done < outline.tokens:
        yield outline.tokens.to_bytes(8, "little")
