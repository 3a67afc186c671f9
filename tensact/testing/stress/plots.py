"""Charts over time as inline SVG. They share one time axis, and take their colours from CSS."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple, TypeAlias

Points: TypeAlias = Sequence[tuple[float, float | None]]

# A time is centred on its tick, so RIGHT holds half of the longest: "10,000,000 s".
WIDTH, LEFT, RIGHT, TOP, AXIS_HEIGHT = 960, 136, 48, 10, 28
PLOT_HEIGHT, ROW_HEIGHT = 170, 18
COLOURS = 4


class Mark(NamedTuple):
    """A vertical line across every chart. `style` is its CSS class."""

    at: float
    style: str
    title: str


class Charts:
    def __init__(self, seconds: float, marks: Sequence[Mark]) -> None:
        self._seconds = max(seconds, 0.001)
        self._marks = marks

    def lines(self, title: str, series: Mapping[str, Points], *, log: bool = False) -> str:
        """A value of None is a gap in its line."""
        values = [value for points in series.values() for _, value in points if value is not None]
        if not values:
            return f"<h2>{escape(title)}</h2><p class=quiet>Nothing was measured.</p>"
        ticks = _decades(min(values), max(values)) if log else _even_ticks(max(values) or 1, 4)
        scale: Callable[[float], float] = math.log if log else float
        low, span = scale(ticks[0]), scale(ticks[-1]) - scale(ticks[0])

        def y(value: float) -> float:
            return round(TOP + PLOT_HEIGHT * (1 - (scale(value) - low) / span), 1)

        rows = "".join(_row(y(tick), f"{tick:,.10g}") for tick in ticks)
        paths = keys = ""
        for number, (name, points) in enumerate(series.items()):
            colour = f"c{number % COLOURS}"
            paths += f'<path class="line {colour}" d="{"".join(self._path(points, y))}"/>'
            keys += _key(colour, name) if len(series) > 1 else ""
        return self._figure(title, keys, PLOT_HEIGHT, rows, paths)

    def dots(self, title: str, events: Mapping[str, Sequence[float]]) -> str:
        """A row of dots for each kind of event."""
        rows = dots = ""
        for number, (name, times) in enumerate(events.items()):
            y = TOP + ROW_HEIGHT * (number + 0.5)
            rows += _row(y, name)
            dots += "".join(f'<circle cx="{self._x(at)}" cy="{y}" r="3"/>' for at in times)
        return self._figure(title, "", ROW_HEIGHT * len(events), rows, dots)

    def _x(self, at: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * min(1, at / self._seconds), 1)

    def _path(self, points: Points, y: Callable[[float], float]) -> Iterator[str]:
        is_drawing = False
        for at, value in points:
            if value is not None:
                place = f"{self._x(at)} {y(value)}"
                yield f"L{place}" if is_drawing else f"M{place}h0"  # A lone point shows as a dot.
            is_drawing = value is not None

    def _figure(self, title: str, keys: str, height: float, rows: str, data: str) -> str:
        bottom = TOP + height
        times = "".join(
            f'<text x="{self._x(at)}" y="{bottom + 20}" text-anchor="middle">{at:,.10g} s</text>'
            for at in _even_ticks(self._seconds, 8)
            if at <= self._seconds
        )
        marks = "".join(
            f'<path class="{mark.style}" d="M{self._x(mark.at)} {TOP}V{bottom}">'
            f"<title>{escape(mark.title)}</title></path>"
            for mark in self._marks
        )
        return (
            f"<h2>{escape(title)}{keys}</h2><div class=chart>"
            f'<svg viewBox="0 0 {WIDTH} {bottom + AXIS_HEIGHT}" role="img" '
            f'aria-label="{escape(title)}">{rows}{marks}{times}{data}</svg></div>'
        )


def _key(style: str, name: str) -> str:
    return f'<span class="key {style}">{escape(name)}</span>'


def _row(y: float, label: str) -> str:
    return (
        f'<path class="grid" d="M{LEFT} {y}H{WIDTH - RIGHT}"/>'
        f'<text x="{LEFT - 8}" y="{y + 4}" text-anchor="end">{escape(label)}</text>'
    )


def _even_ticks(high: float, most: int) -> list[float]:
    """Round numbers from 0 to `high` or just beyond."""
    unit = 10.0 ** math.floor(math.log10(high / most))
    tick = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * most >= high)
    return [tick * number for number in range(math.ceil(high / tick) + 1)]


def _decades(low: float, high: float) -> list[float]:
    first = math.floor(math.log10(low))
    return [10.0**power for power in range(first, max(first + 1, math.ceil(math.log10(high))) + 1)]
