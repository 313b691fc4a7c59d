"""TopDown: noisy measurements at every level of the spine, then integer estimates that satisfy the invariants.

To trace one query's rho to its noise, read these modules in order:

1. `allocation` divides the configured rho among sums, housing units and persons, under one `Accountant`.
2. `budget` divides a universe's rho among levels and queries, and has the accountant create each `Mechanism`.
3. `measure` draws each mechanism's noise, and adds the true counts to it. `sums` does steps 2 and 3 for amounts.
"""
