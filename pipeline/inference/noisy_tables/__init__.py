"""Inference from noisy counts, with the noise distribution as part of the model."""
