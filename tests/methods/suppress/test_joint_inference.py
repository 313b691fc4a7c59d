"""Separate tables with sums, against a contributor who solves an integer program over counts and sums together."""

import numpy as np
import polars as pl
import pytest
from scipy.optimize import Bounds, LinearConstraint, milp

import pipeline
from pipeline.methods.suppress import alternative_sums, problem

THRESHOLD = 3


def run_suppression(directory, categories, amounts, shape):
    """Return the release of one table per column of `categories`, which has shape [person, attribute]."""
    names = list("xyz"[: len(shape)])
    persons = pl.DataFrame(categories, names, orient="row").with_columns(town=pl.lit("a"), amount=amounts)
    config = {
        "geography": {"levels": ["town"]},
        "attributes": {name: {"values": list(range(size))} for name, size in zip(names, shape, strict=True)},
        "tables": {name: {"query": name, "margins": True, "levels": ["town"]} for name in names},
        "protect": [{"method": "suppress", "magnitude": "amount", "threshold": THRESHOLD}],
    }
    return pipeline.run(config, directory, data=persons, geography=pl.DataFrame({"town": ["a"]}), seed=0, workers=1)


def build_constraints(release, shape, max_sum):
    """Return the constraints of `release` on the variables: the count of each base cell, then its sum."""
    identity = np.eye(np.prod(shape))
    constraints = [LinearConstraint(np.hstack([max_sum * identity, -identity]), 0)]
    for name, categories, size in zip("xyz", np.indices(shape).reshape(len(shape), -1), shape, strict=False):
        rows = {label: values for label, *values in release.table(name).select(name, "count", "sum").rows()}
        masks = {str(index): categories == index for index in range(size)} | {"Total": categories >= 0}
        for label, mask in masks.items():
            if None not in (values := rows.get(label, [0, 0])):
                constraints.append(LinearConstraint(np.kron(np.eye(2), mask), values, values))
    return constraints


def iterate_disclosures(release, categories, amounts, shape):
    """Yield each small base cell with a person of another base cell who can bound its count below `THRESHOLD`."""
    size, max_sum, bases = np.prod(shape), amounts.sum(), np.ravel_multi_index(categories.T, shape)
    constraints, counts = build_constraints(release, shape, max_sum), np.bincount(bases, minlength=size)
    for target in np.flatnonzero((counts > 0) & (counts < THRESHOLD)):
        is_pending = bases != target
        while is_pending.any():
            person = is_pending.argmax()
            base, amount, is_pending[person] = bases[person], amounts[person], False
            lower, upper = np.zeros(2 * size), np.full(2 * size, max_sum)
            lower[[target, base, size + base]] = THRESHOLD, min(counts[base], 2), amount
            if counts[base] == 1:
                upper[[base, size + base]] = 1, amount
            result = milp(np.zeros(2 * size), constraints=constraints, integrality=1, bounds=Bounds(lower, upper))
            if not result.success:
                yield target, person
                break
            new_counts, new_sums = np.rint(result.x).reshape(2, -1)[:, bases]
            is_exact = (new_counts == 1) & (new_sums == amounts)
            is_pending &= ~np.where(counts[bases] == 1, is_exact, (new_counts > 1) & (new_sums >= amounts))


@pytest.mark.parametrize(("seed", "has_alternative_sums"), [(4, True), (10, True), (10, False)])
def test_no_contributor_bounds_a_small_count_with_the_published_sums(tmp_path, monkeypatch, seed, has_alternative_sums):
    """Without `restrict_counts_to_sums`, both seeds give a disclosure."""
    random, shape, results = np.random.default_rng(seed), (3, 3), []
    categories, amounts = random.integers(shape, size=(24, 2)), random.lognormal(3, 1, 24).astype(int)

    def list_alternative_sums(*arguments):
        results.append(alternative_sums.list_alternative_sums(*arguments))
        return results[-1]

    if not has_alternative_sums:
        monkeypatch.setattr(alternative_sums, "_MOVABLE_THRESHOLDS", 0)
    monkeypatch.setattr(problem, "list_alternative_sums", list_alternative_sums)
    release = run_suppression(tmp_path, categories, amounts, shape)
    assert (len(results[-1]) > 1) == has_alternative_sums
    assert list(iterate_disclosures(release, categories, amounts, shape)) == []
