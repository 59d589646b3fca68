"""The column engines, each run in a Python process of its own.

Only the query is timed: not the interpreter, the imports or the connection. Repeats share the process, so a peer's best
time is a warmed-up one. Its peak memory is that of the first run, interpreter included. Engines are imported late to
keep them out of each other's peak.
"""

import os
import pickle
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field
from typing import ClassVar

from benches.measure import CORES, Measurement, Trial, memory_mib, run_checked

Job = Callable[[], object]


@dataclass(frozen=True)
class Engine(ABC):
    name: ClassVar[str]
    variant: str = field(default="", kw_only=True)

    @abstractmethod
    def connect(self) -> AbstractContextManager[Job]:
        """Does the untimed set-up, and gives the job to time."""

    def measure(self, trial: Trial) -> Measurement:
        worker = [sys.executable, "-m", __name__]
        seconds, peak_mib = run_checked(worker, stdin=pickle.dumps((self, trial))).split()[-2:]
        return Measurement(float(seconds), float(peak_mib))


@dataclass(frozen=True)
class DuckDB(Engine):
    name = "DuckDB"
    sql: str
    settings: tuple[str, ...] = ()

    @contextmanager
    def connect(self) -> Iterator[Job]:
        import duckdb

        with duckdb.connect() as connection:
            for setting in (f"threads = {CORES}", "enable_progress_bar = false", *self.settings):
                connection.execute(f"set {setting}")
            yield lambda: connection.execute(self.sql)


@dataclass(frozen=True)
class ClickHouse(Engine):
    name = "ClickHouse"
    sql: str

    @contextmanager
    def connect(self) -> Iterator[Job]:
        from chdb.session import Session

        with closing(Session()) as session:
            session.query(f"set max_threads = {CORES}, output_format_parquet_compression_method = 'snappy'")
            yield lambda: session.query(self.sql)


@dataclass(frozen=True)
class DataFusion(Engine):
    name = "DataFusion"
    statements: tuple[str, ...]

    @contextmanager
    def connect(self) -> Iterator[Job]:
        from datafusion import SessionConfig, SessionContext

        context = SessionContext(SessionConfig().with_target_partitions(CORES))
        yield lambda: [context.sql(statement).collect() for statement in self.statements]


@dataclass(frozen=True)
class Polars(Engine):
    name = "Polars"
    job: Job

    @contextmanager
    def connect(self) -> Iterator[Job]:
        yield self.job


def work() -> None:
    """Reads an engine and a trial from standard input, and prints the seconds and the peak."""
    engine, trial = pickle.load(sys.stdin.buffer)
    peaks: list[float] = []

    def run_once() -> Measurement:
        with engine.connect() as job:
            start = time.perf_counter()
            job()
            seconds = time.perf_counter() - start
        peaks.append(memory_mib(os.getpid(), "VmHWM"))
        return Measurement(seconds, peaks[0])

    best = trial.best(run_once)
    print(best.seconds, best.peak_mib)


if __name__ == "__main__":
    work()
