"""Joint draws of the true counts from their posterior, given TopDown's noisy measurements and the invariants.

`model` selects what is sampled and observed. `sampler` runs a Markov chain that alternates the Gibbs moves on the
counts in `moves` with the updates of the hierarchical prior in `prior`, `effects` and `factors`. `perturbations`
varies that prior between draws, and `draws` summarises the result. `variates` has the kernels' random numbers.
"""
