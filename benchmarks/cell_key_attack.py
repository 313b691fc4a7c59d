"""How many counts of 1 and 2 a reader recovers from cell key tables, from one cell alone and from all together.

python -m benchmarks.cell_key_attack [DESIGN ...] [--noise MAX_NOISE VARIANCE FORBID_UP_TO]

The reader knows the perturbation table, and how often each true count occurs among the cells of each kind. All cells
together are combined by expectation propagation over the sums that must hold, which uses non-negativity, the bound on
the noise, and that an empty cell gets none. A count is certain if those sums and bounds leave it one value. There is no
swap, so the figures are those of the cell key method alone.
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

import pipeline
from benchmarks.common import SHARED, print_table, read_config
from pipeline.metrics.ground_truth import GroundTruth
from pipeline.model.views import View
from pipeline.release.inputs import ReleaseInputs
from pipeline.release.reader import ReleaseReader

DESIGNS = ["cellkey", "eu_census", "golden"]
SWEEPS, DAMPING, MAX_PRIOR_COUNT, MIN_VARIANCE = 25, 0.5, 12, 1e-3
REPLICATES = {"cellkey": 8, "eu_census": 1, "golden": 2}


class Cells(NamedTuple):
    """The distinct cells, with their `kinds`. Sum `sums[e]` has the term `signs[e] * cell[members[e]]`."""

    true: np.ndarray
    published: np.ndarray
    kinds: np.ndarray
    sums: np.ndarray
    members: np.ndarray
    signs: np.ndarray


def create_config(name: str, directory: Path) -> dict[str, Any]:
    """Return the design `name` without record steps, second geographies and tables of households."""
    if name == "golden":
        config = read_config(SHARED / "cases/cellkey.toml", ptable=None, max_noise=3, variance="1.5")
    else:
        pipeline.init(directory / name, preset=name)
        config = read_config(directory / name / "config.toml", {"second": {}, "titles": {}}, on_demand=None)
    tables = {key: {"query": item} if isinstance(item, str) else item for key, item in config["tables"].items()}
    tables = {key: item for key, item in tables.items() if "unit" not in item and item.get("levels") != ["grid"]}
    step = {key: value for key, value in config["protect"][-1].items() if key != "record_key"}
    step |= {"min_residual_variance": 0, "max_proof_rate": 1}
    return config | {"tables": tables, "output": {}, "protect": [step]}


def list_groups(layer: np.ndarray) -> list[frozenset[int]]:
    return [frozenset(np.flatnonzero(layer == group).tolist()) for group in np.unique(layer[layer >= 0])]


def read_cells(inputs: ReleaseInputs, release: Path) -> Cells:
    """Identify each cell by its set of leaves and its set of categories of each attribute, and find the sums."""
    design = (reader := ReleaseReader.from_directory(release)).design
    truth = GroundTruth(design, inputs.read_dataset(None).persons)
    totals = [frozenset(range(len(attribute.values))) for attribute in design.schema.attributes]
    cells, partitions = {}, [set() for _ in range(len(totals) + 1)]
    for table in design.tables:
        view, axes = View.from_table(table), [axis.attribute for axis in table.query.axes]
        groups = [[list_groups(layer) for layer in view.layers[attribute]] for attribute in axes]
        for attribute, layers in zip(axes, groups, strict=True):
            partitions[attribute].update(map(frozenset, layers))
        labels = [[(depth, group) for depth, layer in enumerate(layers) for group in layer] for layers in groups]
        for level in table.levels:
            partitions[-1].add(frozenset(areas := list_groups(level.map_leaves_to_areas())))
            counts = truth.compute_table_counts(table)[level], reader.read_measures(table)[0][level]
            for (area, *entries), *values in zip(
                product(areas, *labels), *(item.to_dense().flat for item in counts), strict=True
            ):
                sets = dict(zip(axes, (group for _, group in entries), strict=True))
                key = (*(sets.get(index, total) for index, total in enumerate(totals)), area)
                cells.setdefault(key, (*values, hash((level.name, *axes, *map(len, key[:-1])))))
    indices, terms, splits = {key: index for index, key in enumerate(cells)}, [], {}
    for (key, index), dimension in product(indices.items(), range(len(partitions))):
        if (dimension, whole := key[dimension]) not in splits:
            candidates = {frozenset(group for group in layer if group < whole) for layer in partitions[dimension]}
            # A split into finer groups follows from one into coarser groups, and would count their evidence twice.
            found = {split for split in candidates if split}
            found = [split | {frozenset([item]) for item in whole - frozenset().union(*split)} for split in found]
            splits[dimension, whole] = sorted(set(found), key=len)
        for split in splits[dimension, whole]:
            addends = [indices.get((*key[:dimension], group, *key[dimension + 1 :])) for group in split]
            if None not in addends:
                sum_index = terms[-1][0] + 1 if terms else 0
                terms += [(sum_index, index, -1), *((sum_index, addend, 1) for addend in addends)]
                break
    true, published, kinds = np.array(list(cells.values())).T
    return Cells(true, published, np.unique(kinds, return_inverse=True)[1], *np.array(terms).T)


def compute_own_evidence(cells: Cells, ptable: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the candidates [cell, candidate] for each true count, and their weights from the published cell alone."""
    max_noise, last_row = ptable["v"].abs().max(), ptable["i"].max()
    probabilities = np.zeros((last_row + 1, 2 * max_noise + 1))
    probabilities[ptable["i"], ptable["v"] + max_noise] = ptable["p"]
    candidates = cells.published[:, None] - np.arange(-max_noise, max_noise + 1)
    likelihoods = probabilities[candidates.clip(0, last_row), np.arange(2 * max_noise + 1)] * (candidates >= 0)
    frequencies = np.full((cells.kinds.max() + 1, MAX_PRIOR_COUNT + 1), 1.0)
    np.add.at(frequencies, (cells.kinds[cells.true <= MAX_PRIOR_COUNT], cells.true[cells.true <= MAX_PRIOR_COUNT]), 1)
    return candidates, likelihoods * frequencies[cells.kinds[:, None], candidates.clip(0, MAX_PRIOR_COUNT)]


def propagate_expectations(cells: Cells, candidates: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the log posterior of `candidates`. Each sum sends each of its terms a Gaussian message."""
    values, (sums, members, signs) = candidates[cells.members], cells[3:]
    with np.errstate(divide="ignore"):
        posterior = own = np.log(weights)
    messages = np.zeros(values.shape)
    for _ in range(SWEEPS):
        cavity = posterior[members] - messages
        cavity = np.exp(cavity - cavity.max(axis=1, keepdims=True))
        means = (cavity * values).sum(axis=1) / cavity.sum(axis=1)
        variances = (cavity * (values - means[:, None]) ** 2).sum(axis=1) / cavity.sum(axis=1) + MIN_VARIANCE
        rest_means = means - signs * np.bincount(sums, signs * means)[sums]
        rest_variances = np.bincount(sums, variances)[sums] - variances + 0.1
        messages += DAMPING * (-((values - rest_means[:, None]) ** 2) / (2 * rest_variances[:, None]) - messages)
        posterior = own + np.stack([np.bincount(members, column, len(own)) for column in messages.T], axis=1)
    return posterior


def propagate_bounds(cells: Cells, candidates: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return whether the sums and the bounds on the noise leave each cell one value."""
    sums, members, signs = cells[3:]
    lower = np.where(weights > 0, candidates, candidates.max()).min(axis=1)
    upper, previous_width = np.where(weights > 0, candidates, 0).max(axis=1), -1
    while previous_width != (previous_width := (upper - lower).sum()):
        ends = np.sort([signs * lower[members], signs * upper[members]], axis=0)
        rests = np.sort([signs * (end - np.bincount(sums, end)[sums]).astype(np.int64) for end in ends], axis=0)
        np.maximum.at(lower, members, rests[0])
        np.minimum.at(upper, members, rests[1])
    assert ((lower <= cells.true) & (cells.true <= upper)).all()
    return lower == upper


def measure_design(name: str, noise: dict[str, object], directory: Path) -> dict[str, object]:
    config, outcomes = create_config(name, directory), []
    config["protect"][0] |= noise
    inputs = ReleaseInputs.from_config(config, None)
    step = inputs.steps.table_step
    for seed in range(REPLICATES[name]):
        cells = read_cells(inputs, pipeline.run(config, directory / f"{name}{seed}", seed=seed, workers=1).public)
        candidates, weights = compute_own_evidence(cells, step.table.to_frame())
        scores = weights, propagate_expectations(cells, candidates, weights)
        guesses = [np.take_along_axis(candidates, score.argmax(axis=1)[:, None], 1)[:, 0] for score in scores]
        outcomes.append([cells.true, cells.published, *guesses, propagate_bounds(cells, candidates, weights)])
    true, published, alone, together, is_certain = np.concatenate(outcomes, axis=1)
    is_small = np.isin(true, (1, 2))
    row = {
        "design": name,
        **{key: str(config["protect"][0].get(key, 0)) for key in ("max_noise", "variance", "forbid_up_to")},
    }
    row["residual variance"] = min(item["residual variance"] for item in step.get_plan_sections()[-1].rows)
    row["estimated certain %"] = 100 * max(item["proof rate"] for item in step.get_plan_sections()[-1].rows)
    row |= {"counts of 1 and 2": int(is_small.sum()), "unchanged %": 100 * (published == true)[is_small].mean()}
    for label, guess in {"alone": alone, "together": together}.items():
        row[f"recovered {label} %"] = 100 * (guess == true)[is_small].mean()
        row[f"right {label} %"] = 100 * (guess == true)[np.isin(guess, (1, 2))].mean()
    return row | {"certain": str(is_certain[is_small].sum())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*", choices=DESIGNS)
    parser.add_argument("--noise", nargs=3, action="append", help="in place of the design's own; repeatable")
    options = parser.parse_args()
    settings = [
        {"max_noise": int(max_noise), "variance": variance, "forbid_up_to": int(forbid_up_to)}
        for max_noise, variance, forbid_up_to in options.noise or ()
    ]
    rows = []
    for name, noise in product(options.designs or DESIGNS[: 2 + SHARED.exists()], settings or [{}]):
        with tempfile.TemporaryDirectory() as directory:
            rows.append(measure_design(name, noise, Path(directory)))
    print_table("True counts of 1 and 2. `right` is the share of the guesses of 1 or 2", pl.DataFrame(rows))


if __name__ == "__main__":
    main()
