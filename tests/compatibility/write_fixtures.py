"""Write one of everything that users store, with the installed tallyveil: python write_fixtures.py OUTPUT_DIRECTORY

Run it once for each released format version, on the commit that wrote that version. The persons are generated.
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl

import pipeline

DIRECTORY_PLACEHOLDER = "{directory}"  # replaces the absolute output directory in stored text files
TEXT_SUFFIXES = (".json", ".jsonl", ".txt")

COMMON_SECTIONS = """\
version = 1

[data]
path = "persons.csv"
household = "household"
total_rho = "20"

[geography]
path = "areas.csv"
levels = ["region", "district"]

[attributes.sex]
values = ["female", "male"]

[attributes.age]
values = ["child", "adult", "senior"]
other = "hidden"

[amounts.income]

[tables]
population = "total"
"""
SEX_AGE = 'sex_age = { query = "sex * age", margins = true }\n'
HOUSEHOLDS = 'households = { query = "total", unit = "households" }\n'
SWAP = '[[protect]]\nmethod = "swap"\nrisk = ["age"]\nrate = "0.2"\n'
CELL_KEY = '[[protect]]\nmethod = "cellkey"\nrecord_id = "id"\nsecret = "secret"\nmax_noise = 2\nvariance = "1"\n'
CONFIGS = {
    "topdown": SEX_AGE
    + '[[invariants.exact]]\nlevel = "region"\nquery = "total"\n'
    + '[[protect]]\nmethod = "topdown"\nrho = "1"\npublish_measurements = true\n',
    "linked": SEX_AGE
    + '[[invariants.exact]]\nlevel = "district"\nquery = "sex"\nrelease = "releases/topdown"\n'
    + '[[protect]]\nmethod = "topdown"\nrho = "1/2"\n',
    "housing": SEX_AGE
    + '[housing]\npath = "housing.csv"\ncount = "count"\nunits = "units"\n'
    + '[[invariants.bound]]\nunits = "units"\nper_unit = [0, 99999]\n'
    + '[[protect]]\nmethod = "topdown"\nepsilon = "4"\npublish_measurements = true\n',
    "noise": SEX_AGE
    + HOUSEHOLDS
    + '[[protect]]\nmethod = "noise"\ndistribution = "laplace"\nepsilon = "2"\n'
    + 'magnitude = "income"\nclamp = [0, 90000]\n',
    "cellkey": SEX_AGE + HOUSEHOLDS + CELL_KEY,
    "cellkey_sums": SEX_AGE + CELL_KEY + 'magnitude = "income"\n',
    "swap": SEX_AGE + SWAP,
    "suppress": SEX_AGE + '[[protect]]\nmethod = "suppress"\nthreshold = 5\nmagnitude = "income"\np = 10\n',
    "random_round": SEX_AGE + '[[protect]]\nmethod = "random_round"\nbase = 5\n',
    "controlled_round": 'age = { query = "age", margins = true }\n[[protect]]\nmethod = "controlled_round"\nbase = 5\n',
    "public_use": SEX_AGE
    + '[output]\npublic_use = ["district", "sex", "age", "income"]\n'
    + '[[protect]]\nmethod = "pram"\nchange.sex = { epsilon = 2 }\n'
    + '[[protect]]\nmethod = "k_anonymity"\nk = 3\nkeys = ["age"]\n'
    + '[[protect]]\nmethod = "recode"\nmin_area = 40\namounts.income = { top = 60000, round = 1000 }\n',
    "synthesise": SEX_AGE
    + '[output]\npublic_use = ["district", "sex", "age", "income"]\n[[protect]]\nmethod = "synthesise"\ncopies = 2\n',
}
STUDY = """\
version = 1
replicates = 2

[[scenario]]
name = "TopDown"
config = "topdown.toml"

[[scenario]]
name = "Rounding"
config = "topdown.toml"
protect = [{ method = "random_round", base = 3 }]
"""


def write_inputs(directory):
    generator, household_count = np.random.default_rng(1), 120
    areas = pl.DataFrame({"region": list("NNNSSS"), "district": [f"D{index}" for index in range(1, 7)], "units": 40})
    districts = generator.choice(areas["district"].to_list(), household_count)
    households = np.repeat(np.arange(household_count), generator.integers(1, 4, household_count))
    persons = {
        "id": np.arange(len(households)),
        "household": households,
        "district": districts[households],
        "sex": generator.choice(["female", "male"], len(households)),
        "age": generator.choice(["child", "adult", "senior"], len(households), p=[0.25, 0.55, 0.2]),
        "income": generator.integers(1000, 80_000, len(households)),
    }
    occupied = (
        pl.Series("district", districts).value_counts().sort("district").with_columns(occupancy=pl.lit("occupied"))
    )
    vacant = occupied.with_columns(count=40 - pl.col("count"), occupancy=pl.lit("vacant"))
    areas.write_csv(directory / "areas.csv")
    pl.DataFrame(persons).write_csv(directory / "persons.csv")
    pl.concat([occupied, vacant]).write_csv(directory / "housing.csv")
    (directory / "secret").write_text("a test secret, which protects no real person: 0123456789\n")
    (directory / "study.toml").write_text(STUDY)


def write_fixtures(directory):
    directory.mkdir()
    write_inputs(directory)
    for name, sections in CONFIGS.items():
        (config := directory / f"{name}.toml").write_text(COMMON_SECTIONS + sections)
        pipeline.run(config, directory / "releases" / name, ledger=directory / "ledger.json")
    pipeline.bootstrap(directory / "releases/topdown", directory / "replicates", replicates=3, seed=1)
    pipeline.compare(directory / "study.toml", directory / "study")
    for path in [directory / "ledger.json.lock", *directory.glob("study/confidential/*.[hc]*")]:
        path.unlink()  # the study's page and CSV are derived from its stored runs
    for path in directory.rglob("*"):
        if path.suffix in TEXT_SUFFIXES and "public" not in path.parts:
            path.write_text(path.read_text().replace(str(directory), DIRECTORY_PLACEHOLDER))


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]).resolve())
