"""The formats, by their extensions and their names for --format."""

from databundle.loaders.formats.archives import TAR, ZIP
from databundle.loaders.formats.arrow import ARROW
from databundle.loaders.formats.code import CODE
from databundle.loaders.formats.conll import CONLL, CONLLU
from databundle.loaders.formats.dat import DAT
from databundle.loaders.formats.delimited import CSV, RAW_TSV, TSV
from databundle.loaders.formats.json_array import JSON
from databundle.loaders.formats.jsonl import JSON_LINES
from databundle.loaders.formats.mediawiki import MEDIAWIKI
from databundle.loaders.formats.parquet import PARQUET
from databundle.loaders.formats.text import PLAIN_TEXT
from databundle.loaders.formats.wet import WET
from databundle.loaders.formats.wikiextractor import WIKIEXTRACTOR

FORMATS = {
    **dict.fromkeys(["jsonl", "ndjson", "jsonlines"], JSON_LINES),
    **dict.fromkeys(["text", "txt"], PLAIN_TEXT),
    **dict.fromkeys(["parquet", "pq"], PARQUET),
    **dict.fromkeys(["arrow", "arrows", "feather", "ipc"], ARROW),
    "json": JSON,
    "csv": CSV,
    "tsv": TSV,
    "rawtsv": RAW_TSV,
    "dat": DAT,
    "zip": ZIP,
    "tar": TAR,
    "code": CODE,
    "conll": CONLL,
    "conllu": CONLLU,
    "mediawiki": MEDIAWIKI,
    "wikiextractor": WIKIEXTRACTOR,
    **dict.fromkeys(["wet", "warc", "wat"], WET),  # It tells them apart by their records, and reads only text.
}
# As extensions these mean something else: README.mediawiki is one page of markup, and no dump.
# CoNLL has no text field, so it would fail the reading of a folder that holds other data.
ONLY_BY_FLAG = frozenset(["code", "conll", "conllu", "mediawiki", "wikiextractor"])
KNOWN = (
    "jsonl, json, text, csv, tsv, rawtsv, parquet, arrow, dat, wet, mediawiki, wikiextractor, code, conll, conllu, "
    "zip or tar, with .gz, .zst, .bz2 or .xz if compressed"
)
