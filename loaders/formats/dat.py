"""lm_dataformat's .dat: each document follows its length in bytes, written as 16 digits."""

from collections.abc import Iterator
from itertools import count

from databundle.base.errors import InputError
from databundle.loaders.blocks import read_blocks
from databundle.loaders.cutting import Entry, Format, Piece
from databundle.loaders.formats.text import parse_whole
from databundle.loaders.limits import check_record_size

_DIGITS = 16


def _cut(entry: Entry) -> Iterator[Piece]:
    source = entry.source._replace(unit="document")
    for number in count(1):
        if not (digits := entry.stream.read(_DIGITS)):
            return
        if len(digits) < _DIGITS or not digits.isdigit():
            raise InputError(
                f"{source.place(number)}: there is no length of {_DIGITS} digits, as lm_dataformat's .dat has. "
                "The file is damaged, or needs another --format."
            )
        check_record_size(size := int(digits), source.place(number), "The file may be damaged.")
        data = bytearray()
        for block in read_blocks(entry.stream, size):
            data += block
        if len(data) < size:
            raise InputError(f"{source.place(number)}: the file is cut short. Fetch it again.")
        yield Piece(parse_whole, source, data, size + _DIGITS, number)


DAT = Format("dat", _cut)
