"""Projects boundaries to an integer grid, and encodes them as SVG path data of bounded size."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from geography.arrays import Floats, Ints
from pipeline.readers.boundaries import Boundaries

_GRID_SIZES = (1600, 800, 400)  # of the longer side
_SHAPE_BYTES = 60  # of the markup of a shape, without its path data and its name
_MAX_SQUARES = 64  # along the longer side
_SQUARE_BYTES = 24
_LABEL_DISTANCE = 0.07  # as a share of the longer side


@dataclass(frozen=True, eq=False)
class MapGeometry:
    """Shapes in a `width` by `height` image, each either one area or, if `is_gridded`, a square with several.

    Attributes:
        paths: The path data of each shape.
        shape_of_area: The shape of each area, or -1 if it has no polygon.
        centres: The position of each area, [area, 2].
    """

    width: int
    height: int
    paths: pl.Series
    shape_of_area: Ints
    centres: Floats
    is_gridded: bool


def create_map_geometry(boundaries: Boundaries, name_bytes: Ints, max_bytes: int) -> MapGeometry:
    """Return the finest outlines that fit in `max_bytes` with the `name_bytes` of each area, or else squares."""
    points, area_count = _project_vertices(boundaries.vertices), len(name_bytes)
    vertex_areas = boundaries.vertex_areas
    vertex_counts = np.bincount(vertex_areas, minlength=area_count)
    centres = np.column_stack([np.bincount(vertex_areas, axis, area_count) for axis in points.T])
    centres, has_polygon = centres / np.maximum(vertex_counts, 1)[:, None], vertex_counts > 0
    available_bytes = max_bytes - (name_bytes[has_polygon] + _SHAPE_BYTES).sum()
    for size in _GRID_SIZES if available_bytes > 0 else ():
        paths = _encode_rings(np.rint(points * size).astype(np.int64), boundaries)
        if paths.str.len_bytes().sum() <= available_bytes:
            width, height = np.ceil(points.max(axis=0) * size).astype(int).tolist()
            return MapGeometry(
                width, height, paths, np.where(has_polygon, np.cumsum(has_polygon) - 1, -1), centres * size, False
            )
    size = max(1, min(_MAX_SQUARES, int((max_bytes / _SQUARE_BYTES) ** 0.5)))
    columns, rows = np.minimum(centres[has_polygon] * size, size - 1).astype(np.int64).T
    shape_of_area, side = np.full(area_count, -1), _GRID_SIZES[0] // size
    keys, shape_of_area[has_polygon] = np.unique(rows * size + columns, return_inverse=True)
    paths = pl.Series([f"M{key % size * side} {key // size * side}h{side}v{side}h-{side}z" for key in keys.tolist()])
    width, height = (np.ceil(points.max(axis=0) * size).astype(int) * side).tolist()
    return MapGeometry(width, height, paths, shape_of_area, centres * size * side, True)


def position_labels(geometry: MapGeometry, areas: Sequence[int]) -> list[list[float]]:
    """Return a position near the centre of each of `areas`, as far as possible from other centres and labels."""
    angles, occupied = np.linspace(0, 2 * np.pi, 12, endpoint=False) - np.pi / 6, geometry.centres[areas]
    offsets = _LABEL_DISTANCE * max(geometry.width, geometry.height) * np.column_stack([np.cos(angles), np.sin(angles)])
    for centre in geometry.centres[areas]:
        candidates = np.clip(centre + offsets, 0, [geometry.width, geometry.height])
        distances = np.linalg.norm(candidates[:, None] - occupied, axis=2).min(axis=1)
        occupied = np.vstack([occupied, candidates[distances.round().argmax()]])
    return list(occupied[len(areas) :].round().tolist())


def _project_vertices(vertices: Floats) -> Floats:
    """Return image coordinates from 0 to 1. Degrees get an equirectangular projection about their mean latitude."""
    x, y = vertices.T
    if np.abs(x).max() <= 360 and np.abs(y).max() <= 90:
        x = min(x, x % 360, key=np.ptp)  # areas on both sides of the antimeridian stay together
        x = x * np.cos(np.radians((y.min() + y.max()) / 2))
    points: Floats = np.column_stack([x - x.min(), y.max() - y])
    return points / (points.max() or 1)


def _encode_rings(points: Ints, boundaries: Boundaries) -> pl.Series:
    """Return the path data of each area that has a polygon, in index order, without repeated points."""
    steps, is_first = np.diff(points, axis=0, prepend=0), np.zeros(len(points) + 1, bool)
    is_first[boundaries.ring_starts] = True
    is_first = is_first[:-1]
    x, y = np.where(is_first[:, None], points, steps).T
    vertices = pl.DataFrame({"area": boundaries.vertex_areas, "x": x, "y": y, "is_first": is_first})
    command = pl.when("is_first").then(pl.format("M{} {}l0 0", "x", "y")).otherwise(pl.format(" {} {}", "x", "y"))
    commands = vertices.filter(is_first | steps.any(axis=1)).select("area", path=command)
    paths = commands.group_by("area").agg(pl.col("path").str.join("")).sort("area")["path"]
    return paths.str.replace_all(" -", "-", literal=True)
