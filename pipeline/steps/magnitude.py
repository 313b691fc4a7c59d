"""The amount that a table step sums."""

import numpy as np

from geography.arrays import Floats, Ints
from pipeline.errors import InputError, prefix_errors
from pipeline.model import Design
from pipeline.model.counts import Aggregator
from pipeline.model.records import AMOUNT, WEIGHT, WEIGHT_UNITS, Records
from pipeline.privacy.clamping import Clamp

MAX_SUM = 10**18


def validate_magnitude(design: Design, name: str | None) -> None:
    """Raise `InputError` unless `name` is None, or a declared amount that tables can sum."""
    if name is None:
        return
    with prefix_errors("magnitude"):
        if decimals := design.get_amount(name).decimals:
            remedy = f"Instead of decimals write times = {10**decimals}, which gives it in smaller units"
            raise InputError(f"sums are integers, and {name} has decimals. {remedy}")
        if column := next((column for column in ("sum", "mean") if column in design.schema), None):
            raise InputError(f"the tables get a column called {column}, and so is an attribute or grouping. Rename it")


def compute_contributions(records: Records, amounts: Floats) -> Ints:
    """Return each record's integer contribution to a sum of `amounts`. A missing amount contributes 0."""
    weights = records.get_weights("persons") / WEIGHT_UNITS if WEIGHT in records.arrays else records.counts
    values: Floats = np.rint(np.nan_to_num(amounts) * weights)
    if np.abs(values).sum() > MAX_SUM:
        raise InputError(f"the amounts add up to more than {MAX_SUM:,}, the limit. Use larger units")
    return values.astype(np.int64)


def create_sum_aggregator(design: Design, records: Records, name: str) -> Aggregator:
    """Return an aggregator of the amount `name`, weighted if `records` have weights."""
    return Aggregator(design, records, compute_contributions(records, records.arrays[AMOUNT + name]))


def create_clamped_aggregator(design: Design, records: Records, name: str, clamp: Clamp) -> Aggregator:
    """Return an aggregator of the amount `name` in multiples of `clamp.unit`, at most `clamp.bound` per person."""
    return Aggregator(design, records, clamp.convert_to_units(records.arrays[AMOUNT + name]) * records.counts)
