"""Runs programs in alternation, compares their outputs, and prints the figures."""

import hashlib
import json
import shutil
import statistics
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from corpora import Corpora
from measure import CaseError, Command, Cost, Cpu, Memory, measure

_CLOSE_SAMPLING, _SPARSE_SAMPLING = 0.05, 2.0
_LEAST_SAMPLES = 4


class NoBaselineError(Exception):
    """The case races another install, and none was given."""


@dataclass
class Program:
    """A command, and once it has raced, its figures.

    It runs in an empty folder, where it leaves its .bin and .idx files. To time only a part of itself, or to have
    another output compared, it prints a last line of JSON with "seconds" or "digest".
    """

    name: str
    command: Command
    output: str | None = "tokens"  # Programs with the same label must give the same output.
    weigh: bool = False  # Whether it gets a run for measuring memory.
    environment: Mapping[str, str] = field(default_factory=dict)
    prepare: Callable[[Path], None] | None = None  # Called with the folder before each run, and not timed.
    check: Callable[[Path], None] | None = None  # Likewise after each run.
    may_refuse: bool = False  # Whether a plain error message counts as a result.

    times: list[float] = field(default_factory=list, init=False)
    cpu_times: list[Cpu] = field(default_factory=list, init=False)
    memory: Memory = field(default=Memory(), init=False)
    refused: bool = field(default=False, init=False)
    bin_bytes: int = field(default=0, init=False)
    manifest: dict[str, Any] = field(default_factory=dict, init=False)

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)

    @property
    def cpu(self) -> Cpu:
        return Cpu(*map(statistics.median, zip(*self.cpu_times, strict=True)))

    def row(self) -> str:
        sampled = self.weigh or self.seconds > _LEAST_SAMPLES * _SPARSE_SAMPLING
        memory = [f"{'' if self.weigh else '≥ '}{size:,.0f}" if sampled else "" for size in self.memory]
        spread = f"{min(self.times):.2f} to {max(self.times):.2f}" if len(self.times) > 1 else ""
        name = self.name + " (refused)" * self.refused
        return f"| {name} | {self.seconds:.2f} | {spread} | {len(self.times)} | {' | '.join(memory)} |"


@dataclass
class Bench:
    work: Path
    corpora: Corpora
    repeats: int
    patience: float
    baseline: Path | None = None  # The interpreter of another install.
    weighs_timed_runs: bool = False  # Saves a run, where times need not be exact.
    misses: int = 0
    warm: set[str] = field(default_factory=set)

    @property
    def environment(self) -> dict[str, str]:
        cache = str(self.work / "cache")
        # With no bytecode, every program would spend its start-up compiling its imports.
        return {"DATABUNDLE_CACHE": cache, "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONDONTWRITEBYTECODE": ""}

    def baseline_python(self) -> Path:
        if not self.baseline:
            raise NoBaselineError
        return self.baseline

    def warm_up(self, program: Program) -> None:
        if repr(program.command) not in self.warm:
            self._run(program)
            self.warm.add(repr(program.command))

    def race(self, *programs: Program) -> None:
        digests: dict[tuple[str | None, str], dict[str, str]] = {}
        spent = dict.fromkeys(map(id, programs), 0.0)
        for program in programs:
            if self.weighs_timed_runs:
                program.weigh = True
            elif program.weigh:
                self._run(program, _CLOSE_SAMPLING)
        interval = _CLOSE_SAMPLING if self.weighs_timed_runs else _SPARSE_SAMPLING
        for repeat in range(self.repeats):
            # A program finds memory ready that the one before it has just freed, so none may always come second.
            for program in programs[::-1] if repeat % 2 else programs:
                if spent[id(program)] < self.patience:
                    cost, seconds, found = self._run(program, interval)
                    program.times.append(seconds)
                    spent[id(program)] += cost.seconds
                    program.cpu_times.append(cost.cpu)
                    if program.output and not found:
                        raise CaseError(f"{program.name} gave no output.")
                    for kind, digest in found.items() if program.output else ():
                        digests.setdefault((program.output, kind), {})[digest] = program.name

        print("\n| Program | Median (s) | Range (s) | Runs | Peak (MB) | Without mapped files (MB) |")
        print("|---|--:|--:|--:|--:|--:|", *(program.row() for program in programs), "", sep="\n", flush=True)
        for (_, kind), names in digests.items():
            if len(names) > 1:
                raise CaseError(f"the {kind} differs between runs of: {'; '.join(names.values())}.")
        for label in dict.fromkeys(label for label, _ in digests):
            if len(names_alike := [program.name for program in programs if program.output == label]) > 1:
                print(f"- Equal output: {'; '.join(names_alike)}")

    def _run(self, program: Program, interval: float = _SPARSE_SAMPLING) -> tuple[Cost, float, dict[str, str]]:
        """Run it once. Returns its cost, the time that counts, and a digest of each kind of output."""
        self.work.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="output-", dir=self.work))
        try:
            if program.prepare:
                program.prepare(folder)
            environment = {**self.environment, **program.environment}
            cost = measure(program.command, folder, environment, interval, program.may_refuse)
            if program.check:
                program.check(folder)
            program.refused = cost.refused
            program.memory = program.memory.peak(cost.memory)
            program.bin_bytes = sum(path.stat().st_size for path in folder.glob("*.bin"))
            for path in folder.glob("*.meta/manifest.json"):
                program.manifest = json.loads(path.read_text())
            digests = {kind: _digest(paths) for kind in (".bin", ".idx") if (paths := sorted(folder.glob("*" + kind)))}
        finally:
            shutil.rmtree(folder)
        last_line = cost.printed.strip().rpartition("\n")[2]
        reported = json.loads(last_line) if last_line.startswith("{") else {}
        if reported.get("digest"):
            digests["result"] = reported["digest"]
        return cost, reported.get("seconds", cost.seconds), digests

    def at_least(self, what: str, value: float, target: float, unit: str = "×") -> None:
        self._judge(what, value, unit, f"at least {target:g}", value >= target)

    def at_most(self, what: str, value: float, target: float, unit: str = "×") -> None:
        self._judge(what, value, unit, f"at most {target:g}", value <= target)

    def note(self, what: str, value: float, unit: str = "×") -> None:
        print(f"- {what}: {_figure(value)}{unit}")

    def _judge(self, what: str, value: float, unit: str, target: str, met: bool) -> None:
        self.misses += not met
        print(f"- {what}: **{_figure(value)}{unit}** (target {target}{unit}: {'met' if met else '**missed**'})")


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def _digest(paths: list[Path]) -> str:
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return " ".join(digests)
