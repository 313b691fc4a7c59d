"""Reads a Noisy Measurement File for persons: its spine and constraints at once, and its values on demand."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import override

import numpy as np
import polars as pl

from geography import ROOT, GeographyError, Histogram, Level, build_hierarchy
from geography.arrays import Floats, Ints, combine_labels, compute_offsets
from pipeline.config.sections import PublicSections
from pipeline.errors import InputError
from pipeline.estimation.tree import MAX_BATCH_VALUES
from pipeline.formats.census import CODES, RACE7, RESIDENCE, TABLES
from pipeline.formats.nmf import AXES, LEVELS, LOWER, MAX_PER_UNIT, NAMES, STATE_TOTALS, TOTAL, UPPER
from pipeline.model import Design, Query
from pipeline.model.measurements import Layout, Measurements
from pipeline.readers.records import MAX_RECORDED_PERSONS
from pipeline.tabular.files import open_source
from pipeline.tabular.parsing import CodeList, read_integers

_UNIT_COLUMNS = ["housing_units", *(f"gq{code}" for code in range(1, 8))]
_TABULATION_WIDTHS = {name.lower(): width for name, width in LEVELS.items() if width}
_MAX_BATCHES_PER_FILE = 4  # as in an export


def find_nmf(directory: Path) -> Path | None:
    """Return the directory that holds the levels: `directory`, its subdirectory for persons, or None."""
    matches = [path for path in (directory, *directory.glob("*_Person_*")) if (path / "Block.parquet").is_dir()]
    if len(matches) > 1:
        raise InputError(f"{directory}: holds several measurement files. Name one, such as {matches[0]}")
    return matches[0] if matches else None


@dataclass(frozen=True)
class _MeasurementFile:
    path: Path
    first: int  # the half-open range of its area indices
    last: int
    source: Path  # for error messages: the file itself, or the directory of the files that it was copied from


class NoisyMeasurements(Measurements):
    """The Noisy Measurement File in the directory `root`, as `ExternalMeasurements`.

    The measured areas subdivide the tabulation areas, which are therefore off-spine, except for states and blocks.
    """

    def __init__(self, root: Path) -> None:
        self.root, self.notes = root, list[str]()
        self.queries: list[Query] = []
        with _translate_errors(root):
            self._spine, areas = self._read_spine()
            areas = areas.sort(*self._spine)
            exact = self._read_exact_totals(areas)
            self.exact_values = [Histogram.from_dense(values[:, None]) for values in exact.values()]
            self.design = _build_design(areas, list(self._spine), list(exact))
            self._block_codes = areas["full"]
            self._query_names: list[str] = []
            self._files, self.layouts = list[list[_MeasurementFile]](), list[Layout]()
            for level in self.design.hierarchy.spine:
                files, variances = self._read_variances(level)
                self._files.append(files)
                self.layouts.append(self._build_layout(level, variances))
        if not self.queries:
            raise InputError(f"{root}: has no measurements under DPQuery")

    def partition_large_files(self, directory: Path) -> None:
        """Copy the files whose areas span many batches into `directory`, partitioned by batch.

        Parquet guarantees neither a row order nor small row groups, so each batch could decode all of such a file.
        """
        for depth, (level, layout) in enumerate(zip(self.design.hierarchy.spine, self.layouts, strict=True)):
            batch_size = max(1, MAX_BATCH_VALUES // max(layout.width, 1))
            max_span = _MAX_BATCHES_PER_FILE * (batch_size + 1)
            large_files = [file for file in self._files[depth] if file.last - file.first > max_span]
            if not large_files:
                continue
            source = self.root / f"{self._spine[level.name]}.parquet" / "DPQuery"
            batches = pl.LazyFrame({"geocode": self._get_codes(level), "batch": np.arange(len(level)) // batch_size})
            level_directory = (directory / level.name).absolute()
            with _translate_errors(source):
                rows = pl.concat(_select_values(_scan_file(file.path)) for file in large_files).join(batches, "geocode")
                rows.sink_parquet(pl.PartitionBy(level_directory, key="batch", include_key=False), mkdir=True)
            self._files[depth] = [file for file in self._files[depth] if file.last - file.first <= max_span]
            for path in sorted(level_directory.glob("batch=*/*.parquet")):
                first = batch_size * int(path.parent.name.removeprefix("batch="))
                self._files[depth].append(_MeasurementFile(path, first, first + batch_size, source))

    @override
    def slice_areas(self, depth: int, first: int, last: int) -> Callable[[], Ints]:
        files = [file for file in self._files[depth] if file.first < last and first < file.last]
        layout, codes = self.layouts[depth], self._get_codes(self.design.hierarchy.spine[depth])[first:last]
        names = [self._query_names[index] for index in layout.query_indices]
        return partial(_read_values, files, codes, names, layout.column_offsets)

    def _read_spine(self) -> tuple[dict[str, str], pl.DataFrame]:
        """Return each level's directory name, and a row per block with its areas, unit counts and full geocode."""
        codes, lower = self._read_constraint("Block", LOWER)
        upper_codes, upper = self._read_constraint("Block", UPPER)
        if not len(codes) or not codes.equals(upper_codes) or not codes.str.contains("[0-9]{16}$").all():
            raise InputError(f"{self.root}: each block needs a code that ends in 16 digits, {LOWER} and {UPPER}")
        units = np.column_stack([-(-upper[:, 0] // MAX_PER_UNIT), lower[:, 1:]])
        block = codes.str.slice(-16, 12) + codes.str.tail(3)
        columns = {name: block.str.head(width) for name, width in _TABULATION_WIDTHS.items()}
        spine = {"state": ""}
        for name in list(LEVELS)[1:-1]:
            if paths := self._list_files(name, "*"):
                width = len(_scan_file(paths[0]).select("geocode").head(1).collect().item())
                spine[f"{name.lower()}_part"], columns[f"{name.lower()}_part"] = name, codes.str.head(width)
        spine["block"] = "Block"
        areas = pl.DataFrame(columns).hstack(pl.DataFrame(units, _UNIT_COLUMNS, orient="row")).with_columns(full=codes)
        for name, directory in {ROOT: "US", **spine}.items():
            if directory not in ("", "Block"):
                self._validate_completeness(areas, name, directory)
        return spine, areas

    def _validate_completeness(self, areas: pl.DataFrame, level: str, directory: str) -> None:
        """Raise `InputError` if an area lacks blocks: a subset cannot be fitted to the measurements of the area."""
        (codes, lower), (_, upper) = (self._read_constraint(directory, name) for name in (LOWER, UPPER))
        if len(upper) != len(lower):
            raise InputError(f"{self.root}: each area of {directory} needs both {LOWER} and {UPPER}")
        area = pl.lit("") if level == ROOT else pl.col(level)
        facility_count = pl.sum_horizontal(_UNIT_COLUMNS[1:]).sum()
        sums = areas.group_by(area.alias("code")).agg(pl.sum("housing_units"), gq=facility_count)
        codes = codes.str.head(0) if level == ROOT else codes
        bounds = pl.DataFrame({"code": codes, "lower": lower[:, 1:].sum(axis=1), "upper": upper[:, 0]})
        # Where a state's total is the tighter upper bound, the number of housing units cannot be derived from it.
        units, limit = pl.col("housing_units"), pl.col("upper")
        is_partial = (pl.col("lower") != pl.col("gq")) | ((limit % MAX_PER_UNIT == 0) & (limit > units * MAX_PER_UNIT))
        if len(invalid := bounds.join(sums, "code").filter(units > 0, is_partial)):
            raise InputError(
                f"{self.root}: {directory} {invalid['code'][0]} has more units than its blocks, so some blocks are "
                f"missing. Add them, or remove {directory}.parquet"
            )

    def _read_exact_totals(self, areas: pl.DataFrame) -> dict[str, Ints]:
        """Return the exact totals by level, coarsest first. `areas` has one row per block, in the spine's order."""
        areas = areas.with_columns(pl.lit("").alias(ROOT), block="full")
        totals: dict[str, Ints] = {}
        sources: dict[str, str] = {}
        for level, directory in {ROOT: "US", **self._spine}.items():
            codes = areas[level].unique(maintain_order=True)
            if level == "state":
                values, source = self._read_state_totals(codes), STATE_TOTALS
            else:
                values, source = self._read_total_constraint(directory, codes), f"{TOTAL} of {directory}"
            if values is None:
                continue
            if coarser := next(reversed(totals), None):
                parents = areas.unique(level, keep="first", maintain_order=True)[coarser].rle_id().to_numpy()
                sums = np.bincount(parents, values).astype(np.int64)
                if len(mismatches := np.flatnonzero(sums != totals[coarser])):
                    raise InputError(
                        f"{self.root}: {source} adds up to {sums[mismatches[0]]:,}, and {sources[coarser]} is "
                        f"{totals[coarser][mismatches[0]]:,}. Correct it"
                    )
            totals[level], sources[level] = values, source
        if set(totals) <= {ROOT}:
            self.notes.append(f"there is no {STATE_TOTALS} beside the measurements, so state totals are estimated too")
            return totals
        return {level: values for level, values in totals.items() if level != ROOT}  # the others imply the root's

    def _read_total_constraint(self, directory: str, codes: pl.Series) -> Ints | None:
        """Return `total_con` of the areas `codes`, or None if the level has none."""
        declared_codes, values = self._read_constraint(directory, TOTAL, 1)
        is_root = directory == "US"
        indices = np.zeros(len(values), np.int64) if is_root else CodeList(codes).find_exact_indices(declared_codes)
        if not (is_listed := indices >= 0).any():
            return None
        if not np.array_equal(np.sort(indices[is_listed]), np.arange(len(codes))):
            raise InputError(f"{self.root}: {TOTAL} must occur once for each area of {directory}, or for none")
        totals: Ints = values[is_listed, 0][np.argsort(indices[is_listed])]
        return totals

    def _read_state_totals(self, states: pl.Series) -> Ints | None:
        path = next(filter(Path.exists, (self.root / STATE_TOTALS, self.root.parent / STATE_TOTALS)), None)
        if path is None:
            return None
        rows = open_source(path, "", {"state": ["state"], "count": ["count"]}, {}).read_all()
        indices = CodeList(states).find_indices(rows["state"])
        counts = read_integers(rows, "count", MAX_RECORDED_PERSONS)
        if sorted(indices[indices >= 0]) != list(range(len(states))):
            raise InputError(f"{path}: must list each state of the measurements once")
        return counts[indices >= 0][np.argsort(indices[indices >= 0])]

    def _read_variances(self, level: Level) -> tuple[list[_MeasurementFile], dict[int, Floats]]:
        """Return the files of `level` and, by query index, the variance in each area: infinite where unmeasured."""
        files, variances, code_list = [], dict[int, Floats](), CodeList(self._get_codes(level))
        is_root = level.name == ROOT
        for path in self._list_files("US" if is_root else self._spine[level.name], "DPQuery"):
            rows = _scan_file(path).select("geocode", "query_name", pl.col("variance").cast(float)).collect()
            areas = np.zeros(len(rows), np.int64) if is_root else code_list.find_exact_indices(rows["geocode"])
            if (areas >= 0).any():  # an area with no block here is of a state that was not downloaded
                files.append(_MeasurementFile(path, int(areas[areas >= 0].min()), int(areas.max()) + 1, path))
            rows = rows.with_columns(area=areas).filter(pl.col("area") >= 0)
            for (name,), group in rows.group_by("query_name", maintain_order=True):
                column = variances.setdefault(self._register_query(name), np.full(len(level), np.inf))
                values, indices = group["variance"].to_numpy(), group["area"].to_numpy()
                if np.isfinite(column[indices]).any() or group["area"].is_duplicated().any() or not (values > 0).all():
                    raise InputError(f"{path}: {name} occurs twice for one area, or has no variance above 0")
                column[indices] = values
        return files, variances

    def _register_query(self, name: str) -> int:
        """Return the index in `queries` of the query `name`, appending it if it is new."""
        if name not in self._query_names:
            axes = {"total": [], "detailed": list(AXES)}.get(stem := name.removesuffix("_dpq"), stem.split(" * "))
            if not set(axes) <= set(NAMES):
                raise InputError(f"{self.root}: {name} is not a query of the redistricting file for persons")
            query = self.design.schema.parse_query(" * ".join(NAMES[axis] for axis in axes) or "total")
            self.queries.append(Query(tuple(sorted(query.axes, key=lambda axis: axis.attribute)), query.groups))
            self._query_names.append(name)
        return self._query_names.index(name)

    def _build_layout(self, level: Level, variances: dict[int, Floats]) -> Layout:
        queries = np.array(list(variances), np.int64)
        matrix = np.array(list(variances.values())).reshape(len(variances), len(level))
        labels = [np.zeros(len(level), np.int64), *(np.unique(row, return_inverse=True)[1] for row in matrix)]
        _, representatives, profile = np.unique(combine_labels(labels), return_index=True, return_inverse=True)
        offsets = compute_offsets(np.array([self.queries[index].size for index in variances], np.int64))
        profile = profile.astype(np.int8) if len(representatives) < 2**7 else profile
        return Layout(queries, offsets, np.ascontiguousarray(matrix[:, representatives].T), profile)

    def _get_codes(self, level: Level) -> pl.Series:
        """Return the geocodes of `level` as the files store them."""
        return pl.Series([""]) if level.name == ROOT else self._block_codes if level.name == "block" else level.codes

    def _read_constraint(self, directory: str, name: str, width: int = 8) -> tuple[pl.Series, Ints]:
        """Return the sorted geocodes of the constraint `name`, and its values [area, width]."""
        schema = {"geocode": pl.String(), "value": pl.Array(pl.Int64, width)}
        frames = (
            _scan_file(path).filter(query_name=name).select("geocode", "value").cast(pl.Schema(schema))
            for path in self._list_files(directory, "Constraint")
        )
        rows = pl.concat([pl.LazyFrame(schema=schema), *frames]).sort("geocode").collect()
        if (values := rows["value"].to_numpy().reshape(-1, width)).dtype != np.int64 or (values < 0).any():
            raise InputError(f"{self.root}: {name} has a null or a negative value at level {directory}")
        return rows["geocode"], values

    def _list_files(self, directory: str, subdirectory: str) -> list[Path]:
        paths = (self.root / f"{directory}.parquet").glob(f"{subdirectory}/**/*.parquet") if directory else ()
        return sorted(path.absolute() for path in paths if path.is_file() and not path.name.startswith((".", "_")))


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, GeographyError) as error:
        raise InputError(f"{path}: is not laid out as a Noisy Measurement File: {error}") from None


def _scan_file(path: Path, predicate: pl.Expr | None = None) -> pl.LazyFrame:
    """Scan one file. `predicate` applies to the stored columns, so that their statistics can skip row groups."""
    rows = pl.scan_parquet(path, glob=False, hive_partitioning=False)
    if predicate is not None:
        rows = rows.filter(predicate)
    return rows.with_columns(pl.col("geocode").fill_null(""))


def _build_design(areas: pl.DataFrame, spine: Sequence[str], exact_levels: Sequence[str]) -> Design:
    off_spine, levels = [name for name in _TABULATION_WIDTHS if name not in spine], [ROOT, *_TABULATION_WIDTHS]
    groupings = {"gqtype_pl": {"residence": RESIDENCE}, "cenrace": {"race7": RACE7}}
    tables: dict[str, dict[str, object]] = {"total": {"query": "total", "levels": levels}}
    for name, (query, adults_only, _) in TABLES.items():
        tables[name.lower()] = {"query": query, "where": {"voting_age": ["2"]} if adults_only else {}, "levels": levels}
    tables["detailed"] = {"query": " * ".join(CODES), "levels": ["block"]}
    attributes = {name: {"values": codes, "groupings": groupings.get(name, {})} for name, codes in CODES.items()}
    invariants = {
        "exact": [{"level": level, "query": "total"} for level in exact_levels],
        "zero": [{"where": {"gqtype_pl": ["3"], "voting_age": ["1"]}}],
        "bound": [
            {"where": {"gqtype_pl": [code]}, "units": name, "per_unit": [min(code, 1), MAX_PER_UNIT]}
            for code, name in enumerate(_UNIT_COLUMNS)
        ],
    }
    geography = {"levels": list(spine), "off_spine": off_spine}
    settings = {"geography": geography, "attributes": attributes, "tables": tables, "invariants": invariants}
    sections = PublicSections.from_mapping(settings)
    hierarchy, leaf_of_row = build_hierarchy(areas, list(spine), off_spine)
    order = np.argsort(leaf_of_row)
    return Design(sections, hierarchy, {name: areas[name].to_numpy()[order] for name in _UNIT_COLUMNS})


def _select_values(rows: pl.LazyFrame) -> pl.LazyFrame:
    return rows.select(pl.col("geocode", "query_name").cast(pl.String), pl.col("value").cast(pl.List(pl.Int32)))


def _read_values(files: Sequence[_MeasurementFile], codes: pl.Series, names: Sequence[str], columns: Ints) -> Ints:
    """Return the measurements [area, cell] of the areas `codes`. `columns` has the offset of each query in `names`."""
    measurements, code_list = np.zeros((len(codes), int(columns[-1])), np.int32), CodeList(codes)
    is_root = codes.to_list() == [""]
    predicate = None if is_root else pl.col("geocode").is_between(pl.lit(codes.min()), pl.lit(codes.max()))
    for file in files:
        with _translate_errors(file.source):
            rows = _select_values(_scan_file(file.path, predicate)).collect()
        areas = 0 if is_root else code_list.find_exact_indices(rows["geocode"])
        rows = rows.with_columns(area=areas).filter(pl.col("area") >= 0)
        for name, first, last in zip(names, columns, columns[1:], strict=False):
            group, width = rows.filter(query_name=name), last - first
            values = group["value"]
            if (values.list.len().fill_null(0) != width).any() or values.explode().head(len(group) * width).has_nulls():
                raise InputError(f"{file.source}: {name} must have {width:,} values in each row")
            measurements[group["area"].to_numpy(), first:last] = values.list.to_array(width).to_numpy()
    return measurements
