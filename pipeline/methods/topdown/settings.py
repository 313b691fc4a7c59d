"""The keys of a `[[protect]]` step with `method = "topdown"`."""

from fractions import Fraction
from typing import Annotated, Literal, Self

from pydantic import Field, StrictBool, model_validator

from pipeline.config.base import NonNegativeFraction, NonNegativeInt, PositiveFraction, Section
from pipeline.estimation.tree import Estimator
from pipeline.methods.adaptive.settings import AdaptiveSettings
from pipeline.privacy.clamping import SumSettings


class LevelSettings(Section):
    """The relative weight of one level in the budget, and of each query within that level."""

    weight: NonNegativeFraction = Fraction(0)
    queries: dict[str, NonNegativeFraction] | None = None


class AccuracyTarget(Section):
    """The largest acceptable mean absolute error of a cell of `table` at `level`."""

    table: str
    level: str
    mae: PositiveFraction


class PlanSettings(Section):
    """The planner's objective and limits, and the assumed population size (`people`) and category `shares`."""

    priorities: dict[str, NonNegativeFraction] = Field(default_factory=dict)
    caps: dict[str, NonNegativeFraction] = Field(default_factory=dict)
    targets: list[AccuracyTarget] = Field(default_factory=list)
    people: Annotated[NonNegativeInt, Field(ge=1, le=10**11)] | None = None
    shares: dict[str, Literal["even"] | list[NonNegativeFraction]] = Field(default_factory=dict)


class OccupancySettings(Section):
    """The rho for one changed housing unit, and the relative weight of each level in it."""

    rho: PositiveFraction | None = None
    levels: dict[str, NonNegativeFraction] = Field(default_factory=dict)


class HouseholdSettings(Section):
    """The `share` of rho that tables of households cost one person, its division among `levels`, and the estimator."""

    share: PositiveFraction = Fraction(1, 2)
    estimator: Literal[Estimator, "entropic"] = "entropic"
    levels: dict[str, LevelSettings] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _validate_share(self) -> Self:
        if self.share >= 1:
            raise ValueError("share must be below 1, or nothing is left for persons")
        return self


class TopDownSettings(SumSettings):
    """The budget of a TopDown step, its allocation and the estimator."""

    estimator: Literal[Estimator, "entropic"] = "bayes"
    publish_measurements: StrictBool = False
    levels: dict[str, LevelSettings] = Field(default_factory=dict)
    plan: PlanSettings = Field(default_factory=PlanSettings)
    housing: OccupancySettings | None = None
    households: HouseholdSettings | None = None
    household_sensitivity: Literal["per_query", "uniform"] = "per_query"
    joins_share: PositiveFraction = Fraction(1, 10)
    joins_version: Literal[2] = 2  # a manifest without it does not state that joins follow the rules on members
    adaptive: AdaptiveSettings | None = None

    @model_validator(mode="after")
    def _validate_plan(self) -> Self:
        if self.levels and (self.plan.priorities or self.plan.caps):
            raise ValueError("priorities and caps steer the planner, which runs only if no levels are given. Drop one")
        return self

    @property
    def counts_rho(self) -> Fraction:
        """The rho that remains for persons, households and housing units after any sums."""
        return self.guarantee.rho * self.counts_share

    @property
    def is_sparse(self) -> bool:
        """Whether the estimator works on occupied cells alone, and has large queries drawn on demand."""
        return self.estimator == "entropic"

    @property
    def dense_estimator(self) -> Estimator:
        """The estimator for a schema that is held in full, such as that of housing units."""
        return "bayes" if self.estimator == "entropic" else self.estimator

    @property
    def pools_descendants(self) -> bool:
        """Whether an area's estimate uses the measurements of its descendants."""
        return self.estimator != "das2020"
