"""manifest.json: what a release is, what it guarantees, and the checksums of its files.

The models here are the stored format. Their keys are spelled out, so no rename elsewhere can change a file.
"""

import hashlib
import json
import math
import re
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt

from pipeline.config.base import NonNegativeFraction, omit_if_default
from pipeline.config.sections import PublicSections
from pipeline.errors import InputError, VerificationError
from pipeline.model import Design
from pipeline.privacy.guarantee import Guarantee, round_up
from pipeline.steps.protocols import TableProperties
from pipeline.version import __version__

FORMAT_VERSION = 2
_READABLE_VERSIONS = (1, 2)  # version 1 converts every epsilon from rho, and has no `accounting`
# Machines differ by about 1e-12, which can change the ninth digit. `compute_pld_epsilon` has ten times this margin.
_PLD_TOLERANCE = 1e-7
MANIFEST = "manifest.json"
MARKER = "NOT_PUBLISHABLE.txt"
MARKER_TEXT = (
    "Do not publish this folder. It comes from a run with a seed, so its noise can be recomputed and removed.\n"
)
_NUMBER = re.compile(r"(?:\w+ = )?-?\d[\d.]*(?:e[+-]?\d+)?")
_SECTION_KEYS = ("geography", "schema", "tables", "invariants", "output", "amounts", "housing", "data")


class StoredModel(BaseModel):
    """A part of a stored format. A field's alias is its stored key, and an unknown key is damage."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", validate_by_name=True, serialize_by_alias=True, defer_build=True
    )


class StoredGuarantee(StoredModel):
    """A formal guarantee. `statement` repeats the other fields as a sentence.

    Attributes:
        accounting: "pld" if `epsilon` is from the privacy loss distribution, and otherwise absent.
        household_rho: The rho of one entire household, by the largest number of members that it may have.
    """

    definition: Literal["zCDP", "pure DP"]
    rho: NonNegativeFraction
    epsilon: float
    delta: NonNegativeFraction
    statement: str
    accounting: Literal["pld"] | None = omit_if_default()
    household_rho: dict[str, NonNegativeFraction] = omit_if_default({})

    @classmethod
    def from_guarantee(cls, guarantee: Guarantee) -> Self:
        """Round epsilon up, and keep rho and delta exact."""
        return cls(
            definition="pure DP" if guarantee.pure_epsilon else "zCDP",
            rho=guarantee.rho,
            epsilon=float(round_up(guarantee.epsilon, 9)),
            delta=guarantee.delta,
            statement=str(guarantee),
            accounting="pld" if guarantee.pld_epsilon else None,
            household_rho={str(size): household.rho for size, household in guarantee.list_household_guarantees()},
        )

    def is_equivalent(self, expected: StoredGuarantee) -> bool:
        """Whether it states the same as `expected`, apart from wording and from floating-point error in a PLD."""
        if self.household_rho not in ({}, expected.household_rho):  # format version 1 states none
            return False
        if expected.accounting and math.isclose(self.epsilon, expected.epsilon, rel_tol=_PLD_TOLERANCE):
            stated = Guarantee(expected.rho, expected.delta, pld_epsilon=Fraction(str(self.epsilon)))
            expected = self.from_guarantee(stated)
        return self.accounting == expected.accounting and self.numbers == expected.numbers

    @property
    def numbers(self) -> tuple[str, Fraction, float, Fraction, list[str]]:
        """The fields and the labelled numbers in `statement`, so that a comparison ignores its wording."""
        return self.definition, self.rho, self.epsilon, self.delta, _NUMBER.findall(self.statement)


class Manifest(StoredModel):
    """The content of manifest.json, in the order of its keys.

    Attributes:
        steps: The method and public settings of each step.
        table_properties: The fields of `TableProperties` that are serialised.
        unprotected: The label of each item that is published without protection. Labels are part of the format.
        certificate_version: The version of the text of certificate.html, or None if the release has no such file.
        checksums: The SHA-256 of each other file, by its relative path.
    """

    format_version: int = FORMAT_VERSION
    product: str
    publishable: bool = Field(default=False, strict=True)
    method: str
    steps: list[dict[str, Any]]
    guarantee: StoredGuarantee | None
    table_properties: dict[str, Any] = Field(validation_alias="promises", serialization_alias="promises")
    unprotected: list[str]
    geography: dict[str, Any]
    attributes: dict[str, Any] = Field(validation_alias="schema", serialization_alias="schema")
    tables: dict[str, Any]
    invariants: dict[str, Any]
    output: dict[str, Any]
    amounts: dict[str, Any] = omit_if_default({})
    housing: dict[str, Any] | None = omit_if_default()
    data: dict[str, Any] = omit_if_default({})
    certificate_version: Annotated[StrictInt, Field(ge=1)] | None = omit_if_default()
    checksums: dict[str, str] = Field(default_factory=dict)

    @classmethod
    def from_design(cls, design: Design, steps: list[dict[str, Any]], properties: TableProperties) -> Self:
        """Return what follows from the config and the public geography alone: all but `publishable` and `checksums`."""
        exact_names = [exact.name for exact in design.exact_invariants]
        return cls(
            product=f"tallyveil {__version__}",
            method=" + ".join(step["method"] for step in steps),
            steps=steps,
            guarantee=StoredGuarantee.from_guarantee(properties.guarantee) if properties.guarantee else None,
            table_properties={
                "additive": properties.additive,
                "non_negative": properties.non_negative,
                "invariants": list(properties.invariants),
                "consistent": properties.consistent,
                "multiple_of": properties.multiple_of,
                "nulls": properties.nulls,
                "threshold": properties.threshold,
                "sums": properties.sums,
                **({"merged_threshold": properties.merged_threshold} if properties.merged_threshold else {}),
            },
            unprotected=["geography.parquet", *exact_names, *design.unprotected_items],
            **design.to_json(),
        )

    @property
    def last_step(self) -> tuple[str, dict[str, Any]]:
        """The method of the last step, and its public settings."""
        settings = self.steps[-1] | self.implied_settings
        return settings.pop("method"), settings

    @property
    def implied_settings(self) -> dict[str, Any]:
        """The settings of the last step that this manifest implies by omitting them, where today's defaults differ."""
        is_converted = self.format_version == 1 and self.guarantee and self.guarantee.definition == "zCDP"
        implied = {"accounting": "zcdp"} if is_converted else {}
        if self.guarantee and "households" in self.steps[-1] and "household_sensitivity" not in self.steps[-1]:
            implied["household_sensitivity"] = "uniform"
        return implied

    def to_json(self) -> dict[str, Any]:
        """Return the content under its stored keys."""
        return self.model_dump(mode="json")

    def parse_sections(self) -> PublicSections:
        """Return the public sections of the config that the release was made with."""
        stored = self.to_json()
        sections = {key.replace("schema", "attributes"): stored[key] for key in _SECTION_KEYS if key in stored}
        return PublicSections.from_mapping(sections)

    def find_difference(self, expected: Manifest) -> str | None:
        """Return the first stored key whose value differs from that of `expected`, a statement's wording aside."""
        actual, regenerated = self.to_json(), expected.to_json()
        if self.guarantee and expected.guarantee and self.guarantee.is_equivalent(expected.guarantee):
            regenerated["guarantee"] = actual["guarantee"]
        keys = ("method", "guarantee", "promises", "unprotected", *_SECTION_KEYS)
        return next((key for key in keys if actual.get(key) != regenerated.get(key)), None)


def write_manifest(public_directory: Path, manifest: Manifest, *, is_publishable: bool) -> None:
    """Write `manifest` with the checksums of `public_directory`, and the marker file unless `is_publishable`."""
    if not is_publishable:
        (public_directory / MARKER).write_text(MARKER_TEXT)
    update = {"publishable": is_publishable, "checksums": compute_checksums(public_directory)}
    text = json.dumps(manifest.model_copy(update=update).to_json(), indent=1, ensure_ascii=False)
    (public_directory / MANIFEST).write_text(text + "\n", encoding="utf-8")


def find_public_directory(directory: Path) -> Path:
    """Return the public directory of a release, or `directory` itself if it is a copy of one."""
    for candidate in (directory / "public", directory):
        if (candidate / MANIFEST).is_file():
            return candidate
    raise InputError(f"{directory}: is not a finished release: it has no public/{MANIFEST} and no {MANIFEST}")


def read_manifest(public_directory: Path) -> Manifest:
    """Read the manifest. A damaged one raises `VerificationError`, and a later format `InputError`."""
    try:
        stored = json.loads((public_directory / MANIFEST).read_bytes())
        if (version := stored["format_version"]) in _READABLE_VERSIONS:
            return Manifest.model_validate(stored, by_name=False)
    except ValueError, KeyError, TypeError:
        raise VerificationError(f"{MANIFEST} is damaged") from None
    raise InputError(f"{public_directory}: has format version {version!r}, which needs a later tallyveil. Upgrade it")


def digest_manifest(public_directory: Path) -> str:
    """Return a digest that identifies the entire release, whose checksums are in the manifest."""
    return hashlib.sha256((public_directory / MANIFEST).read_bytes()).hexdigest()


def digest_noise(public_directory: Path) -> str:
    """Return a digest that is the same for a release and for all that `estimate` makes of its measurements."""
    checksums = read_manifest(public_directory).checksums
    measured = "".join(digest for name, digest in sorted(checksums.items()) if name.startswith("measurements/"))
    return hashlib.sha256(measured.encode()).hexdigest() if measured else digest_manifest(public_directory)


def compute_checksums(public_directory: Path) -> dict[str, str]:
    """Return the SHA-256 of every file but the manifest, by its relative path."""
    checksums = {}
    for path in sorted(public_directory.rglob("*", recurse_symlinks=True)):
        if path.is_file() and path != public_directory / MANIFEST:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256")
            checksums[path.relative_to(public_directory).as_posix()] = digest.hexdigest()
    return checksums
