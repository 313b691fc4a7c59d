"""Display text for pages, charts and screen output: titles, category labels and area names.

Call the methods of `design.labels`, or of `Labels(manifest.parse_sections())` where there is no design. Each takes the
name or code that the config and the tables use, and returns that name or code if no text is declared for it:

    labels.get_table_title("p1")                       "Race"             [tables.p1] title
    labels.get_attribute_title("cenhisp")              "Hispanic origin"  [attributes.cenhisp] title
    labels.get_category_label("cenhisp", "2")          "Hispanic"         [attributes.cenhisp] labels
    labels.get_level_title("sldl")                     "House district"   [geography] titles
    labels.get_area_name("county", "44007")            "Providence"       [geography] names
    labels.get_area_name("nation", "nation")           "Rhode Island"     [geography] root_name
    labels.describe_area("county", "44007")            "Providence (44007)"
    labels.describe_cell(table.query, 3)               "Hispanic origin: Hispanic, Race: White"
    labels.add_area_names(frame)                       adds `name` to a frame with `level` and `geocode`

The results are users' text, so escape them. Two areas can have one name: join and group by code, and keep codes in
files of results.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import polars as pl

from geography import ROOT
from pipeline.config.sections import PublicSections
from pipeline.model.queries import Query
from pipeline.model.table import Table

_HOUSING_TITLE = "Housing units by occupancy"


class Labels:
    """Looks up the display text that `sections` declare. `area_names` is `Hierarchy.area_names`."""

    def __init__(self, sections: PublicSections, area_names: pl.DataFrame | None = None) -> None:
        self._sections = sections
        self._section_of = {
            axis: section for name, section in sections.attributes.items() for axis in (name, *section.groupings)
        }
        root = {"level": [ROOT], "geocode": [ROOT], "name": [sections.geography.root_name or ROOT]}
        self._area_names = pl.concat([pl.DataFrame(root), *(() if area_names is None else [area_names])])

    def get_table_title(self, name: str) -> str:
        """Return the title of the table `name`."""
        if section := self._sections.tables.get(name):
            return section.title or name
        return _HOUSING_TITLE if self._sections.housing and name == self._sections.housing.table else name

    def get_attribute_title(self, name: str) -> str:
        """Return the title of the attribute or grouping `name`. That of a grouping defaults to its attribute's."""
        section = self._section_of.get(name)
        return (section and section.grouping_titles.get(name, section.title)) or name

    def get_category_label(self, name: str, code: str) -> str:
        """Return the label of `code`, a category of the attribute `name` or a group of the grouping `name`."""
        return self.get_category_labels(name, [code])[0]

    def get_category_labels(self, name: str, codes: Iterable[str]) -> list[str]:
        """Return the label of each of `codes`. A group takes a category's label only if it is that category."""
        if (section := self._section_of.get(name)) is None:
            return list(codes)
        groups, categories = section.groupings.get(name, {}), set(section.values)
        excluded = {code for code, members in groups.items() if code in categories and members != [code]}
        labels = {code: label for code, label in section.labels.items() if code not in excluded}
        labels |= section.grouping_labels.get(name, {})
        return [labels.get(code, code) for code in codes]

    def get_level_title(self, name: str) -> str:
        """Return the title of the level `name`. That of the root defaults to `root_name`."""
        geography = self._sections.geography
        return geography.titles.get(name) or (name == ROOT and geography.root_name) or name

    def get_area_name(self, level: str, code: str) -> str:
        """Return the name of one area. For many areas, use `add_area_names`."""
        names = self._area_names.filter(level=level, geocode=code)["name"].drop_nulls()
        return str(names[0]) if len(names) else code

    def add_area_names(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return `frame`, which has the text columns `level` and `geocode`, with a last column `name`."""
        named = frame.join(self._area_names, ["level", "geocode"], "left", maintain_order="left")
        return named.with_columns(pl.col("name").fill_null(pl.col("geocode")))

    def describe_area(self, level: str, code: str) -> str:
        """Return the name of an area with its code, which is unambiguous. The root has only its name."""
        name = self.get_area_name(level, code)
        return name if name == code or level == ROOT else f"{name} ({code})"

    def describe_query(self, query: Query) -> str:
        """Return the titles of the axes of `query`, such as "Sex by Age", or "total"."""
        return " by ".join(self.get_attribute_title(axis.name) for axis in query.axes) or "total"

    def describe_counts(self, unit: str, query: str, where: Mapping[str, Sequence[str]]) -> str:
        """Return what a `query` of a config counts, such as "Persons by Sex (Age: Under 18)" or "Total persons"."""
        titles = [self.get_attribute_title(name.strip()) for name in query.split("*")]
        subject = f"Total {unit}" if query.strip() == "total" else " by ".join([unit.capitalize(), *titles])
        return f"{subject} ({self.describe_filter(where)})" if where else subject

    def describe_cell(self, source: Query | Table, cell: int) -> str:
        """Return the labels of the cell with index `cell`. The cells of a `Table` include its margins."""
        axes = source.query.axes if isinstance(source, Table) else source.axes
        codes = source.labels if isinstance(source, Table) else [axis.labels for axis in axes]
        indices = np.unravel_index(cell, source.shape)
        where = {axis.name: [values[index]] for axis, values, index in zip(axes, codes, indices, strict=True)}
        return self.describe_filter(where) or "total"

    def describe_filter(self, where: Mapping[str, Sequence[str]]) -> str:
        """Return the conditions of `where`, such as "Age: Under 18, Race: Black or Asian"."""
        return ", ".join(
            f"{self.get_attribute_title(name)}: {' or '.join(self._describe_entry(name, entry) for entry in entries)}"
            for name, entries in where.items()
        )

    def _describe_entry(self, name: str, entry: str) -> str:
        """Return the label of an entry of a filter, which is a code or a range of codes."""
        section = self._section_of.get(name)
        is_code = section is None or entry in section.groupings.get(name, section.values)
        return " to ".join(self.get_category_labels(name, [entry] if is_code else entry.split("..", 1)))
