"""Simulated annealing over the base cells, to minimise the deviation of the published cells.

A move changes one base cell, transfers units between two, or does so in opposite directions in two areas, which
leaves the totals of both areas and of both categories as they are. Large published cells would block most moves, so
their weights start low and rise as the temperature falls.
"""

from typing import NamedTuple

import numpy as np

from geography.arrays import Floats, Ints, compile_kernel, compute_offsets
from pipeline.privacy.keys import Stream
from pipeline.steps.cell_system import CellSystem

_STAGE_COUNT = 100
_MOVES_PER_SMALL_CELL = 4_000
_MAX_UPDATES = 4e9  # moves times slices, which bounds the time
_MIN_MOVES_PER_SMALL_CELL = 200
_FIRST_TEMPERATURE, _LAST_TEMPERATURE = 1.5, 0.2
_QUADRATIC_COST = 0.3  # relative to the absolute deviation
_WINDOW = 4  # a partner of the same cell type is at most this many areas away


class _Neighbours(NamedTuple):
    """The base cells of one area are consecutive, and `by_type` lists all base cells by cell type and then by area."""

    areas: Ints
    area_starts: Ints
    cell_types: Ints
    by_type: Ints
    rank_by_type: Ints  # the inverse of `by_type`


class _State(NamedTuple):
    """The rounded `values` and their bounds by base cell, and the `deviations` and `weights` by published cell."""

    values: Ints
    lower: Ints
    upper: Ints
    cells_of_base: Ints
    deviations: Ints
    weights: Floats


def round_small_cells(system: CellSystem, base: int, adjust_large: bool, stream: Stream) -> Ints:
    """Return new counts of the base cells. One below `base` becomes 0 or `base`; any other stays at least `base`."""
    true = system.base_counts
    is_small = true < base
    if not (small_count := int((is_small & (true > 0)).sum())):
        return true
    words = stream.read_words(len(true) + 2 * _STAGE_COUNT).astype(np.uint64)
    values = np.where(is_small, base * (words[: len(true)] % np.uint64(base) < true), true)
    slack = (base - 1) * adjust_large
    lower, upper = (
        np.where(is_small, 0, np.maximum(true - slack, base)),
        np.where(is_small, base * (true > 0), true + slack),
    )
    # The index -1 of `cells_of_base` is an extra cell of weight 0.
    deviations, weights = np.append(system.sum_by_cell(values - true), 0), np.zeros(system.size + 1)
    state = _State(values, lower, upper, system.cells_of_base, deviations, weights)
    by_type = np.argsort(system.cell_type_of_base, kind="stable")
    area_starts = compute_offsets(np.bincount(system.area_of_base))
    neighbours = _Neighbours(system.area_of_base, area_starts, system.cell_type_of_base, by_type, np.argsort(by_type))
    sizes = np.maximum(system.sum_by_cell(np.ones(len(true), np.int64)) / 16, 1)
    move_count = min(_MOVES_PER_SMALL_CELL * small_count, _MAX_UPDATES / len(system.slices))
    move_count = max(move_count, _MIN_MOVES_PER_SMALL_CELL * small_count)
    seeds = words[len(true) :: 2] << np.uint64(32) | words[len(true) + 1 :: 2]
    for seed, progress in zip(seeds[:, None], np.linspace(0, 1, _STAGE_COUNT), strict=True):
        weights[:-1] = sizes ** -min(1, 2.5 * (1 - progress))
        temperature = _FIRST_TEMPERATURE * (_LAST_TEMPERATURE / _FIRST_TEMPERATURE) ** progress
        _anneal_stage(state, neighbours, base, temperature, int(move_count / _STAGE_COUNT), seed)
    return values


@compile_kernel
def _anneal_stage(
    state: _State, neighbours: _Neighbours, base: int, temperature: float, move_count: int, words: Ints
) -> None:
    """Try `move_count` moves, and keep each by the Metropolis rule. Each has a hash of `words[0]` and its index."""
    values, lower, upper, cells_of_base, deviations, weights = state
    areas, area_starts, cell_types, by_type, rank_by_type = neighbours
    members, changes = np.empty(4, np.int64), np.empty(4, np.int64)
    for move in range(move_count):
        bits = words[0] + np.uint64(move) * np.uint64(0x9E3779B97F4A7C15)
        for _ in range(3):
            bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
        draw, first = np.int64(bits >> np.uint64(1)), (move + np.int64(words[0] >> np.uint64(2))) % len(values)
        move_type, step, offset, choice = draw >> 60, draw >> 52 & 255, draw >> 44 & 255, draw >> 24 & 0xFFFFF
        members[0] = first
        members[1] = members[2] = members[3] = -1  # of the same area, of the same cell type, and the fourth corner
        if move_type in (1, 2) or move_type > 4:
            members[1] = area_starts[areas[first]] + choice % (
                area_starts[areas[first] + 1] - area_starts[areas[first]]
            )
        if move_type > 2:
            distance = offset % (2 * _WINDOW) - _WINDOW
            members[2] = by_type[(rank_by_type[first] + distance + (distance >= 0)) % len(values)]
        if move_type > 4:
            for other in range(area_starts[areas[members[2]]], area_starts[areas[members[2]] + 1]):
                if cell_types[other] == cell_types[members[1]]:
                    members[3] = other
        amount = (1 + (step >> 1) % (base - 1)) * (1 - 2 * (step & 1))
        if lower[first] == 0:
            amount = upper[first] - 2 * values[first]
        cost = 0.0
        for position in range(8):  # apply the changes, and then undo them unless the move is accepted
            if position == 4 and cost <= -temperature * np.log(((draw & 0xFFFFFF) + 1) / 2**24):
                break
            member = members[position % 4]
            if member < 0:
                continue
            if position < 4:
                target = values[member] + (amount if position in (0, 3) else -amount)
                if lower[member] == 0:
                    target = upper[member] * (target > values[member])
                changes[position] = min(max(target, lower[member]), upper[member]) - values[member]
            change = changes[position] if position < 4 else -changes[position - 4]
            if change:
                values[member] += change
                for index in range(cells_of_base.shape[1]):
                    cell = cells_of_base[member, index]
                    old = deviations[cell]
                    deviations[cell] = new = old + change
                    cost += weights[cell] * (abs(new) - abs(old) + _QUADRATIC_COST * (new * new - old * old))
