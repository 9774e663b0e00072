"""Hugging Face datasets. Only their lists of files come from there; the files are read in place, like any others."""

import json
from dataclasses import replace
from typing import Any

from databundle.base.addresses import redact
from databundle.base.errors import InputError, UnavailableError
from databundle.loaders.cutting import Options
from databundle.loaders.files import File, absolute, look_up, open_file

PREFIX = "hf:"
CC100 = "eson/cc100-samples"  # What the short name cc100-LANG stands for.
Splits = dict[str, list[str]]

_BUILDERS = ("parquet", "arrow", "json", "csv", "text")


def is_dataset_name(address: str) -> bool:
    return address.startswith(PREFIX) and not address.startswith("hf://")


def absolute_name(address: str) -> str:
    """The same dataset from any working folder."""
    name, colon, config = address.removeprefix(PREFIX).partition(":")
    return PREFIX + absolute(name) + colon + config if name and look_up(absolute(name)) is True else address


def named_files(address: str, options: Options) -> tuple[Splits, Options]:
    """The files of `hf:NAME[:CONFIG]`, and the options with what its card says on reading them."""
    name, _, config = address.removeprefix(PREFIX).partition(":")
    if name.startswith("/") and (saved := saved_files(name)):
        return saved, options
    import datasets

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


def saved_files(folder: str) -> Splits | None:
    """The files of a folder that `save_to_disk` wrote, in order; None for any other folder."""
    try:
        if (index := _read_json(f"{folder}/dataset_dict.json")) is not None:
            return {split: _data_files(f"{folder}/{split}") for split in index["splits"]}
        if look_up(f"{folder}/dataset_info.json") and look_up(f"{folder}/state.json"):
            return {"train": _data_files(folder)}
    except (KeyError, TypeError, json.JSONDecodeError, UnicodeError):
        raise InputError(
            f"{redact(folder)} comes from save_to_disk, but its list of files is missing or damaged. Save it again."
        ) from None
    return None


def _data_files(folder: str) -> list[str]:
    return [f"{folder}/{entry['filename']}" for entry in _read_json(f"{folder}/state.json")["_data_files"]]


def _read_json(address: str) -> Any:
    if not isinstance(file := look_up(address), File):
        return None
    with open_file(file) as stream:
        return json.load(stream)
