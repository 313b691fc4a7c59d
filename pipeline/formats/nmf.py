"""The names in the Census Bureau's Noisy Measurement File for persons, and writing a release's measurements as one."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
import polars as pl

from geography import Level
from geography.arrays import Ints
from pipeline.errors import InputError
from pipeline.formats.census import CODES, RESIDENCE, find_census_attributes, validate_block_codes
from pipeline.model import Design, Query
from pipeline.release.reader import ReleaseReader

ROOT_DIRECTORY, STATE_TOTALS = "US_Person_PL_PROD", "state_totals.csv"
LEVELS = {"US": 0, "State": 2, "County": 5, "Tract": 11, "Block_Group": 12, "Block": 15}  # digits of a tabulation code
AXES = {"hhgq": "gqtype_pl", "votingage": "voting_age", "hispanic": "cenhisp", "cenrace": "cenrace"}
NAMES = AXES | {"hhinstlevels": "residence"}
LOWER, UPPER, TOTAL = "hhgq_total_lb_con", "hhgq_total_ub_con", "total_con"
MAX_PER_UNIT = 99_999  # the Bureau's upper bound on persons per housing unit or facility


def write_nmf(release: ReleaseReader, directory: Path) -> None:
    """Write the measurements and constraints of each spine level, and the exact state totals beside them."""
    step, design, spine = release.measurement_step, release.design, release.design.hierarchy.spine
    validate_block_codes(design)
    measurements, attributes = step.open_measurements(release.public_directory), list(design.sections.attributes)
    if attributes != find_census_attributes(design) or len(attributes) < len(CODES):
        raise InputError("the layout needs the four attributes of the census presets, in their order, and no other")
    by_width = {width: name for name, width in LEVELS.items()}
    names = ["US", *(by_width.get(len(level.codes[0]), "") for level in spine[1:])]
    if "" in names or "State" not in names or measurements.design is not design:
        raise InputError("the layout needs states, and no other levels but counties, tracts, block groups and blocks")
    units, rho = _get_unit_counts(design), float(Fraction(release.manifest.steps[-1]["rho"]))
    codes, parent_level = pl.Series([""]), spine[0]
    for depth, (name, level, level_layout) in enumerate(zip(names, spine, measurements.layouts, strict=True)):
        codes, parent_level = _build_spine_codes(name, level, parent_level, codes), level
        path = directory / ROOT_DIRECTORY / f"{name}.parquet"
        descriptions = [_describe_query(design, measurements.queries[index]) for index in level_layout.query_indices]
        for file_index, (first, last) in enumerate(measurements.iterate_area_ranges(depth) if descriptions else ()):
            layout = level_layout.slice_areas(first, last)
            values = np.split(measurements.slice_areas(depth, first, last)(), layout.column_offsets[1:-1], axis=1)
            variances = layout.variances[layout.profile]
            budget_shares = (1 / variances).sum(axis=1) / rho
            frames = [
                _build_rows(codes[first:last], metadata, values[index][:, cell_order])
                .with_columns(variance=variances[:, index], plb=budget_shares, sign=pl.lit(None, pl.String))
                .filter(pl.col("variance").is_finite())
                for index, (metadata, cell_order) in enumerate(descriptions)
            ]
            _write_by_state(path / "DPQuery", file_index, pl.concat(frames), measurements.get_row_group_size(depth))
        _write_by_state(path / "Constraint", 0, _build_constraints(release, level, codes, units))
    states, total = spine[names.index("State")], design.schema.parse_query("total")
    for exact, counts in zip(design.exact_invariants, release.read_invariant_values(), strict=True):
        if exact.level is states and exact.query.is_refinement_of(total):
            pl.DataFrame({"state": states.codes, "count": counts.compute_totals()}).write_csv(directory / STATE_TOTALS)


def _get_unit_counts(design: Design) -> Ints:
    """Return the unit counts [block, gqtype_pl]. The layout can represent only the Bureau's constraints."""
    bounds = {(str(bound.where), bound.per_unit): bound.units for bound in design.sections.invariants.bound}
    expected = [(str({"gqtype_pl": [code]}), (int(code != "0"), MAX_PER_UNIT)) for code in CODES["gqtype_pl"]]
    zeros = [zero.where for zero in design.sections.invariants.zero]
    total = design.schema.parse_query("total")
    has_other_invariants = any(
        exact.linked_release or not total.is_refinement_of(exact.query) or len(exact.level.codes[0]) not in (2, 6)
        for exact in design.exact_invariants
    )
    if set(bounds) != set(expected) or zeros != [{"gqtype_pl": ["3"], "voting_age": ["1"]}] or has_other_invariants:
        raise InputError("the layout holds only the invariants of the census presets, and needs their bounds and zero")
    return np.column_stack([design.unit_counts[bounds[key]] for key in expected])


def _build_spine_codes(name: str, level: Level, parent_level: Level, parent_codes: pl.Series) -> pl.Series:
    """Return the geocodes of `level` in the layout: the parent's geocode, followed by a suffix for the area."""
    if name == "US":
        return parent_codes
    parents = parent_level.map_leaves_to_areas()[level.starts[:-1]]
    ordinals = pl.Series(np.arange(len(level)) - np.searchsorted(parents, parents) + 1).cast(pl.String)
    suffixes = {
        "State": "0" + level.codes,
        "County": "10" + level.codes.str.slice(2),
        "Tract": ordinals.str.zfill(max(4, len(str(ordinals.cast(int).max())))),
        "Block_Group": ordinals.str.zfill(max(2, len(str(ordinals.cast(int).max())))),
        "Block": level.codes.str.head(12) + level.codes.str.tail(4),
    }
    return parent_codes.gather(parents) + suffixes[name]


def _describe_query(design: Design, query: Query) -> tuple[dict[str, object], Ints]:
    """Return the metadata columns of `query`, and the indices of its cells in the layout's order."""
    axes = sorted(query.axes, key=lambda axis: axis.attribute)
    nmf_names = {axis_name: nmf_name for nmf_name, axis_name in NAMES.items()}
    residence_groups = list(design.sections.attributes["gqtype_pl"].groupings.get("residence", {}).values())
    is_detailed, labels, shape = query.size == design.schema.detailed.size, ["*"] * len(AXES), [1] * len(AXES)
    for axis in axes:
        if axis.name not in nmf_names or (axis.name == "residence" and residence_groups != list(RESIDENCE.values())):
            raise InputError(f"the layout has no name for the measured query {query.name}. Use the census2020 budget")
        labels[axis.attribute] = "detailed" if is_detailed else nmf_names[axis.name]
        shape[axis.attribute] = len(axis.labels)
    name = "detailed" if is_detailed else " * ".join(nmf_names[axis.name] for axis in axes) or "total"
    return _build_metadata(f"{name}_dpq", labels, shape), query.map_cells_from(Query(tuple(axes), query.groups))


def _build_metadata(name: str, labels: Sequence[str], shape: Sequence[int]) -> dict[str, object]:
    return {"query_name": name, **dict(zip(AXES, labels, strict=True)), "query_shape": list(shape)}


def _build_rows(codes: pl.Series, metadata: dict[str, object], values: Ints) -> pl.DataFrame:
    cells = pl.Series("value", np.ascontiguousarray(values)).cast(pl.List(pl.Int64))
    return codes.to_frame("geocode").with_columns(**{key: pl.lit(item) for key, item in metadata.items()}, value=cells)


def _build_constraints(release: ReleaseReader, level: Level, codes: pl.Series, units: Ints) -> pl.DataFrame:
    """Return the constraint rows of `level`: the bounds, the structural zero and, at the root, the exact total."""
    area_units, by_type = level.sum_leaves(units), (["hhgq", "*", "*", "*"], [8, 1, 1, 1])
    nursing = _build_metadata("nurse_nva_0_con", ["gqNursingTotal", "nonvoting", "*", "*"], [1] * 4)
    constraints = [
        (_build_metadata(LOWER, *by_type), area_units * (np.arange(8) > 0), ">="),
        (_build_metadata(UPPER, *by_type), area_units * MAX_PER_UNIT, "<="),
        (nursing, area_units[:, :1] * 0, "="),
    ]
    if level is release.design.hierarchy.spine[0] and (invariant_values := release.read_invariant_values()):
        total = invariant_values[0].counts.sum(keepdims=True)[None]
        constraints.append((_build_metadata(TOTAL, ["*"] * 4, [1] * 4), total, "="))
    # Readers scan a level as one dataset and take its schema from the first file, which is under Constraint.
    null_columns = dict.fromkeys(("variance", "plb"), pl.lit(None, pl.Float64))
    return pl.concat(
        _build_rows(codes, metadata, values).with_columns(**null_columns, sign=pl.lit(sign))
        for metadata, values, sign in constraints
    )


def _write_by_state(directory: Path, file_index: int, rows: pl.DataFrame, row_group_size: int | None = None) -> None:
    groups = rows.sort("geocode", maintain_order=True).group_by(pl.col("geocode").str.head(3).alias("state"))
    for (state,), state_rows in groups:
        path = directory / (f"State={state}" if state else "") / f"part-{file_index:05}.parquet"
        state_rows.write_parquet(path, mkdir=True, row_group_size=row_group_size)
