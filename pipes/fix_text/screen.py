"""`ftfy.fix_text` for many texts at once, with ftfy itself called only on the few lines that need it.

ftfy takes one line at a time, and repeats a round of fixes on it until nothing changes. For a line with no mojibake,
entity, terminal escape or surrogate, a round is a mapping of characters and then NFC, which is done here in bulk. The
outcome stands if a second round would find nothing to do. All other lines go to ftfy as they came.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import ftfy
import numpy as np
import numpy.typing as npt

from databundle.arrays.ragged import Indexes, Mask, Ragged
from databundle.base.settings import batch_bytes
from databundle.execution.local import spread
from databundle.pipes.fix_text import bounded
from databundle.pipes.fix_text.rules import AMPERSAND, COMBINES, HARD, MAPPED, NOT_ASCII, Rules, rules_for
from databundle.tokenizers.characters import Characters, nfc

_SURROGATES = "surrogatepass"  # Lone ones must reach ftfy as they are.
_encoded = partial(Ragged.of_texts, errors=_SURROGATES)
_LONGEST_CHARACTER = 4
_BYTES_PER_FTFY_TASK = 1 << 15


class _Piece(NamedTuple):
    """Whole lines of some texts, of which the first and the last may go on in other pieces."""

    texts: Ragged
    after_tag: bool  # Whether the first text had a "<" in an earlier piece.
    first_row: int = 0


class _Screened(NamedTuple):
    piece: _Piece
    lines: Ragged
    settled: Indexes  # The lines that were repaired in bulk,
    repairs: Ragged  # and what they became.
    hard: Indexes  # The lines left for ftfy,
    before_tag: Mask  # and whether it would still unescape HTML in each.


class _Characters(NamedTuple):
    """All but the newlines and the printable ASCII that ftfy ignores."""

    starts: Indexes
    code_points: npt.NDArray[np.int32]
    traits: npt.NDArray[np.uint8]


def fix_plainly(texts: Ragged, config: ftfy.TextFixerConfig) -> Ragged:
    return _encoded(bounded.fix_text(text, config, row) for row, text in enumerate(texts.texts(_SURROGATES)))


def fix_quickly(texts: Ragged, config: ftfy.TextFixerConfig) -> Ragged:
    if (rules := rules_for(config)) is None:
        return fix_plainly(texts, config)
    piece_bytes = _LONGEST_CHARACTER * config.max_decode_length + 1  # Room for the longest line that ftfy takes whole.
    if len(texts.values) <= max(piece_bytes, batch_bytes() * 5 // 4):
        return _finish(_screen(rules, _Piece(texts, after_tag=False)), config)

    data = bytearray()  # It grows in place, where joining the pieces would take a second copy.
    bounds = np.zeros_like(texts.offsets)
    done = 0
    for screened in spread(partial(_screen, rules), _pieces(texts, piece_bytes, config.max_decode_length)):
        fixed = _finish(screened, config)
        first = int(np.searchsorted(texts.offsets, done, "right"))
        bounds[first : first + len(fixed)] = fixed.offsets[1:] + len(data)
        data += fixed.values.data
        done += len(screened.piece.texts.values)
    return Ragged(np.frombuffer(data, np.uint8), bounds)


def _pieces(texts: Ragged, piece_bytes: int, line_limit: int) -> Iterator[_Piece]:
    """Cut only where ftfy does. An empty text belongs to the piece that it follows."""
    start, after_tag = 0, False
    while start < len(texts.values):
        window = texts.values[start : start + piece_bytes].tobytes()
        first, last = np.searchsorted(texts.offsets, [start, start + len(window)], "right")
        size = max(int(texts.offsets[last - 1]) - start, window.rfind(b"\n") + 1)
        end = start + (size or _long_line_cuts(texts.values[start : start + piece_bytes], line_limit)[0])
        ends = texts.offsets[first : np.searchsorted(texts.offsets, end, "right")] - start
        unfinished = int(ends[-1]) if len(ends) else 0
        bounds = np.concatenate([[0], ends, np.full(int(start + unfinished < end), end - start)])
        yield _Piece(Ragged(texts.values[start:end], bounds), after_tag, int(first) - 1)
        after_tag = (after_tag and not len(ends)) or window.find(b"<", unfinished, end - start) >= 0
        start = end


def _long_line_cuts(line: npt.NDArray[np.uint8], limit: int) -> list[int]:
    """ftfy cuts a line after every `limit` characters, and repairs each part as a line of its own."""
    return list(np.flatnonzero((line & 0xC0) != 0x80)[limit::limit])


def _split_lines(texts: Ragged, limit: int) -> Ragged:
    is_bound = np.empty(len(texts.values) + 1, bool)
    np.equal(texts.values, ord("\n"), out=is_bound[1:])
    is_bound[texts.offsets] = True
    bounds = np.flatnonzero(is_bound)
    if len(long_lines := np.flatnonzero(np.diff(bounds) > limit)):
        for start, end in zip(bounds[long_lines], bounds[long_lines + 1], strict=True):
            is_bound[start:end][_long_line_cuts(texts.values[start:end], limit)] = True
        bounds = np.flatnonzero(is_bound)
    return Ragged(texts.values, bounds)


def _screen(rules: Rules, piece: _Piece) -> _Screened:
    lines = _split_lines(piece.texts, rules.config.max_decode_length)
    traits = _line_traits(rules, lines)
    numbers = np.flatnonzero(traits)
    suspects, traits = lines.take(numbers), traits[numbers]
    before_tag = _before_tag(piece, lines.offsets[numbers + 1])
    hard = _needs_ftfy(rules, suspects, traits, before_tag)

    easy = np.flatnonzero(~hard & _has(traits, MAPPED | COMBINES))
    repairs = _normalized(_mapped(rules, suspects.take(easy)), np.flatnonzero(_has(traits[easy], COMBINES)))
    # One fix may enable another: a full-width "＆amp;" has only now become an entity.
    traits = _line_traits(rules, repairs)
    unsettled = _has(traits, MAPPED) | _needs_ftfy(rules, repairs, traits, before_tag[easy])
    hard[easy[unsettled]] = True
    settled = np.flatnonzero(~unsettled)
    return _Screened(piece, lines, numbers[easy[settled]], repairs.take(settled), numbers[hard], before_tag[hard])


def _finish(screened: _Screened, config: ftfy.TextFixerConfig) -> Ragged:
    """Have ftfy repair the hard lines, on all cores, and put the texts together again."""
    piece, lines, settled, repairs, hard, before_tag = screened
    hard_lines = lines.take(hard)
    rows = piece.first_row + piece.texts.rows_at(lines.offsets[hard])
    calls = list(zip(hard_lines.texts(_SURROGATES), before_tag.tolist(), rows.tolist(), strict=True))
    firsts = np.flatnonzero(np.diff(hard_lines.offsets[:-1] // _BYTES_PER_FTFY_TASK, prepend=-1))
    tasks = (calls[first:last] for first, last in pairwise([*firsts, len(calls)]))
    repairs = Ragged.chained([repairs, *spread(partial(_fix_lines, config), tasks, holds_gil=True)])
    numbers = np.concatenate([settled, hard])
    order = np.argsort(numbers, kind="stable")
    return piece.texts.spliced(lines.offsets[numbers[order]], lines.offsets[numbers[order] + 1], repairs.take(order))


def _fix_lines(config: ftfy.TextFixerConfig, calls: list[tuple[str, bool, int]]) -> Ragged:
    in_html = config._replace(unescape_html=False)
    return _encoded(bounded.fix_text(line, config if before_tag else in_html, row) for line, before_tag, row in calls)


def _before_tag(piece: _Piece, line_ends: Indexes) -> Mask:
    """ftfy leaves entities alone from the line that has a text's first "<" to the end of that text."""
    texts = piece.texts
    tags = np.append(np.flatnonzero(texts.values == ord("<")), len(texts.values))
    first_tags = tags[np.searchsorted(tags, texts.offsets)]
    if piece.after_tag:
        first_tags[0] = 0
    return line_ends <= first_tags[np.searchsorted(texts.offsets, line_ends) - 1]


def _has(traits: npt.NDArray[np.uint8], wanted: int) -> Mask:
    return (traits & wanted).astype(bool)


def _needs_ftfy(rules: Rules, lines: Ragged, traits: npt.NDArray[np.uint8], before_tag: Mask) -> Mask:
    hard = _has(traits, HARD)
    hard |= lines.search(rules.entity, ~hard & _has(traits, AMPERSAND) & before_tag)
    hard |= lines.search(rules.mojibake, ~hard & _has(traits, NOT_ASCII))
    return hard


def _characters(rules: Rules, data: npt.NDArray[np.uint8]) -> _Characters:
    # The sum wraps round, which puts the lead bytes of UTF-8 next to the controls.
    starts = np.flatnonzero((data + 0x40 < 0x60) & (data != ord("\n")) | (data == 0x7F) | (data == ord("&")))
    code_points = Characters.at(data, starts).code_points
    return _Characters(starts, code_points, rules.traits(code_points))


def _line_traits(rules: Rules, lines: Ragged) -> npt.NDArray[np.uint8]:
    """The traits of each line's characters, taken together."""
    characters = _characters(rules, lines.values)
    firsts = np.searchsorted(characters.starts, lines.offsets)
    filled = np.flatnonzero(np.diff(firsts))
    traits = np.zeros(len(lines), np.uint8)
    traits[filled] = np.bitwise_or.reduceat(characters.traits, firsts[filled])
    return traits


def _mapped(rules: Rules, lines: Ragged) -> Ragged:
    characters = _characters(rules, lines.values)
    chosen = _has(characters.traits, MAPPED)
    starts, code_points = characters.starts[chosen], characters.code_points[chosen]
    distinct, which = np.unique(code_points, return_inverse=True)
    olds = list(map(chr, distinct.tolist()))
    ends = starts + np.diff(_encoded(olds).offsets)[which]
    # CR LF is one line break. The LF is never of another line, as a line of only that has nothing to map.
    returns = np.flatnonzero(code_points == ord("\r"))
    ends[returns] += lines.values.take(ends[returns], mode="clip") == ord("\n")
    return lines.spliced(starts, ends, _encoded(map(rules.mapped, olds)).take(which))


def _normalized(lines: Ragged, chosen: Indexes) -> Ragged:
    return lines.spliced(
        lines.offsets[chosen],
        lines.offsets[chosen + 1],
        _encoded(map(nfc, lines.take(chosen).texts(_SURROGATES))),
    )
