"""A documented path to two names of `tables`."""

from databundle.tables.dataset import DataSet
from databundle.tables.refusals import ApplyResultException

__all__ = ["ApplyResultException", "DataSet"]
