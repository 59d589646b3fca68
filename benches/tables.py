"""The tables of the group-by suite: db-benchmark's, harder shapes of it, and TPC-H's `lineitem`."""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from benches.harness import Bench, Dataset
from benches.measure import run_checked

ROWS = 10_000_000
SCHEMA = pl.Schema(
    dict.fromkeys(["id1", "id2", "id3"], pl.String())
    | dict.fromkeys(["id4", "id5", "id6", "v1", "v2"], pl.Int64())
    | {"v3": pl.Float64()}
)


def uniform(rows: int, zipf_exponent: float = 0) -> pl.DataFrame:
    random = np.random.default_rng(1)

    def numbers(count: int) -> pl.Series:
        weights = np.arange(1, count + 1, dtype=float) ** -zipf_exponent
        return pl.Series(random.choice(random.permutation(count) + 1, rows, p=weights / weights.sum()))

    def names(count: int, digits: int) -> pl.Series:
        return "id" + numbers(count).cast(pl.String).str.zfill(digits)

    many = max(rows // 100, 1)
    keys = [names(100, 3), names(100, 3), names(many, 10), numbers(100), numbers(100), numbers(many)]
    values = [random.integers(1, 6, rows), random.integers(1, 16, rows), random.uniform(0, 100, rows).round(6)]
    return pl.DataFrame(dict(zip(SCHEMA, [*keys, *values], strict=True)))


def with_nulls(rows: int) -> pl.DataFrame:
    random = np.random.default_rng(2)
    return uniform(rows).select(pl.when(pl.Series(random.random(rows) >= 0.05)).then(name) for name in SCHEMA)


def with_long_keys(rows: int) -> pl.DataFrame:
    address = "https://shop.example.com/catalogue/products/{}/reviews?sort=newest"
    return uniform(rows).with_columns(pl.format(address, name).alias(name) for name in ("id1", "id2", "id3"))


SHAPES: dict[str, Callable[[int], pl.DataFrame]] = {
    "uniform": uniform,
    "skewed": lambda rows: uniform(rows, zipf_exponent=1.1),
    "nulls": with_nulls,
    "presorted": lambda rows: uniform(rows).sort("id3", "id1", "id2"),
    "long-keys": with_long_keys,
}

WRITERS: dict[str, Callable[[pl.DataFrame, Path], object]] = {
    "parquet": lambda table, path: pq.write_table(table.to_arrow(), path, store_schema=False),
    "csv": lambda table, path: table.write_csv(path),
    "jsonl": lambda table, path: table.write_ndjson(path),
}


def db_benchmark(bench: Bench, shape: str, extension: str) -> Dataset:
    def write(path: Path) -> None:
        WRITERS[extension](SHAPES[shape](bench.scaled(ROWS)), path)

    return Dataset(bench.data / f"groupby-{shape}.{extension}", write)


def lineitem(bench: Bench) -> Dataset:
    def write(path: Path) -> None:
        generator = Path(sys.executable).with_name("tpchgen-cli")
        run_checked([generator, "parquet", "-s", str(bench.options.scale), "--tables=lineitem", "-o", path.parent])

    return Dataset(bench.data / "lineitem.parquet", write)
