"""Reads the confidential housing file: each housing unit's area and occupancy."""

import numpy as np

from pipeline.config.sections import DataSection, HousingSection, RowsSection
from pipeline.model.design import OCCUPANCY, Design
from pipeline.model.records import Records
from pipeline.readers.areas import AreaList
from pipeline.readers.records import RecordReader
from pipeline.tabular.source import InputSource, collect_or_raise


def read_housing_units(source: InputSource, section: HousingSection, design: Design, areas: AreaList) -> Records:
    """Read the occupied and vacant units in `source`, and check their number in each leaf against the public count."""
    assert design.housing
    sections, expected = design.housing.design.sections, design.housing.unit_counts
    codes = {"column": section.column, "values": [section.occupied, section.vacant, *section.not_homes]}
    attributes = {OCCUPANCY: sections.attributes[OCCUPANCY].model_copy(update=codes)}
    input_sections = sections.model_copy(update={"attributes": attributes, "geography": design.sections.geography})
    file = DataSection(**{key: getattr(section, key) for key in RowsSection.model_fields}, weight=False)
    reader = RecordReader(file, Design(input_sections, design.hierarchy, {}), areas, {})
    records = reader.read_records(source, keep_all_columns=False)
    records = records.take_rows(np.flatnonzero(records.categories[0] < 2))
    actual = np.bincount(records.get_leaves(), records.counts, len(expected)).astype(np.int64)
    if len(leaves := np.flatnonzero(actual != expected)):
        cause = f"{section.units} is {expected[leaves[0]]:,}, but the housing file has {actual[leaves[0]]:,} there"
        collect_or_raise(areas.create_error(leaves, f"{cause}. Correct one of the two; vacant units count"))
    return records
