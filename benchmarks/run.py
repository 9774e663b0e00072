"""Time databundle against its peers, check that they write the same, and print the figures as Markdown.

Needs Linux, and databundle installed with its `test` extra (and `ray` and `s3`, for those cases). Corpora and the
peers' environments are built on first use. The exit status is 1 if a case failed or outputs differed.
"""

import argparse
import platform
import re
import shutil
import signal
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import chat  # noqa: F401  (It adds its cases.)
import deduplication  # noqa: F401  (It adds its cases.)
import filters  # noqa: F401  (It adds its cases.)
import inputs  # noqa: F401  (It adds its cases.)
import outputs  # noqa: F401  (It adds its cases.)
import platformdirs
import scaling  # noqa: F401  (It adds its cases.)
import verbs  # noqa: F401  (It adds its cases.)
from bench import Bench, NoBaselineError
from cases import CASES
from corpora import Corpora
from extremes import EXTREMES
from measure import CaseError

from databundle.base.settings import core_count


def parse() -> argparse.Namespace:
    listing = "\n".join(f"  {name:24}{case.__doc__}" for name, case in CASES.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"cases:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    work = platformdirs.user_cache_path("databundle-benchmarks")
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all; `extremes` is those on extreme input")
    parser.add_argument("--corpus", type=Path, help="a folder that has mix.jsonl, mix10.jsonl and single.zip")
    parser.add_argument("--wikipedia", type=Path, help="a zip of Wikipedia XML, such as enwik8.zip, to mix in")
    parser.add_argument("--work", type=Path, default=work, help="for environments and corpora (default: %(default)s)")
    parser.add_argument("--baseline", metavar="PYTHON", help="the interpreter of another install, to race against")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each program (default: %(default)s)")
    parser.add_argument(
        "--patience", type=float, default=25, help="seconds after which a program is not repeated (default: 25)"
    )
    parser.add_argument("--scale", type=float, default=1, help="use this share of each corpus, to try the cases out")
    args = parser.parse_args()
    args.cases = [name for given in args.cases for name in (EXTREMES if given == "extremes" else [given])]
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}; choose from {', '.join(CASES)}")
    if args.repeats < 1 or args.patience <= 0 or not 0 < args.scale <= 1:
        parser.error("--repeats and --patience must be positive, and --scale above 0 and at most 1")
    if args.corpus and not (args.corpus / "mix.jsonl").is_file():
        parser.error(f"{args.corpus} has no mix.jsonl; leave out --corpus to have it built")
    if args.baseline:
        if not (python := shutil.which(args.baseline)):
            parser.error(f"{args.baseline} is not a program; give the python of an environment that has databundle")
        args.baseline = Path(python).absolute()  # Following the link would leave its environment.
    return args


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    libraries = ("databundle", "gigatoken", "tokenizers", "ftfy", "pyarrow")
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in libraries)
    processor = model[1] if model else platform.machine()
    return f"{core_count()} cores of {processor}; Python {platform.python_version()}, {versions}."


def main() -> int:
    args = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that children are stopped and outputs removed.
    work = args.work.resolve()
    corpora = Corpora(work / "corpora", args.corpus and args.corpus.resolve(), args.wikipedia, args.scale)
    bench = Bench(work, corpora, args.repeats, args.patience, args.baseline)
    print(f"# Benchmarks\n\n{machine()}\n")
    print("Memory is the peak proportional set size of the process tree, in a run that is not timed (extremes aside).")
    print("A figure with ≥ was sampled every two seconds in the timed runs instead.")
    if args.scale < 1:
        print(f"\n**Only {args.scale:g} of each corpus is used, so the targets do not apply.**")
    failed, missed = [], []
    for name in args.cases or CASES:
        print(f"\n## {name}\n\n{CASES[name].__doc__}", flush=True)
        start, misses = time.perf_counter(), bench.misses
        try:
            CASES[name](bench)
        except NoBaselineError:
            print("\n**Skipped:** it needs --baseline.")
        except (CaseError, OSError, subprocess.CalledProcessError) as error:
            print(f"\n**Failed:** {error}")
            failed.append(name)
        if bench.misses > misses:
            missed.append(name)
        sys.stdout.flush()
        print(f"{name} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
    print(f"\n## Summary\n\n- Failed: {', '.join(failed) or 'none'}\n- Missed a target: {', '.join(missed) or 'none'}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
