"""Statistics that account for the noise of a TopDown release, from its public files alone."""
