"""Adjacency of areas, from boundaries in which neighbouring polygons have common vertices."""

import numpy as np
import polars as pl

from geography import Level
from geography.arrays import Ints
from pipeline.errors import InputError
from pipeline.readers.boundaries import Boundaries


def find_adjacent_areas(boundaries: Boundaries, level: Level) -> Ints:
    """Return the sorted pairs of areas of `level` whose polygons have two or more common vertices: [pair, 2].

    Raises:
        InputError: If `level` has several areas, and no such pair.
    """
    x, y = boundaries.vertices.T
    vertices = pl.DataFrame({"x": x, "y": y, "area": boundaries.vertex_areas}).unique()
    shared = vertices.join(vertices, ["x", "y"]).filter(pl.col("area") < pl.col("area_right"))
    pairs = shared.group_by("area", "area_right").len().filter(pl.col("len") > 1).drop("len").sort(pl.all())
    if pairs.is_empty() and len(level) > 1:
        raise InputError("no two polygons have an edge in common. Use boundaries with shared vertices")
    return np.ascontiguousarray(pairs.to_numpy(), np.int64).reshape(-1, 2)
