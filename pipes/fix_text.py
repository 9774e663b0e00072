"""Repair text as ftfy does."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from databundle.batch import Batch, unrepaired
from databundle.bundle import DataBundle
from databundle.errors import UsageError
from databundle.pipes.pipe import Pipe, change_streams
from databundle.stage import Stage

CHANGED = "documents changed by ftfy"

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
        return change_streams(data_bundle, self._stage.field_name, lambda stream: stream.then(self._stage))


@dataclass
class _FixStage(Stage):
    profile: str
    field_name: str
    new_field_name: str | None
    num_proc: int | None = None
    fast: bool = True

    def __post_init__(self) -> None:
        self.writes = (self.new_field_name or self.field_name,)
        self.repairs = self.field_name

    def __call__(self, batch: Batch) -> Batch:
        import ftfy

        def fix(value: Any) -> Any:
            if isinstance(value, list):
                return [fix(part) for part in value]
            if isinstance(value, bytes):
                value = value.decode(errors="surrogatepass")
            return value and ftfy.fix_text(value, **PROFILES[self.profile])

        column = batch[self.field_name]
        name = unrepaired(self.field_name)
        before = column.to_pylist()
        if name in batch:
            before = [text if raw is None else raw for text, raw in zip(before, batch[name].to_pylist(), strict=True)]
        after = fix(before)
        changed = sum(old != new for old, new in zip(before, after, strict=True))
        fixed = batch.without(name).with_field(self.writes[0], pa.array(after, column.type))
        return fixed.counted(CHANGED, changed, self.field_name)

    def describe(self) -> Mapping[str, Any]:
        import ftfy

        arguments = {"profile": self.profile, "field_name": self.field_name, "new_field_name": self.new_field_name}
        return {"pipe": "FixText", "arguments": arguments, "ftfy": ftfy.__version__}

    def plain(self) -> Stage:
        return replace(self, fast=False)
