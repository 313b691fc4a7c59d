"""An empirical Bayes prior on counts, learned from the run's noisy measurements.

A sibling's expected count in a cell is its share of the parent's count, times random effects: one for its size, which
public counts of units predict, and one for each category of each attribute. Counts are overdispersed, so they are
negative binomial around that expectation. Expectation propagation approximates each count's posterior mean.
"""
