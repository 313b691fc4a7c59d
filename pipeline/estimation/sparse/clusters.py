"""Clusters: sets of whole queries whose common refinement is small.

A sweep passes over the cells once for each query. For a cluster it sums the cells into the *classes* of that
refinement, passes over those instead, and scales the cells once. The result is the same.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from geography.arrays import Floats, Ints, compile_kernel, compute_offsets
from pipeline.estimation.sparse.partitions import Partitions, find_example_cells, sum_groups
from pipeline.model import Query
from pipeline.model.cell_maps import refine_groups

MAX_CLASSES = 1024
_CLUSTER_PASSES = 2  # the cost of summing and scaling the cells, in passes for one query


class Clusters(NamedTuple):
    """The clusters of the partitions of some cells.

    Attributes:
        starts: The first partition of each cluster, followed by the first that is in none.
        classes: The class of each [cluster, cell].
        class_counts: The number of classes of each cluster.
        labels: The group of each [partition, class of its cluster].
    """

    starts: Ints
    classes: Ints
    class_counts: Ints
    labels: Ints


_NO_LABELS = np.zeros((0, 0), np.int32)
NO_CLUSTERS = Clusters(np.zeros(1, np.int64), _NO_LABELS, np.zeros(0, np.int64), _NO_LABELS)


def cluster_queries(queries: Sequence[Query]) -> tuple[list[int], Ints]:
    """Return an order of `queries`, and `Clusters.starts` in that order.

    Each query, the largest first, joins the cluster whose refinement it enlarges by the smallest factor.
    """
    members, refinements = list[list[int]](), list[list[Ints]]()
    for index in sorted(range(len(queries)), key=lambda index: -queries[index].size):
        enlarged = [refine_groups(groups, queries[index]) for groups in refinements]
        costs = {
            cluster: (size / _count_classes(refinements[cluster]), -len(members[cluster]))
            for cluster, size in enumerate(map(_count_classes, enlarged))
            if size <= MAX_CLASSES
        }
        if costs:
            cluster = min(costs, key=costs.__getitem__)
            members[cluster].append(index)
            refinements[cluster] = enlarged[cluster]
        else:
            members.append([index])
            refinements.append(refine_groups(list(map(np.zeros_like, queries[index].groups)), queries[index]))
    members = [sorted(indices) for indices in members if _CLUSTER_PASSES < len(indices) < len(queries)]
    order = [index for indices in members for index in indices]
    order += sorted(set(range(len(queries))) - set(order))
    return order, compute_offsets(np.array([len(indices) for indices in members], np.int64))


def _count_classes(groups: Sequence[Ints]) -> int:
    return math.prod(int(labels.max()) + 1 for labels in groups)


def create_clusters(starts: Ints, refinements: Partitions, labels: Ints) -> Clusters:
    """Return the clusters of the partitions with `labels`, or none if their `refinements` are too fine to save time."""
    classes, class_counts, cell_count = refinements.labels, np.diff(refinements.offsets), labels.shape[1]
    if np.diff(starts) @ (cell_count - class_counts) <= _CLUSTER_PASSES * classes.size:
        return NO_CLUSTERS
    class_labels = np.zeros((starts[-1], class_counts.max()), np.int32)
    for cluster, count in enumerate(class_counts):
        members = slice(starts[cluster], starts[cluster + 1])
        class_labels[members, :count] = labels[members].take(find_example_cells(classes[cluster], count), axis=1)
    return Clusters(starts, classes, class_counts, class_labels)


@compile_kernel
def sum_classes(counts: Floats, clusters: Clusters, cluster: int) -> Floats:
    """Return the sums, [class, sibling], of `counts` over the classes of the cluster with the index `cluster`."""
    return sum_groups(counts, clusters.classes[cluster : cluster + 1], np.array([0, clusters.class_counts[cluster]]))


@compile_kernel
def sum_clustered_groups(counts: Floats, labels: Ints, offsets: Ints, clusters: Clusters) -> Floats:
    """Return the result of `sum_groups`, with one pass over the cells for each of `clusters`."""
    sums = sum_groups(counts, labels[clusters.starts[-1] :], offsets[clusters.starts[-1] :])
    for cluster in range(len(clusters.classes)):
        first, last = clusters.starts[cluster], clusters.starts[cluster + 1]
        own = sum_groups(sum_classes(counts, clusters, cluster), clusters.labels[first:last], offsets[first : last + 1])
        for group in range(offsets[first], offsets[last]):
            for sibling in range(counts.shape[1]):
                sums[group, sibling] = own[group, sibling]
    return sums
