"""millrun on Spark beside Spark SQL, on the cluster that `scripts/with-cluster --spark` sets up.

Both are timed as whole processes, so each time includes starting the cluster. The peak is that of the largest process.
"""

import os
from pathlib import Path

from benches import answers, corpus, groupby, tables
from benches.harness import Bench, Case, Dataset
from benches.measure import Command
from benches.report import speedup

PROSE_COPIES = 30


def run(bench: Bench) -> None:
    master = os.environ["SPARK_MASTER"]
    output, stats = bench.output / "results", bench.temp / "stats"

    def millrun(*arguments: str | Path) -> Command:
        command = bench.millrun(*arguments, "-o", output, "--spark", master, "--stats")
        return Command(command.name, ["sh", "-c", 'exec "$@" 2>"$0"', stats, *command.arguments])

    def spark_sql(query: str, output_format: str) -> Command:
        program = Path(__file__).with_name("spark_sql.py")
        # Its default of 200 partitions is for far more cores.
        submit = ["spark-submit", "--master", master, "--conf", "spark.sql.shuffle.partitions=2"]
        return Command("Spark SQL", [*submit, program, query, output, output_format])

    def race(case: Case) -> None:
        result = bench.run(case)
        if result and result.millrun and case.targets:
            counts = {name: int(count) for name, count in (line.split(": ") for line in stats.read_text().splitlines())}
            per_gigabyte = counts["shuffled bytes"] / counts["input bytes"] * 1000
            bench.report.add_figure(f"{case.name}: shuffled per GB of input", f"{per_gigabyte:.1f} MB")

    def word_count(name: str, text: Dataset, times: float | None) -> Case:
        words = f"select explode(split(value, ' ')) as word from text.`{text.path}`"
        counts = f"select word, count(*) as n from ({words}) where word != '' group by word"
        lowered = f"select lower(word) as word, sum(n) as n from ({counts}) group by 1"
        peer = spark_sql(f"select concat(word, '\\t', n) from ({lowered}) order by word", "text")
        targets = [speedup(times)] if times else []
        return Case(name, text, millrun("wordcount", text.path), [peer], answers.lines, targets)

    one_line = Dataset(bench.data / "one-line.txt", lambda path: path.write_text("to be or not to be\n"))
    race(word_count("fixed overhead", one_line, None))
    race(word_count("word count", corpus.prose(bench, PROSE_COPIES), 5))

    table, query = tables.db_benchmark(bench, "uniform", "parquet"), groupby.QUERIES["q3"]
    ours = millrun("aggregate", table.path, "--by", *query.keys, "--agg", query.sql, "--output-format", "parquet")
    peer = spark_sql(query.select(f"parquet.`{table.path}`", query.sql), "parquet")
    race(Case("q3", table, ours, [peer], answers.groups(len(query.keys)), [speedup(1)]))
