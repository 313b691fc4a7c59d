"""Scores each table against the true counts: by level, category, size class and homogeneity."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product

import numpy as np

from geography import Level
from geography.arrays import Floats, Ints
from pipeline.metrics import errors
from pipeline.metrics.alignment import AlignedCounts
from pipeline.metrics.areas import AreaCollector, build_area_rows, sum_area_errors
from pipeline.metrics.errors import PairErrors
from pipeline.metrics.ground_truth import GroundTruth, HistogramPair, fill_nulls
from pipeline.metrics.pairs import CountPairs
from pipeline.metrics.rows import ALL, KeyColumn, MetricBlock, compute_percent, format_size_classes
from pipeline.metrics.shares import ShareScorer
from pipeline.metrics.specification import CHARACTERISTIC_BREAKS, MetricSpecification
from pipeline.model import Table
from pipeline.release.published import PublishedTables

BIAS_BREAKS = (1, 2, 5, 10, 100, 1000)
BIAS_CLASSES = format_size_classes(BIAS_BREAKS)
_BAND_BREAKS = (0, 50, 75, 90, 100)  # percent of an area's population that is in its largest group
HOMOGENEITY_BANDS = ("empty area", "under 50%", "50% to 75%", "75% to 90%", "90% to 100%", "100%")


class AccuracyScorer:
    """Computes the error metrics of each table, and then those of all scored tables together.

    A `collector` also receives the errors of each area.
    """

    def __init__(
        self,
        specification: MetricSpecification,
        truth: GroundTruth,
        published: PublishedTables,
        collector: AreaCollector | None = None,
    ) -> None:
        self._collector = collector
        self._specification, self._truth, self._published = specification, truth, published
        self._levels = specification.design.hierarchy.levels
        self._bands: dict[Level, Ints] = {}
        self._containing_levels: dict[tuple[Level, Level], Level | None] = {}
        self._scored_pairs: list[CountPairs] = []

    def score_table(self, table: Table) -> Iterator[MetricBlock]:
        """Yield the metrics of `table`, also by category if it has at most `split_up_to` cells."""
        inner_cells = table.map_inner_cells()
        is_inner = inner_cells >= 0
        is_split = 1 < table.size <= self._specification.settings.split_up_to
        names = [*(format_category_names(table) if is_split else ()), ALL]
        # An unsplit table has two categories: 0 for margins and 1 for inner cells.
        categories = np.arange(table.size) if is_split else is_inner.view(np.int8)
        is_inner_category = is_inner if is_split else np.array([False, True])

        true, published = self._truth.compute_table_counts(table), self._published.cells(table)
        outer_levels = {"taes": self._levels[0], "taes_within": self._specification.within}
        share_scorers = {
            outer: ShareScorer(true[outer], published[outer], is_inner, is_split)
            for outer in outer_levels.values()
            if outer in table.levels
        }
        area_sums, chunks, share_errors = [], [], {metric: dict[str, Floats]() for metric in outer_levels}
        for level in table.levels:
            counts = AlignedCounts(true[level], published[level])
            if self._collector:
                area_sums.append(sum_area_errors(table, counts, inner_cells))
            for metric, outer in outer_levels.items():
                if nested := self._find_containing_level(level, outer):
                    scorer = share_scorers.get(outer) or ShareScorer(*_sum_areas(counts, nested), is_inner, is_split)
                    share_errors[metric][level.name] = scorer.compute_errors(counts, nested.map_leaves_to_areas())
            chunks.append(CountPairs.from_counts(counts, self._levels.index(level), self._get_bands(level), categories))
        if self._collector:
            self._collector.add_table_rows(table, build_area_rows(table, area_sums))
        yield from (_build_share_block(table, names, *item) for item in share_errors.items() if item[1])
        pairs = CountPairs.from_chunks(chunks)
        self._scored_pairs.append(pairs.marginalise_columns("category", "band"))
        yield self._score_groups(errors.compute_distances, PairErrors(self._scored_pairs[-1]), table)
        pooled = PairErrors(pairs.select_rows(is_inner_category[pairs.category]).marginalise_columns("category"))
        if self._published.counts_records:
            yield self._score_groups(errors.compute_pmse, pooled, table)
        by_size = np.searchsorted(BIAS_BREAKS, pooled.pairs.true, "right"), BIAS_CLASSES
        yield self._score_groups(errors.compute_bias, pooled, table, None, by_size, "_by_size")
        for subset, category_names in [(pooled, None), (PairErrors(pairs), names)] if is_split else [(pooled, None)]:
            size_classes, bands = self._assign_size_classes(table, subset.pairs), (subset.pairs.band, HOMOGENEITY_BANDS)
            yield self._score_groups(errors.compute_bureau_metrics, subset, table, category_names)
            yield self._score_groups(errors.compute_bureau_metrics, subset, table, category_names, size_classes)
            yield self._score_groups(errors.compute_bias, subset, table, category_names, bands, "_by_homogeneity")

    def score_all_tables(self) -> MetricBlock:
        """Return the distance metrics over all levels of every table that `score_table` has scored."""
        pairs = CountPairs.from_chunks(self._scored_pairs).marginalise_columns("level")
        return MetricBlock(errors.compute_distances(PairErrors(pairs), pairs.level, 1), {})

    def _score_groups(
        self,
        compute_metrics: Callable[[PairErrors, Ints, int], Mapping[str, Floats]],
        source: PairErrors,
        table: Table,
        category_names: Sequence[str] | None = None,
        size_classes: tuple[Ints, Sequence[str]] | None = None,
        suffix: str = "",
    ) -> MetricBlock:
        """Group the pairs by level, and by category and size class where those are passed, and score each group."""
        pairs = source.pairs
        axes: dict[str, tuple[Ints, Sequence[str]]] = {"level": (pairs.level, [level.name for level in self._levels])}
        if category_names is not None:
            axes["category"] = pairs.category, category_names
        if size_classes:
            axes["size_class"] = size_classes
        shape = [len(names) for _, names in axes.values()]
        labels = np.zeros_like(pairs.level)
        for indices, names in axes.values():
            labels = labels * len(names) + indices
        is_used = np.bincount(labels) > 0
        used_indices = dict(zip(axes, np.unravel_index(np.flatnonzero(is_used), shape), strict=True))
        metrics = compute_metrics(source, (np.cumsum(is_used) - 1)[labels], int(is_used.sum()))
        keys = {key: KeyColumn(used_indices[key], names) for key, (_, names) in axes.items()}
        return MetricBlock({name + suffix: values for name, values in metrics.items()}, {"table": table.name, **keys})

    def _assign_size_classes(self, table: Table, pairs: CountPairs) -> tuple[Ints, list[str]]:
        total = self._specification.design.schema.parse_query("total")
        if table.size > 1 or not table.query.is_refinement_of(total):
            classes = np.searchsorted(CHARACTERISTIC_BREAKS, pairs.true, "right")
            return classes, format_size_classes(CHARACTERISTIC_BREAKS)
        classes, names = np.zeros_like(pairs.level), list[str]()
        for level in table.levels:
            breaks, mask = self._specification.get_total_breaks(level), pairs.level == self._levels.index(level)
            classes[mask] = len(names) + np.searchsorted(breaks, pairs.true[mask], "right")
            names += format_size_classes(breaks)
        return classes, names

    def _get_bands(self, level: Level) -> Ints:
        """Return each area's index in `HOMOGENEITY_BANDS`."""
        if level not in self._bands:
            groups = self._truth.compute_counts(self._specification.homogeneity_query, level)
            shares = np.nan_to_num(compute_percent(groups.compute_maxima(), groups.compute_totals()), nan=-1)
            self._bands[level] = np.searchsorted(_BAND_BREAKS, shares, "right").astype(np.int8)
        return self._bands[level]

    def _find_containing_level(self, level: Level, outer: Level) -> Level | None:
        """Return `outer` with the areas of `level` as its leaves, if `level` is another one and has areas in it."""
        if (key := (level, outer)) not in self._containing_levels:
            find_level = self._specification.design.hierarchy.find_containing_level
            self._containing_levels[key] = find_level(level, outer) if level is not outer and len(level) else None
        return self._containing_levels[key]


def _sum_areas(counts: AlignedCounts, nested: Level) -> HistogramPair:
    return counts.true.aggregate_leaves(nested), fill_nulls(counts.published).aggregate_leaves(nested)


def _build_share_block(table: Table, names: Sequence[str], metric: str, by_level: Mapping[str, Floats]) -> MetricBlock:
    """Return the block of `metric`. `by_level` has a value for each of the category `names`."""
    levels, categories = np.divmod(np.arange(len(by_level) * len(names)), len(names))
    keys = {"level": KeyColumn(levels, list(by_level)), "category": KeyColumn(categories, names)}
    return MetricBlock({metric: np.concatenate(list(by_level.values()))}, {"table": table.name, **keys})


def format_category_names(table: Table) -> list[str]:
    """Return a name such as "sex = f, age = 01" for each cell of `table`, margins included."""
    axes = zip(table.query.axes, table.labels, strict=True)
    terms = [[f"{axis.name} = {label}" for label in labels] for axis, labels in axes]
    return [", ".join(cell_terms) for cell_terms in product(*terms)]
