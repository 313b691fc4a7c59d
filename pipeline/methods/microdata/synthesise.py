"""Sequential CART synthesis: each value comes from a random donor in the leaf that the preceding columns select."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, NamedTuple, override

import numpy as np
from pydantic import Field
lazy from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from geography.arrays import Floats, Ints
from pipeline.config.base import Codes, NonNegativeInt, Section
from pipeline.errors import InputError, suggest_name
from pipeline.methods.microdata.outliers import MIN_DONOR_COUNT, pool_leaf_outliers, replace_extreme_values
from pipeline.methods.microdata.structural_zeros import iterate_allowed_categories
from pipeline.model import Design
from pipeline.model.records import AMOUNT, AREA, ATTRIBUTE, COUNT, HOUSEHOLD, WEIGHT, WEIGHT_UNITS, Records
from pipeline.privacy.keys import Key, Stream
from pipeline.steps.coverage import Coverage
from pipeline.steps.generalisation import create_coarsened_query, get_category_classes
from pipeline.steps.protocols import MethodSummary, RecordStep, StepContext, StepSettings
from pipeline.steps.record_sampling import PERSON_INDEX, assign_person_indices, round_stochastically, round_to_decimals

MAX_RECORDS = 50_000_000  # in all copies together


class SynthesisSettings(Section):
    """The columns to synthesise (by default all, with the area), the number of copies, and the minimum leaf size."""

    columns: Codes | None = None
    copies: Annotated[NonNegativeInt, Field(ge=1, le=100)] = 1
    leaf: Annotated[NonNegativeInt, Field(ge=MIN_DONOR_COUNT)] = 20


class _ColumnDraw(NamedTuple):
    """The inputs for drawing one column. Each array has one value for each record."""

    column: str
    original_leaves: Ints
    synthetic_leaves: Ints
    weights: Floats  # each original record's relative probability as a donor
    key: Key

    def get_uniforms(self, label: str) -> Floats:
        """Return one uniform draw for each record, from the stream for `label` and this column."""
        return _draw_uniforms(self.key, len(self.weights), label, self.column)


class Synthesise(RecordStep):
    """Replaces some columns (partial synthesis) or entire records (full synthesis) with draws from fitted trees."""

    summary = MethodSummary(
        "Synthesis",
        "Columns are replaced by draws from models that were fitted to the confidential records. A synthetic record "
        "can equal a real one.",
    )
    settings: SynthesisSettings
    avoids_structural_zeros = True  # by restricting the donors

    def __init__(self, settings: StepSettings, design: Design, config_directory: Path) -> None:
        self.settings, self.design = SynthesisSettings.from_mapping(settings), design
        if not find_spec("sklearn"):
            raise InputError("synthesis needs scikit-learn. Install it with: pip install 'tallyveil[synthesis]'")
        columns = {name: ATTRIBUTE + name for name in design.sections.attributes}
        columns |= {name: AMOUNT + name for name in design.sections.amounts}
        for name in self.settings.columns or ():
            if name not in columns:
                raise InputError(f"columns: {name!r} is not an attribute or an amount. {suggest_name(name, columns)}")
        self.is_full, self.copy_count = self.settings.columns is None, self.settings.copies
        self._all_columns = list(columns.values())
        self._replaced = [columns[name] for name in dict.fromkeys(self.settings.columns or columns)]
        replaced_attributes = [name for name in design.sections.attributes if ATTRIBUTE + name in self._replaced]
        self.preserved_query = create_coarsened_query(design, dict.fromkeys(replaced_attributes))
        self.synthesis_type = "full" if self.is_full else "partial"
        self.coverage = Coverage(frozenset([*self._replaced, *([AREA, COUNT, WEIGHT] if self.is_full else [])]))
        self.drops_records = self.splits_households = self.is_full
        if self.is_full and HOUSEHOLD in design.sections.output.public_use:
            raise InputError("fully synthetic persons have no households. Drop household from output.public_use")

    @override
    def get_public_settings(self) -> dict[str, Any]:
        return self.settings.model_dump(mode="json") | {"kind": self.synthesis_type}

    @override
    def validate_records(self, records: Records) -> None:
        super().validate_records(records)
        if int(records.counts.sum()) * self.copy_count > MAX_RECORDS:
            raise InputError(f"synthesis makes up to {MAX_RECORDS:,} records in all copies. Ask for fewer")

    @override
    def transform_records(self, records: Records, key: Key, context: StepContext) -> Records:
        records = assign_person_indices(records)
        records = records.take_rows(np.argsort(records.arrays[PERSON_INDEX]))
        if not (count := len(records)):
            return records
        if count < 2 * self.settings.leaf:
            raise InputError(f"synthesis needs {2 * self.settings.leaf:,} records, twice its leaf, and has {count:,}")

        # A fully synthetic copy draws from a Bayesian bootstrap, which gives it the variance that its rule assumes.
        donor_weights = -np.log(_draw_uniforms(key, count, "bootstrap")) if self.is_full else np.ones(count)
        weight_columns = [WEIGHT] if WEIGHT in records.arrays else []
        replaced = [*self._replaced, *weight_columns] if self.is_full else self._replaced
        has_integer_weights = bool(weight_columns) and not (records.arrays[WEIGHT] % WEIGHT_UNITS).any()
        numeric_columns = [name for name in replaced if not name.startswith(ATTRIBUTE)]
        result = records = records.with_arrays({name: self._limit_tails(records, name) for name in numeric_columns})
        if self.is_full:
            one_pool = np.zeros(count, np.int64)
            donors = _draw_donors(one_pool, one_pool, donor_weights, _draw_uniforms(key, count, "area"))
            result = replace(records.take_rows(donors), rows=None)
            result = result.drop_arrays([HOUSEHOLD]).with_arrays({PERSON_INDEX: np.arange(count, dtype=np.int32)})
        predictors = [name for name in (AREA, *self._all_columns, *weight_columns) if name not in replaced]
        with context.progress.track_stage("Synthesising", len(replaced)) as advance:
            for name in replaced:
                draw = _ColumnDraw(name, *self._assign_leaves(records, result, predictors, name), donor_weights, key)
                if name.startswith(ATTRIBUTE):
                    values = self._draw_categories(draw, records, result, predictors)
                elif name == WEIGHT:
                    values = self._draw_numbers(draw, records.arrays[name])
                    step = WEIGHT_UNITS if has_integer_weights else 1
                    values = round_stochastically(values, step, draw.get_uniforms("rounding")).astype(np.int64)
                else:
                    decimals = self.design.get_amount(name.removeprefix(AMOUNT)).decimals
                    values = self._draw_numbers(draw, records.arrays[name])
                    values = round_to_decimals(values, decimals, draw.get_uniforms("rounding"))
                result = result.with_arrays({name: values})
                predictors.append(name)
                advance(1)
        return result

    def _limit_tails(self, records: Records, name: str) -> Floats:
        """Return the amount or weight `name` as floats, with its file-wide outliers replaced."""
        values, leaf = records.arrays[name].astype(float), self.settings.leaf
        if not (value_count := int(np.count_nonzero(~np.isnan(values)))):
            return values
        if value_count < 2 * leaf:
            raise InputError(
                f"synthesise: {name.removeprefix(AMOUNT)} has {value_count:,} values that are not missing, and needs "
                f"{2 * leaf:,} (twice leaf = {leaf}) to hide its outliers. Remove the amount, or lower leaf"
            )
        return replace_extreme_values(values, leaf)

    def _draw_numbers(self, draw: _ColumnDraw, original_values: Floats) -> Floats:
        """Draw an unrounded value for each synthetic record. A donor that is an outlier in its leaf is drawn again."""
        values, pools = pool_leaf_outliers(original_values, draw.original_leaves, self.settings.leaf)
        donors = _draw_donors(draw.original_leaves, draw.synthetic_leaves, draw.weights, draw.get_uniforms("column"))
        pooled = np.flatnonzero(pools[donors] < 0)
        donors[pooled] = _draw_donors(pools, pools[donors[pooled]], draw.weights, draw.get_uniforms("pool")[pooled])
        return values[donors] + _draw_jitter(pools, values, donors, draw.get_uniforms("shift"))

    def _draw_categories(self, draw: _ColumnDraw, original: Records, result: Records, fixed: list[str]) -> Ints:
        """Draw a category for each record of `result`, outside the structural zeros given its `fixed` columns.

        A category of fewer than `MIN_DONOR_COUNT` records is drawn at its file-wide rate in every leaf, since in its
        leaf alone it would disclose the area and the other values of those records.
        """
        categories, uniforms = original.arrays[draw.column], draw.get_uniforms("column")
        is_rare = np.bincount(categories)[categories] < MIN_DONOR_COUNT
        pools = np.where(is_rare, -1, draw.original_leaves)
        takes_rare = draw.get_uniforms("pool") < draw.weights[is_rare].sum() / draw.weights.sum()
        takes_rare |= ~np.isin(draw.synthetic_leaves, pools)
        synthetic_pools = np.where(takes_rare, -1, draw.synthetic_leaves)
        values: Ints = categories[_draw_donors(pools, synthetic_pools, draw.weights, uniforms)]
        uniforms = draw.get_uniforms("structural zero")
        for indices, is_allowed in iterate_allowed_categories(self.design, original, result, fixed, draw.column):
            invalid, candidates = indices[~is_allowed[values[indices]]], np.flatnonzero(is_allowed[categories])
            # From the allowed donors of the leaf, or else of the entire file.
            has_donor = np.isin(draw.synthetic_leaves[invalid], pools[candidates])
            for recipients, donor_pools, recipient_pools in (
                (invalid[has_donor], pools[candidates], draw.synthetic_leaves[invalid[has_donor]]),
                (invalid[~has_donor], np.zeros_like(candidates), np.zeros_like(invalid[~has_donor])),
            ):
                donors = _draw_donors(donor_pools, recipient_pools, draw.weights[candidates], uniforms[recipients])
                values[recipients] = categories[candidates[donors]]
        return values

    def _assign_leaves(
        self, original: Records, synthetic: Records, predictors: Sequence[str], column: str
    ) -> tuple[Ints, Ints]:
        """Fit a tree for `column` on `predictors`, and return the leaves of `original` and of `synthetic`."""
        features = np.column_stack([self._encode_column(original, name, original) for name in predictors])
        target, is_attribute = self._encode_column(original, column, original), column.startswith(ATTRIBUTE)
        if not is_attribute:  # ranks, so that a few large values do not decide all splits
            target = np.searchsorted(np.sort(target), target) / len(target)
        tree_class = DecisionTreeClassifier if is_attribute else DecisionTreeRegressor
        tree = tree_class(min_samples_leaf=self.settings.leaf, random_state=0).fit(features, target)
        synthetic_features = np.column_stack([self._encode_column(synthetic, name, original) for name in predictors])
        return tree.apply(features), tree.apply(synthetic_features)

    def _encode_column(self, records: Records, column: str, original: Records) -> Floats:
        """Return `column` as ordinal values, generalised as in `original`. A missing amount is below all others."""
        values, attribute = records.arrays[column], column.removeprefix(ATTRIBUTE)
        if column == AREA and AREA in original.generalisation:
            values = records.get_areas(self.design.get_level(original.generalisation[AREA]))
        elif column.startswith(ATTRIBUTE):
            values = get_category_classes(self.design, attribute, original.generalisation.get(attribute))[0][values]
        return np.nan_to_num(values.astype(np.float32), nan=-1e30)


def _draw_uniforms(key: Key, count: int, *labels: str) -> Floats:
    return (Stream(key.derive_subkey(*labels)).read_words(count) + 0.5) / 2**32


def _draw_donors(donor_pools: Ints, recipient_pools: Ints, weights: Floats, uniforms: Floats) -> Ints:
    """Return the index of a donor in each recipient's pool, drawn with probability proportional to `weights`."""
    order = np.argsort(donor_pools, kind="stable")
    first, last = (np.searchsorted(donor_pools[order], recipient_pools, side) for side in ("left", "right"))
    cumulative = np.append(0, np.cumsum(weights[order]))
    positions = np.searchsorted(cumulative, cumulative[first] + uniforms * (cumulative[last] - cumulative[first])) - 1
    donors: Ints = order[np.clip(positions, first, last - 1)]
    return donors


def _draw_jitter(pools: Ints, amounts: Floats, donors: Ints, uniforms: Floats) -> Floats:
    """Return a fraction of the gap from each donor's amount to an adjacent one in its pool, to hide unique amounts.

    The expected shifts upward and downward across each gap are equal, so the mean is preserved.
    """
    order = np.lexsort((amounts, pools))
    gaps = np.where(np.diff(pools[order]) == 0, np.diff(amounts[order]), np.nan)
    signed_gaps = np.empty((2, len(amounts)))
    signed_gaps[:, order] = -np.append(np.nan, gaps), np.append(gaps, np.nan)
    down, up = signed_gaps[:, donors]
    selected = np.where(np.isnan(down + up), np.nan_to_num(np.fmax(down, up)) / 2, np.where(uniforms < 0.5, down, up))
    shifts: Floats = selected * (0.2 + 0.6 * (2 * uniforms % 1))
    return shifts
