"""The heap's reserve changes the whole process, so it is tried in one of its own."""

import ctypes
import subprocess
import sys

import pytest

RECYCLING = """
import numpy as np
from databundle.arrays.ragged import Ragged
from databundle.base import memory
from databundle.tokenizers import giga, load_tokenizer

memory.reserve_heap()
for size in (1 << 20, 2 * memory._RESERVE_BYTES):  # In the reserve, and beyond it.
    before = memory.used_bytes()
    block = np.empty(size, np.uint8)
    assert abs(memory.used_bytes() - before - size) < 1 << 19
    del block
    assert abs(memory.used_bytes() - before) < 1 << 19
    memory.release_freed()

giga._CACHE_BYTES = 1 << 20
model = load_tokenizer("gpt2")._model
engine, generator, recycled = giga.Gigatoken(model, normalized=False), np.random.default_rng(0), 0
for _ in range(6):
    letters = generator.integers(ord("a"), ord("z") + 1, 600_000, np.uint8)
    letters[::12] = ord(" ")
    texts = Ragged(letters, np.arange(0, len(letters) + 1, 6000))
    assert not engine.encode(texts).part(98, 100).differing(model.encode(texts.part(98, 100), True))
    recycled += not engine._idle
assert recycled >= 2
"""


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
def test_growth_is_seen_although_freed_pages_stay():
    subprocess.run([sys.executable, "-c", RECYCLING], check=True, timeout=120)
