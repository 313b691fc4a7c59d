"""Random bits, exact noise, and privacy accounting.

Read the modules in this order to trace a budget to its noise:

1. `settings` parses the budget, and `guarantee` converts between rho and (epsilon, delta).
2. `accountant` charges each query against the guarantee, and creates its mechanism.
3. `mechanisms` computes the noise scale from the sensitivity and the cost. `clamping` bounds the sensitivity of sums.
4. `distributions` bounds the tail probabilities of the noise, and `sampler` inverts them exactly.
5. `keys` supplies the random bits.
6. `loss_distribution` bounds the epsilon of the mechanisms that the accountant created.
"""
