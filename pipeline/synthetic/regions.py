"""Sample files for the presets outside the United States: a small synthetic country with named areas."""

import numpy as np
import polars as pl

_MUNICIPALITIES = {"North": ["Aldervik", "Birkness"], "Lakes": ["Corrow", "Dunmere", "Eskwater"], "Coast": ["Fennport"]}
_AGES = {"0-14": 0.16, "15-29": 0.17, "30-49": 0.26, "50-64": 0.2, "65-84": 0.18, "85+": 0.03}
_CITIZENSHIPS = {"national": 0.88, "eu": 0.06, "other": 0.055, "stateless": 0.005}
_HOUSEHOLD_SIZES = {1: 0.36, 2: 0.31, 3: 0.15, 4: 0.12, 5: 0.06}
_SQUARES_PER_DISTRICT = 1.5


def generate_regions(seed: int = 0) -> dict[str, pl.DataFrame]:
    """Return the frames by file name: the districts, a grid that crosses them, the persons, and their counts."""
    rng = np.random.default_rng(seed)

    def draw_categories(shares: dict[str, float] | dict[int, float], count: int) -> pl.Series:
        return pl.Series(list(shares)).gather(rng.choice(len(shares), count, p=list(shares.values())))

    districts = pl.DataFrame(
        {"province": province, "municipality": name, "district": f"{name} {number}", "degree": degree}
        for province, names in _MUNICIPALITIES.items()
        for name in names
        for number, degree in enumerate(rng.choice(["city", "town", "rural"], rng.integers(3, 9)).tolist(), 1)
    )
    district = np.repeat(np.arange(len(districts)), rng.lognormal(5.2, 0.8, len(districts)).astype(int))
    household_count = len(district)
    square_count = int(_SQUARES_PER_DISTRICT * len(districts)) + 1
    squares = pl.Series("square", [f"1kmE{4300 + east}" for east in range(square_count)])
    households = pl.select(
        household=np.arange(household_count) + 1,
        district=districts["district"].gather(district),
        square=squares.gather(((district + rng.random(household_count)) * _SQUARES_PER_DISTRICT).astype(int)),
        tenure=draw_categories({"owner": 0.62, "tenant": 0.38}, household_count),
        citizenship=draw_categories(_CITIZENSHIPS, household_count),
    )
    sizes = draw_categories(_HOUSEHOLD_SIZES, household_count).to_numpy()
    persons = households[np.repeat(np.arange(household_count), sizes)]
    age = draw_categories(_AGES, len(persons))
    persons = persons.with_columns(
        sex=draw_categories({"female": 0.51, "male": 0.49}, len(persons)),
        age=age.set(persons["household"].is_first_distinct() & (age == "0-14"), "30-49"),
        income=rng.lognormal(10, 0.9, len(persons)).astype(int),
        record_key=pl.Series([f"0.{key:08}" for key in rng.integers(10**8, size=len(persons))]),
    ).with_columns(pl.col("income") * (pl.col("age") != "0-14"))
    counts = persons.group_by("district", "sex", "age", "citizenship", maintain_order=True).len("count")
    return {"districts.csv": districts, "grid.csv": squares.to_frame(), "persons.csv": persons, "counts.csv": counts}
