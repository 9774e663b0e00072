"""The charts of a comparison and of a report, drawn with matplotlib and without its global state."""

import contextlib
import io
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from databundle.analysis import figures
from databundle.analysis.tables import Row, by_corpus, one_line, special_tokens_note
from databundle.base.errors import UsageError, require

INK, MUTED, RULE, BLUE, AMBER = "#1c2430", "#5f6b7a", "#e3e7ed", "#3b6fd4", "#d97a06"

_FORMATS = ("png", "svg", "pdf")
_COLOURS = (BLUE, "#e8932c", "#2a9d78", "#c8527a", "#7d62c4", "#55b3d9", "#8c6d46", "#a3a82f", "#6b7785", "#d2503c")
_LOSSLESS = 0.95  # The share of unchanged documents below which a bar is hatched.
_LONGEST_LABEL = 36
_TALLEST_PIXELS = 30_000
_STYLE = {
    "font.size": 10,
    "text.color": INK,
    "text.parse_math": False,  # Labels are users' text.
    "axes.edgecolor": RULE,
    "axes.labelcolor": MUTED,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": RULE,
    "xtick.color": RULE,
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "ytick.left": False,
    "svg.fonttype": "none",  # The viewer has fonts for more scripts than matplotlib has.
    "svg.hashsalt": "databundle",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
}


def require_matplotlib() -> Any:
    return require("matplotlib", "plot")


def format_of(path: str) -> str:
    """The format that a chart's name asks for. It fails at once where drawing would fail later."""
    if (extension := os.path.splitext(path)[1][1:].lower()) not in _FORMATS:
        raise UsageError(f"The name of a chart ends in .png, .svg or .pdf, and {path} does not.")
    require_matplotlib()
    return extension


@contextlib.contextmanager
def _drawing(out: io.BytesIO, file_format: str, width: float, height: float) -> Iterator[Any]:
    require_matplotlib()
    with require("matplotlib.style", "plot").context(_STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = require("matplotlib.figure", "plot").Figure((width, height), layout="constrained")
        yield figure.subplots()
        undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(file_format)
        figure.savefig(out, format=file_format, dpi=min(160, _TALLEST_PIXELS / height), metadata=undated)


def _label(text: str) -> str:
    text = one_line(text)
    return text if len(text) <= _LONGEST_LABEL else "…" + text[1 - _LONGEST_LABEL :]


def compression(rows: Sequence[Row], file_format: str) -> bytes:
    """A group of bars for each corpus, with a bar for each tokenizer."""
    groups, out = by_corpus(rows), io.BytesIO()
    step = len(rows) // len(groups) + 0.9
    with _drawing(out, file_format, 8.5, 1.6 + 0.23 * step * len(groups)) as axes:
        for number, group in enumerate(groups.values()):
            for place, row in enumerate(group):
                _compression_bar(axes, row, number * step + place, _COLOURS[place % len(_COLOURS)])
            corpus = _label(group[0]["corpus"]) + " (estimate)" * group[0]["estimate"]
            axes.text(0, number * step - 0.85, corpus, fontweight="bold", va="center")
        places = [number * step + place for number, group in enumerate(groups.values()) for place in range(len(group))]
        axes.set_yticks(places, [_label(row["tokenizer"]) for row in rows])
        axes.set_ylim(places[-1] + 0.8, -1.5)
        axes.set_xlim(0, 1.4 * (max(row["n_bytes/n_tokens"] or 0 for row in rows) or 1))
        axes.spines["left"].set_visible(False)
        axes.figure.get_layout_engine().set(w_pad=0.2, h_pad=0.15)
        axes.set_title("Bytes a token: more is better", loc="left", fontsize=13, fontweight="bold", pad=10)
        hatched = " Hatched: the tokenizer changes text, which may flatter it." * any(map(_is_lossy, rows))
        axes.set_xlabel(special_tokens_note(rows) + hatched, loc="left", fontsize=9, labelpad=8)
    return out.getvalue()


def _is_lossy(row: Row) -> bool:
    return bool(row["unchanged_share"] < _LOSSLESS)


def _compression_bar(axes: Any, row: Row, place: float, colour: str) -> None:
    lossy = {"hatch": "////", "edgecolor": "white", "linewidth": 0} if _is_lossy(row) else {}
    value = row["n_bytes/n_tokens"]
    axes.barh(place, value or 0, 0.78, color=colour, **lossy)
    end = axes.annotate(figures.ratio(value), (value or 0, place), (4, 0), textcoords="offset points", va="center")
    losses = [f"{figures.share(row['unchanged_share'])} unchanged"] * (row["unchanged_share"] < 1)
    losses += [f"{figures.share(row['unknown_share'])} unknown"] * bool(row["unknown_share"])
    beside = {"xycoords": end, "textcoords": "offset points", "va": "center", "color": MUTED, "fontsize": 8.5}
    axes.annotate(", ".join(losses), (1, 0.5), (6, 0), **beside)


def length_histogram(lengths: Mapping[int, int], median: int) -> bytes:
    """From the number of documents of each length, as SVG. The scale is logarithmic, as lengths have a long tail."""
    values, out = np.maximum(np.array(list(lengths)), 1), io.BytesIO()
    low, high = values.min() / 1.5, values.max() * 1.5
    edges = np.unique(np.ceil(np.geomspace(low, high + 1, 49))) - 0.5  # Between whole numbers: no bin is left empty.
    heights, _ = np.histogram(values, edges, weights=list(lengths.values()))
    with _drawing(out, "svg", 5.2, 3.0) as axes:
        axes.bar(edges[:-1], heights, np.diff(edges), align="edge", color=BLUE, edgecolor="white", linewidth=0.6)
        axes.set_xscale("log")
        axes.minorticks_off()
        steps = (1,) if high / low > 1000 else (1, 2, 5) if high / low > 10 else (1, 1.5, 2, 3, 5, 7)
        ticks = {round(step * 10**power) for power in range(13) for step in steps}
        axes.set_xticks(shown := sorted(t for t in ticks if edges[0] <= t <= edges[-1]), map(figures.short, shown))
        axes.yaxis.get_major_locator().set_params(integer=True, nbins=5)
        axes.yaxis.set_major_formatter(lambda value, _: figures.short(value))
        axes.axvline(max(median, 1), color=INK, linewidth=1, linestyle=(0, (3, 2)))
        top = {"xycoords": ("data", "axes fraction"), "textcoords": "offset points", "ha": "center"}
        axes.annotate(f"median {median:,}", (max(median, 1), 1), (0, 3), **top)
        axes.set(xlabel="tokens in a document", ylabel="documents")
        axes.grid(axis="y")
        axes.spines["left"].set_visible(False)
    return out.getvalue()


def source_rates(rates: Mapping[str, tuple[float, bool]], usual: float) -> bytes:
    """From the bytes a token of some sources, and whether each stands out, as SVG."""
    ranked, out = sorted(rates.items(), key=lambda item: item[1]), io.BytesIO()
    with _drawing(out, "svg", 5.2, 3.0) as axes:
        colours = [AMBER if odd else BLUE for _, (_, odd) in ranked]
        bars = axes.barh(range(len(ranked)), [rate for _, (rate, _) in ranked], 0.66, color=colours)
        axes.bar_label(bars, fmt="%.2f", padding=4, fontsize=9)
        axes.set_yticks(range(len(ranked)), [_label(name) for name, _ in ranked], fontsize=9)
        room = max(6 - len(ranked), 0) / 2
        axes.set(xlabel=f"bytes a token (usual: {usual:.2f})", ylim=(-0.6 - room, len(ranked) - 0.4 + room))
        axes.margins(x=0.12)
    return out.getvalue()
