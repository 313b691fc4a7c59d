"""The keys of a `[[protect]]` step with `method = "cellkey"`."""

from fractions import Fraction
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, StrictBool, model_validator

from pipeline.config.base import FiniteFloat, NonNegativeFraction, NonNegativeInt, Section, omit_if_default
from pipeline.errors import InputError, prefix_errors, suggest_name
from pipeline.methods.cellkey.design import NoiseDesign
from pipeline.model import Design


class RequestRules(Section):
    """`[protect.on_demand]`: the rules that refuse a request, or withhold the table of an area."""

    max_attributes: NonNegativeInt = 4
    max_cells: NonNegativeInt = 10_000
    forbidden_pairs: list[tuple[str, str]] = Field(default_factory=list)
    min_population: NonNegativeInt = 50
    min_mean_count: NonNegativeFraction = Fraction(1)
    min_margin: NonNegativeInt = 5
    small_count: NonNegativeInt = 3
    max_small_share: NonNegativeFraction = Fraction(1, 2)
    sensitive: list[str] | None = None  # None means every attribute
    max_disclosed_share: NonNegativeFraction = Fraction(1, 20)

    @model_validator(mode="after")
    def _validate_shares(self) -> Self:
        if max(self.max_small_share, self.max_disclosed_share) > 1:
            raise ValueError('max_small_share and max_disclosed_share are at most 1. Write "0.05" for 5%')
        return self

    def validate_names(self, design: Design) -> None:
        """Raise `InputError` unless the rules name only attributes and levels of `design`."""
        with prefix_errors("sensitive"):
            for name in self.sensitive or ():
                design.schema.get_attribute(name)
        names = [
            *(level.name for level in design.hierarchy.levels[1:]),
            *(item.name for item in design.schema.attributes),
        ]
        for pair in self.forbidden_pairs:
            for name in pair:
                if names.count(name) != 1:
                    cause = f"{name!r} must name one attribute, or one level below the root"
                    raise InputError(f"forbidden_pairs: {cause}. {suggest_name(name, names)}")
            if pair[0] == pair[1]:
                raise InputError(f"forbidden_pairs: {pair[0]} is paired with itself. Name two different ones")


class CellKeySettings(Section):
    """The keys of the step, besides those of `NoiseDesign`."""

    borrowed_keys = tuple(NoiseDesign.model_fields)

    ptable: Path | None = None
    repeat_from: NonNegativeInt | None = None
    record_key: str | None = None
    record_id: str | None = None
    secret: Path | None = None
    threshold: NonNegativeInt = 0
    magnitude: str | None = None
    magnitude_noise: Annotated[FiniteFloat, Field(ge=0.01, le=0.5)] = 0.15
    min_residual_variance: NonNegativeFraction = Fraction(3, 10)
    max_proof_rate: NonNegativeFraction = Fraction(1, 100)
    additive: StrictBool = omit_if_default(False)
    on_demand: RequestRules | None = None

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if bool(self.record_id) != bool(self.secret) or (self.record_key and self.record_id):
            raise ValueError("give either record_key, or record_id together with secret")
        if self.repeat_from is not None and not self.ptable:
            raise ValueError("repeat_from requires a table that is read with ptable")
        if self.additive and (self.threshold or self.magnitude):
            raise ValueError("additive fits counts without nulls. Drop it, or drop threshold and magnitude")
        if self.additive and self.on_demand:
            raise ValueError("additive changes the cells, so a table on demand would disagree with them. Drop one")
        return self
