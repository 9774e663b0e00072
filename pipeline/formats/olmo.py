"""OLMo-core's .npy files, which have no NumPy header, with dolma's list of documents beside each."""

import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from databundle.arrays.schema import PER_TOKEN, Field
from databundle.base.errors import UsageError
from databundle.base.terminal import log
from databundle.formats.flat import FlatWriter, before_number
from databundle.formats.flat_reader import stretches
from databundle.formats.outline import Outline
from databundle.store.manifest import Key, Manifest, Pair, Places, Promises, Run

_MASKS = ("labels", "loss_mask")
_UINT8_IDS = 1 << 8
_GZIP = 16 + zlib.MAX_WBITS
_UNFIT_FOR_A_CELL = re.compile(r'[%,"\x00-\x1f]')  # OLMo-core splits lines at commas, and knows no quotes.


class Olmo(FlatWriter):
    name, trainer = "olmo", "OLMo-core"
    extensions = (".npy", ".csv.gz")
    takes_labels = True

    def dtype(self, vocab_size: int) -> np.dtype[Any]:
        return np.dtype("u1") if vocab_size <= _UINT8_IDS else super().dtype(vocab_size)

    def stored_key(self, key: Key, field: Field) -> Key:
        role = field.parallel.role if field.parallel and field.parallel.role in _MASKS else key["field"]
        if role not in _MASKS or key["vocab_size"]:
            return super().stored_key(key, field)
        if not field.parallel:
            raise UsageError(
                f"To become a label mask, {role!r} must go token by token with the ids. "
                f"Say so with `set_per_token({role!r}, pad_val={PER_TOKEN[role]})`."
            )
        return {**key, "dtype": "uint8", "follows": field.parallel.ids, "masked": PER_TOKEN[role]}

    def check_run(self, run: Run, *, incremental: bool) -> None:
        super().check_run(run, incremental=incremental)
        unmasked = {key["field"] for key in run["keys"].values()}
        for key in (key for key in run["keys"].values() if "masked" in key):
            if key["follows"] not in unmasked:
                raise UsageError(f"OLMo-core takes one label mask beside {key['follows']!r}. Write those two fields.")
            unmasked.remove(key["follows"])

    def index_files(self, outline: Outline) -> Mapping[str, Iterable[bytes]]:
        return {".csv.gz": _gzipped(_document_lines(outline))}

    def instructions(self, places: Places, manifest: Manifest, key: str) -> list[tuple[str, str]]:
        keys = manifest["run"]["keys"]
        if "masked" in (described := keys[key]):
            return []
        masks = [name for name, each in keys.items() if each.get("follows") == described["field"]]
        splits = self.by_split(manifest, key)
        promises = next(iter(splits.values()))[0]["promises"]
        lines = [("For OLMo-core", f"tokenizer = {_tokenizer_config(described, promises)}")]
        for split, pairs in splits.items():
            arguments = [
                f"paths=[{_pattern(places, pairs)!r}]",
                *(f"label_mask_paths=[{_pattern(places, self.by_split(manifest, mask)[split])!r}]" for mask in masks),
                "expand_glob=True",
                f"sequence_length={pairs[0]['promises']['packed_length'] or 'SEQUENCE_LENGTH'}",
                "tokenizer=tokenizer",
                f"dtype=NumpyDatasetDType.{described['dtype']}",
            ]
            variable = split if split.isidentifier() else "data"
            lines.append(("", f"{variable} = NumpyFSLDatasetConfig({', '.join(arguments)})"))
        return lines

    def warn_of_own_traps(self, places: Places, manifest: Manifest, pairs: Sequence[Pair]) -> None:
        if len({pair["split"] for pair in pairs}) < len(pairs) and not pairs[0]["promises"]["packed_length"]:
            log.info("OLMo-core leaves out what is less than a sequence at the end of each shard.")


def _pattern(places: Places, pairs: Sequence[Pair]) -> str:
    """OLMo-core's patterns know only stars. The 0 keeps other keys out, up to 100,000 shards."""
    return before_number(places, pairs[0]) + "0*.npy"


def _tokenizer_config(key: Key, promises: Promises) -> str:
    eod = _first_known(promises["eod_id"], key["special_ids"].get("eod"), "EOS_ID")
    pad = _first_known(promises["pad_id"], key["special_ids"].get("pad"), eod)
    return f"TokenizerConfig(vocab_size={key['vocab_size'] or 'VOCAB_SIZE'}, eos_token_id={eod}, pad_token_id={pad})"


def _first_known(*values: object) -> object:
    return next(value for value in values if value is not None)


def _document_lines(outline: Outline) -> Iterator[pa.Buffer]:
    """start, end, the document's number in the shard, its file, and its line there."""
    import pyarrow.csv

    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    for starts, ends, rows in stretches(outline.provenance, outline.row_length):
        names = rows["file"].dictionary.to_pylist()
        files = pa.array([_UNFIT_FOR_A_CELL.sub(lambda found: f"%{ord(found[0]):02X}", name) for name in names])
        columns = [starts, ends, rows["document"], files.take(rows["file"].indices), rows["line"]]
        sink = pa.BufferOutputStream()
        pyarrow.csv.write_csv(pa.table(columns, ["start", "end", "id", "source", "row"]), sink, options)
        yield sink.getvalue()


def _gzipped(pieces: Iterable[pa.Buffer]) -> Iterator[bytes]:
    compressor = zlib.compressobj(1, wbits=_GZIP)
    yield from map(compressor.compress, pieces)
    yield compressor.flush()
