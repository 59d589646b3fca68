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
