"""Paths and URLs: the file system behind one, and how to show it without its credentials."""

import os
import re
from typing import Any

from databundle.base.errors import UsageError, require

_EXTRAS = {"s3": ("s3fs", "s3"), "s3a": ("s3fs", "s3")}
_URL = re.compile(r"(?P<scheme>\w+://)(?:[^/\s]*@)?(?P<rest>[^?\s'\"]*)(?P<query>\?[^\s'\"]*)?")


def is_remote(address: str) -> bool:
    return "://" in address and not address.startswith("file://")


def is_s3(address: str) -> bool:
    return address.startswith(("s3://", "s3a://"))


def open_filesystem(address: str) -> tuple[Any, str]:
    """The fsspec file system of a path or URL, and the path inside it."""
    import fsspec

    if not is_remote(address):
        return fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(address.removeprefix("file://")))
    if extra := _EXTRAS.get(address.partition("://")[0]):
        require(*extra)
    try:
        # A cached listing would hide what other machines have written since.
        filesystem, path = fsspec.core.url_to_fs(address, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise UsageError(redact(f"Cannot open {address}: {error}")) from error
    return filesystem, path


def redact(text: str) -> str:
    """Remove the user, password and signed query from every URL in a message."""
    return _URL.sub(lambda url: url["scheme"] + url["rest"] + (url["query"] if _is_glob(url["query"]) else ""), text)


def _is_glob(query: str | None) -> bool:
    return query is not None and "=" not in query
