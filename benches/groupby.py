"""db-benchmark's ten group-by queries and TPC-H Q1, from a file to Parquet.

The peers are given the column types of CSV and JSON Lines, which millrun has to infer. They all write Snappy.
"""

import datetime
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import polars as pl

from benches import answers, polars_jobs, tables
from benches.harness import Bench, Case, Dataset
from benches.measure import Command, Contender
from benches.peers import ClickHouse, DataFusion, DuckDB, Polars
from benches.report import peak_within, speedup


@dataclass(frozen=True)
class Query:
    keys: Sequence[str]
    sql: str
    """The aggregates, as millrun and DuckDB spell them."""
    polars: Sequence[pl.Expr]
    clickhouse: Sequence[str] = ()
    """Other spellings to try in place of `sql`; likewise `datafusion`."""
    datafusion: Sequence[str] = ()
    where: str | None = None
    polars_where: pl.Expr | None = None
    tolerance: float = 1e-9

    def select(self, source: str, aggregates: str) -> str:
        keys = ", ".join(self.keys)
        where = f"where {self.where}" if self.where else ""
        return f"select {keys}, {aggregates} from {source} {where} group by {keys}"


QUERIES = {
    "q1": Query(["id1"], "sum(v1) as a", [pl.sum("v1")]),
    "q2": Query(["id1", "id2"], "sum(v1) as a", [pl.sum("v1")]),
    "q3": Query(["id3"], "sum(v1) as a, avg(v3) as b", [pl.sum("v1"), pl.mean("v3")]),
    "q4": Query(["id4"], "avg(v1) as a, avg(v2) as b, avg(v3) as c", [pl.mean("v1"), pl.mean("v2"), pl.mean("v3")]),
    "q5": Query(["id6"], "sum(v1) as a, sum(v2) as b, sum(v3) as c", [pl.sum("v1"), pl.sum("v2"), pl.sum("v3")]),
    "q6": Query(
        ["id4", "id5"],
        "median(v3) as a, stddev(v3) as b",
        [pl.median("v3"), pl.std("v3")],
        clickhouse=["quantileExactInclusive(0.5)(v3) as a, stddevSamp(v3) as b"],
    ),
    "q7": Query(["id3"], "max(v1) - min(v2) as a", [pl.max("v1") - pl.min("v2")]),
    "q8": Query(
        ["id6"],
        "max(v3, 2) as a",
        [pl.col("v3").top_k(2)],
        clickhouse=[
            "arrayMap(x -> -x, groupArraySorted(2)(-v3)) as a",
            "arraySlice(arrayPartialReverseSort(2, groupArray(v3)), 1, 2) as a",
        ],
        datafusion=["array_slice(array_sort(array_agg(v3), 'DESC'), 1, 2) as a"],
    ),
    "q9": Query(["id2", "id4"], "corr(v1, v2) as a", [pl.corr("v1", "v2")]),
    "q10": Query(["id1", "id2", "id3", "id4", "id5", "id6"], "sum(v3) as a, count(*) as b", [pl.sum("v3"), pl.len()]),
}

DISCOUNTED = pl.col("l_extendedprice") * (1 - pl.col("l_discount"))
TPCH_Q1 = Query(
    ["l_returnflag", "l_linestatus"],
    "sum(l_quantity) as a, sum(l_extendedprice) as b, sum(l_extendedprice * (1 - l_discount)) as c, "
    "sum(l_extendedprice * (1 - l_discount) * (1 + l_tax)) as d, "
    "avg(l_quantity) as e, avg(l_extendedprice) as f, avg(l_discount) as g, count(*) as h",
    [
        *map(pl.sum, ["l_quantity", "l_extendedprice"]),
        DISCOUNTED.sum(),
        (DISCOUNTED * (1 + pl.col("l_tax"))).sum(),
        *map(pl.mean, ["l_quantity", "l_extendedprice", "l_discount"]),
        pl.len(),
    ],
    where="l_shipdate <= date '1998-09-02'",
    polars_where=pl.col("l_shipdate") <= datetime.date(1998, 9, 2),
    tolerance=1e-6,  # Polars rounds decimal products, and DataFusion decimal means.
)

OTHER_TABLES = [
    ("skewed", "parquet", ["q2", "q3", "q5"]),
    ("nulls", "parquet", ["q1", "q3", "q5"]),
    ("presorted", "parquet", ["q2", "q3", "q7"]),
    ("long-keys", "parquet", ["q1", "q2", "q3"]),
    ("uniform", "jsonl", ["q1", "q3", "q5"]),
]


def run(bench: Bench) -> None:
    for extension in ("parquet", "csv"):
        table = tables.db_benchmark(bench, "uniform", extension)
        for name, query in QUERIES.items():
            bench.run(case(bench, f"{extension} {name}", table, query))

    for shape, extension, names in OTHER_TABLES:
        table = tables.db_benchmark(bench, shape, extension)
        for name in names:
            title = f"{extension if shape == 'uniform' else shape} {name}"
            bench.run(case(bench, title, table, QUERIES[name], nullable=shape == "nulls"))

    bench.run(case(bench, "TPC-H Q1", tables.lineitem(bench), TPCH_Q1, own_types=True))


def case(
    bench: Bench, name: str, table: Dataset, query: Query, nullable: bool = False, own_types: bool = False
) -> Case:
    output = bench.output / "groups.parquet"
    peers: list[Contender] = [
        *polars_peers(table.path, query, output),
        DuckDB(duckdb_sql(table.path, query, output), ("preserve_insertion_order = false",)),
        *datafusion_peers(table.path, query, output),
        *clickhouse_peers(table.path, query, output, {"": "auto"} if own_types else clickhouse_structures(nullable)),
    ]
    millrun = millrun_command(bench, table.path, query, "-o", output)
    targets = [speedup(1), peak_within(DuckDB.name)]
    return Case(name, table, millrun, peers, answers.groups(len(query.keys)), targets, query.tolerance)


def millrun_command(bench: Bench, table: Path, query: Query, *flags: str | Path) -> Command:
    where = ["--where", query.where] if query.where else []
    return bench.millrun("aggregate", table, *where, "--by", ", ".join(query.keys), "--agg", query.sql, *flags)


def declare_columns(template: str, text: str, integer: str, double: str) -> str:
    names = {pl.String(): text, pl.Int64(): integer, pl.Float64(): double}
    return ", ".join(template.format(column, names[dtype]) for column, dtype in tables.SCHEMA.items())


def duckdb_sql(table: Path, query: Query, output: Path) -> str:
    columns = "columns = {" + declare_columns("{}: {}", "varchar", "integer", "double") + "}"
    source = {
        ".parquet": f"read_parquet('{table}')",
        ".csv": f"read_csv('{table}', {columns}, header = true, auto_detect = false)",
        ".jsonl": f"read_ndjson('{table}', {columns})",
    }[table.suffix]
    return f"copy ({query.select(source, query.sql)}) to '{output}' (format parquet, compression snappy)"


def polars_peers(table: Path, query: Query, output: Path) -> Iterator[Polars]:
    job = partial(polars_jobs.group, table, tables.SCHEMA, query.polars_where, query.keys, query.polars, output)
    return (Polars(partial(job, engine), variant=engine) for engine in polars_jobs.ENGINES)


def datafusion_peers(table: Path, query: Query, output: Path) -> Iterator[DataFusion]:
    columns = declare_columns("{} {}", "varchar", "int", "double")
    layout = {
        ".parquet": "stored as parquet",
        ".csv": f"({columns}) stored as csv options ('format.has_header' 'true')",
        ".jsonl": f"({columns}) stored as json",
    }[table.suffix]
    create = f"create external table t {layout} location '{table}'"
    for aggregates in query.datafusion or [query.sql]:
        copy = f"copy ({query.select('t', aggregates)}) to '{output}' options ('format.compression' 'snappy')"
        yield DataFusion((create, copy))


def clickhouse_structures(nullable: bool) -> dict[str, str]:
    plain = declare_columns("{} Nullable({})" if nullable else "{} {}", "String", "Int32", "Float64")
    text = "Nullable(String)" if nullable else "String"
    return {"plain": plain, "LowCardinality": plain.replace(text, f"LowCardinality({text})", 2)}


def clickhouse_peers(table: Path, query: Query, output: Path, structures: dict[str, str]) -> Iterator[ClickHouse]:
    file_format = {".parquet": "Parquet", ".csv": "CSVWithNames", ".jsonl": "JSONEachRow"}[table.suffix]
    for variant, structure in structures.items():
        if variant == "LowCardinality" and not {"id1", "id2"} & set(query.keys):
            continue
        for aggregates in query.clickhouse or [query.sql]:
            select = query.select(f"file('{table}', {file_format}, '{structure}')", aggregates)
            settings = "settings schema_inference_make_columns_nullable = 0"
            yield ClickHouse(f"insert into function file('{output}', Parquet) {select} {settings}", variant=variant)
