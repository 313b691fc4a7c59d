"""Protected persons and housing units in the Census Bureau's layouts: the public PPMF, and the MDF behind it."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import polars as pl

from geography import Histogram
from pipeline.errors import InputError
from pipeline.formats.census import CODES, find_census_attributes, parse_census_query, validate_block_codes
from pipeline.model import Table
from pipeline.model.queries import Axis, Query
from pipeline.release.reader import ReleaseReader
from pipeline.storage.tables import iterate_person_rows
from pipeline.version import __version__

# The offset and length of each component of a block's code.
_SPANS = {"TABBLKST": (0, 2), "TABBLKCOU": (2, 3), "TABTRACTCE": (5, 6), "TABBLKGRPCE": (11, 1), "TABBLK": (11, 4)}
_AREA_COLUMNS = [pl.col("geocode").str.slice(*span).alias(name) for name, span in _SPANS.items()]


def write_ppmf(release: ReleaseReader, directory: Path) -> None:
    """Write the Privacy-Protected Microdata File: one CSV of persons, and one of units if the release has them."""
    for name, frames in _build_records(release).items():
        _write_delimited(directory / f"ppmf_{name}.csv", frames, ",", "")


def write_mdf(release: ReleaseReader, directory: Path) -> None:
    """Write the Microdata Detail File: the rows of the PPMF, pipe-delimited, with its schema columns."""
    preamble = f"# Made by tallyveil {__version__}\n# Publishable: {str(release.manifest.publishable).lower()}\n"
    for name, frames in _build_records(release).items():
        path = directory / f"MDF_{name.upper()}.txt"
        _write_delimited(path, _convert_to_mdf(frames, name == "person"), "|", preamble)


def _build_records(release: ReleaseReader) -> dict[str, Iterator[pl.DataFrame]]:
    """Return the batches of rows of each record type: "person", and "unit" if there are housing units."""
    design, finest = release.design, release.design.hierarchy.finest
    validate_block_codes(design)
    names = find_census_attributes(design)
    query = parse_census_query(design, " * ".join(names) or "total")
    if not names or query is None or not release.persons.counts_records or not release.properties.additive:
        raise InputError("microdata needs a method that yields records, and the attributes of the census presets")
    if (counts := release.get_level_counts(query, finest)) is None:
        raise InputError(
            f"the release has no table of {query.name} by block. Publish one, or under TopDown the microdata"
        )
    record_type = pl.when(pl.col("gqtype_pl") == "0").then(3).otherwise(5).alias("RTYPE")
    columns = [*_AREA_COLUMNS, record_type] if "gqtype_pl" in names else _AREA_COLUMNS
    persons = iterate_person_rows(Table("", query, (finest,)), counts)
    rows = {"person": (frame.select(*columns, pl.col(names).name.to_uppercase()) for frame in persons)}
    return {**rows, "unit": _build_unit_records(release)} if release.housing_units else {**rows}


def _build_unit_records(release: ReleaseReader) -> Iterator[pl.DataFrame]:
    """Return batches of rows for the housing units, and for the group quarters facilities that the bounds count."""
    design, finest = release.design, release.design.hierarchy.finest
    assert release.housing_units
    query = release.housing_units.design.schema.detailed
    facility_columns = {
        bound.units
        for bound in design.sections.invariants.bound
        if list(bound.where) == ["gqtype_pl"] and set(bound.where["gqtype_pl"]) <= set(CODES["gqtype_pl"][1:])
    }
    facilities = sum((design.unit_counts[name] for name in facility_columns), np.zeros(len(finest), np.int64))
    units = release.housing_units.get_level_counts(query, finest).to_dense()
    counts = Histogram.from_dense(np.column_stack([units, facilities]))
    statuses = Query((Axis("HH_STATUS", 0, ("1", "2", "0")),), (np.arange(3),))
    record_type = pl.when(pl.col("HH_STATUS") == "0").then(4).otherwise(2).alias("RTYPE")
    frames = iterate_person_rows(Table("", statuses, (finest,)), counts)
    return (frame.select(*_AREA_COLUMNS, record_type, "HH_STATUS") for frame in frames)


def _convert_to_mdf(frames: Iterable[pl.DataFrame], is_person: bool) -> Iterator[pl.DataFrame]:
    row_count, schema_type = 0, pl.lit("MPD" if is_person else "MUD").alias("SCHEMA_TYPE_CODE")
    build_id = pl.lit("1.1.0").alias("SCHEMA_BUILD_ID")
    for frame in frames:
        person_id = [(pl.int_range(pl.len()) + row_count + 1).alias("EPNUM")] if is_person else []
        yield frame.select(schema_type, build_id, *_SPANS, *person_id, pl.exclude(*_SPANS))
        row_count += len(frame)


def _write_delimited(path: Path, frames: Iterable[pl.DataFrame], separator: str, preamble: str) -> None:
    with path.open("wb") as file:
        file.write(preamble.encode())
        file.flush()  # polars writes to the file descriptor
        for index, frame in enumerate(frames):
            frame.write_csv(file, separator=separator, include_header=index == 0)
