"""Where a chart's marks go, in percent of its plot, so that it stretches and its text does not."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

_MOST_POINTS = 120

Points = Sequence[tuple[float, float]]


class Axis(NamedTuple):
    low: float
    high: float
    ticks: Sequence[float]
    logarithmic: bool = False

    def at(self, value: float) -> float:
        scale = math.log if self.logarithmic else float
        share = (scale(value) - scale(self.low)) / ((scale(self.high) - scale(self.low)) or 1)
        return round(100 * min(1, max(0, share)), 2)


class Chart(NamedTuple):
    x: Axis
    y: Axis
    lines: Mapping[str, Points]  # by the name of their style


def round_axis(low: float, high: float, whole: bool = False) -> Axis:
    """The range widened to round numbers, with three to six ticks."""
    rough = max((high - low) or abs(high) or 1, 5 * whole) / 5
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(round(low / step, 9))
    last = max(math.ceil(round(high / step, 9)), first + 1)
    return Axis(first * step, last * step, [round(step * n, 12) for n in range(first, last + 1)])


def recall_chart(curves: Mapping[str, Sequence[float]], systems: Sequence[str]) -> Chart | None:
    depths = curves["k"]
    if len(depths) < 2:
        return None
    ticks = [k for k in depths if k in (1, 3, 10, 30, 100) and 1.5 * k < depths[-1]] + [depths[-1]]
    lines = {name: list(zip(depths, curves[name], strict=True)) for name in systems}
    top = max(value for name in systems for value in curves[name])
    return Chart(Axis(1, depths[-1], ticks, logarithmic=True), round_axis(0, top), lines)


def loss_charts(
    training: Sequence[Mapping[str, Any]], validation: Sequence[Mapping[str, Any]]
) -> dict[int, Chart]:
    """One for each phase, since their losses are on different scales."""
    charts = {}
    for phase in dict.fromkeys(row.get("phase", 0) for row in training):
        losses, held_out = (
            [
                (row["step"] + 1, row[key])
                for row in rows
                if row.get("phase", 0) == phase and math.isfinite(row[key])
            ]
            for rows, key in ((training, "loss"), (validation, "val_loss"))
        )
        if not losses:
            continue
        lines = {"steps": _averaged(losses, _MOST_POINTS), "trend": _averaged(losses, 12)}
        if held_out:
            lines["validation"] = _averaged(held_out, _MOST_POINTS)
        values = [value for points in lines.values() for _, value in points]
        first, last = losses[0][0], losses[-1][0]
        ticks = [tick for tick in round_axis(first, last, whole=True).ticks if first <= tick <= last]
        charts[phase] = Chart(
            Axis(first, last, ticks or [first]), round_axis(min(values), max(values)), lines
        )
    return charts


def _averaged(points: Points, count: int) -> Points:
    parts = np.array_split(np.array(points, float), min(count, len(points)))
    return [(float(x), float(y)) for x, y in (part.mean(0) for part in parts)]
