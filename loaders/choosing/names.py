"""What a name alone says of a file that may not be data."""

import functools
import re

HIDDEN = "hidden"
VERSION_CONTROL = "version control"
BOOKKEEPING = "bookkeeping"
CHECKSUMS = "checksums"
DOWNLOAD_LIST = "a list of downloads"
NOTES = "notes on the data"
SHARDS = "shards or other binary data"
UNKNOWN = "of no known format"
NOT_A_FILE = "a link or special file"
EXCLUDED = "excluded"
NOT_INCLUDED = "not included"

VERSION_CONTROL_FOLDERS = frozenset({".git", ".hg", ".svn", ".bzr", ".jj", "_darcs", "CVS"})
_WORK_FOLDERS = frozenset({"_temporary", "_spark_metadata", "_delta_log", "__MACOSX", "__pycache__"})
_PROSE = r"(?:\.(?:txt|text|md|markdown|rst|html?|pdf))?"
_DIGEST = r"(?:md5|sha-?(?:1|224|256|384|512)|b2|blake[23]b?)"
_CERTAIN = {
    BOOKKEEPING: r"_success|_(?:common_)?metadata|_(?:started|committed)_\w+|thumbs\.db|desktop\.ini"
    r"|dataset_(?:infos?|dict)\.json|dataset-metadata\.json|datapackage\.json|croissant\.json",
    CHECKSUMS: rf"(?:{_DIGEST}[-_.]?(?:check)?sums?|(?:sha|check)sums?)(?:\.\w+)?|(?:manifest-)?{_DIGEST}(?:\.txt)?",
    DOWNLOAD_LIST: r"(?:all[-_]|download[-_])?(?:urls|url[-_]?list)(?:\.txt)?|(?:download|file)[-_]?list(?:\.txt)?"
    r"|download[-_]links\.txt|wget-log|(?:wet|warc|wat)\.paths(?:\.gz)?",
    NOTES: rf"read[-_]?me(?:[-_.][a-z]{{2}}(?:[-_][a-z]{{2}})?)?{_PROSE}|(?:licen[cs]e|copying){_PROSE}"
    rf"|licen[cs]e[-_.](?:mit|apache|bsd|cc|l?gpl|odc|data|code)[-\w]*{_PROSE}",
}
_DIGESTS = ("md5", "sha1", "sha256", "sha512")
_ENDINGS = {
    SHARDS: (".bin", ".idx"),
    BOOKKEEPING: ("_$folder$",),
    CHECKSUMS: (
        *(".crc", ".sfv", "md5sum", "sha256sum", *(f".{name}" for name in _DIGESTS)),
        *(f"{name}{ending}.txt" for name in (*_DIGESTS, "check") for ending in ("sum", "sums")),
    ),
}
_ALL_ENDINGS = sum(_ENDINGS.values(), ())
_REASONS = tuple(_CERTAIN)
_CERTAIN_NAME = re.compile("|".join(f"(?:{pattern})()" for pattern in _CERTAIN.values()))
_NOTE_WORDS = "notice|changelog|changes|citation|authors|contributors|contributing|copyright|manifest|version"
_SHOUTED_NOTE = re.compile(rf"(?:{_NOTE_WORDS.upper()}){_PROSE}")
_DOUBTFUL = re.compile(
    rf"(?:{_NOTE_WORDS}|notes|links|files|requirements|robots|vocab|merges)(?:\.txt)?"
    r"|_?(?:meta(?:data)?|manifest|index|info|config|schema|stat(?:e|s|istics)|tokenizer(?:_config)?|vocab)\.json"
)
_SOURCE = (
    "py pyi ipynb c h cc cpp cxx hpp cu cs java kt scala go rs js jsx mjs ts tsx vue rb php swift m sh pl lua r jl hs "
    "ml ex erl clj dart zig sql f90"
)
SOURCE_EXTENSIONS = frozenset(_SOURCE.split())


@functools.lru_cache(1024)
def of_folder(folder: str, *, is_code: bool = False) -> tuple[str, str] | None:
    """The outermost folder of this path that holds no data, and why."""
    parts = folder.split("/")
    for depth, part in enumerate(parts, 1):
        if part in VERSION_CONTROL_FOLDERS and (is_code or part.startswith(".")):
            reason = VERSION_CONTROL
        elif is_code:
            continue
        elif part.startswith(".") and part not in (".", ".."):
            reason = HIDDEN
        elif part in _WORK_FOLDERS or part.endswith(".meta"):
            reason = BOOKKEEPING
        else:
            continue
        return "/".join(parts[:depth]) + "/", reason
    return None


def of_file(name: str) -> str | None:
    """Why a file of this name is not data, whatever lies beside it."""
    if name.startswith("."):
        return HIDDEN
    if found := _CERTAIN_NAME.fullmatch(lower := name.lower()):
        return _REASONS[(found.lastindex or 1) - 1]
    if lower.endswith(_ALL_ENDINGS):
        return next(reason for reason, endings in _ENDINGS.items() if lower.endswith(endings))
    return NOTES if _SHOUTED_NOTE.fullmatch(name) else None


def is_doubtful(name: str) -> bool:
    """Whether it may be a document among its like, but describes data of another kind."""
    return bool(_DOUBTFUL.fullmatch(name.lower()))
