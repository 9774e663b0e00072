"""The .bin/.idx pairs of Megatron-LM and GPT-NeoX."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from databundle.base.errors import InputError
from databundle.formats.megatron_index import MAX_LENGTH, MAX_SEQUENCES, index_pieces
from databundle.formats.megatron_reader import IndexedDataset, check_index
from databundle.formats.megatron_relocation import refresh_settings, warn_of_stale_settings
from databundle.formats.megatron_settings import instructions_for, settings_of
from databundle.formats.megatron_traps import warn_of_trainer_traps
from databundle.formats.outline import Outline
from databundle.formats.shard import Shard
from databundle.formats.writer import Writer
from databundle.store.manifest import Manifest, Pair, Places


class Megatron(Writer):
    name = "megatron"
    extensions = (".bin", ".idx")
    settings_patterns = ("megatron_data_args*.json", "neox*.yml")
    replacement_warning = (
        "Replacing earlier output. Trainers do not notice new contents under an old name, so delete their index "
        "caches: Megatron's cache/GPTDataset_indices folder, GPT-NeoX's *_indexmap_*.npy files."
    )
    max_sequences: int = MAX_SEQUENCES

    def check_room(self, outline: Outline, lengths: npt.NDArray[Any]) -> None:
        if outline.sequences + len(lengths) > self.max_sequences:
            raise InputError("One pair can hold only 2^31 - 1 sequences. Pass --shard-size to write several.")
        if lengths.max(initial=0) > MAX_LENGTH:
            raise InputError("One sequence can hold only 2^31 - 1 tokens. Use --split-docs, --max-length or --pack.")

    def index_files(self, outline: Outline) -> Mapping[str, Iterable[bytes]]:
        return {".idx": index_pieces(outline)}

    def read(self, address: str, dtype: np.dtype[Any], record: Pair, provenance: str) -> Shard:
        return IndexedDataset(address)

    def check(self, shard: Shard) -> None:
        assert isinstance(shard, IndexedDataset)
        check_index(shard)

    def settings(self, places: Places, manifest: Manifest) -> dict[str, bytes]:
        return settings_of(places, manifest)

    def check_settings(self, places: Places, manifest: Manifest, *, mend: bool) -> None:
        (refresh_settings if mend else warn_of_stale_settings)(places, manifest)

    def instructions(self, places: Places, manifest: Manifest, key: str) -> list[tuple[str, str]]:
        return instructions_for(places, manifest, key)

    def warn_of_traps(self, places: Places, manifest: Manifest) -> None:
        warn_of_trainer_traps(places, manifest)


MEGATRON = Megatron()
