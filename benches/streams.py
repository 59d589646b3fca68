"""Windows and word count over one loopback socket, beside Flink; then latency and idle CPU.

Events come at 100,000 a second of event time, up to half a second out of order, so none is late. Flink is timed from
its connection to its last output, which leaves out its start and its shutdown.
"""

import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from benches import answers, corpus, live
from benches.harness import Bench, Case, Dataset
from benches.jvm import JavaProgram
from benches.measure import CORES, Arguments, Measurement, Trial, run_timed
from benches.report import speedup

EVENTS = 10_000_000
KEYS = 10_000
EVENTS_PER_MS = 100
DISORDER_MS = 500

FLINK = JavaProgram("FlinkJobs", "apache-flink-libraries==2.3.0", ("pyflink/lib/flink-dist-*",))

# FlinkJobs.java has the same windows under the same names.
WINDOWS = {
    "tumbling": ["--window", "10s"],
    "sliding": ["--window", "60s", "--slide", "10s"],
    "session": ["--session", "500ms"],
}


@dataclass(frozen=True)
class SocketReader:
    """A program that connects to a port, is sent a file, and prints its results. Its start-up is not timed."""

    name: str
    source: Path
    command: Callable[[int], Arguments]
    variant: str = ""

    def measure(self, trial: Trial) -> Measurement:
        return trial.best(partial(self.run_once, trial.output / "results"))

    def run_once(self, output: Path) -> Measurement:
        with socket.create_server((live.HOST, 0)) as server, ThreadPoolExecutor() as pool:
            sending = pool.submit(self.send, server)
            try:
                process = run_timed(self.command(server.getsockname()[1]), stdout=output)
            finally:
                server.shutdown(socket.SHUT_RDWR)  # Wakes the sender if nothing ever connected.
            connected = sending.result()
        return Measurement(output.stat().st_mtime - connected, process.peak_mib)

    def send(self, server: socket.socket) -> float:
        """Returns when the reader connected. With sendfile, the sender takes next to no CPU from it."""
        with server.accept()[0] as connection, self.source.open("rb") as file:
            connected = time.time()
            connection.sendfile(file)
        return connected


def run(bench: Bench) -> None:
    bench.run(window_case(bench, "csv", "tumbling", 20))
    bench.run(window_case(bench, "csv", "sliding", 40))
    bench.run(window_case(bench, "csv", "session", None))
    bench.run(window_case(bench, "jsonl", "tumbling", None))
    bench.run(case(bench, "word count", corpus.prose(bench, 1), ["wordcount"], ["words"], final_counts, 20))
    if not bench.options.only_peers:
        live.measure_latency(bench)
        live.measure_idle(bench)


def window_case(bench: Bench, extension: str, window: str, times: float | None) -> Case:
    events = Dataset(bench.data / f"events.{extension}", lambda path: write_events(path, bench.scaled(EVENTS)))
    layout = live.CSV_EVENTS if extension == "csv" else ["--format", "jsonl"]
    millrun = ["aggregate", *layout, *live.SUM_BY_KEY, *WINDOWS[window], "--delay", "1s", "--grace", "0s"]
    return case(bench, f"{extension} {window}", events, millrun, [extension, window], window_rows, times)


def case(
    bench: Bench,
    name: str,
    source: Dataset,
    millrun_arguments: list[str],
    flink_arguments: list[str],
    answer: answers.Reader,
    times: float | None,
) -> Case:
    def millrun(port: int) -> Arguments:
        return bench.millrun(millrun_arguments[0], f"tcp://{live.HOST}:{port}", *millrun_arguments[1:]).arguments

    def flink(port: int) -> Arguments:
        return [*FLINK.build(bench), str(CORES), str(port), *flink_arguments]

    ours = SocketReader("millrun", source.path, millrun)
    peer = SocketReader("Flink", source.path, flink)
    return Case(name, source, ours, [peer], answer, [speedup(times)] if times else [])


def write_events(path: Path, count: int) -> None:
    random = np.random.default_rng(1)
    events = pl.DataFrame(
        {
            "ts": live.START_MS + np.arange(count) // EVENTS_PER_MS - random.integers(0, DISORDER_MS, count),
            "key": "key" + pl.Series(random.integers(0, KEYS, count)).cast(pl.String),
            "value": random.integers(0, 1000, count),
        }
    )
    if path.suffix == ".csv":
        events.write_csv(path, include_header=False)
    else:
        events.write_ndjson(path)


def window_rows(files: list[Path]) -> pl.DataFrame:
    """Drops millrun's header and its `window_state`."""
    line = pl.col("line")
    rows = answers.lines(files).filter(~line.str.starts_with("window_start"))
    return rows.select(line.str.strip_suffix(",closed").sort())


def final_counts(files: list[Path]) -> pl.DataFrame:
    fields = pl.col("line").str.split_exact("\t", 1).struct.rename_fields(["word", "count"]).struct.unnest()
    return answers.lines(files).select(fields).group_by("word").last().sort("word")
