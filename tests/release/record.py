"""Records what the installed databundle promises to its successors: `python record.py NAME` writes NAME.json and .zip.

Run it with the release installed, and never again for that release.
"""

import argparse
import contextlib
import importlib
import inspect
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import databundle
from databundle import write_megatron
from databundle.loaders import load
from databundle.pipes import AppendEOD, IndexWords, Pack, Shuffle, Split, Tokenize, Truncate
from databundle.scripts.main import COMMANDS, main

MODULES = ["databundle", *(f"databundle.{name}" for name in ("loaders", "pipes", "tokenizers", "collator", "dataset"))]
BATCH_BYTES = "256"
# A run names its input by absolute path and time of change. This path is the same in whichever folder a test runs.
HERE = "/proc/self/cwd"
CORPUS = f"{HERE}/corpus.jsonl"


def write_corpus():
    records = [{"text": f"Document {n} " + "día " * (n % 9), "title": f"T{n % 7}", "id": str(n)} for n in range(260)]
    lines = [json.dumps(record) for record in records]
    lines[5], lines[200] = '{"text": "", "title": "Empty", "id": "5"}', "{oops"
    Path(CORPUS).write_text("\n".join(lines) + "\n")
    os.utime(CORPUS, ns=(10**18, 10**18))


def _command(flags):
    def run(name):
        words = f"preprocess --input {CORPUS} --output-prefix {HERE}/{name}/a --on-error skip --workers 1 {flags}"
        if status := main(words.split()):
            raise RuntimeError(f"Exit status {status}")

    return run


def _piped(*pipes):
    bundle = load(CORPUS, on_error="skip")
    for pipe in pipes:
        pipe.process(bundle)
    return bundle


def _program(*pipes):
    return lambda name: write_megatron(_piped(*pipes), f"{HERE}/{name}/a", num_proc=1)


RUNS = {
    "plain": _command("--tokenizer byte"),
    "padded": _command("--tokenizer byte --max-length 24 --pad"),
    "arranged": _command("--tokenizer byte --split 8,1,1 --shuffle --pack best-fit --seq-length 32 --shard-size 4k"),
    "two_keys": _command("--tokenizer byte --json-keys title id --split 3,1"),
    "shifted_keys": _command("--tokenizer byte --json-keys text title"),
    "dealt": _command("--tokenizer byte --compat megatron --append-eod --partitions 3 --shuffle"),
    "dealt_and_split": _command("--tokenizer byte --compat megatron --append-eod --partitions 3 --split 3,1"),
    "arranged_first": _program(Split((3, 1)), Shuffle(3), Tokenize("byte"), Truncate(16), AppendEOD()),
    "shuffled_first": _program(Tokenize("byte"), AppendEOD(), Shuffle(1), Split((3, 1))),
    "words": _program(IndexWords("text", "ids", split=True)),
}
INTERRUPTED = ("plain", "arranged", "arranged_first", "shifted_keys")


def _interrupt(name):
    """Stop the run as Ctrl-C would, in place of its sixth checkpoint."""
    real = os.replace

    def replace(source, target):
        if len(list(Path(target).parent.glob("*.part"))) == 5 and target.endswith(".part"):
            raise KeyboardInterrupt
        real(source, target)

    with mock.patch("os.replace", replace), contextlib.suppress(KeyboardInterrupt, RuntimeError):
        RUNS[name](f"{name}_interrupted")


def saved_bundle():
    bundle = _piped(IndexWords("text", "words", split=True), Tokenize("byte"), Truncate(16), Split((3, 1)))
    Pack(32).process(databundle.DataBundle(dict(bundle.vocabs), {"valid": bundle["valid"]}))
    return bundle


def _parameters(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def signatures():
    """Each public name with its parameters, or with None if it is not to be called."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = _parameters(value) if inspect.isfunction(value) else None
            ours = [kind for kind in getattr(value, "__mro__", ()) if kind.__module__.startswith("databundle")]
            for member in {member for kind in ours for member in vars(kind)}:
                method = getattr(value, member)
                is_function = inspect.isfunction(method) or inspect.ismethod(method)
                if not member.startswith("_") or (member.endswith("__") and is_function):
                    found[f"{path}.{member}"] = _parameters(method) if is_function else None
    return dict(sorted(found.items()))


def flags(command):
    """Each flag with its shortest abbreviation, words that it takes, and its default."""
    parser = argparse.ArgumentParser()
    importlib.import_module(f"databundle.scripts.{COMMANDS[command][0]}").add_arguments(parser)
    actions = {flag: action for action in parser._actions for flag in action.option_strings if flag.startswith("--")}
    found = {}
    for flag, action in actions.items():
        prefixes = (flag[:size] for size in range(3, len(flag)))
        shortest = next((p for p in prefixes if sum(other.startswith(p) for other in actions) == 1), flag)
        words = [] if action.nargs == 0 else [str(choice) for choice in action.choices or ["7"]]
        found[flag] = {"shortest": shortest, "words": words, "dest": action.dest, "default": action.default}
    return found


def record(stem):
    surface = {"signatures": signatures(), "flags": {command: flags(command) for command in COMMANDS}}
    lines = [f"{json.dumps(['signatures', name, value])}" for name, value in surface["signatures"].items()]
    lines += [json.dumps([command, *flag]) for command, its in surface["flags"].items() for flag in its.items()]
    stem.with_suffix(".json").write_text("[\n" + ",\n".join(lines) + "\n]\n")
    os.environ["DATABUNDLE_BATCH_BYTES"] = BATCH_BYTES
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_corpus()
        for name, run in RUNS.items():
            run(name)
        for name in INTERRUPTED:
            _interrupt(name)
        saved_bundle().save("bundle")
        os.remove(CORPUS)
        shutil.make_archive(str(stem), "zip", folder)


if __name__ == "__main__":
    record(Path(__file__).resolve().with_name(sys.argv[1]))
