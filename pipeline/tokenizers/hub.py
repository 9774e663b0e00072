"""Tokenizers on the Hugging Face Hub. One that is cached needs neither the network nor the Hub's client."""

import contextlib
import difflib
import re
from collections.abc import Iterable
from http import HTTPStatus
from pathlib import Path

from databundle.base.errors import DataBundleError, InputError, UnavailableError, UsageError
from databundle.base.settings import cache_folder
from databundle.base.terminal import log
from databundle.tokenizers.configuration import ADDED_TOKENS, CONFIG, SPECIAL_TOKENS_MAP, lists_every_token

TOKENIZER_FILE = "tokenizer.json"

_NAME = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*(?:@[\w./-]+)?")
_WELL_KNOWN = [
    "EleutherAI/gpt-neox-20b",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "HuggingFaceTB/SmolLM2-135M",
    "google-bert/bert-base-cased",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
]
# Names from before the Hub had organisations. It redirects them, but mirrors and the cache do not.
_SHORT_NAMES = {name.partition("/")[2]: name for name in _WELL_KNOWN if name.startswith(("Facebook", "google"))}
_ACCESS = (
    "Accept its terms on the Hub and log in (hf auth login) with a token that may read gated models, "
    "or give the path of a tokenizer.json."
)
_NICKNAMES = dict.fromkeys(("neox", "gpt-neox", "neox-20b", "pythia"), "20B")


class _RefusedError(UnavailableError):
    """The Hub answered, with a 403 or 404 that gives no reason."""


def is_hub_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


class Repository:
    """From `name` or `name@revision`."""

    def __init__(self, name: str) -> None:
        from huggingface_hub import constants

        name, _, revision = name.partition("@")
        self.name = _SHORT_NAMES.get(name, name)
        self.revision = revision or "main"
        self._cache = Path(constants.HF_HUB_CACHE, "models--" + self.name.replace("/", "--"))

    def _cached(self, file: str, section: str = "snapshots") -> Path | None:
        reference = self._cache / "refs" / self.revision
        path = self._cache / section / (reference.read_text() if reference.is_file() else self.revision) / file
        return path if path.is_file() else None

    def _download(self, file: str) -> Path | None:
        import huggingface_hub
        from huggingface_hub import errors

        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file, revision=self.revision))
        except errors.GatedRepoError:
            raise InputError(f"{self.name} is gated. {_ACCESS}") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise UsageError(
                f"Unknown tokenizer {self.name!r}: it is no file or folder, and not on the Hub (if it is private, "
                f"run: hf auth login).{suggestion(self.name)}"
            ) from None
        except errors.RevisionNotFoundError:
            raise UsageError(f"{self.name} has no revision {self.revision!r} on the Hub.") from None
        except Exception as error:  # The client lets the errors of its HTTP library through.
            if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
                return None
            status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
            if status == HTTPStatus.FORBIDDEN:  # The client calls this a lost connection.
                raise _RefusedError(
                    f"The tokenizer {self.name!r} is no file or folder, and the Hub refuses access to it (403)."
                    f"{suggestion(self.name)} If the name is right, the model is gated or private. {_ACCESS}"
                ) from None
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise (_RefusedError if status == HTTPStatus.NOT_FOUND else UnavailableError)(
                f"The tokenizer {self.name!r} is no file or folder, is not cached, and could not be fetched from the "
                f"Hugging Face Hub ({cause}).{suggestion(self.name)} Check the name and the connection, or give "
                "the path of a tokenizer.json."
            ) from None

    def fetch(self, *, configuration: bool = True) -> Path | None:
        """The path of its tokenizer.json, with its configuration beside it; None if it has no such file."""
        cached = self._cached(TOKENIZER_FILE)
        path = cached or (None if self._cached(TOKENIZER_FILE, ".no_exist") else self._download(TOKENIZER_FILE))
        if not path or not configuration:
            return path
        self.revision = path.parent.name  # Files of one commit share a folder.
        try:
            if not self._is_known(CONFIG):
                with contextlib.suppress(UnavailableError):  # Few repositories still have it, and it repeats the other.
                    self._download(SPECIAL_TOKENS_MAP)
                self._download(CONFIG)
            if not self._is_known(ADDED_TOKENS) and not lists_every_token(path.parent):
                self._ask_once_for(ADDED_TOKENS)
        except DataBundleError:
            if not cached:
                raise
            log.warning("Files of %s that may name its EOS or add tokens are neither cached nor in reach.", self.name)
        return path

    def folder_with(self, files: Iterable[str]) -> Path | None:
        """The folder of its configuration, with those of some further files that it has."""
        if not (config := self._cached(CONFIG)):
            return None
        self.revision = config.parent.name
        for file in files:
            try:
                if not self._is_known(file):
                    self._ask_once_for(file)
            except UnavailableError:
                log.warning("%s may have a file %s, which is neither cached nor in reach.", self.name, file)
        return config.parent

    def _ask_once_for(self, file: str) -> None:
        """Some mirrors give no reason when a model lacks a file, and then the Hub's cache does not record it."""
        with contextlib.suppress(OSError, DataBundleError):  # Without a cache it is only asked again.
            if self._asked(file).exists():
                return
        with contextlib.suppress(_RefusedError):
            self._download(file)
        if not self._is_known(file):
            with contextlib.suppress(OSError, DataBundleError):
                self._asked(file).touch()

    def _asked(self, file: str) -> Path:
        return cache_folder() / f"absent-{self.revision}-{file.replace('/', '-')}"

    def _is_known(self, file: str) -> bool:
        return bool(self._cached(file) or self._cached(file, ".no_exist"))


def suggestion(name: str, others: Iterable[str] = ()) -> str:
    """A sentence with the nearest names among the built-in, well-known and cached ones, or nothing."""
    from huggingface_hub import constants

    files = Path(constants.HF_HUB_CACHE).glob(f"models--*/snapshots/*/{TOKENIZER_FILE}")
    cached = [file.parents[2].name.removeprefix("models--").replace("--", "/") for file in files]
    names = [known for known in (*cached, *_WELL_KNOWN, "20B", "gpt2", "byte", *others) if known != name]
    spellings = {spelling.lower(): known for known in names for spelling in (known, known.rpartition("/")[2])}
    spellings = _NICKNAMES | spellings
    near = dict.fromkeys(spellings[match] for match in difflib.get_close_matches(name.lower(), spellings))
    return f" Did you mean {' or '.join(near)}?" if near else ""
