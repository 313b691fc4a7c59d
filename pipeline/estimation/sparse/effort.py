"""How much work the `entropic` estimator spends on the last percent of accuracy."""

from typing import NamedTuple

from pipeline.estimation.sparse.fit import TOLERANCE


class Effort(NamedTuple):
    """Thresholds below which work is skipped. The defaults are for an estimate that is published as it is.

    Attributes:
        min_information: Below the root, a batch reads no cell on demand unless one of those queries would remove this
            share of the prior's variance.
        tolerance: Of the root mean square residual of any whole query, in standard deviations of its noise.
        min_exchange_gain: As in `RoundedSums`.
        rounds_margins: Whether rounding also follows the measured queries that are sums of a published table.
    """

    min_information: float = 0.0
    tolerance: float = TOLERANCE
    min_exchange_gain: float = 0.0
    rounds_margins: bool = True


# Households are only targets for the assignment of persons, have no microdata, and have no group quarters to locate.
HOUSEHOLD_EFFORT = Effort(min_information=0.05, tolerance=0.15, min_exchange_gain=0.12, rounds_margins=False)
