"""What checkpoints cost, how soon a job resumes, and whether it keeps its rows over many kills."""

import gzip
import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from random import Random

import polars as pl

from benches import answers, live, streams
from benches.harness import Bench, Dataset, log
from benches.measure import CORES, RunError, empty_folder

# A run must last for several checkpoints.
EVENTS = 4 * streams.EVENTS
OPEN_KEYS = 1_000_000
KILLS = 500
KILLS_PER_JOB = 25
PATIENCE_SECONDS = 120


@dataclass(frozen=True)
class Job:
    """A millrun that runs in `folder`, and prints to the file `results` there."""

    folder: Path
    process: subprocess.Popen[bytes]

    def until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            self.check(self.process.poll() is None and time.monotonic() < deadline)
            time.sleep(0.002)

    def check(self, is_well: bool) -> None:
        if not is_well:
            raise RunError(f"{self.process.args!r} failed or hung\n{(self.folder / 'messages').read_text()[-1000:]}")

    def has_printed(self, text: bytes) -> bool:
        with (self.folder / "results").open("rb") as results:
            results.seek(max(0, results.seek(0, os.SEEK_END) - 200))
            return text in results.read()

    def stop(self) -> None:
        self.process.terminate()
        self.check(self.process.wait(PATIENCE_SECONDS) == 0)


@contextmanager
def running(bench: Bench, folder: Path, *arguments: str | Path) -> Iterator[Job]:
    """The job is sent SIGKILL at the end of the block."""
    with (
        (folder / "results").open("wb") as stdout,
        (folder / "messages").open("wb") as stderr,
        subprocess.Popen(bench.millrun(*arguments).arguments, cwd=folder, stdout=stdout, stderr=stderr) as process,
    ):
        try:
            yield Job(folder, process)
        finally:
            process.kill()


def append(path: Path, data: bytes) -> None:
    with path.open("ab") as file:
        file.write(data)


def checkpoint(folder: Path) -> tuple[int, object]:
    """The number of the last checkpoint, and how far it has read."""
    manifest = folder / "ck/checkpoint.json"
    if not manifest.exists():
        return 0, None
    saved = json.loads(manifest.read_text())["checkpoint"]
    return saved["number"], saved["state"].get("positions")


def run(bench: Bench) -> None:
    if bench.options.only_peers:
        return
    for grace in ["0s", "1h"]:
        if bench.wants(f"overhead {grace}"):
            measure_overhead(bench, grace)
    for name, flags in {"running totals": ["--every", "10ms"], "a window": ["--window", "1h"]}.items():
        if bench.wants(f"resume {name}"):
            measure_resume(bench, name, flags)


def measure_overhead(bench: Bench, grace: str) -> None:
    """The tumbling windows of the streams suite, from a followed file, until the last of them is printed."""

    def write(path: Path) -> None:
        streams.write_events(path, bench.scaled(EVENTS))
        later = live.START_MS + bench.scaled(EVENTS) // streams.EVENTS_PER_MS + 60_000
        append(path, b"%d,the last,0\n%d,after it,0\n" % (later, later + 60_000))

    events = Dataset(bench.data / "followed.csv", write)
    events.warm()
    job = ["aggregate", "--follow", *live.CSV_EVENTS, *live.SUM_BY_KEY, *streams.WINDOWS["tumbling"], "--grace", grace]
    # One a second may cost less than runs differ by, so ten a second show the trend.
    periods = ["1s", "100ms"]
    variants = {"plain": [], **{every: ["--checkpoint", "ck", "--checkpoint-every", every] for every in periods}}
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(bench.options.repeat):
        for name, flags in variants.items():
            empty_folder(bench.temp / name)
            start = time.perf_counter()
            with running(bench, bench.temp / name, *job, events.path, *flags) as started:
                started.until(lambda: started.has_printed(b"the last"))
                seconds[name].append(time.perf_counter() - start)
    log(f"overhead {grace}: {seconds}")
    expected, plain = streams.window_rows([bench.temp / "plain/results"]), min(seconds["plain"])
    for every in periods:
        if difference := answers.difference(expected, streams.window_rows([bench.temp / every / "results"]), 0):
            bench.fail(f"checkpoints change the results\n{difference}")
    costs = [(1 - plain / min(seconds[every])) * 100 for every in periods]
    taken = [checkpoint(bench.temp / every)[0] for every in periods]
    value = f"{costs[0]:.1f}% for {taken[0]} in {plain:.2f} s; {costs[1]:.1f}% for {taken[1]}, one every 100 ms"
    bench.report.add_figure(f"Cost of a checkpoint a second, --grace {grace}", value, "under 5%", costs[0] < 5)


def measure_resume(bench: Bench, name: str, flags: list[str]) -> None:
    """From starting the command, on another number of threads, to a result that needs the old state and a new row."""
    folder, keys, hour = bench.temp, bench.scaled(OPEN_KEYS), 3_600_000
    empty_folder(folder)
    rows = b"".join(b"%d,key%d,1\n" % (live.START_MS + 2 * hour - 1000, key) for key in range(keys))
    early = b"%d,~early,1\n" % (live.START_MS + hour - 1000)
    (folder / "events.csv").write_bytes(early + rows)
    aggregate = live.SUM_BY_KEY if "--window" in flags else live.SUM_BY_KEY[live.SUM_BY_KEY.index("--by") :]
    job = ["aggregate", "events.csv", "--follow", *live.CSV_EVENTS, *aggregate, *flags, "--checkpoint", "ck"]
    catch_up(bench, folder, [*job, "--threads", str(CORES + 1)])
    append(folder / "events.csv", early)
    seconds = []
    for _ in range(bench.options.repeat):
        start = time.perf_counter()
        with running(bench, folder, *job) as started:
            started.until(lambda: started.has_printed(b"~early,2,2"))
            seconds.append(time.perf_counter() - start)
    bench.report.add_figure(f"Resuming {keys} keys of {name}", f"{min(seconds):.2f} s", "under 1 s", min(seconds) < 1)


def catch_up(bench: Bench, folder: Path, job: list[str]) -> None:
    """Runs a job until it has read nothing for three checkpoints, and stops it."""
    with running(bench, folder, *job, "--checkpoint-every", "100ms") as started:
        while True:
            number, positions = checkpoint(folder)
            started.until(lambda: checkpoint(folder)[0] >= number + 3)  # noqa: B023
            if checkpoint(folder)[1] == positions:
                return started.stop()


@dataclass(frozen=True)
class Scenario:
    arguments: list[str]
    keys: int = 2_000
    replaces_by: tuple[str, ...] = ()
    """The columns by which a row replaces an earlier one."""
    rotates: bool = False
    """Which rows are late depends on how files overlap in time, so only jobs without windows have theirs rotated."""


AGGREGATE = ["aggregate", "--by", "k", "--agg", "count(*) as n, sum(v) as s, median(v) as m, count(distinct v) as d"]
WINDOWED = [*AGGREGATE, "--time", "t", "--time-unit", "s", "--idle", "never"]
BY_WINDOW = ("window_start", "k")
TIGHT = ["--memory", "32MiB"]
SCENARIOS = [
    Scenario([*WINDOWED, "--window", "20s", "--grace", "0s"]),
    Scenario([*WINDOWED, "--window", "60s", "--slide", "20s", "--grace", "30s"], replaces_by=BY_WINDOW),
    Scenario([*WINDOWED, "--session", "10s", "--output-format", "parquet"]),
    Scenario([*AGGREGATE, "--every", "50ms", "--reducers", "3"], replaces_by=("k",), rotates=True),
    Scenario(["map", "--select", "t, k, v + 1 as w"], rotates=True),
    Scenario([*WINDOWED, "--window", "20s", "--grace", "0s", "--order-by", "s desc", "--limit", "5"]),
    Scenario([*WINDOWED, "--window", "200s", "--having", "n > 1", *TIGHT], keys=100_000, replaces_by=BY_WINDOW),
    Scenario([*WINDOWED, "--session", "150s", *TIGHT], keys=100_000),
    Scenario([*AGGREGATE, "--every", "50ms", *TIGHT], keys=100_000, replaces_by=("k",)),
    Scenario(["map", "--select", "k, v, v % 3 as r", "--partition-by", "r", "--output-format", "parquet"]),
]


def run_kills(bench: Bench) -> None:
    """Kills each job at random moments while its input grows, and compares its output with an unbroken run's."""
    random, scenarios = Random(bench.options.seed), cycle(SCENARIOS)
    kills = wrong = recovering = 0
    while kills < bench.scaled(KILLS):
        scenario = next(scenarios)
        job = [*scenario.arguments, "events.csv", "--follow", "--columns", "t,k,v", "-o", "out", "--checkpoint", "ck"]
        events, unbroken, broken = random_events(random, scenario.keys), bench.temp / "unbroken", bench.temp / "broken"
        empty_folder(unbroken)
        (unbroken / "events.csv").write_bytes(events)
        catch_up(bench, unbroken, job)
        recovering += kill_repeatedly(bench, broken, job, events, scenario.rotates, random)
        kills += KILLS_PER_JOB
        catch_up(bench, broken, job)
        for expected, found in zip(output_of(unbroken, scenario), output_of(broken, scenario), strict=True):
            if difference := answers.difference(expected, found, 0):
                wrong += 1
                bench.fail(f"{' '.join(job)}: the rows after kills (right) are not the same\n{difference}")
    value = f"{wrong} differences; {recovering} kills came before the run's first checkpoint"
    bench.report.add_figure(f"{kills} kills of {kills // KILLS_PER_JOB} jobs", value, "the same rows", wrong == 0)


def random_events(random: Random, keys: int, rows: int = 150_000) -> bytes:
    """Rows out of order, some of them late or bad, and then one that closes all windows."""

    def row(index: int) -> str:
        behind = random.randrange(100 if random.random() < 0.01 else 3)
        value = "none" if index > 0 and random.random() < 0.002 else random.randrange(100)
        return f"{1000 + index * 400 // rows - behind},a rather long key {random.randrange(keys)},{value}\n"

    return ("".join(map(row, range(rows))) + "9999,last,1\n").encode()


def kill_repeatedly(bench: Bench, folder: Path, job: list[str], events: bytes, rotates: bool, random: Random) -> int:
    """Returns how many kills came before the run had a checkpoint of its own."""
    empty_folder(folder)
    path, recovering = folder / "events.csv", 0
    cuts = [0, *sorted(random.sample(range(100, len(events)), 2 * KILLS_PER_JOB - 1)), len(events)]

    def write(piece: int) -> None:
        data = events[cuts[piece] : cuts[piece + 1]]
        # A rotation before the job's first look would rightly be taken for an older file.
        if rotates and checkpoint(folder)[0] > 0 and b"\n" in data and random.random() < 0.3:
            lines, _, data = data.rpartition(b"\n")
            append(path, lines + b"\n")
            rotate(path, piece, random)
        append(path, data)

    for kill in range(KILLS_PER_JOB):
        write(2 * kill)
        before = checkpoint(folder)[0]
        flags = ["--threads", str(random.randint(1, 4)), "--checkpoint-every", f"{random.choice([1, 5, 30])}ms"]
        with running(bench, folder, *job, *flags) as started:
            write(2 * kill + 1)
            time.sleep(random.uniform(0, random.choice([0.03, 0.25])))
            started.check(started.process.poll() is None)
        recovering += checkpoint(folder)[0] == before
    return recovering


def rotate(path: Path, number: int, random: Random) -> None:
    rotated = path.with_name(f"{path.name}.{number}")
    if random.random() < 0.5:
        path.rename(rotated)
    else:
        shutil.copy(path, rotated)
        path.write_bytes(b"")
    if random.random() < 0.5:
        rotated.with_name(f"{rotated.name}.gz").write_bytes(gzip.compress(rotated.read_bytes(), 1))
        rotated.unlink()


def output_of(folder: Path, scenario: Scenario) -> list[pl.DataFrame]:
    """The results, and the rows that were set aside."""
    parts = sorted((folder / "out").rglob("part-*"))
    frames = [pl.read_parquet(part) if part.suffix == ".parquet" else pl.read_csv(part) for part in parts]
    rows = pl.concat(frames, how="vertical_relaxed").drop("window_state", strict=False)
    if scenario.replaces_by:
        rows = rows.unique(scenario.replaces_by, keep="last")
    aside = pl.read_csv(folder / "out/_rejected/bad-rows.csv").drop(["source", "line"] if scenario.rotates else [])
    return [frame.sort(frame.columns) for frame in (rows, aside)]
