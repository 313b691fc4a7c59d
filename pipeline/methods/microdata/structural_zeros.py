"""Which categories a partly synthesised record may take, so that it can be completed outside every structural zero."""

from collections.abc import Iterator, Sequence

import numpy as np

from geography.arrays import Bools, Ints, combine_labels, renumber_labels
from pipeline.model import Design
from pipeline.model.records import ATTRIBUTE, Records


def iterate_allowed_categories(
    design: Design, original: Records, synthetic: Records, fixed_columns: Sequence[str], column: str
) -> Iterator[tuple[Ints, Bools]]:
    """Yield indices of `synthetic` records, and a mask of the categories of `column` that they may take.

    A zero is open for a record while all its `fixed_columns` satisfy the zero's conditions. A category is allowed if
    the zeros that stay open are all open for one original record: that record's other values then close them. So some
    original record's category is always allowed, and no zero is open after the last column.
    """
    if not design.zeros:
        return
    conditions = {  # [category, zero]
        ATTRIBUTE + attribute.name: np.column_stack([zero.query.groups[index] >= 0 for zero in design.zeros])
        for index, attribute in enumerate(design.schema.attributes)
    }

    def find_open_zeros(records: Records, columns: Sequence[str]) -> tuple[Bools, Ints]:
        """Return the distinct sets of open zeros, [set, zero], and each record's set."""
        is_open = np.ones((len(records), len(design.zeros)), bool)
        for name in conditions.keys() & columns:
            is_open &= conditions[name][records.arrays[name]]
        labels = renumber_labels(combine_labels(list(np.packbits(is_open, axis=1).T)))
        return is_open[np.unique(labels, return_index=True)[1]], labels

    original_sets, _ = find_open_zeros(original, [*fixed_columns, column])
    open_sets, labels = find_open_zeros(synthetic, fixed_columns)
    for label, is_open in enumerate(open_sets):
        is_allowed = ~((conditions[column] & is_open) @ ~original_sets.T).all(axis=1)
        if not is_allowed.all():
            yield np.flatnonzero(labels == label), is_allowed
