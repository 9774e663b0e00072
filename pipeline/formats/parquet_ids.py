"""A column of ids as Parquet pages, at about the speed of a copy. Arrow takes longer over it than tokenizing does.

Parquet has no 16-bit integers, but a dictionary's indexes may be 16 bits wide, and then they are packed already.
The numbers are those of parquet.thrift.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from isal import isal_zlib

from databundle.arrays.ids import Ids, unnest
from databundle.formats.thrift import I32, I64, LIST, STRUCT, Struct, encoded_struct, varint

_DATA_PAGE, _DICTIONARY_PAGE = (0, 5), (2, 7)  # The type of a page, and the field for its own header.
_PLAIN, _RLE, _RLE_DICTIONARY = 0, 3, 8
_PRESENT = b"\3"  # The definition level of an item in a list, where either could be null.
_BITS = 16
_MOST = 1 << 24  # Of ids in a page, and in a vocabulary.


class IdPages(NamedTuple):
    dictionary: bytes
    data: bytes
    values: int

    def metadata(self, start: int) -> Struct:
        """The entries of a ColumnMetaData that these pages decide."""
        size = len(self.dictionary) + len(self.data)
        numbers = {5: self.values, 6: size, 7: size, 9: start + len(self.dictionary), 11: start}
        uncompressed: Struct = {2: [LIST, (I32, [_PLAIN, _RLE, _RLE_DICTIONARY])], 4: [I32, 0]}
        return uncompressed | {number: [I64, value] for number, value in numbers.items()}


def id_pages(column: pa.Array) -> IdPages | None:
    """None for what is left to Arrow: an empty or huge row, too many different ids, or too few to pay a dictionary."""
    items, offsets = unnest(column)
    ids = items.to_numpy()
    if not np.diff(offsets).all() or ids.min() < 0 or not (size := int(ids.max()) + 1) <= len(ids) <= _MOST:
        return None
    if size <= 1 << _BITS:
        entries, indexes = np.arange(size), ids.astype("<u2")
    else:
        entries = np.flatnonzero(np.bincount(ids))
        if len(entries) > 1 << _BITS:
            return None
        places = np.zeros(size, "<u2")
        places[entries] = np.arange(len(entries))
        indexes = places.take(ids)
    continues = np.ones(len(ids), bool)
    continues[offsets[:-1]] = False
    levels = [_packed_run(np.packbits(continues, bitorder="little"), len(ids), 1), [varint(len(ids) << 1), _PRESENT]]
    pieces = [piece for run in levels for piece in (sum(map(len, run)).to_bytes(4, "little"), *run)]
    pieces += [bytes([_BITS]), *_packed_run(indexes, len(ids), _BITS)]
    return IdPages(
        _page(_DICTIONARY_PAGE, [len(entries), _PLAIN], entries.astype("<i4").tobytes()),
        _page(_DATA_PAGE, [len(ids), _RLE_DICTIONARY, _RLE, _RLE], b"".join(pieces)),
        len(ids),
    )


def _packed_run(packed: Ids, count: int, bits: int) -> list[Any]:
    """It is filled up to a multiple of eight values."""
    groups = -(-count // 8)
    return [varint(groups << 1 | 1), packed.view(np.uint8).data, bytes(groups * bits - packed.nbytes)]


def _page(kind: tuple[int, int], own_header: list[int], body: bytes) -> bytes:
    checksum = int(np.uint32(isal_zlib.crc32(body)).view(np.int32))
    header = _integers([kind[0], len(body), len(body), checksum]) | {kind[1]: [STRUCT, _integers(own_header)]}
    return encoded_struct(header) + body


def _integers(values: list[int]) -> Struct:
    return {number: [I32, value] for number, value in enumerate(values, 1)}
