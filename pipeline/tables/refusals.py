"""Mistakes in calls on bundles and datasets. Each is also of the class that code written for fastNLP catches."""

from collections.abc import Iterable

from databundle.arrays.batch import HIDDEN
from databundle.base.errors import InputError, UsageError


class MissingError(UsageError, KeyError):
    """No such field, split or vocabulary."""


class NoRowError(UsageError, IndexError):
    """No such row."""


class WrongTypeError(UsageError, TypeError, AssertionError):
    """An argument is not the kind of object that is needed."""


class MismatchError(UsageError, AssertionError, RuntimeError):
    """Columns or rows do not fit together."""


class ApplyResultException(InputError):
    """A function's result does not have the fields of its first result. `index` is the row."""

    index: int | None = None


def no_field(field_name: object, fields: Iterable[str], subject: str = "The dataset has no") -> MissingError:
    return MissingError(f"{subject} field {field_name!r}. The fields are {sorted(fields)}.")


def checked_name(field_name: object) -> str:
    if not isinstance(field_name, str) or field_name.startswith(HIDDEN):
        raise WrongTypeError(f"A field's name must be a str that does not start with {HIDDEN!r}, not {field_name!r}.")
    return field_name


def check_type(value: object, kind: type, advice: str = "") -> None:
    if not isinstance(value, kind):
        raise WrongTypeError(f"Expected a {kind.__name__}, not {type(value).__name__}. {advice}".strip())
