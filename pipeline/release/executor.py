"""Takes a dataset through the steps, and stores the protected records in confidential/."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from pipeline.model.dataset import Dataset
from pipeline.model.records import AMOUNT, ATTRIBUTE, COUNT, HOUSEHOLD, WEIGHT, WEIGHT_UNITS, Records
from pipeline.privacy.keys import Key, Stream
from pipeline.steps.protocols import ProtectedTables, StepContext
from pipeline.steps.record_sampling import assign_person_indices, round_weights
lazy from pipeline.methods.sequence import StepSequence

RECORDS_FILE = "records.parquet"
_COPIES_FILE = "protected.parquet"
_STORED_PREFIXES = (ATTRIBUTE, AMOUNT, COUNT, WEIGHT)


def apply_steps(steps: StepSequence, dataset: Dataset, key: Key, context: StepContext) -> ProtectedTables:
    """Run the record steps and then the table step. Where a step makes copies, the tables are those of the first."""
    keeps_records, records = steps.table_step.is_plain_tabulation, dataset.persons
    if keeps_records and WEIGHT in records.arrays and (records.arrays[WEIGHT] % WEIGHT_UNITS).any():
        records = assign_person_indices(records)
        records = round_weights(records, records.arrays[WEIGHT], key.derive_subkey("weights"))
    copies = [records]
    for step_index, step in enumerate(steps.record_steps):
        sources = [copy for copy in copies for _ in range(step.copy_count)]
        keys = (key.derive_subkey("step", step_index, *([index] if index else [])) for index in range(len(sources)))
        copies = [step.transform_records(copy, copy_key, context) for copy, copy_key in zip(sources, keys, strict=True)]
    dataset = dataset.replace_persons(copies[0])
    if steps.record_steps:
        steps.table_step.validate_dataset(dataset)
    protected = steps.table_step.protect_tables(dataset, key.derive_subkey("step", len(steps.record_steps)), context)
    if not keeps_records and not steps.record_steps:
        return protected
    if HOUSEHOLD in steps.design.sections.output.public_use:
        keys = (key.derive_subkey("households", index) for index in range(len(copies)))
        copies = list(map(_renumber_households, copies, keys, strict=True))
    return replace(protected, records=copies)


def write_protected_records(steps: StepSequence, copies: Sequence[Records], context: StepContext) -> None:
    """Write `copies` for `report`, and the first in the form of the input if every step has kept that form."""
    with context.progress.track_stage("Writing records"):
        if all(step.updates_input_rows for step in steps.record_steps) and copies[0].rows is not None:
            copies[0].rows.to_input_frame().write_parquet(
                context.confidential_directory / RECORDS_FILE, compression_level=1, statistics=False
            )
        if not steps.table_step.is_plain_tabulation:
            return
        frames = []
        for index, copy in enumerate(copies):
            columns = {name: array for name, array in copy.arrays.items() if name.startswith(_STORED_PREFIXES)}
            frames.append(pl.DataFrame(columns).with_columns(copy=index))
        pl.concat(frames).write_parquet(context.confidential_directory / _COPIES_FILE, compression_level=1)


def read_protected_records(confidential_directory: Path) -> list[Records]:
    """Read the copies that `write_protected_records` wrote, if any."""
    if not (confidential_directory / _COPIES_FILE).exists():
        return []
    rows = pl.read_parquet(confidential_directory / _COPIES_FILE, glob=False)
    frames = [rows.drop("copy")] if rows["copy"].max() == 0 else rows.partition_by("copy", include_key=False)
    return [Records({column.name: column.to_numpy() for column in frame}) for frame in frames]


def _renumber_households(records: Records, key: Key) -> Records:
    """Assign random household ids, so that neither the input's ids nor their order is disclosed."""
    order = np.argsort(Stream(key).read_further_bits(np.arange(len(records.household_heads)), 0))
    return records.with_arrays({HOUSEHOLD: order[records.arrays[HOUSEHOLD]]})
