"""A small census with a hierarchy of ages and a grid, and its true cells by an independent tabulation."""

import numpy as np
import polars as pl

AGES = [str(age) for age in range(7)]
# `band` repeats the category 6, and `working` overlaps `half` and omits some ages.
AGE_GROUPINGS = {
    "band": {"0-1": ["0", "1"], "2-3": ["2", "3"], "4-5": ["4", "5"], "6": ["6"]},
    "half": {"young": ["0", "1", "2", "3"], "old": ["4", "5", "6"]},
    "working": {"2-5": ["2", "3", "4", "5"]},
}
AGE_MEMBERS = {age: [age] for age in AGES} | {"Total": AGES}
AGE_MEMBERS |= {label: members for groups in AGE_GROUPINGS.values() for label, members in groups.items()}
AREAS = pl.DataFrame({"region": ["A", "A", "A", "B", "B"], "town": ["A1", "A2", "A3", "B1", "B2"]})
SQUARES = ["s1", "s2", "s3", "s4"]
CELL_KEY = {"method": "cellkey", "record_key": "key", "max_noise": 2, "variance": "1"}
SWAP = {"method": "swap", "risk": ["half"]}


def generate_persons(town_sizes=(300, 200, 0, 150, 12)):
    """Return households of two. The town A3 and the square s4 are empty, and nobody of age 0 or 1 has a job."""
    rng, count = np.random.default_rng(0), sum(town_sizes)
    ages, households = rng.integers(len(AGES), size=count), np.arange(count) // 2
    columns = {
        "household": households,
        "town": np.repeat(AREAS["town"].to_list(), town_sizes),
        "square": rng.choice(SQUARES[:3], count)[households],
        "tenure": rng.choice(["own", "rent"], count)[households],
        "age": ages.astype(str),
        "sex": rng.choice(["f", "m"], count),
        "job": np.where((ages > 1) & (rng.random(count) < 0.6), "yes", "no"),
        "income": rng.integers(100, 1000, count),
        "key": rng.random(count).round(8),
    }
    return pl.DataFrame(columns)


def create_config(directory, tables, protect, has_grid=False, persons=None, **sections):
    """Write the inputs to `directory`, and return their config."""
    (generate_persons() if persons is None else persons).write_csv(directory / "persons.csv")
    AREAS.write_csv(directory / "areas.csv")
    pl.DataFrame({"square": SQUARES}).write_csv(directory / "grid.csv")
    second = {"grid": {"path": directory / "grid.csv", "column": "square"}} if has_grid else {}
    return {
        "data": {"path": directory / "persons.csv", "household": "household"},
        "geography": {"path": directory / "areas.csv", "levels": ["region", "town"], "second": second},
        "attributes": {
            "age": {"values": AGES, "groupings": AGE_GROUPINGS},
            "sex": {"values": ["f", "m"]},
            "job": {"values": ["yes", "no"]},
            "tenure": {"values": ["own", "rent"]},
        },
        "tables": tables,
        "protect": protect,
        **sections,
    }


def read_cells(table):
    """Return the count of each row of the frame `table`, by its geocode and categories."""
    return {row[:-1]: row[-1] for row in table.drop("level", "withheld", strict=False).rows()}
