"""Memory that a process shares with all its forks, in slots that each hold one task or one result."""

import mmap
import pickle
import threading
from typing import Any, NamedTuple

import numpy as np

_ALIGNMENT = 64


class Stowed(NamedTuple):
    """A value whose large buffers lie in a slot."""

    pickled: bytes
    buffers: list[tuple[int, int]]


class Arena:
    """Made before the forks. Only the parent takes and frees slots, and only those in use at once are ever touched."""

    def __init__(self, slots: int, slot_bytes: int) -> None:
        self._slots = [mmap.mmap(-1, slot_bytes) for _ in range(slots)]
        self._addresses = [_address(slot) for slot in self._slots]
        self._free = list(range(slots))[::-1]
        self._changed = threading.Condition()
        self._closed = False

    def take(self) -> int:
        with self._changed:
            self._changed.wait_for(lambda: self._free or self._closed)
            if self._closed:
                raise EOFError
            return self._free.pop()

    def free(self, slot: int) -> None:
        with self._changed:
            self._free.append(slot)
            self._changed.notify()

    def close(self) -> None:
        """Wake whoever waits for a slot."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def put(self, slot: int, value: Any) -> bool:
        """False if it does not fit."""
        try:
            self._slots[slot].seek(0)
            pickle.dump(value, self._slots[slot], protocol=5)
        except ValueError:
            return False
        return True

    def get(self, slot: int) -> Any:
        """A copy of what was put there."""
        return pickle.loads(self._slots[slot])

    def stow(self, slot: int, value: Any) -> Stowed:
        memory, buffers = self._slots[slot], list[tuple[int, int]]()

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            start = -(-(buffers[-1][1] if buffers else 0) // _ALIGNMENT) * _ALIGNMENT
            if (stop := start + buffer.raw().nbytes) > len(memory):
                return True
            memory[start:stop] = buffer.raw()
            buffers.append((start, stop))
            return False

        return Stowed(pickle.dumps(value, protocol=5, buffer_callback=stays_in_pickle), buffers)

    def view(self, slot: int, stowed: Stowed) -> Any:
        """The value without a copy of its buffers. It lasts until the slot is freed."""
        return pickle.loads(stowed.pickled, buffers=[self.part(slot, *place) for place in stowed.buffers])

    def part(self, slot: int, start: int, stop: int) -> memoryview:
        return memoryview(self._slots[slot])[start:stop]

    def find(self, data: memoryview) -> tuple[int, int, int] | None:
        """The arguments of `part` for some bytes, if they lie here."""
        address = _address(data)
        for slot, first in enumerate(self._addresses):
            if 0 <= (start := address - first) < len(self._slots[slot]):
                return slot, start, start + data.nbytes
        return None


def _address(buffer: Any) -> int:
    return int(np.frombuffer(buffer, np.uint8).ctypes.data)
