"""The partition of the cells into groups and classes."""

import numpy as np
import pytest
from scipy import sparse

from pipeline.inference.posterior.classes import compute_class_covariance, split_classes


@pytest.mark.parametrize("is_saturated", [False, True])
def test_groups_follow_the_attribute_that_varies_between_areas(is_saturated):
    rng, (ages, origins) = np.random.default_rng(0), np.indices((2, 2)).reshape(2, -1)
    shares = rng.beta(0.5, 2, (100, 1))
    persons = rng.poisson(10 * np.where(origins, shares, 1 - shares))
    occupancy = np.full(persons.shape, 4) if is_saturated else persons
    classes, groups = split_classes(np.array([ages, origins]), *map(sparse.csr_array, (occupancy, persons)), 400)
    assert sorted(classes) == [0, 1, 2, 3]
    assert np.array_equal(groups[classes] == groups[classes[0]], origins == 0)


def generate_segregated_counts():
    """Return the categories [attribute, cell] of age, origin and race, and persons [area, cell]. Ages mix evenly."""
    rng, categories = np.random.default_rng(0), np.indices((2, 2, 6)).reshape(3, -1)
    ages, origins, races = categories
    origin_rates, race_rates = (rng.lognormal(0, 1, (200, count)) for count in (2, 6))
    means = 30 * np.where(ages, 1, 0.3) * 0.3**origins * 0.5**races * origin_rates[:, origins] * race_rates[:, races]
    return categories, sparse.csr_array(rng.poisson(means))


@pytest.mark.parametrize("leaf_count", [200, 2000])
def test_every_group_has_both_ages_and_no_class_mixes_them(leaf_count):
    categories, persons = generate_segregated_counts()
    classes, groups = split_classes(categories, persons, persons, leaf_count)
    children, adults = classes.reshape(2, -1)
    assert set(children).isdisjoint(adults)
    assert np.array_equal(groups[children], groups[adults])
    assert groups.max() + 1 == {200: 2, 2000: 8}[leaf_count]


def test_prior_covariance_is_greatest_for_classes_that_share_the_segregated_attributes():
    categories, persons = generate_segregated_counts()
    classes = np.arange(24)
    covariances = compute_class_covariance(categories, persons, classes, classes % 12)[0].reshape(2, 2, 6)
    assert covariances[1, 0, 0] > covariances[1, 0, 1] > 10 * covariances[0, 1, 1] > covariances[1, 1, 1] == 0
