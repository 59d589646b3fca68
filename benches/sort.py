"""Sorting 100-byte records within a memory limit: lines beside GNU sort, and Parquet to Parquet beside DuckDB."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from benches import answers, groupby, tables
from benches.harness import Bench, Case, Dataset
from benches.measure import CORES, Command
from benches.peers import DuckDB
from benches.report import Target, peak_under, speedup

RECORDS = 10_000_000
RECORD_BYTES = 100
CHUNK_RECORDS = 1 << 18
TIGHT_MIB = 256
AMPLE_MIB = 8192
OVERHEAD_MIB = 64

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
    """Ten times the data in the same memory. Needs 30 GB of disk, and keeps none of it."""
    small = bench.run(lines_case(bench, "1 GB", RANDOM, TIGHT_MIB, 2))
    lines = Dataset(bench.temp / "large.txt", lambda path: write_lines(path, RANDOM, bench.scaled(10 * RECORDS)))
    large = bench.run(sort_lines(bench, "lines 10 GB", lines, TIGHT_MIB, 2))
    if small and small.millrun and large and large.millrun:
        slower = large.millrun.seconds / small.millrun.seconds
        larger = large.millrun.peak_mib / small.millrun.peak_mib
        bench.report.add_figure("Time at ten times the size", f"{slower:.1f}x", "at most 13x", slower <= 13)
        bench.report.add_figure("Peak at ten times the size", f"{larger:.2f}x", "at most 1.1x", larger <= 1.1)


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
