"""Groups the tables by their shared attributes, and gives each attribute a hierarchy. All of this is public."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from geography.arrays import Bools, Ints
from pipeline.errors import InputError
from pipeline.model import Design, Query, Table
from pipeline.model.merged import create_mask, list_bits, mask_possible_cells

MAX_CELLS = 20_000  # in the cross of the attributes of one component


class CategorySet(NamedTuple):
    """A node of an attribute's hierarchy: a `mask` over its categories, and the subsets that partition it, if any."""

    mask: int
    children: Sequence[CategorySet] = ()


class AttributeHierarchy(NamedTuple):
    """The hierarchy `root` of the attribute with `attribute_index`. If `is_ordered`, only neighbours merge."""

    attribute_index: int
    root: CategorySet
    is_ordered: bool


@dataclass(frozen=True, eq=False)
class Component:
    """Tables that are linked by attributes or structural zeros, and must therefore be coarsened together.

    Attributes:
        query: The coarsest query that refines all `tables`.
        hierarchies: Those of their attributes, in order of first use, which is the order of splitting.
        is_possible: The mask of the cells of `query` that are in no structural zero.
    """

    tables: Sequence[Table]
    query: Query
    hierarchies: Sequence[AttributeHierarchy]
    is_possible: Bools


def find_components(design: Design, ordered_names: Collection[str]) -> list[Component]:
    """Return the components of the tables. `ordered_names` are ordered attributes, besides those with bins."""
    labels = np.arange(len(design.schema.attributes))
    for query in [*(table.query for table in design.tables), *(zero.query for zero in design.zeros)]:
        if linked := _list_attributes(query):
            labels[np.isin(labels, labels[linked])] = labels[linked[0]]
    tables_by_label: dict[int, list[Table]] = {}
    for table in design.tables:
        label = next((int(labels[index]) for index in _list_attributes(table.query)), -1)
        tables_by_label.setdefault(label, []).append(table)
    components = []
    for tables in tables_by_label.values():
        query = design.schema.find_common_refinement([table.query for table in tables])
        if query.size > MAX_CELLS:
            cause = f"the tables {', '.join(table.name for table in tables)} cross to {query.size:,} cells"
            raise InputError(f"{cause}, and the limit of coarsen is {MAX_CELLS:,}. Use coarser groupings")
        hierarchies = []
        for index in dict.fromkeys(index for table in tables for index in _list_attributes(table.query)):
            attribute = design.schema.attributes[index]
            names = design.sections.attributes[attribute.name].groupings
            published = {subtotals.grouping for table in tables for subtotals in table.subtotals}
            declared = map(design.schema.parse_query, sorted(names, key=lambda name: name not in published))
            groupings = [source.groups[index] for source in (*(table.query for table in tables), *declared)]
            is_ordered = bool(attribute.bins) or attribute.name in ordered_names
            root = _build_hierarchy(query.groups[index], groupings, is_ordered)
            hierarchies.append(AttributeHierarchy(index, root, is_ordered))
        components.append(Component(tables, query, hierarchies, mask_possible_cells(design, query)))
    return components


def _list_attributes(query: Query) -> list[int]:
    """Return the indices of the attributes that `query` filters on, and then of those that it shows."""
    filtered = query.filtered_attributes
    shown = [axis.attribute for axis in query.axes if len(axis.labels) > 1]
    return list(dict.fromkeys([*filtered, *shown]))


def _list_group_masks(groups: Ints) -> list[int]:
    return [create_mask(np.flatnonzero(groups == group).tolist()) for group in range(groups.max() + 1)]


def _build_hierarchy(finest: Ints, groupings: Iterable[Ints], is_ordered: bool) -> CategorySet:
    """Nest the groups of `finest` in each group of `groupings` that overlaps no earlier group in part."""
    leaves = _list_group_masks(finest)
    masks = [sum(leaves)]
    for groups in groupings:
        group_masks = _list_group_masks(groups)
        for mask in (sum(group_masks), *group_masks):
            bits = list_bits(mask)
            is_band = bits[-1] - bits[0] == len(bits) - 1
            if mask in masks or mask in leaves or (is_ordered and not is_band):
                continue
            if all(mask & leaf in (0, leaf) for leaf in leaves) and all(mask & m in (0, mask, m) for m in masks):
                masks.append(mask)
    roots = [CategorySet(leaf) for leaf in leaves]
    for mask in sorted(masks, key=int.bit_count):
        children = sorted((node for node in roots if node.mask & mask), key=lambda node: node.mask & -node.mask)
        roots = [*(node for node in roots if not node.mask & mask), CategorySet(mask, children)]
    return roots[0]
