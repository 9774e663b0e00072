"""Writes one file of rows and its provenance. Each column has token files and a plan of its own, row for row alike."""

import contextlib
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, pairwise
from operator import itemgetter

import numpy as np
import pyarrow as pa

from databundle.arrays.ids import Offsets, is_list, offsets_of
from databundle.arrays.json_cells import JSON
from databundle.arrays.ragged import Ragged
from databundle.base.storage import Sink
from databundle.execution.executor import Executor
from databundle.execution.local import InCaller
from databundle.formats.rows import SEQ_LENGTHS, RowWriter, check_cells
from databundle.layout.spans import PADDING, Opens, Spans, joined_spans, opens_sequence, row_starts
from databundle.layout.token_file import TokenFile
from databundle.run.assembly import Label, Piece, fetched
from databundle.store.commit import Staged
from databundle.store.manifest import VALUES, Column, Pair, file_entries
from databundle.store.provenance import ProvenanceWriter, provenance_of

# The stored bytes of a group of rows, which decide the bytes of a Parquet file. A span takes some too.
GROUP_BYTES, _SPAN_BYTES = 4 << 20, 32

Group = Sequence[Spans]  # The same rows, for each column.


class RowQueue:
    """Hands out a plan by numbers of rows."""

    def __init__(self, blocks: Iterable[Spans]) -> None:
        self._blocks = (block.compress(block["opens"] != Opens.DROPPED_DOCUMENT) for block in blocks)
        self._edges: Offsets = np.zeros(1, np.int64)

    def take(self, count: int) -> Spans:
        pieces = []
        while count:
            if len(self._edges) == 1:
                self._block = next(self._blocks)
                self._edges = _row_edges(self._block)
            taken = min(count, len(self._edges) - 1)
            pieces.append(self._block[self._edges[0] : self._edges[taken]])
            self._edges, count = self._edges[taken:], count - taken
        return joined_spans(pieces)


def _row_edges(spans: Spans) -> Offsets:
    return np.append(row_starts(spans), len(spans))


def row_groups(blocks: Iterable[Spans], others: Sequence[RowQueue], columns: Sequence[Column]) -> Iterator[Group]:
    """The rows of the first column's blocks, with no padding. Where groups end does not depend on the blocks."""
    widths = [np.dtype(column["dtype"]).itemsize for column in columns]

    def numbered() -> Iterator[tuple[int, Group]]:
        before = 0
        for block in blocks:
            group = [block, *(queue.take(len(row_starts(block))) for queue in others)]
            group = [spans.compress(spans["file"] != PADDING) for spans in group]
            parts = [(spans, _row_edges(spans)) for spans in group]
            sizes = (
                offsets_of(s["length"] * width + _SPAN_BYTES)[at] for (s, at), width in zip(parts, widths, strict=True)
            )
            starts = sum(sizes, np.array(before))
            numbers, before = starts[:-1] // GROUP_BYTES, int(starts[-1])
            for first, stop in pairwise([0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)]):
                yield int(numbers[first]), [spans[at[first] : at[stop]] for spans, at in parts]

    for _, pieces in groupby(numbered(), itemgetter(0)):
        yield list(map(joined_spans, zip(*map(itemgetter(1), pieces), strict=True)))


@dataclass(frozen=True)
class RowsPlan:
    folder: str
    label: Label
    columns: Sequence[Column]
    schema: pa.Schema
    groups: Iterable[Group]
    token_files: Mapping[int, str]
    sources: Mapping[int, str]

    def nbytes(self) -> int:
        """The size of a detached plan."""
        return sum(spans.nbytes for group in self.groups for spans in group)

    def detached(self) -> "RowsPlan":
        """The same plan with its groups drawn, and only the names that they use: fit to hand to a worker."""
        groups = list(self.groups)
        files = {n: self.token_files[n] for group in groups for each in group for n in np.unique(each["file"]).tolist()}
        sources = {n: self.sources[n] for group in groups for n in np.unique(group[0]["source"]).tolist()}
        return replace(self, groups=groups, token_files=files, sources=sources)


def assemble_rows(plan: RowsPlan, threads: Executor | None = None) -> Staged:
    label, writer, stem = plan.label, plan.label.writer, f"{plan.folder}/{uuid.uuid4().hex}"
    assert isinstance(writer, RowWriter)
    totals = dict.fromkeys(("documents", "sequences", "tokens", "text_bytes"), 0)
    with contextlib.ExitStack() as stack:
        data, sidecar = (stack.enter_context(Sink(stem + ending)) for ending in (".rows", ".provenance"))
        provenance = ProvenanceWriter(sidecar)
        stack.callback(provenance.abandon)
        results = (threads or InCaller()).map(partial(_encoded, plan, writer), plan.groups)
        stack.callback(results.close)

        def noted() -> Iterator[pa.Buffer]:
            for encoded, spans in results:
                provenance.add(provenance_of(spans, plan.sources), totals["documents"])
                totals["documents"] += len(row_starts(spans))
                totals["sequences"] += int(opens_sequence(spans).sum())
                totals["tokens"] += int(spans["length"].sum())
                totals["text_bytes"] += int(spans["text_bytes"].sum())
                yield encoded
                data.uncache()

        writer.join(noted(), data)
        provenance.close()
        (extension,) = writer.extensions
        pair: Pair = {
            "name": label.name,
            "split": label.split,
            "key": label.key,
            "documents": totals["documents"],
            "sequences": totals["sequences"],
            "tokens": totals["tokens"],
            "padding": 0,
            "text_bytes": totals["text_bytes"],
            "promises": label.promises,
            **file_entries({extension: data.close()}),
            "provenance": sidecar.close(),
        }
    return Staged(pair, {extension: data.address}, sidecar.address)


def _encoded(plan: RowsPlan, writer: RowWriter, group: Group) -> tuple[pa.Buffer, Spans]:
    """With the first column's spans, which gain their sums."""
    leader, cells = group[0].copy(), dict[str, pa.Array]()
    for column, spans in zip(plan.columns, group, strict=True):
        name, dtype = column["name"], np.dtype(column["dtype"])
        # Each file is mapped anew, so that its pages are let go of.
        piece, open_file = Piece(spans, plan.token_files), partial(TokenFile, dtype=dtype)
        values, sums = fetched(plan.label._replace(dtype=dtype), open_file, piece)
        if not cells:
            leader["id_sum"] = sums
        sequences, edges = Ragged(values, offsets_of(spans["length"])), _row_edges(spans)
        rows, kind = Ragged(values, sequences.offsets[edges]), plan.schema.field(name).type
        check_cells(name, rows.lengths)
        if "holds" not in column:
            cells[name] = pa.ListArray.from_arrays(rows.offsets, values.astype(np.int32, copy=False))
        elif column["holds"] == VALUES:
            cells[name] = pa.ExtensionArray.from_storage(JSON, rows.strings().cast(pa.string()))
        elif is_list(kind):
            cells[name] = pa.ListArray.from_arrays(edges, sequences.strings().cast(pa.string()))
        else:
            cells[name] = rows.strings().cast(pa.string())
    schema = plan.schema
    if plan.label.promises["packed_length"]:
        cells[SEQ_LENGTHS] = pa.ListArray.from_arrays(_row_edges(leader), leader["length"].astype(np.int32))
        schema = schema.append(pa.field(SEQ_LENGTHS, cells[SEQ_LENGTHS].type))
    return writer.encode(pa.table(cells), schema), leader
