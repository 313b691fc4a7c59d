"""Several adaptive tables in one release agree, and can be estimated again from their measurements."""

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.estimation.adaptive import reconciliation
from pipeline.estimation.adaptive.problem import AreaLinks, DetailCounts, DetailGraph
from pipeline.estimation.adaptive.relations import AreaLayout
from pipeline.methods.adaptive.measure import raise_details
from pipeline.methods.adaptive.relations import derive_relations
from pipeline.release.reader import ReleaseReader
from tests.methods.adaptive.cases import AREAS, PERSONS, create_config, run_release
from tests.methods.adaptive.test_relations import create_groups
from tests.samples import rewrite_parquet

OTHER = {"groups": "other", "details": ["age * sex"], "thresholds": [40], "levels": ["nation", "block"], "rho": "1/2"}
HOMES = {"groups": "list", "unit": "households", "levels": ["nation", "county", "place"], "rho": "1/50"}


def create_union_config(other=OTHER):
    config = create_config("3", levels=["nation", "tract", "place"])
    config["data"] = {"household": "hid", "householder": {"role": "head"}}
    (step,) = config["protect"]
    step["publish_measurements"] = True
    step["adaptive"]["groups"]["other"] = {"sets": {"AB": ["a", "b"], "B": ["b"], "ABC": ["a", "b", "c"]}}
    step["adaptive"]["tables"] |= {"other": other, "homes": HOMES}
    return config


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return run_release(create_union_config(), tmp_path_factory.mktemp("unions"))


def sum_totals(release, name, group, source, level):
    """Return the "any" totals of `group` in the table `name`, summed from the level `source` to `level`."""
    rows = release.table(name).filter(level=source, group=group, match="any", detail="total")
    parents = dict(zip(AREAS[source], AREAS[level], strict=True))
    sums = rows.group_by(pl.col("geocode").replace_strict(parents)).agg(pl.sum("count"))
    return sums.sort("geocode")["count"]


def test_tables_with_other_levels_and_details_agree(release):
    first = sum_totals(release, "groups", "AB", "tract", "tract")
    assert first.min() > 0
    assert first.equals(sum_totals(release, "other", "AB", "block", "tract"))
    assert (
        sum_totals(release, "groups", "C", "tract", "tract") <= sum_totals(release, "other", "ABC", "block", "tract")
    ).all()
    cells = [
        release.table(name).filter(level="nation", group="AB", detail=detail).select("match", "sex", "age", "count")
        for name, detail in (("groups", "sex * age"), ("other", "age * sex"))
    ]
    assert len(cells[0]) == 16
    assert sorted(cells[0].rows()) == sorted(cells[1].rows())


@pytest.mark.parametrize("group", ["C", "rare"])
def test_a_group_has_no_more_households_than_persons(release, group):
    households = sum_totals(release, "homes", group, "county", "county")
    assert (households <= sum_totals(release, "groups", group, "tract", "county")).all()


@pytest.mark.parametrize(
    ("name", "count", "message"),
    [
        ("other", pl.col("count") * 0, "groups and other: in nation"),
        (
            "homes",
            pl.col("count") + 100 * ((pl.col("group") == "rare") & pl.col("geocode").is_in(["nation", "c0"])),
            "more households than there are persons",
        ),
    ],
)
def test_verify_rejects_consistent_tables_that_contradict_each_other(release, tmp_path, name, count, message):
    public = release.public.copy(tmp_path / "public")
    rewrite_parquet(public, f"tables/{name}.parquet", lambda frame: frame.with_columns(count=count))
    with pytest.raises(pipeline.VerificationError, match=message):
        pipeline.verify(public)


def test_estimate_reproduces_the_tables(release, tmp_path):
    again = pipeline.estimate(release.public, tmp_path)
    assert again.manifest["checksums"] == release.manifest["checksums"]


@pytest.mark.parametrize(
    "transform",
    [
        lambda frame: frame.head(-1),
        lambda frame: frame.with_columns(variance=pl.lit("1")),
        lambda frame: frame.with_columns(detail=pl.lit("total")),
    ],
)
def test_verify_rejects_damaged_measurements(release, tmp_path, transform):
    rewrite_parquet(
        public := release.public.copy(tmp_path / "public"), "measurements/adaptive/other.parquet", transform
    )
    with pytest.raises(pipeline.VerificationError, match="variances that the budget states"):
        pipeline.verify(public)


@pytest.mark.parametrize(
    ("first_details", "second_details", "shared"),
    [
        (["sex", "sex * age"], ["age"], ["age"]),
        (["sex", "sex * age"], ["role", "role * age"], ["age"]),
        (["sex", "sex * age"], ["age", "age * sex"], ["sex", "age"]),
    ],
)
def test_tables_agree_in_details_that_do_not_nest(tmp_path, first_details, second_details, shared):
    config = create_config("3", details=first_details, thresholds=[30, 100], levels=["nation", "county"])
    tables = config["protect"][0]["adaptive"]["tables"]
    tables["other"] = tables["groups"] | {"details": second_details, "thresholds": [30, 100][-len(second_details) :]}
    release = run_release(config, tmp_path)
    first, second = (
        release.table(name).filter(group="AB", detail=details[-1]).group_by("geocode", "match", *shared)
        for name, details in (("groups", first_details), ("other", second_details))
    )
    assert len(rows := sorted(first.agg(pl.sum("count")).rows())) >= 32
    assert rows == sorted(second.agg(pl.sum("count")).rows())
    total = release.table("groups").filter(level="nation", group="AB", match="any", detail="total")["count"].item()
    assert total == pytest.approx(PERSONS.filter(pl.any_horizontal(pl.col("code1", "code2") <= "b")).height, abs=15)


def reconcile_crossed_details(root, areas, area_populations=None):
    """Reconcile one group in two areas, with counts by the total, two binary attributes and their cross."""
    first, second, total = np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1]), np.zeros(4, np.int64)
    maps = [{0: total[:1]}, {0: total[:2], 1: first[1:3]}, {0: total[:2], 2: first[1:3]}]
    maps.append({0: total, 1: first, 2: second, 3: np.arange(4)})
    graph = DetailGraph([total[:1], total[:2], total[:2], second], [[0], [0], [0], [2, 1]], maps)
    levels = [
        [DetailCounts(np.arange(len(counts)), np.array(counts), np.ones_like(counts)) for counts in level]
        for level in (root, areas)
    ]
    links = [AreaLinks(None, total[:1], np.ones(1, bool)), AreaLinks(0, total[:2], np.ones(1, bool))]
    populations = [[np.full((area_count, size), np.inf) for size in (1, 2, 2, 4)] for area_count in (1, 2)]
    if area_populations:
        populations[1] = [np.array(counts, float) for counts in area_populations]
    relations = derive_relations(create_groups([([0], "any")], 2))
    reconciliation.reconcile_groups(levels, links, graph, relations, populations)
    return levels, graph


def test_a_detail_that_cannot_have_both_of_its_coarser_sums_is_made_additive():
    """The root has one person in each of two cells. No split gives its areas these counts by both attributes."""
    root = [[[2]], [[1, 1]], [[1, 1]], [[1, 0, 0, 1]]]
    areas = [[[1], [1]], [[1, 0], [0, 1]], [[0, 1], [1, 0]], [[0, 1, 0, 0], [0, 0, 1, 0]]]
    levels, graph = reconcile_crossed_details(root, areas)
    for detail, (parent, children) in enumerate(zip(*levels, strict=True)):
        assert children.counts.min() >= 0
        assert (children.counts.sum(axis=0) == parent.counts).all()
        assert (graph.sum_cells(levels[1][3].counts, 3, detail) == children.counts).all()
    assert levels[0][0].counts.item() == 2


def test_a_parent_is_lowered_in_the_cell_that_its_children_without_the_detail_cannot_take():
    """Neither area can have the root's one person in the third cell. Lowering any other cell leaves that conflict."""
    root = [[[51]], [[50, 1]], [[51, 0]], [[50, 0, 1, 0]]]
    areas = [[[25], [26]], [[24, 1], [26, 0]], [[25, 0], [26, 0]], [[24, 0, 1, 0]]]
    populations = [[[99], [99]], [[99, 99], [99, 0]], [[99, 99]] * 2, [[99, 99, 0, 99]] * 2]
    levels, _ = reconcile_crossed_details(root, areas, populations)
    assert levels[0][3].counts.tolist() in ([[49, 0, 0, 0]], [[50, 0, 0, 0]])


def test_relations_hold_between_groups_whose_equals_and_intermediates_have_no_count():
    sets = [([0], "alone"), ([0], "any"), ([0, 1], "any"), ([0, 1, 2], "any"), ([0], "alone"), ([0, 1, 2], "any")]
    derived = derive_relations(create_groups(sets, 2), has_gaps=True)
    layout = AreaLayout(np.array([[-1], [-1], [-1], [-1], [0], [1]]), np.array([[9]]))
    assert derived.is_satisfied(np.array([[5], [5]]), layout)
    assert not derived.is_satisfied(np.array([[6], [5]]), layout)
    assert not derived.is_satisfied(np.array([[5], [10]]), layout)


def test_the_published_sizes_determine_the_detail_of_each_measurement(release):
    adaptive = ReleaseReader.from_directory(release.public).adaptive
    table = adaptive.tables[0]
    rows = pl.read_parquet(release.public / table.measurement_file_name)
    by_level = [rows.filter(level=level.name) for level in table.levels]
    details = [
        np.searchsorted([30, 60, 200], frame["size"], "right").reshape(len(table.groups), -1) for frame in by_level
    ]
    raise_details(details, table.links, table.relations.subgroups)
    assert rows["detail"].n_unique() > 2
    for frame, indices in zip(by_level, details, strict=True):
        assert frame["detail"].to_list() == [table.queries[index].name for index in indices.flat]
