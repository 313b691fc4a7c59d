"""The residual variance: the noise that is left on a cell after least squares, and the limits on it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from geography.arrays import Ints
from pipeline.errors import InputError
from pipeline.methods.cellkey.ptable import PerturbationTable
from pipeline.methods.cellkey.redundancy import compute_surviving_shares
from pipeline.methods.cellkey.settings import CellKeySettings
from pipeline.model import PERSONS, Design, Table
from pipeline.model.households import HouseholdSize
from pipeline.model.views import View
from pipeline.steps.coverage import is_invariant

MAX_NOISE_RATIO = 3.5  # the recommended max_noise, in standard deviations of the noise


class Residual(NamedTuple):
    """What is left of the noise on the inner cells of `view`, at its one level.

    Attributes:
        share: The share of the variance that survives least squares.
        variance: That share of the variance of the perturbation table.
        proof_rate: An estimate of the share of small counts that the bounds on the noise leave one value.
        is_of_implied_households: Whether `share` and `variance` are those of the persons divided by a household size.
    """

    view: View
    share: float
    variance: float
    proof_rate: float
    is_of_implied_households: bool = False

    def is_within_limits(self, settings: CellKeySettings) -> bool:
        """Whether it meets `min_residual_variance` and `max_proof_rate`."""
        return self.variance >= settings.min_residual_variance and self.proof_rate <= settings.max_proof_rate


def list_noisy_views(design: Design, tables: Sequence[Table]) -> list[View]:
    """Return the views of `tables`, without the levels at which an invariant declares them unprotected."""
    views = []
    for table in tables:
        is_persons = table.universe == PERSONS
        if levels := [item for item in table.levels if not (is_persons and is_invariant(design, table.query, item))]:
            views.append(View.from_table(table)._replace(levels=tuple(levels)))
    return views


def expand_view(design: Design, view: View) -> View:
    """Return `view` with all that a table on demand can add: margins, declared subtotals and coarser levels."""
    hierarchy, layers = design.hierarchy, {}
    for key, own in view.layers.items():
        finest = own[0]
        candidates = [np.zeros_like(finest), *(_list_groupings(design, key) if isinstance(key, int) else ())]
        _, first_members, groups = np.unique(finest, return_index=True, return_inverse=True)
        coarser = [item for item in candidates if (item[first_members][groups] == item).all()]
        layers[key] = np.vstack([own, finest + 1, *coarser])  # `finest + 1` adds the complement of a filter
    levels = [
        level for level in hierarchy.levels if any(hierarchy.nest_level(own, level) is not None for own in view.levels)
    ]
    return view._replace(levels=tuple(dict.fromkeys([*levels, *view.levels])), layers=layers)


def _list_groupings(design: Design, attribute_index: int) -> list[Ints]:
    schema, groupings = design.schema, []
    for name in schema.names:
        if schema.resolve_attribute(name) is schema.attributes[attribute_index]:
            with suppress(InputError):  # a grouping can lie entirely outside the household population
                groupings.append(schema.parse_query(name).groups[attribute_index])
    return groupings


def compute_residuals(
    design: Design, ptable: PerturbationTable, threshold: int, targets: Sequence[View], views: Sequence[View]
) -> list[Residual]:
    """Return the residual of each of `targets` at its finest level of each geography, if all `views` are published."""
    exact_views = [View.from_table(Table(item.name, item.query, (item.level,))) for item in design.exact_invariants]
    root, finest = design.hierarchy.spine[0], []
    for view in targets:
        by_base = {level.base: level for level in sorted(view.levels, key=len)}
        levels = [level for level in by_base.values() if level is not root] or [root]
        finest += [view._replace(levels=(level,)) for level in levels]
    shares = compute_surviving_shares(finest, views, exact_views, root)
    # A count of 1 is proved if it is published above 0, and a margin and a sibling have opposite extremes of noise. The
    # other cells repeat it with `1 / share - 1` times its own precision, which approximates the number of such pairs.
    pair_probability = math.prod(ptable.tail_probabilities) * ptable.compute_shown_probability(1, threshold)
    residuals = []
    for view, share in zip(finest, shares, strict=True):
        proof_rate, factor = min(pair_probability * max(1 / share - 1, 0), 1), compute_size_factor(design, view)
        residuals.append(Residual(view, share * factor, share * factor * ptable.variance, proof_rate, factor < 1))
    return residuals


def compute_size_factor(design: Design, view: View) -> float:
    """Return the variance of the households that `view` implies relative to that of a cell, if it is lower; else 1.

    The persons in households of `s` members, summed over `m` cells and divided by `s`, have `m / s**2`. A band counts
    as its smallest size, since fewer than `2 * s` persons in it are one household.
    """
    size, cell_count = 1, 1
    for index, attribute in enumerate(design.schema.attributes):
        if view.universe != PERSONS or (layers := view.layers.get(index)) is None:
            continue
        if isinstance(derivation := design.households.derivations.get(attribute.name), HouseholdSize):
            for layer in layers:
                groups, first_categories = np.unique(layer, return_index=True)
                size = max(size, int(derivation.lower_bounds[first_categories[groups >= 0]].max(initial=1)))
        elif not attribute.is_of_household:
            member_layers = layers[:, design.households.members.groups[index] >= 0]
            if not (group_counts := [len(set(layer)) for layer in member_layers if layer.min() >= 0]):
                return 1  # a filter omits some members
            cell_count *= min(group_counts)
    return min(cell_count / size**2, 1)


def validate_residuals(residuals: Sequence[Residual], settings: CellKeySettings) -> None:
    """Raise `InputError` if one of `residuals` violates `min_residual_variance` or `max_proof_rate`."""
    if all(item.is_within_limits(settings) for item in residuals):
        return
    worst, proof_rate = min(residuals, key=lambda item: item.share), max(item.proof_rate for item in residuals)
    causes, accepted_limits = [], []
    if worst.variance < (min_variance := float(settings.min_residual_variance)):
        variance = math.ceil(10 * min_variance / worst.share) / 10
        if worst.is_of_implied_households:
            causes.append(
                'Its persons divided by their household size give the households; prefer unit = "households".'
            )
        causes.append(
            f"A reader can average its noise down to a variance of {worst.variance:.3f}, and min_residual_variance is "
            f"{min_variance:.3g}. Raise variance to {variance:g}, with max_noise at least {_get_max_noise(variance)}."
        )
        accepted_limits.append(f'min_residual_variance = "{math.floor(100 * worst.variance) / 100:g}"')
    if proof_rate > (max_rate := float(settings.max_proof_rate)):
        causes.append(
            f"The noise is often at its bound, so a reader can prove about {proof_rate:.1%} of its small counts, "
            f"and max_proof_rate is {max_rate:.3g}. Make max_noise at least {MAX_NOISE_RATIO} times the square root of "
            "variance."
        )
        accepted_limits.append(f'max_proof_rate = "{math.ceil(1000 * proof_rate) / 1000:g}"')
    requests = ", including those that on_demand can add," if settings.on_demand else ""
    raise InputError(
        f"cellkey: margins, subtotals, levels and overlapping tables{requests} repeat the counts of {worst.view.name} "
        f"by {worst.view.levels[0].name}. {' '.join(causes)} Or publish fewer of those. To accept that more small "
        f"counts are recovered, write {' and '.join(accepted_limits)}"
    )


def _get_max_noise(variance: float) -> int:
    return math.ceil(MAX_NOISE_RATIO * math.sqrt(variance))
