"""The jobs of Polars, apart from their suites so that its process imports nothing else."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import polars as pl

EngineName = Literal["streaming", "in-memory"]
ENGINES: tuple[EngineName, ...] = ("streaming", "in-memory")
Plan = Callable[[pl.LazyFrame], pl.LazyFrame]


def count_words(text: Path, output: Path, *, lower_last: bool) -> None:
    line, word = pl.col("line"), pl.col("word")
    words = pl.scan_lines(text).select(word=(line if lower_last else line.str.to_lowercase()).str.split(" "))
    counts = words.explode("word").filter(word != "").group_by("word").len()
    if lower_last:
        counts = counts.group_by(word.str.to_lowercase()).sum()
    counts.sort("word").sink_csv(output, separator="\t", include_header=False, quote_style="never", engine="streaming")


def group(
    table: Path,
    schema: pl.Schema,
    where: pl.Expr | None,
    keys: Sequence[str],
    aggregates: Sequence[pl.Expr],
    output: Path,
    engine: EngineName,
) -> None:
    rows = scan(table, table.suffix[1:], schema)
    if where is not None:
        rows = rows.filter(where)
    groups = rows.group_by(keys).agg(**{f"a{index}": aggregate for index, aggregate in enumerate(aggregates)})
    if engine == "streaming":
        groups.sink_parquet(output, compression="snappy", maintain_order=False, engine=engine)
    else:
        groups.collect(engine=engine).write_parquet(output, compression="snappy")


def scan(files: Path, file_format: str, schema: pl.Schema, log_pattern: str = "") -> pl.LazyFrame:
    scans: dict[str, Callable[[], pl.LazyFrame]] = {
        "parquet": lambda: pl.scan_parquet(files),
        "arrow": lambda: pl.scan_ipc(files),
        "csv": lambda: pl.scan_csv(files, schema=schema),
        "tsv": lambda: pl.scan_csv(files, schema=schema, separator="\t"),
        "jsonl": lambda: pl.scan_ndjson(files, schema=schema),
        "txt": lambda: pl.scan_lines(files),
        "log": lambda: pl.scan_lines(files).select(pl.col("line").str.extract_groups(log_pattern)).unnest("line"),
    }
    return scans[file_format]()


def transform(
    scans: Mapping[str, Callable[[], pl.LazyFrame]], query: str | Plan, output: Path, file_format: str, folders: str
) -> None:
    """Runs SQL over the named tables, or a plan over the table `t`."""
    tables = {name: scan() for name, scan in scans.items()}
    rows = pl.SQLContext(tables).execute(query, eager=False) if isinstance(query, str) else query(tables["t"])
    if file_format == "parquet":
        target = pl.PartitionBy(output, key=folders, include_key=False) if folders else output
        rows.sink_parquet(target, compression="snappy")
    elif file_format == "arrow":
        rows.sink_ipc(output, compression="uncompressed")
    elif file_format == "jsonl":
        rows.sink_ndjson(output)
    else:
        packings: dict[str, Literal["gzip", "zstd"]] = {".gz": "gzip", ".zst": "zstd"}
        separator = "\t" if file_format == "tsv" else ","
        rows.sink_csv(output, separator=separator, compression=packings.get(output.suffix, "uncompressed"))


def grouped(keys: Sequence[pl.Expr], aggregates: Sequence[pl.Expr], rows: pl.LazyFrame) -> pl.LazyFrame:
    return rows.group_by(keys).agg(aggregates)


def sharpest_rises(readings: pl.LazyFrame) -> pl.LazyFrame:
    rise = pl.col("temperature").diff()
    return readings.sort("day").group_by("station").agg(pl.col("day").get(rise.arg_max()), rise.max())


def inverted_index(file: Path, lines: pl.LazyFrame) -> pl.LazyFrame:
    line, word = pl.col("line"), pl.col("word")
    size = line.str.len_bytes() + 1
    words = line.str.extract_all(r"[\p{Alphabetic}\p{N}]+")
    places = lines.select(word=words, offset=size.cum_sum() - size).explode("word").drop_nulls()
    offsets = places.group_by(word.str.to_lowercase()).agg(pl.col("offset").unique(maintain_order=True))
    joined = pl.col("offset").cast(pl.List(pl.String)).list.join(f" {file}@")
    return offsets.select(word, places=pl.lit(f"{file}@") + joined).sort("word")
