"""The sections of the certificate on the formal guarantee and its budget."""

import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

from pipeline.certificate.markup import Content, create_list, create_table
from pipeline.methods.registry import EXTERNAL_METHOD
from pipeline.model.labels import Labels
from pipeline.privacy.guarantee import Guarantee, round_up
from pipeline.storage.manifest import Manifest, StoredGuarantee

# The keys of a step's settings that these sections restate.
BUDGET_KEYS = ("rho", "epsilon", "delta", "levels", "weights", "households", "housing", "adaptive")
_OTHER_COMPONENTS = {
    "households": "households",
    "housing": "housing units",
    "joins_share": "persons by household attributes",
    "adaptive": "tables of adaptive detail",
    "magnitude": "sums",
}
_SIGNIFICANCE_PERCENT = 5
_WEAK_POWER_PERCENT = 80


def describe_guarantee(manifest: Manifest) -> Iterator[Content]:
    """Yield the section that states the guarantee and its limits, or that there is none."""
    guarantee = manifest.guarantee
    if not guarantee or not manifest.publishable:
        reason = _explain_absence(manifest)
        yield t'<section class="warning">\n<h2>No formal guarantee</h2>\n<p>{reason}</p>\n</section>\n'
        return
    yield t"<section>\n<h2>Formal guarantee: differential privacy</h2>\n"
    epsilon, rho = round_up(Fraction(str(guarantee.epsilon)), 6), round_up(guarantee.rho, 7)
    if guarantee.definition == "pure DP":
        figures = [(f"ε = {epsilon}", "pure differential privacy"), (f"ρ = {rho}", "as zCDP")]
    else:
        delta = f"{float(round_up(guarantee.delta, 6)):g}"
        figures = [(f"ρ = {rho}", "zero-concentrated (zCDP)"), (f"ε = {epsilon}", f"at δ = {delta}")]
    yield t'<p class="figures">{[t"<span><b>{figure}</b> {note}</span> " for figure, note in figures]}</p>\n'
    yield (
        t"<p>These limit what this release reveals about one person, whatever else a reader knows. Smaller values "
        t"protect more. They hold between any two valid datasets that differ in one person's record and agree on all "
        t"that is published without protection, as listed below.</p>\n<p>{_describe_power(guarantee)}</p>\n"
    )
    yield create_list(_list_limits(guarantee))
    yield t"</section>\n"


def describe_budget(manifest: Manifest, labels: Labels) -> Iterator[Content]:
    """Yield the section on how the budget is divided, if the release has one."""
    if not (guarantee := manifest.guarantee):
        return
    step = manifest.steps[-1]
    caveat = "" if manifest.publishable else ", which the seed makes void"
    yield t'<section>\n<h2>Budget{caveat}</h2>\n<div class="columns">\n'
    if "levels" in step:
        yield create_table(["Spent on", "ρ"], _list_components(manifest, guarantee.rho), is_numeric=True)
        yield _create_level_table(step, labels)
    if "weights" in step:
        rows = [(labels.get_table_title(name), share) for name, share in _format_shares(step["weights"]).items()]
        yield create_table(["Table", "Share"], rows, is_numeric=True)
    if guarantee.household_rho:
        rows = [(f"up to {size}", round_up(rho, 4)) for size, rho in guarantee.household_rho.items()]
        yield create_table(["Members", "ρ of a whole household"], rows, is_numeric=True)
    yield t"</div>\n</section>\n"


def _explain_absence(manifest: Manifest) -> str:
    if manifest.guarantee:
        return f"The seed removes it. Without a seed, the same settings give {manifest.guarantee.statement}."
    if manifest.method == EXTERNAL_METHOD:
        return "Another system drew the noise, so this release states no guarantee. Ask that system's operator."
    return (
        "This release is not differentially private, and has no privacy budget. Its method addresses particular "
        "risks, and sets no limit on what a reader with other information can learn about a person."
    )


def _describe_power(stored: StoredGuarantee) -> str:
    pure_epsilon = Fraction(str(stored.epsilon)) if stored.definition == "pure DP" else None
    power = Guarantee(stored.rho, stored.delta, pure_epsilon).compute_max_power(_SIGNIFICANCE_PERCENT / 100)
    percent = math.ceil(100 * power)
    text = (
        "Suppose that an attacker knows all other records, and must decide whether one person's record is A or B, "
        f"both of which fit the invariants. An attacker who wrongly says A in {_SIGNIFICANCE_PERCENT}% of cases can "
        f"rightly say A in at most {percent}% of cases, against {_SIGNIFICANCE_PERCENT}% without the release."
    )
    return f"{text} At this budget, that is a weak limit." if percent >= _WEAK_POWER_PERCENT else text


def _list_limits(guarantee: StoredGuarantee) -> list[str]:
    households = " The budget below gives the figure for a household." if guarantee.household_rho else ""
    return [
        "The invariants are not covered. They can disclose by themselves, the more so the more detailed they are.",
        f"A group is protected less than one person: for k persons, ρ is up to k² times as large.{households}",
        "Other releases of the same persons add to the privacy loss, unless the budget below lists them.",
        "The lists of areas and categories, and the settings, must have been chosen without the confidential records.",
        "Statistical inference remains possible, such as predicting a person's traits from those of neighbours.",
    ]


def _list_components(manifest: Manifest, total_rho: Fraction) -> list[tuple[str, str]]:
    """Return the rho of persons, of all other measurements together, and of a linked release."""
    step = manifest.steps[-1]
    step_rho, persons_rho = Fraction(step["rho"]), sum(Fraction(level["weight"]) for level in step["levels"].values())
    others = ", ".join(name for key, name in _OTHER_COMPONENTS.items() if step.get(key)) or "other measurements"
    rhos = {
        "Counts of persons": Fraction(persons_rho),
        others.capitalize(): step_rho - persons_rho,
        "The earlier release that it repeats": total_rho - step_rho,
    }
    rows = [(name, round_up(rho, 7)) for name, rho in rhos.items() if rho]
    return rows if len(rows) == 1 else [*rows, ("Total", round_up(total_rho, 7))]


def _create_level_table(step: Mapping[str, Any], labels: Labels) -> Content:
    columns = {}
    for heading, settings in {
        "persons": step,
        "households": step.get("households"),
        "housing units": step.get("housing"),
    }.items():
        if settings:
            levels = settings["levels"].items()
            weights = {name: level["weight"] if isinstance(level, dict) else level for name, level in levels}
            columns[f"Share for {heading}"] = _format_shares(weights)
    names = dict.fromkeys(name for shares in columns.values() for name in shares)
    rows = [[labels.get_level_title(name), *(shares.get(name, "0%") for shares in columns.values())] for name in names]
    return create_table(["Level", *columns], rows, is_numeric=True)


def _format_shares(weights: Mapping[str, str]) -> dict[str, str]:
    total = sum(map(Fraction, weights.values())) or 1
    return {name: f"{Fraction(weight) / total:.1%}" for name, weight in weights.items()}
