"""`import`: a P.L. 94-171 download as input files, with a config and a study that run on them."""

from pathlib import Path

import numpy as np
import polars as pl

from pipeline.api.templates import render_template
from pipeline.formats.census import CODES, RACE7, RACE7_LABELS, RACE_LABELS
from pipeline.formats.legacy import RedistrictingData, read_legacy
from pipeline.runtime.paths import StrPath
from pipeline.storage.atomic_files import create_files_atomically
from pipeline.synthetic.households import assign_households
from pipeline.synthetic.nation import count_units_by_occupancy

_LEVEL_TITLES = {
    "cousub": "county subdivision",
    "cd": "congressional district",
    "sldu": "state senate district",
    "sldl": "state house district",
    "vtd": "voting district",
    "sdelm": "elementary school district",
    "sdsec": "secondary school district",
    "sduni": "unified school district",
}


def import_legacy(source: StrPath, out: StrPath, *, households: bool = False) -> Path:
    """Convert the P.L. 94-171 download `source` to input files, a config and a study. Return the config's path.

    With `households`, the config reads persons in synthetic households, so that swapping can be studied.
    """
    data = read_legacy(Path(source))
    frames = {
        "counts.csv": data.decode_rows(data.persons.areas, data.persons.cells).with_columns(count=data.persons.counts),
        "housing_counts.csv": count_units_by_occupancy(data.blocks, data.occupied),
        "blocks.csv": data.blocks.hstack([names.alias(f"{names.name}_name") for names in data.area_names]),
    } | ({"persons.csv": _synthesise_persons(data)} if households else {})
    variables = {
        "households": households,
        "districts": data.blocks.columns[1:-1],
        "codes": CODES,
        "race7": RACE7,
        "race_labels": RACE_LABELS | RACE7_LABELS,
        "named_levels": data.area_names.columns,
        "root_name": data.area_names["state"][0] if "state" in data.area_names else None,
        "level_titles": {name: title for name, title in _LEVEL_TITLES.items() if name in data.blocks},
        "population": int(data.persons.counts.sum()),
    }
    with create_files_atomically(Path(out), [*frames, "config.toml", "study.toml"]) as staging_directory:
        for name, frame in frames.items():
            frame.write_csv(staging_directory / name)
        for name, template in {"config.toml": "imported.toml", "study.toml": "imported_study.toml"}.items():
            (staging_directory / name).write_text(render_template(template, variables), encoding="utf-8")
    return Path(out) / "config.toml"


def _synthesise_persons(data: RedistrictingData) -> pl.DataFrame:
    """Return one row per person, with a synthetic household. The last 126 cells are the adults."""
    persons = data.persons
    cells = np.arange(persons.width)
    block, cell, household = assign_households(persons, cells[126:], cells % 126, data.occupied, data.gq_population)
    return data.decode_rows(block, cell).with_columns(household=household)
