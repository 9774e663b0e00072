"""The `databundle` command: picks a subcommand, and turns errors into one message and an exit status."""

try:
    import argparse
    import difflib
    import gc
    import importlib
    import logging
    import os
    import re
    import signal
    import sys
    from collections.abc import Sequence
    from typing import NoReturn

    import databundle
    from databundle.base.addresses import redact
    from databundle.base.errors import DataBundleError, UsageError
    from databundle.base.flags import spelling
    from databundle.base.terminal import log, printable
    from databundle.scripts.flag_parser import Parser
except KeyboardInterrupt:  # These are quick. The slow ones wait for `start`.
    raise SystemExit(130) from None

# Each module has `add_arguments(parser)`, `run(args)`, and a docstring for its --help.
COMMANDS = {
    "preprocess": ("preprocess", "filter, deduplicate and tokenize a corpus into shards for a trainer"),
    "verify": ("verify", "check that shards are whole and hold what they should"),
    "inspect": ("inspect_shards", "show counts and lengths, or decode a document"),
    "merge": ("merge", "join several runs into one pair"),
    "blend": ("blend", "write trainer settings that mix several runs"),
    "report": ("report", "describe a run in one HTML page"),
    "compare": ("compare", "measure how well tokenizers compress a corpus"),
    "vocab": ("vocab", "show a tokenizer's size, special ids and pieces"),
}


class _SafeFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return label + printable(redact(record.getMessage()))


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser(
        prog="databundle",
        description="Turn text corpora into training data for language models.",
        epilog="Example: databundle preprocess --input enwik8.zip --tokenizer 20B",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter)
        if argv and argv[0] == name:  # Only the chosen command is imported.
            module = importlib.import_module(f"databundle.scripts.{module_name}")
            command.description = module.__doc__
            command.set_defaults(run=module.run, argv=list(argv))
            module.add_arguments(command)
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        command = commands.choices[argv[0]] if argv[0] in COMMANDS else parser
        near = difflib.get_close_matches(
            unknown[0].partition("=")[0], re.findall(r"--[\w-]+", command.format_help()), 1
        )
        command.error(
            printable(f"unrecognized arguments: {' '.join(unknown)}" + "".join(f". Did you mean {n}?" for n in near))
        )
    return args


@spelling(command=True)
def main(argv: Sequence[str]) -> int:
    handler = logging.StreamHandler()
    handler.setFormatter(_SafeFormatter())
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        args = parse(argv)
        return args.run(args) or 0
    except BrokenPipeError:  # As after `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (DataBundleError, OSError) as error:
        log.error("%s", error)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        log.error("Interrupted.")
        return 130
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
        log.setLevel(level)
        log.removeHandler(handler)


class _NoPandas:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ImportError(name)


def tune_process() -> None:
    """Settings that a library must not impose on its host, but a command may choose for itself."""
    # As NumPy loads, OpenBLAS starts a thread for each core, and each spins for a while. The cores are for the workers.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    import pyarrow as pa

    from databundle.base.memory import keep_freed, reserve_heap

    # Arrow's first conversion imports pandas, only to learn that our arrays are none of its: a third of a short run.
    # Told once that there is no pandas, it remembers; the functions that really need pandas still import it.
    sys.meta_path.insert(0, _NoPandas())
    pa.array([])
    del sys.meta_path[0]
    # Imports and vocabularies make a million lasting objects and hardly a cycle; walking them would stall all threads.
    gc.set_threshold(500_000)
    keep_freed()
    reserve_heap()


def _leave_at_once(*_: object) -> NoReturn:
    os.write(2, b"error: Interrupted.\n")
    os._exit(130)


def start(*first_words: str) -> NoReturn:
    # Nothing needs tidying yet, and an extension module would turn a KeyboardInterrupt into an ImportError.
    on_interrupt = signal.getsignal(signal.SIGINT)
    if on_interrupt is signal.default_int_handler:
        signal.signal(signal.SIGINT, _leave_at_once)
    tune_process()
    for name in databundle.__all__:
        getattr(databundle, name)
    signal.signal(signal.SIGINT, on_interrupt)
    status = main([*first_words, *sys.argv[1:]])
    gc.freeze()  # Spares the collection at exit.
    sys.exit(status)


if __name__ == "__main__":
    start()
