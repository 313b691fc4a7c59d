"""The interface of a protection method. A release runs any number of record steps, then at most one table step.

To add a method, subclass one of these in a new module, give it a `summary`, and add a line to `METHODS` in
`pipeline.methods.registry`:

- `RecordStep` changes the records. Implement `__init__` and `transform_records`, and declare in its attributes what
  it changes and protects. `pipeline.methods.microdata.sample` is a short example.
- `TableStep` makes the tables. Implement `__init__`, `get_properties` and `protect_tables`, and return from
  `get_public_settings` whatever `get_properties` reads. `pipeline.methods.random_round` is a short example.

A run calls a step in this order:

1. With public inputs only: `__init__`, `get_public_settings`, `get_properties` and `validate_publishable`.
2. With the records, before any budget is spent: `validate_records`, `validate_dataset` and `validate_invariants`.
   After record steps, `validate_dataset` is called on their result.
3. With the key: `transform_records` or `protect_tables`, then `validate_result`.
4. To verify the written files, with only the manifest's settings: the class methods and `VerifiableStep.check_result`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, override

from geography import Histogram, Level
from geography.arrays import Floats
from pipeline.config.base import Section
from pipeline.estimation.joins.pooling import NoisyCounts
from pipeline.model import HOUSEHOLDS, PERSONS, Design, Query, Table
from pipeline.model.counts import Counts
from pipeline.model.dataset import Dataset
from pipeline.model.invariant import BoundInvariant, ExactInvariant, StructuralZero
from pipeline.model.measurements import PublishedMeasurements
from pipeline.model.merged import MergedTable
from pipeline.model.records import Column, Records
from pipeline.model.views import View
from pipeline.privacy.guarantee import Guarantee
from pipeline.privacy.keys import Key
from pipeline.runtime.progress import Progress
from pipeline.runtime.workers import Resources
from pipeline.steps.coverage import Coverage, ExactCounts
from pipeline.steps.noise_model import NoiseModel
from pipeline.steps.record_sampling import validate_column_uses, validate_splittable

CHECKPOINTS = "checkpoints"
StepSettings = Mapping[str, Any]  # a `[[protect]]` table, or the keys of it that a manifest publishes
NullMeaning = Literal["none", "below threshold", "suppressed", "suppressed or empty", "withheld"]
CountsLookup = Callable[[Query, Level], Histogram | None]
ALL_INVARIANT_TYPES = ("exact", "zero", "bound")

EXACT_INVARIANTS = "exact invariants"  # a repeat condition that two releases must both have or both lack


class MethodSummary(NamedTuple):
    """A method's name in words, and what it changes and leaves unchanged, for the readers of a certificate.

    Stored certificates repeat this text, so a change to it needs a new `CERTIFICATE_VERSION`.
    """

    title: str
    description: str


class StepIdentity(NamedTuple):
    """What a step adds to the digest that a resumed or repeated run must share with the stored one."""

    public_settings: dict[str, Any]
    confidential_inputs: str


@dataclass(frozen=True)
class TableProperties:
    """The properties that a step declares for its tables. `verify` checks exactly these.

    Attributes:
        additive: Whether cells add up across levels and margins, and tables agree with each other.
        non_negative: Whether no count is negative.
        invariants: The types of invariant that the step preserves: those of `ALL_INVARIANT_TYPES`, and "earlier" for
            the counts of a linked release.
        consistent: Whether a cell that occurs in several tables or levels has one value.
        multiple_of: The base of which every count is a multiple.
        nulls: What a null cell means.
        threshold: Counts below this, including zeros, are published as null.
        sums: Whether tables have a column `sum`.
        mean_bounds: The lower and upper bound on each sum divided by its count.
        guarantee: The formal guarantee, if there is one. Its rho is charged to the ledger.
        files: The files and directories that the step publishes besides the tables, relative to public/.
        households_agree: Whether tables of households meet every condition on the persons who live in them.
        truncates_joins: Whether it measures at most `Table.max_members` of a household in a join.
        joins_follow_rules: Whether each cell of households in a join has the members that its attributes define.
        min_nonzero: No count is above 0 and below this.
        extra_tables: The finest query and the levels of each table that the step's own settings declare.
        merged_threshold: If above 0, the tables have merged areas and categories, and no count from 1 to below this.
    """

    additive: bool
    non_negative: bool
    invariants: tuple[str, ...]
    consistent: bool = True
    multiple_of: int = 1
    nulls: NullMeaning = "none"
    threshold: int = 0
    sums: bool = False
    mean_bounds: tuple[int, int] | None = None
    guarantee: Guarantee | None = None
    files: tuple[str, ...] = ()
    households_agree: bool = False
    truncates_joins: bool = False
    joins_follow_rules: bool = False
    min_nonzero: int = 1
    extra_tables: tuple[Table, ...] = field(default=(), compare=False)
    merged_threshold: int = 0


@dataclass(frozen=True)
class PlanSection:
    """A table that `plan` prints: its `name`, its `caption`, and `rows` that map column names to values."""

    name: str
    caption: str
    rows: Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class StepResources:
    """The approximate bytes that a step needs, beyond those for the records and the tables."""

    memory: float = 0
    memory_per_worker: float = 0
    disk: float = 0


@dataclass(frozen=True)
class StepContext:
    """The directories, resources and output channels of a running step.

    Attributes:
        public_directory: The staging directory, which becomes public/ once it is verified.
        confidential_directory: The directory for files that must not be published.
        resources: The workers and memory that the step may use.
        progress: The progress display and log.
        notes: Messages for the operator, to which a step appends. They may depend on the records.
        unprotected_units: A cause and remedy for each set of units that a step leaves at risk. Any entry fails a run
            for which `is_only_protection` holds.
        uncrossed_levels: For each step that moves records, the levels whose borders no record crossed.
        matched_counts: The counts by area that such steps leave true, since they exchange records that match.
        is_only_protection: Whether the release is publishable, and has no table step after its record steps.
        checkpoint_name: A subdirectory of the checkpoints, for a stage that a step runs a second time.
    """

    public_directory: Path
    confidential_directory: Path
    resources: Resources
    progress: Progress
    notes: list[str] = field(default_factory=list)
    unprotected_units: list[str] = field(default_factory=list)
    uncrossed_levels: list[list[Level]] = field(default_factory=list)
    matched_counts: list[ExactCounts] = field(default_factory=list)
    is_only_protection: bool = False
    checkpoint_name: str = ""

    @property
    def checkpoint_directory(self) -> Path:
        """The directory for work that a resumed run need not repeat. It is erased with the key."""
        return self.confidential_directory / CHECKPOINTS / self.checkpoint_name


@dataclass(frozen=True)
class ProtectedTables:
    """The result of a table step. Its functions may compute lazily, as the tables are written.

    Attributes:
        counts: Yields a table's histogram at each of `Table.levels`, margins included. `NULL` marks a null cell.
        sums: The same for the sums, if `TableProperties.sums` is set.
        histograms: The counts by leaf of each universe whose tables all aggregate one set of records, by its name.
        records: Each copy of the records after the record steps. The pipeline sets this.
        merged: The tables, if `TableProperties.merged_threshold` is set. `counts` then yields their counts by box.
    """

    counts: Callable[[Table], Iterable[Histogram]]
    sums: Callable[[Table], Iterable[Histogram]] | None = None
    histograms: Mapping[str, Counts] = field(default_factory=dict)
    records: Sequence[Records] = ()
    merged: Mapping[Table, MergedTable] = field(default_factory=dict)


class Step(ABC):
    """The base of all protection methods. Subclass `RecordStep` or `TableStep`.

    Attributes:
        summary: Its description in the certificate, which otherwise shows only its name.
        columns: The input columns that it reads besides areas and attributes, by their key in `Records.arrays`.
        warnings: Warnings for the operator, which depend only on public inputs.
        confidential_inputs: The content of any file that affects the result, so that a resumed run detects a change.
        settings_ignored_in_studies: The keys that would make replicates identical, or that only add files.
    """

    summary: ClassVar[MethodSummary | None] = None
    columns: Mapping[str, Column] = {}
    warnings: Sequence[str] = ()
    confidential_inputs = ""
    settings_ignored_in_studies: tuple[str, ...] = ()

    @abstractmethod
    def __init__(self, settings: StepSettings, design: Design, config_directory: Path) -> None:
        """Parse `settings`, the `[[protect]]` table without `method`. Its paths are relative to `config_directory`.

        Raises:
            InputError: If the settings are invalid, or the step cannot protect `design`.
        """

    @classmethod
    def get_summary(cls, public_settings: StepSettings) -> MethodSummary | None:
        """Return `summary`, or another text where `public_settings` would make that one untrue."""
        return cls.summary

    def get_public_settings(self) -> dict[str, Any]:
        """Return the settings to publish in the manifest, as JSON values. Omit any that would weaken the protection."""
        return {}

    def get_identity(self, entry: StepSettings, stored_entry: StepSettings | None) -> StepIdentity:
        """Return its identity, given its manifest `entry`, and the `stored_entry` if the run has finished.

        A finished run draws no more noise, so an override takes from `stored_entry` whatever the step computes from
        the config in a way that may change between versions.
        """
        return StepIdentity(dict(entry), self.confidential_inputs)

    def validate_publishable(self) -> None:  # noqa: B027 (most steps accept all of their settings)
        """Raise `InputError` for settings that only a seeded run or a study may have."""

    def validate_records(self, records: Records) -> None:  # noqa: B027
        """Raise `InputError` if it cannot protect the person `records`, as they were read. No key exists yet."""

    def get_plan_sections(self) -> list[PlanSection]:
        """Return the tables that `plan` prints for this step."""
        return []

    def get_plan_warnings(self) -> list[str]:
        """Return the warnings that only `plan` adds to `warnings`."""
        return []

    def estimate_resources(self) -> StepResources:
        """Return the memory and disk space that the step needs."""
        return StepResources()


class RecordStep(Step):
    """A step that transforms the person records.

    Its attributes determine which steps, invariants and outputs it can be combined with. The defaults declare a step
    that changes no category or area and protects nothing, so a subclass must override each one that differs.

    Attributes:
        settings: The parsed `[[protect]]` table. The constructor must set it.
        design: The release's design. The constructor must set it.
        carried_columns: The input columns, in lower case, that it moves together with the area.
        coverage: What it protects.
        guarantee_statement: Its guarantee in words, for the manifest. This never covers the release as a whole.
        secret_columns: The input columns that this guarantee is about.
        is_per_record: Whether it treats each record independently, by a rule that the config fixes. Only then may a
            step with a formal guarantee follow.
        protects_sums_alone: Whether it may be the only change to tables whose counts are all exact invariants.
        preserved_query: Each record stays in its cell of this query. None means the cross of all attributes.
        preserved_level: Each record stays in its area of this level. None means the finest.
        avoids_structural_zeros: Whether it keeps records out of structural zeros, even if it changes their categories.
        generalisation: The coarsest grouping that it may leave of each attribute, and a level name under `AREA`.
        minimum_count_queries: The counts that it raises to a minimum, which later steps must preserve.
        drops_records: Whether input records may be absent from its result.
        splits_households: Whether it treats the members of a household separately.
        requires_household_ids: Whether it needs complete households with their ids.
        adds_weights: Whether its result has weights, even if the input has none.
        updates_input_rows: Whether it keeps `Records.rows` current, so that the result can be written like the input.
        copy_count: The number of protected copies. `transform_records` is called for each, with a different key.
        synthesis_type: "full" or "partial" if the result is synthetic, which selects the rule for combining copies.
    """

    settings: Section
    design: Design
    carried_columns: Sequence[str] = ()
    coverage = Coverage()
    guarantee_statement = "none"
    secret_columns: Sequence[str] = ()
    is_per_record = avoids_structural_zeros = protects_sums_alone = False
    preserved_query: Query | None = None
    preserved_level: Level | None = None
    generalisation: Mapping[str, str] = {}
    minimum_count_queries: Sequence[tuple[Query, Level]] = ()
    drops_records = splits_households = requires_household_ids = adds_weights = updates_input_rows = False
    copy_count = 1
    synthesis_type: str | None = None

    def can_preserve_categories(self, query: Query) -> bool:
        """Whether every record stays in its cell of `query`."""
        return self.preserved_query is None or self.preserved_query.is_refinement_of(query)

    def can_preserve_counts(self, query: Query, level: Level) -> bool:
        """Whether the counts of `query` at `level` are unchanged."""
        hierarchy = self.design.hierarchy
        is_in_area = self.preserved_level is None or hierarchy.nest_level(self.preserved_level, level) is not None
        return is_in_area and not self.drops_records and self.can_preserve_categories(query)

    def can_preserve_invariant(self, invariant: ExactInvariant | StructuralZero | BoundInvariant) -> bool:
        """Whether the result satisfies `invariant` whenever the input does."""
        if isinstance(invariant, StructuralZero):
            return self.avoids_structural_zeros or self.can_preserve_categories(invariant.query)
        level = invariant.level if isinstance(invariant, ExactInvariant) else self.design.hierarchy.finest
        return self.can_preserve_counts(invariant.query, level)

    @override
    def validate_records(self, records: Records) -> None:
        validate_splittable(records)
        validate_column_uses(records)

    @abstractmethod
    def transform_records(self, records: Records, key: Key, context: StepContext) -> Records:
        """Return the protected `records`, drawing all randomness from `key`, so that a resumed run repeats it."""


class VerifiableStep(RecordStep):
    """A record step with a guarantee that `verify` checks, on an instance built from the public settings alone.

    Attributes:
        public_files: The files that it writes to `StepContext.public_directory`, as relative paths.
    """

    public_files: Sequence[str] = ()

    @abstractmethod
    def check_result(self, public_directory: Path, get_counts: CountsLookup) -> list[str]:
        """Check its guarantee as far as the release shows it, and return a description of each check.

        `get_counts` returns the published person counts of a query at a level, or None if the release does not show
        them. A failed check raises `VerificationError`.
        """


class TransitionStep(RecordStep):
    """A record step that redraws categories with public probabilities, which an analyst can invert.

    Attributes:
        transition_matrices: The probabilities, of shape [true category, published category], by attribute name.
        structural_zeros: A draw that falls in one of these is repeated.
        constrained_attributes: The attributes that those structural zeros depend on.
    """

    transition_matrices: Mapping[str, Floats]
    structural_zeros: Sequence[Query]
    constrained_attributes: Sequence[str]


class TableStep(Step):
    """A step that turns the records into protected tables. It is the last step of a release.

    Attributes:
        is_plain_tabulation: Whether its tables are unperturbed counts of the records, which may then be published.
        supported_universes: The names of the universes that it can protect.
        supports_weights: Whether it accepts weighted records.
        has_backing_records: Whether all its tables aggregate one set of records, as `ProtectedTables.histograms`.
        supports_microdata: Whether those records may be published as `output.microdata`.
        uses_key: Whether its tables depend on the key that `protect_tables` receives.
        views: The cells that it perturbs, if a further release may have other tables. The ledger keeps them.
        supports_populated_flags: Whether its protection holds beside the true flags of `output.populated`.
        serves_requests: Whether it stores the records in confidential/, for tables on demand.
    """

    is_plain_tabulation = False
    supported_universes = frozenset([PERSONS, HOUSEHOLDS])
    supports_weights = False
    has_backing_records = False
    supports_microdata = False
    uses_key = True
    views: Sequence[View] = ()
    supports_populated_flags = False
    serves_requests = False

    @classmethod
    @abstractmethod
    def get_properties(cls, public_settings: StepSettings, design: Design) -> TableProperties:
        """Return the properties of its tables, from the manifest's settings alone so that anyone can verify them."""

    @classmethod
    def check_files(cls, public_settings: StepSettings, design: Design, public_directory: Path) -> list[str]:
        """Check `TableProperties.files`, and return a description of each check, or raise `VerificationError`."""
        return []

    @classmethod
    def get_clamp_function(cls, public_settings: StepSettings) -> Callable[[Floats], Floats] | None:
        """Return the function that it applies to amounts before summing them, or None if there is none."""
        return None

    def get_noise_model(self) -> NoiseModel | None:
        """Return the likelihood of its cells, for the attack of a study. Without one, the attack fits its own."""
        return None

    def get_repeat_conditions(self) -> Mapping[str, object] | None:
        """Return what two releases of the same records must agree on, for their tables to be safe together.

        A condition that only one release has is ignored. None, the default, allows only an identical release.
        """
        return None

    def validate_earlier_views(self, earlier_views: Sequence[View], serves_requests: bool) -> None:
        """Raise `InputError` if its `views` disclose too much beside those of earlier releases of the same records.

        `serves_requests` is whether any of these releases can give tables on demand.
        """

    def can_preserve_invariant(self, invariant: ExactInvariant | StructuralZero | BoundInvariant) -> bool:
        """Whether it can keep `invariant`, given that `TableProperties.invariants` has its type."""
        return True

    def validate_invariants(self, invariant_values: Sequence[Histogram]) -> None:
        """Raise `InputError` if it cannot keep the exact invariants at these values. No key exists yet."""

    def validate_dataset(self, dataset: Dataset) -> None:
        """Raise `InputError` if it cannot protect `dataset`, which has been through any record steps."""

    @abstractmethod
    def protect_tables(self, dataset: Dataset, key: Key, context: StepContext) -> ProtectedTables:
        """Return the protected tables of `dataset`, which has been through any record steps.

        All randomness must derive from `key`, with one subkey for each use, so that a resumed run repeats it. A step
        with a formal guarantee takes its noise from the mechanisms of an `Accountant`.
        """

    def validate_result(self, records: Records, protected: ProtectedTables) -> None:
        """Raise `InputError` if the `protected` tables of `records` disclose too much. Only unseeded runs call it."""


class MeasurementStep(TableStep):
    """A table step whose tables are estimated from noisy measurements, which a release may publish too."""

    @property
    @abstractmethod
    def publishes_measurements(self) -> bool:
        """Whether it writes the measurements that `open_measurements` reads."""

    @abstractmethod
    def open_measurements(self, public_directory: Path, universe: str = PERSONS) -> PublishedMeasurements:
        """Return the measurements of persons or households, or raise `InputError` if the release has none."""

    @abstractmethod
    def pool_joins(self, public_directory: Path) -> dict[Table, list[NoisyCounts]]:
        """Return the published measurements of each join, pooled with those of descendants, by depth."""

    @abstractmethod
    def estimate_tables(
        self, public_directory: Path, invariant_values: Sequence[Histogram], context: StepContext
    ) -> ProtectedTables:
        """Estimate the tables again from the published measurements."""

    @abstractmethod
    def simulate_tables(
        self, counts: Histogram, invariant_values: Sequence[Histogram], key: Key, context: StepContext
    ) -> ProtectedTables:
        """Measure and estimate public `counts` of persons, by leaf and detailed cell. Nothing is written."""
