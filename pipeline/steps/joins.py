"""What the methods with a formal guarantee share for tables of persons by household attributes."""

from collections.abc import Iterable

from geography import Level
from pipeline.model import Table
from pipeline.privacy.guarantee import round_up
from pipeline.privacy.mechanisms import DiscreteGaussian, Mechanism
from pipeline.steps.protocols import PlanSection


def describe_joins(mechanisms: Iterable[tuple[Table, Level, Mechanism]]) -> list[PlanSection]:
    """Return the plan section with the cost of each measurement of a join, or no section if there is none."""
    rows = [
        {
            "table": table.name,
            "level": level.name,
            "max_members": table.max_members,
            "rho" if isinstance(mechanism, DiscreteGaussian) else "epsilon": round_up(mechanism.cost, 6),
            "sigma": mechanism.standard_deviation,
        }
        for table, level, mechanism in mechanisms
    ]
    caption = (
        "Truncated joins. Members beyond max_members in a household are not measured. One person can change the cells "
        "of two households, so sigma is 2 * max_members times that of a table of persons at the same cost."
    )
    return [PlanSection("joins", caption, rows)] if rows else []
