"""The methods of a DataSet that run a user's function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from databundle.tables.applying import Job, shows_bar
from databundle.tables.table import Table


class ApplyMethods:
    """With `lazy=True` there are no results yet, and each method returns the dataset."""

    _table: Table

    def apply(
        self,
        func: Callable[[Any], Any],
        new_field_name: str | None = None,
        num_proc: int = 0,
        progress_bar: str | None = "rich",
        progress_desc: str = "",
        *,
        show_progress_bar: bool = True,
        batched: bool = False,
        lazy: bool = False,
    ) -> Any:
        """The results of `func(instance)`, which are also stored if `new_field_name` is given."""
        show = shows_bar(progress_bar, show_progress_bar)
        return self._run(Job(func, None, new_field_name, num_proc, batched, lazy, progress_desc, show))

    def apply_field(
        self,
        func: Callable[[Any], Any],
        field_name: str,
        new_field_name: str | None = None,
        num_proc: int = 0,
        progress_desc: str | None = None,
        progress_bar: str | None = "rich",
        *,
        show_progress_bar: bool = True,
        batched: bool = False,
        lazy: bool = False,
    ) -> Any:
        """The results of `func(cell)`, which are also stored if `new_field_name` is given."""
        self._table.require(field_name)
        show = shows_bar(progress_bar, show_progress_bar)
        return self._run(Job(func, field_name, new_field_name, num_proc, batched, lazy, progress_desc, show))

    def apply_more(
        self,
        func: Callable[[Any], Any],
        modify_fields: bool = True,
        num_proc: int = 0,
        progress_desc: str = "",
        progress_bar: str | None = "rich",
        *,
        show_progress_bar: bool = True,
        batched: bool = False,
        lazy: bool = False,
    ) -> Any:
        """`{field: results}`, where `func(instance)` returns a dict of fields."""
        show = shows_bar(progress_bar, show_progress_bar)
        return self._run(Job(func, None, None, num_proc, batched, lazy, progress_desc, show, True, modify_fields))

    def apply_field_more(
        self,
        func: Callable[[Any], Any],
        field_name: str,
        modify_fields: bool = True,
        num_proc: int = 0,
        progress_desc: str | None = None,
        progress_bar: str | None = "rich",
        *,
        show_progress_bar: bool = True,
        batched: bool = False,
        lazy: bool = False,
    ) -> Any:
        """`{field: results}`, where `func(cell)` returns a dict of fields."""
        self._table.require(field_name)
        show = shows_bar(progress_bar, show_progress_bar)
        return self._run(Job(func, field_name, None, num_proc, batched, lazy, progress_desc, show, True, modify_fields))

    def _run(self, job: Job) -> Any:
        results = job.run({"": self._table})
        if job.lazy:
            return self
        return results[""] if job.many else next(iter(results[""].values()))
