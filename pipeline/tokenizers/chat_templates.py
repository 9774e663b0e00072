"""Finds the chat templates that come with a tokenizer, and the special tokens that they call by name."""

import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from databundle.base.errors import InputError, UsageError
from databundle.tokenizers import hub
from databundle.tokenizers.configuration import CONFIG, read_config, refuse_lfs_pointers
from databundle.tokenizers.loading import name_for_transformers
from databundle.tokenizers.tokenizer import Tokenizer

DEFAULT, TOOL_USE = "default", "tool_use"

_DEFAULT_FILE = "chat_template.jinja"
_NAMED_FOLDER = "additional_chat_templates"
_LARGEST_BYTES = 1_000_000


class ChatTemplates(NamedTuple):
    sources: Mapping[str, str]  # At most DEFAULT and TOOL_USE.
    tokens: Mapping[str, str]  # Such as "bos_token".


def find_templates(tokenizer: Tokenizer, chosen: str | os.PathLike[str] | None) -> ChatTemplates:
    """`chosen` is a template's text, a file, or the name of one of the tokenizer's."""
    name = None if chosen is None else os.fspath(chosen)
    given = None if name is None else _given(name)
    folder = _folder(tokenizer.name, [] if given is not None else [DEFAULT, TOOL_USE] if name is None else [name])
    try:
        config = read_config(folder) if folder else {}
    except InputError as error:
        raise InputError(f"Cannot load the chat template of {tokenizer.name}. {error}") from None
    tokens = _named_tokens(tokenizer, config)
    if given is not None:
        return ChatTemplates({DEFAULT: given}, tokens)
    own = _own_templates(folder, config) if folder else {}
    if name is None and (DEFAULT in own or not own):
        return ChatTemplates({each: own[each] for each in (DEFAULT, TOOL_USE) if each in own}, tokens)
    if name in own:
        return ChatTemplates({DEFAULT: own[name]}, tokens)
    names = ", ".join(sorted(own))
    if name is None:
        raise UsageError(f"{tokenizer.name} has no default chat template. With --chat-template, choose from: {names}.")
    near = difflib.get_close_matches(name, [*own, *map(str, Path(name).parent.glob("*.jinja"))], 1)
    raise UsageError(
        f"The chat template {name!r} is not a file, and {tokenizer.name} has "
        + (f"only these: {names}." if own else "none of its own.")
        + "".join(f" Did you mean {each}?" for each in near)
    )


def _given(name: str) -> str | None:
    if os.path.isfile(path := os.path.expanduser(name)):
        return _read(Path(path))
    return name if "{{" in name or "{%" in name else None


def _read(path: Path) -> str:
    try:
        refuse_lfs_pointers(path)
        if path.stat().st_size > _LARGEST_BYTES:
            raise InputError(f"It has over {_LARGEST_BYTES:,} bytes.")
        if path.suffix.lower() == ".json":
            raise InputError("It is JSON. Save the value of its chat_template as a .jinja file.")
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"The chat template {path} is not UTF-8. Save it as UTF-8.") from None
    except (OSError, InputError) as error:
        raise InputError(f"Cannot use {path} as a chat template. {error}") from None


def _folder(name: str, wanted: list[str]) -> Path | None:
    """Where a tokenizer's files are. From the Hub, the wanted templates are fetched."""
    known = name_for_transformers(name)
    if known is None or os.path.isdir(known):
        return Path(known) if known else None
    if known != name.partition("@")[0]:  # A built-in name, which stands for a tokenizer.json alone.
        return None
    files = [_DEFAULT_FILE if each == DEFAULT else f"{_NAMED_FOLDER}/{each}.jinja" for each in wanted if _is_name(each)]
    return hub.Repository(name).folder_with(files)


def _is_name(name: str) -> bool:
    return name.replace("-", "_").isidentifier()


def _own_templates(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    files = {path.stem: path for path in sorted(folder.glob(f"{_NAMED_FOLDER}/*.jinja"))}
    if (folder / _DEFAULT_FILE).is_file():
        files[DEFAULT] = folder / _DEFAULT_FILE
    if files:
        return {name: _read(path) for name, path in files.items()}
    listed = config.get("chat_template") or {}
    if isinstance(listed, str):
        return {DEFAULT: listed}
    if isinstance(listed, list) and all(isinstance(each, dict) for each in listed):
        listed = {str(each.get("name")): each.get("template") for each in listed}
    if not isinstance(listed, dict) or not all(isinstance(source, str) for source in listed.values()):
        raise InputError(f"The chat_template of {folder / CONFIG} must be a string, or a list of names and templates.")
    return listed


def _named_tokens(tokenizer: Tokenizer, config: Mapping[str, Any]) -> dict[str, str]:
    """As the configuration has them. Where it is silent, the tokenizer's roles stand in for the class's defaults."""
    ids = {role: getattr(tokenizer, f"{role}_id") for role in ("bos", "unk", "cls", "sep", "pad")}
    usual = {
        f"{role}_token": tokenizer.id_to_token(token_id)
        for role, token_id in {**ids, "eos": tokenizer.eod_id}.items()
        if token_id is not None
    }
    extras = config.get("extra_special_tokens")
    named = usual | {key: token for key, token in config.items() if key.endswith("_token")}
    named |= extras if isinstance(extras, dict) else {}
    contents = {key: token.get("content") if isinstance(token, dict) else token for key, token in named.items()}
    return {key: content for key, content in sorted(contents.items()) if isinstance(content, str)}
