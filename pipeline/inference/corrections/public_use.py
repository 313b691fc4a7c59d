"""The variables of a public-use file, each with the error that the release's steps gave it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from scipy.special import ndtr, stdtrit

from geography.arrays import Bools, Floats, Ints
from pipeline.errors import InputError, prefix_errors, suggest_name
from pipeline.inference.corrections.bands import Bands, NamedErrors
from pipeline.inference.estimates import build_rows, solve_critical_values
from pipeline.methods.sequence import iterate_record_steps
from pipeline.model import Design, Query
from pipeline.model.design import COPY, PUBLIC_USE
from pipeline.model.records import AMOUNT, HOUSEHOLD, WEIGHT
from pipeline.release.reader import ReleaseReader
from pipeline.runtime.paths import StrPath
from pipeline.steps.error_models import AmountStep, Heaping
from pipeline.steps.protocols import RecordStep, TransitionStep
from pipeline.tabular.parquet import scan_partitions

_MAX_CONDITION = 1e9
_MAX_CATEGORIES = 200
MIN_EFFECTIVE_SIZE = 30  # of the records behind any estimate, for a normal interval with a sandwich variance
_UNITS_PER_PARAMETER = 10


class Variable(NamedTuple):
    """The columns of one term: an amount, or an indicator for each category but the first.

    `values` and `squares`, of shape [record, column], are unbiased for the true columns and for their squares.
    `log_variance` is that of the log-normal factor of an amount under multiplicative noise.
    """

    names: list[str]
    values: Floats
    squares: Floats
    log_variance: float = 0.0


class Categories(NamedTuple):
    """An attribute or grouping. `weights[indices]`, of shape [record, label], is unbiased for the true indicators."""

    labels: list[str]
    indices: Ints
    weights: Floats


@dataclass(frozen=True, eq=False)
class PublicUseFile:
    """The `rows` of a public-use file that have all the variables of a model, and its `steps` by method name."""

    design: Design
    steps: Sequence[tuple[str, RecordStep]]
    rows: pl.DataFrame

    @classmethod
    def from_release(cls, release: StrPath, names: Sequence[str], *, allow_synthesis: bool = False) -> Self:
        """Open the file for a model of the variables `names`, or raise `InputError` if no correction is possible."""
        reader = ReleaseReader.from_directory(Path(release))
        design, entries = reader.design, reader.manifest.steps
        if not design.sections.output.public_use:
            raise InputError(f"{release}: has no public-use file, and this needs one: public_use under [output]")
        if hidden := [entry["method"] for entry in entries if entry.get("parameters") == "confidential"]:
            raise InputError(
                f"{release}: does not publish the parameters of {hidden[0]}, so it cannot be corrected for"
            )
        steps = []
        for entry, (step_class, stored) in zip(entries, iterate_record_steps(entries), strict=False):
            settings = step_class.restore_settings(stored) if issubclass(step_class, AmountStep) else stored
            steps.append((entry["method"], step_class(settings, design, reader.public_directory)))
        for method, step in steps:
            if step.drops_records and step.minimum_count_queries:
                cause = f"{method} hides values and drops records because they are rare, and does not publish which"
                raise InputError(f"{release}: {cause}, so it cannot be corrected for")
            if step.synthesis_type and not allow_synthesis:
                raise InputError(f"{release}: is synthetic. Use fit_regression, or analyse each copy and use combine")
        file = cls(design, steps, scan_partitions(reader.public_directory / PUBLIC_USE).collect())
        if not file.synthesis_type:
            file.validate_survey_design(is_weighted=any(entry.get("weighted") for entry in entries))
        return file.select_complete_rows(names)

    @property
    def synthesis_type(self) -> str | None:
        """The rule that combines the copies, if the file is synthetic."""
        return next((step.synthesis_type for _, step in self.steps if step.synthesis_type), None)

    @cached_property
    def weights(self) -> Floats:
        """The survey weight of each record, or 1."""
        return self.rows[WEIGHT].to_numpy().astype(float) if WEIGHT in self.rows else np.ones(len(self.rows))

    @cached_property
    def sampling_units(self) -> Ints:
        """The index of each record's household, or of the record itself if the file has no household ids."""
        if HOUSEHOLD not in self.rows:
            return np.arange(len(self.rows))
        return np.unique(self.rows[HOUSEHOLD].to_numpy(), return_inverse=True)[1]

    def validate_survey_design(self, *, is_weighted: bool) -> None:
        """Raise `InputError` if the file lacks the weights of weighted input, or the ids of sampled households."""
        samples_households = any(step.drops_records and step.requires_household_ids for _, step in self.steps)
        for column, is_required in ((WEIGHT, is_weighted), (HOUSEHOLD, samples_households)):
            if is_required and column not in self.rows:
                cause = f"the records were sampled by {column}, and the public-use file does not publish that column"
                raise InputError(f"{cause}, so no interval would be valid. It must be in output.public_use")

    def validate_sample_size(self, is_selected: Bools, description: str) -> None:
        """Raise `InputError` if the selected records, which `description` names, are too few for an interval."""
        if (size := self.compute_effective_size(is_selected)) < MIN_EFFECTIVE_SIZE:
            cause = f"{description} has an effective sample size of {int(size)}"
            raise InputError(f"{cause}, and an interval needs {MIN_EFFECTIVE_SIZE}. Use a model with less detail")

    def compute_effective_size(self, is_selected: Bools) -> float:
        """Return Kish's effective number of sampling units among the selected records."""
        weights = np.bincount(self.sampling_units[is_selected], self.weights[is_selected])
        return float(weights.sum() ** 2 / (weights @ weights)) if weights.any() else 0.0

    def select_complete_rows(self, names: Sequence[str]) -> Self:
        """Return the file without the rows that lack one of the variables `names`, which must be distinct."""
        schema, amounts = self.design.schema, self.design.sections.amounts
        columns = [self.find_column(name) for name in names]
        sources = [name if name in amounts else schema.resolve_attribute(name).name for name in names]
        if repeated := [source for source in sources if sources.count(source) > 1]:
            raise InputError(f"the model uses {repeated[0]} twice. Use each attribute and amount once")
        if (rows := self.rows.drop_nulls(pl.selectors.by_name(columns))).is_empty():
            raise InputError(f"no record has all of {', '.join(names)}. Drop a variable")
        return replace(self, rows=rows)

    def find_column(self, name: str) -> str:
        """Return the column that shows the amount, attribute or grouping `name`, or raise `InputError`."""
        schema, amounts = self.design.schema, self.design.sections.amounts
        if name not in schema and name not in amounts:
            raise InputError(
                f"there is no attribute or amount {name!r}. {suggest_name(name, [*schema.names, *amounts])}"
            )
        for column in [name] if name in amounts else [schema.resolve_attribute(name).name, name]:
            if column in self.design.sections.output.public_use:
                return column
        raise InputError(f"the public-use file does not publish {name}. Drop it from the model")

    def iterate_copies(self) -> Iterator[Self]:
        """Yield each synthetic copy, or the file itself."""
        for rows in self.rows.partition_by(COPY) if COPY in self.rows else [self.rows]:
            yield replace(self, rows=rows)

    def sum_by_unit(self, values: Floats) -> Floats:
        """Return the sums of `values` [record, column] over each sampling unit."""
        if HOUSEHOLD not in self.rows:
            return values
        return np.column_stack([np.bincount(self.sampling_units, column) for column in values.T])

    def build_rows(
        self,
        names: Sequence[str],
        estimates: Floats,
        influences: Floats,
        confidence: float,
        shifts: Floats | None = None,
    ) -> pl.DataFrame:
        """Return `Estimates.rows` from `influences` [record, parameter].

        The intervals allow for a change of `estimates` by any amount between the two rows of `shifts`. If any of those
        is not 0, `lower_bound` and `upper_bound` are the changed estimates.
        """
        errors = np.sqrt(np.diag(self.compute_covariance(influences)))
        bounds = estimates + (np.zeros((2, 1)) if shifts is None else shifts)
        margins = (
            self.widen_critical_values(solve_critical_values(bounds, errors[None], confidence), influences) * errors
        )
        columns = {
            "estimate": estimates,
            "standard_error": errors,
            "low": bounds[0] - margins,
            "high": bounds[1] + margins,
        }
        if shifts is not None and shifts.any():
            columns |= {"lower_bound": bounds[0], "upper_bound": bounds[1]}
        return build_rows(names, **columns)

    def widen_critical_values(self, normal_values: Floats, influences: Floats) -> Floats:
        """Return the quantiles of Student's t that match `normal_values`, one for each column of `influences`.

        Satterthwaite's degrees of freedom are few where a few units dominate the variance, as with skewed amounts.
        """
        squares = self.sum_by_unit(influences) ** 2
        shares = squares / np.maximum(squares.sum(axis=0), 1e-300)
        quantiles: Floats = stdtrit(2 / np.maximum((shares**2).sum(axis=0), 1 / len(shares)), ndtr(normal_values))
        return quantiles

    def compute_covariance(self, influences: Floats) -> Floats:
        """Return the sandwich covariance from `influences` [record, parameter], clustered by any household ids."""
        influences = self.sum_by_unit(influences)
        self.validate_sample_size(np.ones(len(self.rows), bool), "the file")
        if (unit_count := len(influences)) < _UNITS_PER_PARAMETER * influences.shape[1]:
            cause = f"the model has {influences.shape[1]} parameters, and the file only {unit_count} sampling units"
            raise InputError(f"{cause}. An interval needs {_UNITS_PER_PARAMETER} for each. Drop terms")
        covariance: Floats = influences.T @ influences * unit_count / (unit_count - influences.shape[1])
        return covariance

    def get_variable(self, name: str, *, keep_limits: bool = False, heaping: Heaping = Heaping.NONE) -> Variable:
        """Return the corrected columns of `name`. The options are those of `AmountError.correct_moments`."""
        if name not in self.design.sections.amounts:
            labels, indices, weights = self.get_categories(name)
            for label, column in zip(labels, weights.T, strict=True):
                self.validate_sample_size(column[indices] > 0.5, f"{name} = {label}")
            indicators = weights[indices, 1:]
            return Variable([f"{name} = {label}" for label in labels[1:]], indicators, indicators)
        values = self.rows[name].to_numpy().astype(float)
        squares = values**2
        errors = self._list_amount_errors(name)
        for position, (prefix, error) in enumerate(errors, 1):
            # A limit on a perturbed amount truncates the earlier error, whose moments are then unknown.
            is_first_step = position == len(errors)
            with prefix_errors(prefix):
                values, squares = error.correct_moments(
                    values, squares, keep_limits=keep_limits and is_first_step, heaping=heaping
                )
        return Variable([name], values[:, None], squares[:, None], sum(error.log_variance for _, error in errors))

    def get_exact_variable(self, name: str) -> Variable:
        """Return the columns of `name`, or raise `InputError` if a step changed it."""
        if self.is_perturbed(name):
            raise InputError(f"{name} was perturbed, and this estimator needs its true values. Use fit_regression")
        return self.get_variable(name)

    def is_perturbed(self, name: str) -> bool:
        """Whether a step other than synthesis can have changed the variable `name`."""
        if name in self.design.sections.amounts:
            return bool(self._list_amount_errors(name))
        return bool(self._list_category_steps(self.design.schema.parse_query(name)))

    def depends_on_heaping(self, name: str) -> bool:
        """Whether the correction of the variable `name` assumes a smooth density."""
        return name in self.design.sections.amounts and any(
            error.depends_on_heaping for _, error in self._list_amount_errors(name)
        )

    def get_bands(self, name: str) -> Bands:
        """Return the intervals that the file shows of the amount `name`."""
        scale = 10 ** self.design.get_amount(name).decimals
        return Bands.from_values(self.rows[name].to_numpy().astype(float), self._list_amount_errors(name), scale)

    def get_categories(self, name: str) -> Categories:
        """Return the attribute or grouping `name`, without the labels that cannot occur."""
        query, attribute = self.design.schema.parse_query(name), self.design.schema.resolve_attribute(name)
        labels, groups = query.axes[0].labels, query.groups[query.axes[0].attribute]
        if steps := self._list_category_steps(query):
            weights = self._invert_transitions(name, steps) @ (groups[:, None] == np.arange(len(labels)))
            published = self.rows[attribute.name].replace_strict(attribute.values, range(len(attribute.values)))
        else:
            weights = np.vstack([np.eye(len(labels)), np.zeros(len(labels))])
            published = self.encode_labels(name)
        indices = published.to_numpy().astype(np.int64)
        if np.abs(weights.sum(axis=1)[indices] - 1).max() > 1e-6:
            raise InputError(f"the grouping {name} leaves out some records. Use one that covers every category")
        is_used = (np.abs(weights[np.unique(indices)]) > 1e-9).any(axis=0)
        if is_used.sum() > _MAX_CATEGORIES:
            raise InputError(f"{name} has {is_used.sum():,} categories; the limit is {_MAX_CATEGORIES}. Use a grouping")
        return Categories(
            [label for label, flag in zip(labels, is_used, strict=True) if flag], indices, weights[:, is_used]
        )

    def encode_labels(self, name: str) -> pl.Series:
        """Return each record's published label of the attribute or grouping `name`, as an index or -1."""
        query, attribute = self.design.schema.parse_query(name), self.design.schema.resolve_attribute(name)
        by_label = {label: index for index, label in enumerate(query.axes[0].labels)}
        by_category = dict(zip(attribute.values, query.groups[query.axes[0].attribute].tolist(), strict=True))
        is_generalised = any(attribute.name in step.generalisation for _, step in self.steps)
        shows_labels = is_generalised or self.find_column(name) == name
        indices = by_category | by_label if shows_labels else by_category
        return self.rows[self.find_column(name)].replace_strict(indices, default=-1, return_dtype=pl.Int64)

    def _list_amount_errors(self, name: str) -> NamedErrors:
        """Return the errors of the amount `name`, the last step's first."""
        errors = []
        for method, step in reversed(self.steps):
            if isinstance(step, AmountStep) and name in step.amount_errors:
                errors.append((f"{name}, after {method}", step.amount_errors[name]))
            elif AMOUNT + name in step.coverage.randomised and not step.synthesis_type:
                raise InputError(f"{method} publishes no model of its error in {name}, so it cannot be corrected for")
        return errors

    def _list_category_steps(self, query: Query) -> list[tuple[str, RecordStep]]:
        pairs = self.steps
        return [
            (name, step) for name, step in pairs if not (step.synthesis_type or step.can_preserve_categories(query))
        ]

    def _invert_transitions(self, name: str, steps: Sequence[tuple[str, RecordStep]]) -> Floats:
        """Return the inverse of the transition matrix of the attribute of `name`, as [published, true category]."""
        attribute = self.design.schema.resolve_attribute(name)
        matrix = identity = np.eye(len(attribute.values))
        for method, step in steps:
            if not isinstance(step, TransitionStep):
                raise InputError(f"{method} merges categories of {name}. Use a grouping that it keeps")
            if attribute.name in step.constrained_attributes:
                cause = f"{method} repeats draws of {name} that fall in a structural zero, which links it to others"
                raise InputError(f"{cause}. Use `query` for its counts")
            matrix = matrix @ step.transition_matrices[attribute.name]
        if attribute.name not in self.rows or any(attribute.name in step.generalisation for _, step in self.steps):
            raise InputError(f"the public-use file does not publish {attribute.name} in the categories that were drawn")
        # A category that is never drawn is assumed to have no record.
        matrix = np.where(matrix.T.any(axis=1, keepdims=True), matrix, identity)
        if np.linalg.cond(matrix) > _MAX_CONDITION:
            raise InputError(f"the transition matrix of {attribute.name} is not invertible, so nothing is identified")
        return np.linalg.inv(matrix)
