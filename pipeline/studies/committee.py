"""Builds the page that opens a study: the finding, the frontier, each option's costs, and who gains and loses."""

import math
from collections.abc import Iterator, Mapping, Sequence
from string import ascii_uppercase

import polars as pl
from markupsafe import Markup

from pipeline.metrics.advantage.attack import ADVANTAGE
from pipeline.reports.formatting import format_number
from pipeline.reports.page import MetricIndex, PageTable, render_template
from pipeline.studies.accuracy_targets import describe_limit, describe_measure, is_met
from pipeline.studies.decision import (
    INVARIANTS,
    compare_options,
    exceeds_max_risk,
    find_frontier,
    get_position,
    list_advantages,
)
from pipeline.studies.frontier_chart import FrontierChart, Marker, Point, lay_out_chart
from pipeline.studies.impact_table import build_impact_table
from pipeline.studies.impacts import select_fund_level
from pipeline.studies.options import BOUND, COARSE_ERROR, FINE_ERROR, FLIPS, FUND, RISK, Option, RiskAxis, list_options
from pipeline.studies.scenarios import Study

_MAX_OPTIONS = 8  # more would not fit on one printed page
_MAX_TITLE_LENGTH = 40
_CRITERION_NAMES: dict[str | int, str] = {
    BOUND: "its guarantee",
    COARSE_ERROR: "larger areas",
    FUND: "funds",
    FLIPS: "districts",
    INVARIANTS: "keeping invariants",
}


class CommitteePage:
    """The comparison of a study's scenarios on `axis`. `indexes` are the estimates from `rows`.

    Attributes:
        heading: The finding, in one line.
        short_labels: By scenario name, its letter on this page, or a number if it is not shown.
    """

    def __init__(
        self, study: Study, rows: pl.DataFrame, indexes: Mapping[str, MetricIndex], axis: RiskAxis | None
    ) -> None:
        self._study, self._rows, self._axis, self._settings = study, rows, axis, study.settings
        self._specification, self._labels = study.scenarios[0].specification, study.scenarios[0].inputs.design.labels
        options, fine_level = list_options(study, rows, indexes, axis)
        self._fine_level = self._labels.get_level_title(fine_level or "")
        self._decision = decision = compare_options(options, study.settings)
        self._shown = sorted(self._select_options(), key=lambda option: option.measures.get(RISK, (math.inf,))[0])
        self._letters = dict(zip(self._shown, ascii_uppercase, strict=False))
        hidden = (option for option in decision.options if option not in self._letters)
        self.short_labels = {option.name: letter for option, letter in self._letters.items()}
        self.short_labels |= {option.name: str(number) for number, option in enumerate(hidden, 1)}
        self._has_requirement = bool(self._settings.target) or self._settings.max_risk is not None
        self._requirements = self._describe_requirements()
        if decision.recommended:
            self.heading = f"Recommended: {decision.recommended.name}"
        elif not decision.frontier:
            self.heading = "The options cannot be compared by risk and error"
        elif not decision.eligible:
            self.heading = "No option meets all requirements"
        else:
            self.heading = "The choice depends on the risk that you accept"

    def render_html(self) -> Markup:
        """Return the page as a fragment of HTML."""
        recommended = self._decision.recommended
        titles = {option.name: self._format_title(option) for option in self._shown}
        impacts, impact_note = build_impact_table(self._specification, self._rows, titles) or (None, None)
        return render_template(
            "study/committee.html",
            heading=f"Recommended: {titles[recommended.name]}" if recommended else self.heading,
            reasons=list(self._explain_finding()),
            recommended=recommended and titles[recommended.name],
            charts=self._lay_out_charts(),
            x_title=f"Error per 100 persons, by {self._fine_level}",
            y_title="Risk, %",
            options=self._build_option_table(),
            impacts=impacts,
            notes=dict(self._iterate_notes()) | ({"Gains and losses.": impact_note} if impact_note else {}),
        )

    def _describe_requirements(self) -> dict[str | int, str]:
        """Return the text of each requirement, by its criterion. An accuracy target's criterion is its index."""
        settings, requirements = self._settings, dict[str | int, str]()
        if settings.max_risk is not None:
            requirements[RISK] = f"risk at most {float(settings.max_risk):g}%"
        for index, target in enumerate(settings.target):
            requirements[index] = f"{describe_measure(target, self._labels)} {describe_limit(target)}"
        violated = dict.fromkeys(name for option in self._decision.options for name in option.violated_invariants)
        if violated:
            others = f" and {len(violated) - 1} more" if len(violated) > 1 else ""
            requirements[INVARIANTS] = f"the invariant “{next(iter(violated))}”{others}"
        return requirements

    def _select_options(self) -> list[Option]:
        """Return the options that fit the page: the recommended one, a finished release, the frontier, and others."""
        decision, frontier = self._decision, self._decision.frontier
        finished = next((option for option in decision.options if option.scenario.published), None)
        first = [option for option in (decision.recommended, finished) if option]
        count = min(len(frontier), _MAX_OPTIONS - len(first))
        spaced = [frontier[index * (len(frontier) - 1) // max(count - 1, 1)] for index in range(count)]
        others = sorted(decision.options, key=lambda option: option in decision.dominators)
        return list(dict.fromkeys([*first, *spaced, *others]))[:_MAX_OPTIONS]

    def _format_title(self, option: Option) -> str:
        name, half = option.name, _MAX_TITLE_LENGTH // 2
        name = name if len(name) <= _MAX_TITLE_LENGTH else f"{name[: half - 1]}…{name[-half:]}"
        return f"{self._letters[option]}. {name}" if option in self._letters else name

    def _refer_to(self, option: Option) -> str:
        return self._letters.get(option) or f"“{option.name}”"

    def _explain_finding(self) -> Iterator[str]:
        decision = self._decision
        if self._requirements:
            numbered = (f"({number}) {text}" for number, text in enumerate(self._requirements.values(), 1))
            yield f"The requirements: {'; '.join(numbered)}."
        if not decision.frontier:
            yield "That requires a measured risk, and a table that all scenarios publish at one level."
        elif option := decision.recommended:
            yield " ".join(self._explain_recommendation(option))
        elif not decision.eligible:
            yield "The table shows what each option fails. Relax a requirement, or add scenarios."
        else:
            steps = [
                f"{self._refer_to(option)} (risk {_format_risk(risk)}, error {format_number(error)})"
                for option in find_frontier(decision.eligible)
                if option in self._letters
                for risk, error in [get_position(option)]
            ]
            yield f"For the least error, take the last of these whose risk you accept: {', '.join(steps)}."
            yield "With a limit on risk (max_risk) or on error ([[target]]), this page would recommend one option."

    def _explain_recommendation(self, option: Option) -> Iterator[str]:
        (risk, error), letter = get_position(option), self._refer_to(option)
        rivals = sorted(set(self._decision.eligible) - {option}, key=lambda other: (get_position(other), other.name))
        if not rivals:
            yield f"{letter} is the only option that meets them, with a risk of {_format_risk(risk)}."
        elif self._settings.target:
            yield f"Of the {len(rivals) + 1} options that meet them, {letter} has the least risk: {_format_risk(risk)},"
            yield f"against {_format_risk(get_position(rivals[0])[0])} for {self._refer_to(rivals[0])}."
            if rivals[0].measures[RISK][1] <= option.measures[RISK][2]:
                yield "That difference is within the uncertainty, so compare their costs too."
        else:
            rival = min(rivals, key=lambda other: get_position(other)[1])
            yield f"Of the {len(rivals) + 1} options that meet them, {letter} has the least error:"
            rival_error = get_position(rival)[1]
            yield f"{format_number(error)}, against {format_number(rival_error)} for {self._refer_to(rival)}."
        if (budgets := option.scenario.budget_range) and (limits := [f"{float(x):g}" for x in budgets.limits]):
            yield f"Its budget is the smallest {budgets.key} from {' to '.join(limits)} that is accurate enough."
        costs = []
        if fund := option.measures.get(FUND):
            costs.append(f"misallocates {format_number(round(fund[0]))} of the fund")
        if flips := option.measures.get(FLIPS):
            costs.append(f"flips {_format_count(flips[0])} districts" if flips[0] else "flips no district")
        if costs:
            yield f"On average it {' and '.join(costs)}."
        if not option.scenario.inputs.steps.properties.guarantee:
            yield "It has no formal guarantee, so a stronger attack may learn more."

    def _list_failures(self, option: Option) -> list[str]:
        """Return the number of each requirement that `option` fails, with its worst value for an accuracy target."""
        remarks: dict[str | int, str] = {RISK: ""} if exceeds_max_risk(option, self._settings) else {}
        remarks |= {INVARIANTS: ""} if option.violated_invariants else {}
        for index, (target, value) in enumerate(zip(self._settings.target, option.target_values, strict=True)):
            if not is_met(target, value):
                remarks[index] = ", not measured" if value is None else f" at {format_number(value)}"
        return [f"({number}){remarks[name]}" for number, name in enumerate(self._requirements, 1) if name in remarks]

    def _describe_verdict(self, option: Option) -> str:
        decision, sentences = self._decision, []
        if option is decision.recommended:
            return "Recommended."
        if failures := self._list_failures(option):
            sentences.append(f"Fails {', '.join(failures)}.")
        elif self._has_requirement and option in decision.eligible:
            sentences.append(f"Meets all, with more {'risk' if self._settings.target else 'error'}.")
        if option in decision.dominators:
            sentences.append(f"Dominated by {self._refer_to(decision.dominators[option])}.")
        elif not {RISK, FINE_ERROR} <= option.measures.keys():
            sentences.append(
                "Not compared: its risk is not measured." if RISK not in option.measures else "Not compared."
            )
        elif option not in decision.frontier:
            rival = next(other for other in decision.frontier if get_position(other)[1] <= get_position(option)[1])
            criteria = list_advantages(option, rival, self._settings)
            merits = dict.fromkeys(_CRITERION_NAMES.get(name, "an accuracy target") for name in criteria)
            comparison = (
                f"Better than {{}} only in {' and '.join(merits)}." if merits else "Not clearly different from {}."
            )
            sentences.append(comparison.format(self._refer_to(rival)))
        return " ".join(sentences) or "On the frontier."

    def _build_option_table(self) -> PageTable:
        formats = {
            RISK: ("Risk (95% interval)", _format_interval),
            BOUND: ("Guaranteed limit on risk", lambda value: f"{math.ceil(value[0])}%"),
            FINE_ERROR: (f"Error by {self._fine_level}", lambda value: f"{value[0]:,.1f}"),
            COARSE_ERROR: ("Error in larger areas", lambda value: f"{value[0]:,.2f}"),
            FUND: ("Funds misallocated", lambda value: format_number(round(value[0]))),
            FLIPS: ("Districts flipped", lambda value: _format_count(value[0])),
        }
        formats = {name: item for name, item in formats.items() if any(name in o.measures for o in self._shown)}
        rows = []
        for option in self._shown:
            missing = {} if option.scenario.inputs.steps.properties.guarantee else {BOUND: "none"}
            cells = (
                format_value(option.measures[name])
                if name in option.measures
                else missing.get(name, format_number(None))
                for name, (_, format_value) in formats.items()
            )
            rows.append([self._format_title(option), *cells, self._describe_verdict(option)])
        total = len(self._decision.options)
        subject = "The options" if total == len(rows) else f"{len(rows)} of the {total} options"
        header = ["Option", *(heading for heading, _ in formats.values()), "Verdict"]
        remark = ". A verdict quotes the worst run" if self._settings.target else ""
        return PageTable(f"{subject}, from least to most risk{remark}", header, rows)

    def _lay_out_charts(self) -> dict[str, FrontierChart]:
        """Return a chart that names the options, and one for narrow screens that has only their letters."""
        decision, points, letters = self._decision, list[Point](), list[Point]()
        for option in (option for option in self._shown if {RISK, FINE_ERROR} <= option.measures.keys()):
            marker: Marker = "frontier" if option in decision.frontier else "other"
            marker = "dominated" if option in decision.dominators else marker
            error, risk = option.measures[FINE_ERROR][0], option.measures[RISK]
            points.append(Point(self._format_title(option), error, risk, marker, option is decision.recommended))
            letters.append(points[-1]._replace(label=self._letters[option]))
        if not points:
            return {}
        limit = None if self._settings.max_risk is None else float(self._settings.max_risk)
        return {"wide": lay_out_chart(points, limit, 720, 290), "narrow": lay_out_chart(letters, limit, 340, 290)}

    def _iterate_notes(self) -> Iterator[tuple[str, str]]:
        axis, specification, scenarios = self._axis, self._specification, self._study.scenarios
        if axis and axis.metric == ADVANTAGE:
            level = self._labels.get_level_title(axis.level)
            text = (
                f"is how much the release reveals of persons who are unique in their {level}, to a simulated attacker "
                "who knows all their neighbours: 0% is no more than if the person were left out, and 100% is no "
                "protection. A better attack could find more. The guaranteed limit holds against any attack, apart "
                "from what the invariants show. It rises with the budget (rho or epsilon), while the noise falls."
            )
            if len({tuple(table.name for table in item.inputs.design.tables) for item in scenarios}) > 1:
                text += " The options publish different tables, and each one's 100% is its own tables unprotected."
            yield "Risk", text
        elif axis:
            yield "Risk", f"is this measure: {axis.heading.lower()}. It includes ordinary statistical inference."
        if self._decision.frontier:
            text = "is the sum of all miscounts in a table per 100 persons, averaged over tables and runs."
            properties = [item.inputs.steps.properties for item in scenarios]
            text += " A suppressed count is taken as 0." if any(item.nulls != "none" for item in properties) else ""
            text += " Merged counts are split by estimate." if any(item.merged_threshold for item in properties) else ""
            yield "Error", text
        if self._decision.dominators:
            text = "means that another option is as good in all of the first table, and better in some respect."
            yield "Dominated", text
        costs = []
        if (fund := specification.settings.fund) and (fund_level := select_fund_level(specification)):
            title = self._labels.get_level_title(fund_level.name)
            costs.append(f"A fund of {float(fund.amount):,.0f} is shared by {title}, in proportion to the counts.")
        if (districts := specification.districts) and specification.groups:
            title = self._labels.get_level_title(districts.name)
            costs.append(f"One of the {len(districts)} districts ({title}) flips if its majority group changes.")
        if len(costs) < 2:
            costs.append("Set fund, districts and groups in the study to see both costs.")
        if any(item.inputs.config.sections.data.synthetic_households for item in scenarios):
            costs.append(
                "The households are synthetic, so the figures of a method that moves them are only indicative."
            )
        yield "Costs.", " ".join(costs)


def _format_risk(risk: float) -> str:
    return f"{max(risk, 0):.0f}%"


def _format_interval(risk: Sequence[float]) -> str:
    low, high = (min(max(bound, 0), 100) for bound in risk[1:])
    return f"{_format_risk(risk[0])} ({low:.0f}\N{EN DASH}{high:.0f})"


def _format_count(mean: float) -> str:
    return f"{round(mean, 1):,g}"
