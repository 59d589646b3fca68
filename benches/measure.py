"""Times one contender and finds its peak memory."""

import os
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

CORES = len(os.sched_getaffinity(0))

Arguments = Sequence[str | Path]


class RunError(Exception):
    """A program failed."""


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_mib: float


@dataclass(frozen=True)
class Trial:
    """How often to run a contender, and the folder that it writes to."""

    output: Path
    repeat: int
    give_up_seconds: float

    def best(self, run_once: Callable[[], Measurement]) -> Measurement:
        """The least time and the highest peak. The last run's output stays in the folder."""
        runs: list[Measurement] = []
        while len(runs) < self.repeat and (not runs or min(run.seconds for run in runs) < self.give_up_seconds):
            empty_folder(self.output)
            runs.append(run_once())
        return Measurement(min(run.seconds for run in runs), max(run.peak_mib for run in runs))


class Contender(Protocol):
    """One way to do a job. Of several with the same name, the fastest is reported."""

    @property
    def name(self) -> str: ...

    @property
    def variant(self) -> str: ...

    def measure(self, trial: Trial) -> Measurement: ...


@dataclass(frozen=True)
class Command:
    """A program that is timed as a whole process."""

    name: str
    arguments: Arguments
    variant: str = ""
    stdout: Path = Path(os.devnull)

    def measure(self, trial: Trial) -> Measurement:
        return trial.best(lambda: run_timed(self.arguments, self.stdout))


def run_timed(arguments: Arguments, stdout: Path = Path(os.devnull)) -> Measurement:
    """Runs a program to its end. For a tree of processes, the peak is that of the largest."""
    # A child's ru_maxrss starts from the size of the process that forked it, so the fork is left to tiny GNU time.
    with tempfile.NamedTemporaryFile("r") as peak_kib, stdout.open("wb") as output:
        start = time.perf_counter()
        run_checked(arguments, stdout=output.fileno(), launcher=["time", "--format=%M", f"--output={peak_kib.name}"])
        return Measurement(time.perf_counter() - start, int(peak_kib.read()) / 1024)


def run_checked(
    arguments: Arguments,
    *,
    launcher: Arguments = (),
    stdin: bytes = b"",
    stdout: int = subprocess.PIPE,
    cwd: Path | None = None,
) -> bytes:
    """Returns a program's output, or raises `RunError` with the end of its messages."""
    try:
        done = subprocess.run([*launcher, *arguments], input=stdin, stdout=stdout, stderr=subprocess.PIPE, cwd=cwd)
    except OSError as error:
        raise RunError(f"cannot start {error.filename}: {error.strerror}") from error
    if done.returncode != 0:
        messages = done.stderr.decode(errors="replace").strip()[-1000:]
        raise RunError(f"{shell_line(arguments)} exited with {done.returncode}:\n{messages}")
    return done.stdout


def shell_line(arguments: Arguments) -> str:
    return shlex.join(map(str, arguments))


def memory_mib(pid: int, field: str) -> float:
    """A live process's `VmRSS` or `VmHWM`, which, unlike ru_maxrss, starts afresh at exec."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields[field].split()[0]) / 1024


def empty_folder(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
