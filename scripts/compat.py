"""Translates command lines written for Megatron-LM's and GPT-NeoX's preprocess_data.py."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from databundle.pipes import Pipe
    from databundle.tokenizers import Tokenizer


@dataclass(frozen=True)
class Conventions:
    """Where a script's rules differ from ours. The defaults change nothing."""

    tokenizer: Tokenizer | None = None
    load_options: dict[str, Any] = field(default_factory=dict)
    tokenize_options: dict[str, Any] = field(default_factory=dict)
    text_pipes: Callable[[str], list[Pipe]] = lambda key: []  # Between FixText and Tokenize.
    key_suffix: str = ""  # "_sentence" takes the place of "_document" in the file names.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def translate(args: argparse.Namespace) -> Conventions:
    """May also change `args`."""
    return Conventions()
