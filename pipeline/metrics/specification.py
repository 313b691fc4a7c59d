"""The metric settings, validated against a design."""

from dataclasses import dataclass

from geography import Level
from pipeline.config.loader import Config
from pipeline.config.metrics import Majority, MetricSettings, UseCaseScope
from pipeline.errors import InputError, prefix_errors
from pipeline.metrics.age_bands import list_age_bands
from pipeline.metrics.analysis import Analysis
from pipeline.model import Design, Query
from pipeline.model.table import MAX_TABLE_CELLS
from pipeline.readers.areas import AreaList
from pipeline.readers.districts import read_districts
from pipeline.tabular.source import InputSource

TOTAL_BREAKS = (100, 500, 1000, 5000, 10_000, 50_000, 100_000)
CHARACTERISTIC_BREAKS = (10, 100)


@dataclass(frozen=True, eq=False)
class Population:
    """The persons that a fund or a threshold counts, and the levels at which it applies."""

    query: Query
    levels: tuple[Level, ...]


@dataclass(frozen=True, eq=False)
class Ratio:
    """`per` times the quotient of two queries, each of one cell."""

    numerator: Query
    denominator: Query
    per: int = 1


class MetricSpecification:
    """The queries and levels that `settings` names, resolved in `design`. An invalid name raises `InputError`."""

    def __init__(
        self, settings: MetricSettings, config: Config, design: Design, areas: AreaList, geography: InputSource | None
    ) -> None:
        self.settings, self.design = settings, design
        schema, levels = design.schema, design.hierarchy.levels
        with prefix_errors("groups"):
            self.groups = None if settings.groups is None else schema.parse_query(settings.groups)
            if self.groups and not 2 <= self.groups.size <= MAX_TABLE_CELLS:
                raise InputError(f"must define 2 to {MAX_TABLE_CELLS:,} groups, not {self.groups.size:,}")
        widest = max(schema.detailed.axes, key=lambda axis: len(axis.labels), default=None)
        self.homogeneity_query = self.groups or schema.parse_query(widest.name if widest else "total")
        with prefix_errors("within"):
            self.within = design.get_level(settings.within) if settings.within else design.hierarchy.spine[1]
        with prefix_errors("size_classes"):
            size_classes = settings.size_classes.items()
            self._breaks = {design.get_level(name): sorted(set(breaks) - {0}) for name, breaks in size_classes}
        with prefix_errors("fund"):
            self.fund = self._resolve_population(settings.fund)
        with prefix_errors("threshold"):
            self.threshold = self._resolve_population(settings.threshold)
        with prefix_errors("regression"):
            self.analysis = Analysis(design, settings.regression)
        with prefix_errors("adults"):
            self.adults = schema.parse_query("total", settings.adults) if settings.adults else None
        self.rates = {}
        for name, rate in settings.rates.items():
            with prefix_errors(f"rates.{name}"):
                queries = (schema.parse_query("total", where) for where in (rate.numerator, rate.denominator))
                self.rates[name] = Ratio(next(queries), next(queries), rate.per)
        self.age_bands = list_age_bands(design, settings)
        with prefix_errors("majority"):
            self.majority = settings.majority and self._resolve_majority(settings.majority)
        self.housing: MetricSpecification | None = None
        if design.housing:
            self.housing = MetricSpecification(MetricSettings(), config, design.housing.design, areas, geography)
        self.districts: Level | None = None
        if section := settings.districts:
            with prefix_errors("districts"):
                declared = [level for level in levels if level.name == section.column and not section.path]
                default_source = config.get_input_source("geography", geography)
                source = section.path or default_source
                self.districts = declared[0] if declared else read_districts(source, section, design, areas)

    def get_total_breaks(self, level: Level) -> list[int]:
        """Return the lower bounds of the size classes of a total at `level`."""
        return self._breaks.get(level) or list(TOTAL_BREAKS)

    def _resolve_majority(self, section: Majority) -> Ratio:
        if shared := section.where.keys() & section.among.keys():
            raise InputError(f"where and among both name {min(shared)!r}. Keep it in one of them")
        parse_query = self.design.schema.parse_query
        return Ratio(parse_query("total", section.where | section.among), parse_query("total", section.among))

    def _resolve_population(self, section: UseCaseScope | None) -> Population | None:
        if section is None:
            return None
        levels = tuple(map(self.design.get_level, dict.fromkeys(section.levels or ())))
        query = self.design.schema.parse_query("total", section.where)
        return Population(query, levels or self.design.hierarchy.levels[1:])
