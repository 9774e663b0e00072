"""The flags that choose and mask documents, and the pipes that they stand for."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from databundle.base.errors import UsageError

if TYPE_CHECKING:
    from databundle.pipes import Pipe


def add_curation_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("filtering, done in this order").add_argument
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add("--keep-languages", **several, metavar="CODE", help="keep the documents in these languages, such as en de")
    add("--language-threshold", type=float, metavar="SHARE", help="of the text that must be in them (default: 0.65)")
    add(
        "--filter",
        **several,
        metavar="SPEC",
        help="gopher-repetition, gopher-quality, c4 or fineweb, in the order given; c4:min_num_sentences=3 sets a rule",
    )
    add(
        "--score",
        action="append",
        default=[],
        metavar="NAME=MODEL",
        help="make a classifier's score a field for --where; may be repeated",
    )
    add(
        "--where",
        action="append",
        default=[],
        metavar="EXPRESSION",
        help="keep rows by their fields, as in \"score >= 2 and meta.lang == 'en'\"; runs as early as they allow",
    )
    add("--mask-pii", action="store_true", help="replace emails and public IP addresses")
    add("--min-length", type=int, metavar="N", help="last of all, drop documents whose text has fewer than N tokens")

    add = parser.add_argument_group("deduplicating and decontaminating, after the filters").add_argument
    add(
        "--dedup",
        **several,
        choices=("exact", "near", "lines"),
        metavar="METHOD",
        help="keep first copies only: exact, near (MinHash) or lines; several may be given",
    )
    add("--dedup-threshold", type=float, metavar="SIMILARITY", help="for near: the share of 5-grams in common, 0 to 1")
    add("--dedup-against", **several, metavar="PREFIX", help="also drop what these earlier runs with --dedup hold")
    add(
        "--decontaminate",
        **several,
        metavar="FILE[:KEY]",
        help="drop documents that share 13 words with an item of these benchmarks",
    )


class Curation:
    """The flags are checked at once, and models are loaded only by `text_pipes`."""

    def __init__(self, args: argparse.Namespace) -> None:
        from databundle.pipes.where.expression import conditions

        if args.language_threshold is not None and not args.keep_languages:
            raise UsageError("--language-threshold needs --keep-languages.")
        if args.min_length is not None and args.min_length < 1:
            raise UsageError(f"--min-length must be 1 or more, not {args.min_length}.")
        if args.dedup_threshold is not None and "near" not in args.dedup:
            raise UsageError("--dedup-threshold needs --dedup near.")
        if args.dedup_against and not args.dedup:
            raise UsageError("--dedup-against needs --dedup, with the methods of the earlier run.")
        self._args = args
        self._models = _models(args.score, args.json_keys)
        self._conditions = [conditions(expression) for expression in args.where]

    @property
    def acts_on_text(self) -> bool:
        args = self._args
        return any([args.keep_languages, args.filter, self._models, args.mask_pii, args.dedup, args.decontaminate])

    @property
    def columns(self) -> list[str]:
        """What --where needs from the input beside the text."""
        keys = (key for parts in self._conditions for part in parts for key in _keys(part))
        return [key for key in self.not_scored(keys) if key not in self._args.json_keys]

    def not_scored(self, fields: Iterable[str]) -> list[str]:
        """Those that must come from the input."""
        return [field for field in dict.fromkeys(fields) if field not in self._models]

    def where_pipes(self, field_name: str, after: Collection[str] = (), before: Collection[str] = ()) -> list[Pipe]:
        """The conditions that name none of the fields in `before`, and one of those in `after` if there are any."""
        from databundle.pipes import Where

        def is_due(part: str) -> bool:
            keys = set(_keys(part))
            return keys.isdisjoint(before) and not (after and keys.isdisjoint(after))

        due = [list(filter(is_due, parts)) for parts in self._conditions]
        return [Where(" and ".join(parts), field_name=field_name) for parts in due if parts]

    def text_pipes(self, keys: Sequence[str], repairs: Sequence[Pipe]) -> list[Pipe]:
        """All up to the tokenizer. A record goes if any of its keys fails, and the first key is the one scored."""
        from databundle import pipes

        args, first = self._args, keys[0]
        threshold = {} if args.language_threshold is None else {"threshold": args.language_threshold}
        chosen = [*self.where_pipes(first, before=[*keys, *self._models]), *repairs]
        if args.keep_languages:
            chosen += [pipes.KeepLanguages(*args.keep_languages, **threshold, field_name=key) for key in keys]
        if args.filter:
            chosen += [pipes.QualityFilter(*args.filter, field_name=key) for key in keys]
        chosen += self.where_pipes(first, after=keys, before=self._models)
        if self._models:
            chosen += [pipes.Score(name, model, field_name=first) for name, model in self._models.items()]
            chosen += self.where_pipes(first, after=self._models)
        if args.mask_pii:
            chosen += [pipes.MaskPII(field_name=key) for key in keys]
        if args.dedup:
            options = {"threshold": args.dedup_threshold, "against": args.dedup_against}
            chosen.append(pipes.Deduplicate(*args.dedup, **options, field_name=first if len(keys) == 1 else keys))
        if args.decontaminate:
            chosen += [pipes.Decontaminate(*args.decontaminate, field_name=key) for key in keys]
        return chosen

    def length_pipes(self, ids: str) -> list[Pipe]:
        from databundle.pipes import MinLength

        return [] if self._args.min_length is None else [MinLength(self._args.min_length, field_name=ids)]


def _keys(condition: str) -> tuple[str, ...]:
    from databundle.pipes.where.expression import keys_of, parse

    return keys_of(parse(condition))


def _models(scores: Sequence[str], keys: Sequence[str]) -> dict[str, str]:
    models: dict[str, str] = {}
    for score in scores:
        name, _, model = score.partition("=")
        if not name or not model:
            raise UsageError(f"--score takes NAME=MODEL, such as quality=model.bin, not {score!r}.")
        if name in models or name in keys:
            raise UsageError(f"--score needs a field of its own, and {name!r} is taken. Choose another name.")
        models[name] = model
    return models
