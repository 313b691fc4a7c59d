"""Sample files for the public-use preset: a synthetic survey with the columns of the American Community Survey."""

import numpy as np
import polars as pl

_PUMAS = {"01-00100": 0.3, "01-00200": 0.25, "01-00300": 0.005, "02-00100": 0.245, "02-00200": 0.2}
_RACE_SHARES = [0.7, 0.14, 0.008, 0.001, 0.002, 0.07, 0.002, 0.047, 0.03]
_PERSON_COUNT = 8000


def generate_survey() -> dict[str, pl.DataFrame]:
    """Return the frames by file name: the weighted person records, and the list of PUMAs."""
    rng = np.random.default_rng(0)
    age, sex = np.minimum(rng.triangular(0, 15, 105, _PERSON_COUNT), 99).astype(int), rng.integers(1, 3, _PERSON_COUNT)
    schooling = np.clip(np.minimum(age // 4 + 1, rng.binomial(12, 0.6, _PERSON_COUNT)), 1, 12)
    income = rng.lognormal(9 + 0.15 * schooling - 0.2 * (sex == 2), 0.9).astype(int)
    columns = {
        "PUMA": rng.choice(list(_PUMAS), _PERSON_COUNT, p=list(_PUMAS.values())),
        "AGEP": age,
        "SEX": sex,
        "RAC1P": 1 + rng.choice(9, _PERSON_COUNT, p=_RACE_SHARES),
        "EDU": np.where(age < 3, "N", schooling.astype(str)),
        "PINCP": np.where(age < 15, "N", income.astype(str)),
        "PWGTP": 1 + rng.lognormal(4.3, 0.6, _PERSON_COUNT).astype(int),
    }
    return {"survey.csv": pl.DataFrame(columns), "pumas.csv": pl.DataFrame({"PUMA": list(_PUMAS)})}
