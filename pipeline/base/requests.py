"""Many requests to a file system at once, and the ways in which S3 needs fewer."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from databundle.base.addresses import is_s3

Item = TypeVar("Item")
Result = TypeVar("Result")

S3_MOST_PARTS = 10_000  # Of an upload, and of a copy.
_S3_COPIED_PART = 50 << 20  # What s3fs takes unless it is told.
_S3_MOST_DELETED = 1000
_AT_ONCE = 32


def concurrently(function: Callable[[Item], Result], items: Sequence[Item], threads: int = _AT_ONCE) -> list[Result]:
    """For calls that wait for storage. After a failure, those that have begun end before it is raised."""
    if len(items) <= 1:
        return [function(item) for item in items]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def copy_object(filesystem: Any, source: str, target: str, size: int) -> None:
    if not is_s3(filesystem.unstrip_protocol(source)):
        filesystem.cp_file(source, target)
    elif size > _S3_COPIED_PART:
        filesystem.cp_file(source, target, block=max(_S3_COPIED_PART, -(-size // S3_MOST_PARTS)))
    else:  # `cp_file` would first ask for the size.
        (bucket, key), (new_bucket, new_key) = source.split("/", 1), target.split("/", 1)
        filesystem.call_s3("copy_object", Bucket=new_bucket, Key=new_key, CopySource={"Bucket": bucket, "Key": key})


def remove_paths(filesystem: Any, paths: Sequence[str]) -> None:
    """Not by fsspec's `rm`, which reads brackets in a name as a pattern, and on S3 hides refusals."""

    def remove(path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            filesystem.rm_file(path)

    if len(paths) > 1 and is_s3(filesystem.unstrip_protocol(paths[0])):
        lots = [paths[start : start + _S3_MOST_DELETED] for start in range(0, len(paths), _S3_MOST_DELETED)]
        paths = [path for left in concurrently(partial(_left_by_bulk_delete, filesystem), lots, 3) for path in left]
    concurrently(remove, paths)


def _left_by_bulk_delete(filesystem: Any, paths: Sequence[str]) -> Sequence[str]:
    bucket = paths[0].partition("/")[0]
    objects = [{"Key": path.partition("/")[2]} for path in paths]
    try:
        answer = filesystem.call_s3("delete_objects", Bucket=bucket, Delete={"Objects": objects, "Quiet": True})
    except OSError:  # Not every store that speaks S3 has this request.
        return paths
    return [f"{bucket}/{refusal['Key']}" for refusal in answer.get("Errors", ())]
