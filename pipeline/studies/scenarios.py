"""Loads a study file into validated scenarios. Scenarios with the same input share one read of it."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.config.loader import Config, ConfigSource, read_toml
from pipeline.config.metrics import MetricSettings
from pipeline.errors import InputError, prefix_errors, suggest_name
from pipeline.metrics.risk import RiskScorer
from pipeline.metrics.rows import ALL
from pipeline.metrics.specification import MetricSpecification
from pipeline.model import PERSONS, Design
from pipeline.model.dataset import Dataset
from pipeline.model.records import Column
from pipeline.readers.records import RecordReader
from pipeline.release.inputs import ReleaseInputs, load_design
from pipeline.release.published import PublishedTables
from pipeline.reports.subject import open_any_release
from pipeline.storage.contents import digest_geography
from pipeline.studies.published import digest_tables, load_tables
from pipeline.studies.settings import MAX_RUNS, BudgetRange, ScenarioSection, StudySettings, replace_key
from pipeline.tabular.source import InputSource
from pipeline.version import __version__

RUN_VERSION = 2  # of the files in runs/. Version 1 has no inference attack or impacts, so such a run is repeated
_DEFAULT_SPLIT_UP_TO = 64  # lower than in a report, since every replicate repeats the rows


@dataclass(frozen=True, eq=False)
class Scenario:
    """One point of a sweep: a config with its protection steps, and the metrics to compute for it."""

    name: str
    base_name: str  # `name` without the values of the sweep
    step_settings: Sequence[Mapping[str, Any]]
    inputs: ReleaseInputs
    specification: MetricSpecification
    risk: RiskScorer
    budget_range: BudgetRange | None = None  # if the study solves for the budget
    published: PublishedTables | None = None  # a finished release, which replaces the steps

    def with_budget(self, budget: str) -> Scenario:
        """Return the scenario with `budget` as the value of the key in `budget_range`."""
        assert self.budget_range
        key, inputs = self.budget_range.key, self.inputs
        steps = [*self.step_settings[:-1], replace_key(self.step_settings[-1], (key,), budget)]
        inputs = ReleaseInputs.from_steps(inputs.config, inputs.areas, inputs.design, steps, in_study=True)
        return replace(self, name=f"{self.name} {key}={budget} (solved)", step_settings=steps, inputs=inputs)


class Study:
    """The settings and scenarios of a study file, or of a mapping with the same keys."""

    def __init__(self, source: ConfigSource, geography: InputSource | None) -> None:
        self.label = "study" if isinstance(source, Mapping) else str(source)
        self._directory = Path.cwd() if isinstance(source, Mapping) else Path(source).parent
        self._geography, self._scenario_by_config = geography, dict[str, Scenario]()
        self._table_definitions: dict[str, object] = {}
        self.scenarios: list[Scenario] = []
        with prefix_errors(self.label):
            raw_settings = source if isinstance(source, Mapping) else read_toml(Path(source))
            self.settings = StudySettings.from_mapping(raw_settings)
            for position, section in enumerate(self.settings.scenario, 1):
                with prefix_errors(f"scenario[{position}]"):
                    self._add_scenarios(section)
            self._validate_targets()

    def read_datasets(self, data: InputSource | None) -> dict[Scenario, Dataset]:
        """Return each scenario's dataset, validated as `run` would validate it. `data` overrides the configs."""
        groups: list[tuple[str, dict[str, Column], list[Scenario]]] = []
        for scenario in self.scenarios:
            required, input_key = scenario.inputs.steps.columns, _compute_input_key(scenario.inputs)
            for group_key, columns, members in groups:
                is_compatible = all(columns.get(role, column).name == column.name for role, column in required.items())
                if group_key == input_key and is_compatible:
                    columns |= required
                    members.append(scenario)
                    break
            else:
                groups.append((input_key, dict(required), [scenario]))
        datasets = {}
        for _, columns, members in groups:
            inputs, has_record_steps = members[0].inputs, any(member.inputs.steps.record_steps for member in members)
            reader = RecordReader(inputs.config.sections.data, inputs.design, inputs.areas, columns)
            records = reader.read_records(inputs.config.get_input_source("data", data), has_record_steps)
            for scenario in members:
                persons = records.drop_arrays(set(columns) - set(scenario.inputs.steps.columns))
                with prefix_errors(f"{self.label}: {scenario.name}"):
                    datasets[scenario] = scenario.inputs.validate_dataset(Dataset({PERSONS: persons}), is_seeded=True)
        return datasets

    def compute_cache_key(self, scenario: Scenario, dataset_fingerprint: str) -> str:
        """Return a digest of everything, except the seed, that the metrics of `scenario` depend on."""
        design, districts = scenario.inputs.design, scenario.specification.districts
        settings = scenario.specification.settings.model_dump(mode="json"), self.settings.known, self.settings.sample
        private_inputs = [step.confidential_inputs for step in scenario.inputs.steps.all_steps]
        districts_digest = districts and hashlib.sha256(districts.map_leaves_to_areas().data).hexdigest()
        components: list[object] = [
            design.to_json(),
            digest_geography(design),
            scenario.step_settings,
            private_inputs,
            settings,
        ]
        components += [self.settings.inference_sample, RUN_VERSION]
        components += [digest_tables(scenario.published)] if scenario.published else []
        serialised = json.dumps([*components, districts_digest, dataset_fingerprint, __version__], default=str)
        return hashlib.sha256(serialised.encode()).hexdigest()[:32]

    def _validate_targets(self) -> None:
        specifications = [scenario.specification for scenario in self.scenarios]
        levels = [level.name for item in specifications for level in item.design.hierarchy.levels]
        levels += [item.districts.name for item in specifications if item.districts]
        for position, target in enumerate(self.settings.target, 1):
            if target.level not in (ALL, *levels):
                cause = f"there is no level {target.level!r}"
                raise InputError(f"target[{position}]: {cause}. {suggest_name(target.level, dict.fromkeys(levels))}")
            if target.metric == "mae" and target.table not in (tables := self._table_definitions):
                raise InputError(f"target[{position}]: mae requires a table. {suggest_name(target.table, tables)}")

    def _validate_table_names(self, design: Design) -> None:
        for name, table in design.sections.tables.items():
            definition = design.schema.parse_query(table.query).identity, table.where, table.unit
            if self._table_definitions.setdefault(name, definition) != definition:
                raise InputError(f"the table {name!r} counts something else in an earlier scenario. Rename one")

    def _add_scenarios(self, section: ScenarioSection) -> None:
        source = self._directory / section.config.expanduser() if isinstance(section.config, Path) else section.config
        published = None
        if not section.published and (cached := self._scenario_by_config.get(str(source))):
            config, areas, design = cached.inputs.config, cached.inputs.areas, cached.inputs.design
            specification, risk = cached.specification, cached.risk
        else:
            config = Config.from_source(source, needs_steps=not section.published)
            config = config if config.path else replace(config, directory=self._directory)
            if section.published:
                path = self._directory / section.published.expanduser()
                subject = open_any_release(path, config, self._geography, section.skip_unlisted)
                config, areas, published = subject.config, subject.areas, load_tables(subject.persons)
                design = published.design
            else:
                areas, design = load_design(config, self._geography)
            self._validate_table_names(design)
            report_settings = config.sections.report.dump_with_absolute_paths(config.directory)
            overrides = self.settings.dump_with_absolute_paths(self._directory)
            settings = MetricSettings.from_mapping({"split_up_to": _DEFAULT_SPLIT_UP_TO} | report_settings | overrides)
            specification = MetricSpecification(settings, config, design, areas, self._geography)
            risk = RiskScorer(design, self.settings.known, self.settings.sample)
        for name, step_settings in section.expand_sweep([] if published else config.sections.protect):
            if any(name == scenario.name for scenario in self.scenarios):
                raise InputError(f"two scenarios are called {name!r}. Rename one")
            if (len(self.scenarios) + 1) * self.settings.replicates > MAX_RUNS:
                raise InputError(f"scenarios times replicates exceeds the limit of {MAX_RUNS:,} runs")
            if solve := section.solve:
                step_settings[-1] = replace_key(step_settings[-1], (solve.key,), str(solve.limits[1]))
            inputs = ReleaseInputs.from_steps(replace(config, label=name), areas, design, step_settings, in_study=True)
            self.scenarios.append(
                Scenario(name, section.name, step_settings, inputs, specification, risk, solve, published)
            )
            if solve:
                self.scenarios[-1].with_budget(str(solve.limits[0]))  # rejects a budget that is too small to run
            if not published:
                self._scenario_by_config[str(source)] = self.scenarios[-1]


def _compute_input_key(inputs: ReleaseInputs) -> str:
    """Return a key that is equal for two configs whose readers return, and reject, the same records."""
    sections = inputs.config.sections
    path = sections.data.path and inputs.config.get_input_source("data", None).resolve()
    data = sections.data.model_dump() | {"path": path}
    schema = sections.model_dump(
        include={"geography": {"code", "second"}, "attributes": True, "amounts": True, "invariants": {"zero"}}
    )
    household_tables = [table for table in sections.tables.values() if table.unit == "households"]
    return repr([data, digest_geography(inputs.design), schema, household_tables, inputs.design.needs_household_ids])
