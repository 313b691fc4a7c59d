"""The share of a cell's noise variance that survives the best linear combination of all published cells.

Margins, subtotals, levels and overlapping tables repeat the same counts with independent noise. With one row of `A` for
each distinct published cell, least squares estimates the cell `c` with the share `1 / min |A x|²` of the variance,
where `x` is any change to the population with `c x = 1`. Restricting `x` can only understate that share. Here it is a
product of one vector for each *dimension*, which is an attribute or the geography. That is exact for one table, and
splits `|A x|²` into small factors, which alternating least squares minimises. Only the public design is read.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from geography import Level
from geography.arrays import Bools, Floats, Ints, mix_bits, renumber_labels
from pipeline.model.views import View

_SAMPLED_GROUPS = 12  # of each dimension, whose cells represent the table
_WINDOW_COUNT, _WINDOW_LENGTH = 8, 384  # runs of consecutive leaves or categories that represent a longer dimension
_SWEEPS = 4
_EXACT_PRECISION = 1e4  # of a count that is published without noise, relative to a perturbed one
_RIDGE = 1e-10


class _Forms(NamedTuple):
    """For each sampled group, its `rows` [group, basis] and the `grams` [group, class, basis, basis] of each class."""

    rows: Floats
    grams: Floats

    def minimise_norms(self, weights: Floats) -> Floats:
        """Return the mean squared norm in each class, of the vectors that minimise the sum of those by `weights`."""
        matrices = np.einsum("c,gcij->gij", weights, self.grams)
        ridges = _RIDGE * np.trace(matrices, axis1=1, axis2=2)[:, None, None] * np.eye(self.rows.shape[1])
        vectors = np.linalg.solve(matrices + ridges, self.rows[:, :, None])[:, :, 0]
        vectors /= (vectors * self.rows).sum(axis=1, keepdims=True)
        norms: Floats = np.einsum("gcij,gi,gj->c", self.grams, vectors, vectors) / len(vectors)
        return norms


class _Dimension:
    """The distinct groups in `layers`, which has [layer, item] for each view. Those in the same views form a class.

    Attributes:
        view_classes: The indices of the classes of each view.
    """

    def __init__(self, layers: Sequence[Ints]) -> None:
        originals = {layer.astype(np.int64).tobytes(): layer for view in layers for layer in view}
        renumbered = {key: _renumber_groups(layer) for key, layer in originals.items()}
        distinct = {labels.tobytes(): labels for labels in renumbered.values()}
        hashes = mix_bits(np.arange(layers[0].shape[1]) + 1)
        views_by_group, digests_by_layer = dict[int, set[int]](), {}
        for key, labels in distinct.items():
            digests = np.zeros(labels.max() + 2, np.uint64)
            np.add.at(digests, labels, hashes)
            digests_by_layer[key] = digests[:-1].tolist()
        for index, view in enumerate(layers):
            keys = (renumbered[layer.tobytes()].tobytes() for layer in view.astype(np.int64))
            for digest in (digest for key in keys for digest in digests_by_layer[key]):
                views_by_group.setdefault(digest, set()).add(index)
        classes = dict[frozenset[int], int]()
        unseen = {
            digest: classes.setdefault(frozenset(views), len(classes)) for digest, views in views_by_group.items()
        }
        self._layers = list(distinct.values())
        # A group that several layers repeat has one cell key, so it counts in the first of them only.
        self._classes = [np.array([unseen.pop(digest, -1) for digest in item]) for item in digests_by_layer.values()]
        self._class_count, self._forms = len(classes), dict[bytes, _Forms]()
        self.view_classes = [[classes[views] for views in classes if index in views] for index in range(len(layers))]

    def get_forms(self, layer: Ints) -> _Forms:
        """Return the quadratic forms for a sample of the groups of `layer`."""
        labels = _renumber_groups(layer)
        if (key := labels.tobytes()) not in self._forms:
            groups = np.unique(np.linspace(0, labels.max(), _SAMPLED_GROUPS).round())
            bases = [self._create_basis(labels == group) for group in groups]
            width = max(basis.shape[1] for basis in bases)
            forms = _Forms(np.zeros((len(groups), width)), np.zeros((len(groups), self._class_count, width, width)))
            for group, basis, row, grams in zip(groups, bases, *forms, strict=True):
                size = basis.shape[1]
                row[:size] = basis[labels == group].sum(axis=0)
                for other, classes in zip(self._layers, self._classes, strict=True):
                    sums = np.stack([np.bincount(other + 1, column)[1:] for column in basis.T], axis=1)
                    for index in np.unique(classes[classes >= 0]):
                        grams[index, :size, :size] += sums[classes == index].T @ sums[classes == index]
            self._forms[key] = forms
        return self._forms[key]

    def _create_basis(self, is_member: Bools) -> Floats:
        """Return vectors [item, basis] that spread a change evenly over the groups at each distance from a target."""
        is_near = [np.isin(layer, layer[is_member]) for layer in self._layers]
        rings = reduce(lambda labels, flags: renumber_labels(2 * labels + flags), is_near, is_member.astype(np.int64))
        scales = np.array([1 / np.bincount(layer + 1)[layer + 1] for layer in self._layers])
        columns = {}
        for ring in range(rings.max() + 1):
            for column in scales * (rings == ring):
                column /= column.sum()
                columns[column.round(12).tobytes()] = column
        return np.array(list(columns.values())).T


class _CellSystem:
    """All cells of `views`, which have one level each, in the root or the geography `base`."""

    def __init__(self, views: Sequence[View], exact_count: int, base: Level) -> None:
        """The last `exact_count` of `views` have no noise."""
        levels = dict.fromkeys(view.levels[0] for view in views)
        leaves = _sample_items(base.leaf_count, [level.leaves[:1] for level in levels if level.base == base.base])
        self._areas = {
            level: level.map_leaves_to_areas()[leaves] if level.base == base.base else np.zeros_like(leaves)
            for level in levels
        }
        self._categories = {}
        for key, size in {key: layers.shape[1] for view in views for key, layers in view.layers.items()}.items():
            members = [view.layers[key].argmax(axis=1) for view in views if key in view.layers]
            self._categories[key] = _sample_items(size, members)
        self._dimensions = [_Dimension(layers) for layers in zip(*map(self._list_layers, views), strict=True)]
        precisions: dict[tuple[int, ...], float] = {}
        for index in range(len(views)):
            blocks = product(*(dimension.view_classes[index] for dimension in self._dimensions))
            precisions |= dict.fromkeys(blocks, 1.0 if index < len(views) - exact_count else _EXACT_PRECISION)
        self._blocks, self._precisions = np.array(list(precisions)).T, np.array(list(precisions.values()))

    def compute_share(self, target: View) -> float:
        """Return the harmonic mean of the surviving share, over a sample of the inner cells of `target`."""
        pairs = zip(self._dimensions, self._list_layers(target), strict=True)
        forms = [dimension.get_forms(layers[0]) for dimension, layers in pairs]
        norms = [item.minimise_norms(np.ones(item.grams.shape[1])) for item in forms]
        factors = np.array([values[classes] for values, classes in zip(norms, self._blocks, strict=True)])
        for _ in range(_SWEEPS):
            for index, (item, classes) in enumerate(zip(forms, self._blocks, strict=True)):
                factors[index] = self._precisions
                weights = np.bincount(classes, factors.prod(axis=0), item.grams.shape[1])
                factors[index] = item.minimise_norms(weights)[classes]
        return float(1 / (self._precisions @ factors.prod(axis=0)))

    def _list_layers(self, view: View) -> list[Ints]:
        by_attribute = (
            view.layers[key][:, categories] if key in view.layers else np.zeros_like(categories)[None]
            for key, categories in self._categories.items()
        )
        return [self._areas[view.levels[0]][None], *by_attribute]


def compute_surviving_shares(
    targets: Sequence[View], views: Sequence[View], exact_views: Sequence[View], root: Level
) -> list[float]:
    """Return the share of the variance that survives on the inner cells of each of `targets`.

    Args:
        targets: Some of `views`, each with only one of its levels.
        views: All cells that are published with noise.
        exact_views: The cells that are published without noise.
        root: The level that all geographies share. How their other areas overlap is not public.
    """
    systems, shares = dict[tuple[str, str], _CellSystem](), []
    for target in targets:
        (base,) = target.levels
        if (key := (target.universe, base.base)) not in systems:
            noisy, exact = (
                [
                    view._replace(levels=(level,))
                    for view in candidates
                    for level in view.levels
                    if view.universe == target.universe and (level is root or level.base == base.base)
                ]
                for candidates in (views, exact_views)
            )
            systems[key] = _CellSystem([*noisy, *exact], len(exact), base)
        shares.append(systems[key].compute_share(target))
    return shares


def _renumber_groups(layer: Ints) -> Ints:
    return renumber_labels(np.append(layer, -1))[:-1] - 1


def _sample_items(count: int, required: Sequence[Ints]) -> Ints:
    if count <= _WINDOW_COUNT * _WINDOW_LENGTH:
        return np.arange(count)
    starts = np.linspace(0, count - _WINDOW_LENGTH, _WINDOW_COUNT).astype(np.int64)
    return np.unique(np.concatenate([*np.add.outer(starts, np.arange(_WINDOW_LENGTH)), *required]))
