"""Each risk metric against a worked example and a dense reference implementation."""

from fractions import Fraction
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm

from geography import Histogram
from pipeline.metrics.baseline import BaselinePredictor
from pipeline.metrics.reconstruction import reconstruct_records
from pipeline.metrics.risk import RiskScorer, compute_exposure, compute_linkage, compute_recovery
from pipeline.model.table import NULL
from pipeline.privacy.guarantee import Guarantee
from tests.samples import ScoringCase, get_metrics_by_name


def create_histogram(counts):
    return Histogram.from_dense(np.array([[NULL if n is None else n for n in row] for row in counts]))


def compute_percentage(numerator, denominator):
    return 100 * numerator / denominator if denominator else np.nan


def test_exposure_of_a_worked_example():
    true_counts, published_counts = [[1, 5], [4, 0], [0, 6], [1, 1]], [[1, 5], [3, 0], [1, 6], [0, 2]]
    assert compute_exposure(create_histogram(true_counts), create_histogram(published_counts)) == pytest.approx(
        {"uniques_kept": 100 / 3, "ones_true": 50, "homogeneous_disclosed": 40, "homogeneous_true": 500 / 6}
    )
    assert compute_exposure(create_histogram([[4, 0]]), create_histogram([[4, None]]))["homogeneous_disclosed"] == 0


def test_recovery_and_linkage_of_a_worked_example():
    # The cells are (young, a), (young, b), (old, a), (old, b), and the attacker knows the age.
    true_counts, reconstructed, neighbours = (
        [[1, 3, 2, 0], [0, 1, 0, 1]],
        [[1, 2, 0, 1], [0, 1, 0, 1]],
        [[9, 1, 9, 1], [9, 1, 1, 9]],
    )
    assert compute_recovery(create_histogram(true_counts), create_histogram(reconstructed)) == {
        "records_recovered": 62.5,
        "uniques_recovered": 100,
        "areas_recovered": 50,
    }
    assert compute_linkage(
        create_histogram(true_counts),
        create_histogram(reconstructed),
        create_histogram(neighbours),
        np.array([0, 0, 1, 1]),
    ) == {
        "linked_right": 62.5,
        "linked_right_unusual": 100,
    }


def test_the_baseline_excludes_the_predicted_area():
    bench = ScoringCase([[0, 4], [6, 2], [0, 0], [1, 9]], [[0, 0]] * 4)
    predictor = BaselinePredictor(
        bench.design.hierarchy, bench.ground_truth, bench.design.schema.detailed, bench.design.hierarchy.finest
    )
    # The last block is alone in its county, so it is predicted from the other county.
    assert predictor.predict_all_areas().to_dense().tolist() == [[3, 1], [0, 8], [0, 0], [5, 5]]


def create_count_arrays(array_count):
    row = st.lists(st.sampled_from([0, 0, 1, 1, 2, 5]), min_size=4, max_size=4)
    return st.integers(2, 5).flatmap(
        lambda area_count: st.tuples(*[st.lists(row, min_size=area_count, max_size=area_count)] * array_count)
    )


@settings(max_examples=100)
@given(create_count_arrays(3))
def test_risk_metrics_match_a_dense_reference(case):
    true_counts, reconstructed, neighbours = map(np.array, case)
    persons = [
        (area, cell) for area, row in enumerate(true_counts) for cell, count in enumerate(row) for _ in range(count)
    ]
    homogeneous = [(area, cell) for area, cell in persons if np.count_nonzero(true_counts[area]) == 1]
    apparently_homogeneous = [(area, cell) for area, cell in persons if np.count_nonzero(reconstructed[area]) == 1]

    def is_linked(records, area, cell):
        matching = records[area] * (np.arange(4) // 2 == cell // 2)
        return matching.any() and matching.argmax() == cell

    unusual = [person for person in persons if not is_linked(neighbours, *person)]
    preserved_unique_count = ((true_counts == 1) & (reconstructed == 1)).sum()
    expected = {
        "uniques_kept": compute_percentage(preserved_unique_count, (true_counts == 1).sum()),
        "ones_true": compute_percentage(preserved_unique_count, (reconstructed == 1).sum()),
        "homogeneous_disclosed": compute_percentage(
            sum(person in apparently_homogeneous and reconstructed[person] > 0 for person in homogeneous),
            len(homogeneous),
        ),
        "homogeneous_true": compute_percentage(
            sum(reconstructed[person] > 0 for person in apparently_homogeneous), len(apparently_homogeneous)
        ),
        "records_recovered": compute_percentage(np.minimum(true_counts, reconstructed).sum(), len(persons)),
        "uniques_recovered": compute_percentage(preserved_unique_count, (true_counts == 1).sum()),
        "areas_recovered": compute_percentage((true_counts == reconstructed).all(axis=1).sum(), len(true_counts)),
        "linked_right": compute_percentage(sum(is_linked(reconstructed, *person) for person in persons), len(persons)),
        "linked_right_unusual": compute_percentage(
            sum(is_linked(reconstructed, *person) for person in unusual), len(unusual)
        ),
    }
    true_counts, reconstructed, neighbours = map(create_histogram, case)
    actual = (
        compute_exposure(true_counts, reconstructed)
        | compute_recovery(true_counts, reconstructed)
        | compute_linkage(true_counts, reconstructed, neighbours, np.arange(4) // 2)
    )
    assert actual == pytest.approx(expected, nan_ok=True)


@settings(max_examples=50)
@given(create_count_arrays(1))
def test_the_baseline_matches_a_dense_reference(case):
    true_counts = np.array(case[0])
    bench = ScoringCase(true_counts.tolist(), true_counts.tolist())
    predictor = BaselinePredictor(
        bench.design.hierarchy, bench.ground_truth, bench.design.schema.detailed, bench.design.hierarchy.finest
    )
    predicted = predictor.predict_all_areas().to_dense()
    for half in np.array_split(np.arange(len(true_counts)), 2):
        for area in half:
            donor_counts = [
                remainder
                for remainder in (
                    true_counts[half].sum(axis=0) - true_counts[area],
                    true_counts.sum(axis=0) - true_counts[area],
                )
                if remainder.any()
            ]
            expected = (
                donor_counts[0] * true_counts[area].sum() / donor_counts[0].sum() if donor_counts else np.zeros(4)
            )
            assert predicted[area].sum() == round(expected.sum())
            assert abs(predicted[area] - expected).max() < 1


@settings(max_examples=40)
@given(st.lists(st.one_of(st.integers(-1, 3), st.none()), min_size=4, max_size=4))
def test_reconstruction_minimises_the_distance_to_the_published_cells(cells):
    bench = ScoringCase([[0, 0, 0]] * 2, [cells] * 2, margins=True)
    tables, level = bench.design.tables, bench.design.hierarchy.finest
    (reconstructed,) = reconstruct_records(
        bench.published, tables, bench.design.schema.detailed, level, np.array([0])
    ).to_dense()

    def compute_distance(counts):
        return sum(
            max(1 - count, 0) if cell is None else abs(count - cell)
            for count, cell in zip([*counts, sum(counts)], cells, strict=True)
        )

    assert compute_distance(reconstructed) == min(map(compute_distance, product(range(5), repeat=3)))


def test_reconstruction_recovers_a_suppressed_cell_that_the_margin_determines():
    bench = ScoringCase([[1, 7, 0], [2, 0, 3]], [[None, 7, 0, 8], [2, 0, None, 5]], margins=True)
    assert (
        get_metrics_by_name(
            RiskScorer(bench.design, None, 9).score_tables(bench.ground_truth, bench.published), "block"
        )["areas_recovered"]
        == 100
    )


@pytest.mark.parametrize("rho", ["0.01", "0.5", "2.63"])
@pytest.mark.parametrize("significance_level", [0.01, 0.05, 0.1])
def test_the_power_bound_is_tight_for_a_bernoulli_output_and_covers_gaussian_noise(rho, significance_level):
    power, rho = Guarantee(Fraction(rho), Fraction(1, 10**10)).compute_max_power(significance_level), float(rho)
    assert norm.cdf(norm.ppf(significance_level) + (2 * rho) ** 0.5) < power < 1

    def compute_max_excess(power):
        orders = np.linspace(1.001, 30, 5000)
        sums = (
            p**orders * q ** (1 - orders) + (1 - p) ** orders * (1 - q) ** (1 - orders)
            for p, q in ((power, significance_level), (significance_level, power))
        )
        return max((np.log(total) / (orders - 1) - orders * rho).max() for total in sums)

    assert compute_max_excess(power - 0.001) < 0 < compute_max_excess(power + 0.001)


def test_pure_epsilon_bounds_power_by_its_odds():
    assert Guarantee.from_pure_epsilon(Fraction(1)).compute_max_power(0.01) == pytest.approx(0.01 * np.e)
