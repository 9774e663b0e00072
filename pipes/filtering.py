"""The base of every filter. A filter only judges; dropping, counting and recording are done here."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from databundle.arrays.batch import Batch
from databundle.arrays.drops import Cause, Matches
from databundle.pipes.pipe import Pipe, add_step
from databundle.recipe.steps import Stage
from databundle.tables.bundle import DataBundle


class Verdicts(NamedTuple):
    codes: npt.NDArray[np.integer[Any]]  # For each row, 0 to keep it, or n for `reasons[n - 1]`.
    reasons: Sequence[str]
    edited: pa.Array | None = None  # The field's new value in every row, if the filter changes any.
    counts: Mapping[str, int] = {}  # What else it has done.
    matches: Matches | None = None  # For each row that it drops, if it has just one reason.


class Filter(Pipe, Stage):
    """`field_name` is the field that it judges, or for which it keeps the counts."""

    field_name: str
    drops_rows = True
    hint = ""  # A sentence on the likely cause, for the warning when it drops most of a file.

    @abstractmethod
    def judge(self, batch: Batch) -> Verdicts: ...

    def process(self, data_bundle: DataBundle) -> DataBundle:
        return add_step(data_bundle, self.field_name, self)

    def __call__(self, batch: Batch) -> Batch:
        codes, reasons, edited, counts, matches = self.judge(batch)
        for what, count in counts.items():
            batch = batch.counted(what, count, self.field_name)
        name = (self.describe() or {}).get("pipe", type(self).__name__)
        causes = [Cause(reason, self.field_name, name, self.hint, rule=n) for n, reason in enumerate(reasons)]
        # First, so that the sizes are those of the text as it came.
        kept = batch.dropping_for(codes, causes, matches)
        if edited is None:
            return kept
        return kept.with_field(self.field_name, edited.filter(codes == 0) if len(kept) < len(batch) else edited)
