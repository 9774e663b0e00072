"""MediaWiki's XML dumps: one document an article, from its last revision.

Each page is parsed by itself, so a damaged one costs no other, and no entity that the dump declares is expanded.
"""

import html
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from databundle.arrays.batch import Batch, Source
from databundle.base.errors import InputError
from databundle.base.terminal import log, printable
from databundle.loaders.blocks import text_blocks, with_head
from databundle.loaders.cutting import Entry, Format, Options, Piece
from databundle.loaders.limits import check_record_size
from databundle.loaders.records import Refused, RowBuilder, invalid_bytes

REDIRECTS = "redirects left out"
OTHER_NAMESPACES = "pages of other namespaces left out"
OLD_REVISIONS = "earlier revisions left out"
CUT_OFF = "pages cut off by the end of a dump"

# Text cannot hold these tags, as its "<" is escaped.
_OPEN, _CLOSE, _REVISION = b"<page>", b"</page>", b"<revision>"
_HEAD_BYTES = 64 << 10
_ROOT = re.compile(rb"<(?:mediawiki[\s>]|page>)")
_NAMESPACE = re.compile(rb"<namespace\s[^<>]*>([^<]+)</namespace>")
_NO_ARTICLE = re.compile(rb"<(?:ns>\s*(?P<ns>-?[1-9])|redirect[\s/>])")
_REDIRECT = re.compile(r"\s*#redirect[^\[]{0,12}\[\[", re.IGNORECASE)
# For a dump that lists none.
_USUAL_NAMESPACES = frozenset(
    name + talk
    for name in ("User", "Wikipedia", "Project", "File", "Image", "MediaWiki", "Template", "Help", "Category", "Portal")
    for talk in ("", " talk")
) | {"Talk"}


class _Pages(NamedTuple):
    xml: bytearray  # It ends with a page.
    namespaces: frozenset[str]
    counts: dict[str, int]  # What the cutting has left out.


def _cut(entry: Entry) -> Iterator[Piece]:
    source = entry.source._replace(unit="page")
    head, blocks = with_head(text_blocks(entry, verbatim=True), _HEAD_BYTES)
    if head and not _ROOT.search(head):
        raise InputError(
            f"{source.place()} is not a MediaWiki dump: it has no <mediawiki> tag. "
            "Leave it out with --exclude, or pass another --format."
        )
    listed = _NAMESPACE.findall(head.partition(_OPEN)[0])
    namespaces = frozenset(html.unescape(name.decode(errors="replace")) for name in listed) or _USUAL_NAMESPACES
    data, number, revisions = bytearray(), 1, 0
    for block in blocks:
        old = len(data)
        data += block
        if (last := data.rfind(_CLOSE, max(old - len(_CLOSE), 0))) >= 0:
            rest = data[last + len(_CLOSE) :]
            del data[last + len(_CLOSE) :]
            count = data.count(_CLOSE)
            pages = _Pages(data, namespaces, {OLD_REVISIONS: revisions})
            yield Piece(_parse, source, pages, len(data), number, records=count)
            data, number, revisions = rest, number + count, 0
        elif data.find(_REVISION, max(old - len(_REVISION), 0)) >= 0:
            revisions += _drop_earlier_revisions(data)
        check_record_size(len(data), source.place(number), "Is a </page> missing there?")
    rest = data.strip()
    if _OPEN in rest or (rest and _OPEN.startswith(rest)):
        log.warning("%s is cut off by the end of the dump, and is left out.", printable(source.place(number)))
        yield Piece(_parse, source, _Pages(bytearray(), namespaces, {CUT_OFF: 1}))
    elif head and b"</mediawiki>" not in rest:
        log.warning("%s ends without </mediawiki>, so it may be cut short.", printable(source.place()))


def _drop_earlier_revisions(page: bytearray) -> int:
    """The whole history of one page can take many gigabytes."""
    first, last = page.find(_REVISION), page.rfind(_REVISION)
    count = page.count(_REVISION, first, last)
    if count != page.count(b"</revision>", first, last) or page.find(_OPEN, first) >= 0:
        return 0  # The parser must see this damage.
    del page[first:last]
    return count


def _parse(pieces: Sequence[Piece], options: Options) -> Batch:
    counts = Counter[str]()

    def records() -> Iterator[tuple[Source, int, object]]:
        for piece in pieces:
            xml, namespaces, left_out = piece.data
            counts.update(left_out)
            for number, page in enumerate(xml.split(_CLOSE)[:-1], piece.first_line):
                if record := _record(page, namespaces, counts, options):
                    yield piece.source, number, record

    batch = RowBuilder(options).add_all(records()).batch()
    for what, count in counts.items():
        batch = batch.counted(what, count)
    return batch


def _record(
    xml: bytearray, namespaces: frozenset[str], counts: Counter[str], options: Options
) -> dict[str, str] | Refused | None:
    """None for a page that is no article. `xml` stops before the closing tag."""
    if (start := xml.find(_OPEN)) < 0:
        return Refused("bad XML", "The page has no <page> tag.")
    # Most pages are no articles, and say so before their first revision.
    if mark := _NO_ARTICLE.search(xml, start, max(xml.find(_REVISION), 0)):
        if xml.find(_OPEN, start + 1) >= 0:
            return Refused("bad XML", "A page has no </page>, and runs into the next.")
        counts[OLD_REVISIONS] += max(xml.count(_REVISION) - 1, 0)
        counts[OTHER_NAMESPACES if mark["ns"] else REDIRECTS] += 1
        return None
    del xml[:start]
    xml += _CLOSE
    try:
        page = ElementTree.fromstring(xml)
    except ElementTree.ParseError as error:
        try:
            xml.decode()
        except UnicodeDecodeError as invalid:
            return invalid_bytes(invalid, options)
        return Refused("bad XML", f"Bad XML: {error} of the page.")
    title, revisions = page.findtext("title"), page.findall("revision")
    text = revisions[-1].find("text") if revisions else None
    if title is None or text is None or len(text):
        return Refused("bad XML", "The page lacks a <title>, or a <revision> whose <text> is only text.")
    counts[OLD_REVISIONS] += len(revisions) - 1
    # Old dumps have neither <ns> nor <redirect>.
    prefix, colon, _ = title.partition(":")
    if colon and prefix in namespaces and page.find("ns") is None:
        counts[OTHER_NAMESPACES] += 1
    elif _REDIRECT.match(text.text or ""):
        counts[REDIRECTS] += 1
    else:
        return {"text": text.text or "", "title": title}
    return None


MEDIAWIKI = Format("MediaWiki", _cut, fields=("title",))
