"""What is sampled and what is observed: the cells, the leaves, the measurements and the invariants."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from geography import Histogram, Level
from geography.arrays import Bools, Floats, Ints
from pipeline.errors import InputError
from pipeline.estimation.problem import find_possible_cells
from pipeline.inference.posterior.moves import EXACT_PRECISION
from pipeline.model import Design, Query
from pipeline.model.invariant import ExactInvariant
from pipeline.model.measurements import PublishedMeasurements, list_on_demand_queries

MAX_JOINT_CELLS = 4096  # a schema with more cells is sampled one table at a time
MAX_COUNTS = 300_000_000  # cells times leaves
_MIN_RELIABILITY = 0.15  # the share of a typical person's measurement's variance that is not noise
_MAX_NOISE = 60  # a standard deviation. The chain's autocorrelation time grows in proportion to it
_NEGLIGIBLE_RATIO, _MAX_OCCUPIED_CELLS = 10, 8


class Observation(NamedTuple):
    """A query of the sampled cells that is observed in the areas at `depth`.

    Attributes:
        depth: The index into the spine.
        query: The measured query or the invariant's, summed over what the sampled cells do not distinguish.
        precisions: The inverse variance of each area's values: 0 if it is not measured, or `EXACT_PRECISION`.
        source: The position of the query in the layout of the measurements, or the invariant's counts.
    """

    depth: int
    query: Query
    precisions: Floats
    source: int | Histogram

    @property
    def is_exact(self) -> bool:
        """Whether it is an exact invariant."""
        return isinstance(self.source, Histogram)


class Bound(NamedTuple):
    """Limits on the sum of the cells that `is_member` marks, each of shape [leaf]."""

    is_member: Bools
    lower: Ints
    upper: Ints
    unit_counts: Ints


@dataclass(frozen=True, eq=False)
class Model:
    """The inputs of the sampler.

    Attributes:
        measurements: The published measurements.
        space: The sampled cells.
        levels: The spine from the root to the sampled areas, which are called leaves.
        observations: What is observed of them.
        initial_counts: Counts [leaf, cell] that satisfy the invariants.
    """

    measurements: PublishedMeasurements
    space: Query
    levels: Sequence[Level]
    observations: Sequence[Observation]
    initial_counts: Histogram

    @property
    def design(self) -> Design:
        """The design on the measured spine."""
        return self.measurements.design

    def map_ancestors(self) -> Ints:
        """Return the index of each leaf's ancestor, [leaf, depth]."""
        firsts = self.levels[-1].starts[:-1]
        return np.column_stack([np.searchsorted(level.starts, firsts, "right") - 1 for level in self.levels])

    def map_off_spine_areas(self) -> list[Ints]:
        """Return the index of each leaf's area in each off-spine level, or -1."""
        firsts = self.levels[-1].starts[:-1]
        return [level.map_leaves_to_areas()[firsts] for level in self.design.hierarchy.off_spine]

    def find_possible_cells(self) -> Bools:
        """Return a mask of the cells that no structural zero rules out."""
        return find_possible_cells(self.design, self.space)

    def list_bounds(self) -> list[Bound]:
        """Return the bound invariants, summed over each leaf."""
        leaves, bounds = self.levels[-1], []
        for bound in self.design.bounds:
            is_member, (lower, upper) = bound.query.map_cells_from(self.space) >= 0, bound.get_bounds(leaves)
            bounds.append(Bound(is_member, lower[:, 0], upper[:, 0], leaves.sum_leaves(bound.unit_counts)))
        return bounds

    def iterate_values(self) -> Iterator[tuple[int, slice, Ints]]:
        """Yield the index of each observation, with ranges of its areas and their values [area, cell]."""
        measurements = self.measurements
        for depth in {observation.depth for observation in self.observations}:
            layout = measurements.layouts[depth]
            for first, last in measurements.iterate_area_ranges(depth):
                rows = measurements.slice_areas(depth, first, last)()
                for index, (_, query, _, source) in enumerate(self.observations):
                    if self.observations[index].depth != depth:
                        continue
                    if isinstance(source, Histogram):
                        yield index, slice(first, last), source.slice_areas(first, last).to_dense()
                        continue
                    values = rows[:, layout.column_offsets[source] : layout.column_offsets[source + 1]]
                    cell_map = query.map_cells_from(measurements.queries[layout.query_indices[source]])
                    if not np.array_equal(cell_map, np.arange(len(cell_map))):
                        values = Histogram.from_dense(values).project_cells(cell_map, query.size).to_dense()
                    yield index, slice(first, last), values


class ModelBuilder:
    """Builds the models of one universe.

    Args:
        measurements: Its published measurements.
        exact_counts: The true counts of each exact invariant, on the measured spine.
        read_estimates: Returns counts by leaf of the measured spine and detailed cell that satisfy the invariants.

    Attributes:
        measurements: The published measurements.
        design: The design on the measured spine.
    """

    def __init__(
        self,
        measurements: PublishedMeasurements,
        exact_counts: dict[ExactInvariant, Histogram],
        read_estimates: Callable[[], Histogram],
    ) -> None:
        self.measurements, self._exact_counts, self.design = measurements, exact_counts, measurements.design
        if self.is_joint:  # before the estimates, which can take as long as the run
            _validate_size(self.design.schema.detailed, self.design.hierarchy.finest)
        self._estimates = read_estimates()

    @property
    def is_joint(self) -> bool:
        """Whether one model has all cells of the schema."""
        return self.design.schema.detailed.size <= MAX_JOINT_CELLS and not list_on_demand_queries(self.measurements)

    def build_model(self, target: Query) -> Model:
        """Return the model of all cells if `is_joint`, and otherwise of the attributes of `target`."""
        spine, space = self.design.hierarchy.spine, self._select_space(target)
        levels = spine if self.is_joint else spine[: self.find_max_depth(target) + 1]
        _validate_size(space, levels[-1])
        observations = _drop_negligible(list(self._iterate_observations(space, len(levels) - 1)))
        _validate_invariants([observation for observation in observations if observation.is_exact])
        return Model(self.measurements, space, levels, observations, self._aggregate_estimates(space, levels[-1]))

    def find_max_depth(self, target: Query) -> int:
        """Return the last depth at which the measurements show how `target` varies between areas.

        Below it the posterior would only repeat a prior whose dispersion cannot be learned, or would mix too slowly.
        """
        spine = self.design.hierarchy.spine
        observations = self._iterate_observations(self._select_space(target), len(spine) - 1)
        for depth, query, precisions, _ in sorted(observations, key=lambda item: (-item.depth, item.query.size)):
            if not query.is_refinement_of(target):
                continue
            # An only child is measured through its parent.
            last = max(index for index, level in enumerate(spine) if len(level) == len(spine[depth]))
            estimates = self._aggregate_estimates(query, spine[depth])
            counts = estimates.counts * (precisions[estimates.areas] > 0)
            signal = (2 * counts + (counts / 4) ** 2) * precisions[estimates.areas]
            is_reliable = counts @ (signal / (1 + signal)) >= _MIN_RELIABILITY * counts.sum()
            if is_reliable and precisions.any() and precisions[precisions > 0].min() * _MAX_NOISE**2 >= 1:
                return last
        names = dict.fromkeys(query.name for _, _, query in self._iterate_measured())
        raise InputError(
            f"no query that was drawn in every cell measures the cells of {target.name} precisely enough for a "
            "posterior. Use `query` without --posterior, or ask for sums of the cells of one of: "
            f"{'; '.join(names) or 'total'}"
        )

    def _select_space(self, target: Query) -> Query:
        design = self.design
        if self.is_joint:
            return design.schema.detailed
        attributes = {index for index, groups in enumerate(target.groups) if groups.any()}
        queries = [query for _, _, query in self._iterate_measured()] + [exact.query for exact in self._exact_counts]
        kept = (query.keep_attributes(attributes) for query in queries)
        return design.schema.find_common_refinement([target, *kept, *(bound.query for bound in design.bounds)])

    def _aggregate_estimates(self, query: Query, level: Level) -> Histogram:
        cell_map = query.map_cells_from(self.design.schema.detailed)
        return self._estimates.project_cells(cell_map, query.size).aggregate_leaves(level)

    def _iterate_measured(self) -> Iterator[tuple[int, int, Query]]:
        """Yield the depth, the position in its layout, and the query of each measurement of every cell."""
        for depth, layout in enumerate(self.measurements.layouts):
            for position, index in enumerate(layout.query_indices.tolist()):
                yield depth, position, self.measurements.queries[index]

    def _iterate_observations(self, space: Query, max_depth: int) -> Iterator[Observation]:
        hierarchy = self.design.hierarchy
        for depth, position, query in self._iterate_measured():
            if depth <= max_depth and (common := query.find_common_coarsening(space)):
                layout, cell_map = self.measurements.layouts[depth], common.map_cells_from(query)
                summand_counts = np.bincount(cell_map[cell_map >= 0])
                if (summand_counts == 1).all():  # the parameter of a discrete Gaussian gives its exact likelihood
                    precisions = 1 / layout.variances[:, position]
                else:
                    precisions = layout.precisions[:, position] / summand_counts.max()
                yield Observation(depth, common, precisions[layout.profile], position)
        for exact, counts in self._exact_counts.items():
            if common := exact.query.find_common_coarsening(space):
                level = hierarchy.spine[depth := min(hierarchy.spine.index(exact.level), max_depth)]
                counts = counts.project_cells(common.map_cells_from(exact.query), common.size)
                counts = counts.merge_areas(np.searchsorted(exact.level.starts, level.starts))
                yield Observation(depth, common, np.full(len(level), EXACT_PRECISION), counts)


def _validate_size(space: Query, leaves: Level) -> None:
    if (size := space.size * len(leaves)) > MAX_COUNTS:
        raise InputError(
            f"the posterior would have {size:,} counts ({space.size:,} cells in each {leaves.name}), "
            f"and the limit is {MAX_COUNTS:,}. Use `query` without --posterior"
        )


def _drop_negligible(observations: Sequence[Observation]) -> list[Observation]:
    """Omit each measurement that adds almost nothing to a finer one of the same areas."""

    def is_negligible(coarse: Observation, fine: Observation) -> bool:
        if coarse.depth != fine.depth or coarse.is_exact or not fine.query.is_refinement_of(coarse.query):
            return False
        ratio = _NEGLIGIBLE_RATIO * min(fine.query.size / coarse.query.size, _MAX_OCCUPIED_CELLS)
        return bool((ratio * coarse.precisions <= fine.precisions).all())

    measured = [item for item in observations if item.precisions.any()]
    return [item for item in measured if not any(is_negligible(item, other) for other in measured)]


def _validate_invariants(exact: Sequence[Observation]) -> None:
    """Raise `InputError` for three mutually crossing invariants, since the moves may not connect their solutions."""
    queries: list[Query] = []
    for query in sorted((observation.query for observation in exact), key=lambda query: -query.size):
        if not any(finer.is_refinement_of(query) for finer in queries):
            queries.append(query)
    if len(queries) > 2:
        raise InputError(
            f"the posterior takes at most 2 exact invariants of which neither refines the other, and this release has "
            f"{len(queries)}: {'; '.join(query.name for query in queries)}. Use `query` without --posterior"
        )
