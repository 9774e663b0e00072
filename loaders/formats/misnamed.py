"""Looks at the start of what is about to be read as plain text, and refuses what is something else."""

import codecs
import json
import re

from databundle.base.errors import InputError
from databundle.base.terminal import log, printable
from databundle.loaders.cutting import Entry

HEAD_BYTES = 16 << 10

# By the name for --format: what it is called, and how it begins once its line ends are "\n".
_SIGNATURES = {
    "gz": ("gzip data", rb"\x1f\x8b\x08"),
    "zst": ("zstd data", rb"\x28\xb5\x2f\xfd"),
    "bz2": ("bzip2 data", rb"BZh[1-9]1AY&SY"),
    "xz": ("xz data", rb"\xfd7zXZ\0"),
    "zip": ("a zip archive", rb"PK\x03\x04"),
    "tar": ("a tar archive", rb"[\s\S]{257}ustar(?:\0|  \0)"),
    "parquet": ("Parquet", rb"PAR1\x15"),
    "arrow": ("Arrow", rb"ARROW1\0|\xff{4}[\s\S]{3}\0\x10\0"),
    "wet": ("WARC records, as in a WET file", rb"WARC/1\.[01]\n(?:.+\n)*?WARC-"),
    "wikiextractor": ("wikiextractor's <doc> tags", rb'\s*<doc id="[^"\n]*"(?: revid="\d*")? url=".*" title=".*">\n'),
}
_SIGNATURE = re.compile(b"|".join(b"(?P<%b>%b)" % (name.encode(), start) for name, (_, start) in _SIGNATURES.items()))
_COMPRESSIONS, _ARCHIVES = ("gz", "zst", "bz2", "xz"), ("zip", "tar")
_DUMP = re.compile(rb"\s*(?:<\?xml[^>]*>\s*)?<mediawiki[\s>]")
_JSON_START = re.compile(rb'\s*+(?:\{\s*+"|\[\s*+[{"])')
_LONGEST_JSON_TOKEN = 32  # Strings aside.


def check_text(head: bytes, entry: Entry) -> None:
    """`head` is the first HEAD_BYTES of the text. After --format text, only NULs are refused."""
    if not {"text", "txt"} & set((entry.options.format or "").lower().split(".")):
        if found := _SIGNATURE.match(head):
            raise _misnamed(entry, name := found.lastgroup or "", _SIGNATURES[name][0])
        if _JSON_START.match(head) and (json_format := _json_format(head, entry)):
            raise _misnamed(entry, json_format, "JSON Lines" if json_format == "jsonl" else "JSON")
        if _DUMP.match(head):
            hint = "%s is a MediaWiki dump, and is read as raw XML. For its articles, pass --format mediawiki."
            log.warning(hint, printable(entry.source.place()))
    if b"\0" in head:
        _check_nuls(head, entry)


def _misnamed(entry: Entry, name: str, what: str) -> InputError:
    if name in _COMPRESSIONS and entry.kind.compression:
        remedy = "It is compressed twice: unpack it once."
    elif name in _COMPRESSIONS:
        remedy = f"Add .{name} to its name, or pass --format {name} (for JSON Lines, --format jsonl.{name})."
    elif name in _ARCHIVES and entry.depth:
        remedy = f"Unpack the outer archive, and add .{name} to this member's name."
    elif name == "wikiextractor":
        remedy = "For its articles, pass --format wikiextractor. To keep the tags, pass --format text."
    else:
        remedy = f"Pass --format {name}, or give it the extension .{name} if other files have other formats."
        if name in ("json", "jsonl", "wet"):
            remedy += " To read it as it stands, pass --format text."
    return InputError(f"{entry.source.place()} is named like plain text, but holds {what}. {remedy}")


def _json_format(head: bytes, entry: Entry) -> str | None:
    """None for text that only begins like JSON."""
    text = head.decode(errors="replace").lstrip()
    try:
        first, end = json.JSONDecoder(parse_int=str).raw_decode(text)
    except RecursionError:
        return None
    except json.JSONDecodeError as error:
        runs_on = error.msg.startswith("Unterminated") or error.pos > len(text) - _LONGEST_JSON_TOKEN
        if len(head) < HEAD_BYTES or not runs_on:
            return None
        return "json" if text.startswith("[") or "\n" in text else "jsonl"
    is_line = isinstance(first, dict) and "\n" not in text[:end]
    if rest := text[end:].strip():
        return "jsonl" if is_line and rest.startswith("{") else None
    # Among millions of web pages in .txt files, a few are JSON. They have no field of text.
    is_named_text = ".txt" in (entry.source.member or entry.source.file).rpartition("/")[2].lower()
    if is_named_text and isinstance(first, dict) and first.keys().isdisjoint(entry.options.chat or entry.options.keys):
        return None
    return "jsonl" if is_line else "json"


def _check_nuls(head: bytes, entry: Entry) -> None:
    options, nuls = entry.options, head.count(0)
    # In UTF-16, half the bytes of English are NULs, but in Russian or Greek only those of spaces and punctuation.
    is_full = nuls >= max(4, len(head) / 20) or nuls * 2 == len(head) > 2
    if not is_full or "\0" in (options.doc_separator or ""):
        return
    if options.max_errors and not (options.split_docs or options.doc_separator) and not _is_utf8(head):
        return  # The whole file is one bad record, which may be skipped.
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    else:
        encoding = "utf-16-le" if head[1::2].count(0) * 2 >= nuls else "utf-16-be"
    remedy = f"If it is UTF-16, pass --encoding {encoding}." if options.is_utf8 else "Check --encoding."
    raise InputError(
        f"{entry.source.place()} is full of NUL bytes. {remedy} If it is not text, leave it out with --exclude."
    )


def _is_utf8(head: bytes) -> bool:
    try:
        codecs.utf_8_decode(head, "strict", False)  # It may stop inside a character.
    except UnicodeDecodeError:
        return False
    return True
