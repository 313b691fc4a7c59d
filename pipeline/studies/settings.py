"""The keys of a study file, and the expansion of its sweeps."""

import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictBool, model_validator

from pipeline.config.base import Codes, NonNegativeFraction, NonNegativeInt, PositiveFraction, Section, Title
from pipeline.config.metrics import MetricSettings
from pipeline.errors import InputError
from pipeline.metrics.rows import ALL

MAX_RUNS = 10_000
_EXCLUSIVE_KEYS = {"rho": "epsilon", "epsilon": "rho"}  # setting one removes the other

StepSettingsList = list[dict[str, Any]]
_Range = Annotated[list[PositiveFraction], Field(min_length=2, max_length=2)]


class AccuracyTarget(Section):
    """One `[[target]]` table: a limit on the metric row with these keys, which every replicate must meet."""

    name: Title | None = None
    metric: str = "mae"
    level: str = ALL
    table: str = ALL
    category: str = ALL
    size_class: str = ALL
    max: NonNegativeFraction | None = None
    min: NonNegativeFraction | None = None

    @model_validator(mode="after")
    def _validate_limit(self) -> Self:
        if (self.max is None) == (self.min is None):
            raise ValueError("give either max or min")
        return self


class BudgetRange(Section):
    """The lowest and the highest value of `rho`, or of `epsilon`, that a scenario's `solve` tries."""

    rho: _Range | None = None
    epsilon: _Range | None = None

    @property
    def key(self) -> str:
        """The name of the setting."""
        return "rho" if self.rho else "epsilon"

    @property
    def limits(self) -> list[Fraction]:
        """The lowest and the highest value."""
        return self.rho or self.epsilon or []

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if bool(self.rho) == bool(self.epsilon) or self.limits[0] >= self.limits[1]:
            raise ValueError('give the lowest and then the highest value of rho or epsilon: { rho = ["0.1", "10"] }')
        return self


class ScenarioSection(Section):
    """One `[[scenario]]` table. `set`, `sweep` and `solve` override keys of the last step."""

    name: Annotated[str, Field(min_length=1, max_length=200)]
    config: Path | dict[str, Any]
    protect: StepSettingsList | None = None
    set: dict[str, Any] = Field(default_factory=dict)
    sweep: dict[str, Any] = Field(default_factory=dict)
    solve: BudgetRange | None = None
    published: Path | None = None  # a finished release, as `score` takes it
    skip_unlisted: StrictBool = False

    @model_validator(mode="after")
    def _validate_published(self) -> Self:
        if self.published and (keys := self.model_fields_set & {"protect", "set", "sweep", "solve"}):
            raise ValueError(f"published is a finished release, so it has no steps. Drop {min(keys)}")
        if self.skip_unlisted and not self.published:
            raise ValueError("skip_unlisted applies only with published. Drop it")
        return self

    def expand_sweep(self, default_steps: StepSettingsList) -> Iterator[tuple[str, StepSettingsList]]:
        """Yield the name and the steps of each point of the sweep. `default_steps` applies if `protect` is unset."""
        base_steps, sweep = default_steps if self.protect is None else self.protect, dict(_flatten_keys(self.sweep))
        if (self.set or sweep or self.solve) and not base_steps:
            raise InputError("set, sweep and solve change the last step, and there is none")
        if self.solve and (keys := _EXCLUSIVE_KEYS.keys() & {*self.set, *self.sweep}):
            raise InputError(f"solve chooses the budget. Remove {min(keys)} from set and sweep")
        for path, values in sweep.items():
            if not isinstance(values, list) or not values:
                raise InputError(f"sweep.{'.'.join(path)}: must be a list of one or more values")
        if math.prod(map(len, sweep.values())) > MAX_RUNS:
            raise InputError(f"sweep: exceeds the limit of {MAX_RUNS:,} combinations")
        for values in product(*sweep.values()):
            point = list(zip(sweep, values, strict=True))
            name = " ".join([self.name, *(f"{'.'.join(path)}={_format_value(value)}" for path, value in point)])
            steps = list(base_steps)
            for path, value in [*_flatten_keys(self.set), *point]:
                steps[-1] = replace_key(steps[-1], path, value)
            yield name, steps


class StudySettings(MetricSettings):
    """The top level of a study file. Its metric keys override each config's `[report]`."""

    version: Literal[1] = 1
    replicates: Annotated[NonNegativeInt, Field(ge=1, le=MAX_RUNS)] = 3
    known: Codes | None = None
    sample: Annotated[NonNegativeInt, Field(le=100_000)] = 200
    inference_sample: Annotated[NonNegativeInt, Field(le=1_000_000)] = 6000
    max_risk: NonNegativeFraction | None = None
    target: list[AccuracyTarget] = Field(default_factory=list)
    scenario: Annotated[list[ScenarioSection], Field(min_length=1)]

    @model_validator(mode="after")
    def _validate_requirements(self) -> Self:
        if not self.target and any(section.solve for section in self.scenario):
            raise ValueError("solve requires an accuracy target. Add a [[target]]")
        if self.max_risk is not None and (self.max_risk > 100 or not self.inference_sample):
            raise ValueError("max_risk is a percentage of at most 100, and requires an inference_sample above 0")
        return self


def _flatten_keys(settings: Mapping[str, Any], prefix: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in settings.items():
        path = (*prefix, key)
        yield from _flatten_keys(value, path) if isinstance(value, Mapping) and value else [(path, value)]


def replace_key(settings: Mapping[str, Any], path: tuple[str, ...], value: Any) -> dict[str, Any]:
    """Return `settings` with `value` at the nested key `path`."""
    key, *subpath = path
    if subpath:
        value = replace_key(settings[key] if isinstance(settings.get(key), Mapping) else {}, tuple(subpath), value)
    return {name: old for name, old in settings.items() if name != _EXCLUSIVE_KEYS.get(key)} | {key: value}


def _format_value(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)
