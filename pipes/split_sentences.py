"""Text becomes a list of sentences, each of which Tokenize makes a sequence."""

import importlib.metadata
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import pyarrow as pa

from databundle.arrays.batch import Batch
from databundle.arrays.schema import SENTENCES, Field, Schema
from databundle.base.errors import InputError, RowError, UsageError, require
from databundle.pipes.pipe import Pipe, add_step
from databundle.recipe.steps import Stage
from databundle.tables.bundle import DataBundle

# The names of NLTK's punkt models, which Megatron-LM's --lang takes.
_LANGUAGE_CODES = {
    "czech": "cs", "danish": "da", "dutch": "nl", "english": "en", "estonian": "et", "finnish": "fi", "french": "fr",
    "german": "de", "greek": "el", "italian": "it", "malayalam": "ml", "norwegian": "no", "polish": "pl",
    "portuguese": "pt", "russian": "ru", "slovene": "sl", "spanish": "es", "swedish": "sv", "turkish": "tr",
}  # fmt: skip
_WIDE_SPACE = re.compile(r"[^\S\x00-\x7f]")


class SplitSentences(Pipe):
    """Cuts text, or each text of a list, where sentencex finds the end of a sentence.

    `language` is a code such as "de", or a name such as "german". White space after a sentence is left out, unless
    `keep_whitespace` is set; the sentences then join up to the text again.
    """

    def __init__(
        self,
        language: str = "english",
        *,
        keep_whitespace: bool = False,
        field_name: str = "text",
        new_field_name: str | None = None,
        num_proc: int | None = None,
    ) -> None:
        code = _LANGUAGE_CODES.get(language.lower(), language.lower())
        if not re.fullmatch("[a-z]{2,3}", code):
            raise UsageError(
                f"The language {language!r} is unknown. Give a code such as zh, or one of {', '.join(_LANGUAGE_CODES)}."
            )
        require("sentencex", "sentences")
        self._stage = _SplitStage(code, keep_whitespace, field_name, new_field_name, num_proc)

    def process(self, data_bundle: DataBundle) -> DataBundle:
        return add_step(data_bundle, self._stage.field_name, self._stage)

    def __repr__(self) -> str:
        return f"SplitSentences({self._stage.language!r})"


@dataclass
class _SplitStage(Stage):
    language: str
    keep_whitespace: bool
    field_name: str
    new_field_name: str | None
    num_proc: int | None = None
    holds_gil = True

    def __post_init__(self) -> None:
        self.reads, self.writes = (self.field_name,), (self.new_field_name or self.field_name,)

    def schema_after(self, schema: Schema) -> Schema:
        return {**super().schema_after(schema), self.writes[0]: Field(SENTENCES)}

    def __call__(self, batch: Batch) -> Batch:
        documents: list[list[str] | None] = []
        for row, cell in enumerate(batch[self.field_name].to_pylist()):
            texts = cell if isinstance(cell, list) else [cell]
            if not all(text is None or isinstance(text, str) for text in texts):
                raise RowError(row, InputError(f"{self.field_name!r} must hold text or lists of text to be split."))
            sentences = [sentence for text in texts if text for sentence in self._sentences(text)]
            documents.append(None if cell is None else sentences)
        return batch.with_field(self.writes[0], pa.array(documents, pa.large_list(pa.large_string())))

    def _sentences(self, text: str) -> list[str]:
        # sentencex panics on some white space outside ASCII, and leaves some line ends out of its result.
        # So it sees a copy with plain spaces, and only says where the sentences of the true text start.
        plain = text if text.isascii() else _WIDE_SPACE.sub(" ", text)
        starts, end = [], 0
        for sentence in filter(None, map(str.strip, require("sentencex", "sentences").segment(self.language, plain))):
            starts.append(plain.index(sentence, end))
            end = starts[-1] + len(sentence)
        sentences = [text[start:stop] for start, stop in pairwise([0, *starts[1:], len(text)])]
        return sentences if self.keep_whitespace else list(filter(None, map(str.rstrip, sentences)))

    def describe(self) -> Mapping[str, Any]:
        names = ("language", "keep_whitespace", "field_name", "new_field_name")
        arguments = {name: getattr(self, name) for name in names}
        return {"pipe": "SplitSentences", "arguments": arguments, "sentencex": importlib.metadata.version("sentencex")}
