"""Large counts as people write them."""

import re
from decimal import Decimal

from databundle.base.errors import UsageError

_COUNT = re.compile(r"(\d+\.?\d*(?:e\+?\d\d?)?)\s*([kmgbt]?)")
_EXPONENTS = {"": 0, "k": 3, "m": 6, "g": 9, "b": 9, "t": 12}


def parse_count(value: float | str, option: str) -> int:
    """A positive whole number from 5000, "5k", "100M", "1.5B" or "2T". The suffixes are decimal."""
    if match := _COUNT.fullmatch(str(value).strip().lower().replace("_", "")):
        count = Decimal(match[1]).scaleb(_EXPONENTS[match[2]])
        if 0 < count < 2**62 and count == int(count):
            return int(count)
    raise UsageError(f"{option} takes a positive count, such as 5000, 100M or 1.5B, not {value!r}.")
