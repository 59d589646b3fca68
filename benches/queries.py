"""Random tables, and random queries over them in both millrun's flags and DuckDB's SQL."""

import datetime
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from random import Random

import pyarrow as pa

WORDS = ["ant", "Ant", "bee", " bee ", "a-b-c", "x,y", 'say "hi"', "it's", "naïve", "Жук", "東京", "50%", "a_1", "b22"]
WORDS += ["a key of more than twelve bytes", "a key of more than twelve bytes, and more", "two\nlines"]

COLUMNS = {
    "int": ["small", "wide", "sparse"],
    "float": ["ratio"],
    "text": ["word", "code"],
    "bool": ["flag"],
    "date": ["born"],
    "timestamp": ["seen"],
}
LITERALS = {
    "int": ["0", "1", "3", "(-2)", "40"],
    "float": ["0.5", "2.25", "(-1.5)"],
    "text": ["'ant'", "'bee'", "'k7'", "'it''s'", "'Жук'"],
    "bool": ["true", "false"],
    "date": ["date '1970-01-01'", "date '1969-11-30'"],
    "timestamp": ["timestamp '2024-02-29 12:00:00'"],
}

# In a template, «type» is any expression of that type, «type!» a literal, and «a|b» one of the choices.
# Floats are multiples of 1/8 and divisors powers of two, so that rounding can't move a row across a comparison.
TEMPLATES = {
    "int": [
        "(«int» «+|-|*» «int»)",
        "(«int» % «2|7»)",
        "(- «int»)",
        "abs(«int»)",
        "length(«text»)",
        "cast(«float» as bigint)",
        "cast(«bool» as bigint)",
        "cast(cast(«int» as varchar) as bigint)",
        "extract(«year|quarter|month|day|dow» from «date»)",
        "extract(«year|month|day|hour|minute|second» from «timestamp»)",
    ],
    "float": [
        "(«float» «+|-|*» «float»)",
        "(«float» «+|-|*» «int»)",
        "(«int» / «2|8»)",
        "(«float» / «2|4»)",
        "«abs|round|floor|ceil»(«float»)",
        "cast(«int» as double)",
    ],
    "text": [
        "«lower|upper|trim»(«text»)",
        "substr(«text», «1|2|5»)",
        "substr(«text», «1|2|5», «0|1|3»)",
        "concat(«text», «text»)",
        "concat(«text», '-', «int»)",
        "replace(«text», «'a'|'e'|'-'», «''|'xy'»)",
        "split_part(«text», «'-'|' '», «1|2|4»)",
        "regexp_extract(«text», '[0-9]+')",
        "regexp_extract(«text», '([a-z])([a-z0-9]+)', «1|2»)",
        "cast(«int» as varchar)",
        "cast(«date» as varchar)",
    ],
    "bool": [
        *(f"(«{kind}» «=|!=|<|<=|>|>=» «{kind}»)" for kind in ("int", "float", "text", "date", "timestamp")),
        *(f"(«{kind}» is «null|not null»)" for kind in ("int", "text", "bool")),
        *(f"(«{kind}» «in|not in» («{kind}!», «{kind}!»))" for kind in ("int", "text")),
        "(«int» «<|>=» «float»)",
        "(«int» «between|not between» «int!» and «int»)",
        "(«bool» «and|or» «bool»)",
        "(not «bool»)",
        "(«text» «like|not like» «'a%'|'%e%'|'_nt'|'k_'|'%s'»)",
        "regexp_matches(«text», «'^a'|'[0-9]$'|'e+'»)",
    ],
    "date": ["cast(«timestamp» as date)"],
    "timestamp": [
        "date_trunc(«'year'|'month'|'week'|'day'|'hour'|'minute'», «timestamp»)",
        "cast(«date» as timestamp)",
        "strptime(cast(born as varchar), '%Y-%m-%d')",
    ],
}
ANY_TYPE_TEMPLATES = ["coalesce(«T», «T»)", "case when «bool» then «T» else «T» end", "case when «bool» then «T» end"]

AGGREGATES = [
    "count(*)",
    "count(«any»)",
    "count(distinct «any»)",
    "approx_count_distinct(«any»)",
    "«min|max»(«any»)",
    "«sum|avg|stddev|variance»(«int»)",
    "«sum|avg|stddev|variance»(«float»)",
    "median(«small|wide|sparse|ratio»)",
    "quantile(«small|wide|sparse|ratio», «0|0.1|0.75|1»)",
    "corr(«wide|ratio», shuffled)",
    "«arg_min|arg_max»(«any», shuffled)",
    "«min|max»(«small|wide|ratio|word|born», «1|2|5»)",
    "max(«int») - min(«int»)",
    "round(sum(«float») / 3, 2)",
]
HAVING = ["count(*) > «1|3»", "sum(«int») < «int!»", "max(«text») >= «text!»"]


def random_table(random: Random, rows: int) -> pa.Table:
    """`id` is the row's position, and `shuffled` is unique too. All other columns have nulls."""

    def column(value: Callable[[], object], dtype: pa.DataType, nulls: float = 0.1) -> pa.Array:
        return pa.array([None if random.random() < nulls else value() for _ in range(rows)], dtype)

    between = random.randint
    epoch, leap_day = datetime.date(1970, 1, 1), datetime.datetime(2024, 2, 29)
    point = pa.struct({"x": pa.int64(), "tag": pa.string()})
    return pa.table(
        {
            "id": range(rows),
            "shuffled": random.sample(range(rows), rows),
            "small": column(lambda: between(-3, 6), pa.int32()),
            "wide": column(lambda: between(-(10**6), 10**6), pa.int64()),
            "sparse": column(lambda: between(0, 50), pa.int64(), nulls=0.7),
            "ratio": column(lambda: between(-200, 200) / 8, pa.float64()),
            "word": column(lambda: random.choice(WORDS), pa.string()),
            "code": column(lambda: f"k{between(0, rows // 3)}", pa.string()),
            "flag": column(lambda: random.random() < 0.5, pa.bool_()),
            "born": column(lambda: epoch + datetime.timedelta(between(-400, 400)), pa.date32()),
            "seen": column(lambda: leap_day + datetime.timedelta(0, between(-(10**7), 10**7)), pa.timestamp("us")),
            "price": column(lambda: Decimal(between(-400, 400)) / 4, pa.decimal128(12, 2)),
            "point": column(lambda: {"x": between(0, 5), "tag": random.choice(WORDS)}, point),
        }
    )


@dataclass(frozen=True)
class Query:
    command: str
    flags: dict[str, str | None]
    sql: str
    """The same query for DuckDB, over the table `t`."""
    unordered_keys: int | None = None
    """If rows may come in any order, how many leading columns tell them apart."""
    estimates: Sequence[int] = ()
    """The columns that millrun may estimate, where `sql` is exact."""


class Generator:
    """Makes queries over those columns of `random_table` that a file has."""

    def __init__(self, random: Random, names: Sequence[str]) -> None:
        self.random = random
        self.columns = {kind: list(columns) for kind, columns in COLUMNS.items()}
        self.flat_names = [name for name in names if name != "point"]
        if "price" in names:
            self.columns["float"].append("price")
        if "point" in names:
            self.columns["int"].append("point.x")
            self.columns["text"].append("point.tag")

    def query(self) -> Query:
        return self.random.choice([self.aggregate, self.aggregate, self.aggregate, self.map, self.map, self.sort])()

    def aggregate(self) -> Query:
        keys = [f"{self.fill('«any»', self.random.choice([0, 0, 1]))} as k{i}" for i in range(self.random.randrange(4))]
        chosen = self.random.choices(AGGREGATES, k=self.random.randint(1, 4))
        aggregates = [f"{self.fill(template, 1)} as a{i}" for i, template in enumerate(chosen)]
        names = [f"k{i}" for i in range(len(keys))]
        clauses = {"where": self.fill("«bool»", 2)} if self.chance(0.4) else {}
        if keys:
            clauses["group by"] = ", ".join(names)
            if self.chance(0.25):
                clauses["having"] = self.fill(self.random.choice(HAVING), 0)
            if self.chance(0.4):
                aggregates.append("count(*) as n")
                clauses["order by"] = self.ordering(["n", *names] if self.chance(0.5) else names)
                clauses |= self.limit()

        flags: dict[str, str | None] = {"--by": ", ".join(keys)} if keys else {}
        flags["--agg"] = ", ".join(aggregates)
        flags |= {f"--{word.replace(' ', '-')}": text for word, text in clauses.items() if word != "group by"}
        select = ", ".join(keys + aggregates).replace("quantile(", "quantile_cont(")
        select = select.replace("approx_count_distinct(", "count(distinct ")
        estimates = [len(keys) + i for i, template in enumerate(chosen) if template.startswith("approx")]
        return Query("aggregate", flags, sql(select, clauses), None if "order by" in clauses else len(keys), estimates)

    def map(self) -> Query:
        select = ", ".join(f"{self.fill('«any»', 3)} as c{i}" for i in range(self.random.randint(1, 4)))
        where = {"where": self.fill("«bool»", 3)} if self.chance(0.6) else {}
        flags: dict[str, str | None] = {"--select": select, **{f"--{word}": text for word, text in where.items()}}
        return Query("map", flags, sql(select, where | {"order by": "id"}))

    def sort(self) -> Query:
        keys = self.random.sample(self.flat_names, self.random.randint(1, 3))
        ordering, limit = self.ordering(keys), self.limit()
        flags: dict[str, str | None] = {"--by": ordering, **{f"--{word}": text for word, text in limit.items()}}
        clauses = {}
        if self.chance(0.3):
            flags["--unique"] = None
            clauses["qualify"] = f"row_number() over (partition by {', '.join(keys)} order by id) = 1"
        return Query("sort", flags, sql(", ".join(self.flat_names), clauses | {"order by": f"{ordering}, id"} | limit))

    def ordering(self, names: Sequence[str]) -> str:
        return ", ".join(
            name + self.random.choice(["", " desc", " nulls first", " desc nulls first"]) for name in names
        )

    def limit(self) -> dict[str, str]:
        return {"limit": self.random.choice(["1", "7", "500"])} if self.chance(0.4) else {}

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def fill(self, template: str, depth: int) -> str:
        """Fills a template's slots with expressions nested at most `depth` deep."""

        def slot(match: re.Match[str]) -> str:
            kind = self.random.choice(list(COLUMNS)) if match[1] == "any" else match[1]
            if "|" in kind:
                return self.random.choice(kind.split("|"))
            if kind.endswith("!"):
                return self.random.choice(LITERALS[kind[:-1]])
            if depth == 0 or self.chance(0.25):
                use_literal = match.start() > template.index("«") and self.chance(0.3)
                return self.random.choice((LITERALS if use_literal else self.columns)[kind])
            templates = TEMPLATES[kind] + [generic.replace("«T»", f"«{kind}»") for generic in ANY_TYPE_TEMPLATES]
            return self.fill(self.random.choice(templates), depth - 1)

        return re.sub("«(.+?)»", slot, template)


def sql(select: str, clauses: dict[str, str]) -> str:
    return " ".join([f"select {select} from t", *(f"{word} {text}" for word, text in clauses.items())])
