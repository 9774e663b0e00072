"""The Collator, with the errors that it raises."""

from databundle.arrays.padding import EleDtypeUnsupportedError, InconsistencyError
from databundle.tables.collator import Collator

__all__ = ["Collator", "EleDtypeUnsupportedError", "InconsistencyError"]
