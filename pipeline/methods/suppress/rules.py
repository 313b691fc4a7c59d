"""Sensitivity rules: which cells are sensitive, and the protection interval of each."""

from fractions import Fraction

import numpy as np
from scipy import sparse

from geography.arrays import Bools, Ints
from pipeline.methods.suppress.contributors import Contributions, find_leading_bases, rank_contributors
from pipeline.methods.suppress.settings import SuppressSettings
from pipeline.steps.audit.requirements import Insiders, Requirements
from pipeline.steps.cell_system import CellSystem, sum_by_label
lazy from invariants.programs import solve_linear_program


def apply_count_rules(
    settings: SuppressSettings,
    system: CellSystem,
    base_cells: Ints,
    group_cells: Ints,
    contributions: Contributions | None,
) -> Requirements:
    """Return the requirements on counts, from the threshold rule and the group disclosure rule.

    `base_cells` has the cell that consists of each base cell alone. Any set of units below the threshold contains
    such a cell that is below it too, so their upper targets protect every union. `group_cells` are empty cells that
    must be able to hold a unit. `contributions` matter only if they have holdings, which know their own units.
    """
    counts, is_published = system.sum_by_cell(system.base_counts), np.arange(system.size) < system.published_count
    is_small = (counts > 0) & (counts < settings.threshold)
    upper_targets, lower_targets = np.where(is_small, settings.threshold, counts), counts.copy()
    upper_targets[group_cells] = 1
    reducible = np.flatnonzero(is_small & is_published & (counts > 1))
    lower_targets[reducible] = _compute_min_counts(system, counts, reducible)
    if contributions and contributions.holdings is not None:
        ranking = rank_contributors(system, contributions._replace(amounts=np.ones_like(contributions.amounts)), 1)
        insiders = _build_insiders(system, base_cells, ranking.contributor_counts, counts, ranking.largest[:, 0])
        insiders = insiders._replace(collude=True)
    else:
        insiders = _build_insiders(system, base_cells, counts, counts, np.minimum(counts, 1))
    return Requirements(
        name="count",
        base_values=system.base_counts,
        values=counts,
        floors=(is_published & (counts > 0)).astype(np.int8),
        lower_targets=lower_targets,
        upper_targets=upper_targets,
        resists_insiders=is_small & np.isin(np.arange(system.size), base_cells),
        insiders=insiders,
        is_fixed=np.zeros(system.size, bool),
    )


def restrict_counts_to_sums(
    system: CellSystem, counts: Requirements, sums: Requirements, base_sums: Ints
) -> Requirements:
    """Return the upper targets of `counts` for a reader who also sees `sums`.

    `base_sums` are the true sums of the base cells, or others with the same sum in every published cell. A witness
    leaves a unit in each cell where they are positive, published or not, so they are valid with it. An insider may see
    that such a sum exceeds their own amount, so for them the cell also keeps another unit. The insider of a base cell
    whose sum is not the true one could refute it, and so is left to another measure.
    """
    values, insiders = system.sum_by_cell(base_sums), counts.insiders
    if (base_sums < 0).any() or (values != sums.values)[: system.published_count].any():
        raise ArithmeticError("the alternative sums of the base cells disagree with the published sums")
    owners = np.where((base_sums == sums.base_values)[insiders.owners], insiders.owners, -1)
    minima = np.minimum(insiders.minima + ((values > 0) & (owners >= 0)), counts.values)
    return counts._replace(
        floors=np.maximum(counts.floors, values > 0),
        lower_targets=counts.values,
        insiders=insiders._replace(owners=owners, minima=minima),
    )


def apply_sum_rules(
    settings: SuppressSettings, system: CellSystem, base_cells: Ints, contributions: Contributions
) -> list[Requirements]:
    """Return the requirements on sums, from the threshold, p% and dominance rules. The last has all sensitive cells.

    `base_cells` is as in `apply_count_rules`. A witness for a protection interval puts no amount in an empty cell, so
    the true counts remain valid with it.

    A union fails the p% rule only if a contributor can bound the base cell of its largest amount, so the insiders
    cover all unions. The n largest amounts of a union lie in at most n base cells. It passes a dominance rule if one
    of those can increase by n times its deficit while no deficit of the others appears or grows.
    """
    contributions = contributions.select_rows(contributions.has_amount)
    base_sums = sum_by_label(contributions.bases, contributions.amounts, len(system.base_counts))
    sums, depth = system.sum_by_cell(base_sums), max([2, *(rule.n for rule in settings.dominance)])
    protected = ranking = rank_contributors(system, contributions, depth)
    unwaived = contributions.select_rows(~contributions.is_waived)
    if contributions.is_waived.any():
        protected = rank_contributors(system, unwaived, 2)
    # The largest contributor without a waiver is protected against the largest other one.
    subjects = protected.largest[:, 0]
    attackers = np.where(ranking.largest[:, 0] == subjects, ranking.largest[:, 1], ranking.largest[:, 0])
    is_base_cell, has_few = np.isin(np.arange(system.size), base_cells), ranking.contributor_counts < settings.threshold
    margins = _compute_protection_levels(settings, subjects, sums - subjects - attackers, sums, has_few)
    top_sums = ranking.largest.cumsum(axis=1)
    minima = top_sums[:, 0 if contributions.holdings is None else 1]  # a holding may be there beside the attacker
    for rule in settings.dominance:
        safe_sums = _multiply_ceil(top_sums[:, rule.n - 1], 100 / rule.k)
        margins = np.maximum(margins, (safe_sums - sums) * np.where(is_base_cell, rule.n, 1))
        if rule.n > 1:
            minima = np.maximum(minima, np.minimum(safe_sums, sums))
    margins *= protected.contributor_counts > 0
    insiders = _build_insiders(system, base_cells, ranking.contributor_counts, sums, minima)
    insiders = insiders._replace(collude=depth > 2 or contributions.holdings is not None)
    is_empty = system.sum_by_cell(system.base_counts) == 0
    intervals = Requirements(
        name="sum",
        base_values=base_sums,
        values=sums,
        floors=np.zeros(system.size, np.int8),
        lower_targets=np.maximum(sums - margins, 0),
        upper_targets=sums + margins,
        resists_insiders=(margins > 0) & is_base_cell,
        insiders=insiders,
        is_fixed=is_empty,
        must_vary=not is_empty.any(),
    )
    no_cells = np.zeros(system.size, bool)
    no_intervals = intervals._replace(lower_targets=sums, upper_targets=sums, resists_insiders=no_cells)
    # The sum of an empty null must vary too, which needs witnesses that may change empty cells.
    measures = [] if intervals.must_vary else [no_intervals._replace(is_fixed=no_cells, must_vary=True)]
    if contributions.holdings is None:
        return [*measures, intervals]
    # A holding's sum in a larger cell is at risk too.
    first, second = (_exempt_bases(insiders, base_cells, bases) for bases in find_leading_bases(system, unwaived).T)
    # Where the largest holding's knowledge is exempt, the second largest needs a witness that agrees with it.
    seconds, remainders = protected.largest[:, 1], sums - subjects
    levels = _compute_protection_levels(settings, seconds, remainders - seconds, remainders, has_few)
    levels *= (first.owners != insiders.owners) & (protected.contributor_counts > 1)
    if levels.any():
        measures.append(
            no_intervals._replace(
                upper_targets=sums + levels, resists_insiders=levels > 0, insiders=second, must_vary=False
            )
        )
    return [*measures, intervals._replace(resists_insiders=margins > 0, insiders=first)]


def _compute_protection_levels(
    settings: SuppressSettings, subjects: Ints, remainders: Ints, sums: Ints, has_few: Bools
) -> Ints:
    """Return the protection levels under the p% rule, and where `has_few` is set, under `safety` percent of `sums`.

    `remainders` are the amounts of all contributors other than the subject and the attacker.
    """
    # The attacker must not bound `subjects` to within p%, and never exactly, even if they are 0.
    p_levels = np.maximum(_multiply_ceil(subjects, settings.effective_p / 100), 1) - remainders
    levels: Ints = np.maximum(p_levels, has_few * np.maximum(_multiply_ceil(sums, settings.safety / 100), 1))
    return levels


def _exempt_bases(insiders: Insiders, base_cells: Ints, bases: Ints) -> Insiders:
    """Return `insiders` with `bases[cell]` as the owner of each cell that has none, if that base cell is exact.

    A witness for the cell may then increase that base cell, whose only contributor is the one to be protected.
    """
    is_exempt = (insiders.owners < 0) & np.append(insiders.is_exact[base_cells], False)[bases]
    return insiders._replace(owners=np.where(is_exempt, bases, insiders.owners).astype(np.int32))


def _build_insiders(
    system: CellSystem, base_cells: Ints, contributor_counts: Ints, values: Ints, minima: Ints
) -> Insiders:
    """Return insiders who know `minima` of their base cell, and the value of each cell with no other contributor."""
    base_contributors = contributor_counts[base_cells]
    is_exact = system.sum_by_cell(base_contributors) == 1
    owners = np.where(is_exact, system.sum_by_cell(np.arange(len(base_cells)) * (base_contributors > 0)), -1)
    occupied = np.flatnonzero(base_contributors)
    owners[base_cells[occupied]] = occupied
    # A holding that is alone in a cell with several of its base cells knows that the other base cells there are 0.
    is_spanned = np.append((contributor_counts == 1) & ~is_exact, False)
    known_zeros = np.flatnonzero((base_contributors == 0) & is_spanned[system.cells_of_base].any(axis=1))
    owners[base_cells[known_zeros]], is_exact[base_cells[known_zeros]] = known_zeros, True
    return Insiders(owners.astype(np.int32), np.where(is_exact, values, minima * (owners >= 0)), is_exact)


def _compute_min_counts(system: CellSystem, counts: Ints, cells: Ints) -> Ints:
    """Return the smallest count of each of `cells` that leaves a unit in every non-empty published cell inside it."""
    is_occupied = system.base_counts > 0
    is_alone = np.zeros(len(is_occupied), bool)  # the only non-empty base cell of a published cell
    for published in system.cells_of_base.T[: len(system.slices)]:
        is_alone |= is_occupied & (published >= 0) & (counts[published] == system.base_counts)
    sizes, min_counts = (system.sum_by_cell(mask.astype(np.int64))[cells] for mask in (is_occupied, is_alone))
    unresolved = np.flatnonzero((sizes > min_counts + 1) & (sizes > 2))
    min_counts = np.maximum(min_counts, 1)
    starts, members = system.list_members() if len(unresolved) else (cells, cells)
    for index, cell in zip(unresolved.tolist(), cells[unresolved].tolist(), strict=True):
        bases = members[starts[cell] : starts[cell + 1]]
        bases = bases[is_occupied[bases]]
        containing = system.cells_of_base[bases, : len(system.slices)]
        columns, slices = np.nonzero(containing >= 0)
        touched, rows = np.unique(containing[columns, slices], return_inverse=True)
        matrix = sparse.csr_matrix((np.ones(len(rows)), (rows, columns)))
        matrix = matrix[matrix @ system.base_counts[bases] == counts[touched]]
        row_count, row_sizes = matrix.shape[0], np.diff(matrix.indptr)
        if (row_sizes == len(bases)).all():
            min_counts[index] = 1
        else:  # a minimum hitting set
            costs = np.append(np.ones(len(bases)), np.zeros(row_count))
            equations = sparse.hstack([matrix, -sparse.eye(row_count)], format="csr")
            lower, upper = np.zeros(len(costs)), np.full(len(costs), np.inf)
            solution = solve_linear_program(costs, equations, np.ones(row_count), lower, upper, len(bases))
            if solution is None:
                raise ArithmeticError("the solver found no minimum count for a cell, though one exists")
            min_counts[index] = round(float(costs @ solution))
    return min_counts


def _multiply_ceil(values: Ints, factor: Fraction) -> Ints:
    """Return the ceiling of `values * factor`, in exact arithmetic."""
    fits = max(int(values.max(initial=1)) * factor.numerator, factor.denominator) < 2**63
    products: Ints = -(-(values if fits else values.astype(object)) * factor.numerator // factor.denominator)
    return products.astype(np.int64)
