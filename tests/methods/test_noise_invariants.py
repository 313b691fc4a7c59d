"""`noise` with exact invariants: they are kept, without bias, at the stated variance and the stated privacy loss."""

import json
import math
from collections import Counter
from fractions import Fraction
from itertools import combinations, permutations, product

import numpy as np
import polars as pl
import pytest

import pipeline
from geography import Histogram
from pipeline.config.loader import Config
from pipeline.methods.subspace import projection
from pipeline.methods.subspace.constraints import find_constraints
from pipeline.methods.subspace.projection import Projection
from pipeline.privacy.distributions import Distribution
from pipeline.privacy.keys import Key
from pipeline.privacy.moments import tabulate_probabilities
from pipeline.release.inputs import ReleaseInputs, load_design
from tests.samples import increment_count, rewrite_parquet

AREAS = pl.DataFrame({"county": list("AAABB"), "block": list("12345"), "place": ["x", "x", "y", "y", "z"]})
BLOCK_TOTAL, COUNTY_TOTAL = ({"level": level, "query": "total"} for level in ("block", "county"))
COUNTY_AGE, COUNTY_SEX, COUNTY_ADULT = ({"level": "county", "query": name} for name in ("age", "sex", "adult"))
CASES = {
    "one total": [COUNTY_TOTAL],
    "nested": [COUNTY_TOTAL, {"level": "nation", "query": "total"}, BLOCK_TOTAL | {"where": {"age": "0"}}],
    "partial": [COUNTY_SEX | {"where": {"adult": "yes"}}],
    "off the spine": [{"level": "place", "query": "sex"}],
    "two margins": [{"level": "block", "query": name} for name in ("sex", "age", "total")],
    "areas by unequal groups": [BLOCK_TOTAL, COUNTY_ADULT],
}


def make_config(invariants, **overrides):
    return {
        "data": {"count": "n"},
        "geography": {"levels": ["county", "block"], "off_spine": ["place"]},
        "attributes": {
            "sex": {"values": [0, 1]},
            "age": {"values": [0, 1, 2], "groupings": {"adult": {"no": [0], "yes": [1, 2]}}},
        },
        "tables": {"cells": {"query": "sex * age", "levels": ["block"]}},
        "invariants": {"exact": invariants},
        "protect": [{"method": "noise", "rho": "1/2"}],
    } | overrides


def make_records(counts):
    blocks, sexes, ages = np.indices(counts.shape).reshape(3, -1)
    return pl.DataFrame({"block": AREAS["block"].gather(blocks), "sex": sexes, "age": ages, "n": counts.reshape(-1)})


def build_constraint_matrices(design, level):
    """Return, for each invariant, the matrix that sums the flattened table into its cells."""
    matrices, query = [], design.tables[0].query
    for exact in design.exact_invariants:
        areas = np.equal.outer(np.arange(len(exact.level)), exact.level.map_leaves_to_areas()[level.leaves])
        matrices.append(np.kron(areas, np.equal.outer(np.arange(exact.query.size), exact.query.map_cells_from(query))))
    return matrices


@pytest.mark.parametrize("invariants", CASES.values(), ids=CASES)
def test_projection_keeps_invariants_without_bias_at_the_stated_variance(invariants):
    """Many copies of the geography give many independent draws in one projection."""
    copy_count, generator = 3000, np.random.default_rng(0)
    single = ReleaseInputs.from_config(make_config(invariants), AREAS).design
    matrix = np.vstack(build_constraint_matrices(single, single.hierarchy.finest))
    prefix = pl.Series([f"{index:04}" for index in range(copy_count)]).gather(np.repeat(range(copy_count), len(AREAS)))
    areas = pl.concat([AREAS] * copy_count).select((prefix + pl.col(name)).alias(name) for name in AREAS.columns)
    design = ReleaseInputs.from_config(make_config(invariants), areas).design
    (table,), level = design.tables, design.hierarchy.finest
    true_counts = generator.poisson(2, (len(level), table.size))
    values = [
        Histogram.from_dense(true_counts)
        .project_cells(exact.query.map_cells_from(table.query), exact.query.size)
        .aggregate_leaves(exact.level)
        for exact in design.exact_invariants
    ]
    distribution = Distribution.from_gaussian_variance(Fraction(2))
    support, probabilities = tabulate_probabilities(distribution)
    noise = generator.choice(support, true_counts.shape, p=probabilities)

    projector = Projection(find_constraints(design, table, level, values))
    errors = (projector.project_counts(true_counts + noise, Key.from_seed(0)) - true_counts).reshape(copy_count, -1)
    stated = projector.compute_variances(distribution).reshape(copy_count, -1)[0]
    assert not (errors @ matrix.T).any()
    assert (np.abs(errors.mean(axis=0)) <= 4 * np.sqrt(stated / copy_count)).all()
    assert errors.var(axis=0) == pytest.approx(stated, rel=0.13)
    # Apart from unbiased rounding, it is the orthogonal projection: no other sum is exact, and none has more noise.
    rounding = errors - noise.reshape(errors.shape) @ (np.eye(matrix.shape[1]) - np.linalg.pinv(matrix) @ matrix)
    assert np.abs(rounding.T @ noise.reshape(errors.shape) / copy_count).max() < 0.12
    assert np.linalg.matrix_rank(errors) == matrix.shape[1] - np.linalg.matrix_rank(matrix)


def test_exact_output_distributions_have_no_bias_the_stated_variance_and_at_most_the_stated_loss(monkeypatch):
    """Enumerates the noise and the random order, for every dataset of two persons in three cells of an exact total."""
    config = make_config([BLOCK_TOTAL], tables={"cells": {"query": "age", "levels": ["block"]}})
    config["protect"][0]["rho"] = rho = 1
    noise = np.array(list(product(range(-7, 8), repeat=3)))
    areas = pl.DataFrame({"county": "A", "block": [f"{index:04}" for index in range(len(noise))], "place": "x"})
    inputs = ReleaseInputs.from_config(config, areas)
    (table,), level = inputs.design.tables, inputs.design.hierarchy.finest
    totals = Histogram.from_dense(np.full((len(noise), 1), 2))
    projector = Projection(find_constraints(inputs.design, table, level, [totals]))
    weights = np.exp(-rho * (noise**2).sum(axis=1) / 2)
    distributions = {counts: Counter() for counts in product(range(3), repeat=3) if sum(counts) == 2}
    for order in permutations(range(3)):
        monkeypatch.setattr(projection.Stream, "read_words", lambda _, count, words=order: np.resize(words, count))
        for counts, distribution in distributions.items():
            outputs = projector.project_counts(counts + noise, Key.from_seed(0))
            for output, weight in zip(map(tuple, outputs.tolist()), weights / weights.sum() / 6, strict=True):
                distribution[output] += weight

    stated = inputs.steps.table_step.describe_noise(table, level).variances[0]
    for counts, distribution in distributions.items():
        errors = np.array(list(distribution)) - counts
        assert list(distribution.values()) @ errors == pytest.approx([0, 0, 0], abs=1e-12)
        assert list(distribution.values()) @ errors**2 == pytest.approx(stated, rel=1e-9)
    for first, second in permutations(distributions, 2):
        changed_count = np.abs(np.subtract(first, second)).sum() // 2
        p, q = distributions[first], distributions[second]
        shared = [output for output in p if output in q]
        assert sum(p[output] for output in shared) > 1 - 1e-8  # only the enumeration's cut tail is not shared
        for alpha in (1.1, 1.5, 2):
            divergence = math.log(sum(p[y] ** alpha * q[y] ** (1 - alpha) for y in shared)) / (alpha - 1)
            assert 0.6 < divergence / (alpha * rho * changed_count**2) <= 1


@pytest.fixture(scope="module")
def counts():
    return np.random.default_rng(0).poisson(3, (len(AREAS), 2, 3))


@pytest.fixture(scope="module")
def config():
    tables = {"cells": {"query": "sex * age", "margins": True, "zeros": True}, "sex": "sex"}
    return make_config([BLOCK_TOTAL, COUNTY_ADULT], tables=tables)


def run_release(config, directory, counts):
    return pipeline.run(config, directory, data=make_records(counts), geography=AREAS, seed=0)


def test_release_keeps_invariants_at_every_level_and_verify_detects_a_change(tmp_path, config, counts):
    release = run_release(config, tmp_path, counts)
    cells = release.table("cells").filter(sex="Total")
    assert cells.filter(level="block", age="Total")["count"].to_list() == counts.sum(axis=(1, 2)).tolist()
    assert cells.filter(level="county", age="0")["count"].to_list() == [counts[:3, :, 0].sum(), counts[3:, :, 0].sum()]
    assert cells.filter(level="place", age="0")["count"].sum() == counts[:, :, 0].sum()
    assert release.table("cells")["count"].min() < 0
    assert "invariant: adult exact by county" in pipeline.verify(tmp_path).checked
    plain = pipeline.plan(config | {"invariants": {}}, geography=AREAS)
    assert release.manifest["guarantee"]["statement"] == str(plain.guarantee)

    rewrite_parquet(release.public, "tables/sex.parquet", increment_count(len(release.table("sex")) - 1))
    with pytest.raises(pipeline.VerificationError, match=r"sex\.parquet and invariants/exact_1\.parquet disagree"):
        pipeline.verify(tmp_path)


def test_errors_do_not_depend_on_the_data_and_plan_states_their_variance(tmp_path, config, counts):
    errors = []
    for index, true_counts in enumerate([counts, counts[::-1] * 7]):
        rows = pipeline.estimate_counts(
            run_release(config, tmp_path / str(index), true_counts).public, "cells", level="block"
        ).rows
        errors.append((rows["estimate"] - true_counts.reshape(-1)).to_list())
    assert errors[0] == errors[1]
    planned = pipeline.plan(config, geography=AREAS).frame("variance").filter(table="cells", level="block")
    assert planned["max_variance"].item() == pytest.approx(rows["standard_error"].max() ** 2)


@pytest.mark.parametrize(
    ("invariants", "message"),
    [
        ([BLOCK_TOTAL, COUNTY_AGE, COUNTY_SEX], "three invariants overlap"),
        ([COUNTY_SEX, {"level": "place", "query": "age"}], "without forming the rows and columns"),
        ([BLOCK_TOTAL, COUNTY_TOTAL | {"where": {"age": "0"}}], "without forming the rows and columns"),
    ],
)
def test_invariants_that_cannot_be_kept_are_refused_by_plan(invariants, message):
    with pytest.raises(pipeline.InputError, match=f"in the table cells by block: .*{message}"):
        pipeline.plan(make_config(invariants), geography=AREAS)


def test_every_accepted_set_of_invariants_is_kept_and_makes_nothing_else_exact(counts):
    candidates = [BLOCK_TOTAL, COUNTY_TOTAL, COUNTY_AGE, COUNTY_SEX, COUNTY_ADULT, *CASES["nested"][1:]]
    accepted_count, generator = 0, np.random.default_rng(0)
    _, design = load_design(Config.from_source(make_config(candidates + CASES["off the spine"])), AREAS)
    (table,), level, invariants = design.tables, design.hierarchy.finest, design.exact_invariants
    for design.exact_invariants in combinations(invariants, 3):
        matrices = build_constraint_matrices(design, level)
        values = [
            Histogram.from_dense((matrix @ counts.reshape(-1)).reshape(len(exact.level), -1))
            for matrix, exact in zip(matrices, design.exact_invariants, strict=True)
        ]
        try:
            projector = Projection(find_constraints(design, table, level, values))
        except pipeline.InputError:
            continue
        accepted_count += 1
        noisy = generator.integers(-50, 50, (len(level), table.size))
        errors = projector.project_counts(noisy, Key.from_seed(0)).reshape(-1) - counts.reshape(-1)
        assert not (np.vstack(matrices) @ errors).any()
        diagonal = np.diag(np.linalg.pinv(np.vstack(matrices)) @ np.vstack(matrices))
        variances = projector.compute_variances(Distribution.from_gaussian_variance(Fraction(400)))
        assert variances.reshape(-1) == pytest.approx(400 * (1 - diagonal), abs=1.25)
    assert accepted_count >= 20


def test_study_sets_noise_beside_topdown(tmp_path, counts):
    config = make_config([COUNTY_TOTAL])
    scenarios = [
        {"name": method, "config": config, "protect": [{"method": method, "rho": "1/2"}]}
        for method in ("noise", "topdown")
    ]
    study = {"replicates": 1, "scenario": scenarios}
    rows = pipeline.compare(study, tmp_path, data=make_records(counts), geography=AREAS, seed=0, workers=1).rows
    assert rows.filter(metric="invariant_missed").select("scenario", "value").rows() == [("noise", 0), ("topdown", 0)]


def test_only_a_release_without_invariants_may_omit_their_type(tmp_path, counts):
    for name, invariants in {"without": [], "with": [COUNTY_TOTAL]}.items():
        path = run_release(make_config(invariants), tmp_path / name, counts).public / "manifest.json"
        manifest = json.loads(path.read_text())
        manifest["promises"]["invariants"] = []
        path.write_text(json.dumps(manifest))
    assert pipeline.verify(tmp_path / "without").checked
    with pytest.raises(pipeline.VerificationError, match="its promises does not follow"):
        pipeline.verify(tmp_path / "with")


@pytest.mark.parametrize(("invariants", "has_model"), [([], True), ([BLOCK_TOTAL], False)])
def test_projected_noise_declares_no_likelihood_of_independent_cells(invariants, has_model):
    step = ReleaseInputs.from_config(make_config(invariants), AREAS).steps.table_step
    assert (step.get_noise_model() is not None) == has_model
