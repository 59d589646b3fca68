"""How time and memory grow with ten times the input, and what more threads than cores cost."""

from dataclasses import replace

import polars as pl

from benches import answers, wide
from benches.harness import Bench
from benches.jobs import Job
from benches.measure import CORES, Measurement
from benches.report import describe

# Cases of the wide suite, and the rows that they start from.
JOBS = {
    "words, case kept": 1_000_000,
    "read CSV": 300_000,
    "convert Parquet to CSV": 300_000,
    "count distinct numbers": 1_000_000,
    "spill medians in 128 MiB": 1_000_000,
    "sort by a number": 300_000,
    "window, session": 300_000,
}
MOST_TIME, MOST_MEMORY, MOST_FOR_THREADS = 13, 10, 1.25


def run(bench: Bench) -> None:
    if bench.options.only_peers:
        return
    for name in filter(bench.wants, JOBS):
        job, rows = wide.CASES[name][1], JOBS[name]
        small, large = (replace(job, table=replace(job.table, rows=rows * times)) for times in (1, 10))
        (before, _), (after, expected) = measure(bench, name, small, CORES), measure(bench, name, large, CORES)
        slower, larger = after.seconds / before.seconds, after.peak_mib / before.peak_mib
        value = f"{describe(before)} to {describe(after)}: {slower:.1f}x the time, {larger:.1f}x the peak"
        target = f"at most {MOST_TIME}x and {MOST_MEMORY}x"
        bench.report.add_figure(
            f"{name}: ten times the rows", value, target, slower <= MOST_TIME and larger <= MOST_MEMORY
        )

        for threads in (4 * CORES, 16 * CORES):
            crowded, actual = measure(bench, name, large, threads)
            if difference := answers.difference(expected, actual, job.tolerance):
                bench.fail(f"{name}: {threads} threads change the answer\n{difference}")
            slower = crowded.seconds / after.seconds
            value, target = f"{describe(crowded)}: {slower:.2f}x the time", f"at most {MOST_FOR_THREADS}x"
            bench.report.add_figure(f"{name}: {threads} threads", value, target, slower <= MOST_FOR_THREADS)


def measure(bench: Bench, name: str, job: Job, threads: int) -> tuple[Measurement, pl.DataFrame]:
    job.table.dataset(bench).warm()
    return bench.measure(
        f"{name}, {job.table.rows} rows, {threads} threads", job.millrun(bench, "--threads", str(threads)), job.answer
    )
