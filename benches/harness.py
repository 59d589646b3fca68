"""Runs a case: makes its data, measures every contender and compares their answers."""

import json
import math
import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import polars as pl

from benches import answers
from benches.measure import Command, Contender, Measurement, RunError, Trial, empty_folder
from benches.report import Report, Result, Target, describe

ROOT = Path(__file__).resolve().parent.parent

# A peer is not repeated if it takes this long, or this many times as long as the best peer so far.
SLOW_SECONDS = 15
HOPELESS_RATIO = 2.5


@dataclass(frozen=True)
class Options:
    filter: re.Pattern[str]
    scale: float
    repeat: int
    data: Path
    millrun: Path
    only_millrun: bool
    only_peers: bool
    seed: int
    queries: int
    seconds: float


@dataclass(frozen=True)
class Dataset:
    """A file or folder that is made when first needed, and then kept."""

    path: Path
    write: Callable[[Path], object]

    def get(self) -> Path:
        if not self.path.exists():
            log(f"making {self.path}")
            staging = self.path.with_name(f"{self.path.name}.partial")
            empty_folder(staging)
            self.write(staging / self.path.name)
            (staging / self.path.name).rename(self.path)
            shutil.rmtree(staging)
            os.sync()  # Writing back later would slow a timed run.
        return self.path

    def warm(self) -> None:
        for path in self.path.iterdir() if self.get().is_dir() else [self.path]:
            with path.open("rb") as file:
                while file.read(1 << 20):
                    pass


@dataclass(frozen=True)
class Case:
    """One job. Every contender reads `input` and writes somewhere under `Bench.output`."""

    name: str
    input: Dataset
    millrun: Contender
    peers: Sequence[Contender]
    answer: answers.Reader
    targets: Sequence[Target] = ()
    tolerance: float = 1e-9
    peers_as: str | None = None
    """An earlier case with the same peers and input, whose measurements serve this one too."""


class Bench:
    """What a suite works with. As a context manager, it owns the folders `output` and `temp`."""

    def __init__(self, suite: str, options: Options) -> None:
        self.suite = suite
        self.options = options
        self.data = options.data / f"scale-{options.scale:g}"
        self._scratch = options.data / f"scratch-{os.getpid()}"
        self.output = self._scratch / "output"
        self.temp = self._scratch / "temp"
        self.report = Report(suite, options.repeat)
        self.failures: list[str] = []
        self._measured: set[str] = set()

    def __enter__(self) -> Self:
        empty_folder(self.output)
        empty_folder(self.temp)
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._scratch)

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.options.scale))

    def millrun(self, *arguments: str | Path) -> Command:
        return Command("millrun", [self.options.millrun, *arguments])

    def wants(self, case: str) -> bool:
        return self.options.filter.search(case) is not None

    def fail(self, message: str) -> None:
        log(message)
        self.failures.append(f"{self.suite}: {message.splitlines()[0]}")

    def run(self, case: Case) -> Result | None:
        """Adds the case to the report, unless the filter leaves it out or the peers settle on no answer."""
        if not self.wants(case.name):
            return None
        case.input.warm()
        stem = re.sub(r"\W+", "-", case.peers_as or case.name)
        times, answer = (self.data / "peers" / self.suite / f"{stem}.{suffix}" for suffix in ("json", "arrow"))
        if not (stem in self._measured or (self.options.only_millrun and times.exists())):
            try:
                self._save_peers(case, times, answer)
            except RunError as error:
                self.fail(str(error))
                return None
            self._measured.add(stem)
        peers = {name: saved and Measurement(**saved) for name, saved in json.loads(times.read_text()).items()}
        millrun = None if self.options.only_peers else self._measure_millrun(case, pl.read_ipc(answer))
        result = Result(case.name, millrun, peers, peers_saved=stem not in self._measured)
        self.report.add_race(result, case.targets)
        return result

    def _save_peers(self, case: Case, times: Path, answer: Path) -> None:
        best: dict[str, Measurement | None] = dict.fromkeys(peer.name for peer in case.peers)
        expected = None
        for peer in case.peers:
            give_up = min([SLOW_SECONDS, *(HOPELESS_RATIO * other.seconds for other in best.values() if other)])
            try:
                measurement, actual = self.measure(case.name, peer, case.answer, give_up)
            except RunError as error:
                log(f"{label(case.name, peer)} failed: {error}")
                continue
            expected = actual if expected is None else expected
            if difference := answers.difference(expected, actual, case.tolerance):
                raise RunError(f"{label(case.name, peer)} disagrees with the peers before it\n{difference}")
            if (other := best[peer.name]) is None or measurement.seconds < other.seconds:
                best[peer.name] = measurement
        if expected is None:
            raise RunError(f"{case.name}: no peer gave an answer")
        times.parent.mkdir(parents=True, exist_ok=True)
        expected.write_ipc(answer, compression="lz4")
        times.write_text(json.dumps({name: measurement and asdict(measurement) for name, measurement in best.items()}))

    def _measure_millrun(self, case: Case, expected: pl.DataFrame) -> Measurement | None:
        try:
            measurement, actual = self.measure(case.name, case.millrun, case.answer)
        except RunError as error:
            self.fail(f"{case.name}: {error}")
            return None
        if difference := answers.difference(expected, actual, case.tolerance):
            self.fail(f"{case.name}: millrun (right) disagrees with the peers (left)\n{difference}")
            return None
        return measurement

    def measure(
        self, case: str, contender: Contender, answer: answers.Reader, give_up_seconds: float = math.inf
    ) -> tuple[Measurement, pl.DataFrame]:
        measurement = contender.measure(Trial(self.output, self.options.repeat, give_up_seconds))
        log(f"{label(case, contender)}: {describe(measurement)}")
        files = sorted(path for path in self.output.rglob("[!._]*") if path.is_file())
        if not files:
            raise RunError(f"{contender.name} wrote no output")
        try:
            return measurement, answer(files)
        except pl.exceptions.PolarsError as error:
            raise RunError(f"cannot read the output of {contender.name}: {error}") from error


def label(case: str, contender: Contender) -> str:
    return f"{case}: {contender.name}" + (f" ({contender.variant})" if contender.variant else "")


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
