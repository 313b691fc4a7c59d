"""Tracks which protection requirements a set of witnesses meets."""

import numpy as np
from scipy import sparse

from geography.arrays import Bools, Ints
from pipeline.steps.audit.requirements import Requirements

NO_INSIDERS = np.zeros(0, np.int64)


class WitnessCoverage:
    """The range of each cell over the witnesses so far, and the insiders who refute all that reach its upper target.

    Attributes:
        minima: The smallest value of each cell in the true tables or a witness.
        maxima: The largest.
    """

    def __init__(self, requirements: Requirements) -> None:
        self._requirements, self._insider_count = requirements, len(requirements.base_values)
        self.minima, self.maxima = requirements.values.copy(), requirements.values.copy()
        self._is_reached = np.zeros(len(self.minima), bool)  # of the cells that resist insiders
        self._refutations = np.zeros(0, np.int64)  # cell * insider count + insider

    def add_witnesses(self, changes: sparse.csr_array) -> None:
        """Record witnesses that agree with the release. `changes` has shape [witness, cell], and stores no zero."""
        requirements, insiders = self._requirements, self._requirements.insiders
        witnesses, cells = changes.tocoo().coords
        values, owners = requirements.values[cells] + changes.data, insiders.owners[cells]
        np.minimum.at(self.minima, cells, values)
        np.maximum.at(self.maxima, cells, values)
        refutes = (owners >= 0) & (insiders.is_exact[cells] | (values < insiders.minima[cells]))
        shape = changes.shape[0], self._insider_count
        refuters = _create_indicator_matrix(witnesses[refutes], owners[refutes], shape)
        reaches = requirements.resists_insiders[cells] & (values >= requirements.upper_targets[cells])
        targets, rows = np.unique(cells[reaches], return_inverse=True)
        reaching = _create_indicator_matrix(rows, witnesses[reaches], (len(targets), changes.shape[0]))
        if not insiders.collude:
            self._intersect_refuters(targets, reaching, refuters)
            return
        refuter_counts = np.diff(refuters.indptr)[witnesses]
        first_refuters = np.append(refuters.indices, -1)[refuters.indptr[witnesses]]
        is_unrefuted = (refuter_counts == 0) | ((refuter_counts == 1) & (first_refuters == owners))
        self._is_reached[cells[reaches & is_unrefuted]] = True

    def find_unmet_cells(self) -> Bools:
        """Return whether the upper or the lower target of each cell lacks a witness."""
        requirements = self._requirements
        is_unmet: Bools = (self.maxima < requirements.upper_targets) | (self.minima > requirements.lower_targets)
        is_unmet |= requirements.resists_insiders & ~self._is_reached
        is_unmet[self._refutations // self._insider_count] = True
        return is_unmet

    def find_unmet_insiders(self, cell: int) -> Ints | None:
        """Return a coalition of insiders for whom no witness reaches the upper target of `cell`, or None if it is met.

        The result is empty if not even a reader without inside knowledge has a witness.
        """
        requirements = self._requirements
        if not requirements.resists_insiders[cell]:
            return NO_INSIDERS if self.maxima[cell] < requirements.upper_targets[cell] else None
        if self._is_reached[cell]:
            refuters = self._refutations[self._refutations // self._insider_count == cell] % self._insider_count
            return refuters[:1] if len(refuters) else None
        if requirements.insiders.collude:
            return np.flatnonzero(np.arange(self._insider_count) != requirements.insiders.owners[cell])
        return NO_INSIDERS

    def _intersect_refuters(self, targets: Ints, reaching: sparse.csr_array, refuters: sparse.csr_array) -> None:
        """Keep the insiders who refute all witnesses of a cell: the earlier ones, and those that `reaching` selects."""
        counts = (reaching @ refuters).tocoo()
        rows, insiders = counts.coords
        cells = targets[rows].astype(np.int64)
        is_kept = counts.data == np.diff(reaching.indptr)[rows]
        is_kept &= insiders != self._requirements.insiders.owners[cells]
        cells, insiders = cells[is_kept], insiders[is_kept]
        refutations = cells * self._insider_count + insiders
        is_current = ~self._is_reached[cells] | np.isin(refutations, self._refutations)
        is_unaffected = ~np.isin(self._refutations // self._insider_count, targets)
        self._refutations = np.append(self._refutations[is_unaffected], refutations[is_current])
        self._is_reached[targets] = True


def _create_indicator_matrix(rows: Ints, columns: Ints, shape: tuple[int, int]) -> sparse.csr_array:
    """Return the matrix that is 1 at each of the coordinates, which may repeat."""
    matrix = sparse.csr_array((np.ones(len(rows), np.int64), (rows, columns)), shape)
    matrix.data[:] = 1
    return matrix
