"""One row."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from databundle.tables.html_table import as_html, html_row
from databundle.tables.text_table import text_table


class Instance(Mapping[str, Any]):
    """Maps field names to cells. One that was read from a DataSet is a copy of the row."""

    _vocabs: Mapping[str, Any] = {}  # Those of its dataset, to show ids with their tokens.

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

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_vocabs"}

    def __repr__(self) -> str:
        return text_table(list(self.fields), [self.fields], self._vocabs)

    def _repr_html_(self) -> str:
        return as_html(html_row(self.fields, self._vocabs))
