"""Runs millrun and its peers on the same data, compares their answers and prints a Markdown table per suite."""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from benches import (
    agree,
    checkpoints,
    groupby,
    hadoop,
    hadoop_keys,
    live,
    scaling,
    sort,
    spark,
    streams,
    wide,
    wordcount,
)
from benches.harness import ROOT, Bench, Options
from benches.measure import CORES, RunError
from benches.page import Page, describe_machine

Suite = Callable[[Bench], None]

DEFAULT_SUITES: dict[str, Suite] = {
    "wordcount": wordcount.run,
    "groupby": groupby.run,
    "sort": sort.run,
    "hadoop": hadoop.run,
    "streams": streams.run,
    "checkpoints": checkpoints.run,
}
OTHER_SUITES: dict[str, Suite] = {
    "agree": agree.run,
    "wide": wide.run,
    "scaling": scaling.run,
    "sort-10gb": sort.run_10gb,
    "hadoop-java": hadoop.run_java,
    "hadoop-keys": hadoop_keys.run,
    "kills": checkpoints.run_kills,
    "spark": spark.run,
    "soak": live.run_soak,
}
SUITES = DEFAULT_SUITES | OTHER_SUITES
PAGE = Page(ROOT)

EPILOG = """Needs Linux and GNU time; real text needs apt-get, and Flink and Hadoop a JDK. Set BENCH_PYTHON to use a
Python that already has benches/requirements.txt. A wrong answer or a failure of millrun fails the run; a missed target
does not."""


def absolute(path: str) -> Path:
    return Path(path).absolute()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benches/run", description=__doc__, epilog=EPILOG)
    add = parser.add_argument
    suites = f"{', '.join(DEFAULT_SUITES)} (the default is all of these); {', '.join(OTHER_SUITES)}"
    suites += "; or `all`, for those that docs/benchmarks.md shows"
    add("suites", nargs="*", metavar="SUITE", default=list(DEFAULT_SUITES), help=suites)
    add("-k", dest="filter", type=re.compile, default="", help="run only cases whose name matches this regex")
    add("--scale", type=float, default=1.0, metavar="F", help="multiply the size of the data (1)")
    add("--repeat", type=int, default=3, metavar="N", help="report the best of N runs (3)")
    add("--data", type=absolute, default=ROOT / "target/bench-data", metavar="DIR", help="(target/bench-data)")
    add("--millrun", type=absolute, default=ROOT / "target/release/millrun", metavar="PATH", help="the binary to run")
    add("--page", action="store_true", help="put the results in docs/benchmarks.md, its chart and the README")
    add("--no-build", action="store_true", help="skip cargo build")
    add("--seed", type=int, default=1, metavar="N", help="agree, hadoop-keys, kills: the seed (1)")
    add("--queries", type=int, default=300, metavar="N", help="agree, hadoop-keys: how many jobs (300)")
    add("--seconds", type=float, default=600, metavar="N", help="soak: how long (600)")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--only-millrun", action="store_true", help="reuse the peers' saved times and answers")
    only.add_argument("--only-peers", action="store_true", help="run the peers and save their times and answers")
    arguments = parser.parse_intermixed_args()
    if "all" in arguments.suites:
        arguments.suites = list(dict.fromkeys(name for name in PAGE.suites() + arguments.suites if name != "all"))
    if unknown := [name for name in arguments.suites if name not in SUITES]:
        parser.error(f"no suite named {unknown[0]}; choose from {', '.join(SUITES)}")
    if arguments.scale <= 0 or arguments.repeat < 1:
        parser.error("--scale and --repeat must be positive")
    if arguments.page and (arguments.scale != 1 or arguments.only_peers):
        parser.error("--page takes neither --scale nor --only-peers")
    if arguments.page and (unshown := [name for name in arguments.suites if name not in PAGE.suites()]):
        parser.error(f"the page does not show {unshown[0]}")
    return arguments


def restart_beside_spark(tools: Path) -> None:
    os.environ.setdefault("CLUSTER_TOOLS", str(tools))
    script = str(ROOT / "scripts/with-cluster")
    os.execv(script, [script, "--spark", sys.executable, "-m", "benches", *sys.argv[1:]])


def run_suite(name: str, options: Options, *, to_page: bool) -> list[str]:
    """Returns its failures."""
    with Bench(name, options) as bench:
        try:
            SUITES[name](bench)
        except RunError as error:
            bench.fail(str(error))
    sheet = bench.report.sheet
    if sheet.rows():
        title = f"## {name} ({CORES} cores, scale {options.scale:g})"
        print(title, sheet.markdown(aligned=True), sep="\n\n", end="\n\n", flush=True)
        if to_page:
            PAGE.update(sheet, describe_machine(), is_whole=not (options.filter.pattern or bench.failures))
    return bench.failures


def main() -> int:
    arguments = vars(parse_arguments())
    suites, no_build, to_page = map(arguments.pop, ["suites", "no_build", "page"])
    options = Options(**arguments)
    if "spark" in suites and "SPARK_MASTER" not in os.environ:
        restart_beside_spark(options.data)
    if not (no_build or options.only_peers):
        subprocess.run(["cargo", "build", "--release", "--bins", "--examples"], cwd=ROOT, check=True)

    failures = [failure for name in suites for failure in run_suite(name, options, to_page=to_page)]
    for failure in failures:
        print(f"FAILED {failure}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
