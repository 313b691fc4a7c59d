"""What `run.json` stores of a run: its identity, for resuming, and the source of its input, for `report`."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

from pipeline.methods.adaptive.groups import compute_code_checksum
from pipeline.model import HOUSING_UNITS, PERSONS
from pipeline.model.dataset import Dataset
from pipeline.release.inputs import ReleaseInputs
from pipeline.steps.protocols import StepSettings
from pipeline.storage.contents import digest_geography
from pipeline.storage.directory import VERSION_KEY, ReleaseDirectory, compute_fingerprint
from pipeline.storage.manifest import Manifest, read_manifest
from pipeline.version import __version__


def apply_implied_settings(inputs: ReleaseInputs, directory: ReleaseDirectory) -> ReleaseInputs:
    """Return `inputs` with the defaults of the format version of a finished release in `directory`, if there is one.

    Under today's defaults, the `epsilon` of an earlier config would give another rho, and so another identity.
    """
    guarantee = inputs.steps.properties.guarantee
    if not directory.is_finished or not guarantee or guarantee.pure_epsilon:
        return inputs
    if not (implied := read_manifest(directory.public_directory).implied_settings):
        return inputs
    *record_steps, table_step = inputs.config.sections.protect
    return ReleaseInputs.from_steps(inputs.config, inputs.areas, inputs.design, [*record_steps, implied | table_step])


def compute_identity(
    inputs: ReleaseInputs, dataset: Dataset, seed: int | None, directory: ReleaseDirectory
) -> dict[str, Any]:
    """Return all that a resumed run must share with the interrupted one, under its stored keys."""
    steps, properties = inputs.steps, inputs.steps.properties
    stored_entries: Sequence[StepSettings] = ()
    if directory.is_finished:
        stored_manifest = read_manifest(directory.public_directory)
        stored_entries = stored_manifest.steps
        # Its method may have learned to keep another type of invariant since.
        properties = replace(properties, invariants=tuple(stored_manifest.table_properties.get("invariants", ())))
    entries = zip(steps.all_steps, steps.get_public_settings(), chain(stored_entries, repeat(None)), strict=False)
    identities = [step.get_identity(entry, stored_entry) for step, entry, stored_entry in entries]
    settings = [identity.public_settings for identity in identities]
    # The accounting follows from the config and from rho. Omitting it keeps the digests of format version 1, and keeps
    # a floating-point epsilon out of the digest.
    settings[-1].pop("accounting", None)
    if properties.guarantee:
        properties = replace(properties, guarantee=replace(properties.guarantee, pld_epsilon=None, household_costs=()))
    manifest = Manifest.from_design(inputs.design, settings, properties)
    description = manifest.model_dump(mode="json", exclude={"format_version", "product", "publishable", "checksums"})
    plan = [description, inputs.config.sections.protect, [identity.confidential_inputs for identity in identities]]
    return {
        "input": compute_fingerprint(dataset),
        "geography": digest_geography(inputs.design),
        "plan": hashlib.sha256(json.dumps(plan, default=str).encode()).hexdigest(),
        "seed": seed,
        VERSION_KEY: __version__,
    }


def describe_source(inputs: ReleaseInputs, dataset: Dataset) -> dict[str, Any]:
    """Return what `report` needs to read the same records again, even after the config has been edited."""
    config, housing_units = inputs.config, dataset.records.get(HOUSING_UNITS)
    return {
        "config": config.path and str(config.path.absolute()),
        "folder": str(config.directory.absolute()),
        "sections": config.sections.model_dump(mode="json", exclude_unset=True) | {"protect": [{}]},
        "checksum": dataset.persons.compute_checksum(inputs.design.counted_universes),
        "housing": None if housing_units is None else housing_units.compute_checksum([PERSONS]),
    } | ({"codes": checksum} if (checksum := compute_code_checksum(dataset.persons)) else {})
