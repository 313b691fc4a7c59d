"""No method without a formal guarantee discloses a protected value in a release that `run` calls publishable."""

import json
import os
import tempfile
from pathlib import Path
from random import Random
from unittest import mock

import hypothesis
import pytest
from hypothesis import strategies

import pipeline
from tests.disclosure.auditor import audit_further_release, audit_release, read_publication
from tests.disclosure.cells import AtomSpace
from tests.disclosure.scenarios import RECORD_METHODS, TABLE_METHODS, draw_further_release, draw_scenario

EXAMPLE_COUNT = 20
MIN_RELEASED_SHARE = 0.25


def publish_scenario(scenario, space, directory, name):
    """Run `scenario` unseeded on the ledger in `directory`. Return its publication, or None if it is refused."""
    config = scenario.write_inputs(directory / f"{name}-input")
    public_directory = directory / name / "public"
    try:
        pipeline.run(config, directory / name, ledger=directory / "ledger.json", workers=1)
    except pipeline.InputError as error:
        hypothesis.note(f"the {name} release was refused: {error}")
        assert not public_directory.exists()
        return None
    assert json.loads((public_directory / "manifest.json").read_text())["publishable"]
    return read_publication(scenario, space, public_directory)


def audit_example(method, seed, directory):
    """Return a random scenario, and the disclosures of up to two releases of it, or None if the first is refused."""
    random = Random(f"{method} {seed}")
    scenario = draw_scenario(method, random)
    further_scenario, omitted_person = draw_further_release(scenario, random)
    hypothesis.note(f"steps: {scenario.steps}\ntables: {scenario.tables}\nfurther tables: {further_scenario.tables}")
    space = AtomSpace(scenario)
    with mock.patch.object(os, "urandom", random.randbytes):
        first = publish_scenario(scenario, space, directory, "first")
        if first is None:
            return scenario, None
        second = publish_scenario(further_scenario, space, directory, "second")
    disclosures = list(audit_release(scenario, space, first))
    if second is not None:
        further_disclosures = audit_further_release(scenario, space, first, second, omitted_person)
        disclosures += [f"second release, {message}" for message in further_disclosures]
    return scenario, disclosures


@pytest.mark.parametrize("method", RECORD_METHODS + TABLE_METHODS)
def test_publishable_release_discloses_nothing(method, tmp_path):
    released_scenarios = []
    # Small count rounding publishes a population without small cells, whatever the tables, so few examples cover it.
    # permanent_noise and split_sample share their checks of counts with amount_noise.
    example_count = {"small_count_round": 6, "permanent_noise": 4, "split_sample": 4}.get(method, EXAMPLE_COUNT)

    # A smaller seed is not a simpler example, so there is no shrink phase.
    @hypothesis.seed(0)
    @hypothesis.settings(max_examples=example_count, phases=[hypothesis.Phase.generate])
    @hypothesis.given(seed=strategies.integers(0, 2**32))
    def check_example(seed):
        with tempfile.TemporaryDirectory(dir=tmp_path) as directory:
            scenario, disclosures = audit_example(method, seed, Path(directory))
        if disclosures is not None:
            released_scenarios.append(scenario)
        assert not disclosures, "\n".join(disclosures)

    check_example()
    released_count = len(released_scenarios)
    assert released_count >= MIN_RELEASED_SHARE * example_count, f"{released_count} of {example_count} were released"
    if method in ("pram", "synthesise"):
        assert any(scenario.has_structural_zero for scenario in released_scenarios)
    if method in ("amount_noise", "permanent_noise", "split_sample", "cellkey", "suppress"):
        assert any(scenario.has_sums for scenario in released_scenarios)
