"""CPU time of `report` against that of its `run`, the sizes of its files, and the time of an Excel export.

python -m benchmarks.reports [rhode_island] [methods] [maps] [dhc] [european] [--directory DIR]
"""

import argparse
import tempfile
from itertools import combinations, islice
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.common import SHARED, TALLYVEIL, generate_inputs, measure_command, require_shared_data

FILES = ("report.html", "areas.html", "accuracy.csv")
EUROPEAN_PERSONS, EUROPEAN_TABLES = 200_000, 32
EXACT_BLOCKS = '[[invariants.exact]]\nlevel = "block"\nquery = "total"\n'  # a swap leaves these true
EXACT_STATE = '[[invariants.exact]]\nlevel = "state"\nquery = "voting_age * cenhisp * cenrace"\n'
CELL_KEY_NOISE = "max_noise = 10\nvariance = 9"
REPORT_KEYS = f"""[report]
fund = {{ amount = 10_000_000, levels = ["cousub", "sduni"], where = {{ voting_age = ["1"] }} }}
boundaries.tract = {{ path = "{SHARED}/data/boundaries/ri2010_tracts.geojson", code = "GEO_ID" }}
boundaries.block_group = {{ path = "{SHARED}/data/boundaries/ri2010_block_groups.geojson", code = "GEO_ID" }}
"""


def write_map_config(directory: Path) -> Path:
    """Import Rhode Island, whose config has names, rates and districts, and add a fund and maps."""
    measure_command(TALLYVEIL, "import", SHARED / "data/ri2010.pl.zip", "--out", directory)
    config = directory / "config.toml"
    config.write_text(config.read_text().replace("[report]\n", REPORT_KEYS))
    return config


def write_method_configs(directory: Path) -> dict[str, Path]:
    """Write a config of Rhode Island for each method with a short run. Swapping uses synthetic households."""
    measure_command(TALLYVEIL, "import", SHARED / "data/ri2010.pl.zip", "--out", directory, "--households")
    counted = (SHARED / "cases/ri2010.toml").read_text().replace("../data", str(SHARED / "data"))
    counted = counted[: counted.index("[[invariants.exact]]")]
    households = (directory / "config.toml").read_text().partition("[[protect]]")[0]
    persons = pl.read_csv(directory / "persons.csv", infer_schema=False)
    persons.with_columns(key=np.random.default_rng(0).random(len(persons))).write_csv(directory / "persons.csv")
    configs = {}
    for method, text, settings in (
        ("cellkey", households[: households.index("[[invariants")], f'record_key = "key"\n{CELL_KEY_NOISE}'),
        ("random_round", counted, "base = 5"),
        ("swap", households + EXACT_STATE + EXACT_BLOCKS, 'risk = ["cenhisp"]\nrate = "0.05"\nsame_size = "preferred"'),
    ):
        configs[method] = directory / f"{method}.toml"
        configs[method].write_text(f'{text}[[protect]]\nmethod = "{method}"\n{settings}\n')
    return configs


def write_european_config(directory: Path) -> Path:
    """Replace the tables of the European preset with `EUROPEAN_TABLES` hypercubes."""
    config = generate_inputs(directory, "--schema", "eu_census", "--persons", EUROPEAN_PERSONS)
    names = ["marital", "education", "activity", "birthplace", "citizenship", "residence"]
    queries = (
        f"sex * {age} * {' * '.join(pair)}" for age in ("age_l", "age_grid", "age_m") for pair in combinations(names, 2)
    )
    tables = "".join(
        f't{index} = {{ query = "{query}", margins = true, levels = ["nation", "nuts1", "nuts2", "nuts3"] }}\n'
        for index, query in enumerate(islice(queries, EUROPEAN_TABLES))
    )
    text = config.read_text()
    step = f'[[protect]]\nmethod = "cellkey"\nrecord_key = "record_key"\n{CELL_KEY_NOISE}\n'
    config.write_text(f"{text[: text.index('[tables.')]}[tables]\n{tables}{step}")
    return config


def measure_report(name: str, config: Path, directory: Path, repeat_count: int) -> None:
    """Print the medians of `repeat_count` publishable runs, with one worker and by default, and of their reports."""
    seconds = []
    for index in range(repeat_count):
        runs = []
        for release, options in ((f"{name}{index}-serial", ("--workers", 1)), (f"{name}{index}", ())):
            paths = "--ledger", directory / f"{release}.json", "--out", directory / release
            runs.append(measure_command(TALLYVEIL, "run", config, *paths, *options))
        report = measure_command(TALLYVEIL, "report", directory / release)
        seconds.append([result.cpu_seconds for result in (*runs, report)])
    sizes = [(directory / release / "confidential" / file).stat().st_size / 1e6 for file in FILES]
    figures = [*np.median(seconds, axis=0), *sizes]
    print(f"| {name} | {' | '.join(f'{figure:.2f}' for figure in figures)} |", flush=True)


def main(cases: list[str], directory: Path) -> None:
    sizes = " | ".join(f"{file}, MB" for file in FILES)
    print(f"| case | run --workers 1, s | run, s | report, s | {sizes} |\n{'|---' * 7}|")
    if "maps" in cases:
        measure_report("maps", write_map_config(directory / "maps"), directory, 3)
    if "methods" in cases:
        for method, config in write_method_configs(directory / "methods").items():
            measure_report(method, config, directory, 7 if method == "random_round" else 3)
    if "dhc" in cases:
        measure_report("dhc", SHARED / "cases/franklin_dhc.toml", directory, 1)
    if "european" in cases:
        measure_report("european", write_european_config(directory / "european"), directory, 3)
    if "rhode_island" in cases:
        measure_report("rhode_island", SHARED / "cases/ri2010.toml", directory, 3)
        arguments = directory / "rhode_island0", "--format", "xlsx", "--out", directory / "xlsx"
        print(f"\nExcel export: {measure_command(TALLYVEIL, 'export', *arguments).cpu_seconds:.1f} s")


if __name__ == "__main__":
    all_cases = ["rhode_island", "methods", "maps", "dhc", "european"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=all_cases)
    parser.add_argument("--directory", type=Path, help="a new directory in which to keep the releases")
    options = parser.parse_args()
    require_shared_data()
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(options.cases or all_cases, options.directory or Path(temporary_directory))
