"""Finds the files of parallel text that belong together, and makes sure that their lines do."""

from collections.abc import Sequence
from dataclasses import replace

from databundle.base.addresses import redact
from databundle.base.errors import InputError, UsageError
from databundle.base.terminal import counted
from databundle.loaders.discovery import Finder, looked_up
from databundle.loaders.formats.parallel import PARALLEL, USUAL_SIDES
from databundle.loaders.partitions import Input, pieces_of


def paired(finder: Finder, split: str, sides: Sequence[str]) -> list[Input]:
    """Each side is a file, or a glob or folder whose files are paired in the order of their names."""
    names = finder.options.headers or USUAL_SIDES
    if len(sides) != len(names) or len(set(names)) < len(names):
        raise UsageError(
            f"Parallel text needs one path for each of the fields {list(names)}, and {split} has {len(sides)}. "
            "Give the paths in that order, or a name of its own for each with --headers."
        )
    if unknown := [key for key in finder.options.required if key not in names]:
        raise UsageError(
            f"The fields of this parallel text are {list(names)}, without {unknown[0]!r}. "
            "Choose among them with --json-keys, or name them otherwise with --headers."
        )
    finder = replace(finder, options=replace(finder.options, format="text"))
    files = [[_as_lines(each) for each in finder.split(split, [side])] for side in sides]
    if len(set(map(len, files))) > 1:
        found = ", ".join(f"{redact(side)} has {len(its)}" for side, its in zip(sides, files, strict=True))
        raise InputError(f"Parallel text needs equally many files on each side, but {found}. Check the paths.")
    return [_checked(together) for together in zip(*files, strict=True)]


def _as_lines(each: Input) -> Input:
    if each.kind.format.is_archive:
        raise InputError(f"{each.file.name} is an archive. Unpack it, and give the path of each side.")
    return looked_up(each)._replace(kind=each.kind._replace(format=PARALLEL))


def _checked(together: Sequence[Input]) -> Input:
    """Counted now, as a look at the first rows would never come to where one file ends."""
    counts = [sum(piece.line_count for piece in pieces_of(each)) for each in together]
    if len(set(counts)) > 1:
        found = " and ".join(
            f"{each.file.name} has {counted(count, 'line')}" for each, count in zip(together, counts, strict=True)
        )
        raise InputError(
            f"{found}, so their lines cannot be paired. Empty lines count, at the end too. "
            "Mend the files or fetch them again."
        )
    return together[0]._replace(beside=tuple(together[1:]))
