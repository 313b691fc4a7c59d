"""Published tables as sets of atoms. An atom is one location with one category of every attribute."""

from collections import defaultdict
from itertools import product
from typing import NamedTuple

import numpy as np
import polars as pl

from tests.disclosure.scenarios import AGE_GROUPINGS, CATEGORIES, HIDDEN, STRUCTURAL_ZERO, get_attribute, get_axes


class Cell(NamedTuple):
    """A cell of a table. `conditions` maps levels and attributes to their codes. A suppressed value is None."""

    conditions: dict[str, list[str]]
    mask: np.ndarray  # bool, [atom]
    count: int | None
    sum: int | None


class AtomSpace:
    """The atoms of a scenario, and its true records."""

    def __init__(self, scenario):
        self.categories = {
            name: [*values, HIDDEN] if scenario.has_hidden_category else values for name, values in CATEGORIES.items()
        }
        atoms = [
            location | dict(zip(self.categories, codes, strict=True))
            for location in scenario.locations
            for codes in product(*self.categories.values())
        ]
        self.columns = {name: np.array([atom[name] for atom in atoms]) for name in atoms[0]}
        indices = {tuple(atom.values()): index for index, atom in enumerate(atoms)}
        self.atom_count = len(atoms)
        self.person_atoms = np.array([indices[tuple(row[name] for name in self.columns)] for row in scenario.persons])
        self.incomes = np.array([person["income"] for person in scenario.persons])
        self.true_counts = np.bincount(self.person_atoms, minlength=self.atom_count)
        self.true_sums = np.bincount(self.person_atoms, self.incomes, self.atom_count)
        self._masks = {}

    def create_mask(self, conditions):
        """Return the atoms that meet all `conditions`, as bool [atom]."""
        mask = np.ones(self.atom_count, bool)
        for name, codes in conditions.items():
            if (key := (name, *codes)) not in self._masks:
                self._masks[key] = np.isin(self.columns[name], codes)
            mask &= self._masks[key]
        return mask

    def get_groups(self, axis):
        """Return the categories under each label of the attribute or grouping `axis`."""
        if axis not in AGE_GROUPINGS:
            return {code: [code] for code in self.categories[axis]}
        return AGE_GROUPINGS[axis] | ({HIDDEN: [HIDDEN]} if HIDDEN in self.categories["age"] else {})


def read_table(public_directory, name):
    """Return the published table `name`."""
    return pl.read_parquet(public_directory / "tables" / f"{name}.parquet")


def read_cells(scenario, space, public_directory):
    """Return every cell of the scenario's tables, and its structural zero. A row that is absent is a zero."""
    cells = []
    for name, table in scenario.tables.items():
        if scenario.method == "coarsen":
            cells += _read_merged_cells(space, public_directory, name, table)
            continue
        axes = get_axes(table)
        rows = {
            (row["level"], "nation" if row["level"] == "nation" else row["geocode"], *(row[axis] for axis in axes)): row
            for row in read_table(public_directory, name).iter_rows(named=True)
        }
        groups = [space.get_groups(axis) | ({"Total": None} if table["margins"] else {}) for axis in axes]
        areas = [(level, str(area)) for level in table["levels"] for area in np.unique(space.columns[level])]
        for (level, area), *labels in product(areas, *groups):
            conditions = {level: [area], **table.get("where", {})}
            for axis, axis_groups, label in zip(axes, groups, labels, strict=True):
                if label != "Total":
                    conditions[get_attribute(axis)] = axis_groups[label]
            row = rows.pop((level, area, *labels), {"count": 0, "sum": 0})
            cell_sum = row["sum"] if scenario.has_sums else None
            cells.append(Cell(conditions, space.create_mask(conditions), row["count"], cell_sum))
        assert not rows, f"table {name} has rows that the config does not declare: {list(rows)}"
    if scenario.has_structural_zero:
        conditions = {name: [code] for name, code in STRUCTURAL_ZERO.items()}
        cells.append(Cell(conditions, space.create_mask(conditions), 0, 0 if scenario.has_sums else None))
    return cells


def get_table_groups(space, table, axis):
    """Return the categories under each label of `axis` in `table`, with its subtotals."""
    names = [axis, *(table.get("subtotals", ()) if axis == "age" else ())]
    return {label: codes for name in names for label, codes in space.get_groups(name).items()}


def _read_merged_cells(space, public_directory, name, table):
    """Return the rows of a coarsened table, and a zero for each original cell that no row with its margins covers."""
    areas, categories = (
        pl.read_parquet(public_directory / f"units/{file}.parquet") for file in ("areas", "categories")
    )
    members = defaultdict(list)
    for *key, member in [*areas.rows(), *categories.filter(table=name).drop("table").rows()]:
        members[tuple(key)].append(member)
    axes, cells, covered = get_axes(table), [], set()

    def add_cell(level, codes, labels, count):
        conditions = {level: codes, **table.get("where", {})}
        for axis, axis_labels in zip(axes, labels, strict=True):
            if axis_labels != ["Total"]:
                groups = get_table_groups(space, table, axis)
                conditions[get_attribute(axis)] = [code for label in axis_labels for code in groups[label]]
        cells.append(Cell(conditions, space.create_mask(conditions), count, None))

    for level, geocode, *row_labels, count in read_table(public_directory, name).rows():
        assert level in table["levels"]
        codes = ["nation"] if level == "nation" else members.get((level, geocode), [geocode])
        labels = [members.get(key, [key[1]]) for key in zip(axes, row_labels, strict=True)]
        add_cell(level, codes, labels, count)
        covered.update(product([level], codes, *labels))
    all_labels = [[*get_table_groups(space, table, axis), *(["Total"] if table["margins"] else [])] for axis in axes]
    for level in table["levels"]:
        for area, *labels in product(np.unique(space.columns[level]).tolist(), *all_labels):
            if (level, area, *labels) not in covered:
                add_cell(level, [area], [[label] for label in labels], 0)
    return cells
