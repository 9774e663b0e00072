"""Numbers as people read them."""

MISSING = "–"


def count(value: int | None) -> str:
    return MISSING if value is None else f"{value:,}"


def ratio(value: float | None) -> str:
    return MISSING if value is None else f"{value:.2f}"


def share(value: float | None) -> str:
    """Never rounds a little to none, or nearly all to all."""
    if value is None:
        return MISSING
    if value in (0, 1):
        return f"{value:.0%}"
    return "<0.01%" if value < 0.0001 else ">99.9%" if value > 0.999 else f"{value:.{2 if value < 0.01 else 1}%}"


def short(value: float, units: tuple[str, ...] = ("", "k", "M", "B", "T")) -> str:
    """Three figures and a decimal suffix."""
    value, power = float(f"{value:.3g}"), 0
    while value >= 1000 and power < len(units) - 1:
        value, power = value / 1000, power + 1
    return f"{value:g}{units[power]}"


def size(nbytes: int | None) -> str:
    return MISSING if nbytes is None else short(nbytes, (" B", " kB", " MB", " GB", " TB", " PB"))
