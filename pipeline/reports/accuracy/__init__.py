"""The pages of the accuracy report of one release."""
