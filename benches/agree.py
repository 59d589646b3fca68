"""Compares millrun with DuckDB on seeded random queries over small Parquet, CSV and JSON Lines tables."""

import datetime
import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from random import Random

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from benches.harness import Bench
from benches.measure import RunError, run_checked, shell_line
from benches.queries import Generator, Query, random_table

# Rows in a table, and how often a table of that size is chosen.
TABLE_WEIGHTS = {40: 8, 1_500: 8, 30_000: 1}
TIMEOUT_SECONDS = 60

Row = Sequence[object]


@dataclass(frozen=True)
class Source:
    path: Path
    table: pa.Table
    flags: Sequence[str] = ()


def run(bench: Bench) -> None:
    options = bench.options
    # The tables are kept, so that a printed command can be run again.
    folder = options.data / f"agree-{options.seed}"
    folder.mkdir(exist_ok=True)
    random = Random(options.seed)
    sources = [write_sources(folder, random_table(random, rows)) for rows in TABLE_WEIGHTS]
    connection = duckdb.connect()
    output = bench.output / "result.parquet"

    failed = 0
    for _ in range(options.queries):
        source = random.choice(random.choices(sources, list(TABLE_WEIGHTS.values()))[0])
        connection.register("t", source.table)
        query, expected = answerable_query(Generator(random, source.table.column_names), connection)
        flags = [part for flag, value in query.flags.items() for part in (flag, value) if part is not None]
        threads = ["--threads", str(random.choice([1, 2, 3, 8]))]
        command = bench.millrun(query.command, source.path, *source.flags, *flags, *threads).arguments
        output.unlink(missing_ok=True)
        try:
            run_checked([*command, "-o", output], launcher=["timeout", "--signal=KILL", str(TIMEOUT_SECONDS)])
            problem = disagreement(query, expected, pq.read_table(output))
        except RunError as error:
            problem = str(error).removeprefix(f"{shell_line([*command, '-o', output])} ")
        if problem:
            failed += 1
            print(f"{shell_line(command)}\n  DuckDB: {query.sql}\n  {problem}\n", flush=True)

    print(f"{options.queries - failed} passed, {failed} failed", flush=True)
    if failed:
        bench.fail(f"{failed} queries disagree with DuckDB (--seed {options.seed})")


def write_sources(folder: Path, table: pa.Table) -> list[Source]:
    """Writes the table in each format, without the columns whose type that format lacks."""
    stem = folder / f"rows-{len(table)}"
    parquet = Source(stem.with_suffix(".parquet"), table)
    csv = Source(stem.with_suffix(".csv"), table.drop_columns(["price", "point"]))
    jsonl = Source(stem.with_suffix(".jsonl"), table.drop_columns(["price"]), ["--types", "born:date,seen:timestamp"])
    pq.write_table(table, parquet.path, row_group_size=len(table) // 3)
    pl.DataFrame(csv.table).write_csv(csv.path)
    pl.DataFrame(jsonl.table).write_ndjson(jsonl.path)
    return [parquet, csv, jsonl]


def answerable_query(generator: Generator, connection: duckdb.DuckDBPyConnection) -> tuple[Query, pa.Table]:
    """Draws queries until one does not overflow in DuckDB."""
    while True:
        query = generator.query()
        try:
            return query, connection.sql(query.sql).to_arrow_table()
        except (duckdb.OutOfRangeException, duckdb.ConversionException):
            continue


def disagreement(query: Query, expected: pa.Table, actual: pa.Table) -> str | None:
    if [name for name in actual.column_names if name != "point"] != expected.column_names:
        return f"expected the columns {expected.column_names}, got {actual.column_names}"
    if len(expected) != len(actual):
        return f"expected {len(expected)} rows, got {len(actual)}"
    tables = (rows(table.select(expected.column_names), query.unordered_keys) for table in (expected, actual))
    for number, (wanted, got) in enumerate(zip(*tables, strict=True), 1):
        if wanted != got and not all(same(wanted[i], got[i], i in query.estimates) for i in range(len(wanted))):
            return f"row {number}: expected {wanted}, got {got}"
    return None


def rows(table: pa.Table, unordered_keys: int | None) -> list[Row]:
    result: list[Row] = list(zip(*(map(plain, column.to_pylist()) for column in table.columns), strict=True))
    return result if unordered_keys is None else sorted(result, key=lambda row: repr(row[:unordered_keys]))


def plain(value: object) -> object:
    """Gives equal numbers one spelling, whatever their types."""
    if isinstance(value, float | Decimal):
        return int(value) if math.isfinite(value) and value == int(value) else float(value)
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.isoformat() if isinstance(value, datetime.date) else value


def same(expected: object, actual: object, is_estimate: bool) -> bool:
    if not (isinstance(expected, int | float) and isinstance(actual, int | float)):
        return expected == actual
    if is_estimate:
        return math.isclose(expected, actual, rel_tol=0.1, abs_tol=1)
    if isinstance(expected, int) and isinstance(actual, int) and abs(expected) < 2**40:
        return expected == actual
    return math.isclose(expected, actual, rel_tol=1e-9, abs_tol=1e-9) or (math.isnan(expected) and math.isnan(actual))
