"""`load`: from paths to a bundle whose splits are read when they are needed."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any, Literal

from databundle.arrays.batch import Batch
from databundle.arrays.conversation import MESSAGES, SHAPE_KEYS
from databundle.arrays.schema import schema_of
from databundle.base.addresses import is_remote, redact
from databundle.base.errors import InputError, UsageError
from databundle.base.quantities import parse_count
from databundle.loaders import saved_bundles
from databundle.loaders.conventions import Conventions, named_kind
from databundle.loaders.cutting import Kind, Options
from databundle.loaders.discovery import Finder, Path, addresses, report
from databundle.loaders.fields import ALL_COLUMNS, Columns, as_names, choose_fields, conll_format
from databundle.loaders.files import absolute, check_unchanged
from databundle.loaders.first_documents import first_inputs
from databundle.loaders.formats.megatron import files_of_text, is_shards, load_shards
from databundle.loaders.formats.parallel import PARALLEL
from databundle.loaders.huggingface import is_dataset_name
from databundle.loaders.neox import NeoX
from databundle.loaders.pairing import paired
from databundle.loaders.partitions import Input, plan
from databundle.recipe.partition import InputFile, Origin, Partition
from databundle.recipe.recipe import Recipe
from databundle.tables.bundle import DataBundle
from databundle.tables.dataset import DataSet

Paths = Path | Iterable[Path] | Mapping[str, Path | Iterable[Path]]
_Given = list[str] | dict[str, list[str]]

DEFAULT_MAX_ERRORS = 1000
_SAMPLED_PARTITIONS, _SAMPLED_BYTES = 8, 1 << 20
_SET_BY_CARDS = ("split_docs", "delimiter", "headers", "encoding", "records_key")
_CONVENTIONS = {None: Conventions(), "neox": NeoX()}


def load(
    paths: Paths,
    *,
    format: str | None = None,
    json_keys: str | Sequence[str] | None = None,
    columns: Columns = (),
    headers: Sequence[str] | None = None,
    delimiter: str | None = None,
    encoding: str = "utf-8",
    split_docs: Literal["line", "paragraph"] | None = None,
    doc_separator: str | None = None,
    on_error: Literal["stop", "skip"] = "stop",
    max_errors: int | None = None,
    conventions: Literal["neox"] | None = None,
    output_prefix: Path | None = None,
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    escape: Literal["double", "backslash"] | None = None,
    records_key: str | None = None,
    optional_columns: str | Sequence[str] = (),
    limit: int | str | None = None,
    chat: bool = False,
) -> DataBundle:
    """Find the input now, and read it in place whenever its rows are needed.

    `paths` is a file, folder, glob, URL or `hf:NAME[:CONFIG]`, several of them, or a dict from split names to those.
    It may also be one saved bundle or one run's shards, which come with all their fields.
    `json_keys` names the text fields (`text`). `columns` adds fields of any type: names, a dict from keys to new
    names, or "*" for all, which reads the input once to find them. `optional_columns` are None where a record
    lacks them. `headers` names the columns of a CSV file that has no header row. What a run writes at `output_prefix`
    is never taken for input. `include` and `exclude` are globs that choose among the files of folders and archives.
    `limit` takes only the first documents of each split. They are read once now, to find where they end.
    With `chat`, each record is a conversation, in the field `messages`; `json_keys` may name its list of messages.
    CoNLL gives a list for each column, and `format="parallel"` a text for each path; `headers` names those too.
    """
    if conventions not in _CONVENTIONS:
        raise UsageError(f"conventions is 'neox' or None, not {conventions!r}.")
    allowed_errors = _allowed_errors(on_error, max_errors)
    limit = None if limit is None else parse_count(limit, "--limit")
    given: Any
    if isinstance(paths, Mapping):
        if not paths or not all(isinstance(name, str) and name for name in paths):
            raise UsageError("A dict of inputs needs at least one split, and a name for each.")
        given = {name: addresses(value) for name, value in paths.items()}
    else:
        given = addresses(paths)
        given = (len(given) == 1 and format is None and files_of_text(given[0])) or given
    if format is None:
        format = conll_format(chain(*given.values()) if isinstance(given, dict) else given)
    keys, renamed, optional, all_columns = choose_fields(json_keys, columns, optional_columns, headers, format, chat)
    if (stored := _stored(given, format, limit, renamed)) is not None:
        return stored
    if format not in (None, PARALLEL.name):
        named_kind(format)

    if chat and len(keys) > 1:
        raise UsageError(f"With --chat, --json-keys names one list of messages, not {list(keys)}.")
    own = (MESSAGES,) if chat else keys
    options = Options(
        conventions=_CONVENTIONS[conventions],
        format=format,
        keys=() if chat else keys,
        chat=(keys or SHAPE_KEYS) if chat else (),
        columns=tuple(pair for pair in renamed.items() if pair not in zip(own, own, strict=True)),
        optional=tuple(key for key in dict.fromkeys(optional) if key not in own and renamed.get(key) != key),
        all_columns=all_columns,
        headers=as_names(headers) if headers else None,
        delimiter=delimiter,
        encoding=encoding,
        split_docs=split_docs,
        doc_separator=doc_separator,
        escape=escape,
        records_key=records_key,
        include=as_names(include),
        exclude=as_names(exclude),
        max_errors=allowed_errors,
    )
    finder = Finder(options, None if output_prefix is None else absolute(str(output_prefix)), not limit)
    splits = _find(finder, given)

    chosen = {
        "format": format,
        "columns": ALL_COLUMNS if all_columns else dict(options.columns),
        "optional_columns": list(options.optional),
        "headers": list(options.headers or ()),
        "delimiter": delimiter,
        "encoding": None if options.is_utf8 else encoding,
        "split_docs": split_docs,
        "doc_separator": doc_separator,
        "conventions": conventions,
        "escape": escape,
        "records_key": records_key,
        "include": list(options.include),
        "exclude": list(options.exclude),
        "limit": limit,
        "chat": chat,
    }
    arguments = {"paths": _shown(given), "json_keys": list(keys), **{name: it for name, it in chosen.items() if it}}
    if not all_columns:
        splits, options = _with_own_fields(splits, options)
    if limit:
        splits = {name: first_inputs(inputs, limit) for name, inputs in splits.items()}
    report(splits)
    origin = Origin(arguments=arguments, max_errors=allowed_errors, left_out=tuple(finder.left_out))
    return DataBundle(datasets={name: DataSet(_recipe(inputs, options, origin)) for name, inputs in splits.items()})


def _find(finder: Finder, given: _Given) -> dict[str, list[Input]]:
    if finder.options.format == PARALLEL.name:
        named = given if isinstance(given, dict) else {"train": given}
        return {name: paired(finder, name, sides) for name, sides in named.items()}
    if isinstance(given, dict):
        return {name: finder.split(name, found) for name, found in given.items()}
    return finder.splits(given)


def _shown(given: _Given) -> Any:
    if isinstance(given, dict):
        return {name: _shown(found) for name, found in given.items()}
    return [redact(address) if is_remote(address) else address for address in given]


def _allowed_errors(on_error: str, max_errors: int | None) -> int:
    if on_error not in ("stop", "skip"):
        raise UsageError(f"--on-error is stop or skip, not {on_error!r}.")
    if max_errors is None:
        return DEFAULT_MAX_ERRORS if on_error == "skip" else 0
    if max_errors < 0:
        raise UsageError(f"--max-errors is 0 or more, not {max_errors}.")
    if max_errors and on_error == "stop":
        raise UsageError("--max-errors needs --on-error skip.")
    return max_errors


def _stored(given: _Given, format: str | None, limit: int | None, columns: Mapping[str, str]) -> DataBundle | None:
    """The bundle in a saved folder, or of a Megatron prefix, .bin or .idx; None for any other input."""
    if isinstance(given, dict) or len(given) > 1:
        if format == "megatron":
            raise UsageError("Megatron shards are loaded from one prefix. Join several with `databundle merge`.")
        return None
    folder = saved_bundles.folder_of(given[0])
    if format == saved_bundles.FORMAT or (format is None and saved_bundles.is_bundle(folder)):
        return saved_bundles.load_bundle(folder, limit, columns)
    if format == "megatron" or (format is None and is_shards(given[0])):
        return load_shards(given[0], limit)
    return None


def _with_own_fields(splits: dict[str, list[Input]], options: Options) -> tuple[dict[str, list[Input]], Options]:
    """What every input gives beside the text, such as a title, becomes a column without being asked for."""
    kinds = {id(each.kind): each.kind for inputs in splits.values() for each in inputs}.values()
    offered = [(kind.members or kind).format.fields for kind in kinds]
    asked = {*options.fields, *options.required}
    names = [name for name in min(offered, default=()) if name not in asked and all(name in each for each in offered)]
    if not names:
        return splits, options

    @cache
    def widened(old: Options) -> Options:
        return replace(old, columns=(*old.columns, *zip(names, names, strict=True)))

    splits = {name: [each._replace(options=widened(each.options)) for each in its] for name, its in splits.items()}
    return splits, widened(options)


def _format_name(kind: Kind) -> str:
    return f"{kind.members.format.name} in {kind.format.name}" if kind.members else kind.format.name


def _fingerprint(each: Input, options: Options, origin: Origin) -> str | None:
    """A card that changes how a folder's file is read makes another input of it, which no earlier run may resume."""
    if each.options is options or not each.file.fingerprint:
        return each.file.fingerprint
    changed = [name for name in _SET_BY_CARDS if getattr(each.options, name) != getattr(options, name)]
    paths = (origin.arguments or {})["paths"]
    if changed and any(map(is_dataset_name, chain(*paths.values()) if isinstance(paths, dict) else paths)):
        changed = []  # The address itself asks for the card.
    return each.file.fingerprint + "".join(f" {name}={getattr(each.options, name)}" for name in changed)


def _recipe(inputs: Sequence[Input], options: Options, origin: Origin) -> Recipe:
    fields = options.fields
    if options.all_columns:  # Any record may bring a new key, and all batches must have the same fields.
        met = (chunk.read().fields for partition in plan(inputs) for chunk in partition.chunks())
        fields = tuple(dict.fromkeys([*fields, *(name for names in met for name in names)]))
        columns = tuple((name, name) for name in fields[len(options.documents) :])
        settled = {old: replace(old, columns=columns) for old in {each.options for each in inputs}}
        inputs = [each._replace(options=settled[each.options]) for each in inputs]
    sides = [side for each in inputs for side in (each, *each.beside)]
    files = tuple(InputFile(each.file.name, each.file.size, _fingerprint(each, options, origin)) for each in sides)
    formats = tuple(_format_name(each.kind) for each in sides)
    check = partial(check_unchanged, [each.file for each in sides])
    sample = None if options.all_columns else partial(_sample, inputs)
    origin = replace(origin, files=files, formats=formats, check_files=check, sample=sample)
    if "limit" not in (origin.arguments or {}):  # The first documents of some of the files would be other ones.
        origin = replace(origin, partitions_of=partial(_partitions_of, inputs))
    return Recipe(plan(inputs), schema_of(fields), origin)


def _partitions_of(inputs: Sequence[Input], names: Sequence[str]) -> tuple[Partition, ...]:
    order = {name: number for number, name in enumerate(names)}
    return plan(sorted((each for each in inputs if each.file.name in order), key=lambda each: order[each.file.name]))


def _sample(inputs: Sequence[Input]) -> Iterator[Batch]:
    """Rows from several places in the input, with every field that they have."""
    widened = {old: replace(old, all_columns=True, columns=(), optional=()) for old in {i.options for i in inputs}}
    partitions = plan([each._replace(options=widened[each.options]) for each in inputs])
    for partition in partitions[:: -(len(partitions) // _SAMPLED_PARTITIONS + 1)]:
        with contextlib.suppress(InputError):  # Of columns that nobody has asked for.
            room = _SAMPLED_BYTES
            for chunk in partition.chunks():
                yield chunk.read()
                if (room := room - chunk.nbytes) <= 0:
                    break
