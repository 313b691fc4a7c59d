"""Controlled rounding: every cell becomes a multiple of the base, and the tables still add up.

Base cells are rounded, and published cells are their sums. If the slices form two nested chains, as in geography by
one attribute, the problem is a network, and every cell can go to an adjacent multiple. Otherwise that may be
impossible, and CP-SAT looks for a rounding within a wider bound that the config declares.
"""

from collections.abc import Sequence
from functools import partial
from itertools import combinations, product
from pathlib import Path
from typing import Annotated, Any, NamedTuple, override

import numpy as np
from pydantic import Field
lazy from ortools.sat.python import cp_model

from geography.arrays import Ints, compile_kernel
from invariants.solver_limits import TIME_LIMIT_VARIABLE, read_time_limit
from pipeline.config.base import NonNegativeInt
from pipeline.errors import InputError
from pipeline.methods.random_round import RoundSettings
from pipeline.model import Design
from pipeline.model.dataset import Dataset
from pipeline.privacy.keys import Key, Stream
from pipeline.steps.cell_system import CellSystem, Slice, list_slices
from pipeline.steps.noise_model import NoiseModel, create_rounding_model
from pipeline.steps.protocols import (
    MethodSummary,
    ProtectedTables,
    StepContext,
    StepSettings,
    TableProperties,
    TableStep,
)
from pipeline.steps.related_attributes import validate_no_joins

MAX_SEARCHED_CELLS = 50_000  # base cells, where the problem is not a network
_MAX_COMPARED_SLICES = 128
_DETERMINISTIC_TIME_LIMIT = 60.0  # for CP-SAT


class ControlledSettings(RoundSettings):
    """Where the tables do not form a network, every cell changes by less than `steps` times `base`."""

    steps: Annotated[NonNegativeInt, Field(ge=1, le=1000)] | None = None


class ControlledRound(TableStep):
    """Rounds the base cells to multiples of `base` and publishes their sums, so that the tables are additive."""

    summary = MethodSummary(
        "Controlled rounding",
        "Each count is rounded to a nearby multiple of the base, such that the tables still add up. An empty cell "
        "stays 0.",
    )

    def __init__(self, settings: StepSettings, design: Design, config_directory: Path) -> None:
        self.settings, self.design = ControlledSettings.from_mapping(settings), design
        slices = list_slices(design)
        self._chains = _split_into_chains(design, slices)
        self._is_network = sum(map(len, self._chains)) == len(slices)
        if not self._is_network and self.settings.steps is None:
            raise InputError(
                "these tables go beyond geography by one attribute, so a rounding to adjacent multiples need not "
                "exist. Declare a wider bound, such as steps = 2 for changes below twice the base, or remove tables"
            )

    @classmethod
    @override
    def get_properties(cls, public_settings: StepSettings, design: Design) -> TableProperties:
        return TableProperties(True, True, ("zero",), multiple_of=ControlledSettings.from_mapping(public_settings).base)

    @override
    def get_public_settings(self) -> dict[str, Any]:
        return {"base": self.settings.base, "steps": 1 if self._is_network else self.settings.steps}

    @override
    def validate_publishable(self) -> None:
        # With base 5, a count of 5 persons in households of five can only be one household.
        validate_no_joins(self.design, self.design.households.size_names)

    @override
    def validate_dataset(self, dataset: Dataset) -> None:
        cell_count = len(CellSystem(self.design, dataset.persons).base_counts)
        if not self._is_network and cell_count > MAX_SEARCHED_CELLS:
            raise InputError(
                f"the tables have {cell_count:,} non-empty finest cells, and beyond geography by one attribute "
                f"the limit is {MAX_SEARCHED_CELLS:,}. Publish coarser levels, or use random_round"
            )

    @override
    def get_noise_model(self) -> NoiseModel | None:
        return create_rounding_model(self.settings.base, is_keyed=False) if self._is_network else None

    @override
    def protect_tables(self, dataset: Dataset, key: Key, context: StepContext) -> ProtectedTables:
        base, steps = self.settings.base, self.get_public_settings()["steps"]
        with context.progress.track_stage("Rounding"):
            system = CellSystem(self.design, dataset.persons)
            counts = system.sum_by_cell(system.base_counts)
            rounded = _round_by_flow(system, counts, self._chains, base, Stream(key))
            if (np.abs(system.sum_by_cell(rounded) * base - counts) >= steps * base).any():
                rounded = _round_by_search(system, counts, rounded, base, steps)
        return ProtectedTables(partial(system.iterate_table_levels, system.sum_by_cell(rounded) * base))


def _split_into_chains(design: Design, slices: Sequence[Slice]) -> tuple[list[int], list[int]]:
    """Return the indices of `slices` in two nested chains, finest first. Slices that fit in neither are omitted."""
    slices = slices[:_MAX_COMPARED_SLICES]
    queries = [slice_.create_query(design) for slice_ in slices]
    refines = np.zeros((len(slices), len(slices)), bool)
    for fine, coarse in product(range(len(slices)), repeat=2):
        is_nested = design.hierarchy.nest_level(slices[fine].level, slices[coarse].level) is not None
        refines[fine, coarse] = is_nested and queries[fine].is_refinement_of(queries[coarse])
    crosses, colours = ~(refines | refines.T), np.full(len(slices), -1)
    for start in range(len(slices)):  # a two-colouring: slices that cross must be in different chains
        stack = [(start, 0)]
        while stack:
            index, colour = stack.pop()
            if colours[index] < 0:
                colours[index] = colour
                stack += [(other, 1 - colour) for other in np.flatnonzero(crosses[index] & (colours < 0)).tolist()]
    for first, second in combinations(range(len(slices)), 2):
        if crosses[first, second] and colours[first] == colours[second]:
            colours[second] = -1
    order = np.argsort(-refines.sum(axis=1), kind="stable")
    return order[colours[order] == 0].tolist(), order[colours[order] == 1].tolist()


class _Network(NamedTuple):
    """A directed graph. Node `n` is incident to the arcs `arcs[starts[n]:starts[n + 1]]`."""

    tails: Ints  # [arc]
    heads: Ints  # [arc]
    starts: Ints
    arcs: Ints


def _round_by_flow(system: CellSystem, counts: Ints, chains: Sequence[list[int]], base: int, stream: Stream) -> Ints:
    """Return the rounded base cells in units of `base`. `counts` has the true count of each cell of `system`.

    Each arc is one count. Flow runs down the first of `chains`, through the base cells, and up the second.
    """
    root, base_cell_count = system.size, len(system.base_counts)
    tails, heads, flows, finest_cells = [], [], [], []
    for is_upward, chain in enumerate(chains):
        parents = np.full(base_cell_count, root)
        for index in reversed(chain):
            cell_of_base = system.cells_of_base[:, index]
            cells, examples = np.unique(cell_of_base, return_index=True)
            cells, examples = cells[cells >= 0], examples[cells >= 0]
            tails.append(cells if is_upward else parents[examples])
            heads.append(parents[examples] if is_upward else cells)
            flows.append(counts[cells])
            parents = np.where(cell_of_base >= 0, cell_of_base, parents)
        finest_cells.append(parents)
    arc_tails, arc_heads = np.concatenate([finest_cells[0], *tails]), np.concatenate([finest_cells[1], *heads])
    floors, remainders = np.divmod(np.concatenate([system.base_counts, *flows]), base)
    endpoints = np.concatenate([arc_tails, arc_heads])
    order = np.argsort(endpoints, kind="stable")
    starts = np.searchsorted(endpoints[order], np.arange(root + 2))
    network = _Network(arc_tails, arc_heads, starts, order % max(len(arc_tails), 1))
    _cancel_cycles(network, remainders, base, stream.read_words(len(arc_tails)))
    rounded: Ints = floors[:base_cell_count] + remainders[:base_cell_count] // base
    return rounded


@compile_kernel
def _cancel_cycles(network: _Network, remainders: Ints, base: int, words: Ints) -> None:
    """Round each of `remainders` in place to 0 or `base`, without changing its expected value (Cox, 1987).

    A node with one fractional arc has another, so a walk along them ends in a cycle. Flow is pushed around that cycle
    until an arc is integral, in a direction that is drawn with one of the random 32-bit `words`.
    """
    tails, heads, starts, arcs = network
    first_fractional, step_of_node = starts.copy(), np.full(len(starts), -1)
    nodes, path = np.empty((2, len(starts) + 1), np.int64)
    word_index = 0
    for start in range(len(starts) - 1):
        length, nodes[0], step_of_node[start] = 0, start, 0
        while True:
            node, arc = nodes[length], -1
            for index in range(first_fractional[node], starts[node + 1]):
                if remainders[arcs[index]] % base == 0:
                    arcs[index], arcs[first_fractional[node]] = arcs[first_fractional[node]], arcs[index]
                    first_fractional[node] += 1
                elif length == 0 or arcs[index] != path[length - 1]:
                    arc = arcs[index]
                    break
            if arc < 0:
                break
            path[length], neighbour = arc, tails[arc] + heads[arc] - node
            length += 1
            if step_of_node[neighbour] < 0:
                nodes[length], step_of_node[neighbour] = neighbour, length
                continue
            forward = backward = base
            for step in range(step_of_node[neighbour], length):
                capacity = remainders[path[step]] if heads[path[step]] == nodes[step] else base - remainders[path[step]]
                forward, backward = min(forward, capacity), min(backward, base - capacity)
            push = forward if words[word_index] * (forward + backward) < backward * 2**32 else -backward
            word_index += 1
            for step in range(step_of_node[neighbour], length):
                remainders[path[step]] += -push if heads[path[step]] == nodes[step] else push
            for step in range(step_of_node[neighbour] + 1, length):
                step_of_node[nodes[step]] = -1
            length = step_of_node[neighbour]
        step_of_node[start] = -1


def _round_by_search(system: CellSystem, counts: Ints, hint: Ints, base: int, steps: int) -> Ints:
    """Return base cells in units of `base`, such that each cell is less than `steps * base` from its true count."""
    model, floors = cp_model.CpModel(), system.base_counts // base
    increments = [model.new_int_var(0, int(remainder > 0), "") for remainder in system.base_counts % base]
    for increment, value in zip(increments, (hint - floors).tolist(), strict=True):
        model.add_hint(increment, value)
    starts, members = system.list_members()
    for cell, deficit in enumerate((counts - system.sum_by_cell(floors) * base).tolist()):
        total = cp_model.LinearExpr.sum([increments[member] for member in members[starts[cell] : starts[cell + 1]]])
        model.add_linear_constraint(total, deficit // base - steps + 1, -(-deficit // base) + steps - 1)
    solver = cp_model.CpSolver()
    solver.parameters.num_workers, solver.parameters.interleave_search = 8, True  # interleaving is deterministic
    solver.parameters.max_deterministic_time = time_limit = read_time_limit(default=_DETERMINISTIC_TIME_LIMIT)
    solver.parameters.catch_sigint_signal = False
    status = solver.solve(model)
    if status == cp_model.UNKNOWN:
        raise InputError(
            f"no additive rounding was found with steps = {steps} within CP-SAT's deterministic time limit of "
            f"{time_limit:g}. Raise steps or {TIME_LIMIT_VARIABLE}, or publish fewer tables"
        )
    if status not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        raise InputError(f"no additive rounding was found with steps = {steps}. Raise steps, or publish fewer tables")
    rounded: Ints = floors + np.array([solver.value(increment) for increment in increments])
    return rounded
