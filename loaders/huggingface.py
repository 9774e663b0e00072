"""Hugging Face datasets. Only their lists of files come from there; the files are read in place, like any others."""

from dataclasses import replace

from databundle.base.addresses import is_remote, redact
from databundle.base.errors import InputError, UnavailableError
from databundle.loaders.conventions import Conventions
from databundle.loaders.cutting import Options
from databundle.loaders.declaring.cards import CARD, from_card
from databundle.loaders.declaring.declaration import Declared, Folder
from databundle.loaders.declaring.declared import declared
from databundle.loaders.declaring.hub_cache import current_snapshot
from databundle.loaders.declaring.saved_datasets import DICT_INDEX, STATE, from_saved
from databundle.loaders.files import File, absolute, list_folder, look_up, open_file

PREFIX = "hf:"
CC100 = "eson/cc100-samples"  # What the short name cc100-LANG stands for.
Splits = dict[str, list[str]]

_BUILDERS = ("parquet", "arrow", "json", "csv", "text")


def is_dataset_name(address: str) -> bool:
    return address.startswith(PREFIX) and not address.startswith("hf://")


def absolute_name(address: str) -> str:
    """The same dataset from any working folder."""
    name, colon, config = _parts(address)
    return PREFIX + absolute(name) + colon + config if name and look_up(absolute(name)) is True else address


def _parts(address: str) -> tuple[str, str, str]:
    scheme, slashes, rest = address.removeprefix(PREFIX).rpartition("://")
    name, colon, config = rest.partition(":")
    return scheme + slashes + name, colon, config


def named_files(address: str, options: Options) -> tuple[Splits, Options]:
    """The files of `hf:NAME[:CONFIG]`, and the options with what its card says on reading them."""
    name, _, config = _parts(address)
    if not (name.startswith("/") or is_remote(name)):
        return _through_datasets(address, options)
    if saved := saved_files(name, options):
        return saved, options
    if is_remote(name) or look_up(f"{name}/snapshots") is True:
        if found := _by_card(name, config, options):
            return found
        return _through_datasets(address, options)
    try:
        return _through_datasets(address, options)
    except InputError:  # It wants every file of the card's first configuration, and a download may have only another.
        if found := _by_card(name, config, options):
            return found
        raise


def _by_card(address: str, config: str, options: Options) -> tuple[Splits, Options] | None:
    root, folder = address.rstrip("/") + "/", _listed(address, options)
    found: Declared | None
    if not config:
        found = declared(folder.paths, folder.read, options, folder.place)
    else:
        snapshot = current_snapshot(folder) or ""
        root, folder = root + snapshot, folder.inside(snapshot)
        found = from_card(folder, config) if CARD in folder.paths else None
    return (_addresses(root, found), found.options) if found else None


def _through_datasets(address: str, options: Options) -> tuple[Splits, Options]:
    import datasets

    name, _, config = _parts(address)
    try:
        builder = datasets.load_dataset_builder(name, config or None)
    except Exception as error:  # It passes on the errors of several libraries.
        message = f"Cannot load the dataset {address}: {redact(' '.join(str(error).split()))}"
        if isinstance(error, FileNotFoundError | ValueError | RuntimeError):
            raise InputError(f"{message} The form is hf:NAME or hf:NAME:CONFIG.") from None
        raise UnavailableError(f"{message} Check the network, and HF_TOKEN for a private dataset.") from None
    card = builder.config
    if builder.name not in _BUILDERS or getattr(card, "field", None):
        raise InputError(f"{address} is not stored as plain tables or text. Export it with its save_to_disk method.")
    options = replace(options, format=options.format or (builder.name if builder.name == "text" else None))
    if builder.name == "text" and not options.split_docs and not options.doc_separator:
        options = replace(options, split_docs=None if card.sample_by == "document" else card.sample_by)
    if builder.name == "csv":
        headers = options.headers or (tuple(card.names) if card.names else None)
        options = replace(options, headers=headers, delimiter=options.delimiter or card.sep.strip(",") or None)
    return {str(split): list(map(absolute, files)) for split, files in card.data_files.items()}, options


def saved_files(folder: str, options: Options | None = None) -> Splits | None:
    """The files of a folder that `save_to_disk` wrote, in order; None for any other folder."""
    if not (look_up(f"{folder}/{DICT_INDEX}") or look_up(f"{folder}/{STATE}")):
        return None
    found = from_saved(_listed(folder, options or Options(Conventions())))
    return _addresses(folder + "/", found) if found else None


def _listed(address: str, options: Options) -> Folder:
    root = address.rstrip("/") + "/"
    files: dict[str, File] = {file.address.removeprefix(root): file for file in list_folder(address, recursive=True)}

    def read(path: str) -> bytes:
        with open_file(files[path]) as stream:
            return stream.read()

    return Folder(sorted(files), read, options, redact(address))


def _addresses(root: str, found: Declared) -> Splits:
    return {split: [root + path for path in paths] for split, paths in found.splits.items()}
