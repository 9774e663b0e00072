"""A limit on the documents that are read: finds where the last of them lies, so that the input can end there."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace

from databundle.base.settings import batch_bytes
from databundle.loaders.discovery import looked_up
from databundle.loaders.partitions import End, Input, pieces_of, ranges_of, small_pieces


def first_inputs(inputs: Iterable[Input], limit: int) -> list[Input]:
    """The files that hold the first documents, the last with its end. They are then shared out like any others.

    This reads one piece at a time and nothing ahead, so what lies further on can neither delay it nor fail it.
    """
    taken: list[Input] = []
    left, bad = limit, 0
    for each in map(looked_up, inputs):
        for start, stop in ranges_of(each):
            stored = start
            with contextlib.closing(pieces_of(each, start, stop)) as pieces:
                for number, piece in enumerate(small_pieces(pieces)):
                    stored += piece.stored_bytes
                    if piece.parser is None:
                        continue
                    batch = piece.parser([piece], replace(each.options, max_rows=left))
                    bad += len(batch.bad)
                    if len(batch) >= left or bad > each.options.max_errors:  # Reading the rows will report those.
                        return [*taken, each._replace(end=End(start, number, left, stored, batch_bytes()))]
                    left -= len(batch)
        taken.append(each)
    return taken
