"""A suite's results as Markdown tables, which can be read back, so that the page is their only store."""

import re
import statistics
from dataclasses import dataclass, field
from typing import Self

Row = dict[str, str]

SAVED = " †"
LAST_COLUMNS = ["Ratio", "Runs", "Target"]


@dataclass(frozen=True)
class Mean:
    name: str
    cases: str
    target: float | None = None


MEANS = {
    "groupby": [Mean("from Parquet", r"parquet q\d+", 2), Mean("from CSV", r"csv q\d+", 2)],
    "wide": [Mean("above", ".*")],
}


@dataclass(frozen=True)
class Sheet:
    suite: str
    races: dict[str, Row] = field(default_factory=dict)
    figures: dict[str, Row] = field(default_factory=dict)

    @classmethod
    def parse(cls, suite: str, markdown: str) -> Self:
        sheet = cls(suite)
        for lines in re.findall(r"(?:^\|.*\n)+", markdown + "\n", re.MULTILINE):
            header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines.splitlines())
            for cells in rows:
                sheet.add({name: cell for name, cell in zip(header, cells, strict=True) if cell})
        return sheet

    def add(self, row: Row) -> None:
        """Takes the place of the row with the same name, if there is one."""
        if "Case" in row:
            self.races[row["Case"].removesuffix(SAVED)] = row
        else:
            self.figures[row["Figure"]] = row

    def rows(self) -> list[Row]:
        return [*self.races.values(), *self.figures.values()]

    def matching(self, cases: str) -> list[Row]:
        return [row for name, row in self.races.items() if re.fullmatch(cases, name) and "Ratio" in row]

    def markdown(self, *, aligned: bool = False) -> str:
        """Aligned columns suit a terminal; without them, a changed row changes no other line."""
        blocks = [table(list(rows.values()), aligned=aligned) for rows in (self.races, self.figures) if rows]
        if any(row["Case"].endswith(SAVED) for row in self.races.values()):
            blocks.append("† The peers' times and answers were saved by an earlier run.")
        for mean in MEANS.get(self.suite, []):
            if len(rows := self.matching(mean.cases)) > 1:
                ratio = mean_ratio(rows)
                target = f" ({verdict(f'{mean.target:g}x', ratio >= mean.target)})" if mean.target else ""
                blocks.append(f"The geometric mean of the {len(rows)} ratios {mean.name} is **{ratio:.2f}x**{target}.")
        return "\n\n".join(blocks)


def mean_ratio(rows: list[Row]) -> float:
    return statistics.geometric_mean(float(row["Ratio"].removesuffix("x")) for row in rows)


def peers_of(rows: list[Row]) -> list[str]:
    return [name for name in columns(rows)[2:] if name not in LAST_COLUMNS]


def columns(rows: list[Row]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name, cell in row.items() if cell)
    return [name for name in names if name not in LAST_COLUMNS] + [name for name in LAST_COLUMNS if name in names]


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def table(rows: list[Row], *, aligned: bool = False) -> str:
    header = columns(rows)
    lines = [header, *([row.get(name, "") for name in header] for row in rows)]
    widths = [max(map(len, column)) if aligned else 0 for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * max(3, width) for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
