"""Linked tables whose cells are well above the noise, over a cross of attributes that is sampled at the root."""

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.estimation.sparse import batch, support
from pipeline.estimation.sparse.observations import Pooled

SIZES = {"age": 40, "sex": 2, "job": 15, "school": 20, "home": 3}
CUBES = {"work": "age * job", "study": "sex * job * school", "living": "age * school"}
PERSON_COUNT, SIGMA = 60_000, 2


@pytest.fixture(scope="module")
def persons():
    generator = np.random.default_rng(0)
    ages = generator.integers(40, size=PERSON_COUNT)
    columns = {name: (generator.geometric(0.15, PERSON_COUNT) + ages // 4) % size for name, size in SIZES.items()}
    columns |= {"age": ages, "home": np.zeros(PERSON_COUNT, int), "area": generator.integers(2, size=PERSON_COUNT)}
    columns["home"][0] = 2  # no query measures it, so only its invariant shows that it is occupied
    return pl.DataFrame(columns).cast(pl.String)


@pytest.mark.parametrize("max_root_cells", [20_000, 10**6])
def test_root_tables_are_as_accurate_as_their_measurements(persons, tmp_path, monkeypatch, max_root_cells):
    for module in (batch, support):
        monkeypatch.setattr(module, "MAX_ROOT_CELLS", max_root_cells)
    persons.select("area").unique().write_csv(tmp_path / "areas.csv")
    cubes = dict.fromkeys(CUBES.values(), 1)
    # The margin of age is measured only in the areas, and far worse than the cubes determine it.
    levels = {"nation": {"weight": 300, "queries": cubes}, "area": {"weight": 3, "queries": cubes | {"age": "0.1"}}}
    config = {
        "data": {"path": "unused.csv"},
        "geography": {"path": tmp_path / "areas.csv", "levels": ["area"]},
        "attributes": {name: {"values": list(range(size))} for name, size in SIZES.items()},
        "tables": CUBES | {"homes": "home"},
        "invariants": {"exact": [{"level": "area", "query": "home"}]},
        "protect": [{"method": "topdown", "rho": f"303/{100 * SIGMA**2}", "estimator": "entropic", "levels": levels}],
    }
    release = pipeline.run(config, tmp_path / "out", seed=0, data=persons)
    for name, query in CUBES.items():
        axes = query.split(" * ")
        published = release.table(name).filter(level="nation").select(*axes, -pl.col("count"))
        true_counts = persons.group_by(axes).agg(count=pl.len().cast(pl.Int64))
        errors = pl.concat([true_counts, published]).group_by(axes).agg(pl.sum("count"))["count"].abs()
        assert errors.sum() / np.prod([SIZES[axis] for axis in axes]) < 1.1 * SIGMA * np.sqrt(2 / np.pi)


def test_totals_come_only_from_queries_that_count_every_person():
    pooled = Pooled(np.array([[60.0, 40.0, 7.0]]), np.array([[4.0, 0.01]]))
    totals, variances = pooled.estimate_totals(np.array([0, 2, 3]), np.array([True, False]))
    assert (totals.tolist(), variances.tolist()) == ([100], [8])
