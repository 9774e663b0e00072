"""Writer: all that a run and the tools need to know of one output format."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from databundle.arrays.ids import id_dtype
from databundle.formats.outline import Outline
from databundle.formats.shard import Shard
from databundle.store.manifest import Manifest, Places


class Writer(ABC):
    """A shard is a file of ids, back to back, and the files that the format keeps beside it.

    A Writer has no state, and is pickled to the workers that assemble shards.
    """

    name: str
    extensions: tuple[str, ...]  # In the order in which they are put in place. The first holds the ids.
    settings_patterns: tuple[str, ...] = ()  # Globs for every name that `settings` can give.
    replacement_warning: str | None = None  # Logged when shards get new contents under their old names.
    max_sequences: int | None = None  # A shard is closed at this many, even if it is below the shard size.

    def shard_name(self, stem: str, split: str | None, number: int | None, key: str, level: str) -> str:
        """Without an extension. It begins with `stem` and "_", by which a shard's run is found."""
        return "_".join(filter(None, [stem, split, None if number is None else f"{number:05d}", key, level]))

    def dtype(self, vocab_size: int) -> np.dtype[Any]:
        """The type of the ids. Asked before any work, so this is the place to refuse a vocabulary."""
        return id_dtype(vocab_size)

    def check_room(self, outline: Outline, lengths: npt.NDArray[Any]) -> None:  # noqa: B027
        """Refuse further sequences that a shard cannot hold."""

    @abstractmethod
    def index_files(self, outline: Outline) -> Mapping[str, Iterable[bytes]]:
        """The bytes of a complete shard's files, by extension, for all but the file of ids."""

    @abstractmethod
    def read(self, address: str, dtype: np.dtype[Any]) -> Shard:
        """Open a shard by its address without an extension. `dtype` is what the manifest says."""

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
