"""Read inputs as `run` does, without a protection step, so that tests can assert exact values."""

import polars as pl

from pipeline.config.loader import Config
from pipeline.readers.records import RecordReader
from pipeline.release.inputs import load_design

AREAS = pl.DataFrame({"area": ["a", "b"]})


def create_config(**sections):
    defaults = {
        "geography": {"levels": ["area"]},
        "tables": {"t": "total"},
        "protect": [{"method": "topdown", "rho": 1}],
    }
    return defaults | sections


def load_hierarchy(areas, **geography):
    return load_design(Config.from_source(create_config(geography=geography)), areas)[1].hierarchy


def read_records(source, areas=AREAS, *, keep_all_columns=True, **sections):
    """Return one row for each record, with its geocode, categories, amounts and count."""
    config = Config.from_source(create_config(**sections))
    area_list, design = load_design(config, areas)
    reader = RecordReader(config.sections.data, design, area_list, {})
    arrays = reader.read_records(source, keep_all_columns).arrays
    columns = {"geocode": design.hierarchy.finest.codes.gather(arrays["area:"]), "count": arrays["count"]}
    for attribute in design.schema.attributes:
        columns[attribute.name] = pl.Series(attribute.values).gather(arrays[f"attribute:{attribute.name}"])
    for name in config.sections.amounts:
        columns[name] = pl.Series(arrays[f"amount:{name}"], nan_to_null=True)
    return pl.DataFrame(columns).to_dict(as_series=False)


def write_text(directory, text, name="persons.csv"):
    (directory / name).write_bytes(text.encode())
    return directory / name
