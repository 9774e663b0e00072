"""The files beside a tokenizer that give its tokens their roles, and may list tokens that it lacks."""

import json
from pathlib import Path
from typing import Any

from databundle.base.errors import InputError
from databundle.base.lfs import MAX_POINTER_BYTES, is_lfs_pointer
from databundle.tokenizers.conversion import read_text
from databundle.tokenizers.cutting import Component

CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"

_ROLE_KEYS = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


def refuse_lfs_pointers(*paths: Path) -> None:
    for path in paths:
        if path.is_file() and path.stat().st_size <= MAX_POINTER_BYTES and is_lfs_pointer(path.read_bytes()):
            raise InputError(
                f"Its {path.name} is only a git-LFS pointer. Install git-lfs, and run `git lfs pull` in its folder."
            )


def _read(path: Path) -> dict[str, Any]:
    refuse_lfs_pointers(path)
    try:
        content = json.loads(read_text(path)) if path.exists() else {}
    except ValueError as error:
        raise InputError(f"Its {path.name} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"Its {path.name} must hold a JSON object.")
    return content


def read_config(folder: Path) -> dict[str, Any]:
    return _read(folder / SPECIAL_TOKENS_MAP) | _read(folder / CONFIG)


def lists_every_token(folder: Path) -> bool:
    """Whether the configuration is of the newer kind, beside which transformers ignores the two older files."""
    return "added_tokens_decoder" in _read(folder / CONFIG)


def listed_tokens(folder: Path) -> list[Component]:
    """The tokens that AutoTokenizer adds if they are missing, in its order, which decides their ids."""
    config = _read(folder / CONFIG)
    if "additional_special_tokens" in config and not config.get("extra_special_tokens"):
        config["extra_special_tokens"] = config.pop("additional_special_tokens")
    if "added_tokens_decoder" in config:
        numbered = {int(number): _token(token) for number, token in config["added_tokens_decoder"].items()}
    else:
        config |= _read(folder / SPECIAL_TOKENS_MAP)
        known = [_token(token)["content"] for token in _named(config) + _extras(config, "extra_special_tokens")]
        older = _read(folder / ADDED_TOKENS).items()
        numbered = {int(number): _token(content, special=content in known) for content, number in older}
    named = [_token(token, special=True) | {"special": True} for token in _named(config)]
    extras = _extras(config, "extra_special_tokens") or _extras(config, "additional_special_tokens")
    roles = {token["content"] for token in named}
    tokens: dict[str, Component] = {}
    for token in [*map(numbered.__getitem__, sorted(numbered)), *named, *(_token(t, special=True) for t in extras)]:
        tokens.setdefault(token["content"], token | {"special": token["special"] or token["content"] in roles})
    return [token for content, token in tokens.items() if content]


def configured_tokens(folder: Path) -> dict[str, Component]:
    """Those of `added_tokens_decoder`, whose settings AutoTokenizer prefers to the ones in tokenizer.json."""
    tokens = map(_token, _read(folder / CONFIG).get("added_tokens_decoder", {}).values())
    return {token["content"]: token for token in tokens}


def _named(config: Component) -> list[Any]:
    """The tokens with a usual role, and then those with one of the model's own, such as "image_token"."""
    own = [token for key, token in config.items() if key.endswith("_token") and key not in _ROLE_KEYS]
    extras = config.get("extra_special_tokens")
    tokens = [*map(config.get, _ROLE_KEYS), *own, *(extras.values() if isinstance(extras, dict) else ())]
    return [token for token in tokens if isinstance(token, str) or (isinstance(token, dict) and "content" in token)]


def _extras(config: Component, key: str) -> list[Any]:
    return tokens if isinstance(tokens := config.get(key), list) else []


def _token(token: str | Component, *, special: bool = False) -> dict[str, Any]:
    given: Component = {"content": token} if isinstance(token, str) else token
    special = given.get("special", special)
    defaults = {"special": special, "single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    return {"content": given["content"]} | {flag: given.get(flag, default) for flag, default in defaults.items()}
