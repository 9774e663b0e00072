"""What a rule set is. A new one is a file with a subclass, and a line in `catalog.py`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import numpy.typing as npt

from databundle.arrays.ragged import Mask, Ragged

Codes = npt.NDArray[np.int64]  # For each text, 0 to keep it, or n for `reasons[n - 1]`.


@dataclass(frozen=True)
class RuleSet(ABC):
    """Its fields are its parameters, with datatrove's names and defaults. A spec is checked against their types.

    Its file is imported only when a spec names it, so it may hold kernels. `spaceless` marks text in a script that has
    no spaces between words, for which the rules on words are left out.
    """

    name: ClassVar[str]
    edits: ClassVar[bool] = False  # True if it may change a text that it keeps.

    @property
    @abstractmethod
    def reasons(self) -> Sequence[str]: ...

    @abstractmethod
    def plain(self, text: str, spaceless: bool = False) -> tuple[str | None, str]:
        """Why the text is dropped, or None; and the text, which may be edited if it is kept."""

    @abstractmethod
    def fast(self, texts: Ragged, spaceless: Mask) -> tuple[Codes, Ragged | None]:
        """The same for many. A set that edits also gives a text for every row; those of dropped rows are not read."""

    def edit_counts(self, before: Ragged, after: Ragged) -> dict[str, int]:
        """What its edits did to the texts that it kept."""
        return {}
