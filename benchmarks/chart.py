"""Draws docs/performance.svg from the tables in docs/performance.md."""

import math
import re
from html import escape
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).parents[1] / "docs"

_ROW = re.compile(
    r"^\| ([^|]+): (speed|rate|time) against ([^|]+?)(?:'s)? \| [^|]+ "
    r"\| ([\d.]+)× \| [≤≥] ([\d.]+)× \| (\w+)",
    re.MULTILINE,
)
# These rows hold Tensact against itself.
_OWN_BASELINES = ("the better forced form", "a session with no hooks")
_TICKS = (0.5, 1, 2, 5, 10, 20, 50)
_WIDTH, _LABELS, _TOP, _LINE = 940, 560, 56, 20
_COLOURS = {True: "#2a7ab9", False: "#d9662b"}


class Bar(NamedTuple):
    label: str
    speed: float
    target: float
    met: bool


def bars_in(page: str) -> list[Bar]:
    bars = []
    for work, measure, peer, value, target, verdict in _ROW.findall(page):
        if not peer.startswith(_OWN_BASELINES):
            power = -1 if measure == "time" else 1
            label = f"{work.replace('`', '')} / {peer}"
            bars.append(Bar(label, float(value) ** power, float(target) ** power, verdict == "met"))
    return bars


def _x(speed: float) -> float:
    share = math.log(max(speed, 0.4) / 0.4) / math.log(70 / 0.4)
    return round(_LABELS + share * (_WIDTH - _LABELS), 1)


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escape(words)}</text>'


def draw(bars: list[Bar]) -> str:
    bottom = _TOP + _LINE * len(bars)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + 8}" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        _text(12, 20, "Tensact's speed over each peer's. A mark is the target; orange missed it."),
    ]
    for tick in _TICKS:
        shade = "#888" if tick == 1 else "#e4e4e4"
        parts.append(f'<path d="M{_x(tick)} {_TOP - 4}V{bottom}" stroke="{shade}"/>')
        parts.append(_text(_x(tick), _TOP - 10, f"{tick}×", "middle"))
    for row, bar in enumerate(bars):
        y, end = _TOP + _LINE * row + _LINE / 2, _x(bar.speed)
        parts += [
            _text(_LABELS - 8, y + 4, bar.label, "end"),
            f'<path d="M{_x(1)} {y}H{end}" stroke="{_COLOURS[bar.met]}" stroke-width="12"/>',
            f'<path d="M{_x(bar.target)} {y - 8}v16" stroke="#222" stroke-width="2"/>',
            _text(max(end, _x(bar.target), _x(1)) + 6, y + 4, f"{bar.speed:.3g}×"),
        ]
    return "\n".join([*parts, "</svg>\n"])


def chart() -> str:
    return draw(bars_in((DOCS / "performance.md").read_text("utf-8")))


if __name__ == "__main__":
    (DOCS / "performance.svg").write_text(chart(), "utf-8")
