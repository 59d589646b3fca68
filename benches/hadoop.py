"""`millrun streaming` beside `mapper | sort | reducer`, and `millrun wordcount` beside Hadoop itself.

A pipeline's peak memory is that of its largest process, and so is that of millrun with its children.
"""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from benches import answers, corpus, sort, wordcount
from benches.harness import Bench, Case, Dataset
from benches.jvm import JavaProgram
from benches.measure import CORES, Command, Measurement, Trial, run_timed, shell_line
from benches.report import Target, speedup

SCRIPTS = Path(__file__).with_name("scripts")
HADOOP = JavaProgram(
    "HadoopWordCount",
    "pyspark==4.3.0",
    ("pyspark/jars/hadoop-client-*", "pyspark/jars/slf4j-api-*", "pyspark/jars/jcl-over-slf4j-*"),
)


@dataclass(frozen=True)
class Programs:
    mapper: str
    reducer: str


COREUTILS = Programs(r"tr -s '[:space:]' '\n'", "uniq -c")
PYTHON = Programs(*(shell_line([sys.executable, "-I", SCRIPTS / name]) for name in ("mapper.py", "reducer.py")))


def run(bench: Bench) -> None:
    prose, tenfold = corpus.prose(bench, 1), corpus.prose(bench, 10)
    bench.run(case(bench, "tr and uniq", prose, COREUTILS, sort.AMPLE_MIB, [speedup(2)]))
    bench.run(case(bench, "Python scripts", prose, PYTHON, sort.AMPLE_MIB, [speedup(1)]))
    name, targets = f"tenfold in {sort.TIGHT_MIB} MiB", sort.targets(2, sort.TIGHT_MIB)
    bench.run(case(bench, name, tenfold, COREUTILS, sort.TIGHT_MIB, targets))


def case(bench: Bench, name: str, text: Dataset, programs: Programs, limit_mib: int, targets: list[Target]) -> Case:
    output = bench.output / "counts"
    tasks = ["-mapper", programs.mapper, "-reducer", programs.reducer, "-cmdenv", "LC_ALL=C"]
    millrun = bench.millrun(
        "streaming", "-input", text.path, "-output", output, *tasks, *sort.limit_flags(bench, limit_mib)
    )

    def pipeline(buffer_mib: int) -> Command:
        source, sink = shlex.quote(str(text.path)), shlex.quote(str(output))
        stages = [f"{programs.mapper} < {source}", shell_line(sort.gnu_sort(bench, buffer_mib)), programs.reducer]
        script = f"{' | '.join(stages)} > {sink}"
        return Command("Pipeline", ["env", "LC_ALL=C", "bash", "-o", "pipefail", "-c", script], f"{buffer_mib} MiB")

    # A small buffer stays in cache and lets sort work while the mapper runs.
    return Case(name, text, millrun, [pipeline(limit_mib), pipeline(32)], counted_words, targets)


def counted_words(files: list[Path]) -> pl.DataFrame:
    """Drops the tab that Hadoop puts after a bare key, and the empty word that `tr` makes of a split's first spaces."""
    lines = answers.lines(files).select(pl.col("line").str.strip_chars_end("\t"))
    return lines.filter(~pl.col("line").str.contains(r"^ *\d+ $"))


@dataclass(frozen=True)
class Hadoop:
    """Timed by itself from the job's submission, which leaves out the JVM's start."""

    bench: Bench
    text: Path
    name: str = "Hadoop"
    variant: str = ""

    def measure(self, trial: Trial) -> Measurement:
        temp = self.bench.temp
        command = [*HADOOP.build(self.bench), *map(str, (self.text, trial.output / "counts", temp, CORES))]

        def run_once() -> Measurement:
            peak_mib = run_timed(command, stdout=temp / "seconds").peak_mib
            return Measurement(float((temp / "seconds").read_text()), peak_mib)

        return trial.best(run_once)


def run_java(bench: Bench) -> None:
    prose = corpus.prose(bench, wordcount.PROSE_COPIES)
    millrun = bench.millrun("wordcount", prose.path, "-o", bench.output / "counts")
    bench.run(
        Case(
            f"word count of {wordcount.PROSE_COPIES} x 68 MB",
            prose,
            millrun,
            [Hadoop(bench, prose.path)],
            answers.lines,
        )
    )
