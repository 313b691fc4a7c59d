"""Projects noisy counts onto the exact invariants, in integers and without bias.

This is the projected mechanism of subspace differential privacy (Gao, Gong and Yu, 2022), followed by unbiased
rounding. It receives noisy counts, the published invariants and random bits of its own, and no true count. It is
therefore post-processing: between datasets that agree on the invariants, the guarantee is that of the noise.

1. `constraints` finds the sums of a table that the invariants determine, and reduces them to disjoint or crossing ones.
2. `projection` subtracts each sum's residual from its cells, and computes the variance that results.
"""
