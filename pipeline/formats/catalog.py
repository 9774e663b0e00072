"""The output formats, by the names that manifests give them."""

from databundle.base.errors import InputError
from databundle.formats.jsonl import JsonLines
from databundle.formats.llmc import LlmC
from databundle.formats.megatron import MEGATRON
from databundle.formats.nanogpt import NanoGPT
from databundle.formats.nanotron import Nanotron
from databundle.formats.olmo import Olmo
from databundle.formats.parquet import Parquet
from databundle.formats.writer import Writer
from databundle.store.manifest import USUAL_FORMAT, Manifest

WRITERS: dict[str, Writer] = {
    each.name: each for each in (MEGATRON, Parquet(), JsonLines(), NanoGPT(), LlmC(), Olmo(), Nanotron())
}


def writer_of(manifest: Manifest) -> Writer:
    name = manifest["run"].get("format", USUAL_FORMAT)
    if name not in WRITERS:
        raise InputError(f"This run has the format {name!r}, from a newer databundle. Upgrade to read it.")
    return WRITERS[name]
