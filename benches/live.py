"""Measures of a running stream: latency, idle CPU, and the soak with many clients."""

import os
import re
import select
import socket
import statistics
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random
from typing import IO

import polars as pl

from benches.harness import Bench
from benches.measure import RunError, memory_mib, shell_line

HOST = "127.0.0.1"
START_MS = 1_704_067_200_000
CSV_EVENTS = ["--columns", "ts,key,value"]
SUM_BY_KEY = ["--time", "ts", "--time-unit", "ms", "--by", "key", "--agg", "count(*) as n, sum(value) as total"]
KEYS = 1_000
PATIENCE_SECONDS = 20

LATENCY_ROWS_PER_MS = 100
LATENCY_WINDOW_MS = 20
LATENCY_WINDOWS = 1_000
WARM_UP_WINDOWS = 50

SOAK_CLIENTS = 200
SOAK_TICK_SECONDS = 0.1
SOAK_ROWS_PER_TICK = 25
SOAK_RECONNECT_CHANCE = 0.002

Job = subprocess.Popen[bytes]


@contextmanager
def running(bench: Bench, source: str, flags: list[str], stdout: int | IO[bytes]) -> Iterator[Job]:
    """Runs a windowed sum for the length of the block. Its messages go to `messages` in the temporary folder."""
    command = bench.millrun("aggregate", source, *CSV_EVENTS, *SUM_BY_KEY, *flags).arguments
    messages = bench.temp / "messages"
    with messages.open("wb") as stderr, subprocess.Popen(command, stdout=stdout, stderr=stderr, bufsize=0) as job:
        try:
            yield job
        except (OSError, subprocess.TimeoutExpired) as error:
            raise RunError(f"{shell_line(command)}: {error}\n{messages.read_text()[-1000:]}") from error
        finally:
            job.kill()


@contextmanager
def connected(bench: Bench, flags: list[str]) -> Iterator[tuple[Job, socket.socket]]:
    with socket.create_server((HOST, 0)) as server:
        server.settimeout(PATIENCE_SECONDS)
        source = f"tcp://{HOST}:{server.getsockname()[1]}"
        with running(bench, source, flags, subprocess.PIPE) as job, server.accept()[0] as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.settimeout(PATIENCE_SECONDS)
            yield job, connection


def measure_latency(bench: Bench) -> None:
    """From sending the row that closes a window to reading the last of that window's results."""
    if not bench.wants("latency"):
        return
    windows = WARM_UP_WINDOWS + max(100, bench.scaled(LATENCY_WINDOWS))
    rows = [f"@,key{key},1\n".encode() for key in range(KEYS)]
    templates = [b"".join(rows[first : first + LATENCY_ROWS_PER_MS]) for first in range(0, KEYS, LATENCY_ROWS_PER_MS)]
    closed: list[float] = []
    answered: list[float] = []
    lines = -1  # The header is no result.

    with connected(bench, ["--window", f"{LATENCY_WINDOW_MS}ms", "--delay", "0s", "--grace", "0s"]) as (
        job,
        connection,
    ):
        assert job.stdout
        output = job.stdout.fileno()

        def read_until(deadline: float) -> None:
            nonlocal lines
            while len(answered) < windows and select.select([output], [], [], max(0, deadline - time.monotonic()))[0]:
                if not (chunk := os.read(output, 1 << 16)):
                    raise ConnectionError("the job ended early")
                lines += chunk.count(b"\n")
                answered.extend([time.monotonic()] * (lines // KEYS - len(answered)))

        start = time.monotonic()
        for millisecond in range(windows * LATENCY_WINDOW_MS + 1):
            packet = templates[millisecond % len(templates)].replace(b"@", b"%d" % (START_MS + millisecond))
            read_until(start + millisecond / 1000)
            if millisecond and millisecond % LATENCY_WINDOW_MS == 0:
                closed.append(time.monotonic())
            connection.sendall(packet)
        read_until(time.monotonic() + PATIENCE_SECONDS)
        if lines != windows * KEYS:
            raise ConnectionError(f"expected {windows * KEYS} results, got {lines}")

    delays = [(end - begin) * 1000 for begin, end in zip(closed, answered, strict=True)][WARM_UP_WINDOWS:]
    percentiles = statistics.quantiles(delays, n=100, method="inclusive")
    name = f"Latency of {len(delays)} windows of {KEYS} keys at {LATENCY_ROWS_PER_MS}k rows/s"
    value = f"p50 {percentiles[49]:.2f} ms, p99 {percentiles[98]:.2f} ms"
    bench.report.add_figure(name, value, "p99 under 10 ms", percentiles[98] < 10)


def measure_idle(bench: Bench) -> None:
    if not bench.wants("idle"):
        return
    seconds = max(2, bench.scaled(10))
    with connected(bench, ["--window", "10s"]) as (job, connection):
        connection.sendall(b"%d,key,1\n" % START_MS)
        time.sleep(1)
        before = cpu_seconds(job.pid)
        time.sleep(seconds)
        percent = (cpu_seconds(job.pid) - before) / seconds * 100
        if job.poll() is not None:
            raise ConnectionError("the job ended early")
    bench.report.add_figure("CPU while idle", f"{percent:.1f}% of a core", "under 1%", percent < 1)


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def run_soak(bench: Bench) -> None:
    """Clients send rows stamped with the time, and now and then leave and come back."""
    with socket.create_server((HOST, 0)) as placeholder:
        port = placeholder.getsockname()[1]
    results = bench.output / "results.csv"
    # State lives as long as its grace, so memory can only level off if the grace is short beside the run.
    flags = ["--window", "1s", "--delay", "2s", "--grace", "5s", "--stats"]
    with results.open("wb") as output, running(bench, f"listen://{HOST}:{port}", flags, output) as job:
        sent, resident = send_from_many_clients(port, job.pid, bench.options.seconds)
        job.terminate()
        if job.wait(PATIENCE_SECONDS) != 0:
            raise ConnectionError(f"exited with {job.returncode}")

    totals = pl.read_csv(results).group_by("window_start", "key").last().group_by("key").agg(pl.sum("n"))
    counted = Counter(dict(totals.iter_rows()))
    late = sum(map(int, re.findall(r"^late rows: (\d+)$", (bench.temp / "messages").read_text(), re.MULTILINE)))
    accounted = counted <= sent and counted.total() + late == sent.total()
    tally = f"{sent.total()} sent, {counted.total()} counted, {late} late"
    bench.report.add_figure(f"Rows from {SOAK_CLIENTS} clients", tally, "all accounted for", accounted)
    if not accounted:
        bench.fail(f"rows are unaccounted for: {tally}")

    quarter = len(resident) // 4
    early, final = max(resident[quarter : 2 * quarter + 1]), max(resident[3 * quarter :])
    name = f"Peak memory in the second and last quarter of {bench.options.seconds:g} s"
    bench.report.add_figure(name, f"{early:.0f} MiB, {final:.0f} MiB", "within 10%", final <= 1.1 * early)


def send_from_many_clients(port: int, pid: int, seconds: float) -> tuple[Counter[str], list[float]]:
    """Returns the rows sent for each key, and samples of the job's resident memory."""
    random = Random(1)
    keys = [f"key{key}" for key in range(KEYS)]
    clients = [connect(port) for _ in range(SOAK_CLIENTS)]
    sent: Counter[str] = Counter()
    resident = []
    start = time.monotonic()
    for tick in range(1, max(1, round(seconds / SOAK_TICK_SECONDS)) + 1):
        for index, client in enumerate(clients):
            now_ms, chosen = time.time_ns() // 10**6, random.choices(keys, k=SOAK_ROWS_PER_TICK)
            client.sendall("".join(f"{now_ms},{key},1\n" for key in chosen).encode())
            sent.update(chosen)
            if random.random() < SOAK_RECONNECT_CHANCE:
                leave(client)
                clients[index] = connect(port)
        resident.append(memory_mib(pid, "VmRSS"))
        time.sleep(max(0, start + tick * SOAK_TICK_SECONDS - time.monotonic()))
    for client in clients:
        leave(client)
    return sent, resident


def connect(port: int) -> socket.socket:
    """Waits for the job to start listening."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return socket.create_connection((HOST, port), PATIENCE_SECONDS)
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def leave(client: socket.socket) -> None:
    """Waits for the job to close its end, which shows that it has read everything."""
    with client:
        client.shutdown(socket.SHUT_WR)
        client.recv(1)
