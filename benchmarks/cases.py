"""What is measured, against what, and the targets. The tokenizer is 20B unless a case names another."""

import contextlib
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bench import Bench, Program
from environments import PROGRAMS, RAY_ON_LOOPBACK, python_with, ray_cluster
from huggingface_hub import hf_hub_download
from measure import CaseError, started

from databundle import load_tokenizer

Case = Callable[[Bench], None]
CASES: dict[str, Case] = {}

FAMILIES = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "bert": "google-bert/bert-base-uncased",
    "xlm-r": "FacebookAI/xlm-roberta-base",
}
_SLICE_FOR_OLD_TOKENIZERS = 10_000_000
_ROW_LENGTH = 2048
BEST_FIT = ["--pack", "best-fit", "--seq-length", _ROW_LENGTH]
ARRANGED = ["--shuffle", "--seed", 1, "--split", "98,1,1", *BEST_FIT, "--shard-size", "100M"]
_EOD_20B = 0


def case(function: Case) -> Case:
    CASES[function.__name__.replace("_", "-")] = function
    return function


def preprocess(source: Path, *flags: object, tokenizer: str = "20B", python: object = sys.executable) -> list[object]:
    command = [python, "-m", "databundle.scripts.main", "preprocess"]
    return [*command, "--input", source, "--tokenizer", tokenizer, "--output-prefix", "out", *flags]


def start_up(bench: Bench, **options: Any) -> Program:
    """A run on three lines. The first of its kind is run at once, to fill the caches for that tokenizer."""
    program = Program("databundle, three lines", preprocess(bench.corpora.three_lines(), **options), None)
    bench.warm_up(program)
    return program


def ours(bench: Bench, source: Path, *flags: object, name: str = "databundle", **options: Any) -> Program:
    start_up(bench)
    return Program(name, preprocess(source, *flags), **options)


def script(name: str, *arguments: object, python: object = sys.executable) -> list[object]:
    return [python, PROGRAMS / f"{name}.py", *arguments]


def peer(name: str, source: Path, *flags: object, python: object = sys.executable) -> list[object]:
    file = hf_hub_download(
        "EleutherAI/pythia-70m", "tokenizer.json", revision="a39f36b100fe8a5377810d56c3f4789b9c53ac42"
    )
    return script(name, source, file, "--eod", _EOD_20B, *flags, python=python)


def streaming(bench: Bench, source: Path, *flags: object, **options: Any) -> Program:
    command = peer("streaming_loop", source, *flags, python=python_with("tokenizers-1", bench.work))
    return Program(" ".join(map(str, ["streaming loop on tokenizers 1.0", *flags])), command, **options)


@case
def large_corpus(bench: Bench) -> None:
    """mix10.jsonl, against the fast peers and the bare engine."""
    source = bench.corpora.mix10()
    us = ours(bench, source, weigh=True)
    whole = Program("whole file in gigatoken", peer("whole_file", source), weigh=True)
    loop = streaming(bench, source)
    engine = Program("gigatoken on text in memory", peer("bare_engine", source, "--gigatoken"))
    bench.race(us, whole, loop, engine)
    bench.at_least("Speed against the whole file", whole.seconds / us.seconds, 1.5)
    bench.at_most("Memory", us.memory.total, 700, " MB")
    bench.note("Speed against the streaming loop", loop.seconds / us.seconds)
    bench.note("Speed against the bare engine", engine.seconds / us.seconds)


@case
def slow_peers(bench: Bench) -> None:
    """mix.jsonl, against the process pool of Megatron-LM and GPT-NeoX, and datatrove."""
    source = bench.corpora.mix()
    us = ours(bench, source, weigh=True)
    pool = Program("process pool", peer("process_pool", source))
    datatrove = Program("datatrove", peer("datatrove_step", source, python=python_with("datatrove", bench.work)))
    bench.race(us, pool, datatrove)
    bench.note("Speed against the process pool", pool.seconds / us.seconds)
    bench.note("Speed against datatrove", datatrove.seconds / us.seconds)


@case
def ftfy(bench: Bench) -> None:
    """mix.jsonl with --ftfy, against the process pool."""
    us = ours(bench, bench.corpora.mix(), "--ftfy", weigh=True)
    pool = Program("process pool", peer("process_pool", bench.corpora.mix(), "--ftfy"))
    bench.race(us, pool)
    bench.at_least("Speed against the process pool", pool.seconds / us.seconds, 20)


@case
def fix_text(bench: Bench) -> None:
    """FixText alone on one core, against ftfy.fix_text, on mix.jsonl in memory."""
    us, plain = (Program(way, script("fix_text", way, bench.corpora.mix())) for way in ("FixText", "ftfy.fix_text"))
    bench.race(us, plain)
    bench.at_least("Speed against ftfy", plain.seconds / us.seconds, 25)


@case
def huge_document(bench: Bench) -> None:
    """single.zip, one document of 100 MB."""
    us = ours(bench, bench.corpora.single(), weigh=True)
    bench.race(us, streaming(bench, bench.corpora.single()))
    bench.at_most("Memory", us.memory.total, 800, " MB")


@case
def huge_document_ftfy(bench: Bench) -> None:
    """single.zip with --ftfy, against mix.jsonl with --ftfy."""
    single = ours(bench, bench.corpora.single(), "--ftfy", name="databundle, single.zip", weigh=True)
    mix = ours(bench, bench.corpora.mix(), "--ftfy", name="databundle, mix.jsonl", output=None)
    bench.race(single, mix, streaming(bench, bench.corpora.single(), "--ftfy"))
    bench.at_most("Time against mix.jsonl", single.seconds / mix.seconds, 2)
    bench.at_most("Memory", single.memory.total, 700, " MB")


def _busy_seconds(program: Program, idle: Program) -> float:
    if program.seconds <= idle.seconds:
        raise CaseError("The run took no longer than start-up alone. Use a larger corpus, or a quieter machine.")
    return program.seconds - idle.seconds


def _family(name: str, rewritten: bool, bench: Bench) -> None:
    python = python_with("tokenizers-1", bench.work) if rewritten else sys.executable
    source = bench.corpora.mix() if rewritten else bench.corpora.start_of_mix(_SLICE_FOR_OLD_TOKENIZERS)
    tokenizer = load_tokenizer(name)
    eod = [] if tokenizer.eod_id in tokenizer.template[1] else ["--eod", tokenizer.eod_id]
    idle = start_up(bench, tokenizer=name, python=python)
    us = Program("databundle", preprocess(source, tokenizer=name, python=python))
    file = hf_hub_download(name, "tokenizer.json")
    bare = Program("tokenizers on text in memory", script("bare_engine", source, file, *eod, python=python))
    bench.race(us, idle, bare)
    busy = _busy_seconds(us, idle)
    bench.at_most("Time less start-up, against bare encoding", busy / bare.seconds, 1.5 if rewritten else 1.1)
    bench.note("Rate less start-up", source.stat().st_size / 1e6 / busy, " MB/s")


for _label, _name in FAMILIES.items():
    CASES[f"{_label}-tokenizers-0"] = _old = partial(_family, _name, False)
    _old.__doc__ = f"{_name} with tokenizers 0.x, on the first {_SLICE_FOR_OLD_TOKENIZERS / 1e6:g} MB of mix.jsonl."
    CASES[f"{_label}-tokenizers-1"] = _new = partial(_family, _name, True)
    _new.__doc__ = f"{_name} with tokenizers 1.0, on mix.jsonl."


def _growth(bench: Bench, corpus: Callable[[int], Path], size: int) -> None:
    whole = ours(bench, corpus(size), name="databundle, all", output=None, weigh=True)
    fifth = ours(bench, corpus(size // 5), name="databundle, the first fifth")
    idle = start_up(bench)
    bench.race(whole, fifth, idle, streaming(bench, corpus(size // 5)))
    growth = _busy_seconds(whole, idle) / _busy_seconds(fifth, idle)
    bench.at_most("Time for five times the input, less start-up", growth, 6)
    bench.at_most("Memory", whole.memory.total, 1000, " MB")


@case
def unique_words(bench: Bench) -> None:
    """1 GB of random words, which no word cache can hold. The peer runs on the first fifth."""
    _growth(bench, bench.corpora.unique_words, 1_000_000_000)


@case
def short_documents(bench: Bench) -> None:
    """10 million documents of one line. The peer runs on the first fifth."""
    _growth(bench, bench.corpora.one_line_documents, 10_000_000)


@case
def workers(bench: Bench) -> None:
    """mix10.jsonl with two workers, against one, and against what two unrelated processes reach."""
    one, two = (ours(bench, bench.corpora.mix10(), "--workers", n, name=f"--workers {n}") for n in (1, 2))
    half = shlex.join(map(str, preprocess(bench.corpora.mix_repeated(5), "--workers", 1)))
    both = f"{half} --output-prefix a & {half} --output-prefix b && wait $!"
    apart = Program("two separate runs at once, on half each", ["sh", "-c", both], None)
    bench.race(one, two, apart)
    bench.at_least("Speed of two against one", one.seconds / two.seconds, 1.6)
    bench.note("Speed of two separate runs, which exchange nothing, against one", one.seconds / apart.seconds)


@case
def start_up_time(bench: Bench) -> None:
    """--help and a run on three lines, against importing datasets."""
    helps = [
        Program(" ".join(["databundle", *words]), [sys.executable, "-m", "databundle.scripts.main", *words], None)
        for words in (["--help"], ["preprocess", "--help"])
    ]
    tiny, datasets = start_up(bench), Program("import datasets", [sys.executable, "-c", "import datasets"], None)
    bench.warm_up(datasets)
    bench.race(*helps, tiny, datasets)
    for program in helps:
        bench.at_most(f"Time of {program.name}", program.seconds / datasets.seconds, 0.5)
    bench.at_most("Time of three lines", tiny.seconds / datasets.seconds, 1)


@case
def formats(bench: Bench) -> None:
    """mix.jsonl as Parquet, compressed, and in 10,000 files, against the plain file."""
    corpora = bench.corpora
    sources = {"Parquet": corpora.parquet(), ".jsonl.zst": corpora.zstd(), "small files": corpora.mix_in_files(10_000)}
    plain = ours(bench, corpora.mix(), name=".jsonl")
    others = [ours(bench, source, name=name) for name, source in sources.items()]
    bench.race(plain, *others)
    for other in others:
        bench.at_most(f"Time of {other.name}", other.seconds / plain.seconds, 2)


@case
def resume(bench: Bench) -> None:
    """mix10.jsonl, killed when 80% of its tokens are written and run again, against a full run."""
    full = ours(bench, bench.corpora.mix10(), name="full run")

    def kill_late(folder: Path) -> None:
        with started(full.command, bench.environment, cwd=folder, stderr=subprocess.DEVNULL) as run:
            while _largest_file(folder) < 0.8 * full.bin_bytes and run.poll() is None:
                time.sleep(0.01)
        if run.returncode >= 0:
            raise CaseError("The run ended before it could be killed. Use a larger corpus.")

    rerun = replace(full, name="rerun", prepare=kill_late)
    bench.race(full, rerun)
    bench.at_most("Time of the rerun", rerun.seconds / full.seconds, 0.5)


def _largest_file(folder: Path) -> int:
    with contextlib.suppress(FileNotFoundError):  # The run renames files as we look.
        return max((path.stat().st_size for path in folder.rglob("*") if path.is_file()), default=0)
    return 0


@case
def safety_cost(bench: Bench) -> None:
    """mix10.jsonl with checkpoints, checksums and provenance, against a loop that only appends the same ids."""
    us = ours(bench, bench.corpora.mix10())
    bare = Program("bare loop", script("bare_writer", bench.corpora.mix10()))
    bench.race(us, bare)
    bench.at_most("Time against the bare loop", us.seconds / bare.seconds, 1.1)


def _padding(program: Program) -> int:
    return sum(pair["padding"] for pair in program.manifest["pairs"])


def _check_token_count(packed: Program, plain: Program) -> None:
    width = 2  # Bytes in one of 20B's ids.
    if packed.bin_bytes - width * _padding(packed) != plain.bin_bytes:
        raise CaseError("Packing changed the number of tokens.")
    print("- Equal number of tokens, padding aside")


@case
def padding(bench: Bench) -> None:
    """The padding that best-fit packing adds to mix.jsonl, in rows of 2048."""
    plain = ours(bench, bench.corpora.mix(), name="plain", output=None)
    packed = ours(bench, bench.corpora.mix(), *BEST_FIT, name="packed")
    bench.race(plain, packed)
    _check_token_count(packed, plain)
    rows = sum(pair["sequences"] for pair in packed.manifest["pairs"])
    bench.at_most("Padding", 100 * _padding(packed) / (rows * _ROW_LENGTH), 0.5, "%")


@case
def arrange(bench: Bench) -> None:
    """mix10.jsonl shuffled, split, packed and sharded, against the plain run."""
    plain = ours(bench, bench.corpora.mix10(), name="plain", output=None)
    arranged = ours(bench, bench.corpora.mix10(), *ARRANGED, name="arranged", weigh=True)
    bench.race(plain, arranged)
    _check_token_count(arranged, plain)
    bench.at_most("Time against the plain run", arranged.seconds / plain.seconds, 2)
    bench.at_most("Memory without mapped files", arranged.memory.unmapped, 1000, " MB")


def _race_ray(bench: Bench, source: Path) -> tuple[Program, Program]:
    local = ours(bench, source, name="local")
    with ray_cluster(bench.environment) as address:
        flags = ["--executor", "ray", "--ray-address", address]
        on_ray = Program(
            "Ray (memory: driver only)", preprocess(source, *flags), weigh=True, environment=RAY_ON_LOOPBACK
        )
        bench.race(local, on_ray)
    return local, on_ray


@case
def ray(bench: Bench) -> None:
    """mix10.jsonl on a Ray cluster that is already running, against the local run."""
    local, on_ray = _race_ray(bench, bench.corpora.mix10())
    bench.at_most("Time against the local run", on_ray.seconds / local.seconds, 1.5)


@case
def ray_many_files(bench: Bench) -> None:
    """The driver's memory in a job on Ray over 100,000 files."""
    _, on_ray = _race_ray(bench, bench.corpora.one_line_files(100_000))
    bench.at_most("Memory of the driver", on_ray.memory.total, 500, " MB")


def _notebook(bench: Bench, library: str, work: str, num_proc: int = 0) -> Program:
    python = python_with("fastnlp", bench.work) if library == "fastNLP" else sys.executable
    command = script("notebook", library, work, num_proc, bench.corpora.one_line_documents(500_000), python=python)
    return Program(f"{library}, num_proc={num_proc}" if num_proc else library, command)


@case
def apply_field(bench: Bench) -> None:
    """apply_field(str.split) on 500,000 lines, against fastNLP and datasets.map."""
    us, fastnlp, datasets = (_notebook(bench, library, "split") for library in ("databundle", "fastNLP", "datasets"))
    bench.race(us, fastnlp, datasets)
    bench.at_least("Speed against fastNLP", fastnlp.seconds / us.seconds, 1.5)
    bench.at_least("Speed against datasets", datasets.seconds / us.seconds, 5)


@case
def vocabulary(bench: Bench) -> None:
    """Building and applying a vocabulary on 500,000 lines, against fastNLP."""
    us, fastnlp = (_notebook(bench, library, "vocabulary") for library in ("databundle", "fastNLP"))
    bench.race(us, fastnlp)
    bench.at_least("Speed against fastNLP", fastnlp.seconds / us.seconds, 10)


@case
def num_proc(bench: Bench) -> None:
    """A CPU-heavy function on 500,000 lines with num_proc=2, against the calling process alone."""
    one, two = (_notebook(bench, "databundle", "heavy", count) for count in (0, 2))
    bench.race(one, two)
    bench.at_least("Speed of two against one", one.seconds / two.seconds, 1.6)


@case
def notebook_to_shards(bench: Bench) -> None:
    """mix10.jsonl through load, apply_field, the pipes and write_megatron, against the command."""
    scratch = bench.work / "scratch"
    scratch.mkdir(parents=True, exist_ok=True)
    command = ours(bench, bench.corpora.mix10(), name="the command")
    steps = script("notebook_to_shards", bench.corpora.mix10())
    notebook = Program("the notebook API", steps, weigh=True, environment={"TMPDIR": str(scratch)})

    def files() -> set[Path]:
        return {path for folder in (scratch, bench.work / "cache") for path in folder.rglob("*") if path.is_file()}

    before = files()
    replace(bench, repeats=1).race(command, notebook)  # Time is not the point here.
    bench.at_most("Memory without mapped files", notebook.memory.unmapped, 1000, " MB")
    bench.at_most("Scratch left behind", len(files() - before), 0, " files")
