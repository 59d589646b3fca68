"""Has each column engine run one query in DuckDB's SQL, from files to a file. They are given the columns' types."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import polars as pl

from benches import polars_jobs, shop
from benches.harness import Bench
from benches.measure import Command, Contender
from benches.peers import ClickHouse, DataFusion, DuckDB, Polars

LOG_FIELDS = list(re.compile(shop.LOG_PATTERN).groupindex)

# Each engine's quickest spelling of what it lacks or does slowly, as regular expressions and their replacements.
CLICKHOUSE_SPELLINGS = {
    r"approx_count_distinct": "uniq",
    r"arg_max": "argMax",
    r"median\(": "quantileExactInclusive(0.5)(",
    r"quantile_cont\((\w+), ([\d.]+)\)": r"quantileExactInclusive(\2)(\1)",
    r"stddev\(": "stddevSamp(",
    r"variance\(": "varSamp(",
    r"max\((\w+), (\d+)\)": r"arrayMap(x -> -x, groupArraySorted(\2)(-\1))",
    r"min\((\w+), (\d+)\)": r"groupArraySorted(\2)(\1)",
    r"regexp_matches": "match",
    r"regexp_extract\((\w+), ('.*?'), 1\)": r"extract(\1, \2)",
    r"regexp_replace\((\w+), ('.*?'), ('.*?'), 'g'\)": r"replaceRegexpAll(\1, \2, \3)",
    r"split_part\((\w+), ('.'), (\d)\)": r"splitByChar(\2, \1)[\3]",
    r"strftime\(": "formatDateTime(",
    r"strptime\((\w+), '.*?'\)": r"parseDateTime(\1, '%d/%b/%Y:%H:%i:%S %z')",
    r"\b(length|upper|lower|left)\(body": r"\1UTF8(body",
    r"unnest\(string_split\((\w+), ' '\)\)": r"arrayJoin(splitByWhitespace(\1))",
    r"unnest\(string_split\(replace\((\w+), chr\(10\), ' '\), ' '\)\)": r"arrayJoin(splitByWhitespace(\1))",
    r"lower\(word\)": "lowerUTF8(word)",
    r"range\((\d+)\) steps\(step\)": r"(select number as step from numbers(\1)) steps",
    r"step \* interval '1 hour'": "toIntervalHour(step)",
}
DATAFUSION_SPELLINGS = {
    r"approx_count_distinct": "approx_distinct",
    r"arg_max\((\w+), (\w+)\)": r"last_value(\1 order by \2)",
    r"variance\(": "var_samp(",
    r"regexp_matches": "regexp_like",
    r"strftime\(": "to_char(",
    r"\b(hour|day)\(ts\)": r"date_part('\1', ts)",
}
POLARS_SPELLINGS = {
    r"regexp_matches": "regexp_like",
    r"\b(hour|day)\(ts\)": r"date_part('\1', ts)",
}


@dataclass(frozen=True)
class Task:
    bench: Bench
    sql: str
    tables: Mapping[str, shop.Table]
    output: Path
    output_format: str
    partition_by: str = ""
    limit_mib: int = 0
    plan: polars_jobs.Plan | None = None
    """What Polars runs where its SQL falls short."""

    def spelled(self, spellings: Mapping[str, str]) -> str:
        sql = self.sql
        for pattern, replacement in spellings.items():
            sql = re.sub(pattern, replacement, sql)
        return sql

    def with_tables(self, source: Callable[[shop.Table], str], sql: str) -> str:
        return f"with {', '.join(f'{name} as ({source(table)})' for name, table in self.tables.items())} {sql}"

    def files(self, table: shop.Table) -> Path:
        path = table.dataset(self.bench).path
        return path if table.files == 1 else path / f"*.{table.suffix}"

    def sample(self, table: shop.Table) -> pl.DataFrame:
        return table.make(self.bench, 1000) if table.format not in ("txt", "log") else pl.DataFrame({"line": [""]})

    def columns(self, table: shop.Table, template: str, types: tuple[str, ...], nullable: str = "{}") -> str:
        names = dict(zip([pl.String(), pl.Int64(), pl.Float64(), pl.Datetime("us")], types, strict=True))
        return ", ".join(
            template.format(column.name, (nullable if column.has_nulls() else "{}").format(names[column.dtype]))
            for column in self.sample(table)
        )


def duckdb_statement(task: Task) -> str:
    def source(table: shop.Table) -> str:
        columns = "columns = {" + task.columns(table, "{}: {}", ("varchar", "bigint", "double", "timestamp")) + "}"
        text = f"read_csv('{task.files(table)}', {columns}, auto_detect = false, "
        lines = text + "header = false, delim = '\x01', quote = '')"
        return {
            "parquet": f"from read_parquet('{task.files(table)}')",
            "jsonl": f"from read_ndjson('{task.files(table)}', {columns})",
            "csv": f"from {text} header = true)",
            "tsv": f"from {text} header = true, delim = '\t')",
            "txt": f"from {lines}",
            "log": f"select unnest(regexp_extract(line, '{shop.LOG_PATTERN}', {LOG_FIELDS})) from {lines}",
        }[table.format]

    options = {"parquet": "parquet, compression snappy", "csv": "csv", "tsv": "csv, delim '\t'", "jsonl": "json"}
    partition = f", partition_by ({task.partition_by})" if task.partition_by else ""
    query = task.with_tables(source, task.sql)
    return f"copy ({query}) to '{task.output}' (format {options[task.output_format]}{partition})"


def duckdb(task: Task) -> Contender:
    limits = [f"memory_limit = '{task.limit_mib}MiB'", f"temp_directory = '{task.bench.temp}'"]
    return DuckDB(duckdb_statement(task), ("preserve_insertion_order = false", *(limits if task.limit_mib else [])))


def duckdb_process(task: Task) -> Contender:
    """DuckDB's own binary, without the Python that its package starts it with."""
    package = find_spec("duckdb_cli")
    program = Path(package.origin).with_name("duckdb") if package and package.origin else "duckdb"
    return Command(DuckDB.name, [program, "-c", duckdb_statement(task)])


def clickhouse(task: Task) -> Contender:
    formats = {"parquet": "Parquet", "arrow": "Arrow", "csv": "CSVWithNames", "tsv": "TSVWithNames"}
    formats |= {"jsonl": "JSONEachRow", "txt": "LineAsString", "log": "LineAsString"}

    def source(table: shop.Table) -> str:
        columns = task.columns(table, "{} {}", ("String", "Int64", "Float64", "DateTime64(6)"), "Nullable({})")
        columns = re.sub(r"\b(country|status|site) String", r"\1 LowCardinality(String)", columns)
        rows = f"file('{task.files(table)}', {formats[table.format]}, '{columns}')"
        if table.format != "log":
            return f"select * from {rows}"
        fields = ", ".join(f"groups[{index + 1}] as {name}" for index, name in enumerate(LOG_FIELDS))
        return f"select {fields} from (select extractGroups(line, $re${shop.LOG_PATTERN}$re$) as groups from {rows})"

    settings = [
        "session_timezone = 'UTC', format_csv_null_representation = '', format_tsv_null_representation = ''",
        "output_format_arrow_compression_method = 'none', output_format_json_quote_64bit_integers = 0",
        f"join_use_nulls = 1, max_bytes_before_external_group_by = {task.limit_mib << 19}",
        # It fails to count words in less, which would leave that case without a peer.
        f"max_memory_usage = {task.limit_mib << 20 if task.limit_mib >= 128 else 0}",
    ]
    query = task.with_tables(source, task.spelled(CLICKHOUSE_SPELLINGS))
    sink = f"insert into function file('{task.output}', {formats[task.output_format]})"
    return ClickHouse(f"{sink} settings {', '.join(settings)} {query}")


def datafusion(task: Task) -> Contender:
    def create(name: str, table: shop.Table) -> str:
        columns = task.columns(table, "{} {}", ("varchar", "bigint", "double", "timestamp(6)"))
        options = {"format.compression": shop.split_packing(table.suffix)[1] or "uncompressed"}
        if table.format == "csv":
            options["format.newlines_in_values"] = str("body" in columns).lower()
        listed = ", ".join(f"'{option}' '{value}'" for option, value in options.items())
        text = f"({columns}) stored as {table.format.removesuffix('l')} options ({listed})"
        layout = f"stored as {table.format}" if table.format in ("parquet", "arrow") else text
        return f"create external table {name} {layout} location '{table.dataset(task.bench).path}'"

    stored = f"stored as {task.output_format.removesuffix('l')}"
    partition = f"partitioned by ({task.partition_by})" if task.partition_by else ""
    packing = "options ('format.compression' 'snappy')" if task.output_format == "parquet" else ""
    copy = f"copy ({task.spelled(DATAFUSION_SPELLINGS)}) to '{task.output}' {stored} {partition} {packing}"
    return DataFusion((*(create(name, table) for name, table in task.tables.items()), copy))


def polars(task: Task) -> Contender:
    scans = {
        name: partial(polars_jobs.scan, task.files(table), table.format, task.sample(table).schema, shop.LOG_PATTERN)
        for name, table in task.tables.items()
    }
    query = task.plan or task.spelled(POLARS_SPELLINGS)
    return Polars(partial(polars_jobs.transform, scans, query, task.output, task.output_format, task.partition_by))


PEERS: dict[str, Callable[[Task], Contender]] = {
    "P": polars,
    "D": duckdb,
    "F": datafusion,
    "C": clickhouse,
    "d": duckdb_process,
}
