"""Every feature beside its best peers, on data that the other suites don't use."""

from dataclasses import replace
from functools import partial

import polars as pl

from benches import answers, polars_jobs, shop
from benches.harness import Bench, Case
from benches.jobs import ANY_ORDER, Job, aggregate, convert, lookup, ordered, windows, word_count
from benches.measure import Command
from benches.report import speedup
from benches.shop import Table

M = 1_000_000


def orders(millions: float, suffix: str = "parquet", files: int = 1) -> Table:
    return Table(shop.orders, round(millions * M), suffix, files)


def totals(table: Table) -> Job:
    return aggregate(table, "country; status", "count(*)", "sum(amount)", "max(quantity)")


def hourly(aggregates: str) -> str:
    return f"select date_trunc('hour', ts) as s, country, {aggregates} from t group by s, country"


SMALL, MEDIUM, LARGE = orders(1), orders(3), orders(10)
PRODUCTS = Table(shop.products, shop.PRODUCTS)
REVIEWS, FOREIGN = Table(shop.reviews, M), Table(shop.foreign_reviews, M)
PROSE, LOG = Table(shop.prose, 2 * M, "txt"), Table(shop.requests, M, "log")
SENSORS, SENSORS_CSV = Table(shop.sensors, 100_000), Table(shop.sensors, 100_000, "csv")
READINGS, STATIONS = Table(shop.readings, 3 * M, "csv"), Table(shop.stations, 30_000, "csv")

COUNT, SUMS = "count(*)", "count(*) as n, sum(quantity) as q"
SIZE = "case when amount < 10 then 'small' when amount < 50 then 'medium' when quantity > 5 then 'bulk' else 'big' end"
TUMBLING = "select s, s + interval '1 hour' as e, country, n, q from ({})"
SLIDING = f"""select s - step * interval '1 hour' as b, b + interval '24 hour' as e, country, sum(n), sum(q)
    from ({hourly(SUMS)}) panes cross join range(24) steps(step) group by b, country"""
SESSIONS = f"""select min(ts) as b, max(ts) + interval '6 hour' as e, customer, {SUMS} from (
    select *, sum(is_new) over (partition by customer order by ts) as visit from (
        select customer, ts, quantity,
            case when ts <= lag(ts) over (partition by customer order by ts) + interval '6 hour' then 0 else 1 end
            as is_new from t) marked) numbered group by customer, visit"""
DISTINCT = "count(*) as n, count(distinct customer) as q"
JOINED = "select place, day, temperature from t join u on t.station = u.id"
COUNTRY, CITY, URL, AMOUNT, TS = map(pl.col, ["country", "city", "url", "amount", "ts"])

# The peers of a case are Polars, DuckDB, DataFusion and ClickHouse, less those that are far from the fastest at it.
# `d` is DuckDB as a whole process.
CASES: dict[str, tuple[str, Job]] = {
    "read CSV": ("P", totals(orders(3, "csv"))),
    "read TSV": ("P", totals(orders(3, "tsv"))),
    "read CSV, all text quoted": ("PF", totals(orders(3, "quoted.csv"))),
    "read CSV with line breaks": ("PD", aggregate(replace(REVIEWS, suffix="csv"), "stars", "max(body)")),
    "read JSON Lines": ("DF", totals(orders(1, "jsonl"))),
    "read Parquet, Snappy": ("PDF", totals(LARGE)),
    "read Parquet, zstd": ("PDF", totals(orders(10, "zstd.parquet"))),
    "read Arrow": ("P", totals(orders(5, "arrow"))),
    "read a log by pattern": ("P", aggregate(LOG, "cast(code as bigint)", COUNT, "sum(cast(size as bigint))")),
    "read CSV, gzip": ("P", totals(orders(1, "csv.gz"))),
    "read CSV, zstd": ("P", totals(orders(1, "csv.zst"))),
    "read CSV, bzip2": ("F", totals(orders(0.15, "csv.bz2"))),
    "read JSON Lines, zstd": ("D", totals(orders(1, "jsonl.zst"))),
    "convert CSV to Parquet": ("PDF", convert(orders(1, "csv"), "parquet")),
    "convert CSV to JSON Lines": ("PC", convert(orders(1, "csv"), "jsonl")),
    "convert JSON Lines to Parquet": ("D", convert(orders(1, "jsonl"), "parquet")),
    "convert a log to Parquet": ("P", convert(LOG, "parquet", "ip, who, url")),
    "convert Parquet to Parquet": ("P", convert(SMALL, "parquet")),
    "convert Parquet to CSV": ("PC", convert(SMALL, "csv")),
    "convert Parquet to TSV": ("PC", convert(SMALL, "tsv")),
    "convert Parquet to quoted CSV": ("C", convert(REVIEWS, "csv")),
    "convert Parquet to JSON Lines": ("PC", convert(SMALL, "jsonl")),
    "convert Parquet to Arrow": ("P", convert(MEDIUM, "arrow")),
    "convert Parquet to CSV, gzip": ("C", convert(orders(0.2), "csv.gz")),
    "convert Parquet to CSV, zstd": ("PDC", convert(SMALL, "csv.zst")),
    "convert to 60 folders": ("P", convert(SMALL, "parquet", "id, ts, amount, url, country", partition_by="country")),
    "2,000 CSV files": ("PF", totals(orders(1, "csv", 2000))),
    "2,000 Parquet files": ("PDF", totals(orders(1, "parquet", 2000))),
    "10,000 text files": ("C", word_count(replace(PROSE, files=10_000))),
    "250 columns, 2 from CSV": ("P", aggregate(SENSORS_CSV, "site", "avg(m201)")),
    "250 columns, all summed": ("P", aggregate(SENSORS, "site", *(f"sum(m{index})" for index in range(250)))),
    "250 columns, CSV to Parquet": ("P", convert(SENSORS_CSV, "parquet")),
    "250 columns, Parquet to CSV": ("P", convert(SENSORS, "csv")),
    "non-Latin keys from CSV": ("P", aggregate(replace(FOREIGN, suffix="csv"), "author", "avg(stars)")),
    "non-Latin upper and length": ("C", aggregate(FOREIGN, "stars", "max(upper(body))", "sum(length(body))")),
    "non-Latin ilike": ("P", aggregate(FOREIGN, "stars", COUNT, where="body ilike '%любовь%'")),
    "non-Latin sort": ("PC", ordered(FOREIGN, "author, id")),
    "count by a long key": ("PDC", aggregate(MEDIUM, "url", COUNT)),
    "count distinct numbers": ("C", aggregate(LARGE, "country", "count(distinct customer)")),
    "count distinct text": ("FC", aggregate(MEDIUM, "status", "count(distinct url)")),
    "count distinct, many groups": ("C", aggregate(MEDIUM, "customer", "count(distinct product)")),
    "approx_count_distinct": (
        "PF",
        replace(
            aggregate(
                LARGE, "country", "approx_count_distinct(customer)", polars=[COUNTRY, pl.approx_n_unique("customer")]
            ),
            tolerance=0.15,
        ),
    ),
    "median, few groups": ("DC", aggregate(LARGE, "status", "median(amount)")),
    "quantiles, many groups": ("PC", aggregate(LARGE, "city", "quantile(amount, 0.9)", "quantile(amount, 0.99)")),
    "min and max of text": ("PDFC", aggregate(MEDIUM, "city", "min(url)", "max(url)")),
    "min and max of times": ("C", aggregate(LARGE, "customer", "min(ts)", "max(ts)")),
    "lists of the least 10": (
        "DC",
        aggregate(LARGE, "city", "min(customer, 10)", polars=[CITY, pl.col("customer").bottom_k(10)]),
    ),
    "arg_max": ("DC", aggregate(LARGE, "product", "arg_max(city, id)", polars=[pl.col("product"), CITY.max_by("id")])),
    "stddev and variance": ("D", aggregate(LARGE, "city", "stddev(amount)", "variance(quantity)")),
    "corr": ("PDFC", aggregate(LARGE, "country", "corr(amount, quantity)")),
    "aggregates with filters": (
        "PDF",
        aggregate(
            LARGE, "country", "count(*) filter (where status = 'paid')", "avg(amount) filter (where quantity > 2)"
        ),
    ),
    "having, order by and limit": (
        "C",
        aggregate(LARGE, "customer", "sum(quantity)", having="count(*) > 5", order_by="a0 desc, k0", limit="100"),
    ),
    "order by, all groups": (
        "PDF",
        aggregate(MEDIUM, "city; status; quantity", COUNT, order_by="a0 desc, k0, k1, k2"),
    ),
    "arithmetic": ("PDFC", aggregate(LARGE, "product % 100", "sum(amount * quantity * 1.2 - 1)", "avg(sqrt(amount))")),
    "case": ("C", aggregate(LARGE, SIZE, COUNT)),
    "upper and concat": ("PDC", aggregate(LARGE, "upper(country) || '/' || status", COUNT)),
    "split_part": ("FC", aggregate(MEDIUM, "split_part(url, '/', 4)", COUNT)),
    "replace and substr": ("PFC", aggregate(MEDIUM, "substr(replace(url, 'item-', ''), 22, 12)", COUNT)),
    "regexp_extract": (
        "C",
        aggregate(
            MEDIUM,
            "regexp_extract(url, '/([a-z-]+)/item', 1)",
            COUNT,
            polars=[URL.str.extract("/([a-z-]+)/item"), pl.len()],
        ),
    ),
    "regexp_replace": (
        "PC",
        aggregate(
            SMALL,
            "regexp_replace(url, '[0-9]+', 'N', 'g')",
            COUNT,
            polars=[URL.str.replace_all("[0-9]+", "N"), pl.len()],
        ),
    ),
    "date_trunc and hour": (
        "DC",
        aggregate(
            LARGE,
            "date_trunc('day', ts); hour(ts)",
            COUNT,
            polars=[TS.dt.truncate("1d"), TS.dt.hour().alias("hour"), pl.len()],
        ),
    ),
    "strftime": ("C", aggregate(MEDIUM, "strftime(ts, '%Y-%m-%d %H')", COUNT)),
    "cast to text": ("PDFC", aggregate(LARGE, "status", "max(cast(customer as varchar))")),
    "where, numbers": (
        "PDFC",
        convert(LARGE, "parquet", "id, city, amount", "amount > 200 and quantity between 2 and 9"),
    ),
    "where, in a list": ("PDF", aggregate(LARGE, "city", "sum(amount)", where="status in ('paid', 'returned')")),
    "where, like": ("PDFC", aggregate(MEDIUM, "country", COUNT, where="url like '%item-12%'")),
    "where, regex": ("PFC", aggregate(REVIEWS, "stars", COUNT, where="regexp_matches(body, '[A-Z][a-z]+ of [A-Z]')")),
    "where, one day": (
        "P",
        convert(LARGE, "parquet", where="ts >= '2024-01-10 00:00:00' and ts < '2024-01-11 00:00:00'"),
    ),
    "where, a few rows": ("P", convert(LARGE, "parquet", where="product = 77777")),
    "where, CSV to CSV": ("PF", convert(orders(3, "csv"), "csv", where="status = 'returned'")),
    "lookup and aggregate": (
        "FC",
        lookup(aggregate(LARGE, "brand", "sum(grams * quantity)"), PRODUCTS, "product = sku"),
    ),
    "lookup and convert": ("PFC", lookup(convert(MEDIUM, "parquet", "id, brand, grams"), PRODUCTS, "product = sku")),
    "sort by a number": ("PD", ordered(SMALL, "amount desc nulls last, id")),
    "sort by three keys": ("PC", ordered(SMALL, "country, city, id desc")),
    "sort CSV to CSV": ("PDC", ordered(orders(1, "csv"), "customer, id", output="csv")),
    "sort, first 100": ("PC", ordered(LARGE, "amount desc nulls last, id", limit="100")),
    "window, tumbling": ("DF", windows(LARGE, "--window 1h", "country", SUMS, TUMBLING.format(hourly(SUMS)))),
    "window, tumbling, distinct": (
        "C",
        windows(MEDIUM, "--window 1h", "country", DISTINCT, TUMBLING.format(hourly(DISTINCT))),
    ),
    "window, sliding": ("DC", windows(LARGE, "--window 24h --slide 1h", "country", SUMS, SLIDING)),
    "window, session": ("DC", windows(SMALL, "--session 6h", "customer", SUMS, SESSIONS)),
    "words of a column": ("C", word_count(REVIEWS, "--column", "body")),
    "words of a non-Latin column": ("C", word_count(FOREIGN, "--column", "body")),
    "words, case kept": ("C", word_count(PROSE, "--keep-case")),
    "words, top 100": ("C", word_count(PROSE, "--top", "100", order="2 desc, 1 limit 100")),
    "words, gzip": ("C", word_count(replace(PROSE, suffix="txt.gz"))),
    "spill words in 64 MiB": ("C", word_count(PROSE).within(64)),
    "spill groups in 128 MiB": ("DC", aggregate(MEDIUM, "url", COUNT, "sum(amount)").within(128)),
    "spill count distinct in 128 MiB": ("DC", aggregate(LARGE, "country", "count(distinct customer)").within(128)),
    "spill medians in 128 MiB": ("C", aggregate(LARGE, "city", "median(amount)").within(128)),
    "library, join": ("P", Job(READINGS, ["examples/join"], JOINED, ANY_ORDER, "csv", STATIONS, printed="csv")),
    "library, secondary sort": (
        "P",
        Job(READINGS, ["examples/secondary_sort"], "", ANY_ORDER, "csv", plan=polars_jobs.sharpest_rises),
    ),
    "tiny CSV": ("d", totals(orders(0.0001, "csv"))),
    "tiny Parquet": ("d", totals(orders(0.0001))),
    "tiny conversion": ("d", convert(orders(0.0001, "jsonl"), "csv")),
    "tiny word count": ("d", word_count(Table(shop.prose, 100, "txt"))),
}


def run(bench: Bench) -> None:
    for name, (peers, job) in (CASES | {"library, inverted index": ("P", inverted_index(bench))}).items():
        if bench.wants(name):
            bench.run(job.case(bench, name, peers))

    lines, output = Table(shop.prose, 100, "txt").dataset(bench), bench.output / "sorted.txt"
    gnu_sort = Command("GNU sort", ["env", "LC_ALL=C", "sort", lines.path, "-o", output])
    millrun = bench.millrun("sort", lines.path, "-o", output)
    bench.run(Case("tiny sort", lines, millrun, [gnu_sort], answers.digest, [speedup(1)]))


def inverted_index(bench: Bench) -> Job:
    text = replace(PROSE, rows=300_000)
    plan = partial(polars_jobs.inverted_index, text.dataset(bench).path)
    return Job(text, ["examples/inverted_index"], "", ANY_ORDER, "csv", plan=plan)
