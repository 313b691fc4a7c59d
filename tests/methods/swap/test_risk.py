"""Every at-risk household leaves its areas of risk at all levels, or the release is rejected."""

import numpy as np
import polars as pl
import pytest

import pipeline

AREAS = pl.DataFrame({"district": range(8), "town": ["a", "a", "a", "b", "b", "none", "none", "none"]}).with_columns(
    state=pl.lit("only"), region=pl.col("district") // 4
)
AT_RISK_LEVELS = ["region", "district", "town", "square"]
CELL_KEY = {"method": "cellkey", "record_key": "key", "max_noise": 2, "variance": "1"}


def make_persons(household_count, seed=0):
    random = np.random.default_rng(seed)
    households = pl.DataFrame({"id": range(household_count), "district": random.integers(8, size=household_count)})
    households = households.with_columns(square=(pl.col("district") + random.integers(3, size=household_count)) // 2)
    persons = households[np.repeat(np.arange(household_count), random.integers(1, 4, household_count))]
    return persons.with_columns(
        origin=np.minimum(random.geometric(0.55, len(persons)), 9),
        sex=random.integers(2, size=len(persons)),
        key=random.random(len(persons)).round(8),
    )


def make_households(*rows):
    """Persons from (district, size, origin) of each household. The square is the district's."""
    persons = [(index, district, origin) for index, (district, size, origin) in enumerate(rows) for _ in range(size)]
    frame = pl.DataFrame(persons, ["id", "district", "origin"], orient="row")
    return frame.with_columns(square=0, sex=0, key=np.random.default_rng(0).random(len(frame)).round(8))


@pytest.fixture
def run_swap(tmp_path_factory):
    """Run a swap, and return the release and the swapped records."""

    def run_release(persons, *later_steps, seed=0, overrides=None, **settings):
        directory = tmp_path_factory.mktemp("swap")
        pl.DataFrame({"square": range(5)}).write_csv(directory / "grid.csv")
        config = {
            "data": {"household": "id"},
            "geography": {
                "levels": ["state", "region", "district"],
                "off_spine": ["town"],
                "no_area": {"town": "none"},
                "second": {"square": {"path": directory / "grid.csv"}},
            },
            "attributes": {"origin": {"values": list(range(1, 10))}},
            "tables": {"origin": {"query": "origin", "levels": ["district"]}},
            "protect": [{"method": "swap", "risk": ["origin"], "rate": 0} | settings, *later_steps],
        }
        release = pipeline.run(config | (overrides or {}), directory / "out", data=persons, geography=AREAS, seed=seed)
        return release, pl.read_parquet(directory / "out/confidential/records.parquet")

    return run_release


@pytest.mark.parametrize("seed", range(5))
def test_at_risk_households_leave_their_areas_at_every_level(run_swap, seed):
    persons = make_persons(600, seed)
    release, swapped = run_swap(persons, seed=seed)
    before, after = (frame.join(AREAS, "district", maintain_order="left") for frame in (persons, swapped))
    at_risk_ids = set()
    for level in AT_RISK_LEVELS:
        is_rare = before.select((pl.len().over(level, "origin") < 3) & (pl.col(level).cast(pl.String) != "none"))
        is_rare = is_rare.to_series()
        assert is_rare.any()
        assert (before[level] != after[level]).filter(is_rare).all()
        at_risk_ids |= set(before["id"].filter(is_rare))
    assert release.notes[-1].startswith(f"0 of {len(at_risk_ids)} risky households")
    assert sorted(before.select("district", "square").rows()) == sorted(after.select("district", "square").rows())


def test_a_household_at_risk_only_in_a_square_can_swap_within_its_district(run_swap):
    persons = make_households((0, 2, 2), (0, 2, 1), (0, 3, 2), (0, 3, 1), (1, 3, 1))
    persons = persons.with_columns(square=(pl.col("id") > 0).cast(pl.Int64))
    _, swapped = run_swap(persons)
    assert swapped.filter(id=0).select("district", "square").unique().rows() == [(0, 1)]


@pytest.mark.parametrize("data", [{"household": "id"}, {}])
def test_the_swap_does_not_depend_on_tables_or_other_attributes(run_swap, data):
    persons = make_persons(600).drop("key").with_columns(unused=None, nested=pl.lit([1]))
    extended = {
        "data": data,
        "attributes": {"sex": {"values": [0, 1]}, "origin": {"values": list(range(9, 0, -1))}},
        "tables": {"cube": "sex * origin"},
    }
    _, first = run_swap(persons, rate="0.2", overrides={"data": data})
    _, second = run_swap(persons, rate="0.2", overrides=extended)
    assert first.equals(second)
    assert not first.equals(persons)


@pytest.mark.parametrize("seed", range(5))
def test_existing_pairs_are_rearranged_to_match_every_at_risk_household(run_swap, seed):
    """Both households of district 0 need a donor, so the other two must not be paired with each other."""
    persons = make_households((0, 2, 2), (0, 2, 3), (1, 2, 4), (2, 2, 5), *[(district, 3, 1) for district in range(3)])
    release, _ = run_swap(persons, seed=seed)
    assert release.notes[-1].startswith("0 of 4 risky households")


def test_the_only_donor_outside_the_rare_class_is_found_among_many(run_swap):
    rows = [(0, 1, 2), (0, 3, 1), (5, 3, 1), *[(1, 1, 2)] * 3000, (5, 1, 1)]
    _, swapped = run_swap(make_households(*rows))
    assert swapped["district"][0] == 5


NO_DONOR = make_households((0, 5, 1), *[(district, 3, 1) for district in range(4)] * 3).with_columns(
    origin=pl.when(pl.int_range(pl.len()) == 0).then(2).otherwise(1)
)


def test_unperturbed_tables_are_rejected_if_a_household_has_no_donor(run_swap):
    with pytest.raises(pipeline.InputError, match=r'1 of 1 risky .*: 0 \(levels: district\).*same_size = "preferred"'):
        run_swap(NO_DONOR.with_columns(origin=pl.col("origin") + 2 * (pl.col("id") % 4 == 1)), seed=None, rate="1")


def test_a_household_without_a_donor_is_a_note_before_a_table_step(run_swap):
    release, _ = run_swap(NO_DONOR, CELL_KEY, seed=None)
    assert release.manifest["publishable"]
    assert any(note.startswith("1 of 1 risky households") for note in release.notes)


def test_preferred_size_is_relaxed_only_for_a_household_without_a_donor(run_swap):
    with pytest.raises(pipeline.InputError, match="counts of origin by region exact"):
        run_swap(NO_DONOR, seed=None, same_size="preferred")
    invariants = {"invariants": {"exact": [{"level": "region", "query": "origin"}]}}
    _, swapped = run_swap(NO_DONOR, seed=None, overrides=invariants, same_size="preferred")
    assert swapped["district"][0] != 0
    persons = make_persons(600)
    _, swapped = run_swap(persons, same_size="preferred", rate="0.3")
    assert swapped["district"].sort().equals(persons["district"].sort())


def test_unperturbed_tables_are_rejected_if_the_cap_leaves_households_at_risk(run_swap):
    with pytest.raises(pipeline.InputError, match=r"cap = true was reached\. Raise rate"):
        run_swap(make_persons(600), seed=None, cap=True, rate="0.01")


def test_risk_columns_apply_to_a_second_geography(run_swap):
    persons = make_persons(100).with_columns(risk=(pl.col("id") < 10).cast(pl.Int64))
    _, swapped = run_swap(persons, risk=None, risk_columns={"square": "risk"})
    assert (swapped["square"] != persons["square"]).filter(persons["risk"] == 1).all()
