"""Lays out the chart of risk against error. `frontier.svg` draws it, since pygal cannot position labels."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Literal, NamedTuple

import numpy as np

from geography.arrays import Floats
from pipeline.reports.charts import Estimate

type Marker = Literal["frontier", "other", "dominated"]
type _Box = tuple[float, float, float, float]  # left, top, right and bottom

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 14, 12, 42
_CHARACTER_WIDTH, _LINE_HEIGHT, _MARKER_RADIUS = 7.6, 15, 9
_CLIPPING_COST = 4  # of a label's area outside the plot, relative to an overlap
_LINE_SAMPLES = 40  # per segment of the frontier, which labels avoid
_LABEL_OFFSETS = (0, -15, 15, -30, 30, -45, 45, -60, 60, -75, 75)  # vertical, in order of preference


class Point(NamedTuple):
    """An option with its `label`, its mean `error` and its `risk` in percent."""

    label: str
    error: float
    risk: Estimate
    marker: Marker
    is_recommended: bool


class PlacedPoint(NamedTuple):
    """A point in pixels, with the ends of its interval and the end of its label's baseline that is nearer to it."""

    point: Point
    x: float
    y: float
    y_low: float
    y_high: float
    label_x: float
    label_y: float
    has_leader: bool  # whether a line joins the marker to a label that is not beside it


@dataclass(frozen=True)
class FrontierChart:
    """The chart in pixels. `frontier.svg` reads the fields by name."""

    width: int
    height: int
    plot: _Box
    x_ticks: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]
    points: Sequence[PlacedPoint]
    limit_y: float | None


def lay_out_chart(points: Sequence[Point], max_risk: float | None, width: int, height: int) -> FrontierChart:
    """Position `points`, their labels without overlap where that is possible, and a line at `max_risk`."""
    plot = left, top, right, bottom = _LEFT, _TOP, width - _RIGHT, height - _BOTTOM
    x_values = _choose_ticks(1.05 * max(point.error for point in points), width // 80)
    y_values = _choose_ticks(min(1.05 * max(max_risk or 0, *(point.risk[2] for point in points)), 100), 5)

    def scale_x(error: float) -> float:
        return round(left + _MARKER_RADIUS + (right - left - _MARKER_RADIUS) * error / x_values[-1], 1)

    def scale_y(risk: float) -> float:
        return round(bottom - _MARKER_RADIUS - (bottom - top - _MARKER_RADIUS) * min(max(risk / y_values[-1], 0), 1), 1)

    centres = [(scale_x(point.error), scale_y(point.risk[0])) for point in points]
    occupied = [(x - _MARKER_RADIUS, y - _MARKER_RADIUS, x + _MARKER_RADIUS, y + _MARKER_RADIUS) for x, y in centres]
    line = sorted(centre for centre, point in zip(centres, points, strict=True) if point.marker == "frontier")
    samples = (sample for start, end in pairwise(line) for sample in np.linspace(start, end, _LINE_SAMPLES).tolist())
    occupied += [(x - 1, y - 1, x + 1, y + 1) for x, y in samples]
    limit_y = None if max_risk is None else scale_y(max_risk)
    occupied += [] if limit_y is None else [(left, limit_y - 0.5, right, limit_y + 0.5)]
    placed = []
    for point, (x, y) in zip(points, centres, strict=True):
        boxes = list(_iterate_label_boxes(x, y, _CHARACTER_WIDTH * len(point.label)))
        inside = _compute_overlaps(boxes, [(left, 0, width, bottom)])
        conflicts = _compute_overlaps(boxes, occupied) + _CLIPPING_COST * (inside.max() - inside)
        occupied.append(box := boxes[conflicts.round().argmin()])
        label_x, has_leader = box[0] if box[0] > x else box[2], abs(box[1] + _LINE_HEIGHT / 2 - y) > 1
        y_low, y_high = map(scale_y, point.risk[1:])
        placed.append(PlacedPoint(point, x, y, y_low, y_high, round(label_x, 1), round(box[3] - 3, 1), has_leader))
    x_ticks = [(scale_x(value), f"{value:,g}") for value in x_values]
    y_ticks = [(scale_y(value), f"{value:g}") for value in y_values]
    return FrontierChart(width, height, plot, x_ticks, y_ticks, placed, limit_y)


def _choose_ticks(maximum: float, max_intervals: int) -> list[float]:
    """Return round values from 0 to at least `maximum`."""
    maximum = maximum if maximum > 0 else 1
    power = 10 ** math.floor(math.log10(maximum / max_intervals))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power * max_intervals >= maximum)
    return [index * step for index in range(math.ceil(maximum / step) + 1)]


def _iterate_label_boxes(x: float, y: float, width: float) -> Iterator[_Box]:
    for offset, left in product(_LABEL_OFFSETS, (x + _MARKER_RADIUS + 3, x - _MARKER_RADIUS - 3 - width)):
        yield left, y + offset - _LINE_HEIGHT / 2, left + width, y + offset + _LINE_HEIGHT / 2


def _compute_overlaps(boxes: Sequence[_Box], others: Sequence[_Box]) -> Floats:
    """Return, for each of `boxes`, the total area of its intersections with `others`."""
    left, right = np.array(boxes)[:, None], np.array(others)[None]
    sides = np.minimum(left[..., 2:], right[..., 2:]) - np.maximum(left[..., :2], right[..., :2])
    overlaps: Floats = np.maximum(sides, 0).prod(axis=2).sum(axis=1)
    return overlaps
