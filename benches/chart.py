"""The README's bar chart. It has no background, and its colours stand out from both white and black."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

WIDTH, LABELS, MARGIN, ROW, TOP = 760, 330, 50, 40, 34
INK, BAR, LOSS = "#768390", "#2f81f7", "#db6d28"
TICKS = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000]
TITLE = "Times as fast as the fastest peer (log scale)"


@dataclass(frozen=True)
class Bar:
    job: str
    peers: str
    ratio: float

    @property
    def figure(self) -> str:
        return f"{self.ratio:.{1 if self.ratio < 9.95 else 0}f}x"


def svg(bars: Sequence[Bar]) -> str:
    """Bars start at 1x, so a loss points left."""
    ratios = [1, 2, *(bar.ratio for bar in bars)]
    low, high = min(ratios), max(ratios)
    bottom = TOP + ROW * len(bars)

    def x(ratio: float) -> float:
        return round(LABELS + (WIDTH - LABELS - MARGIN) * math.log(ratio / low) / math.log(high / low), 1)

    def text(left: float, top: float, words: str, attributes: str) -> str:
        return f'<text x="{left:g}" y="{top:g}" {attributes}>{escape(words)}</text>'

    shapes = [f"<title>{TITLE}</title>", text(LABELS, 18, TITLE, 'font-size="13"')]
    for tick in (tick for tick in TICKS if low <= tick <= high):
        shapes.append(f'<path d="M{x(tick)} {TOP}V{bottom}" stroke="{INK}" opacity="{1 if tick == 1 else 0.2}"/>')
        shapes.append(text(x(tick), bottom + 16, f"{tick:g}x", 'font-size="12" text-anchor="middle"'))
    for index, bar in enumerate(bars):
        top, (left, right) = TOP + ROW * index, sorted([x(1), x(bar.ratio)])
        colour = BAR if bar.ratio >= 1 else LOSS
        shapes += [
            text(LABELS - 12, top + 18, bar.job, 'font-weight="600" text-anchor="end"'),
            text(LABELS - 12, top + 33, bar.peers, 'font-size="12" text-anchor="end"'),
            f'<rect x="{left}" y="{top + 10}" width="{right - left:.1f}" height="20" rx="2" fill="{colour}"/>',
            text(right + 6, top + 25, bar.figure, f'font-weight="600" fill="{colour}"'),
        ]
    size = f'width="{WIDTH}" height="{bottom + 24}" viewBox="0 0 {WIDTH} {bottom + 24}"'
    style = f'font-family="system-ui, sans-serif" font-size="14" fill="{INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {style}>', *shapes, "</svg>\n"])
