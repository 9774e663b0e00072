"""The report's sections on dropped documents: by source, by the copy that stayed, and by benchmark item."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import pyarrow.compute as pc

from databundle.analysis import figures
from databundle.analysis.findings import Review
from databundle.analysis.markup import Content, Html, bar, section, table, tag
from databundle.analysis.survey import MOST_SOURCES, OTHER_SOURCES
from databundle.arrays.batch import Source
from databundle.base.terminal import counted
from databundle.store.benchmarks import benchmark_line, benchmarks_of
from databundle.tools.matches import item_hits, largest_clusters, listed, with_earlier, written_texts
from databundle.tools.stored_run import StoredRun

_IN_VIEW, _LISTED = 10, 1000
_EXCERPT_TOKENS, _EXCERPT_CHARACTERS = 800, 200


def loss_sections(review: Review) -> Iterator[Content]:
    """They are of the whole run, so one pair's report has none."""
    run = review.survey.run
    if run.manifest and run.is_whole:
        yield _by_source(review)
        yield _clusters(review)
        yield _benchmarks(review)


def _listing(header: Sequence[str], rows: Sequence[Sequence[Content]], total: int) -> Content:
    rest = rows[_IN_VIEW:]
    title = f"The next {len(rest):,}" + f" of {total - _IN_VIEW:,}" * (total > len(rows))
    return [table(header, rows[:_IN_VIEW]), tag("details", tag("summary", title), table(header, rest)) if rest else ""]


def _dropped_by_source(run: StoredRun) -> tuple[dict[Source, Counter[str]], Counter[Source]]:
    """The documents for each reason, and their bytes. Sources are those of the survey."""
    assert run.manifest
    one_input = sum(len(reading["inputs"]) for reading in run.manifest["run"]["readings"]) == 1
    reasons: dict[Source, Counter[str]] = defaultdict(Counter)
    sizes: Counter[Source] = Counter()
    for rows in listed(run, ["reason", "file", "member", "line", "text_bytes"]):
        rows = rows.unify_dictionaries().append_column("numbered", pc.greater(rows["line"], 0))
        groups = rows.group_by(["reason", "file", "member", "numbered"], use_threads=False)
        for each in groups.aggregate([([], "count_all"), ("text_bytes", "sum")]).to_pylist():
            source = Source(each["file"], each["member"] if one_input or each["numbered"] else "")
            source = source if source in reasons or len(reasons) < MOST_SOURCES else OTHER_SOURCES
            reasons[source][each["reason"]] += each["count_all"]
            sizes[source] += each["text_bytes_sum"]
    return reasons, sizes


def _by_source(review: Review) -> Html | None:
    written = review.survey.sources
    reasons, sizes = _dropped_by_source(review.survey.run)

    def row(source: Source) -> list[Content]:
        lost, [(reason, most)] = reasons[source].total(), reasons[source].most_common(1)
        known = source != OTHER_SOURCES and (source in written or OTHER_SOURCES not in written)
        read = lost + written.get(source, Counter())["documents"] if known else None
        share = [figures.share(lost / read), bar(lost / read)] if read else figures.MISSING
        main = reason + f" ({figures.share(most / lost)})" * (most < lost)
        size = figures.size(sizes[source] or None)
        return [review.name(source), figures.count(read), figures.count(lost), share, size, main]

    ranked = sorted(reasons, key=lambda source: (-reasons[source].total(), source))
    header = ["source", "read", "dropped", "share", "text dropped", "main reason"]
    return section("Loss by source", _listing(header, [*map(row, ranked[:_LISTED])], len(ranked))) if ranked else None


def _clusters(review: Review) -> Html | None:
    run = review.survey.run
    clusters, unseen = largest_clusters(run, _IN_VIEW)
    if not (clusters or unseen):
        return None
    texts = written_texts(with_earlier(run), {each.kept for each in clusters}, _EXCERPT_TOKENS)
    shown = []
    for kept, dropped in clusters:
        text = " ".join(texts.get(kept, "").split())
        excerpt: Content = text[:_EXCERPT_CHARACTERS] + "…" * (len(text) > _EXCERPT_CHARACTERS)
        if kept not in texts:
            excerpt = tag("i", "Not in the shards: a later step dropped it, or its run is gone.")
        caption = tag("figcaption", tag("b", f"{dropped:,} dropped"), f" · kept: {review.name(*kept)}")
        shown.append(tag("figure", caption, tag("div.tokens", excerpt, dir="auto")))
    note = "`inspect PREFIX --dropped` shows dropped documents beside the kept copy."
    if unseen and (len(clusters) < _IN_VIEW or unseen >= clusters[-1].dropped):
        note += f" There are too many clusters to count all: any that lost up to {unseen:,} may be missing here."
    return section("Largest clusters of duplicates", shown, note=note)


def _benchmarks(review: Review) -> Html | None:
    run = review.survey.run
    assert run.manifest
    if not (records := benchmarks_of(run.manifest)):
        return None
    hits = item_hits(run)
    ranked = sorted(hits, key=lambda place: (-hits[place], place))[:_LISTED]
    rows: list[list[Content]] = [
        [review.name(*place), [figures.count(hits[place]), bar(hits[place] / hits[ranked[0]])]] for place in ranked
    ]
    listing = _listing(["item", "documents dropped"], rows, len(hits)) if hits else None
    note = (
        f"{counted(len(hits), 'item')} found. A document counts for each item that it matches. "
        "`inspect --benchmarks` lists them all, and those that are too short."
    )
    return section("Benchmarks", (tag("p", benchmark_line(record)) for record in records), listing, note=note)
