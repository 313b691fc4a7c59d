"""Views: the sets of units that a table counts, without its labels, so that tables of any config can be compared."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from geography import Level
from geography.arrays import Ints
from pipeline.model.table import Table


class View(NamedTuple):
    """The cells of one table: each is an area of one of `levels`, crossed with one group of each attribute.

    Attributes:
        name: The name of the table, for messages.
        universe: The name of the universe that it counts.
        layers: For each attribute that it shows or filters, the group of each category or -1, as [layer, category].
            The first layer is the finest. The key is the attribute's index, or text if the design lacks the attribute.
    """

    name: str
    universe: str
    levels: tuple[Level, ...]
    layers: Mapping[int | str, Ints]

    @classmethod
    def from_table(cls, table: Table) -> Self:
        """Return the view of `table`, with its margins and subtotals."""
        groups = table.query.groups
        layers: dict[int | str, Ints] = {index: labels[None] for index, labels in enumerate(groups) if labels.any()}
        for index, axis in enumerate(table.query.axes):
            labels = groups[axis.attribute]
            layers[axis.attribute] = np.where(labels < 0, -1, table.get_layers(index)[:, labels])
        return cls(table.name, table.universe, table.levels, layers)
