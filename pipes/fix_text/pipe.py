"""Repair text as ftfy does."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from databundle.arrays.batch import Batch, unrepaired
from databundle.arrays.conversations import holds_conversations
from databundle.arrays.ragged import Ragged
from databundle.base.errors import RowError, UsageError
from databundle.pipes.pipe import Pipe, add_step
from databundle.pipes.turn_texts import edit_conversations
from databundle.recipe.steps import Stage
from databundle.tables.bundle import DataBundle

CHANGED = "documents changed by ftfy"
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.null())

# Keyword arguments of `ftfy.fix_text`.
PROFILES: Mapping[str, Mapping[str, Any]] = {
    "default": {},
    "encoding": {
        "unescape_html": False,
        "remove_terminal_escapes": False,
        "fix_latin_ligatures": False,
        "fix_character_width": False,
        "uncurl_quotes": False,
        "fix_line_breaks": False,
        "remove_control_chars": False,
        "normalization": None,
    },
}


class FixText(Pipe):
    """Gives what `ftfy.fix_text` gives. The "encoding" profile repairs only mojibake and lone surrogates."""

    def __init__(
        self,
        profile: str = "default",
        field_name: str = "text",
        new_field_name: str | None = None,
        num_proc: int | None = None,
    ) -> None:
        if profile not in PROFILES:
            raise UsageError(f"There is no ftfy profile {profile!r}. Choose from {list(PROFILES)}.")
        self._stage = _FixStage(profile, field_name, new_field_name, num_proc)

    def process(self, data_bundle: DataBundle) -> DataBundle:
        # Before any worker is forked, so that each need not import ftfy again.
        from databundle.pipes.fix_text import screen  # noqa: F401

        return add_step(data_bundle, self._stage.field_name, self._stage)


@dataclass
class _FixStage(Stage):
    profile: str
    field_name: str
    new_field_name: str | None
    num_proc: int | None = None
    fast: bool = True
    spreads_python = True

    def __post_init__(self) -> None:
        self.writes = (self.new_field_name or self.field_name,)
        self.repairs = self.field_name

    def __call__(self, batch: Batch) -> Batch:
        import ftfy

        from databundle.pipes.fix_text.screen import fix_plainly, fix_quickly

        if holds_conversations(batch[self.field_name]):
            return edit_conversations(batch, self.field_name, self.writes[0], self)
        column = self._as_bytes(batch)
        nested = pa.types.is_large_list(column.type)
        strings = column.flatten() if nested else column
        before = Ragged.of_arrow(strings.fill_null(b"") if strings.null_count else strings)
        config = ftfy.TextFixerConfig(explain=False, **PROFILES[self.profile])
        offsets = np.concatenate([[0], np.cumsum(column.value_lengths().fill_null(0))]) if nested else None
        try:
            fixed = (fix_quickly if self.fast else fix_plainly)(before, config).strings()
        except RowError as failure:
            row = failure.row if offsets is None else int(np.searchsorted(offsets, failure.row, "right")) - 1
            raise RowError(row, failure.error) from None
        changed = np.flatnonzero(pc.not_equal(before.strings(), fixed))
        if strings.null_count:
            fixed = pc.if_else(strings.is_valid(), fixed, None)
        if offsets is not None:
            fixed = pa.LargeListArray.from_arrays(offsets, fixed, mask=column.is_null())
            changed = np.unique(np.searchsorted(offsets, changed, "right"))
        batch = batch.without(unrepaired(self.field_name)).with_field(self.writes[0], fixed)
        return batch.counted(CHANGED, len(changed), self.writes[0])

    def _as_bytes(self, batch: Batch) -> pa.Array:
        """The field as large_binary or lists of it, with its lone surrogates put back."""
        column = batch[self.field_name]
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        nested = isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
        if (column.type.value_type if nested else column.type) not in _TEXT_TYPES:
            raise UsageError(f"FixText needs text, but {self.field_name!r} holds {column.type}. Name another field.")
        wanted = pa.large_list(pa.large_binary()) if nested else pa.large_binary()
        if unrepaired(self.field_name) in batch:
            return pc.coalesce(batch[unrepaired(self.field_name)].cast(wanted), column.cast(wanted))
        return column.cast(wanted)

    def describe(self) -> Mapping[str, Any]:
        import ftfy

        arguments = {"profile": self.profile, "field_name": self.field_name, "new_field_name": self.new_field_name}
        versions = {"ftfy": ftfy.__version__, "unicode": unicodedata.unidata_version}
        return {"pipe": "FixText", "arguments": arguments, **versions}

    def plain(self) -> Stage:
        return replace(self, fast=False)
