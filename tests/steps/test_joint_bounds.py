"""Small counts and amounts that follow from several exact tables with the public relations between their cells."""

from contextlib import nullcontext
from itertools import product

import polars as pl
import pytest

from pipeline import InputError, plan
from pipeline.release.inputs import ReleaseInputs
from pipeline.steps import related_cross, witness_solver
from pipeline.steps.coverage import Coverage
from pipeline.steps.outcome import list_published_marginals, validate_exact_marginals
from tests.steps.test_related_attributes import ATTRIBUTES, TOWNS, create_config, create_persons

SWAP = {"method": "swap", "risk": ["town"]}  # never run: the tests check the tables of the input
EXCLUSIVE_PAIRS = [dict.fromkeys(pair, "1") for pair in ("ab", "bc", "ac")]


def validate_tables(config, persons, areas=TOWNS):
    inputs = ReleaseInputs.from_config(config, areas)
    design, records = inputs.design, inputs.read_dataset(persons).persons
    magnitude = "income" if "amounts" in config else None
    validate_exact_marginals(design, records, list_published_marginals(design, records, Coverage(), magnitude), 3)


def validate_flags(queries, zeros, counts, exact=(), level="town"):
    """`counts` has the persons of town A by the values of a, b and c. Town B has three times as many."""
    rows = [(town, *values) for values, count in counts.items() for town in "ABBB" * count]
    config = create_config(queries, SWAP, attributes={name: {"values": ["0", "1"]} for name in "abc"})
    invariants = {"zero": [{"where": zero} for zero in zeros], "exact": [{"level": level, "query": q} for q in exact]}
    validate_tables(config | {"data": {}, "invariants": invariants}, pl.DataFrame(rows, ["town", *"abc"], orient="row"))


def expect_refusal(is_rejected):
    return pytest.raises(InputError, match="prove a count below 3") if is_rejected else nullcontext()


@pytest.mark.parametrize("remainder", [0, 1, 2, 3])
@pytest.mark.parametrize(
    ("queries", "zeros", "counts"),
    [
        (["a", "b", "c"], EXCLUSIVE_PAIRS, {"100": 4, "010": 5, "001": 6}),
        (["a * b", "c"], EXCLUSIVE_PAIRS[1:], {"100": 4, "010": 5, "110": 3, "001": 6}),
        (["a * b", "c"], [{"a": "1", "b": "1", "c": "1"}], {"110": 4, "001": 6}),
    ],
    ids=["three tables", "two zeros", "zero on three attributes"],
)
def test_the_remainder_may_not_be_small(queries, zeros, counts, remainder):
    with expect_refusal(remainder in (1, 2)):
        validate_flags(queries, zeros, counts | {"000": remainder})


def test_a_small_count_that_the_tables_do_not_determine_is_accepted():
    with expect_refusal(is_rejected=False):
        validate_flags(["a", "b", "c"], EXCLUSIVE_PAIRS[:2], {"100": 4, "010": 5, "001": 6, "000": 1})


@pytest.mark.parametrize(("exact", "is_rejected"), [(["a"], True), (["a", "b"], False)])
def test_a_small_count_that_follows_from_invariants_alone_is_exempt(exact, is_rejected):
    with expect_refusal(is_rejected):
        validate_flags(["a * c", "b"], EXCLUSIVE_PAIRS[:1], {"100": 4, "010": 5, "000": 1}, exact)


def test_invariants_of_a_larger_area_exempt_no_small_count():
    with expect_refusal(is_rejected=True):
        validate_flags(["a", "b"], EXCLUSIVE_PAIRS[:1], {"100": 4, "010": 5, "000": 1}, ["a", "b"], "nation")


def validate_parity_tables(empty_count):
    """The margins give 2u + 3v for u = 2 persons in 1000 and v in 0000. If that is 7, so does u = 3.5 and v = 0."""
    counts = {"1110": 5, "1101": 5, "1011": 5, "0111": 5, "1000": 2, "0000": empty_count}
    rows = [("A", *values, "0") for values, count in counts.items() for _ in range(count)]
    attributes = {name: {"values": ["0", "1"]} for name in "abcd"} | {"z": {"values": list(range(90))}}
    config = create_config([f"{name} * z" for name in "abcd"], SWAP, attributes=attributes)
    excluded = (values for values in product("01", repeat=4) if "".join(values) not in counts)
    invariants = {"zero": [{"where": dict(zip("abcd", values, strict=True))} for values in excluded]}
    validate_tables(
        config | {"data": {}, "invariants": invariants}, pl.DataFrame(rows, ["town", *"abcdz"], orient="row")
    )


@pytest.mark.parametrize(("empty_count", "is_rejected"), [(1, True), (2, False)])
def test_a_fractional_solution_clears_no_cell_of_a_large_program(empty_count, is_rejected):
    with expect_refusal(is_rejected):
        validate_parity_tables(empty_count)


@pytest.mark.parametrize(
    ("name", "value"), [("MAX_CONSTRAINT_COUNT", 5), ("MAX_SOLVED_CELLS", 1000), ("MAX_DETERMINISTIC_TIME", 0)]
)
def test_an_audit_that_reaches_a_limit_without_a_proof_is_refused(monkeypatch, name, value):
    monkeypatch.setattr(witness_solver, name, value)
    with pytest.raises(InputError, match=f"not proved to be safe.*limit of {value:,} "):
        validate_parity_tables(1)


@pytest.mark.parametrize(
    ("name", "message"),
    [("MAX_PROGRAM_CELLS", "has 8 cells, and the limit is 7"), ("MAX_CROSS_CELLS", "8 cells, above the limit of 7")],
)
def test_a_program_above_the_limit_is_refused(monkeypatch, name, message):
    monkeypatch.setattr(related_cross, name, 7)
    with pytest.raises(InputError, match=message):
        validate_flags(["a", "b", "c"], EXCLUSIVE_PAIRS, {"100": 4, "010": 5, "001": 6, "000": 1})


@pytest.mark.parametrize("household_count", [1, 3])
@pytest.mark.parametrize(
    ("units", "ages"),
    [
        ([("total", "persons"), ("total", "households")], ["adult"] * 2),
        ([("age", "persons"), ("head_age", "households")], ["adult", "teen"]),
        ([("size", "persons")], ["adult"] * 3),
    ],
)
def test_persons_and_households_are_checked_together(units, ages, household_count):
    households = [*[("A", *ages)] * household_count, *[("A", "teen"), ("A", "adult"), ("B", "adult")] * 5]
    config = create_config([], SWAP, attributes=ATTRIBUTES | {"size": ATTRIBUTES["size"] | {"bins": [1, 2, 3, 4]}})
    tables = {unit: {"query": query, "unit": unit} for query, unit in units}
    with expect_refusal(household_count == 1):
        validate_tables(config | {"tables": tables}, create_persons(households))


def test_a_person_outside_households_is_not_a_small_count_of_households():
    persons = create_persons([("A", "adult"), ("B", "adult")] * 5)
    persons.extend(pl.DataFrame([(None, "A", "adult", "inmate")], persons.schema, orient="row"))
    attributes = ATTRIBUTES | {"role": {"values": ["head", "other", "inmate"]}}
    config = create_config(["size"], SWAP, "households", attributes)
    config["data"]["household_population"] = {"role": ["head", "other"]}
    with expect_refusal(is_rejected=False):
        validate_tables(config, persons)


@pytest.mark.parametrize("unit", ["households", None])
@pytest.mark.parametrize("partner_count", [1, 3])
def test_declared_rules_on_members_relate_the_tables(unit, partner_count):
    """Each couple has one spouse, so the spouses less the married couples are the other couples."""
    types = ["married"] * 6 + ["unmarried"] * partner_count + ["single"] * 7
    rows = [(index, name, "head") for index, name in enumerate(types)]
    rows += [(index, name, "spouse") for index, name, _ in rows if name != "single"]
    persons = pl.DataFrame(rows, ["id", "type", "role"], orient="row").with_columns(town=pl.lit("A"))
    household_type = {
        "unit": "households",
        "values": ["married", "unmarried", "single"],
        "groupings": {"is_married": {"yes": ["married"], "no": ["unmarried", "single"]}},
        "members": [{"where": {"role": "spouse"}, "counts": {"married": 1, "unmarried": 1}}],
    }
    config = create_config([], SWAP, attributes={"role": {"values": ["head", "spouse"]}, "type": household_type})
    tables = {"roles": "role"} | ({"types": {"query": "is_married", "unit": unit}} if unit else {})
    with expect_refusal(is_rejected=bool(unit) and partner_count == 1):
        validate_tables(config | {"tables": tables, "invariants": {}}, persons)


@pytest.mark.parametrize(("home_counts", "is_rejected"), [([0, 9], True), ([9, 9], False)])
def test_bounds_relate_the_tables(home_counts, is_rejected):
    """If A has no home, its 10 persons are inmates, so the eleventh is in B."""
    rows = [("A", "yes")] * 10 + [("B", "yes")] + [("B", "no")] * 12
    config = create_config([], SWAP, attributes={"inmate": {"values": ["no", "yes"]}})
    tables = {"total": "total", "inmates": {"query": "inmate", "levels": "nation"}}
    invariants = {"bound": [{"where": {"inmate": "no"}, "units": "homes", "per_unit": [0, 99999]}]}
    config |= {"data": {}, "tables": tables, "invariants": invariants}
    areas = TOWNS.with_columns(homes=pl.Series(home_counts))
    with expect_refusal(is_rejected):
        validate_tables(config, pl.DataFrame(rows, ["town", "inmate"], orient="row"), areas)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("incomes", "is_rejected"),
    [
        ({"0": [1000, 500, 99]}, True),
        ({"0": [1000, 500, 100]}, False),
        ({"0": [1000, 1, 1], "1": [900, 1, 1]}, True),  # only for the contributor of 900
        ({"0": [1000, 900, 1], "1": [800, 1, 1]}, False),  # only for two contributors together
        ({"0": [0, 0, 0]}, True),
    ],
)
def test_the_sum_of_the_remainder_of_three_tables_must_pass_the_dominance_rule(incomes, is_rejected, sign):
    """`incomes` has those of the persons who have none of a, b and c, by their value of d."""
    rows = [(*values, 10**9) for values in ("1000", "0100", "0010", "1001", "0101", "0011") * 3]
    rows += [(*"000", d, sign * income) for d, values in incomes.items() for income in values]
    persons = pl.DataFrame(rows, [*"abcd", "income"], orient="row").with_columns(town=pl.lit("A"))
    attributes = {name: {"values": ["0", "1"]} for name in "abcde"}
    config = create_config(list("abcd"), SWAP, attributes=attributes) | {"data": {}, "amounts": {"income": {}}}
    config["invariants"] = {"zero": [{"where": zero} for zero in [*EXCLUSIVE_PAIRS, {"d": "1", "e": "1"}]]}
    with pytest.raises(InputError, match="its sums disclose a contribution") if is_rejected else nullcontext():
        validate_tables(config, persons.with_columns(e=pl.lit("0")))


@pytest.mark.parametrize(("income", "is_rejected"), [(100_000, True), (1000, False)])
def test_sums_of_households_are_differenced_with_those_of_persons(income, is_rejected):
    """Three households have two members, and one of those members has `income`."""
    persons = create_persons([("A", *["adult"] * size) for size in [2] * 3 + [1, 3] * 9])
    incomes = pl.when(pl.int_range(pl.len()) == 0).then(income).when(pl.col("id") < 3).then(1000).otherwise(50_000)
    groupings = {"alone": {"yes": ["1"], "no": ["2", "3+"]}, "large": {"yes": ["3+"], "no": ["1", "2"]}}
    attributes = ATTRIBUTES | {"size": {"derive": "household_size", "bins": [1, 2, 3], "groupings": groupings}}
    config = create_config([], SWAP, attributes=attributes) | {"amounts": {"income": {}}}
    config["tables"] = {"persons": "alone", "households": {"query": "large", "unit": "households"}}
    with pytest.raises(InputError, match="discloses a contribution") if is_rejected else nullcontext():
        validate_tables(config, persons.with_columns(income=incomes))


def test_a_step_may_not_break_a_declared_rule_on_members():
    tenure = {
        "unit": "households",
        "values": ["own", "rent"],
        "members": [{"where": {"sex": "f"}, "counts": {"own": 1}}],
    }
    step = {"method": "pram", "change": {"sex": {"keep": "0.7"}}}
    config = create_config(["sex"], step, attributes=ATTRIBUTES | {"sex": {"values": ["f", "m"]}, "tenure": tenure})
    with pytest.raises(InputError, match=r"attributes\.tenure\.members: pram can break the rule"):
        plan(config, geography=TOWNS)


@pytest.mark.parametrize(
    ("bins", "sizes", "is_rejected"),
    [
        ([1], [1] * 9 + [2], True),
        ([1], [1] * 9 + [4], False),
        ([1, 3], [3] * 9 + [4], True),
        ([1, 3, 5], [4] * 9 + [3], True),
        ([1, 3, 5], [4] * 9 + [3] * 3, False),
    ],
)
def test_persons_and_households_may_not_show_a_few_households_of_another_size(bins, sizes, is_rejected):
    attributes = {"size": {"derive": "household_size", "bins": bins}}
    tables = {"persons": "total", "households": {"query": "size", "unit": "households"}}
    config = create_config([], SWAP, attributes=attributes) | {"data": {"household": "id"}, "invariants": {}}
    with expect_refusal(is_rejected):
        validate_tables(config | {"tables": tables}, create_persons([("A", *["adult"] * size) for size in sizes]))
