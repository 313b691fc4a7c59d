"""The arrays on which the assignment of persons to households works. All of them derive from protected estimates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from geography.arrays import Floats, Ints, compile_kernel

type Records = Any  # a structured array, whose fields compiled code reads as attributes

# The first two counters of a household. Each further counter belongs to one `MemberLimit`.
MEMBERS, HOUSEHOLDERS, FIRST_LIMIT = 0, 1, 2
NONE = -1  # no person, household or cell
INVALID = -2  # the cell of a household whose members fit no cell
NOBODY = 0  # the kind that no counter counts
REMOVAL, ADDITION = 0, 1  # the columns of `Objective.prices`
SAMPLE_COUNT = 6  # so that up to 3 categories are equally likely


def _create_dtype(integers: str, floats: str = "") -> np.dtype[Any]:
    return np.dtype([(name, np.int64) for name in integers.split()] + [(name, float) for name in floats.split()])


# `flags` has a bit for each counter that counts the person. `offset` is the term that a householder adds to the index
# of the household's cell; 0 for other persons, and negative for a householder who is in no category of an attribute.
# `atom` is `NONE` for a structural zero or a person who is in no household.
KIND = _create_dtype("flags offset atom")
# `household` is `NONE` until the person is assigned. `demand` is their number of proposals in the current pass.
PERSON = _create_dtype("cell estimated_cell kind household", "demand")
# `cell` is `NONE` if it has no members. `offset` is a sum over the members. `target` is the estimated
# household from which it started, `key` is that one's entry of `Rules.keys`, and `householder` its latest householder.
# During filling, `satisfied` and `full` are the bit masks of the counters at the lower and upper limits of `target`.
# `demand` is the number of proposals for each member in the current pass.
HOUSEHOLD = _create_dtype("cell target key offset householder satisfied full", "demand")
# `spare` is an unused household. `residual` is the sum of the absolute `Objective.differences` that have a weight.
LEAF = _create_dtype(
    "first_person person_count first_household target_count household_count max_household_count spare residual", "scale"
)
# In a leaf of n persons, a slot's weight is LEAF.scale * (precision + prior_weight / (share * n + a pseudocount)).
# `window_difference` is the sum over the window's leaves, plus what earlier windows have carried over.
# Each person or household in the slot gets `demand` * (`BASE_EXCESS` + any excess of their leaf) proposals in a pass.
SLOT = _create_dtype("", "precision prior_weight share window_weight window_difference demand")


def compile_inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `compile_inner_kernel`, but inlined, since passing these tuples of arrays costs more than a short call."""
    return compile_kernel(function, _nrt=False, no_cfunc_wrapper=True, no_cpython_wrapper=True, forceinline=True)


class Rules(NamedTuple):
    """Which members a household of each cell can have.

    An *atom* is a set of person cells that no invariant tells apart, so that a person can be relabelled within it.

    Attributes:
        kind_of_cell: By person cell, its index in `kinds`.
        kinds: Of dtype `KIND`: the classes of persons that the definitions of households or the atoms tell apart.
        keys: By person cell, the cell of `create_key_query` that a householder's household is in, and otherwise `NONE`.
        fallbacks: By atom, a person cell that can live alone, its `Move.preferred`, and a person cell that is no
            householder and that no rule on members limits.
        person_axes: The stride and the size of each attribute of persons, [attribute, 2].
        role_attributes: The attributes of persons that most proposals relabel.
        household_axes: The stride, the size, the first and the end counter, and whether the householder determines it,
            of each household attribute, [attribute, 5].
        limited_axes: The rows of `household_axes` that have counters.
        declared_attributes: The household attributes that the members do not determine.
        free_attributes: Those that have no counters.
        limit_attributes: By counter, the household attribute whose category limits it.
        fill_order: The counters of the limits, from the one that counts the fewest cells.
        limits: The lower and upper limit, [category, counter, 2].
        max_counts: By counter, a count that the limits treat like all larger ones.
        possible_cells: The bitset, in bytes, of the household cells that no structural zero rules out.
        size_counter: The counter whose limits are the sizes of households, or `NONE`.
        householder_count: The number of householders in a household: 1, or 0 if the config defines none.
    """

    kind_of_cell: Ints
    kinds: Records
    keys: Ints
    fallbacks: Ints
    person_axes: Ints
    role_attributes: Ints
    household_axes: Ints
    limited_axes: Ints
    declared_attributes: Ints
    free_attributes: Ints
    limit_attributes: Ints
    fill_order: Ints
    limits: Ints
    max_counts: Ints
    possible_cells: Ints
    size_counter: int
    householder_count: int

    @property
    def atoms(self) -> Ints:
        """The `KIND.atom` of each person cell."""
        atoms: Ints = self.kinds["atom"].astype(np.int32)[self.kind_of_cell]
        return atoms


class Objective(NamedTuple):
    """A weighted sum of squared differences from the estimates, over *slots*: the cells of the tracked queries.

    Attributes:
        person_slots: The slot of each [person cell, tracked query]. The last row, that of `NONE`, has no weight.
        household_slots: The same for household cells.
        slots: Of dtype `SLOT`.
        differences: The count minus its estimate, [leaf of the window, slot].
        prices: By slot, the change in the cost of the window's sum if it loses or gains one.
        mean_excess: By how much the size of a household in a class of several sizes exceeds the smallest, on average.
        excess_weight: The cost of a size that is one standard deviation from that.
        relabelling_cost: The cost of each person whose cell is not the estimated one.
    """

    person_slots: Ints
    household_slots: Ints
    slots: Records
    differences: Ints
    prices: Floats
    mean_excess: float
    excess_weight: float
    relabelling_cost: float


class Assignment(NamedTuple):
    """The persons and households of a *window*: consecutive sibling leaves that are solved together.

    Attributes:
        leaves: Of dtype `LEAF`.
        persons: Of dtype `PERSON`.
        households: Of dtype `HOUSEHOLD`. A leaf has one more than it has persons, so that one is always unused.
        counts: The members that each counter counts, [household, counter].
        cache: Each row has a hash of the counts of one attribute, and `SAMPLE_COUNT` of the categories that they allow.
        random_state: One integer.
    """

    leaves: Records
    persons: Records
    households: Records
    counts: Ints
    cache: Ints
    random_state: Ints


class Move(NamedTuple):
    """Gives `person` the `cell` and moves them to `household`.

    Attributes:
        other: A second person, or `NONE`. They are unassigned, or in the old or the new household of `person`.
        other_cell: The new cell of `other`.
        other_household: The new household of `other`, which is one of those two.
        preferred: The cell, less its `HOUSEHOLD.offset`, that `household` keeps as far as its members allow.
        salt: Selects among the categories that the members allow.
    """

    person: int
    cell: int
    household: int
    other: int
    other_cell: int
    other_household: int
    preferred: int
    salt: int
