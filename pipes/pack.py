"""Pack documents into rows of one length."""

from databundle.arrays.ids import Marks
from databundle.base.errors import UsageError
from databundle.layout.arrangement import Packing
from databundle.pipes.pipe import Pipe, change_streams
from databundle.pipes.special_ids import choose_pad_id
from databundle.recipe.stream import Stream
from databundle.tables.bundle import DataBundle

METHODS = ("concat", "best-fit")


class Pack(Pipe):
    """Makes rows of exactly `seq_length` ids, losing none. Only the ids and `document_lengths` remain as fields.

    "concat" joins all the documents and cuts wherever a row is full; only the last row is padded.
    "best-fit" cuts only documents that are longer than a row, uses their pieces to fill gaps, and pads the rest.
    """

    def __init__(
        self, seq_length: int, method: str = "concat", pad_token: str | None = None, field_name: str = "input_ids"
    ) -> None:
        if method not in METHODS:
            raise UsageError(f"--pack is one of {METHODS}, not {method!r}.")
        if not isinstance(seq_length, int) or not 0 < seq_length < 2**31:
            raise UsageError(f"--pack needs a positive --seq-length, such as 2048, not {seq_length!r}.")
        self._seq_length = seq_length
        self._method = method
        self._pad_token = pad_token
        self._field = field_name

    def process(self, data_bundle: DataBundle) -> DataBundle:
        change_streams(data_bundle, self._field, self._unpadded)
        pad_id = choose_pad_id(data_bundle, self._field, self._pad_token)
        packing = Packing(self._method, self._seq_length, self._field, pad_id)
        return change_streams(data_bundle, self._field, lambda stream: stream.arranged(packing=packing))

    def _unpadded(self, stream: Stream) -> Stream:
        if stream.arrangement.packing or stream.marks.get(self._field, Marks()).pad is not None:
            raise UsageError(f"{self._field!r} is padded or packed already, and packing would keep that padding.")
        return stream
