"""How many counts of 1 and 2 least squares recovers, after every request that the default rules allow.

python -m benchmarks.request_attack [--attributes N] [--regions N]

The design favours the reader: a region has two or three towns, every attribute but one is binary, and two groupings of
`age` differ by one category. Each region is solved on its own. There is no swap. `before` is least squares on the
release alone, or for a cell of an answer, its published value.
"""

import argparse
import tempfile
from collections.abc import Iterator
from functools import reduce
from itertools import combinations, product
from pathlib import Path

import numpy as np
import polars as pl

import pipeline
from benchmarks.common import print_table

AGE_GROUPINGS = {"adult": {"no": ["0"], "yes": ["1", "2"]}, "voter": {"no": ["0", "1"], "yes": ["2"]}}
AGE_AXES = {"age": np.eye(3), "adult": np.array([[1, 0, 0], [0, 1, 1]]), "voter": np.array([[1, 1, 0], [0, 0, 1]])}
RELEASED = [("age",), ("x0", "x1", "x2")]
MAX_ATTRIBUTES, RIDGE = 4, 1e-6

type Axes = tuple[str, ...]
type Cells = dict[Axes, np.ndarray]  # [area, cell], with towns before regions, and NaN where an area is withheld


def generate_counts(attribute_count: int, town_count: int) -> np.ndarray:
    """Return [town, cell]. A town is tiny, or has one rare category, or one rare pair of them, or none of those."""
    rng, shape = np.random.default_rng(0), (3, *[2] * (attribute_count - 1))
    means = np.ones((town_count, *shape)) * rng.uniform(1000, 3000, (town_count, *[1] * len(shape))) / np.prod(shape)
    rare_cells = [np.s_[:], np.s_[1], np.s_[:, 0], np.s_[:, 0, 0], np.s_[:, 0, 0, 0], np.s_[:, :, :, 0]]
    for town, kind in zip(means, rng.integers(len(rare_cells) + 3, size=town_count), strict=True):
        if kind < len(rare_cells):
            town[rare_cells[kind]] *= 1.5 / town[rare_cells[kind]].sum()
    return rng.poisson(means).reshape(town_count, -1)


def create_config(directory: Path, names: list[str], counts: np.ndarray, regions: np.ndarray) -> dict[str, object]:
    towns = [f"t{index:04}" for index in range(len(regions))]
    pl.DataFrame({"region": [f"r{index:04}" for index in regions], "town": towns}).write_csv(directory / "areas.csv")
    shape = (len(towns), 3, *[2] * (len(names) - 1))
    town_indices, *categories = np.unravel_index(np.repeat(np.arange(counts.size), counts.ravel()), shape)
    keys = np.random.default_rng(1).random(counts.sum()).round(8)
    columns = {"town": np.array(towns)[town_indices], "key": keys, **dict(zip(names, categories, strict=True))}
    pl.DataFrame(columns).write_csv(directory / "persons.csv")
    step = {"method": "cellkey", "record_key": "key", "max_noise": 5, "variance": "2", "forbid_up_to": 1}
    return {
        "data": {"path": directory / "persons.csv"},
        "geography": {"path": directory / "areas.csv", "levels": ["region", "town"]},
        "attributes": {name: {"values": ["0", "1"]} for name in names}
        | {"age": {"values": ["0", "1", "2"], "groupings": AGE_GROUPINGS}},
        "tables": {"_".join(axes): {"query": " * ".join(axes), "margins": True} for axes in RELEASED},
        "protect": [step | {"on_demand": {}}],
    }


def iterate_queries(names: list[str]) -> Iterator[Axes]:
    """Yield the axes of every query of up to `MAX_ATTRIBUTES` attributes."""
    for size in range(MAX_ATTRIBUTES + 1):
        for subset in combinations(names, size):
            yield from product(*(AGE_AXES if name == "age" else [name] for name in subset))


def create_matrix(names: list[str], axes: Axes) -> np.ndarray:
    """Return [cell of `axes`, finest cell]."""
    age = next((AGE_AXES[name] for name in axes if name in AGE_AXES), np.ones((1, 3)))
    return reduce(np.kron, [np.eye(2) if name in axes else np.ones((1, 2)) for name in names[1:]], age)


def add_cells(cells: Cells, axes: Axes, values: np.ndarray) -> None:
    """Add the table `values` [area, *axes with margins] and each of its margins to `cells`."""
    for flags in product([False, True], repeat=len(axes)):
        kept = tuple(name for name, flag in zip(axes, flags, strict=True) if flag)
        margin = values[:, *(slice(-1) if flag else -1 for flag in flags)].reshape(len(values), -1)
        cells[kept] = np.fmax(cells.get(kept, margin), margin)


def get_shape(axes: Axes) -> list[int]:
    """Return the length of each of `axes`, with its margin."""
    return [4 if name == "age" else 3 for name in axes]


def read_values(frames: list[pl.DataFrame], axes: Axes) -> np.ndarray:
    """Return [area, *axes with margins] from `frames`, which list every cell of each area that is not withheld."""
    rows, shape = pl.concat(frames), get_shape(axes)
    is_withheld = rows["withheld"].to_numpy()
    return np.repeat(rows["count"].to_numpy(), np.where(is_withheld, np.prod(shape, dtype=int), 1)).reshape(-1, *shape)


def estimate_counts(cells: Cells, names: list[str], regions: np.ndarray) -> np.ndarray:
    """Return the least squares estimate [town, finest cell] from all of `cells`."""
    matrices = [create_matrix(names, axes) for axes in cells]
    size = matrices[0].shape[1]
    grams = np.array([(matrix.T @ matrix).ravel() for matrix in matrices])
    is_known = np.array([~np.isnan(values[:, 0]) for values in cells.values()], float).T
    targets = sum(np.nan_to_num(values) @ matrix for values, matrix in zip(cells.values(), matrices, strict=True))
    estimates = []
    for region in range(regions.max() + 1):
        towns, parent = np.flatnonzero(regions == region), len(regions) + region
        parent_gram, *town_grams = (is_known[[parent, *towns]] @ grams).reshape(-1, size, size)
        gram = np.tile(parent_gram, (len(towns), len(towns))) + RIDGE * np.eye(len(towns) * size)
        for index, town_gram in enumerate(town_grams):
            gram[index * size : (index + 1) * size, index * size : (index + 1) * size] += town_gram
        estimates.append(np.linalg.solve(gram, (targets[towns] + targets[parent]).ravel()).reshape(-1, size))
    return np.concatenate(estimates)


def summarise_errors(label: str, before: list[np.ndarray], after: list[np.ndarray]) -> dict[str, object]:
    row: dict[str, object] = {"counts of 1 and 2": label, "cells": sum(map(len, after))}
    for name, errors in {"before": np.concatenate(before), "after": np.concatenate(after)}.items():
        row |= {f"variance {name}": (errors**2).mean(), f"recovered {name} %": 100 * (abs(errors) < 0.5).mean()}
    return row


def read_release(release: Path, town_count: int, area_count: int) -> Iterator[tuple[Axes, np.ndarray]]:
    """Yield the axes of each table of `release`, and its values [area, *axes with margins]."""
    for axes in RELEASED:
        values = np.zeros((area_count, *get_shape(axes)))
        table = pipeline.Release.open(release).table("_".join(axes))
        for level, geocode, *labels, count in table.filter(pl.col("level") != "nation").rows():
            area = int(geocode[1:]) + (town_count if level == "region" else 0)
            values[area, *(-1 if label == "Total" else int(label) for label in labels)] = count
        yield axes, values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attributes", type=int, default=7)
    parser.add_argument("--regions", type=int, default=200)
    options = parser.parse_args()
    names = ["age", *(f"x{index}" for index in range(options.attributes - 1))]
    regions = np.repeat(np.arange(options.regions), 2 + np.arange(options.regions) % 2)
    counts, answered_shares, cells, released = generate_counts(len(names), len(regions)), [], {}, {}
    with tempfile.TemporaryDirectory() as directory:
        release = Path(directory) / "release"
        pipeline.run(create_config(Path(directory), names, counts, regions), release, seed=0, workers=1)
        for axes in iterate_queries(names):
            query, levels = " * ".join(axes) or "total", ("town", "region")
            frames = [pipeline.request_table(release, query, level=level, margins=True).rows for level in levels]
            add_cells(cells, axes, read_values(frames, axes))
            answered_shares.append(1 - frames[0]["withheld"].sum() / len(regions))
        for axes, values in read_release(release, len(regions), len(regions) + options.regions):
            add_cells(cells, axes, values)
            add_cells(released, axes, values)

    errors_after = estimate_counts(cells, names, regions) - counts
    errors_before = estimate_counts(released, names, regions) - counts
    errors: dict[str, tuple[list[np.ndarray], list[np.ndarray]]] = {}
    for axes, values in cells.items():
        matrix, towns = create_matrix(names, axes), values[: len(regions)]
        is_small = np.isin(true := counts @ matrix.T, (1, 2)) & ~np.isnan(towns)
        label = f"release, {len(axes)} attributes" if axes in released else "answers"
        before, after = errors.setdefault("release, age" if axes == ("age",) else label, ([], []))
        before.append((errors_before @ matrix.T if axes in released else towns - true)[is_small])
        after.append((errors_after @ matrix.T)[is_small])
    rows = [summarise_errors(label, *pair) for label, pair in sorted(errors.items()) if sum(map(len, pair[0]))]
    heading = f"{2 * len(answered_shares)} requests, answered for {np.mean(answered_shares):.0%} of the towns"
    print_table(heading, pl.DataFrame(rows))


if __name__ == "__main__":
    main()
