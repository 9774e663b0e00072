"""Writer: all that a run and the tools need to know of one output format."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from databundle.arrays.ids import id_dtype
from databundle.arrays.schema import Field
from databundle.formats.outline import Outline
from databundle.formats.shard import Shard
from databundle.store.manifest import Key, Manifest, Pair, Places, Run


class Writer(ABC):
    """A shard is a file of ids, back to back, and the files that the format keeps beside it.

    A Writer has no state, and is pickled to the workers that assemble shards.
    """

    name: str
    extensions: tuple[str, ...]  # In the order in which they are put in place. The first holds the ids.
    settings_patterns: tuple[str, ...] = ()  # Globs for every name that `settings` can give.
    replacement_warning: str | None = None  # Logged when shards get new contents under their old names.
    max_sequences: int | None = None  # A shard is closed at this many, even if it is below the shard size.
    max_tokens: int | None = None  # Likewise, and also where no shard size is given.
    takes_labels = True  # Whether its trainer can be told which tokens to learn.
    header_bytes = 0  # The size of `header`, a multiple of that of an id.

    def shard_name(self, stem: str, split: str | None, number: int | None, key: str, level: str) -> str:
        """Without an extension, and at most one folder deep. A run is found by its `stem` and "_" at the start."""
        return "_".join(filter(None, [stem, split, None if number is None else f"{number:05d}", key, level]))

    def own_shards(self, stem: str, recorded: Iterable[str]) -> list[str]:
        """The names of a run's shards, from those of its provenance files. The folder may be a copy of another's."""
        return [name for name in recorded if name.startswith(stem + "_")]

    def dtype(self, vocab_size: int) -> np.dtype[Any]:
        """The type of the ids. Asked before any work, so this is the place to refuse a vocabulary."""
        return id_dtype(vocab_size)

    def stored_key(self, key: Key, field: Field) -> Key:
        """A key as this format stores it."""
        return key

    def check_run(self, run: Run, *, incremental: bool) -> None:  # noqa: B027
        """Refuse, before any work, what the trainer cannot take."""

    def check_place(self, places: Places, run: Run) -> None:  # noqa: B027
        """Refuse to replace files that no --overwrite can have meant. Asked before the work, and again after it."""

    def header(self, dtype: np.dtype[Any], tokens: int) -> bytes:
        """What stands before the ids in their file."""
        return b""

    def check_room(self, outline: Outline, lengths: npt.NDArray[Any]) -> None:  # noqa: B027
        """Refuse further sequences that a shard cannot hold."""

    @abstractmethod
    def index_files(self, outline: Outline) -> Mapping[str, Iterable[bytes]]:
        """The bytes of a complete shard's files, by extension, for all but the file of ids."""

    @abstractmethod
    def read(self, address: str, dtype: np.dtype[Any], record: Pair, provenance: str) -> Shard:
        """Open a shard by its address without an extension, given what the manifest says and its provenance file."""

    def check(self, shard: Shard) -> None:  # noqa: B027
        """Refuse damage to a shard's structure that `read` does not take the time to look for."""

    def settings(self, places: Places, manifest: Manifest) -> dict[str, bytes]:
        """Files for the trainer, by their names in the .meta folder."""
        return {}

    def check_settings(self, places: Places, manifest: Manifest, *, mend: bool) -> None:  # noqa: B027
        """Warn of settings that have gone stale as the run was moved, or with `mend` bring them up to date."""

    def instructions(self, places: Places, manifest: Manifest, key: str) -> list[tuple[str, str]]:
        """The labelled lines of the summary that make the trainer read the output."""
        return []

    def warn_of_traps(self, places: Places, manifest: Manifest) -> None:  # noqa: B027
        """Log what the trainer would do wrong with a finished run."""
