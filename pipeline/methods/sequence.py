"""The sequence of steps that a config declares, and its form in a manifest."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.errors import InputError, prefix_errors
from pipeline.methods.registry import EXTERNAL_METHOD, get_step_class
from pipeline.methods.tabulate import Tabulate
from pipeline.model import Design
from pipeline.steps.coverage import Coverage, validate_coverage
from pipeline.steps.protocols import RecordStep, Step, StepSettings, TableStep
from pipeline.steps.related_attributes import validate_record_columns
from pipeline.steps.validation import (
    get_effective_guarantee,
    validate_member_rules,
    validate_publishable_sequence,
    validate_sequence,
)

_METADATA_KEYS = ("method", "guarantee", "parameters", "kind", "weighted")  # keys that are not settings


class StepSequence:
    """The validated steps of a config: any record steps, and then one table step.

    Args:
        sections: The `[[protect]]` tables, in order.
        design: The design that the steps protect.
        config_directory: The base of relative paths in `sections`.
        in_study: A study publishes nothing, so it may have no step, or steps that would invalidate a release.
        weighted_input: Whether the input records have survey weights.

    Attributes:
        method_names: The `method` of each section.
        method: A label for the sequence, such as "swap + cellkey".
        all_steps: The step of each section.
        table_step: The last of those if it is a table step, and otherwise an implicit `Tabulate`.
        table_method: The method name of `table_step`.
        properties: The properties of the published tables.
        coverage: The columns that the record steps protect together.
        columns: The input columns that the steps read, besides areas and attributes.
    """

    def __init__(
        self,
        sections: Sequence[StepSettings],
        design: Design,
        config_directory: Path,
        in_study: bool = False,
        weighted_input: bool = False,
    ) -> None:
        self.method_names = [str(section.get("method", "")) for section in sections]
        self.method = " + ".join(self.method_names) or "none"
        self.design, self.weighted_input = design, weighted_input
        self.all_steps: list[Step] = []
        for position, (name, section) in enumerate(zip(self.method_names, sections, strict=True), 1):
            with prefix_errors(f"protect[{position}]"):
                step_type = get_step_class(name)
                if issubclass(step_type, TableStep) and position < len(sections):
                    raise InputError(f"{name} makes the tables, so it must be the last step")
                omitted_keys = ("method", *(step_type.settings_ignored_in_studies if in_study else ()))
                settings = {key: value for key, value in section.items() if key not in omitted_keys}
                self.all_steps.append(step_type(settings, design, config_directory))
        self.record_steps = [step for step in self.all_steps if isinstance(step, RecordStep)]
        table_steps = [step for step in self.all_steps if isinstance(step, TableStep)]
        self.table_step = table_steps[0] if table_steps else Tabulate({}, design, config_directory)
        self.table_method = self.method_names[-1] if table_steps else "tabulate"
        self.properties = self.table_step.get_properties(self.table_step.get_public_settings(), design)
        if self.properties.sums and (averaged := [table.name for table in design.tables if table.mean_of]):
            raise InputError(f"tables.{averaged[0]}: mean_of and magnitude both need the column sum. Drop one")
        self.coverage = Coverage.from_steps([step.coverage for step in self.record_steps])
        self.columns = {name: column for step in self.all_steps for name, column in step.columns.items()}
        named_steps = list(zip(self.method_names, self.record_steps, strict=False))
        validate_sequence(design, named_steps)
        if not in_study:
            if self.table_step.is_plain_tabulation and not self.record_steps:
                raise InputError("tabulate protects nothing. Put a record step before it")
            validate_publishable_sequence(design, named_steps, self.method_names[-1], self.table_step, self.properties)
        elif not all(step.is_per_record for step in self.record_steps):
            self.properties = replace(self.properties, guarantee=None)

    def validate_publishable(self) -> None:
        """Raise `InputError` for settings that only a seeded run may have. This needs no records."""
        for step in self.all_steps:
            step.validate_publishable()
        if self.table_step.is_plain_tabulation:
            validate_coverage(self.design, self.coverage)
            validate_member_rules(self.design, list(zip(self.method_names, self.record_steps, strict=False)))
            validate_record_columns(self.design, self.coverage, self.table_step.get_public_settings().get("magnitude"))

    def get_public_settings(self) -> list[dict[str, Any]]:
        """Return the manifest's entry for each step: its method, its public settings and any metadata."""
        named_steps = zip(self.method_names, self.all_steps, strict=True)
        entries = [{"method": name, **step.get_public_settings()} for name, step in named_steps]
        for entry, step in zip(entries, self.record_steps, strict=False):
            entry["parameters"] = "public" if len(entry) > 1 else "confidential"
            entry["guarantee"] = get_effective_guarantee(step, self.all_steps)
            entry |= {"weighted": True} if self.weighted_input else {}
        return entries


def iterate_record_steps(entries: Sequence[StepSettings]) -> Iterator[tuple[type[RecordStep], dict[str, Any]]]:
    """Yield the class and the public settings of each record step among a manifest's step `entries`."""
    for entry in entries:
        if entry["method"] != EXTERNAL_METHOD and issubclass(step_type := get_step_class(entry["method"]), RecordStep):
            yield step_type, {key: value for key, value in entry.items() if key not in _METADATA_KEYS}
