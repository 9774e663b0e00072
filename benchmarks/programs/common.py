"""What the peers share. It imports only NumPy, as they run in environments of their own."""

import argparse
import hashlib
import json
import struct
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

Ids = npt.NDArray[np.integer[Any]]


def arguments(*switches: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("input")
    parser.add_argument("tokenizer", help="a tokenizer.json")
    parser.add_argument("--eod", type=int, help="the id to append to each document")
    for switch in switches:
        parser.add_argument(switch, action="store_true")
    return parser.parse_args()


def read_documents(path: str) -> Iterator[str]:
    if path.endswith(".zip"):
        with zipfile.ZipFile(path) as archive:
            yield from (archive.read(name).decode() for name in archive.namelist())
    else:
        with open(path, "rb") as lines:
            yield from (json.loads(line)["text"] for line in lines)


def write_pair(batches: Iterable[tuple[Ids, npt.ArrayLike]], vocab_size: int, eod: int | None) -> None:
    """Write out.bin and out.idx, from batches of flat ids and the lengths of their documents."""
    dtype, code = (np.dtype("<u2"), 8) if vocab_size < 65500 else (np.dtype("<i4"), 4)
    all_lengths = []
    with open("out.bin", "wb") as data:
        for ids, lengths in batches:
            ids = ids.astype(dtype)
            (ids if eod is None else np.insert(ids, np.cumsum(lengths), eod)).tofile(data)
            all_lengths.append(np.asarray(lengths, "<i8") + (eod is not None))
    sizes = np.concatenate(all_lengths)
    with open("out.idx", "wb") as index:
        index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sizes), len(sizes) + 1))
        index.write(sizes.astype("<i4").tobytes())
        index.write(((np.cumsum(sizes) - sizes) * dtype.itemsize).tobytes())
        index.write(np.arange(len(sizes) + 1, dtype="<i8").tobytes())


def flat(documents: list[Ids]) -> tuple[Ids, list[int]]:
    return np.concatenate(documents), list(map(len, documents))


def report(seconds: float, results: Iterable[object] | None = None) -> None:
    """Tell the benchmark how long the part that counts took, and what to compare."""
    digest = None if results is None else hashlib.sha256(json.dumps(list(results)).encode()).hexdigest()
    print(json.dumps({"seconds": seconds, "digest": digest}))
