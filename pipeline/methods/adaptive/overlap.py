"""The largest number of groups that one person can be in, from the public group list alone.

A person has between one and `column_count` distinct codes. They are in an "any" group if its set has one of them, and
in an "alone" group if it has them all. The "alone" groups of a person are therefore those that contain some
intersection of "alone" sets, and the codes lie in that intersection. The maximum is taken over all intersections, each
with a maximum coverage problem for the "any" sets.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, reduce
from operator import and_

lazy from ortools.sat.python import cp_model

from pipeline.errors import InputError

type _CodeSets = tuple[frozenset[int], ...]

_MAX_INTERSECTION_STEPS = 20_000_000
_MAX_SOLVER_TIME = 20.0  # for all calls together, in CP-SAT's deterministic units
_LIMIT_MESSAGE = "its sets overlap in too many ways to find how many groups one person can be in. Split the list"


@lru_cache(64)
def compute_max_memberships(alone_sets: _CodeSets, any_sets: _CodeSets, column_count: int) -> int:
    """Return the exact maximum, or raise `InputError` if finding it exceeds the work limits."""
    alone_masks, any_masks = invert_sets(alone_sets), invert_sets(any_sets)
    if column_count == 1:
        return max(
            (alone_masks[code].bit_count() + any_masks[code].bit_count() for code in [*alone_masks, *any_masks]),
            default=0,
        )
    best, open_problems = 0, []
    for codes in [frozenset(any_masks), *_iterate_intersections(alone_sets, alone_masks)]:
        alone_count = reduce(and_, (alone_masks[code] for code in codes)).bit_count() if codes else 0
        masks = sorted({any_masks[code] for code in codes})
        lower, upper = _bound_coverage(masks, column_count)
        best = max(best, alone_count + lower)
        open_problems.append((alone_count + upper, alone_count, masks))
    time_limit = _MAX_SOLVER_TIME
    for upper, alone_count, masks in sorted(open_problems, reverse=True):
        if upper > best:
            coverage, elapsed = _solve_coverage(masks, column_count, time_limit)
            best, time_limit = max(best, alone_count + coverage), max(time_limit - elapsed, 1e-6)
    return best


def invert_sets(sets: _CodeSets) -> defaultdict[int, int]:
    """Return, for each code, a bit mask of the `sets` that contain it."""
    masks = defaultdict[int, int](int)
    for index, codes in enumerate(sets):
        for code in codes:
            masks[code] |= 1 << index
    return masks


def iterate_bits(mask: int) -> Iterator[int]:
    """Yield the index of each bit of `mask` that is 1, from the highest."""
    while mask:
        yield (index := mask.bit_length() - 1)
        mask ^= 1 << index


def _iterate_intersections(sets: _CodeSets, masks: defaultdict[int, int]) -> Iterable[frozenset[int]]:
    """Return each distinct non-empty intersection of one or more of `sets`."""
    intersections, pending, step_count = set(sets), list(set(sets)), 0
    while pending:
        codes, overlapping = pending.pop(), 0
        for code in codes:
            overlapping |= masks[code]
        if (step_count := step_count + len(codes) * overlapping.bit_count()) > _MAX_INTERSECTION_STEPS:
            raise InputError(_LIMIT_MESSAGE)
        added = {codes & sets[index] for index in iterate_bits(overlapping)} - intersections
        intersections |= added
        pending += added
    return intersections


def _bound_coverage(masks: Sequence[int], mask_count: int) -> tuple[int, int]:
    """Return bounds on the bits that `mask_count` of `masks` can cover.

    The lower one is the greedy solution. Coverage is submodular, so each greedy prefix gives an upper one: its own
    coverage, plus the `mask_count` largest gains of one further mask.
    """
    covered, upper_bounds = 0, []
    for step in range(mask_count + 1):
        gains = sorted(((mask & ~covered).bit_count(), mask) for mask in masks)[-mask_count:]
        upper_bounds.append(covered.bit_count() + sum(gain for gain, _ in gains))
        if gains and step < mask_count:
            covered |= gains[-1][1]
    return covered.bit_count(), min(upper_bounds)


def _solve_coverage(masks: Sequence[int], mask_count: int, time_limit: float) -> tuple[int, float]:
    """Return the most bits that `mask_count` of `masks` cover, and the solver's deterministic time."""
    model, selections_by_bit = cp_model.CpModel(), defaultdict(list)
    selections = [model.new_bool_var("") for _ in masks]
    model.add(sum(selections) <= mask_count)
    for mask, selection in zip(masks, selections, strict=True):
        for bit in iterate_bits(mask):
            selections_by_bit[bit].append(selection)
    covered = [model.new_bool_var("") for _ in selections_by_bit]
    for is_covered, bit_selections in zip(covered, selections_by_bit.values(), strict=True):
        model.add(is_covered <= sum(bit_selections))
    model.maximize(sum(covered))
    solver = cp_model.CpSolver()
    solver.parameters.num_workers, solver.parameters.linearization_level = 1, 2
    solver.parameters.max_deterministic_time = time_limit
    if solver.solve(model) != cp_model.OPTIMAL:
        raise InputError(_LIMIT_MESSAGE)
    return round(solver.objective_value), solver.deterministic_time
