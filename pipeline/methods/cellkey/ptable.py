"""A perturbation table: the noise for each count and cell key."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from geography.arrays import Floats, Ints, compile_kernel
from pipeline.tabular.parsing import FRACTION_UNITS


@dataclass(frozen=True, eq=False)
class PerturbationTable:
    """The noise for each count and cell key.

    Attributes:
        starts: Offsets into `bounds` and `noise`. Count `i` has the entries from `starts[i]` to before `starts[i + 1]`.
        bounds: The exclusive upper bound on the keys of each entry. The first entry with a bound above the key applies.
        noise: The noise of each entry.
        modulus: The exclusive upper bound on all keys; `FRACTION_UNITS` for fractional keys.
        repeat_from: Counts past the last row cycle through the rows from this one to the last.
    """

    starts: Ints
    bounds: Ints
    noise: Ints
    modulus: int
    repeat_from: int

    @property
    def last_row(self) -> int:
        """The largest count that has a row."""
        return len(self.starts) - 2

    @property
    def has_fraction_keys(self) -> bool:
        """Whether keys are fractions in [0, 1), stored as multiples of 1 / `FRACTION_UNITS`."""
        return self.modulus == FRACTION_UNITS

    def perturb_counts(self, counts: Ints, keys: Ints) -> Ints:
        """Return each of `counts` plus the noise for its cell key in `keys`."""
        return _perturb_counts(self.starts, self.bounds, self.noise, self.repeat_from, counts, keys)

    def compute_probabilities(self, counts: Ints, lower: Ints, upper: Ints) -> Floats:
        """Return the probability that each of `counts` is perturbed to a value from `lower` to `upper`, inclusive."""
        entries, limit = self.to_frame(), int(np.abs(self.noise).max()) + 1
        masses = np.zeros((self.last_row + 1, 2 * limit + 1))
        np.add.at(masses, (entries["i"].to_numpy(), self.noise + limit), entries["p"].to_numpy())
        cycled = self.repeat_from + (counts - self.repeat_from) % (self.last_row + 1 - self.repeat_from)
        rows, cumulative = np.where(counts > self.last_row, cycled, counts), masses.cumsum(axis=1)
        below, up_to = (cumulative[rows, np.clip(end - counts, -limit, limit) + limit] for end in (lower - 1, upper))
        probabilities: Floats = up_to - below
        return probabilities

    def to_frame(self) -> pl.DataFrame:
        """Return the entries in the layout of the R package ptable.

        Count `i` gets noise `v` and becomes `j` with probability `p`, for keys in [`p_int_lb`, `p_int_ub`).
        """
        rows = np.repeat(np.arange(self.last_row + 1), np.diff(self.starts))
        lower = np.where(np.diff(rows, prepend=-1), 0, np.roll(self.bounds, 1))
        columns = {"i": rows, "j": rows + self.noise, "p": (self.bounds - lower) / self.modulus, "v": self.noise}
        return pl.DataFrame(columns | {"p_int_lb": lower / self.modulus, "p_int_ub": self.bounds / self.modulus})

    def moments(self) -> pl.DataFrame:
        """Return for each `count` the `mean` and `variance` of its noise, and `stay`, the probability of no noise."""
        p, noise = pl.col("p"), pl.col("v")
        rows = self.to_frame().group_by(count="i", maintain_order=True)
        return rows.agg(mean=(p * noise).sum(), variance=(p * noise**2).sum(), stay=p.filter(noise == 0).sum())


@compile_kernel
def _perturb_counts(starts: Ints, bounds: Ints, noise: Ints, repeat_from: int, counts: Ints, keys: Ints) -> Ints:
    last_row, result = len(starts) - 2, np.empty(len(counts), np.int64)
    for cell, count in enumerate(counts):
        row = count if count <= last_row else repeat_from + (count - repeat_from) % (last_row + 1 - repeat_from)
        low, high = starts[row], starts[row + 1] - 1
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if keys[cell] < bounds[middle] else (middle + 1, high)
        result[cell] = count + noise[low]
    return result
