"""Synthetic tables of several shapes, for `benchmarks.suppression`."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

_NAMES = "abcdef"
_SUMS = {"magnitude": "amount", "p": 10}
_TOWNS_PER_REGION, _CATEGORIES_PER_GROUP = 8, 3


class Shape(NamedTuple):
    """Tables with margins, of attributes a, b, ... with `sizes` categories. `a_group` groups those of a.

    The frequency of a category is its rank to the power of `-skew`.
    """

    sizes: tuple[int, ...]
    town_count: int
    person_count: int
    queries: tuple[str, ...]
    levels: tuple[str, ...] = ("nation", "region", "town")
    settings: dict[str, Any] | None = None
    skew: float = 1.3


SHAPES = {
    "2 attributes, 3 levels": Shape((7, 3), 48, 9000, ("a * b",)),
    "linked tables with a grouping": Shape((9, 3, 4), 16, 6000, ("a * b", "a_group * c")),
    "a second geography": Shape((9,), 40, 4000, ("a",), ("nation", "region", "town", "square")),
    "4 attributes": Shape((3, 3, 4, 4), 5, 7000, ("a * b * c * d",), ("nation", "town")),
    "5 attributes": Shape((2, 3, 3, 3, 3), 3, 5000, ("a * b * c * d * e",), ("nation", "town")),
    "sums with holdings": Shape((7, 4), 16, 4000, ("a * b",), settings=_SUMS | {"holding": "firm"}),
    "sums of 4 separate attributes": Shape((5, 6, 7, 4), 6, 1200, tuple("abcd"), ("nation", "town"), _SUMS),
    "sums of 6 separate attributes": Shape((10,) * 6, 2, 900, tuple(_NAMES), ("nation", "town"), _SUMS, skew=0),
    "sparse sums": Shape((15, 12), 24, 9000, ("a * b",), ("nation", "town"), _SUMS | {"threshold": 1}),
}


def generate_shape(shape: Shape, directory: Path) -> dict[str, Any]:
    """Write the persons and areas of `shape` to `directory`, and return their config."""
    generator, size = np.random.default_rng([*shape.sizes, shape.town_count]), shape.person_count

    def draw_indices(weights: Any) -> Any:
        return generator.choice(len(weights), size, p=weights / weights.sum())

    sizes = dict(zip(_NAMES, shape.sizes, strict=False))
    towns, areas = draw_indices(generator.lognormal(0, 0.7, shape.town_count)), np.arange(shape.town_count)
    columns = {name: draw_indices(np.arange(1, count + 1) ** -shape.skew) for name, count in sizes.items()}
    columns |= {"town": towns, "square": (towns + generator.integers(2, size=size)) % shape.town_count // 3}
    columns |= {"amount": generator.lognormal(7, 1.3, size).astype(int), "firm": generator.integers(size, size=size)}
    directory.mkdir(parents=True)
    pl.DataFrame(columns).write_csv(directory / "persons.csv")
    pl.DataFrame({"town": areas, "region": areas // _TOWNS_PER_REGION}).write_csv(directory / "areas.csv")
    pl.DataFrame({"square": np.unique(areas // 3)}).write_csv(directory / "squares.csv")
    attributes: dict[str, Any] = {name: {"values": list(map(str, range(count)))} for name, count in sizes.items()}
    values, step = attributes["a"]["values"], _CATEGORIES_PER_GROUP
    attributes["a"]["groupings"] = {"a_group": {f"g{i}": values[i : i + step] for i in range(0, len(values), step)}}
    second = {"second": {"square": {"path": directory / "squares.csv"}}} if "square" in shape.levels else {}
    tables = [{"query": query, "margins": True, "levels": list(shape.levels)} for query in shape.queries]
    return {
        "data": {"path": directory / "persons.csv"},
        "geography": {"path": directory / "areas.csv", "levels": ["region", "town"]} | second,
        "attributes": attributes,
        "amounts": {"amount": {}} if shape.settings else {},
        "tables": {f"t{index}": table for index, table in enumerate(tables)},
        "protect": [{"method": "suppress", "group_disclosure": False} | (shape.settings or {})],
    }
