"""Six separate tables, whose unpublished base cells need witnesses that the search for cycles cannot find."""

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.steps.audit import violations

NAMES, CATEGORY_COUNT, PERSON_COUNT = list("abcdef"), 6, 110


def generate_persons():
    random = np.random.default_rng(0)
    persons = pl.DataFrame(random.integers(CATEGORY_COUNT, size=(PERSON_COUNT, len(NAMES))), NAMES)
    return persons.with_columns(town=pl.lit("a"), amount=random.lognormal(7, 1, PERSON_COUNT).astype(int))


def run_release(output_directory, persons):
    config = {
        "geography": {"levels": ["town"]},
        "attributes": {name: {"values": list(range(CATEGORY_COUNT))} for name in NAMES},
        "tables": {name: name for name in NAMES},
        "protect": [{"method": "suppress", "magnitude": "amount", "group_disclosure": False}],
    }
    return pipeline.run(config, output_directory, data=persons, geography=pl.DataFrame({"town": ["a"]}), seed=0)


@pytest.fixture(scope="module")
def audited_release(tmp_path_factory):
    """The release, and the number of witnesses that its audit had to solve for."""
    calls, can_change = [], violations._Audit.can_change
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(violations._Audit, "can_change", lambda *args: calls.append(args) or can_change(*args))
        return run_release(tmp_path_factory.mktemp("presolve"), generate_persons()), len(calls)


def test_no_cell_is_null_and_the_audit_has_every_witness(audited_release):
    release, solve_count = audited_release
    assert [release.table(name)["sum"].null_count() for name in NAMES] == [0] * len(NAMES)
    assert solve_count == 0


def test_the_difference_of_two_cells_does_not_disclose_an_amount(tmp_path):
    """The categories 0 of `a` and of `b` differ by person 0 alone, and no published cell is sensitive."""
    persons = generate_persons()
    persons = persons.with_columns(b=pl.when(pl.col("a") == 0).then(0).otherwise(pl.col("b").clip(1)))
    persons[0, "a"], persons[0, "b"] = 1, 0
    release = run_release(tmp_path, persons)
    sums = [release.table(name).filter(pl.col(name).cast(pl.String) == "0")["sum"] for name in "ab"]
    assert sum(column.null_count() for column in sums) > 0
