"""write_report: one HTML page that shows what a run holds, and what looks wrong in it."""

import os
import posixpath
import shlex
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np

from databundle.analysis import charts, excerpts, figures
from databundle.analysis.findings import Review
from databundle.analysis.losses import loss_sections
from databundle.analysis.markup import Content, Html, bar, page, picture, section, table, tag
from databundle.analysis.survey import Survey, Totals
from databundle.arrays.batch import Source
from databundle.base import storage
from databundle.base.addresses import redact
from databundle.base.errors import InputError, UsageError
from databundle.base.terminal import counted, noun_for, progress_bar
from databundle.run.summary import BAD_RECORDS
from databundle.store.conversations import learned_share
from databundle.store.dropped import DROPPED_LIST, UNLISTED_BECAUSE, Loss, no_loss
from databundle.store.manifest import KeyCounts, losses_of
from databundle.tokenizers import Tokenizer, TokenVocabulary
from databundle.tools import pair_checks
from databundle.tools.stored_run import Prefix, StoredRun

_SOURCES_IN_VIEW, _SOURCES_LISTED, _SOURCES_CHARTED = 20, 5000, 12
_TOKEN_COLUMNS, _TOKENS_IN_A_COLUMN = 3, 10
_TOTALS = ("documents", "tokens", "share of tokens", "text", "bytes a token", "unknown")


def write_report(prefix: Prefix, output: Prefix | None = None, *, tokenizer: str | Tokenizer | None = None) -> str:
    """Describe a run, or one pair, in a page that needs no network. Returns where the page is.

    By default that is `<prefix>.meta/report.html`. `tokenizer` gives the vocabulary where no manifest does.
    """
    if output is not None and not os.fspath(output).lower().endswith((".html", ".htm")):
        raise UsageError(f"The name of a report ends in .html, and {redact(os.fspath(output))} does not.")
    charts.require_matplotlib()
    run = StoredRun.open(prefix)
    pairs = run.without_labels().pairs
    surveys = [_prepare(run, key, tokenizer) for key in dict.fromkeys(pair.key for pair in pairs)]
    with progress_bar(sum(pair.dataset.num_tokens for pair in pairs), "reading", unit=" tokens") as progress:
        for survey in surveys:
            survey.read(progress)
    reviews = list(map(Review, surveys))
    one_of_many = run.manifest is not None and not run.is_whole
    name = run.pairs[0].name if one_of_many else posixpath.basename(run.places.prefix)
    header = tag("header", tag("h1", name), tag("p.note", _subtitle(surveys)))
    keys = ([[tag("h2.key", f"Key: {each.survey.key}")] * (len(reviews) > 1), _key(each)] for each in reviews)
    default = run.places.sidecar(f"report-{name}.html" if one_of_many else "report.html")
    address = default if output is None else storage.absolute(os.fspath(output))
    storage.put(address, page(f"{name}: databundle report", header, keys, _left_out(run), _making(reviews[0])))
    return address


def _prepare(run: StoredRun, key: str, tokenizer: str | Tokenizer | None) -> Survey:
    survey, described = Survey(run, key, run.vocabulary(key, tokenizer)), run.described(key)
    given = survey.vocabulary.tokenizer.fingerprint if isinstance(survey.vocabulary, TokenVocabulary) else None
    if tokenizer is not None and described and described["fingerprint"] not in (None, given):
        made_with = described["tokenizer"] or "a word vocabulary"
        raise InputError(f"{redact(run.places.prefix)} was made with {made_with}. Leave out --tokenizer.")
    for pair in survey.pairs:
        pair.check_structure()
        if pair.record:  # The provenance is only true of the index that it was written with.
            pair_checks.check_index_files(pair)
            pair_checks.check_file(run.places.provenance(pair.name), pair.record["provenance"])
    return survey


def _subtitle(surveys: Sequence[Survey]) -> str:
    facts = []
    for survey in surveys:
        vocabulary, record = survey.vocabulary, survey.pairs[0].record
        if survey.run.holds_text:
            facts.append("text, of which each byte counts as a token")
            continue
        if isinstance(vocabulary, TokenVocabulary):
            facts.append(f"tokenizer {vocabulary.tokenizer.name}, {counted(len(vocabulary), 'id')}")
        else:
            facts.append("unknown tokenizer" if vocabulary is None else counted(len(vocabulary), "word"))
        facts.append(survey.pairs[0].dataset.dtype.name)
        if record and (length := record["promises"]["packed_length"]):
            facts.append(f"packed in rows of {length:,}")
    shards = counted(len(surveys[0].run.pairs), "shard")
    return " · ".join(["databundle report", *dict.fromkeys(facts), shards])


def _key(review: Review) -> Iterator[Content]:
    survey = review.survey
    yield tag(
        "div.tiles", (tag("div.tile", tag("b", value), tag("span", label)) for label, value in _headlines(survey))
    )
    findings = [tag("div.finding", tag("b", title), detail) for title, detail in review.findings()]
    if survey.vocabulary is None:
        yield tag("div.finding", tag("b", "The tokenizer is unknown"), "Pass --tokenizer to see text and check EODs.")
    elif not findings:
        yield tag("div.finding.fine", tag("b", "Nothing looks wrong"))
    yield findings
    yield tag("div.columns", _lengths(survey), _rates(review))
    yield _sources(review)
    yield _splits(survey)
    yield _losses(survey)
    if survey.key == survey.run.pairs[0].key:  # A record is dropped from all the keys or from none.
        yield loss_sections(review)
    yield _commonest(survey)
    legend = "Each colour is a token; point at one for its id. A dotted line marks several that share a character."
    sample = "Only this section shows a sample; the figures above cover every document."
    yield section("Sample documents", excerpts.samples(review), note=f"{sample} {legend}")


def _headlines(survey: Survey) -> Iterator[tuple[str, str]]:
    total = survey.total
    yield noun_for(total["tokens"], "token"), figures.short(total["tokens"])
    yield (
        noun_for(total["documents"], "document"),
        figures.count(total["documents"]) if total["documents"] < 1e6 else figures.short(total["documents"]),
    )
    if survey.run.manifest and survey.run.is_whole and (learned := learned_share(survey.run.manifest, survey.key)):
        yield "of tokens learned", figures.share(learned[1])
    if total["text_bytes"]:
        yield "of text", figures.size(total["text_bytes"])
    if rate := survey.bytes_a_token(total):
        yield "bytes a token", figures.ratio(rate)
    if total["padding"]:
        yield "padding", figures.share(total["padding"] / (total["padding"] + total["tokens"]))
    if survey.unused is not None:
        yield "vocabulary unused", figures.share(survey.unused)


def _lengths(survey: Survey) -> Html | None:
    if not survey.lengths:  # One shard of a packed run may lie within one document.
        return None
    chart = picture(charts.length_histogram(survey.lengths, survey.length_at(0.5)), "Histogram of document lengths")
    shortest, low, high, longest = (survey.length_at(share) for share in (0, 0.05, 0.95, 1))
    note = f"From {shortest:,} to {counted(longest, 'token')}; nine in ten have {low:,} to {high:,}."
    return section("Document lengths", chart, note=note)


def _rates(review: Review) -> Html | None:
    if len(review.rates) < 2:
        return None
    odd = review.odd_rates
    shown = list(dict.fromkeys([*odd[: _SOURCES_CHARTED // 2], *review.rates]))[:_SOURCES_CHARTED]
    rates = {review.name(source): (review.rates[source], source in odd) for source in shown}
    chart = picture(charts.source_rates(rates, review.usual_rate), "Bytes a token for each source")
    note = "With fewer bytes a token, the same text costs more tokens."
    if len(shown) < len(review.rates):
        note = "The largest sources, and any that are far from the others."
    return section("Bytes a token, by source", chart, note=note)


def _totals(survey: Survey, totals: Totals, all_tokens: int, odd: Container[str] = ()) -> list[Content]:
    tokens = totals["tokens"]
    unknown = totals["unknown"] / tokens if tokens and survey.vocabulary is not None else None
    rate, lost = figures.ratio(survey.bytes_a_token(totals)), figures.share(unknown)
    return [
        figures.count(totals["documents"]),
        figures.count(tokens),
        [figures.share(tokens / all_tokens), bar(tokens / all_tokens)],
        figures.size(totals["text_bytes"] or None),
        tag("span.odd", rate) if "rate" in odd else rate,
        tag("span.odd", lost) if "unknown" in odd else lost,
    ]


def _sources(review: Review) -> Html:
    survey, all_tokens = review.survey, review.survey.total["tokens"] or 1
    flagged = {"rate": set(review.odd_rates), "unknown": set(review.much_unknown)}

    def row(source: Source) -> list[Content]:
        odd = [what for what, sources in flagged.items() if source in sources]
        return [review.name(source), *_totals(survey, survey.sources[source], all_tokens, odd)]

    def listing(sources: Sequence[Source], limit: int) -> Html:
        rows = list(map(row, sources[:limit]))
        if rest := sources[limit:]:
            together: Totals = Counter()
            for source in rest:
                together.update(survey.sources[source])
            rows.append([tag("i", f"{len(rest):,} more"), *_totals(survey, together, all_tokens)])
        return table(["source", *_TOTALS], rows)

    rest = review.ranked[_SOURCES_IN_VIEW:]
    more = tag("details", tag("summary", "The smaller sources"), listing(rest, _SOURCES_LISTED)) if rest else None
    return section("Sources", listing(review.ranked, _SOURCES_IN_VIEW), more)


def _splits(survey: Survey) -> Html:
    total = survey.total
    rows = (
        [name, *_totals(survey, each, total["tokens"] or 1), *map(figures.count, (each["padding"], each["shards"]))]
        for name, each in [*survey.splits.items(), *[("all", total)] * (len(survey.splits) > 1)]
    )
    note = "Throughout this page, tokens include EOD and other special tokens, but no padding."
    return section("Splits", table(["split", *_TOTALS, "padding", "shards"], rows), note=note)


def _losses(survey: Survey) -> Content:
    run, counts = survey.run, survey.counts
    if not (run.manifest and counts):
        return section("Dropped and changed", tag("p.note", "Not recorded: these shards have no manifest."))
    losses = losses_of(run.manifest)
    notes = ["These are the counts of the whole run."] * (not run.is_whole)
    if DROPPED_LIST in run.manifest["sidecars"]:
        notes.append(
            f"{DROPPED_LIST}, in the run's .meta folder, has the places; `inspect PREFIX --dropped` has examples."
        )
    if unlisted := sum(loss.get("unlisted", 0) for loss in losses.values()):
        notes.append(f"The size, place and step of {counted(unlisted, 'record')} are unknown: {UNLISTED_BECAUSE}.")
    if BAD_RECORDS in run.manifest["sidecars"]:
        notes.append(f"Each bad record is listed in {BAD_RECORDS}, in the run's .meta folder.")
    changes = [[what, figures.count(number)] for what, number in counts["other"].items()]
    changed = table(["what", "count"], changes) if changes else tag("p.note", "Nothing.")
    funnel = table(["records", "count", "share", "text", "tokens", "left"], _funnel(counts, losses))
    return [section("From read to written", funnel, note=" ".join(notes)), section("Changed and counted", changed)]


def _funnel(counts: KeyCounts, losses: Mapping[str, Loss]) -> Iterator[list[Content]]:
    read = left = counts["records_read"]

    def row(fate: str, number: int, loss: Loss) -> list[Content]:
        sizes = [figures.size(loss["text_bytes"] or None), figures.count(loss["tokens"] or None)]
        remaining = [figures.count(left), bar(left / (read or 1))]
        return [fate, figures.count(number), figures.share(number / (read or 1)), *sizes, remaining]

    yield row("read", read, no_loss())
    for reason, loss in losses.items():
        if number := counts["dropped"].get(reason):
            left -= number
            yield row(f"dropped: {reason}", number, loss if loss["listed"] == number else no_loss())
    yield row("written", counts["written"], no_loss())


def _commonest(survey: Survey) -> Html:
    frequencies, tokens = survey.frequencies, survey.total["tokens"]
    top = [i for i in np.argsort(-frequencies, kind="stable")[: _TOKEN_COLUMNS * _TOKENS_IN_A_COLUMN] if frequencies[i]]
    rows: list[list[Content]] = [
        [
            tag("span.piece", excerpts.spelled(survey.vocabulary, int(i))),
            str(i),
            [figures.share(frequencies[i] / tokens), bar(frequencies[i] / frequencies[top[0]])],
        ]
        for i in top
    ]
    starts = range(0, len(rows), _TOKENS_IN_A_COLUMN)
    tables = (table(["token", "id", "share of tokens"], rows[at : at + _TOKENS_IN_A_COLUMN]) for at in starts)
    note = f"{counted(int(np.count_nonzero(frequencies)), 'different id')} in all"
    note += "." if survey.unused is None else f"; {figures.share(survey.unused)} of the vocabulary is unused."
    return section("Commonest tokens", tag("div.ranking", tables), note=note)


def _left_out(run: StoredRun) -> Html | None:
    if not (run.manifest and (left_out := run.manifest.get("left_out"))):
        return None
    reasons = table(["reason", "files"], ([reason, figures.count(n)] for reason, n in left_out["reasons"].items()))
    rows: list[list[Content]] = [[file["name"], file["reason"]] for file in left_out["files"]]
    files = table(["file", "reason"], rows)
    if len(rows) > _SOURCES_IN_VIEW:
        files = tag("details", tag("summary", "The files"), files)
    note = f"{len(rows):,} of {left_out['count']:,} are listed." * (len(rows) < left_out["count"])
    return section("Files left out", reasons, files, note=note)


def _making(review: Review) -> Html:
    run = review.survey.run
    facts = {"Output": redact(run.places.prefix)}
    command = tag("p.note", "Not recorded: these shards have no manifest.")
    if manifest := run.manifest:
        words = [[tag("span", shlex.quote(word)), " "] for word in manifest["command"] or ()]
        command = tag("pre", words or "write(...)  # from Python")
        steps = (" | ".join(map(_step, reading["pipes"])) for reading in manifest["run"]["readings"])
        facts["Sources in"], facts["Steps"] = review.folder, "; ".join(dict.fromkeys(steps))
        facts["Libraries"] = ", ".join(f"{name} {version}" for name, version in manifest["libraries"].items())
    listed = ([tag("dt", name), tag("dd", value)] for name, value in facts.items() if value)
    return section("How it was made", command, tag("dl", listed))


def _step(pipe: Mapping[str, object]) -> str:
    arguments = pipe.get("arguments")
    given = arguments.items() if isinstance(arguments, dict) else ()
    listed = ", ".join(f"{name}={value!r}" for name, value in given if value is not None)
    return f"{pipe['pipe']}({listed})" if listed else str(pipe["pipe"])
