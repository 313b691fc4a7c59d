"""Estimation of counts from noisy measurements, the public geography and the invariants. It has no other input."""
