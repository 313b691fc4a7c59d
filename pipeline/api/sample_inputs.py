"""Sample inputs: presets with sample files, a synthetic census, and the demo."""

import itertools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from pipeline.api.releases import Release, run
from pipeline.config.loader import Config
from pipeline.errors import InputError, suggest_name
from pipeline.reports.runner import report
from pipeline.runtime.paths import StrPath
from pipeline.runtime.progress import Progress
from pipeline.storage.atomic_files import create_files_atomically
from pipeline.synthetic import europe
from pipeline.synthetic.county_file import read_counties
from pipeline.synthetic.groups import add_group_codes, generate_group_list
from pipeline.synthetic.nation import MAX_PERSONS, generate_counties, generate_nation, split_housing_units
from pipeline.synthetic.regions import generate_regions
from pipeline.synthetic.survey import generate_survey
from pipeline.tabular.parquet import write_partitions
from pipeline.tabular.source import InputSource

_PRESETS = Path(__file__).parents[2] / "configs"
_CONFIG = "config.toml"
_SAMPLE_PERSONS = 50_000
_DHC_SAMPLE_PERSONS = 10_000
_GROUP_SAMPLE_PERSONS = 20_000
_EUROPE_SAMPLE_PERSONS = 8_000
_DHC, _DHC_HOUSEHOLDS = "dhc", "dhc_households"
_EUROPE = "eu_census"
_PRESET_OF_SCHEMA = {"redistricting": "census2020", _DHC: _DHC, _EUROPE: _EUROPE}
# The linked invariant of the `dhc` preset reads its values from this table.
_LINKED_TABLE = b'detailed = { query = "gqtype_pl * voting_age * cenhisp * cenrace", levels = ["block"] }'


def _read_configs(preset: str) -> dict[str, bytes]:
    """Return the config of `preset`, and that of the release which it is linked to, by file name."""
    configs = {_CONFIG: (_PRESETS / f"{preset}.toml").read_bytes()}
    if preset in (_DHC, _DHC_HOUSEHOLDS):
        table = b"[tables]\n" + _LINKED_TABLE + b"  # the counts that config.toml repeats\n"
        configs["redistricting.toml"] = _read_configs("census2020")[_CONFIG].replace(b"[tables]\n", table)
    return configs


def _make_census(person_count: int, seed: int, *, with_dhc_attributes: bool = False) -> dict[str, pl.DataFrame]:
    counties = generate_nation(generate_counties(person_count, seed), seed, with_dhc_attributes=with_dhc_attributes)
    blocks, persons = (pl.concat(frames) for frames in zip(*counties, strict=True))
    return dict(zip(("blocks.csv", "housing.csv", "persons.csv"), (*split_housing_units(blocks), persons), strict=True))


def _make_sample_files(geography_file: str, preset: str) -> dict[str, pl.DataFrame]:
    # These presets have their own populations, or the ledger would refuse the second one that a user tries.
    preset_seed = zlib.crc32(preset.encode())
    if geography_file == "districts.csv":
        return generate_regions(seed=preset_seed)
    if preset == _EUROPE:
        return europe.generate_european_census(_EUROPE_SAMPLE_PERSONS, preset_seed)
    if preset == "adaptive":
        files = _make_census(_GROUP_SAMPLE_PERSONS, preset_seed, with_dhc_attributes=True)
        persons = add_group_codes(np.random.default_rng(preset_seed), files["persons.csv"])
        return files | {"persons.csv": persons, "groups.csv": generate_group_list()}
    if preset in (_DHC, _DHC_HOUSEHOLDS):
        return _make_census(_DHC_SAMPLE_PERSONS, preset_seed, with_dhc_attributes=True)
    return _make_census(_SAMPLE_PERSONS, 0) if geography_file == "blocks.csv" else generate_survey()


def presets() -> list[str]:
    """Return the names of the presets that `init` accepts, sorted."""
    return sorted(path.stem for path in _PRESETS.glob("*.toml"))


def init(folder: StrPath, preset: str = "default") -> Path:
    """Write a preset as config.toml, with sample files that it runs on. Return the config's path.

    The two `dhc` presets also write redistricting.toml, which must be run first, into `folder`/redistricting.
    """
    if preset not in presets():
        raise InputError(f"there is no preset {preset!r}. {suggest_name(preset, presets())}")
    source = _PRESETS / f"{preset}.toml"
    samples = _make_sample_files(str(Config.from_source(source).sections.geography.path), preset)
    configs = _read_configs(preset)
    text = b"".join(configs.values())
    files = {name: rows.write_csv().encode() for name, rows in samples.items() if f'"{name}"'.encode() in text}
    studies = {"study.toml": study.read_bytes()} if (study := _PRESETS / "studies" / source.name).exists() else {}
    files |= configs | studies
    existing = {name: path.read_bytes() for name in files if (path := Path(folder, name)).is_file()}
    files = {name: content for name, content in files.items() if content != existing.get(name)}
    with create_files_atomically(Path(folder), list(files)) as staging_directory:
        for name, content in files.items():
            (staging_directory / name).write_bytes(content)
    return Path(folder) / _CONFIG


def synth(
    persons: int | None,
    out: StrPath,
    *,
    counties: InputSource | None = None,
    schema: str = "redistricting",
    seed: int = 0,
    progress: bool = False,
) -> Path:
    """Write a synthetic census, and a config with the 2020 schema, constraints and budget. Return the config's path.

    `counties` lists each county's size and composition; `persons` then scales them, or is None. With
    `schema="dhc"` the same persons also have a relationship, a sex, an age and the columns of their household, and
    the config is the `dhc` preset: run redistricting.toml into `out`/redistricting first. With
    `schema="eu_census"` it writes that preset, with CSV files of a fictional European country.
    """
    if schema not in _PRESET_OF_SCHEMA:
        raise InputError(f"there is no schema {schema!r}. {suggest_name(schema, _PRESET_OF_SCHEMA)}")
    if persons is None and counties is None:
        raise InputError("give the number of persons, a file of counties, or both")
    if persons is not None and not 1 <= persons <= MAX_PERSONS:
        raise InputError(f"persons must be from 1 to {MAX_PERSONS:,}, not {persons:,}")
    if seed < 0:
        raise InputError(f"the seed must be 0 or more, not {seed}")
    if schema == _EUROPE:
        if persons is None or counties is not None or persons > europe.MAX_PERSONS:
            raise InputError(f"the schema {schema} takes up to {europe.MAX_PERSONS:,} persons, and no file of counties")
        return _write_european_census(persons, Path(out), seed)
    profiles = generate_counties(persons or 0, seed) if counties is None else read_counties(counties, persons, seed)
    configs = _read_configs(_PRESET_OF_SCHEMA[schema])
    if schema == _DHC:
        configs["with_households.toml"] = _read_configs(_DHC_HOUSEHOLDS)[_CONFIG]
    configs = {name: text.replace(b'.csv"', b'.parquet"') for name, text in configs.items()}
    if schema != _DHC:
        configs["with_housing.toml"] = re.sub(rb"(?m)^#> ?", b"", configs[_CONFIG])
    names = ["persons.parquet", "blocks.parquet", "housing.parquet", *configs]
    all_blocks = []
    with (
        create_files_atomically(Path(out), names) as staging_directory,
        Progress(progress).track_stage("Making people", sum(county.population for county in profiles)) as advance,
    ):

        def generate_persons() -> Iterator[pl.DataFrame]:
            for blocks, records in generate_nation(profiles, seed, with_dhc_attributes=schema == _DHC):
                all_blocks.append(blocks)
                advance(len(records))
                yield records

        write_partitions(Path(staging_directory, names[0]), generate_persons())
        for name, rows in zip(names[1:3], split_housing_units(pl.concat(all_blocks)), strict=True):
            rows.write_parquet(Path(staging_directory, name))
        for name, text in configs.items():
            Path(staging_directory, name).write_bytes(text)
    return Path(out, _CONFIG)


def _write_european_census(person_count: int, directory: Path, seed: int) -> Path:
    with create_files_atomically(directory, [_CONFIG]) as staging_directory:
        for name, rows in europe.generate_european_census(person_count, seed).items():
            rows.write_csv(staging_directory / name)
        (staging_directory / _CONFIG).write_bytes(_read_configs(_EUROPE)[_CONFIG])
    return directory / _CONFIG


def demo(out: StrPath | None = None, *, progress: bool = False) -> Release:
    """Make a small synthetic nation in `out`/input, release it in `out`, by default a new directory, and report."""
    candidates = (Path(f"tallyveil-demo-{suffix}" if suffix > 1 else "tallyveil-demo") for suffix in itertools.count(1))
    directory = next(path for path in candidates if not path.exists()) if out is None else Path(out)
    release = run(init(directory / "input"), directory, seed=0, progress=progress)
    report(directory, progress=progress)
    return release
