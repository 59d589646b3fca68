"""Sorting 100-byte records within a memory limit: lines beside GNU sort, and Parquet to Parquet beside DuckDB."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from benches import answers, groupby, tables
from benches.harness import Bench, Case, Dataset
from benches.measure import CORES, Command, Measurement, RunError, Trial, empty_folder, run_checked, run_timed
from benches.peers import DuckDB
from benches.report import Target, describe, peak_under, speedup

RECORDS = 10_000_000
RECORD_BYTES = 100
CHUNK_RECORDS = 1 << 18
TIGHT_MIB = 256
AMPLE_MIB = 8192
OVERHEAD_MIB = 64
RAM_DISK = "/dev/shm"

# A key is a 60-bit number in ten digits of this alphabet, which is in byte order.
DIGITS = np.frombuffer(b"-0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ_abcdefghijklmnopqrstuvwxyz", np.uint8)
KEY_DIGITS = 10
KEY_RANGE = len(DIGITS) ** KEY_DIGITS

Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class Shape:
    name: str
    keys: Callable[[Numbers, Numbers], Numbers]
    """Makes the keys from random numbers and from rising ones."""
    shared_prefix: int = 0


RANDOM = Shape("random", lambda random, _: random)
OTHER_SHAPES = [
    Shape("presorted", lambda _, rising: rising),
    Shape("reversed", lambda _, rising: KEY_RANGE - 1 - rising),
    Shape("few-keys", lambda random, _: random % 16 * (KEY_RANGE // 17)),
    Shape("long-prefix", lambda random, _: random, shared_prefix=50),
]


def run(bench: Bench) -> None:
    for case in (lines_case, parquet_case):
        bench.run(case(bench, "random", RANDOM, TIGHT_MIB, 2))
        for shape in OTHER_SHAPES:
            bench.run(case(bench, shape.name, shape, TIGHT_MIB, 1))
        bench.run(case(bench, "ample memory", RANDOM, AMPLE_MIB, 1))

    table, query = tables.db_benchmark(bench, "uniform", "parquet"), groupby.QUERIES["q10"]
    output = bench.output / "groups.parquet"
    millrun = groupby.millrun_command(bench, table.path, query, *limit_flags(bench, TIGHT_MIB), "-o", output)
    peers = duckdb_peers(bench, groupby.duckdb_sql(table.path, query, output), TIGHT_MIB)
    bench.run(Case("group-by q10", table, millrun, peers, answers.groups(len(query.keys)), targets(1.5, TIGHT_MIB)))


def run_10gb(bench: Bench) -> None:
    """Ten times the data in the same memory. Needs 30 GB of disk and 21 GB of RAM, and keeps none of it."""
    sizes = {"1 GB": bench.scaled(RECORDS), "10 GB": bench.scaled(10 * RECORDS)}
    on_disk, copies, in_ram = [], [], []
    for size, count in sizes.items():
        lines = Dataset(bench.temp / "lines.txt", partial(write_lines, shape=RANDOM, count=count))
        result = bench.run(sort_lines(bench, f"lines {size}", lines, TIGHT_MIB, 2))
        if not (result and result.millrun):
            return
        on_disk.append(result.millrun)
        checksum = run_checked(["sh", "-c", 'cksum <"$0"', bench.output / "sorted.txt"])
        copies.append(copy_twice(bench, lines))
        in_ram.append(sort_in_ram(bench, lines.path, checksum))
        lines.path.unlink()
    add_growth(bench, "Sorting on the disk", *on_disk)
    bench.report.add_figure("Only copying those bytes", growth(*copies))
    small, large = in_ram
    if small and large:
        add_growth(bench, "Sorting on a RAM disk", small, large)


def growth(small: Measurement, large: Measurement) -> str:
    return f"{describe(small)} to {describe(large)}: {large.seconds / small.seconds:.1f}x the time"


def add_growth(bench: Bench, name: str, small: Measurement, large: Measurement) -> None:
    bench.report.add_figure(name, growth(small, large), "at most 13x", large.seconds <= 13 * small.seconds)
    larger = large.peak_mib / small.peak_mib
    bench.report.add_figure(f"{name}: the peak", f"{larger:.2f}x", "at most 1.1x", larger <= 1.1)


def copy_twice(bench: Bench, lines: Dataset) -> Measurement:
    """What any external sort must do: write the input to a temporary file, and that to the output."""
    empty_folder(bench.output)
    lines.warm()
    script = 'dd if="$0" of="$1" bs=1M && dd if="$1" of="$2" bs=1M && rm "$1"'
    copied = run_timed(["sh", "-c", script, lines.path, bench.temp / "copy", bench.output / "copy"])
    empty_folder(bench.output)
    return copied


def sort_in_ram(bench: Bench, lines: Path, checksum: bytes) -> Measurement | None:
    """With the input and the spill in RAM, and the output piped to `cksum`. None if there is no room for that."""
    if free_ram() < 2.1 * lines.stat().st_size:
        return None
    with tempfile.TemporaryDirectory(dir=RAM_DISK) as folder:
        copy, printed = Path(shutil.copy(lines, folder)), bench.output / "checksum"
        sort = bench.millrun("sort", copy, "--memory", f"{TIGHT_MIB}MiB", "--temp-dir", folder).arguments
        command = Command("millrun", ["bash", "-o", "pipefail", "-c", '"$@" | cksum', "-", *sort], stdout=printed)
        measurement = command.measure(Trial(bench.output, bench.options.repeat, math.inf))
    if printed.read_bytes() != checksum:
        raise RunError("the sort on a RAM disk gave other lines")
    return measurement


def free_ram() -> int:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return min(int(fields["MemAvailable"].split()[0]) * 1024, shutil.disk_usage(RAM_DISK).free)


def lines_case(bench: Bench, name: str, shape: Shape, limit_mib: int, times: float) -> Case:
    lines = Dataset(bench.data / f"sort-{shape.name}.txt", lambda path: write_lines(path, shape, bench.scaled(RECORDS)))
    return sort_lines(bench, f"lines {name}", lines, limit_mib, times)


def sort_lines(bench: Bench, name: str, lines: Dataset, limit_mib: int, times: float) -> Case:
    output = bench.output / "sorted.txt"
    millrun = bench.millrun("sort", lines.path, *limit_flags(bench, limit_mib), "-o", output)
    peer = Command("GNU sort", [*gnu_sort(bench, limit_mib), "-o", output, lines.path])
    return Case(name, lines, millrun, [peer], answers.digest, targets(times, limit_mib))


def parquet_case(bench: Bench, name: str, shape: Shape, limit_mib: int, times: float) -> Case:
    path, output = bench.data / f"sort-{shape.name}.parquet", bench.output / "sorted.parquet"
    table = Dataset(path, lambda path: write_parquet(path, shape, bench.scaled(RECORDS)))
    millrun = bench.millrun("sort", path, "--by", "key", *limit_flags(bench, limit_mib), "-o", output)
    sql = f"copy (from '{path}' order by key) to '{output}' (format parquet, compression snappy)"
    peers = duckdb_peers(bench, sql, limit_mib)
    if shape.name == "reversed":
        peers = peers[:1]  # On one thread, DuckDB 2.0.1 writes these keys in another order than the sorted one.
    return Case(f"parquet {name}", table, millrun, peers, answers.sorted_records, targets(times, limit_mib))


def gnu_sort(bench: Bench, limit_mib: int) -> list[str]:
    """By default it merges only 16 runs at a time, which takes extra passes."""
    return ["env", "LC_ALL=C", "sort", f"-S{limit_mib}M", f"--parallel={CORES}", "--batch-size=256", f"-T{bench.temp}"]


def duckdb_peers(bench: Bench, sql: str, limit_mib: int) -> list[DuckDB]:
    """With little memory DuckDB can run out on all cores and yet finish on one."""
    limits = (f"memory_limit = '{limit_mib}MiB'", f"temp_directory = '{bench.temp}'")
    settings = (*limits, "preserve_insertion_order = false")
    one_thread = [DuckDB(sql, (*settings, "threads = 1"), variant="one thread")] if limit_mib == TIGHT_MIB else []
    return [DuckDB(sql, settings), *one_thread]


def limit_flags(bench: Bench, limit_mib: int) -> list[str]:
    return ["--memory", f"{limit_mib}MiB", "--temp-dir", str(bench.temp)]


def targets(times: float, limit_mib: int) -> list[Target]:
    return [speedup(times), peak_under(limit_mib + OVERHEAD_MIB)]


def record_chunks(shape: Shape, count: int) -> Iterator[NDArray[np.uint8]]:
    """Matrices with a record in each row: the shared prefix, the key's digits, then random digits."""
    random = np.random.default_rng(1)
    for start in range(0, count, CHUNK_RECORDS):
        rising = np.arange(start, min(start + CHUNK_RECORDS, count)) * (KEY_RANGE // count)
        keys = shape.keys(random.integers(0, KEY_RANGE, len(rising)), rising)
        digits = random.integers(0, len(DIGITS), (len(rising), RECORD_BYTES), np.uint8)
        digits[:, : shape.shared_prefix] = np.arange(shape.shared_prefix)
        for place in range(KEY_DIGITS):
            digits[:, shape.shared_prefix + place] = keys // len(DIGITS) ** (KEY_DIGITS - 1 - place) % len(DIGITS)
        yield DIGITS[digits]


def write_lines(path: Path, shape: Shape, count: int) -> None:
    with path.open("wb") as file:
        for records in record_chunks(shape, count):
            records[:, -1] = ord("\n")
            file.write(records.data)


def write_parquet(path: Path, shape: Shape, count: int) -> None:
    key_bytes = shape.shared_prefix + KEY_DIGITS
    schema = pa.schema({"key": pa.string(), "payload": pa.string()})
    with pq.ParquetWriter(path, schema) as writer:
        for records in record_chunks(shape, count):
            parts = [np.ascontiguousarray(part) for part in np.hsplit(records, [key_bytes])]
            columns = [pa.array(part.view(f"S{part.shape[1]}").ravel()).cast(pa.string()) for part in parts]
            writer.write_table(pa.table(columns, schema=schema))
