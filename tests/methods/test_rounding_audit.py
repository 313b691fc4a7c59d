"""Randomly rounded tables are published only if no total determines a small count."""

import polars as pl
import pytest

import pipeline
from pipeline.privacy.keys import Key

LAYOUTS = {
    "margin": {"t": {"query": "category", "margins": True, "levels": "nation"}},
    "level": {"t": "total"},
    "table": {"t": {"query": "category", "levels": "nation"}, "u": {"query": "total", "levels": "nation"}},
}


@pytest.mark.parametrize("tables", LAYOUTS.values(), ids=LAYOUTS)
def test_exactly_the_roundings_that_determine_three_ones_are_rejected(tmp_path, monkeypatch, tables):
    persons = pl.DataFrame({"town": list("abc"), "category": list("xyz")})
    config = {
        "geography": {"levels": ["town"]},
        "attributes": {"category": {"values": list("xyz")}},
        "tables": {
            name: ({"query": table} if isinstance(table, str) else table) | {"zeros": True}
            for name, table in tables.items()
        },
        "protect": [{"method": "random_round", "base": 2}],
    }
    inputs, rejected_count = {"data": persons, "geography": persons.select("town")}, 0
    for seed in range(40):
        seeded = pipeline.run(config, tmp_path / f"seeded-{seed}", seed=seed, **inputs)
        counts = sorted(count for name in tables for count in seeded.table(name)["count"])
        monkeypatch.setattr(Key, "from_entropy", lambda seed=seed: Key.from_seed(seed))
        # Three cells of at least 1 with a total of at most 3, or of at most 1 with a total of at least 3.
        if counts in ([2, 2, 2, 2], [0, 0, 0, 4]):
            rejected_count += 1
            with pytest.raises(pipeline.InputError, match="determine a count below 3"):
                pipeline.run(config, tmp_path / str(seed), ledger=tmp_path / f"{seed}.json", **inputs)
        elif any(counts):
            assert pipeline.run(config, tmp_path / str(seed), ledger=tmp_path / f"{seed}.json", **inputs).publishable
    assert rejected_count
