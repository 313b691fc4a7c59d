import hashlib
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest

import pipeline
from pipeline.certificate import page
from pipeline.methods.registry import EXTERNAL_METHOD, METHODS
from pipeline.storage.manifest import read_manifest
from tests.samples import Town, update_checksums

FIXTURES = Path(__file__).parents[1] / "compatibility"
MANIFESTS = {
    **{path.parent.name: path for path in sorted(FIXTURES.glob("version_1/releases/*/public"))},
    **{f"{name}_2": FIXTURES / "version_2" / name for name in ("adaptive", "households", "noise", "topdown")},
}
MARKUP = '<img src="x"> & </title>'


class PageParser(HTMLParser):
    def __init__(self, content):
        super().__init__()
        self.tags, self.fragments = set(), []
        self.feed(content.decode())
        self.text = " ".join(" ".join(self.fragments).split())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.fragments.append(data)


def render_page(name, **overrides):
    return page.render_certificate(read_manifest(MANIFESTS[name]).model_copy(update={"publishable": True} | overrides))


def render_text(name, **overrides):
    return PageParser(render_page(name, **overrides)).text


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    town = Town(tmp_path_factory.mktemp("certificate"))
    config = town.load_config() | {"protect": [{"method": "noise", "rho": 1}], "invariants": {}}
    config["geography"] |= {"root_name": MARKUP, "titles": {"place": MARKUP}}
    config["attributes"]["home"] |= {"title": MARKUP, "labels": {"dorm": MARKUP}}
    config["tables"]["students"]["title"] = MARKUP
    return pipeline.run(config, town.output_directory, ledger=town.directory / "ledger.json", workers=1)


@pytest.fixture
def public_directory(release, tmp_path):
    return release.public.copy(tmp_path / "public")


def edit_manifest(public_directory, **values):
    path = public_directory / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
    update_checksums(public_directory)


def test_release_has_a_certificate_whose_user_text_is_escaped(release):
    parsed = PageParser(content := release.certificate.read_bytes())
    assert "Formal guarantee: differential privacy ρ = 1 " in parsed.text
    assert f"{MARKUP} (students) Persons by age ({MARKUP}: {MARKUP}) state, {MARKUP}" in parsed.text
    assert not parsed.tags & {"img", "script", "a"}
    assert not re.search(rb"https?:|url\(|@import", content)
    assert "certificate.html follows from the manifest" in pipeline.verify(release.public).checked


def test_edited_certificate_fails_even_with_an_updated_checksum(public_directory):
    path = public_directory / "certificate.html"
    path.write_bytes(path.read_bytes().replace("ρ = 1".encode(), "ρ = 0.1".encode()))
    with pytest.raises(pipeline.VerificationError, match=r"certificate\.html has changed"):
        pipeline.verify(public_directory)
    update_checksums(public_directory)
    with pytest.raises(pipeline.VerificationError, match=r"certificate\.html does not follow"):
        pipeline.verify(public_directory)
    edit_manifest(public_directory, certificate_version=None)
    with pytest.raises(pipeline.VerificationError, match=r"certificate\.html is not a file that this release"):
        pipeline.verify(public_directory)
    edit_manifest(public_directory, certificate_version=0)
    with pytest.raises(pipeline.VerificationError, match=r"manifest\.json is damaged"):
        pipeline.verify(public_directory)
    path.unlink()
    for version in (page.CERTIFICATE_VERSION, None):
        edit_manifest(public_directory, certificate_version=version)
        with pytest.raises(pipeline.VerificationError, match=r"certificate\.html is missing"):
            pipeline.verify(public_directory)


def test_certificate_of_another_version(public_directory, monkeypatch):
    monkeypatch.setattr(page, "CERTIFICATE_VERSION", later_version := page.CERTIFICATE_VERSION + 1)
    monkeypatch.setattr(page, "render_certificate", lambda manifest: b"a later template")
    assert "earlier version, and was not compared" in pipeline.verify(public_directory).checked[-1]
    edit_manifest(public_directory, certificate_version=later_version + 1)
    with pytest.raises(pipeline.InputError, match="needs a later tallyveil"):
        pipeline.verify(public_directory)


def test_release_without_a_certificate_verifies():
    assert pipeline.Release.open(MANIFESTS["swap"]).certificate is None
    assert not any("certificate" in check for check in pipeline.verify(MANIFESTS["swap"]).checked)


@pytest.mark.parametrize("name", MANIFESTS)
def test_guarantee_is_claimed_only_by_an_unseeded_formal_release(name):
    text, seeded_text = render_text(name), render_text(name, publishable=False)
    guarantee = read_manifest(MANIFESTS[name]).guarantee
    assert ("Formal guarantee: differential" in text) is ("No formal guarantee" not in text) is bool(guarantee)
    if guarantee:
        rho, epsilon = (re.search(rf"{key} = ([\d.]+)", guarantee.statement)[1] for key in ("rho", "epsilon"))
        assert f"ρ = {rho} " in text
        assert f"ε = {epsilon} " in text
    assert "NOT PUBLISHABLE" not in text
    assert "NOT PUBLISHABLE Do not publish" in seeded_text
    assert "No formal guarantee" in seeded_text
    assert not re.search("Formal guarantee|claims", seeded_text)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("linked", "Counts of persons 0.5 The earlier release that it repeats 1 Total 1.5"),
        ("linked", "Through the earlier release: total exact by region"),
        ("topdown", "nation 6.4% region 12.0% district 81.6%"),
        ("topdown", "Total persons in each region, exact"),
        ("households_2", "Counts of persons 0.5 Households 0.5 Total 1"),
        ("noise", "at most 37% of cases"),  # 5% times exp(2)
        ("swap", "Its settings are confidential. The tables are exact counts of the resulting records."),
        ("public_use", "but can still be singled out by its district, sex, income"),
    ],
)
def test_page_restates_the_manifest(name, expected):
    assert expected in render_text(name)


def describe_coarsening(**settings):
    properties = read_manifest(MANIFESTS["swap"]).table_properties | {"merged_threshold": 4}
    return {"steps": [{"method": "coarsen", "threshold": 4, **settings}], "table_properties": properties}


def test_ranges_are_described_only_if_they_are_published():
    assert "ranges/" not in PageParser(render_page("swap", **describe_coarsening())).text
    text = PageParser(render_page("swap", **describe_coarsening(ranges=True))).text
    assert "ranges/ give a lower and an upper bound" in text
    assert "no upper bound is from 1 to below 4" in text


def test_output_of_this_version_never_changes():
    """Stored certificates would fail `verify`. After a deliberate change, raise the version and replace the digest."""
    pages = [render_page(name, publishable=publishable) for name in MANIFESTS for publishable in (True, False)]
    methods = [
        *("topdown", "swap", "recode", "sample", "amount_noise", "pram", "k_anonymity", "synthesise", "tabulate"),
        *("cellkey", "suppress", "coarsen", "random_round", "controlled_round", "small_count_round", "noise"),
        *("nearest_round", "suppress_1980", "permanent_noise", "split_sample", EXTERNAL_METHOD),
    ]
    assert set(methods) <= {*METHODS, EXTERNAL_METHOD}
    pages.append(render_page("swap", steps=[{"method": method} for method in methods]))
    pages.append(render_page("swap", **describe_coarsening(ranges=True)))
    assert (page.CERTIFICATE_VERSION, hashlib.sha256(b"".join(pages)).hexdigest()[:16]) == (1, "91d7a6545ee67d27")
