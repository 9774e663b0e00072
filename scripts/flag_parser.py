"""An argument parser on which a new flag never takes an abbreviation from an older one."""

import argparse
from typing import Any

# The flags that each release after the first has added, oldest first.
_ADDED = (
    {
        *("--dry-run", "--escape", "--exclude", "--headers", "--include", "--records-key"),
        *("--dropped", "--filter", "--keep-languages", "--language-threshold", "--mask-pii", "--min-length"),
        *("--benchmarks", "--score", "--where"),
        *("--decontaminate", "--dedup", "--dedup-against", "--dedup-threshold", "--incremental"),
        *("--columns", "--limit", "--output-format"),
        *("--chat", "--chat-date", "--train-on"),
    },
)


def _release(flag: str) -> int:
    return next((number for number, flags in enumerate(_ADDED, 1) if flag in flags), 0)


class Parser(argparse.ArgumentParser):
    def _get_option_tuples(self, option_string: str) -> list[Any]:
        matches = super()._get_option_tuples(option_string)
        oldest = min((_release(match[1]) for match in matches), default=0)
        return [match for match in matches if _release(match[1]) == oldest]
