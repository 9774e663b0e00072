"""Says what is about to be read, and for --dry-run shows how it begins."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice

from databundle.analysis import figures
from databundle.base.errors import InputError
from databundle.base.settings import partition_bytes
from databundle.base.terminal import counted, log, printable
from databundle.pipes.where.fields import keys_in, suggestion
from databundle.recipe import reading
from databundle.recipe.partition import Origin
from databundle.recipe.recipe import Recipe, recipe_of
from databundle.store.left_out import first_left_out, list_left_out
from databundle.tables.bundle import DataBundle
from databundle.tables.dataset import DataSet

_FILES, _LEFT_OUT, _DOCUMENTS, _CHUNKS, _CHARACTERS, _ITEMS = 10, 20, 3, 4, 200, 24


def announce(bundle: DataBundle) -> None:
    for name, dataset in bundle.datasets.items():
        log.info("Reading %s", _plan(name, recipe_of(dataset).origin))


def warn_of_absent_fields(bundle: DataBundle, fields: Sequence[str]) -> None:
    """Only its end proves that a long input lacks a field, and a misspelt name should not have to wait for that."""
    for name, dataset in bundle.datasets.items() if fields else ():
        *_, source = recipe_of(dataset).lineage()
        if source.origin.sample is None or source.stored_bytes <= partition_bytes():
            continue
        start = keys_in(chunk.read() for chunk in islice(source.partitions[0].chunks(), 1))
        for field in [field for field in fields if start and field not in start][:1]:
            if field not in (keys := keys_in(source.origin.sample())):
                advice = f"{suggestion(field, keys)}If no record has it, the run will fail at the end."
                log.warning("A sample of %s has no field %r. %s", name, field, advice)


def dry_run(bundle: DataBundle, fields: Sequence[str]) -> Iterator[str]:
    """Lines that are safe for a terminal."""
    recipes = {name: recipe_of(dataset) for name, dataset in bundle.datasets.items()}
    for name, recipe in recipes.items():
        files = recipe.origin.files
        yield _one_line(_plan(name, recipe.origin))
        yield from (_one_line(f"  {file.name} ({figures.size(file.size)})") for file in files[:_FILES])
        yield from [f"  and {len(files) - _FILES:,} more"] * (len(files) > _FILES)
    if left_out := list_left_out(recipe.origin for recipe in recipes.values()):
        yield f"Left out: {counted(left_out['count'], 'file')}"
        yield from (_one_line(f"  {line}") for line in first_left_out(left_out, _LEFT_OUT))
    for name, recipe in recipes.items():
        yield _one_line(f"First documents of {name}:")
        yield from (_one_line(f"  {line}") for line in _first_documents(recipe, fields))
    yield "Nothing was written."


def _plan(split: str, origin: Origin) -> str:
    formats = ", ".join(dict.fromkeys(origin.formats)) or (origin.arguments or {}).get("format", "no format")
    size = figures.size(sum(file.size for file in origin.files))
    limit = (origin.arguments or {}).get("limit")
    part = f"the first {counted(limit, 'document')} of " if limit else ""
    return f"{split}: {part}{counted(len(origin.files), 'file')}, {size}, {formats}"


def _first_documents(recipe: Recipe, fields: Sequence[str]) -> Iterator[str]:
    if reading.is_slow_to_start(recipe):
        yield "These are large shards. See their documents with `databundle inspect`."
        return
    room = _DOCUMENTS
    for chunk in islice(chain.from_iterable(partition.chunks() for partition in recipe.partitions), _CHUNKS):
        batch = chunk.read()
        if batch.bad:
            problem = f"{batch.bad[0].source.place(batch.bad[0].line)}: {batch.bad[0].detail}"
            if len(batch.bad) > recipe.origin.max_errors:
                raise InputError(problem)
            yield f"{counted(len(batch.bad), 'bad record')} here would be skipped. At {problem}"
        rows = DataSet(Recipe.of([batch]))
        for row in range(min(room, len(batch))):
            source, line = batch.place(row)
            yield source.place(line)
            yield from (f"  {name}: {_beginning(rows[row][name])}" for name in fields if name in batch)
        if (room := room - len(batch)) <= 0:
            return
    yield from ["None at the start of the input."] * (room == _DOCUMENTS)


def _beginning(value: object) -> str:
    if isinstance(value, str):
        return repr(value[:_CHARACTERS]) + " ..." * (len(value) > _CHARACTERS)
    shown = repr(value[:_ITEMS] if isinstance(value, list) else value)
    is_cut = len(shown) > _CHARACTERS or (isinstance(value, list) and len(value) > _ITEMS)
    return shown[:_CHARACTERS] + " ..." * is_cut


def _one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n")
