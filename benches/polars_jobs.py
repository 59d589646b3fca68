"""The jobs of Polars, apart from their suites so that its process imports nothing else."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import polars as pl

EngineName = Literal["streaming", "in-memory"]
ENGINES: tuple[EngineName, ...] = ("streaming", "in-memory")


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
    scans: dict[str, Callable[[], pl.LazyFrame]] = {
        ".parquet": lambda: pl.scan_parquet(table),
        ".csv": lambda: pl.scan_csv(table, schema=schema),
        ".jsonl": lambda: pl.scan_ndjson(table, schema=schema),
    }
    rows = scans[table.suffix]()
    if where is not None:
        rows = rows.filter(where)
    groups = rows.group_by(keys).agg(**{f"a{index}": aggregate for index, aggregate in enumerate(aggregates)})
    if engine == "streaming":
        groups.sink_parquet(output, compression="snappy", maintain_order=False, engine=engine)
    else:
        groups.collect(engine=engine).write_parquet(output, compression="snappy")
