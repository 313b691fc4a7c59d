"""The cell key method: bounded noise, looked up from a cell's count and the keys of its records."""
