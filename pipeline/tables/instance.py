"""One row."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from databundle.tables.text_table import text_table


class Instance(Mapping[str, Any]):
    """Maps field names to cells. One that was read from a DataSet is a copy of the row."""

    def __init__(self, /, **fields: Any) -> None:
        self.fields = fields

    def add_field(self, field_name: str, field: Any) -> Self:
        self.fields[field_name] = field
        return self

    def __getitem__(self, name: str) -> Any:
        return self.fields[name]

    def __setitem__(self, name: str, field: Any) -> None:
        self.fields[name] = field

    def __contains__(self, name: object) -> bool:
        return name in self.fields

    def __iter__(self) -> Iterator[str]:
        return iter(self.fields)

    def __len__(self) -> int:
        return len(self.fields)

    def __copy__(self) -> Self:
        return type(self)(**self.fields)

    def __repr__(self) -> str:
        return text_table(list(self.fields), [self.fields])
