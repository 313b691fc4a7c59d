"""What a release would spend and how accurate it would be, before any record is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from pipeline.errors import InputError, prefix_errors, suggest_name
from pipeline.model import Design
from pipeline.model.invariant_text import describe_bound, describe_exact, describe_zero
from pipeline.model.labels import Labels
from pipeline.privacy.guarantee import Guarantee, round_up
from pipeline.release.inputs import ReleaseInputs
from pipeline.release.linked import read_linked_values
from pipeline.runtime.display import format_value, render_facts, render_rows
from pipeline.steps.protocols import PlanSection


@dataclass(frozen=True)
class Plan:
    """The result of `plan`: the guarantee, what is unprotected, warnings, and sections of rows."""

    method: str
    guarantee: Guarantee | None
    invariants: Sequence[str]
    parts: Sequence[PlanSection]
    warnings: Sequence[str]
    _design: Design = field(repr=False, compare=False)

    def frame(self, name: str) -> pl.DataFrame:
        """Return one section. Every plan has "tables", and TopDown "noise", "error", "size" and perhaps "targets"."""
        sections = {section.name: section for section in self.parts}
        if name not in sections:
            raise InputError(f"the plan has no part {name!r}. {suggest_name(name, sections)}")
        return pl.DataFrame(sections[name].rows, infer_schema_length=None)

    def __str__(self) -> str:
        lines = [f"{name}: {text}" for name, text in self._list_facts()]
        for section in self._label_sections():
            rows = section.rows
            cells = [list(rows[0]), *([format_value(value) for value in row.values()] for row in rows)]
            widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
            alignments = ["<" if isinstance(value, str) else ">" for value in rows[0].values()]
            padded_rows = (map("{:{}{}}".format, row, alignments, widths, strict=True) for row in cells)
            lines += ["", section.caption, *("  " + "  ".join(row).rstrip() for row in padded_rows)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        tables = (render_rows(section.caption, section.rows) for section in self._label_sections())
        return render_facts("Plan", self._list_facts()) + "".join(tables)

    def _list_facts(self) -> list[tuple[str, str]]:
        invariants, labels = self._design.sections.invariants, self._design.labels
        unprotected = [
            *(describe_exact(section, labels) for section in invariants.exact),
            *(describe_zero(section, labels) for section in invariants.zero),
            *(describe_bound(section, labels) for section in invariants.bound),
            *self._design.unprotected_items,
        ]
        return [
            ("Method", self.method),
            ("Guarantee", str(self.guarantee or "none")),
            *(("Unprotected", text) for text in unprotected),
            *(("Warning", warning) for warning in self.warnings),
        ]

    def _label_sections(self) -> list[PlanSection]:
        """Return the sections that have rows, with titles for their tables and levels."""
        labels = self._design.labels
        return [
            PlanSection(section.name, section.caption, [_label_row(row, labels) for row in section.rows])
            for section in self.parts
            if section.rows
        ]


def make_plan(inputs: ReleaseInputs) -> Plan:
    """Raise `InputError` for whatever an unseeded run would refuse without the records, or else return the plan."""
    inputs.validate_publishable()
    design, steps = inputs.design, inputs.steps
    with prefix_errors(inputs.config.label):
        linked_invariants = [exact for exact in design.exact_invariants if exact.linked_release]
        linked_values = [read_linked_values(design, exact, is_seeded=False) for exact in linked_invariants]
        if linked_values and len(linked_values) == len(design.exact_invariants):
            steps.table_step.validate_invariants(linked_values)
    rows = []
    for table in design.tables:
        count = sum(map(len, table.levels))
        rows.append({"table": table.name, "unit": table.universe, "areas": count, "cells": count * table.size})
    step_rows = [
        {key: settings[key] for key in ("method", "parameters", "guarantee")}
        for settings in steps.get_public_settings()[: len(steps.record_steps)]
    ]
    sections = [
        PlanSection("steps", "Record steps. None gives the release as a whole a guarantee.", step_rows),
        *(section for step in steps.all_steps for section in step.get_plan_sections()),
        *_describe_household_costs(steps.properties.guarantee),
        PlanSection("tables", "Tables, with their zeros.", rows),
    ]
    invariants = [*(invariant.name for invariant in design.invariants), *design.unprotected_items]
    warnings = [*inputs.warnings, *(line for step in steps.all_steps for line in step.get_plan_warnings())]
    return Plan(steps.method, steps.properties.guarantee, invariants, sections, warnings, design)


def _describe_household_costs(guarantee: Guarantee | None) -> list[PlanSection]:
    rows = [
        {"members": size, "rho": round_up(household.rho, 6), "epsilon": round_up(household.epsilon, 6)}
        for size, household in (guarantee.list_household_guarantees() if guarantee else ())
    ]
    caption = "The cost of one entire household of up to this many members, over all tables."
    return [PlanSection("household_cost", caption, rows)] if rows else []


def _label_row(row: Mapping[str, Any], labels: Labels) -> dict[str, Any]:
    """Return `row` with the title of its table and of its level. Each keeps the name that a config refers to."""
    labelled = dict(row)
    for column, get_title in {"table": labels.get_table_title, "level": labels.get_level_title}.items():
        if (name := row.get(column)) and (title := get_title(name)) != name:
            labelled[column] = title if title == name.replace("_", " ") else f"{title} ({name})"
    return labelled
