"""Transformations of a DataBundle, usable alone or chained with `|`."""

from databundle.pipes.align_labels import AlignLabels
from databundle.pipes.append_eod import AppendEOD
from databundle.pipes.chat.pipe import TokenizeChat
from databundle.pipes.decontaminate.pipe import Decontaminate
from databundle.pipes.deduplicate.pipe import Deduplicate
from databundle.pipes.ernie_reader import ErnieTextFieldReader
from databundle.pipes.field_reader import FieldReader
from databundle.pipes.fix_text.pipe import FixText
from databundle.pipes.index_words import IndexWords
from databundle.pipes.keep_languages import KeepLanguages
from databundle.pipes.mask_pii import MaskPII
from databundle.pipes.min_length import MinLength
from databundle.pipes.pack import Pack
from databundle.pipes.pad import Pad
from databundle.pipes.pipe import Pipe
from databundle.pipes.quality.pipe import QualityFilter
from databundle.pipes.score.pipe import Score
from databundle.pipes.shard import Shard
from databundle.pipes.shuffle import Shuffle
from databundle.pipes.split import Split
from databundle.pipes.split_sentences import SplitSentences
from databundle.pipes.token_penalty import get_token_penalty_once
from databundle.pipes.tokenize import Tokenize
from databundle.pipes.truncate import Truncate
from databundle.pipes.where.pipe import Where

__all__ = [
    "AlignLabels",
    "AppendEOD",
    "Decontaminate",
    "Deduplicate",
    "ErnieTextFieldReader",
    "FieldReader",
    "FixText",
    "IndexWords",
    "KeepLanguages",
    "MaskPII",
    "MinLength",
    "Pack",
    "Pad",
    "Pipe",
    "QualityFilter",
    "Score",
    "Shard",
    "Shuffle",
    "Split",
    "SplitSentences",
    "Tokenize",
    "TokenizeChat",
    "Truncate",
    "Where",
    "get_token_penalty_once",
]
