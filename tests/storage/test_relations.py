"""A reader applies the relations of any manifest to the exact tables of all releases of a dataset."""

from contextlib import nullcontext

import polars as pl
import pytest

import pipeline
from pipeline.release.inputs import ReleaseInputs
from pipeline.storage.relations import digest_relations

TOWNS = pl.DataFrame({"town": ["A", "B"], "homes": [50, 60]})
AGE_GROUPINGS = {"young": {"yes": ["0"], "no": ["1", "2"]}, "old": {"yes": ["2"], "no": ["0", "1"]}}
ATTRIBUTES = {
    "age": {"column": "years", "values": ["0", "1", "2"], "groupings": AGE_GROUPINGS},
    "married": {"values": ["no", "yes"]},
    "sex": {"values": ["f", "m"]},
}
ZERO = {"zero": [{"where": {"age": "0", "married": "yes"}}]}
SWAP = {"method": "swap", "risk": ["sex"], "rate": "0.5"}
CELL_KEY = {"method": "cellkey", "record_key": "key", "max_noise": 7, "variance": "4"}


def create_persons(unmarried_count=1):
    """No child, of age 0, is married, and `unmarried_count` adults are not. Any swap changes the counts by sex."""
    rows = [("A", "0", "no", "f"), ("B", "0", "no", "m"), ("A", "2", "yes", "f"), ("B", "2", "yes", "m")] * 6
    rows += [("B", "1", "yes", "m")] * 3 + [("A", "1", "no", "f")] * unmarried_count
    persons = pl.DataFrame(rows, ["town", "years", "married", "sex"], orient="row")
    return persons.with_columns(key=(pl.int_range(pl.len()) + 0.5) / pl.len())


def create_config(query, invariants=None, steps=(SWAP,), **sections):
    return {
        "geography": {"levels": ["town"]},
        "attributes": ATTRIBUTES,
        "tables": {"sex": "sex", "t": query},
        "invariants": invariants or {},
        "protect": list(steps),
    } | sections


def publish_release(directory, config, persons=None, ledger=None):
    persons = create_persons() if persons is None else persons
    return pipeline.run(config, directory, data=persons, geography=TOWNS, ledger=ledger)


def test_a_further_release_must_keep_the_structural_zeros(tmp_path):
    """The unmarried adults are all unmarried persons less the children."""
    publish_release(tmp_path / "first", create_config("young", ZERO))
    with pytest.raises(pipeline.InputError, match=r"first stated invariants\.zero: nobody with age = 0 and married"):
        publish_release(tmp_path / "second", create_config("married"))
    with pytest.raises(pipeline.InputError, match=r"earlier releases.*prove a count below 3"):
        publish_release(tmp_path / "second", create_config("married", ZERO))


@pytest.mark.parametrize(("unmarried_count", "is_rejected"), [(1, True), (3, False)])
def test_a_perturbed_release_may_not_add_a_zero_that_discloses_a_count(tmp_path, unmarried_count, is_rejected):
    persons = create_persons(unmarried_count)
    publish_release(
        tmp_path / "first", create_config("young", tables={"a": "young", "b": "married", "c": "sex"}), persons
    )
    with pytest.raises(pipeline.InputError, match="prove a count below 3") if is_rejected else nullcontext():
        assert publish_release(tmp_path / "second", create_config("sex", ZERO, [SWAP, CELL_KEY]), persons).publishable


def test_a_further_release_must_keep_the_exact_invariants(tmp_path):
    publish_release(tmp_path / "first", create_config("sex", {"exact": [{"level": "nation", "query": "young"}]}))
    with pytest.raises(pipeline.InputError, match=r"stated invariants\.exact: young exact by nation"):
        publish_release(tmp_path / "second", create_config("old"))


def test_two_releases_may_not_show_a_class_that_partners_match_on(tmp_path):
    """Town A keeps its one person of age 1, who is neither young nor old."""
    steps = [SWAP | {"adults": {"age": "1"}}]
    others = create_persons(3).filter(years="1", town="A").with_columns(town=pl.lit("B"))
    persons = pl.concat([create_persons(), others])
    publish_release(tmp_path / "first", create_config("young * sex", steps=steps), persons)
    with pytest.raises(pipeline.InputError, match=r"earlier releases.*counts of age by town exact"):
        publish_release(tmp_path / "second", create_config("old * sex", steps=steps), persons)


@pytest.mark.parametrize(("amounts", "message"), [({}, r"Keep it under \[amounts\]"), ({"years": {}}, "both read")])
def test_bands_of_an_amount_may_not_follow_its_exact_sums(tmp_path, amounts, message):
    steps, attributes = [SWAP, {"method": "tabulate", "magnitude": "years"}], {"sex": ATTRIBUTES["sex"]}
    first = create_config("total", steps=steps, attributes=attributes, amounts={"years": {}})
    persons = create_persons().with_columns(years=pl.lit("2"))
    publish_release(tmp_path / "first", first, persons)
    with pytest.raises(pipeline.InputError, match=f"earlier releases.*{message}"):
        publish_release(tmp_path / "second", create_config("age", amounts=amounts), persons)


def test_each_relation_has_a_digest_that_ignores_names_and_order():
    def compute_digests(name, values, towns):
        rule = {"where": {name: "0"}, "counts": {"own": "1+"}}
        attributes = ATTRIBUTES | {
            name: {"column": "years", "values": values},
            "tenure": {"unit": "households", "values": ["own", "rent"], "members": [rule]},
        }
        invariants = {
            "zero": [{"where": {name: "0", "married": "yes"}}],
            "exact": [{"level": "town", "query": name}],
            "bound": [{"where": {name: "1"}, "units": "homes", "per_unit": [0, 9]}],
        }
        data = {"household": "id", "householder": {name: "2"}, "household_population": {"sex": "f"}}
        config = create_config("sex", invariants, attributes=attributes, data=data)
        return set(digest_relations(ReleaseInputs.from_config(config, towns).design))

    expected = compute_digests("age", ["0", "1", "2"], TOWNS)
    assert len(expected) == 7
    assert compute_digests("band", ["2", "0", "1"], TOWNS.reverse()) == expected
    assert len(expected - compute_digests("age", ["0", "1", "2"], TOWNS.with_columns(pl.col("homes").reverse()))) == 1
    assert len(expected - compute_digests("age", ["0", "1", "2", "3"], TOWNS)) == 5
