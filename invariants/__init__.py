"""Linear constraints on counts, their propagation up the spine, and integer solvers that satisfy them."""

from invariants.implied import Constraints, Limits, derive_constraints
from invariants.rules import UNBOUNDED, InvariantError, Rule

__all__ = ["UNBOUNDED", "Constraints", "InvariantError", "Limits", "Rule", "derive_constraints"]
