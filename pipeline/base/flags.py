"""Messages are written with the command's flags. For a caller in Python, they are respelled here.

Whatever stands in quotes or backticks, or in a path, stays as it is. So does another program's flag, in backticks.
"""

import contextlib
import re
from collections.abc import Iterator

# A key is a flag, or a phrase that reads badly word for word. "={}" takes the value, if the message gives one.
IN_PYTHON = {
    "--add-bos": "add_bos=True",
    "--append-eod": "AppendEOD",
    "--chat": "chat=True",
    "--chat-date": "date={}",
    "--chat-template": "chat_template={}",
    "--columns": "columns={}",
    "--decontaminate": "Decontaminate",
    "--dedup": "Deduplicate",
    "--dedup-against": "against={}",
    "--dedup-threshold": "threshold={}",
    "--delimiter": "delimiter={}",
    "--doc": "document={}",
    "--doc-separator": "doc_separator={}",
    "--encoding": "encoding={}",
    "--engine": "engine={}",
    "--eod-token": "eod_token={}",
    "--escape": "escape={}",
    "--exclude": "exclude={}",
    "--executor": "executor={}",
    "--filter": "QualityFilter",
    "--finish step": "last step (world_size without rank)",
    "--format": "format={}",
    "with --format": "with the format argument",
    "--ftfy": "FixText",
    "--headers": "headers={}",
    "--include": "include={}",
    "--incremental": "incremental=True",
    "--json-keys": "json_keys={}",
    "--keep-languages": "KeepLanguages",
    "--language-threshold": "threshold={}",
    "--limit": "limit={}",
    "--mask-pii": "MaskPII",
    "--max-errors": "max_errors={}",
    "--max-length": "Truncate's max_length",
    "--max-length (Truncate)": "Truncate",
    "--min-length": "MinLength",
    "pass --no-append-eod": "leave out AppendEOD",
    "--on-error": "on_error={}",
    "--output-format": "format={}",
    "--output-prefix": "output prefix",
    "--overwrite": "overwrite=True",
    "--pack": "Pack",
    "--pack concat": "Pack",
    "--pack is one of": "Pack's method is one of",
    "--pad": "Pad",
    "--pad-token": "pad_token={}",
    "--rank": "rank={}",
    "--ray-address": "ray_address={}",
    "--records-key": "records_key={}",
    "--sample-size": "sample_size={}",
    "--score": "Score",
    "--seed": "seed={}",
    "--seq-length": "seq_length={}",
    "--shard-size": "Shard(size)",
    "Pass --shard-size": "Add Shard(size)",
    "--shuffle": "Shuffle",
    "--source": "source={}",
    "--special-strings": "special_strings={}",
    "--split": "Split",
    "--split-docs": "split_docs={}",
    "--token-offset": "token_offset={}",
    "--tokenizer": "tokenizer={}",
    "as in: --tokenizer": "by its path alone:",
    "--tokenizers": "tokenizers",
    "--train-on": "train_on={}",
    "--where": "Where",
    "--workers": "num_proc={}",
    "--world-size": "world_size={}",
}

_QUOTED = r"""(?<!\w)b?(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|`[^`\n]*`)"""
_PATH = r"/.*?(?=[.,:;]\s| \(|$)"  # It may hold spaces, so it lasts as long as its clause.
_CHOICE = (
    r"skip|stop|match|text|reference|ray|line|paragraph|double|backslash|utf-\w+(?:-[lb]e)?|rawtsv|[ct]sv|parquet"
    r"|jsonl?(?:\.gz)?|mediawiki|wikiextractor|wet|code|conllu?|parallel|arrow|zip|tar|gz|zst|bz2|xz"
    r"|megatron|nanogpt|llmc|olmo|nanotron|assistant|last|all"
)
_END = r"(?=[.,:;?)]*(?:\s|$))"
_PHRASE = "|".join(map(re.escape, sorted(IN_PYTHON, key=len, reverse=True)))
_PARTS = (
    rf"(?m){_QUOTED}|{_PATH}|(?<![^\s(])(?P<phrase>{_PHRASE}){_END}"
    rf"(?P<value> (?:(?P<choice>{_CHOICE})|(?P<literal>\d+|{_QUOTED})){_END})?"
)

_in_command = False


def in_command() -> bool:
    return _in_command


@contextlib.contextmanager
def spelling(*, command: bool) -> Iterator[None]:
    """Say who reads the messages, in every thread and forked worker."""
    global _in_command
    before, _in_command = _in_command, command
    try:
        yield
    finally:
        _in_command = before


def respelled(message: str) -> str:
    return message if _in_command or "--" not in message else re.sub(_PARTS, _in_python, message)


def _in_python(part: re.Match[str]) -> str:
    if not part["phrase"]:
        return part[0]
    python = IN_PYTHON[part["phrase"]]
    if part["value"] and "{}" in python:
        return python.format(part["literal"] or f'"{part["choice"]}"')
    return python.removesuffix("={}") + (part["value"] or "")
