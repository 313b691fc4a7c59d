"""Which steps may follow which, and which tables and invariants they allow."""

from collections.abc import Sequence
from itertools import product

from pipeline.errors import InputError
from pipeline.model import Design, Table
from pipeline.model.membership import list_member_limits
from pipeline.model.records import AMOUNT, AREA
from pipeline.steps.generalisation import create_coarsened_query
from pipeline.steps.protocols import RecordStep, Step, TableProperties, TableStep

NamedSteps = Sequence[tuple[str, RecordStep]]


def validate_sequence(design: Design, steps: NamedSteps) -> None:
    """Raise `InputError` for a sequence of record `steps` that cannot run, even in a study."""
    generalised: set[str] = set()
    household_tables = [table for table in design.tables if table.universe == "households"]
    for index, (name, step) in enumerate(steps):
        for table in household_tables:
            if step.splits_households or not step.can_preserve_categories(table.query):
                raise InputError(f"{name} treats household members apart, so the table {table.name} cannot count them")
        if design.needs_household_ids and not _can_preserve_households(design, step):
            raise InputError(
                f"{name} changes the members or the attributes that define households, so household attributes would "
                "disclose the original ones. Drop those attributes and data.householder, or use another method"
            )
        if repeated := generalised & set(step.generalisation):
            raise InputError(f"{name} generalises {min(repeated).rstrip(':')}, as an earlier step does. Use one step")
        generalised |= set(step.generalisation)
        for previous_name, previous in steps[:index]:
            if previous.copy_count > 1 and (step.copy_count > 1 or step.minimum_count_queries):
                raise InputError(f"{name} cannot follow the several copies of {previous_name}. Put it first")
            drops_members = previous.splits_households and previous.drops_records
            if step.requires_household_ids and drops_members and not previous.is_per_record:
                raise InputError(f"{name} needs complete households, so it must come before {previous_name}")


def _can_preserve_households(design: Design, step: RecordStep) -> bool:
    return not step.splits_households and all(map(step.can_preserve_categories, design.households.defining_queries))


def validate_publishable_sequence(
    design: Design, steps: NamedSteps, method: str, table_step: TableStep, properties: TableProperties
) -> None:
    """Raise `InputError` if the steps break an invariant or each other's guarantees, or cannot produce the outputs."""
    for invariant in design.invariants:
        results = [(name, step.can_preserve_invariant(invariant)) for name, step in steps]
        is_declared = invariant.invariant_type in properties.invariants
        results.append((method, is_declared and table_step.can_preserve_invariant(invariant)))
        for position, (name, is_preserved) in enumerate(results, 1):
            if not is_preserved:
                raise InputError(
                    f"protect[{position}]: {name} cannot keep the invariant: {invariant.name}. "
                    "Drop it, or use another method"
                )
    for position, (name, step) in enumerate(steps, 1):
        if properties.guarantee and not step.is_per_record:
            raise InputError(
                f"{name} looks at the data, so one changed record can change many, and the guarantee of {method} would "
                "not hold after it. Use one of the two"
            )
        for later_name, other in steps[position:]:
            added = other.coverage.randomised - step.coverage.randomised
            if step.copy_count > 1 and any(column.startswith(AMOUNT) for column in added):
                cause = f"{later_name} would perturb one true amount again in each copy of {name}"
                raise InputError(f"{cause}, and the copies together would disclose it. Put it first")
            if not all(other.can_preserve_counts(*counts) for counts in step.minimum_count_queries):
                guarantee = step.guarantee_statement
                raise InputError(f"{later_name} would undo what {name} ensures ({guarantee}). Put it first")
        _validate_granularity(design, [*design.tables, *properties.extra_tables], name, step)
    output = design.sections.output
    if unsupported := design.universes.keys() - table_step.supported_universes:
        name = min(unsupported).replace("_", " ")
        raise InputError(f"{method} cannot protect {name}. Drop their tables or section, or use another method")
    if output.microdata and not table_step.supports_microdata:
        remedy = "Drop it or use public_use"
        raise InputError(f"output.microdata: {method} makes no records that may be published. {remedy}")
    if output.populated and not table_step.supports_populated_flags:
        raise InputError(
            f"output.populated: true flags would weaken the protection of {method}. Drop it, or use cellkey"
        )
    others = [name for name, step in steps if not step.updates_input_rows]
    if output.populated and others:  # a swap keeps the number of households in each area
        cause = f"the flags are those of the input, so they would undo {others[0]}"
        raise InputError(f"output.populated: {cause}. Use only swap before {method}, or drop populated")
    if table_step.serves_requests and others:
        cause = f"{others[0]} restricts the tables that may follow it, and a request can name any"
        raise InputError(f"on_demand: {cause}. Use only swap before {method}, or drop on_demand")
    if output.public_use and not table_step.is_plain_tabulation:
        raise InputError(f"output.public_use: the file would undo the protection of {method}. Use record steps alone")


def validate_member_rules(design: Design, steps: NamedSteps) -> None:
    """Raise `InputError` if a step can break a declared rule, which would then hold only for the true records."""
    for (name, step), limit in product(steps, list_member_limits(design)):
        if not step.can_preserve_categories(limit.persons):
            location = f"attributes.{design.schema.attributes[limit.attribute].name}.members"
            raise InputError(
                f"{location}: {name} can break the rule that {limit.name}, so exact tables would show what it changed. "
                "Apply it to other attributes, or end with a table step such as cellkey"
            )


def get_effective_guarantee(step: RecordStep, steps: Sequence[Step]) -> str:
    """Return the guarantee that `step` may state: "none" if another of `steps` depends on its `secret_columns`."""
    secret, previous = {name.casefold() for name in step.secret_columns}, steps[: steps.index(step)]
    is_read = any(column.name.casefold() in secret for other in steps for column in other.columns.values())
    data_dependent = [other for other in steps if isinstance(other, RecordStep) and not other.is_per_record]
    is_seen = bool(secret) and any(other in previous or not other.minimum_count_queries for other in data_dependent)
    return "none" if is_read or is_seen else step.guarantee_statement


def _validate_granularity(design: Design, tables: Sequence[Table], name: str, step: RecordStep) -> None:
    """Raise `InputError` if any of `tables` or any record file is finer than the generalisation of `step`."""
    hierarchy, groupings = design.hierarchy, {key: value for key, value in step.generalisation.items() if key != AREA}
    coarsest = create_coarsened_query(design, groupings)
    level = design.get_level(step.generalisation.get(AREA, hierarchy.finest.name))
    columns = design.sections.output.public_use
    off_spine = [other for other in hierarchy.levels if other.name in columns and other not in hierarchy.spine]
    outputs = [(f"the table {table.name}", table.query, table.levels) for table in tables]
    attributes = [column for column in columns if column in design.schema and column not in groupings]
    outputs += [(f"the column {column}", design.schema.parse_query(column), ()) for column in attributes]
    outputs += [(f"the column {other.name}", coarsest, (other,)) for other in off_spine]
    if design.sections.output.microdata:
        outputs.append(("output.microdata", design.schema.detailed, (hierarchy.finest,)))
    for label, query, levels in outputs:
        if not coarsest.is_refinement_of(query):
            raise InputError(f"{label} has categories that {name} may merge. Use {', '.join(groupings.values())} there")
        finer = [other.name for other in levels if hierarchy.nest_level(level, other) is None]
        if finer and AREA in step.generalisation:
            raise InputError(f"{label} has the level {finer[0]}, and {name} leaves only {level.name}. List its levels")
