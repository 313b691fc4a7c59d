"""Estimates tables of adaptive detail from their noisy measurements, for one batch of groups at a time."""
