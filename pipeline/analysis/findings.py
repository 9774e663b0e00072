"""What looks wrong in a run, each with what to do about it."""

import posixpath
import statistics
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from databundle.analysis.figures import share
from databundle.analysis.survey import OTHER_SOURCES, Survey
from databundle.arrays.batch import Source
from databundle.arrays.ids import TRUNCATED
from databundle.base.terminal import counted
from databundle.tokenizers.tokenizer import SPECIAL_STRINGS_FOUND

_ENOUGH_TOKENS = 1000  # In fewer, a rate says little.
_LOW_RATE, _HIGH_RATE = 2 / 3, 2  # Against the usual rate. Plain English is half as good again as a mixed corpus.
_MANY_UNKNOWN = 0.01
_MANY_DROPPED = 0.01
_MUCH_WASTE = 0.1
_DOMINANT_TOKEN = 0.2
_HUGE_DOCUMENT = 1_000_000
_TOKENS_TO_USE_AN_ENTRY = 100
_NAMED = 3


class Finding(NamedTuple):
    title: str
    detail: str


class Review:
    """A survey's sources ranked, named and judged."""

    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self.ranked = sorted(survey.sources, key=lambda source: -survey.sources[source]["tokens"])
        files = [source.file for source in self.ranked if source.file and source != OTHER_SOURCES]
        self.folder = posixpath.commonprefix(files).rpartition("/")[0]
        self.rates = {
            source: rate
            for source in self.ranked
            if survey.sources[source]["tokens"] >= _ENOUGH_TOKENS
            and (rate := survey.bytes_a_token(survey.sources[source]))
        }
        # Two sources have no middle, so the larger sets the standard.
        rates = list(self.rates.values())
        self.usual_rate = statistics.median(rates if len(rates) > 2 else rates[:1] or [0.0])

    def name(self, source: Source, line: int = 0) -> str:
        """Without the folder that all the sources share."""
        return source._replace(file=source.file.removeprefix(self.folder + "/") or "data in memory").place(line)

    @cached_property
    def odd_rates(self) -> list[Source]:
        """The furthest first."""
        factors = {source: rate / self.usual_rate for source, rate in self.rates.items()}
        odd = (source for source, factor in factors.items() if not _LOW_RATE <= factor <= _HIGH_RATE)
        return sorted(odd, key=lambda source: min(factors[source], 1 / factors[source]))

    @cached_property
    def much_unknown(self) -> list[Source]:
        totals = self.survey.sources
        return [
            s for s in self.ranked if totals[s]["unknown"] > _MANY_UNKNOWN * max(totals[s]["tokens"], _ENOUGH_TOKENS)
        ]

    def findings(self) -> list[Finding]:
        return [*self._of_ids(), *self._of_sources(), *self._of_losses(), *self._of_shape()]

    def _of_ids(self) -> Iterator[Finding]:
        survey, total = self.survey, self.survey.total
        if survey.outside:
            yield Finding(
                f"{counted(survey.outside, 'id')} outside the vocabulary",
                "The .bin is damaged, or was made with another tokenizer. databundle verify says where.",
            )
        if missing := total["without_eod"]:
            record = survey.pairs[0].record
            cause = (
                "The run wrote one after each, so the .bin is damaged. databundle verify says where."
                if record and record["promises"]["eod_id"] is not None
                else "A trainer that joins documents cannot tell where these end. Write them with --append-eod."
            )
            yield Finding(f"No EOD at the end of {missing:,} of {counted(total['documents'], 'document')}", cause)
        readings = survey.run.manifest["run"]["readings"] if survey.run.manifest else []
        rules = {pipe.get("arguments", {}).get("special_strings") for reading in readings for pipe in reading["pipes"]}
        if survey.counts and "match" in rules and (spelled := survey.counts["other"].get(SPECIAL_STRINGS_FOUND)):
            yield Finding(
                f"The text spells special tokens {counted(spelled, 'time')}",
                "They became those tokens, so an EOD among them splits a document. --special-strings text avoids that.",
            )

    def _of_sources(self) -> Iterator[Finding]:
        totals, total = self.survey.sources, self.survey.total
        if self.much_unknown or total["unknown"] > _MANY_UNKNOWN * total["tokens"]:
            worst = [f"{self.name(s)} ({share(totals[s]['unknown'] / totals[s]['tokens'])})" for s in self.much_unknown]
            yield Finding(
                "Many unknown tokens" + f" in {counted(len(worst), 'source')}" * bool(worst),
                f"They are {share(total['unknown'] / total['tokens'])} of all tokens"
                + (f", and common in {_some(worst)}. " if worst else ". ")
                + "The text behind them is lost. Choose a vocabulary that covers it.",
            )
        if odd := self.odd_rates:
            named = _some([f"{self.name(source)} has {self.rates[source]:.2f}" for source in odd])
            yield Finding(
                f"{counted(len(odd), 'source')} far from the others in bytes a token",
                f"{named}, where {self.usual_rate:.2f} is usual. Few bytes suggest another language, a wrong encoding "
                "or data that is not prose; many suggest repetition, or text that the tokenizer drops.",
            )

    def _of_losses(self) -> Iterator[Finding]:
        counts, total = self.survey.counts, self.survey.total
        if counts and (dropped := sum(counts["dropped"].values())) > _MANY_DROPPED * counts["records_read"]:
            ranked = sorted(counts["dropped"].items(), key=lambda item: -item[1])
            reasons = _some([f"{reason} ({number:,})" for reason, number in ranked])
            yield Finding(f"{share(dropped / counts['records_read'])} of the records were dropped", f"Why: {reasons}.")
        removed = counts["other"].get(TRUNCATED, 0) if counts and self.survey.run.is_whole else 0
        if removed > _MUCH_WASTE * (before := removed + total["tokens"]):
            remedy = "Raise --max-length, or use --pack, which keeps them all."
            yield Finding(f"Truncation removed {share(removed / before)} of the tokens", remedy)
        if total["padding"] > _MUCH_WASTE * (stored := total["padding"] + total["tokens"]):
            remedy = "Training spends time on it and learns nothing. --pack concat leaves almost none."
            yield Finding(f"{share(total['padding'] / stored)} of the stored tokens are padding", remedy)

    def _of_shape(self) -> Iterator[Finding]:
        survey, tokens = self.survey, self.survey.total["tokens"]
        if tokens >= _ENOUGH_TOKENS and (most := survey.frequencies.max(initial=0)) > _DOMINANT_TOKEN * tokens:
            yield Finding(
                f"One token, id {survey.frequencies.argmax()}, is {share(most / tokens)} of all",
                "Look at the samples for filler, or for documents of only a few words.",
            )
        if (longest := max(survey.lengths, default=0)) > max(_HUGE_DOCUMENT, tokens / 10):
            yield Finding(
                f"One document has {longest:,} tokens",
                "If it is really many, --split-docs or --doc-separator cuts it up, for shuffling and splitting.",
            )
        unused, size = survey.unused, 0 if survey.vocabulary is None else len(survey.vocabulary)
        if unused and unused > 0.5 and size > 1000 and tokens > _TOKENS_TO_USE_AN_ENTRY * size:
            remedy = "Those embeddings will not be trained. databundle compare shows whether another tokenizer fits."
            yield Finding(f"{share(unused)} of the vocabulary never occurs", remedy)


def _some(items: Sequence[str]) -> str:
    return ", ".join(items[:_NAMED]) + f" and {len(items) - _NAMED:,} more" * (len(items) > _NAMED)
