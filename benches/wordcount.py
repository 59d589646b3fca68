"""Word count of a text file, to sorted `word<TAB>count` lines.

The text is normalised beforehand (see `corpus`), so the peers may split at spaces alone and skip NFC. Each tries
lower-casing first, and lower-casing only the distinct words after a first count.
"""

from functools import partial
from pathlib import Path

from benches import answers, corpus, polars_jobs
from benches.harness import Bench, Case, Dataset
from benches.measure import Command, Contender
from benches.peers import ClickHouse, DuckDB, Polars
from benches.report import Target, peak_under, speedup, time_under

PROSE_COPIES = 8


def run(bench: Bench) -> None:
    prose = corpus.prose(bench, PROSE_COPIES)
    bench.run(case(bench, "prose", prose, [speedup(3), speedup(4), peak_under(400)]))

    example = bench.options.millrun.parent / "examples/wordcount_closures"
    closures = Command("millrun", [example, prose.path, bench.output / "counts"])
    rivals = peers(prose.path, bench.output / "counts.txt")
    bench.run(Case("prose, closures", prose, closures, rivals, answers.lines, [speedup(1)], peers_as="prose"))

    bench.run(case(bench, "small vocabulary", corpus.small_vocabulary(bench, 72), [speedup(1)]))
    bench.run(case(bench, "Russian", corpus.russian(bench, 144), [speedup(1)]))

    def write_kilobyte(path: Path) -> None:
        with prose.get().open(encoding="utf-8") as text:
            path.write_text(text.read(1000), encoding="utf-8")

    bench.run(case(bench, "1 KB", Dataset(bench.data / "kilobyte.txt", write_kilobyte), [time_under(10)]))


def case(bench: Bench, name: str, text: Dataset, targets: list[Target]) -> Case:
    output = bench.output / "counts.txt"
    millrun = bench.millrun("wordcount", text.path, "-o", output)
    return Case(name, text, millrun, peers(text.path, output), answers.lines, targets)


def peers(text: Path, output: Path) -> list[Contender]:
    def clickhouse(variant: str, words: str, lower_last: bool) -> ClickHouse:
        rows = f"select arrayJoin({words}) as word from file('{text}', LineAsString)"
        query = counts_sql(rows, "lowerUTF8" if lower_last else None)
        return ClickHouse(f"insert into function file('{output}', TSVRaw) {query}", variant=variant)

    def duckdb(variant: str, line: str, lower_last: bool) -> DuckDB:
        layout = "columns = {line: varchar}, header = false, auto_detect = false, delim = '\x01', quote = ''"
        rows = f"select unnest(string_split({line}, ' ')) as word from read_csv('{text}', {layout})"
        query = counts_sql(rows, "lower" if lower_last else None)
        return DuckDB(f"copy ({query}) to '{output}' (format csv, header false, delim '\t', quote '')", variant=variant)

    return [
        clickhouse("lower last", "splitByWhitespace(line)", lower_last=True),
        clickhouse("ASCII lower first", "splitByWhitespace(lower(line))", lower_last=True),
        clickhouse("lower first", "splitByWhitespace(lowerUTF8(line))", lower_last=False),
        duckdb("lower last", "line", lower_last=True),
        duckdb("lower first", "lower(line)", lower_last=False),
        Polars(partial(polars_jobs.count_words, text, output, lower_last=True), variant="lower last"),
        Polars(partial(polars_jobs.count_words, text, output, lower_last=False), variant="lower first"),
    ]


def counts_sql(words: str, lower_function: str | None) -> str:
    counts = f"select word, count(*) as n from ({words}) where word != '' group by word"
    if lower_function:
        counts = f"select {lower_function}(word) as lowered, sum(n) from ({counts}) group by lowered"
    return f"{counts} order by 1"
