"""Results, and the targets that they are held to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benches.measure import Measurement
from benches.sheet import SAVED, Sheet, verdict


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


class Report:
    def __init__(self, suite: str, runs: int) -> None:
        self.sheet = Sheet(suite)
        self.runs = runs

    def add_race(self, result: Result, targets: Sequence[Target]) -> None:
        millrun = result.millrun
        verdicts = [verdict(target.text, target.is_met(millrun, result)) for target in targets] if millrun else []
        row = {"Case": result.case + (SAVED if result.peers_saved else "")}
        row["millrun"] = describe(millrun) if millrun else "no result"
        row |= {name: describe(peer) for name, peer in result.peers.items()}
        if result.ratio:
            row["Ratio"] = f"{max(result.ratio, 0.01):.2f}x"
        self.sheet.add(row | {"Runs": str(self.runs), "Target": "; ".join(verdicts)})

    def add_figure(self, name: str, value: str, target: str = "", met: bool = True) -> None:
        """Adds a measure that is not a race with the peers."""
        self.sheet.add({"Figure": name, "Measured": value, "Target": target and verdict(target, met)})


def describe(measurement: Measurement | None) -> str:
    if measurement is None:
        return "failed"
    seconds = measurement.seconds
    duration = f"{seconds * 1000:.3g} ms" if seconds < 0.1 else f"{seconds:.{3 if seconds < 1 else 2}f} s"
    return f"{duration}, {measurement.peak_mib:.0f} MiB"
