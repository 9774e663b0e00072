"""Child processes for work that holds the GIL. Each has a pipe of its own, so that its death is seen at once."""

import contextlib
import gc
import mmap
import pickle
import queue
import signal
from collections.abc import Callable
from typing import Any, NamedTuple

from databundle.base.background import chores_paused
from databundle.base.errors import WorkerDiedError
from databundle.base.memory import release_freed
from databundle.base.settings import batch_bytes
from databundle.execution import failures
from databundle.execution.lifeline import Lifeline

_SHARED_BATCHES = 4
_UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError)


def may_have_children() -> bool:
    """`multiprocess` allows none to its own workers, such as ours and those of `datasets.map`."""
    import multiprocess

    return not multiprocess.current_process().daemon


class _Channel(NamedTuple):
    """One end of a pipe, and memory that both ends share. They take turns to send."""

    pipe: Any
    memory: mmap.mmap

    def store(self, value: Any) -> bytes:
        """What to send through the pipe: nothing if the value fits in the memory, which is several times as fast."""
        try:
            self.memory.seek(0)
            pickle.dump(value, self.memory, protocol=5)
        except (ValueError, *_UNPICKLABLE):
            return pickled(value)
        return b""

    def load(self, message: bytes) -> Any:
        return pickle.loads(message or self.memory)


class ProcessPool:
    """Use it from several threads: each call borrows one child. They inherit `function`, so it need not pickle."""

    @chores_paused()
    def __init__(self, function: Callable[[Any], Any], size: int) -> None:
        import multiprocess

        # A fork inherits lambdas and a notebook's globals, and needs no `__main__` guard in the user's script.
        context = multiprocess.get_context("fork")
        self._children: dict[_Channel, Any] = {}
        self._idle: queue.SimpleQueue[_Channel] = queue.SimpleQueue()
        self._lifelines: list[Lifeline] = []
        self._exceptions = failures.exception_classes()
        release_freed()  # Or each process would come to own a copy of it.
        for _ in range(size):
            memory = mmap.mmap(-1, _SHARED_BATCHES * batch_bytes())
            ours, theirs = (_Channel(end, memory) for end in context.Pipe())
            self._lifelines.append(Lifeline())
            inherited = [ours, *self._children], self._lifelines[-1], self._exceptions
            child = context.Process(target=_serve, args=(function, theirs, *inherited), daemon=True)
            child.start()
            theirs.pipe.close()
            self._children[ours] = child
            self._idle.put(ours)

    def call(self, item: Any, other_function: Callable[[Any], Any] | None = None) -> Any:
        channel = self._idle.get()
        try:
            message = channel.store((item, other_function))
            del item  # It may be a whole batch, which the child now has.
            succeeded, result = channel.load(self._exchange(channel, message))
        finally:
            self._idle.put(channel)
        if not succeeded:
            raise failures.unpacked(result, self._exceptions)
        return result

    def _exchange(self, channel: _Channel, message: bytes) -> Any:
        try:
            channel.pipe.send_bytes(message)
            return channel.pipe.recv_bytes()
        except (EOFError, OSError):
            child = self._children[channel]
            child.join(1)
            raise WorkerDiedError(_cause_of_death(child.exitcode)) from None

    def stop(self) -> None:
        """End the children, which also wakes every thread that waits for one. Any thread may call it."""
        for child in self._children.values():
            child.kill()

    def kill(self) -> None:
        self.stop()
        for child in self._children.values():
            child.join()
        while self._lifelines:
            self._lifelines.pop().close()


def _cause_of_death(status: int | None) -> str:
    if status is None or status == -signal.SIGKILL:
        return "A worker process died, perhaps killed for lack of memory. Run again, and lower --workers if so."
    how = f"it exited with status {status}" if status >= 0 else signal.strsignal(-status)
    return f"A worker process died ({how}). If it happens again, --workers 1 does the work in one process, to show why."


def pickled(value: Any) -> bytes:
    try:
        return pickle.dumps(value, protocol=5)
    except _UNPICKLABLE:
        import dill  # Far slower, but it takes lambdas and local classes.

        return bytes(dill.dumps(value))


def _serve(
    function: Callable[[Any], Any],
    channel: _Channel,
    parents_ends: list[_Channel],
    lifeline: Lifeline,
    exceptions: list[type],
) -> None:
    lifeline.watch()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.freeze()  # A collection would write to every inherited object, and so copy the parent's memory.
    for end in parents_ends:
        end.pipe.close()  # Otherwise they would stay open when the parent has closed them.
    with contextlib.suppress(EOFError, OSError):
        while True:
            item, other_function = channel.load(channel.pipe.recv_bytes())
            try:
                reply = channel.store((True, (other_function or function)(item)))
            except Exception as error:
                import dill

                reply = pickled((False, failures.packed(error, dill.Pickler, exceptions)))
            channel.pipe.send_bytes(reply)
