"""Rewrites what stands between `<!-- begin NAME -->` and `<!-- end NAME -->` in the benchmark page and the README."""

import os
import re
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from benches import chart, hadoop, streams
from benches.measure import CORES, RunError, run_checked
from benches.sheet import Sheet, mean_ratio, peers_of

PAGE, CHART, README = "docs/benchmarks.md", "docs/benchmarks.svg", "README.md"
MACHINE = "machine"

# The job, its suite, and its cases. Of several cases, the geometric mean is shown.
HEADLINES = [
    ("Word count of prose", "wordcount", "prose"),
    ("Ten group-by queries from CSV", "groupby", r"csv q\d+"),
    ("Ten group-by queries from Parquet", "groupby", r"parquet q\d+"),
    ("Every feature, on other data", "wide", ".*"),
    ("Sorting 1 GB of lines in 256 MiB", "sort", "lines random"),
    ("Sorting 1 GB of Parquet in 256 MiB", "sort", "parquet random"),
    ("Tumbling windows over a socket", "streams", "csv tumbling"),
    ("Sliding windows over a socket", "streams", "csv sliding"),
]


@dataclass(frozen=True)
class Page:
    root: Path

    def suites(self) -> list[str]:
        names = re.findall(r"<!-- begin (\S+) -->", (self.root / PAGE).read_text(encoding="utf-8"))
        return [name for name in names if name != MACHINE]

    def sheet(self, suite: str) -> Sheet:
        return Sheet.parse(suite, self._split(PAGE, suite)[1])

    def update(self, results: Sheet, machine: str, *, is_whole: bool) -> None:
        """A whole suite takes the place of its block; a part of one changes only its own rows."""
        sheet = Sheet(results.suite) if is_whole else self.sheet(results.suite)
        for row in results.rows():
            sheet.add(row)
        self._rewrite(PAGE, sheet.suite, sheet.markdown())
        self._rewrite(PAGE, MACHINE, machine)
        self._update_headlines()

    def _update_headlines(self) -> None:
        suites = self.suites()
        found = [(job, self.sheet(suite).matching(cases)) for job, suite, cases in HEADLINES if suite in suites]
        bars = [chart.Bar(job, ", ".join(sorted(peers_of(rows))), mean_ratio(rows)) for job, rows in found if rows]
        (self.root / CHART).write_text(chart.svg(bars), encoding="utf-8")
        figures = ";\n".join(f"{bar.job}: {bar.figure}" for bar in bars)
        self._rewrite(README, "headlines", f"![Times as fast as the fastest peer.\n{figures}]({CHART})")

    def _split(self, file: str, name: str) -> tuple[str, str, str]:
        text = (self.root / file).read_text(encoding="utf-8")
        if not (block := re.search(f"<!-- begin {name} -->(.*?)<!-- end {name} -->", text, re.DOTALL)):
            raise RunError(f"{file} has no block named {name}")
        return text[: block.start(1)], block[1], text[block.end(1) :]

    def _rewrite(self, file: str, name: str, content: str) -> None:
        before, _, after = self._split(file, name)
        (self.root / file).write_text(f"{before}\n\n{content}\n\n{after}", encoding="utf-8")


def describe_machine() -> str:
    processor = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", processor)
    traits = [
        name
        for flag, name in {"avx2": "AVX2", "avx512f": "AVX-512", "hypervisor": "virtual"}.items()
        if flag in processor.split()
    ]
    cpu = (model[1] if model else os.uname().machine) + (f" ({', '.join(traits)})" if traits else "")
    gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    packages = {"ClickHouse": "chdb-core", "DuckDB": "duckdb", "Polars": "polars", "DataFusion": "datafusion"}
    peers = [f"{name} {version(package)}" for name, package in packages.items()]
    peers.append(f"GNU sort {run_checked(['sort', '--version']).decode().splitlines()[0].split()[-1]}")
    flink, spark = (program.requirement.partition("==")[2] for program in (streams.FLINK, hadoop.HADOOP))
    return (
        f"- **Machine:** {CORES} cores of {cpu}, and {gib:.0f} GiB.\n"
        f"- **Peers:** {', '.join(peers)},\n  Flink {flink}, and Spark {spark} with the Hadoop that it ships."
    )
