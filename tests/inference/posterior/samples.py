"""A release with two strata and almost no noise, for the tests of the prior."""

import numpy as np
import polars as pl

import pipeline
from pipeline.inference.posterior.prior import Entries, HierarchicalPrior
from pipeline.inference.posterior.source import create_model_builder
from pipeline.release.reader import ReleaseReader

WARM_UP_COUNT = 40


def build_model(release):
    builder = create_model_builder(ReleaseReader.from_directory(release.public), "persons")
    return builder.build_model(builder.design.schema.detailed)


def warm_up_prior(counts, units, output_directory, rng, tracts=None):
    """Return the prior of `counts` [block, 12] after a warm-up, and the prior of the counts at each iteration.

    The last 6 cells are the stratum of a bound with `units`. `tracts` has each block's parent, if there is that level.
    """
    blocks, cells = np.nonzero(counts)
    config = {
        "data": {"count": "n"},
        "geography": {"levels": ["block"] if tracts is None else ["tract", "block"]},
        "attributes": {"x": {"values": [0, 1]}, "y": {"values": list(range(6))}},
        "tables": {"both": "x * y"},
        "invariants": {"bound": [{"where": {"x": "1"}, "units": "units", "per_unit": [0, 999]}]},
        "protect": [{"method": "topdown", "rho": "500", "estimator": "pooled", "publish_measurements": True}],
    }
    persons = pl.DataFrame({"block": blocks, "x": cells // 6, "y": cells % 6, "n": counts[blocks, cells]})
    areas = pl.DataFrame({"block": range(len(counts)), "units": units})
    if tracts is not None:
        areas = areas.with_columns(tract=pl.Series(tracts).cast(pl.String).str.zfill(3))
    model = build_model(pipeline.run(config, output_directory, data=persons, geography=areas, seed=0))
    prior, initial, count_priors = HierarchicalPrior(model, rng), model.initial_counts, []
    for _ in range(WARM_UP_COUNT):
        prior.update_parameters(
            Entries(initial.areas, initial.cells.astype(np.int64), initial.counts), learns=True, adapts=True
        )
        count_priors.append(prior.get_count_prior())
    return prior, count_priors
