"""Estimates tables of persons by household attributes, from noisy counts of a truncated join."""
