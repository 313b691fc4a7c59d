"""Reads a districting plan: a column of the geography file, or a block-assignment file."""

import numpy as np

from geography import Level
from geography.hierarchy import group_leaves
from pipeline.config.codes import normalize_codes
from pipeline.config.metrics import Districts
from pipeline.errors import InputError
from pipeline.model import Design
from pipeline.readers.areas import AreaList, read_codes, read_off_spine_codes
from pipeline.tabular.files import open_source
from pipeline.tabular.source import InputSource

_CODE_HEADINGS = ("BLOCKID", "GEOID", "GEOID20", "GEOID10")
_CODE = "\0code"


def read_districts(source: InputSource, section: Districts, design: Design, areas: AreaList) -> Level:
    """Return the districts in `source` as an off-spine level.

    The plan may list areas that the geography omits as empty, and may cover only part of the geography.
    """
    finest, name = design.hierarchy.finest, section.column or "district"
    spellings = [section.code] if section.code else [design.sections.geography.code or finest.name, *_CODE_HEADINGS]
    file_section = None if section.path else design.sections.geography
    parents = {_CODE + level.name: [level.name] for level in design.hierarchy.spine[1:-1] if areas.local_codes}
    required = {_CODE: spellings, name: [name]}
    rows = open_source(source, "the geography frame", required, parents, file_section).read_all()
    codes, districts = read_codes(rows, _CODE), read_off_spine_codes(rows, name, section.no_area)
    if areas.local_codes and all(column in rows for column in parents):
        area_rows = areas.local_codes.find_rows(rows, [*parents, _CODE])
    else:
        area_rows = areas.codes.find_indices(codes)
    labels = districts.drop_nulls().unique(maintain_order=True)
    is_variant = ~normalize_codes(labels.str.normalize("NFKC").str.strip_suffix(".")).is_first_distinct()
    if len(variants := labels.filter(is_variant)):
        message = f"{variants[0]!r} looks like another spelling of an earlier district. Spell each district one way"
        raise rows.create_error((districts == variants[0]).arg_true()[0], name, message)
    listed = np.flatnonzero(area_rows >= 0)
    districts, leaves = districts.gather(listed), areas.leaf_of_row[area_rows[listed]]
    if not districts.count():
        raise InputError(f"{rows.source.label}: puts no area of the geography in a district. Check its codes")
    district_indices = districts.rank("dense").fill_null(0).to_numpy().astype(np.int64) - 1
    district_of_leaf = np.full(len(finest), -1)
    district_of_leaf[leaves[::-1]] = district_indices[::-1]
    if len(split := np.flatnonzero(district_of_leaf[leaves] != district_indices)):
        area = f"{finest.name} {finest.codes[int(leaves[split[0]])]!r}"
        raise rows.create_error(listed[split[0]], name, f"{area} is in another district above. Keep one of the two")
    return group_leaves(name, districts.drop_nulls().unique().sort(), district_of_leaf)
