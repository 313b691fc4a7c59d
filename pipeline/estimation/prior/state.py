"""The parameters of the prior, and the layout of a sibling group's state.

The state is two plain arrays with constant indices, since those are the cheapest to pass to compiled code.
"""

from typing import NamedTuple

from geography.arrays import Floats

# [layer, sibling, position]. A Gaussian is stored as a precision and an *information*, the precision times the mean.
MEAN, VARIANCE = 0, 1  # of the count, given the measurements and all sites
SITE_PRECISION, SITE_INFORMATION = 2, 3  # the site that approximates the count's prior
CAVITY_PRECISION, CAVITY_INFORMATION = 4, 5  # of the count, from everything except its site
RATE, LOG_RATE = 6, 7  # the expected count, given the other cells; the mean of its shared effects
SHARED_VARIANCE, EFFECT_VARIANCE = 8, 9  # of those effects; and including the categories that are too small to share
RATE_PRECISION, RATE_INFORMATION = 10, 11  # the site that approximates the likelihood of the log rate
LAYER_COUNT = 12

# [stratum, sibling, column], of the size effect
RESIDUAL, RELIABILITY = 0, 1  # its deviation from the hint; the fraction of its prior variance that the data remove
SHRINKAGE, OFFSET = 2, 3  # its prior precision relative to that of the level; the error common to all siblings' hints
COLUMN_COUNT = 4

MAX_LOG_VARIANCE = 3.0


class Prior(NamedTuple):
    """The parameters of one level. Variances are of log rates."""

    size_slopes: Floats  # by stratum: the exponent of its count of units that predicts its population
    size_variances: Floats  # by stratum
    variances: Floats  # by attribute, of the effects of its categories
    cell_variance: float  # of each cell's independent effect
    dispersion: float  # the index of dispersion: a count's variance divided by its mean, at a known rate
