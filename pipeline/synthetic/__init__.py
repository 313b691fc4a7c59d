"""Synthetic censuses for demos, tests and benchmarks. They describe no real person."""
