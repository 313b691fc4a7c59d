"""Partitions the cells into strata and classes, which share the parameters of the prior."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
from scipy import sparse
from scipy.special import xlogy

from geography.arrays import Bools, Floats, Ints, renumber_labels
from pipeline.model import Design, Query

MAX_CLASSES = 16
_LEAVES_PER_CLASS, _MIN_CLASSES = 40, 4
_MIN_CLASS_ENTRIES, _MIN_ENTRIES_PER_LEAF = 20, 0.1
_SPLIT_CATEGORIES = 4
_MIN_INFORMATION_PER_AREA = 1.0  # twice its expectation if occupancy is independent of the area
_GROUP_VARIANCE, _CLASS_VARIANCE, _ATTRIBUTE_VARIANCE = 0.05, 0.03, 0.3  # of the log rates, before any is learned


def list_groupings(design: Design, space: Query) -> Ints:
    """Return a label [attribute, cell] for each cell of `space`: its group in the finest grouping of any table.

    Persons vary together within such a group, and users add them up, so classes should not cut across it.
    """
    labels = np.indices(space.shape).reshape(-1, space.size)
    for row, axis in zip(labels, space.axes, strict=True):
        queries = (table.query.keep_attributes({axis.attribute}) for table in design.tables)
        coarser = [query for query in queries if 2 < query.size < len(axis.labels) and space.is_refinement_of(query)]
        if coarser:
            row[:] = 1 + max(coarser, key=lambda query: query.size).map_cells_from(space)
    return labels


def split_classes(
    categories: Ints, occupancy: sparse.csr_array, persons: sparse.csr_array, leaf_count: int
) -> tuple[Ints, Ints]:
    """Return the class of each cell and the group of each class, from greedy splits along one attribute at a time.

    The attribute whose shares differ least between areas, such as age, is one that varies within households. The other
    attributes give the groups, by the splits that differ most between areas. One split of that attribute then halves
    every group, since a class that mixed its sides would shrink their ratio to the parent's. Any further splits
    maximise the entropy of the classes.

    Args:
        categories: The category indices, [attribute, cell].
        occupancy: The leaves that are estimated to have persons, [area, cell].
        persons: The estimated persons, [area, cell]. They decide a group if `occupancy` hardly differs between areas.
            It cannot differ for the commonest cells, which would otherwise share one group.
        leaf_count: The number of leaves from which the covariance of the classes will be learned.
    """
    totals, classes = occupancy.sum(axis=0), np.zeros(occupancy.shape[1], np.int64)
    min_entries = max(_MIN_CLASS_ENTRIES, _MIN_ENTRIES_PER_LEAF * leaf_count)
    class_count = int(np.clip(leaf_count // _LEAVES_PER_CLASS, _MIN_CLASSES, MAX_CLASSES))

    def list_splits(rows: Ints) -> list[Bools]:
        splits = (_iterate_splits(rows, totals, classes == index) for index in range(classes.max() + 1))
        return [sides for sides in chain.from_iterable(splits) if (totals @ sides).min() >= min_entries]

    def compute_split_entropy(sides: Bools) -> float:
        return _compute_entropy(totals @ sides)

    splittable = [index for index in range(len(categories)) if list_splits(categories[[index]])]
    group_categories, common_side = categories, np.zeros(len(classes), bool)
    if len(splittable) > 1:
        attribute = splittable[np.argmin(_compute_segregation(categories[splittable], persons))]
        common_side = max(list_splits(categories[[attribute]]), key=compute_split_entropy)[:, 0]
        group_categories = np.delete(categories, attribute, axis=0)
    for group in range(1, min(class_count, int(np.count_nonzero(totals))) // 2):
        # The factor of a group of one cell could not be told from that cell's own dispersion.
        if not (splits := [sides for sides in list_splits(group_categories) if sides.sum(axis=0).min() > 1]):
            break
        gains = [_compute_mutual_information(occupancy @ sides) for sides in splits]
        if max(gains) < _MIN_INFORMATION_PER_AREA * occupancy.shape[0]:
            gains = [_compute_mutual_information(persons @ sides) for sides in splits]
        classes[splits[np.argmax(gains)][:, 0]] = group
    group_of_cell, classes = classes, renumber_labels(2 * classes + common_side)
    while classes.max() + 1 < class_count and (splits := list_splits(categories)):
        classes[max(splits, key=compute_split_entropy)[:, 0]] = classes.max() + 1
    return classes, group_of_cell[np.unique(classes, return_index=True)[1]]


def compute_class_covariance(categories: Ints, persons: sparse.csr_array, classes: Ints, groups: Ints) -> Floats:
    """Return a prior covariance [class, class] of an area's log rates, apart from its size.

    It is that of a log-linear model, with a random effect for each class, group and category. An attribute's share of
    the variance is in proportion to its segregation. The arguments are those of `split_classes`, and its results.
    """
    covariance = _CLASS_VARIANCE * np.eye(len(groups)) + _GROUP_VARIANCE * np.equal.outer(groups, groups)
    totals, indices = persons.sum(axis=0) + 0.5, _compute_segregation(categories, persons)
    for category, index in zip(categories, indices, strict=True):
        if index > 0:
            shares = sparse.coo_array((totals / np.bincount(classes, totals)[classes], (classes, category))).toarray()
            covariance += _ATTRIBUTE_VARIANCE * index / indices.sum() * shares @ shares.T
    return covariance


def _compute_segregation(categories: Ints, persons: sparse.csr_array) -> Floats:
    """Return Theil's index of each attribute: the share of the entropy of its categories that the area explains."""
    indices = np.zeros(len(categories))
    for attribute, category in enumerate(categories):
        counts = persons @ np.equal.outer(category, np.unique(category))
        if (entropy := _compute_entropy(counts.sum(axis=0))) > 0:
            indices[attribute] = _compute_mutual_information(counts) / entropy
    return indices


def _iterate_splits(categories: Ints, totals: Floats, is_member: Bools) -> Iterator[Bools]:
    """Yield masks [cell, side] that split the members at an attribute's median, or around a frequent category."""
    for category in categories:
        sums = np.bincount(category, totals * is_member)
        median = np.abs(sums.cumsum() - sums.sum() / 2).argmin()
        for is_selected in (
            *(category == index for index in np.argsort(-sums)[:_SPLIT_CATEGORIES]),
            category <= median,
        ):
            yield np.column_stack([is_member & is_selected, is_member & ~is_selected])


def _compute_mutual_information(counts: Floats) -> float:
    """Return that of the area and the side in `counts` [area, side], times their total."""
    return _compute_entropy(counts.sum(axis=0)) - _compute_entropy(counts)


def _compute_entropy(counts: Floats) -> float:
    """Return the sum over the rows of `counts` [..., side] of each row's total times its entropy."""
    totals = counts.sum(axis=-1)
    return float(xlogy(totals, totals).sum() - xlogy(counts, counts).sum())


def compute_base_rates(categories: Ints, totals: Floats) -> Floats:
    """Return each cell's share of the persons if the attributes were independent, with smoothed margins."""
    shares = np.ones(len(totals))
    for category in categories:
        shares *= (np.bincount(category, totals) + 0.5)[category] / (totals.sum() + 1)
    return shares / float(shares.sum())
