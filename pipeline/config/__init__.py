"""The sections of a config file, and its loader."""
