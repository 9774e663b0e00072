"""The errors that users are meant to read: the command prints them without a traceback."""

import importlib
from types import ModuleType

from databundle.base.flags import respelled


class DataBundleError(Exception):
    """A failure whose message names the place and the remedy. It is written with flags, and `args` keeps them."""

    def __str__(self) -> str:
        message = Exception.__str__(self)  # A KeyError's own would put it in quotes.
        return respelled(message) if type(self).__module__.startswith("databundle.") else message


class InputError(DataBundleError, ValueError):
    """Data, a tokenizer or stored output cannot be used as it is."""


class RecordError(InputError):
    """One record is bad, and skipping it would let the run go on."""


class UnsoundWorkError(InputError):
    """What has been written so far cannot lead to good output, so its checkpoints are discarded."""


class UsageError(DataBundleError, ValueError):
    """The arguments are wrong or contradict each other."""


class UnavailableError(DataBundleError, OSError):
    """A disk, server or cluster failed; the same run may work later."""


class WorkerDiedError(DataBundleError, RuntimeError):
    """A worker process ended without a result."""


class RowError(Exception):
    """How a stage blames one row of its batch. The caller sees `error`, with the row's file and line added."""

    def __init__(self, row: int, error: Exception) -> None:
        super().__init__(row, error)
        self.row = row
        self.error = error


def require(module: str, extra: str) -> ModuleType:
    """Import an optional library, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f'This needs {module}, which is not installed. In the databundle folder, run: pip install ".[{extra}]"'
        ) from error
