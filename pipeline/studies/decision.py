"""Which options are dominated, which are on the risk-utility frontier, and which one the requirements select."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.reports.charts import Estimate
from pipeline.studies.accuracy_targets import is_met
from pipeline.studies.options import BOUND, FINE_ERROR, RISK, Option
from pipeline.studies.settings import StudySettings

INVARIANTS = "invariants"
_NO_BOUND = 100


@dataclass(frozen=True, eq=False)
class Decision:
    """The comparison of `options`.

    Attributes:
        frontier: By ascending risk, the options that no other matches in both `RISK` and `FINE_ERROR`.
        dominators: For each dominated option, an undominated one that is as good in all respects and better in one.
        eligible: The options with a measured risk that meet every requirement and keep the invariants.
        recommended: The eligible option of least risk, or of least error if the only requirement is `max_risk`. None if
            the study states no requirement.
    """

    options: Sequence[Option]
    frontier: Sequence[Option]
    dominators: dict[Option, Option]
    eligible: Sequence[Option]
    recommended: Option | None


def compare_options(options: Sequence[Option], settings: StudySettings) -> Decision:
    """Return the decision that `options` support under the requirements in `settings`."""
    plotted = [option for option in options if {RISK, FINE_ERROR} <= option.measures.keys()]
    plotted.sort(key=get_position)
    rivals = {option: [other for other in plotted if is_dominated(option, other, settings)] for option in plotted}
    dominators = {
        option: next((other for other in others if not rivals[other]), others[0])
        for option, others in rivals.items()
        if others
    }
    eligible = [
        option
        for option in plotted
        if all(map(is_met, settings.target, option.target_values, strict=True))
        and not option.violated_invariants
        and not exceeds_max_risk(option, settings)
    ]
    candidates = [option for option in eligible if dominators.get(option) not in eligible]
    if not settings.target:
        candidates.sort(key=lambda option: get_position(option)[::-1])
    has_requirement = bool(settings.target) or settings.max_risk is not None
    recommended = candidates[0] if has_requirement and candidates else None
    return Decision(options, find_frontier(plotted), dominators, eligible, recommended)


def find_frontier(options: Sequence[Option]) -> list[Option]:
    """Return, by ascending risk, the options that have less error than any with no more risk."""
    frontier: list[Option] = []
    for option in sorted(options, key=get_position):
        if not frontier or get_position(option)[1] < get_position(frontier[-1])[1]:
            frontier.append(option)
    return frontier


def get_position(option: Option) -> tuple[float, float]:
    """Return the mean risk and the mean error of an option that has both."""
    return option.measures[RISK][0], option.measures[FINE_ERROR][0]


def exceeds_max_risk(option: Option, settings: StudySettings) -> bool:
    """Whether the upper end of the option's interval of risk is above `max_risk`, if that is set."""
    risk = option.measures.get(RISK)
    return bool(risk and settings.max_risk is not None and min(risk[2], 100) > settings.max_risk)


def list_advantages(option: Option, other: Option, settings: StudySettings) -> list[str | int]:
    """Return the measures in which the mean of `option` is below that of `other`. An accuracy target is its index."""
    own, others = (_get_criteria(item, settings) for item in (option, other))
    return [name for name in own if name not in others or own[name][0] < others[name][0]]


def is_dominated(option: Option, other: Option, settings: StudySettings) -> bool:
    """Whether `other` is as good as `option` in every measure, and better in one by more than both intervals."""
    own, others = (_get_criteria(item, settings) for item in (option, other))
    return not list_advantages(option, other, settings) and any(others[name][2] < own[name][1] for name in own)


def _get_criteria(option: Option, settings: StudySettings) -> dict[str | int, Estimate]:
    """Return the measures of `option`, with its bound in whole percent, and 1 for each requirement that it fails."""
    constants: dict[str | int, float] = {
        BOUND: round(option.measures.get(BOUND, (_NO_BOUND,))[0]),
        INVARIANTS: bool(option.violated_invariants),
    }
    constants |= {
        index: not is_met(target, option.target_values[index]) for index, target in enumerate(settings.target)
    }
    measures: dict[str | int, Estimate] = dict(option.measures.items())
    return measures | {name: (value, value, value) for name, value in constants.items()}
