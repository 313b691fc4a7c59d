"""A small population with many unique persons, and the attack on it."""

import numpy as np
import polars as pl

from pipeline.metrics.advantage.attack import select_targets
from pipeline.metrics.advantage.targets import remove_persons
from pipeline.privacy.keys import Key
from pipeline.runtime.workers import Resources
from pipeline.studies.scenarios import Study
from pipeline.studies.simulation import RunContext, simulate_release

CELL_KEY = {"method": "cellkey", "max_noise": 2, "variance": "1"}


def create_inputs(block_count):
    """Return a config without paths, and the `data` and `geography` frames, with about 8 persons in each block."""
    generator, blocks = np.random.default_rng(0), [f"{index // 10:02}{index % 10}" for index in range(block_count)]
    shares, size = 1 / np.arange(1, 9) ** 1.5, 8 * block_count
    persons = {
        "geoid": generator.choice(blocks, size),
        "sex": generator.choice(["f", "m"], size),
        "origin": generator.choice(list("abcdefgh"), size, p=shares / shares.sum()),
    }
    config = {
        "geography": {"code": "geoid", "levels": {"county": 2, "block": 3}},
        "attributes": {"sex": {"values": ["f", "m"]}, "origin": {"values": list("abcdefgh")}},
        "tables": {"total": "total", "origin": "origin", "full": "sex * origin"},
        "data": {},
        "protect": [{"method": "noise", "rho": 1}],
    }
    return config, {"data": pl.DataFrame(persons), "geography": pl.DataFrame({"geoid": blocks})}


class AttackCase:
    """One scenario of `steps`, with its targets. `overrides` replace sections of the config."""

    def __init__(self, directory, steps, block_count, sample_size=6000, **overrides):
        config, frames = create_inputs(block_count)
        scenario = {"name": "a", "config": config | overrides, "protect": steps}
        study = Study({"known": ["sex"], "scenario": [scenario]}, frames["geography"])
        ((self.scenario, self.dataset),) = study.read_datasets(frames["data"]).items()
        self.design, self.records, risk = self.scenario.inputs.design, self.dataset.persons, self.scenario.risk
        self.targets = select_targets(self.design, self.records, risk.level, risk.known, sample_size, seed=1)
        self._context = RunContext(directory, Resources(1))

    def make_release(self, is_absent=None):
        """Return the release without the targets that `is_absent` marks."""
        rows = [] if is_absent is None else self.targets.rows[is_absent]
        dataset = remove_persons(self.design, self.dataset, np.array(rows, int))
        with simulate_release(self.scenario, dataset, Key.from_seed(1), self._context) as (release, _):
            return release
