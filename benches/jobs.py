"""A job of the wide suite, said once for millrun's command line and the peers' SQL."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import polars as pl

from benches import answers, dialects, polars_jobs, shop, sort
from benches.harness import Bench, Case
from benches.measure import Command
from benches.report import speedup
from benches.shop import Table

ANY_ORDER, IN_ORDER = answers.fingerprint(ordered=False), answers.fingerprint(ordered=True)


@dataclass(frozen=True)
class Job:
    table: Table
    arguments: Sequence[str]
    """The command or `examples/NAME`, then flags. """
    sql: str
    """The same over the table `t`, and `other` as `u`."""
    answer: answers.Reader
    output: str = "parquet"
    other: Table | None = None
    partition_by: str = ""
    limit_mib: int = 0
    plan: polars_jobs.Plan | None = None
    tolerance: float = 1e-9
    printed: str = "txt"
    """The format in which an example prints."""

    def within(self, limit_mib: int) -> Self:
        return replace(self, limit_mib=limit_mib)

    def millrun(self, bench: Bench, *extra: str) -> Command:
        program, *flags = self.arguments
        path, output = self.table.dataset(bench).path, bench.output / f"result.{self.output}"
        other = [self.other.dataset(bench).get()] if self.other else []
        if program.startswith("examples/"):
            printed = output.with_suffix(f".{self.printed}")
            return Command("millrun", [bench.options.millrun.parent / program, *other, path], stdout=printed)
        if other:
            flags += ["--lookup", str(*other)]
        if self.table.format == "log":
            flags += ["--pattern", shop.LOG_PATTERN]
        if self.partition_by:
            flags += ["--partition-by", self.partition_by, "--output-format", self.output]
        if self.limit_mib:
            flags += sort.limit_flags(bench, self.limit_mib)
        return bench.millrun(
            program, path, *flags, *extra, "-o", output.with_suffix("") if self.partition_by else output
        )

    def case(self, bench: Bench, name: str, peers: str) -> Case:
        tables = {"t": self.table} | ({"u": self.other} if self.other else {})
        output = bench.output / ("result" if self.partition_by else f"result.{self.output}")
        task = dialects.Task(
            bench,
            self.sql,
            tables,
            output,
            shop.split_packing(self.output)[0],
            self.partition_by,
            self.limit_mib,
            self.plan,
        )
        rivals = [dialects.PEERS[letter](task) for letter in peers]
        dataset = self.table.dataset(bench)
        return Case(name, dataset, self.millrun(bench), rivals, self.answer, [speedup(1)], self.tolerance)


def flags_and_clauses(**clauses: str) -> tuple[list[str], str]:
    given = {name.replace("_", " "): text for name, text in clauses.items() if text}
    flags = [part for name, text in given.items() for part in (f"--{name.replace(' ', '-')}", text)]
    return flags, " ".join(f"{name} {text}" for name, text in given.items())


def named(expressions: Sequence[str], prefix: str) -> list[str]:
    return [f"{expression} as {prefix}{index}" for index, expression in enumerate(expressions)]


def aggregate(
    table: Table, by: str, *aggregates: str, where: str = "", polars: Sequence[pl.Expr] = (), **after: str
) -> Job:
    """Keys are split at `;` and named k0, k1…, and aggregates a0, a1…. `polars` has both, for want of its SQL."""
    keys, values = named(by.split("; "), "k"), named(aggregates, "a")
    (where_flags, where), (flags, clauses) = flags_and_clauses(where=where), flags_and_clauses(**after)
    arguments = ["aggregate", "--by", ", ".join(keys), "--agg", ", ".join(values), *where_flags, *flags]
    names = ", ".join(f"k{index}" for index in range(len(keys)))
    sql = f"select {', '.join(keys + values)} from t {where} group by {names} {clauses}"
    plan = partial(polars_jobs.grouped, polars[: len(keys)], polars[len(keys) :]) if polars else None
    answer = IN_ORDER if "order_by" in after else answers.groups(len(keys))
    return Job(table, arguments, sql.replace("quantile(", "quantile_cont("), answer, plan=plan)


def lookup(job: Job, other: Table, on: str) -> Job:
    sql = job.sql.replace(" from t ", f" from t left join u on t.{on.replace('= ', '= u.')} ")
    return replace(job, arguments=[*job.arguments, "--on", on], sql=sql, other=other)


def convert(table: Table, output: str, select: str = "*", where: str = "", partition_by: str = "") -> Job:
    """The peers need not keep the rows' order."""
    flags, clauses = flags_and_clauses(where=where)
    arguments = ["map", *(["--select", select] if select != "*" else []), *flags]
    return Job(table, arguments, f"select {select} from t {clauses}", ANY_ORDER, output, partition_by=partition_by)


def ordered(table: Table, by: str, limit: str = "", output: str = "parquet") -> Job:
    flags, clauses = flags_and_clauses(limit=limit)
    return Job(table, ["sort", "--by", by, *flags], f"select * from t order by {by} {clauses}", IN_ORDER, output)


def windows(table: Table, flags: str, by: str, aggregates: str, sql: str) -> Job:
    arguments = ["aggregate", "--time", "ts", *flags.split(), "--by", by, "--agg", aggregates]
    return Job(table, arguments, sql, ANY_ORDER)


def word_count(table: Table, *flags: str, order: str = "1") -> Job:
    text = "line" if table.format == "txt" else "replace(body, chr(10), ' ')"
    counts = f"select word, count(*) as n from (select unnest(string_split({text}, ' ')) as word from t) group by word"
    key = "word" if "--keep-case" in flags else "lower(word)"
    sql = f"select {key} as w, sum(n) as total from ({counts}) where word != '' group by w order by {order}"
    return Job(table, ["wordcount", *flags], sql, IN_ORDER)
