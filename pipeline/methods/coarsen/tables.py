"""Sums the disclosed parts of each unit into the rows of a table. It sees no count that is not safe to publish."""

import operator
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from geography import Histogram, Level
from geography.arrays import Ints, compute_offsets, mix_bits
from pipeline.model import NULL, Table
from pipeline.model.merged import Box, MergedTable, Slice, create_mask, list_bits, list_label_layers, list_slices


def build_table(
    table: Table, node_boxes: Sequence[Box], parts: Mapping[Level, Histogram], units: Mapping[Level, Ints]
) -> MergedTable:
    """Return the finest boxes of `table` that are sums of parts, for every unit and slice.

    Args:
        table: The table to build.
        node_boxes: The categories of each node of the tree.
        parts: The counts [unit, node] by level. An entry in the extra node after the last marks an unknown unit.
        units: The unit of each area, by level.
    """
    builder = _RowBuilder(table, node_boxes)
    rows = {level: builder.build_rows(parts[level]) for level in table.levels}
    boxes = sorted(builder.box_indices, key=lambda box: [list_bits(mask) for mask in box])
    ranks, width = np.argsort([builder.box_indices[box] for box in boxes]), max(len(boxes), 1)
    counts = {}
    for level, (row_units, box_indices, values, is_null) in rows.items():
        keys = row_units * width + ranks[box_indices]
        sums = counts[level] = Histogram.from_keys(keys, values, len(level), width)
        sums.counts[np.isin(sums.areas * width + sums.cells, keys[is_null])] = NULL
    return MergedTable(table, boxes, {level: units[level] for level in table.levels}, counts)


class _RowBuilder:
    """Maps parts to boxes of a table, once for each distinct set of nodes. `box_indices` numbers the boxes so far."""

    def __init__(self, table: Table, node_boxes: Sequence[Box]) -> None:
        self._table, self.box_indices = table, dict[Box, int]()
        projections = [self._project_box(box) for box in node_boxes]
        projections.append((tuple((1 << size) - 1 for size in table.query.shape), True))
        self._slices = list_slices(table)
        self._layers = [table.get_layers(axis, with_repeats=True) for axis in range(len(table.shape))]
        self._label_layers = [list_label_layers(table, axis) for axis in range(len(table.shape))]
        self._regroup_mask = cache(self._compute_regrouped_mask)
        by_slice = [[self._regroup_box(*item, layers) for item in projections] for layers in self._slices]
        self._boxes_by_slice = [[box for box, _ in items] for items in by_slice]
        self._is_unknown = np.array([[is_unknown for _, is_unknown in items] for items in by_slice])
        self._get_cell_mask = cache(self._compute_cell_mask)

    def build_rows(self, parts: Histogram) -> tuple[Ints, Ints, Ints, Ints]:
        """Return the unit, the box index, the count and the null flag of each term of a row."""
        units, nodes = parts.areas, parts.cells
        digests = np.zeros(len(parts), np.uint64)
        np.add.at(digests, units, mix_bits(nodes))
        _, examples, pattern_of_unit = np.unique(digests, return_index=True, return_inverse=True)
        patterns = [nodes[parts.starts[unit] : parts.starts[unit + 1]].tolist() for unit in examples]
        pattern_starts = compute_offsets(np.diff(parts.starts)[examples])
        positions = pattern_starts[pattern_of_unit[units]] + np.arange(len(nodes)) - parts.starts[units]
        by_slice = [
            [index for pattern in patterns for index in self._assign_boxes([boxes[node] for node in pattern], layers)]
            for layers, boxes in zip(self._slices, self._boxes_by_slice, strict=True)
        ]
        box_indices = np.array(by_slice, np.int64)[:, positions]
        is_counted = box_indices >= 0
        slices, entries = np.nonzero(is_counted)
        is_null = self._is_unknown[slices, nodes[entries]]
        return units[entries], box_indices[is_counted], parts.counts[entries], is_null

    def _project_box(self, box: Box) -> tuple[Box | None, bool]:
        """Return the table's cells that `box` overlaps, or None, and whether `box` is partly outside the filter."""
        query = self._table.query
        labels = [set(groups[list_bits(mask)].tolist()) for groups, mask in zip(query.groups, box, strict=True)]
        if {-1} in labels:
            return None, False
        masks = tuple(create_mask(labels[axis.attribute] - {-1}) for axis in query.axes)
        return masks, any(-1 in attribute_labels for attribute_labels in labels)

    def _regroup_box(self, box: Box | None, is_unknown: bool, layers: Slice) -> tuple[Box | None, bool]:
        """Return the labels of `layers` that `box` overlaps, or None, and whether it is partly outside them."""
        if box is None:
            return None, False
        results = [self._regroup_mask(axis, *pair) for axis, pair in enumerate(zip(layers, box, strict=True))]
        masks = tuple(mask for mask, _ in results)
        return masks if all(masks) else None, is_unknown or any(is_partial for _, is_partial in results)

    def _compute_regrouped_mask(self, axis: int, layer: int, mask: int) -> tuple[int, bool]:
        labels = set(self._layers[axis][layer][list_bits(mask)].tolist())
        return create_mask(labels - {-1}), -1 in labels

    def _compute_cell_mask(self, box: Box) -> int:
        cells, stride = 1, 1
        for mask, size in zip(box, self._table.shape, strict=True):
            cells, stride = sum(cells << index * stride for index in list_bits(mask)), stride * size
        return cells

    def _assign_boxes(self, boxes: Sequence[Box | None], layers: Slice) -> list[int]:
        """Replace overlapping `boxes` by their bounding box until all are disjoint. Return each one's index, or -1."""
        members_by_box, covered = dict[Box, list[Box]](), 0
        for original in dict.fromkeys(boxes):
            if original is None:
                continue
            box, members = original, [original]
            while (cells := self._get_cell_mask(box)) & covered:
                for other in [other for other in members_by_box if self._get_cell_mask(other) & cells]:
                    members += members_by_box.pop(other)
                    covered ^= self._get_cell_mask(other)
                    box = tuple(map(operator.or_, box, other, strict=True))
            members_by_box[box] = members
            covered |= cells
        indices: dict[Box | None, int] = {None: -1}
        for box, members in members_by_box.items():
            # A row whose labels are all repeated from an earlier layer is published in that layer.
            axes = zip(self._label_layers, box, layers, strict=True)
            is_new = all(label_layers[mask.bit_length() - 1] == layer for label_layers, mask, layer in axes)
            indices |= dict.fromkeys(members, self.box_indices.setdefault(box, len(self.box_indices)) if is_new else -1)
        return [indices[box] for box in boxes]
