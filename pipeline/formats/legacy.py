"""Reads one state's P.L. 94-171 files in the legacy layouts of 2010 and 2020, zipped or not."""

import re
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from geography import Histogram
from geography.arrays import Ints
from pipeline.errors import InputError
from pipeline.formats.census import CODES, TABLES

DISTRICTS = ("place", "cousub", "cd", "sldu", "sldl", "vtd", "sdelm", "sdsec", "sduni")
# In the geographic header: each field's first column and width in 2010, and its position in 2020. All start at 1.
_FIELDS = {
    "level": (9, 3, 3),
    "record": (19, 7, 8),
    "state": (28, 2, 13),
    "county": (30, 3, 15),
    "tract": (55, 6, 33),
    "block": (62, 4, 35),
    "place": (46, 5, 30),
    "cousub": (37, 5, 18),
    "cd": (154, 2, 63),
    "sldu": (156, 3, 68),
    "sldl": (159, 3, 73),
    "vtd": (162, 6, 78),
    "sdelm": (184, 5, 81),
    "sdsec": (189, 5, 82),
    "sduni": (194, 5, 83),
    "name": (227, 90, 88),
    "population": (319, 9, 91),
}
# The summary level of the header's rows that name the areas of a level. Other areas are known by their numbers.
_SUMMARY_LEVELS = {
    "state": "040",
    "county": "050",
    "place": "160",
    "cousub": "060",
    "sdelm": "950",
    "sdsec": "960",
    "sduni": "970",
}
_BLOCK_LEVEL, _NO_AREA = "750", "^(Z*|9{5}|0{5})$"
_NO_CHAMBER = "999"  # the legislative district in a state without that chamber
_SEGMENT_WIDTHS = {"1": 71 + 73, "2": 71 + 73 + 3, "3": 10}  # the number of cells in each segment
_FILE_NAME = re.compile(r"([a-z]{2})(?:geo|0000([123]))(\d{4}.*)\.(?:pl|txt)", re.IGNORECASE)
_BATCH_SIZE = 20_000


@dataclass(frozen=True, eq=False)
class RedistrictingData:
    """The blocks that have housing units or residents, sorted by code.

    Attributes:
        blocks: The columns geoid, one per district type, and housing_units.
        persons: Counts by block, over voting_age, cenhisp and cenrace.
        occupied: The number of occupied housing units in each block.
        gq_population: The group quarters population of each block. The 2010 layout has none.
        area_names: A column for each level whose areas the header names, with the name of each block's area.
    """

    blocks: pl.DataFrame
    persons: Histogram
    occupied: Ints
    gq_population: Ints | None
    area_names: pl.DataFrame

    def decode_rows(self, blocks: Ints, cells: Ints) -> pl.DataFrame:
        """Return the geoid and attribute codes for each pair of a block index and a cell index."""
        axes = zip(list(CODES)[1:], np.unravel_index(cells, (2, 2, 63)), strict=True)
        columns = (pl.Series(name, CODES[name]).gather(indices) for name, indices in axes)
        return pl.DataFrame([self.blocks["geoid"].gather(blocks), *columns])


def read_legacy(path: Path) -> RedistrictingData:
    """Read one state's download. `path` is the zip file, the directory, or any one of the files."""
    try:
        files = _find_files(path)
        header, separator = _read_header(files["geo"])
        names = [name for name in _SEGMENT_WIDTHS if name in files]
        segments = {name: _read_segment(files[name], name, separator, header) for name in names}
    except (OSError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path}: cannot be read: {error}. Download it again") from None
    batches = zip(*(segments[name].iter_slices(_BATCH_SIZE) for name in "12"), strict=True)
    chunks = [_derive_histogram(first.to_numpy(), second.to_numpy()) for first, second in batches]
    persons = Histogram.from_chunks(chunks)
    is_inconsistent = persons.compute_totals() != header["population"].to_numpy()
    is_inconsistent[persons.areas[persons.counts < 0]] = True
    if is_inconsistent.any():
        block = header["geoid"][int(is_inconsistent.argmax())]
        raise InputError(f"{path}: the tables of block {block} contradict each other. Are the files of one release?")
    units, occupied = (segments["2"].to_series(index).to_numpy() for index in (-3, -2))
    selected = np.flatnonzero((units > 0) | (persons.compute_totals() > 0))
    districts = [name for name in DISTRICTS if header[name].count()]
    blocks = header.select("geoid", *districts, housing_units=units)[selected]
    gq_population = segments["3"].to_series().to_numpy()[selected] if "3" in segments else None
    area_names = pl.DataFrame(
        {level: column for level in _SUMMARY_LEVELS if (column := header[f"{level} name"].gather(selected)).count()}
    )
    return RedistrictingData(blocks, persons.take_areas(selected), occupied[selected], gq_population, area_names)


def is_legacy_download(path: Path) -> bool:
    """Whether `path` is named like a file of a P.L. 94-171 download, or is a zip file or a directory with one."""
    names = [item.name for item in path.rglob("*")] if path.is_dir() else [path.name]
    if path.suffix.lower() == ".zip" and path.is_file():
        if not zipfile.is_zipfile(path):
            return True  # `read_legacy` reports the damage
        with zipfile.ZipFile(path) as archive:
            names = [Path(name).name for name in archive.namelist()]
    return any(map(_FILE_NAME.fullmatch, names))


def _find_files(path: Path) -> dict[str, Path | zipfile.Path]:
    if not path.exists():
        raise InputError(f"{path}: there is no such file")
    candidates: list[Path | zipfile.Path]
    if path.suffix.lower() == ".zip":
        archive = zipfile.ZipFile(path)
        candidates = [zipfile.Path(archive, name) for name in archive.namelist()]
    else:
        candidates = list(path.rglob("*") if path.is_dir() else path.parent.iterdir())
    downloads: dict[tuple[str, ...], dict[str, Path | zipfile.Path]] = {}
    for file in candidates:
        if (name := _FILE_NAME.fullmatch(file.name)) and file.is_file():
            downloads.setdefault((name[1].lower(), name[3].lower(), str(file.parent)), {})[name[2] or "geo"] = file
    if path.is_file() and path.suffix.lower() != ".zip":
        downloads = {key: files for key, files in downloads.items() if path in files.values()}
    if len(downloads) > 1:
        raise InputError(f"{path}: holds the files of several states or years. Name one of the files")
    if not downloads or not {"geo", "1", "2"} <= (files := next(iter(downloads.values()))).keys():
        raise InputError(
            f"{path}: is not a P.L. 94-171 download, which has a geographic header and its segments side by side, "
            "named like rigeo2020.pl, ri000012020.pl and ri000022020.pl"
        )
    return files


def _read_header(file: Path | zipfile.Path) -> tuple[pl.DataFrame, str]:
    """Return the blocks of the geographic header, sorted by code, and the field separator of the segments."""
    # Names are in Latin-1, whose characters are one byte each.
    lines = pl.Series("line", file.read_bytes().removeprefix(b"\xef\xbb\xbf").decode("latin-1").split("\n")).to_frame()
    is_2020, line = "|" in lines.item(0, 0)[:10], pl.col("line")
    fields = {
        name: line.str.split("|").list.get(index - 1, null_on_oob=True) if is_2020 else line.str.slice(first - 1, width)
        for name, (first, width, index) in _FIELDS.items()
    }
    rows = lines.lazy().select(**{name: field.str.strip_chars() for name, field in fields.items()}).collect()
    blocks = (
        rows.lazy()
        .filter(level=_BLOCK_LEVEL)
        .with_columns(pl.when(~pl.col(DISTRICTS).str.contains(_NO_AREA)).then(pl.col(DISTRICTS)))
        .with_columns(
            pl.col("sldu", "sldl").replace(_NO_CHAMBER, None),
            pl.col("record", "population").cast(pl.Int64, strict=False),
            geoid=pl.concat_str("state", "county", "tract", "block"),
            vtd=pl.concat_str("county", "vtd"),  # its codes restart in each county
        )
        .sort("geoid")
        .collect()
    )
    geoids = blocks["geoid"]
    is_valid = geoids.str.contains("^[0-9]{15}$") & geoids.is_unique() & blocks["population"].is_not_null()
    if not len(blocks) or not is_valid.fill_null(False).all():
        raise InputError(
            f"{file.name}: lists no census blocks, or is damaged. Use a state's file, as it was downloaded"
        )
    for level, summary_level in _SUMMARY_LEVELS.items():
        areas = rows.filter(level=summary_level).unique(level, keep="first")
        names = pl.col(level).replace_strict(areas[level], areas["name"], default=None, return_dtype=pl.String)
        blocks = blocks.with_columns(names.alias(f"{level} name"))
    return blocks, "|" if is_2020 else ","


def _read_segment(file: Path | zipfile.Path, segment: str, separator: str, blocks: pl.DataFrame) -> pl.DataFrame:
    """Return the cells of one segment, with one row for each row of `blocks`."""
    cells = [f"cell {index}" for index in range(_SEGMENT_WIDTHS[segment])]
    schema = pl.Schema({**dict.fromkeys("abcd", pl.String()), "record": pl.Int64(), **dict.fromkeys(cells, pl.Int32())})
    try:
        rows = pl.read_csv(file.read_bytes(), has_header=False, separator=separator, schema=schema)
        rows = rows.drop_nulls("record")
        rows = blocks.select("record").join(rows, "record", "left", validate="1:1", maintain_order="left")
    except pl.exceptions.PolarsError:
        raise InputError(
            f"{file.name}: is damaged, or is not segment {segment} of the tables. Download it again"
        ) from None
    if (missing := rows.select(pl.any_horizontal(pl.col(cells).is_null())).to_series()).any():
        block = blocks["geoid"].filter(missing)[0]
        raise InputError(f"{file.name}: has no whole row for block {block}. Download it again")
    return rows.select(cells)


def _derive_histogram(first: Ints, second: Ints) -> Histogram:
    """Derive the detailed counts by subtraction from the `first` and `second` segments, both [block, cell].

    P1 and P2 count all persons, and P3 and P4 the adults. P2 and P4 have the non-Hispanic counts by race.
    """
    p1_cells, p2_cells = (np.flatnonzero(TABLES[name][2].sum(axis=1) == 1) for name in ("P1", "P2"))
    # "Six races" occurs twice, as a subtotal and as its one member.
    pairs = ((segment[:, p1_cells[:63]], segment[:, 71 + p2_cells[:63]]) for segment in (first, second))
    all_ages, adults = (np.hstack([non_hispanic, total - non_hispanic]) for total, non_hispanic in pairs)
    return Histogram.from_dense(np.hstack([all_ages - adults, adults]))
