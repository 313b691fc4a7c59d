"""`validate_model`: compares an analyst's regression on synthetic records with that on the confidential ones.

The output rule is differential privacy, so it does not depend on anyone judging a formula to be safe. The confidential
records are read only through `SubsampleMechanism`. Its centre, its range, its number of subsets and the moments in
its statistic are functions of the public synthetic file.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import polars as pl

from geography.arrays import Floats, Ints
from pipeline.config.loader import ConfigSource
from pipeline.errors import InputError
from pipeline.inference.corrections.gram import invert_gram
from pipeline.inference.corrections.public_use import PublicUseFile
from pipeline.inference.corrections.regression import get_outcome, parse_formula, solve_moments, stack_columns
from pipeline.inference.estimates import Estimates, build_normal_rows, compute_critical_value
from pipeline.model.records import WEIGHT, WEIGHT_UNITS, Records
from pipeline.privacy.keys import Key
from pipeline.privacy.settings import BudgetSettings
from pipeline.privacy.subsampling import SubsampleMechanism
from pipeline.release.inputs import ReleaseInputs
from pipeline.release.validation_entry import charge_validation
from pipeline.runtime.paths import StrPath
from pipeline.steps.record_sampling import expand_to_persons, validate_splittable
from pipeline.storage.ledger import Ledger
from pipeline.storage.manifest import find_public_directory, read_manifest
from pipeline.storage.public_use import create_column
from pipeline.tabular.source import InputSource

_CLAMP_DEVIATIONS = 4  # of one subset's coefficient, on either side of the synthetic one
_RECORDS_PER_COLUMN = 10  # that a subset expects for each coefficient, and in each category
_MIN_SUBSETS, _MAX_SUBSETS = 20, 2000
_MIN_SINGULAR_RATIO = 1e-12


def validate_model(
    release: StrPath,
    formula: str,
    *,
    config: ConfigSource,
    rho: float | str | Fraction = "0.1",
    data: InputSource | None = None,
    geography: InputSource | None = None,
    ledger: StrPath | None = None,
    seed: int | None = None,
    confidence: float = 0.9,
) -> Estimates:
    """Return private estimates of a regression on the confidential records, beside those of a synthetic `release`.

    The rows also have `synthetic` and `agrees`, which is whether that lies in the interval. The result may be given to
    the analyst if its diagnostic `publishable` is 1.

    Args:
        release: A release with a synthetic public-use file.
        formula: Such as "income ~ hours + sex", in the columns of that file.
        config: The config that the release was made with. Its `data.total_rho` must cover all validations together.
        rho: The zCDP budget of this validation, which is charged to the ledger.
        data: Overrides the config's file of records.
        geography: Overrides the config's file of areas.
        ledger: The ledger that the release was run with. Defaults to the one in the user's state directory.
        seed: Makes the noise reproducible, and the result unpublishable. Nothing is charged.
        confidence: The confidence level of the intervals.
    """
    compute_critical_value(confidence)
    guarantee, (response, terms) = BudgetSettings.from_mapping({"rho": rho}).guarantee, parse_formula(formula)
    file, names = PublicUseFile.from_release(release, [response, *terms], allow_synthesis=True), [*terms, response]
    if not file.synthesis_type or any(map(file.is_perturbed, names)):
        raise InputError(f"{release}: a validation needs a synthetic file in which no other step changed the variables")
    # One person can change the household attributes of many records, and so many subsets.
    file.design.schema.validate_person_names([name for name in names if name in file.design.schema])
    column_names, synthetic, variances, moments = _fit_synthetic(file, response, terms)
    subset_count = _choose_subset_count(file, names, len(column_names))
    radii = _CLAMP_DEVIATIONS * np.sqrt(variances * subset_count)
    inverse_moments = invert_gram(moments * np.outer(radii, radii))
    mechanism = SubsampleMechanism(guarantee, len(column_names), subset_count)

    manifest = read_manifest(find_public_directory(Path(release)))
    inputs = ReleaseInputs.from_config(config, geography)
    if any(inputs.design.to_json().get(key) != file.design.to_json().get(key) for key in ("schema", "amounts")):
        raise InputError(
            f"{inputs.config.label}: its attributes or amounts are not those of {release}. Name its config"
        )
    validate_splittable(records := inputs.read_dataset(data).persons)
    matrix, weights = _encode_records(file, expand_to_persons(records), names)
    diagnostics = {"rho": float(guarantee.rho), "subset_count": subset_count, "publishable": 0}
    if manifest.publishable and seed is None:
        section = inputs.config.sections.data
        total = charge_validation(Ledger(ledger), manifest.method, records, section, guarantee.rho, formula)
        diagnostics |= {"publishable": 1, "total_rho": float(total)}

    def compare_subset(indices: Ints) -> Floats:
        indices = indices[~np.isnan(matrix[indices]).any(axis=1)]
        rows = matrix[indices] * np.sqrt(weights[indices, None])
        inverse_gram = inverse_moments / (weights[indices].sum() or 1)
        return fit_subset(rows[:, :-1] * radii, rows[:, -1] - rows[:, :-1] @ synthetic, inverse_gram)

    key = Key.from_entropy() if seed is None else Key.from_seed(seed).derive_subkey("validation")
    shifts = mechanism.measure_means(compare_subset, len(matrix), key)
    total_variances = variances + mechanism.noise_variance * radii**2
    rows = build_normal_rows(column_names, synthetic + shifts * radii, total_variances, confidence)
    # Clamping hides how much further than half of the range a coefficient is.
    rows = rows.with_columns(
        low=pl.when(pl.Series(shifts < -0.5)).then(-np.inf).otherwise("low"),
        high=pl.when(pl.Series(shifts > 0.5)).then(np.inf).otherwise("high"),
        synthetic=synthetic,
    ).with_columns(agrees=pl.col("synthetic").is_between("low", "high"))
    return Estimates(rows, "Validation by subsample and aggregate", confidence, diagnostics)


def fit_subset(columns: Floats, outcome: Floats, inverse_gram: Floats) -> Floats:
    """Return bias-corrected least squares coefficients, or zeros if they are not identified.

    Where the mean is not linear, least squares has a bias of order 1 / size, which no mean over subsets removes. Each
    leave-one-out fit therefore takes a Newton step on the omitted record, with `inverse_gram` as the inverse Hessian.
    Their mean is unbiased if that inverts the expectation of `columns.T @ columns`, or if the mean is linear. With the
    inverse of that matrix itself it is the jackknife, which leaves a third of the bias for skewed columns.
    """
    left, singular_values, right = np.linalg.svd(columns, full_matrices=False)
    if len(singular_values) < columns.shape[1] or singular_values[-1] <= _MIN_SINGULAR_RATIO * singular_values[0]:
        return np.zeros(columns.shape[1])
    residuals, complements = outcome - left @ (left.T @ outcome), 1 - (left**2).sum(axis=1)
    deleted_residuals = np.divide(residuals, complements, out=np.zeros(len(outcome)), where=complements > 1e-9)
    deleted_mean = left.T @ (outcome - deleted_residuals / len(outcome)) / singular_values @ right
    coefficients: Floats = deleted_mean + inverse_gram @ (deleted_residuals @ columns)
    return coefficients


def _fit_synthetic(
    file: PublicUseFile, response: str, terms: Sequence[str]
) -> tuple[list[str], Floats, Floats, Floats]:
    """Return the columns' names, coefficients in all copies, sampling variances in one copy, and mean products."""
    variables, weights = [file.get_variable(term) for term in terms], file.weights
    fit, (_, columns) = (
        solve_moments(get_outcome(file, response), variables, file),
        stack_columns(variables, len(weights)),
    )
    variances = np.diag(file.compute_covariance(fit.influences)) * _count_copies(file)
    if not (variances > 0).all():
        raise InputError(f"the terms determine {response} exactly in the synthetic file. Drop one")
    return fit.names, fit.coefficients, variances, columns.T * weights @ columns / weights.sum()


def _choose_subset_count(file: PublicUseFile, names: Sequence[str], column_count: int) -> int:
    """Return the most subsets in which every coefficient should be identified. One that is not would seem to agree."""
    sizes = [len(file.rows) // column_count]
    for name in (name for name in names if name in file.design.schema):
        sizes.append(int(np.unique(file.get_categories(name).indices, return_counts=True)[1].min()))
    if (subset_count := min(sizes) // _count_copies(file) // _RECORDS_PER_COLUMN) < _MIN_SUBSETS:
        needed = _MIN_SUBSETS * _RECORDS_PER_COLUMN
        cause = f"a validation needs {needed} synthetic records for each coefficient, and in each category"
        raise InputError(f"{cause}. Use fewer terms, or coarser groupings")
    # With more subsets than records in each, the bias of their fits would grow relative to the standard error.
    return min(subset_count, max(math.isqrt(len(file.rows) // _count_copies(file)), _MIN_SUBSETS), _MAX_SUBSETS)


def _count_copies(file: PublicUseFile) -> int:
    return int(np.prod([step.copy_count for _, step in file.steps]))


def _encode_records(file: PublicUseFile, records: Records, names: Sequence[str]) -> tuple[Floats, Floats]:
    """Return a constant and the columns of `names`, each row from one record alone, and the weights.

    The categories are those of the synthetic `file`. A record in any other, or with a missing amount, gets NaN.
    """
    design, columns = file.design, [np.ones(len(records))]
    rows = pl.DataFrame({column: create_column(design, records, column) for column in map(file.find_column, names)})
    confidential = replace(file, steps=[], rows=rows.cast({pl.Enum: pl.String}))
    for name in names:
        if name in design.sections.amounts:
            columns.append(rows[name].cast(pl.Float64).to_numpy())
        else:
            indicators = file.get_categories(name).weights[confidential.encode_labels(name).to_numpy()]
            columns.append(np.where(indicators.any(axis=1, keepdims=True), indicators[:, 1:], np.nan))
    is_weighted = WEIGHT in file.rows and WEIGHT in records.arrays
    return np.column_stack(columns), records.arrays[WEIGHT] / WEIGHT_UNITS if is_weighted else np.ones(len(records))
