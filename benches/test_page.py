"""Run with `python -m unittest benches.test_page`."""

import shutil
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

from benches.__main__ import SUITES
from benches.harness import ROOT
from benches.measure import Measurement, RunError
from benches.page import CHART, HEADLINES, PAGE, README, Page
from benches.report import Report, Result, speedup
from benches.sheet import Sheet


def results(ratios: dict[str, float], peer: str = "DuckDB", *, saved: bool = False) -> Sheet:
    report = Report("groupby", runs=2)
    for case, ratio in ratios.items():
        report.add_race(Result(case, Measurement(1, 50), {peer: Measurement(ratio, 80)}, saved), [speedup(1)])
    return report.sheet


class PageTest(unittest.TestCase):
    def setUp(self) -> None:
        self.page = Page(Path(self.enterContext(tempfile.TemporaryDirectory())))
        (self.page.root / "docs").mkdir()
        for file in (PAGE, CHART, README):
            shutil.copy(ROOT / file, self.page.root / file)

    def read(self, file: str) -> str:
        return (self.page.root / file).read_text(encoding="utf-8")

    def test_a_whole_suite_replaces_its_block_and_no_other(self) -> None:
        others = [self.page.sheet(suite) for suite in self.page.suites() if suite != "groupby"]
        self.page.update(results({"csv q1": 2, "csv q2": 8}), "A machine", is_whole=True)
        self.assertEqual(list(self.page.sheet("groupby").races), ["csv q1", "csv q2"])
        self.assertEqual([self.page.sheet(sheet.suite) for sheet in others], others)
        self.assertIn("| csv q2 | 1.00 s, 50 MiB | 8.00 s, 80 MiB | 8.00x | 2 | 1x: met |\n", self.read(PAGE))
        self.assertIn("2 ratios from CSV is **4.00x** (2x: met)", self.read(PAGE))
        self.assertIn("<!-- begin machine -->\n\nA machine\n\n<!-- end machine -->", self.read(PAGE))

    def test_a_part_changes_its_rows_and_all_that_follows_from_them(self) -> None:
        self.page.update(results({"csv q1": 2, "csv q2": 8}, saved=True), "", is_whole=True)
        self.page.update(results({"csv q1": 0.08}, "Polars"), "", is_whole=False)
        rows = "| csv q1 | 1.00 s, 50 MiB | 80 ms, 80 MiB |  | 0.08x | 2 | 1x: **missed** |\n| csv q2 † | 1.00 s"
        self.assertIn(rows, self.read(PAGE))
        self.assertIn("2 ratios from CSV is **0.80x** (2x: **missed**)", self.read(PAGE))
        self.assertIn("queries from CSV: 0.8x", self.read(README))
        words = list(ElementTree.fromstring(self.read(CHART)).itertext())
        self.assertLessEqual({"0.8x", "DuckDB, Polars"}, set(words))

    def test_what_is_checked_in_follows_from_the_rows(self) -> None:
        before = [self.read(file) for file in (PAGE, CHART, README)]
        machine = before[0].split("<!-- begin machine -->")[1].split("<!-- end")[0].strip()
        for suite in self.page.suites():
            self.assertIn(suite, SUITES)
            self.page.update(Sheet(suite), machine, is_whole=False)
        self.assertEqual([self.read(file) for file in (PAGE, CHART, README)], before)
        for job, suite, _ in HEADLINES:
            self.assertEqual(job in self.read(CHART), bool(self.page.sheet(suite).races), job)

    def test_a_suite_without_a_block_is_refused(self) -> None:
        with self.assertRaisesRegex(RunError, "no block named agree"):
            self.page.update(Sheet("agree"), "", is_whole=True)
