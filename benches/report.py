"""Results, the targets that they are held to, and their Markdown."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from benches.measure import Measurement


@dataclass(frozen=True)
class Result:
    case: str
    millrun: Measurement | None
    peers: dict[str, Measurement | None]
    """None for a peer that failed."""
    peers_saved: bool

    @property
    def ratio(self) -> float | None:
        """How many times as fast as the fastest peer millrun is."""
        times = [peer.seconds for peer in self.peers.values() if peer]
        return min(times) / self.millrun.seconds if times and self.millrun else None


@dataclass(frozen=True)
class Target:
    text: str
    is_met: Callable[[Measurement, Result], bool]


def speedup(times: float) -> Target:
    return Target(f"{times:g}x", lambda _, result: (result.ratio or 0) >= times)


def time_under(milliseconds: float) -> Target:
    return Target(f"under {milliseconds:g} ms", lambda millrun, _: millrun.seconds * 1000 < milliseconds)


def peak_under(mib: float) -> Target:
    return Target(f"under {mib:g} MiB", lambda millrun, _: millrun.peak_mib < mib)


def peak_within(peer: str) -> Target:
    def is_met(millrun: Measurement, result: Result) -> bool:
        other = result.peers.get(peer)
        return other is not None and millrun.peak_mib <= other.peak_mib

    return Target(f"{peer}'s memory", is_met)


@dataclass
class Report:
    title: str
    rows: list[tuple[Result, Sequence[Target]]] = field(default_factory=list)
    figures: list[list[str]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.rows or self.figures)

    def add_figure(self, name: str, value: str, target: str, met: bool) -> None:
        """Adds a measure that is not a race with the peers."""
        self.figures.append([name, value, verdict(target, met)])

    def markdown(self) -> str:
        blocks = [f"## {self.title}"]
        if self.rows:
            peers = list(dict.fromkeys(name for result, _ in self.rows for name in result.peers))
            header = ["Case", "millrun", *peers, "Ratio", "Target"]
            blocks.append(table([header, *(cells(result, targets, peers) for result, targets in self.rows)]))
            blocks.append("Best time, peak resident memory. The ratio is the fastest peer's time over millrun's.")
        if any(result.peers_saved for result, _ in self.rows):
            blocks.append("† The peers' times and answers were saved by an earlier run.")
        if self.figures:
            blocks.append(table([["Figure", "Measured", "Target"], *self.figures]))
        return "\n\n".join(blocks) + "\n"


def cells(result: Result, targets: Sequence[Target], peers: list[str]) -> list[str]:
    millrun = result.millrun
    return [
        result.case + (" †" if result.peers_saved else ""),
        describe(millrun) if millrun else "no result",
        *(describe(result.peers[name]) if name in result.peers else "" for name in peers),
        f"{result.ratio:.2f}x" if result.ratio else "",
        "; ".join(verdict(target.text, target.is_met(millrun, result)) for target in targets) if millrun else "",
    ]


def describe(measurement: Measurement | None) -> str:
    if measurement is None:
        return "failed"
    seconds = measurement.seconds
    duration = f"{seconds * 1000:.3g} ms" if seconds < 0.1 else f"{seconds:.{3 if seconds < 1 else 2}f} s"
    return f"{duration}, {measurement.peak_mib:.0f} MiB"


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
