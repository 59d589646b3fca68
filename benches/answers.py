"""Turns a contender's output files into a frame that is equal for all right answers."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import polars as pl
from polars.testing import assert_frame_equal

Reader = Callable[[list[Path]], pl.DataFrame]


def difference(expected: pl.DataFrame, actual: pl.DataFrame, tolerance: float) -> str | None:
    try:
        assert_frame_equal(expected, actual, rel_tol=tolerance, abs_tol=tolerance)
    except AssertionError as error:
        return str(error)
    return None


def lines(files: list[Path]) -> pl.DataFrame:
    return pl.scan_lines(files).collect()


def digest(files: list[Path]) -> pl.DataFrame:
    """For text that is too large to keep."""
    checksum = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: checksum)
    return pl.DataFrame({"bytes": sum(path.stat().st_size for path in files), "sha256": checksum.hexdigest()})


def groups(key_count: int) -> Reader:
    """For Parquet whose first columns are its keys. Ignores row order, list order, column names and number types."""

    def plain(index: int, dtype: pl.DataType) -> pl.Expr:
        column = pl.nth(index)
        if isinstance(dtype, pl.List):
            column = column.cast(pl.List(pl.Float64)).list.sort()
        elif dtype.is_temporal():
            column = column.dt.epoch("us")
        elif dtype.is_numeric():
            column = column.cast(pl.Float64).fill_nan(None)  # Engines differ on the spread of a single value.
        else:
            column = column.cast(pl.String)
        return column.alias(f"column {index + 1}")

    def read(files: list[Path]) -> pl.DataFrame:
        table = pl.read_parquet(files)
        table = table.select(plain(index, dtype) for index, dtype in enumerate(table.dtypes))
        return table.sort(pl.struct(table.columns[:key_count]).hash())

    return read


def sorted_records(files: list[Path]) -> pl.DataFrame:
    """For Parquet sorted by `key`. Rows with equal keys may come in any order, since DuckDB's sort is not stable."""
    rows = pl.scan_parquet(files).with_row_index("position")
    return rows.select(
        rows=pl.len(),
        key_order=pl.struct("position", "key").hash().sum(),
        content=pl.struct("key", "payload").hash().sum(),
    ).collect(engine="streaming")


def fingerprint(*, ordered: bool) -> Reader:
    """For a large table in any format. Ignores column names, number types and the spelling of times."""

    def plain(name: str, dtype: pl.DataType) -> pl.Expr:
        column = pl.col(name)
        if name == "ts" and dtype == pl.String:
            column = column.str.replace(" ", "T").str.to_datetime("%Y-%m-%dT%H:%M:%S%.f")
        if name == "ts" or dtype.is_temporal():
            return column.dt.epoch("us")
        # ClickHouse's quick parser of floats may miss the last bit.
        return column.cast(pl.Float64).round(6) if dtype.is_numeric() else column.cast(pl.String)

    def read(files: list[Path]) -> pl.DataFrame:
        rows = scan(files)
        columns = [plain(*column).alias(str(index)) for index, column in enumerate(rows.collect_schema().items())]
        rows = rows.select(columns).with_row_index() if ordered else rows.select(columns)
        return rows.select(rows=pl.len(), content=pl.struct(pl.all()).hash().sum()).collect(engine="streaming")

    return read


def scan(files: list[Path]) -> pl.LazyFrame:
    match files[0].suffix:
        case ".parquet":
            return pl.scan_parquet(files, hive_partitioning=True)
        case ".arrow":
            return pl.scan_ipc(files)
        case ".jsonl":
            return pl.scan_ndjson(files)
        case ".txt":
            return pl.scan_csv(files, separator="\t", has_header=False, quote_char=None)
        case suffix:
            return pl.scan_csv(files, separator="\t" if suffix == ".tsv" else ",")
