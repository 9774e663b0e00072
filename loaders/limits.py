"""The limits on one record."""

from databundle.base.errors import InputError

MAX_RECORD_BYTES = 1 << 30
MAX_NESTING = 200


def check_record_size(size: int, place: str, remedy: str, share: int = 1) -> None:
    """Refuse a record that is over the limit, or over 1/`share` of it."""
    if size > (limit := MAX_RECORD_BYTES // share):
        raise InputError(f"{place}: a record is larger than the limit of {limit:,} bytes. {remedy}")
