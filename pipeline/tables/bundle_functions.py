"""The methods of a DataBundle that run a user's function on every split."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Self

from databundle.tables.applying import Job, shows_bar
from databundle.tables.dataset import DataSet
from databundle.tables.refusals import MissingError, no_field
from databundle.tables.table import Table


class BundleApplyMethods:
    datasets: dict[str, DataSet]

    def _tables(self) -> dict[str, Table]:
        return {name: dataset._table for name, dataset in self.datasets.items()}

    def _having(self, field_name: Hashable, ignore_miss: bool, *, may_be_none: bool = False) -> dict[str, Table]:
        tables = self._tables()
        having = {name: table for name, table in tables.items() if field_name in table.fields()}
        if not ignore_miss and (lacking := [name for name in tables if name not in having]):
            raise MissingError(f"{field_name} not found DataSet:{lacking[0]}.")
        if not (having or may_be_none):
            raise no_field(
                field_name, {name for table in tables.values() for name in table.fields()}, "No split has the"
            )
        return having

    def apply_field(
        self,
        func: Callable[[Any], Any],
        field_name: str,
        new_field_name: str | None,
        num_proc: int = 0,
        ignore_miss_dataset: bool = True,
        progress_desc: str = "",
        show_progress_bar: bool = True,
        *,
        progress_bar: str | None = "rich",
        batched: bool = False,
        lazy: bool = False,
    ) -> Self:
        """Store `func(cell)` as `new_field_name`."""
        show = shows_bar(progress_bar, show_progress_bar)
        job = Job(func, field_name, new_field_name, num_proc, batched, lazy, progress_desc, show)
        job.run(self._having(field_name, ignore_miss_dataset))
        return self

    def apply_field_more(
        self,
        func: Callable[[Any], Any],
        field_name: str,
        num_proc: int = 0,
        modify_fields: bool = True,
        ignore_miss_dataset: bool = True,
        progress_desc: str = "",
        show_progress_bar: bool = True,
        *,
        progress_bar: str | None = "rich",
        batched: bool = False,
        lazy: bool = False,
    ) -> Any:
        """`{split: {field: results}}`, where `func(cell)` returns a dict of fields. If `lazy`, the bundle."""
        show = shows_bar(progress_bar, show_progress_bar)
        job = Job(func, field_name, None, num_proc, batched, lazy, progress_desc, show, True, modify_fields)
        results = job.run(self._having(field_name, ignore_miss_dataset))
        return self if lazy else results

    def apply(
        self,
        func: Callable[[Any], Any],
        new_field_name: str | None,
        num_proc: int = 0,
        progress_desc: str = "",
        show_progress_bar: bool = True,
        *,
        progress_bar: str | None = "rich",
        batched: bool = False,
        lazy: bool = False,
    ) -> Self:
        """Store `func(instance)` as `new_field_name`."""
        show = shows_bar(progress_bar, show_progress_bar)
        Job(func, None, new_field_name, num_proc, batched, lazy, progress_desc, show).run(self._tables())
        return self

    def apply_more(
        self,
        func: Callable[[Any], Any],
        modify_fields: bool = True,
        num_proc: int = 0,
        progress_desc: str = "",
        show_progress_bar: bool = True,
        *,
        progress_bar: str | None = "rich",
        batched: bool = False,
        lazy: bool = False,
    ) -> Any:
        """`{split: {field: results}}`, where `func(instance)` returns a dict of fields. If `lazy`, the bundle."""
        show = shows_bar(progress_bar, show_progress_bar)
        job = Job(func, None, None, num_proc, batched, lazy, progress_desc, show, True, modify_fields)
        results = job.run(self._tables())
        return self if lazy else results
