"""Small sample inputs, and helpers that read and corrupt a release."""

import hashlib
import json
import tomllib
from pathlib import Path

import numpy as np
import polars as pl

import pipeline
from geography import Histogram
from pipeline.config.loader import Config
from pipeline.metrics.ground_truth import GroundTruth
from pipeline.metrics.specification import MetricSpecification
from pipeline.model.table import NULL
from pipeline.release.inputs import ReleaseInputs, load_design
from pipeline.release.published import PublishedTables
from pipeline.steps.protocols import TableProperties

SHARED = Path(__file__).parents[2] / "shared"

CONFIG = """\
[data]
path = "persons.csv"
count = "n"

[geography]
path = "areas.csv"
code = "geoid"
levels = { state = 2, county = 3, block = 5 }
off_spine = ["place"]
no_area = { place = "00" }

[attributes.home]
values = ["house", "dorm"]

[attributes.age]
values = ["01", "02", "03"]

[attributes.age.groupings.adult]
no = ["01"]
yes = ["02", "03"]

[attributes.sex]
values = ["f", "m"]

[tables]
total = "total"
full = "home * age * sex"
adults = { query = "sex * adult", margins = true }
students = { query = "age", where = { home = "dorm" }, levels = ["state", "place"], zeros = true }

[[invariants.exact]]
level = "state"
query = "total"

[[invariants.zero]]
where = { home = "dorm", age = "01" }

[[invariants.bound]]
where = { home = "dorm" }
units = "dorms"
per_unit = [1, 50]

[[protect]]
method = "topdown"
rho = "1"
publish_measurements = true
"""

AREAS = """\
geoid,place,dorms,secret
01101,07,0,x
01102,07,1,x
01103,00,0,x
01201,08,0,x
02101,07,0,x
02102,08,2,x
"""


def generate_town_persons():
    generator = np.random.default_rng(0)
    rows = [
        (block, home, age, sex, int(generator.integers(1, 12)))
        for block in ["01101", "01102", "01201", "02101", "02102"]
        for home in ["house", "dorm"]
        for age in ["01", "02", "03"]
        for sex in "fm"
        if home == "house" or (block in ("01102", "02102") and age != "01")
    ]
    return pl.DataFrame(rows, schema=["geoid", "home", "age", "sex", "n"], orient="row")


# `dhc_households` runs once, in test_sample_inputs.py. test_households.py studies a small config of households.
FAST_PRESETS = [preset for preset in pipeline.presets() if preset != "dhc_households"]


def init_runnable_preset(directory, preset):
    """Write `preset` to `directory`, make the release that it is linked to, if any, and return the config's path."""
    config = pipeline.init(directory, preset)
    if (linked_config := directory / "redistricting.toml").exists():
        pipeline.run(linked_config, directory / "redistricting", seed=0)
    return config


class Town:
    """Input files for two states, with an empty block, a one-block county, a place in both, and each invariant type."""

    def __init__(self, directory):
        self.directory = directory
        self.config = directory / "config.toml"
        self.output_directory = directory / "out"
        self.persons = generate_town_persons()
        self.config.write_text(CONFIG)
        (directory / "areas.csv").write_text(AREAS)
        self.persons.write_csv(directory / "persons.csv")

    def replace_text(self, name, old, new):
        """Replace the first occurrence of `old`, which must exist, in the file `name`."""
        text = (self.directory / name).read_text()
        assert old in text
        (self.directory / name).write_text(text.replace(old, new, 1))

    def append_text(self, name, text):
        with (self.directory / name).open("a") as file:
            file.write(text)

    def load_config(self):
        """Return the config as a dict, with absolute input paths."""
        config = tomllib.loads(self.config.read_text())
        for section in ("data", "geography"):
            config[section]["path"] = self.directory / config[section]["path"]
        return config

    def run(self, name="out", seed=1, **options):
        return pipeline.run(self.config, self.directory / name, seed=seed, **options)


class ScoringCase:
    """The inputs of the metrics for one table `t`, in two counties that each have half of the blocks.

    Both counts have shape [block] or [block, category]. None in `published_counts` is a suppressed cell.
    """

    def __init__(self, true_counts, published_counts, margins=False, invariants=None, **report_settings):
        true_counts, published_counts = (
            np.array(counts, float).reshape(len(counts), -1) for counts in (true_counts, published_counts)
        )
        block_count, category_count = true_counts.shape
        blocks, categories = [f"b{index:04}" for index in range(block_count)], list(range(category_count))
        counties = [str(index >= block_count / 2) for index in range(block_count)]
        areas = pl.DataFrame({"county": counties, "block": blocks}).with_columns(homes=1)
        rows = [
            (block, category, int(counts[category]))
            for block, counts in zip(blocks, true_counts, strict=True)
            for category in categories
        ]
        table = {"query": "kind" if category_count > 1 else "total", "levels": ["block"], "margins": margins}
        config = Config.from_source(
            {
                "data": {"count": "n"},
                "geography": {"levels": ["county", "block"]},
                "attributes": {"kind": {"values": categories}},
                "tables": {"t": table},
                "invariants": invariants or {},
                "protect": [{"method": "noise", "rho": 1}],
                "report": report_settings,
            }
        )
        inputs = ReleaseInputs.from_steps(config, *load_design(config, areas), [], in_study=True)
        dataset = inputs.read_dataset(pl.DataFrame(rows, schema=["block", "kind", "n"], orient="row"))
        self.design = design = inputs.design
        self.ground_truth = GroundTruth(design, dataset.persons)
        self.specification = MetricSpecification(config.sections.report, config, design, inputs.areas, areas)
        histogram = Histogram.from_dense(np.nan_to_num(published_counts, nan=NULL).astype(np.int64))
        properties = TableProperties(additive=False, non_negative=False, invariants=(), nulls="suppressed")
        self.published = PublishedTables(
            design, properties, (published_counts >= 0).all(), lambda table: {design.hierarchy.finest: histogram}
        )


def get_metrics_by_name(rows, level="all", table="all", category="all", size_class="all", **filters):
    """Return the value of each metric, by name, in the matching `rows` of a report."""
    matches = rows.filter(level=level, table=table, category=category, size_class=size_class, **filters)
    assert matches["metric"].is_unique().all()
    return dict(matches.select("metric", "value").rows())


def read_all_tables(release):
    return {name: release.table(name).rows() for name in release.table_names}


def update_checksums(public_directory):
    """Recompute the manifest's checksums, so that only the other checks of `verify` can detect a change."""
    manifest_path = public_directory / "manifest.json"
    manifest = json.loads(manifest_path.read_text())
    manifest["checksums"] = {
        str(path.relative_to(public_directory)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in public_directory.rglob("*")
        if path.is_file() and path.name != "manifest.json"
    }
    manifest_path.write_text(json.dumps(manifest))


def rewrite_parquet(public_directory, name, transform):
    """Apply `transform` to the Parquet file `name`, and update the manifest's checksums."""
    transform(pl.read_parquet(public_directory / name)).write_parquet(public_directory / name)
    update_checksums(public_directory)


def increment_count(row_index):
    """Return a transform that adds 1 to the count at `row_index`."""
    return lambda frame: frame.with_columns(pl.col("count") + (pl.int_range(pl.len()) == row_index))


def draw_samples(sampler, stream, size):
    """Return the first `size` draws of `stream`."""
    width = min(max(size, 1), 4096)
    output = np.empty((-(-size // width), width), np.int32)
    sampler.fill_rows(stream, 0, np.arange(len(output)), 0, width, output)
    return output.reshape(-1)[:size]
