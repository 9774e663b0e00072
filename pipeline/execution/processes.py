"""Child processes for work that holds the GIL. Each has a pipe of its own, so that its death is seen at once."""

import contextlib
import pickle
import queue
import signal
import traceback
from collections.abc import Callable
from typing import Any

from databundle.errors import WorkerDiedError


class ProcessPool:
    """Call it from several threads: each call borrows one child, which runs `function`."""

    def __init__(self, function: Callable[[Any], Any], size: int) -> None:
        import multiprocess

        # A fork inherits lambdas and a notebook's globals, and needs no `__main__` guard in the user's script.
        context = multiprocess.get_context("fork")
        self._children: dict[Any, Any] = {}
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for _ in range(size):
            ours, theirs = context.Pipe()
            child = context.Process(target=_serve, args=(function, theirs, [ours, *self._children]), daemon=True)
            child.start()
            theirs.close()
            self._children[ours] = child
            self._idle.put(ours)

    def __call__(self, item: Any) -> Any:
        pipe = self._idle.get()
        try:
            pipe.send_bytes(pickled(item))
            reply = pipe.recv_bytes()
        except (EOFError, OSError):
            raise WorkerDiedError(
                "A worker process died, perhaps killed for lack of memory. Run again, with fewer workers if so."
            ) from None
        finally:
            self._idle.put(pipe)
        succeeded, result = pickle.loads(reply)
        if not succeeded:
            raise result
        return result

    def kill(self) -> None:
        """End the children, which also wakes every thread that waits for one."""
        for child in self._children.values():
            child.kill()
        for child in self._children.values():
            child.join()


def pickled(value: Any) -> bytes:
    try:
        return pickle.dumps(value, protocol=5)
    except (pickle.PicklingError, AttributeError, TypeError):
        import dill  # Far slower, but it takes lambdas and local classes.

        return bytes(dill.dumps(value))


def _serve(function: Callable[[Any], Any], pipe: Any, parents_ends: list[Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for end in parents_ends:
        end.close()  # Otherwise a killed parent would leave us waiting for ever.
    with contextlib.suppress(EOFError, OSError):
        while True:
            item = pickle.loads(pipe.recv_bytes())
            try:
                reply = pickled((True, function(item)))
            except Exception as error:
                reply = _failure(error)
            pipe.send_bytes(reply)


def _failure(error: Exception) -> bytes:
    report = "".join(traceback.format_exception(error))
    error.add_note("In the worker:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip())
    try:
        reply = pickled((False, error))
        pickle.loads(reply)
    except Exception:  # Not every exception survives pickling; its text always does.
        return pickled((False, RuntimeError(report)))
    return reply
