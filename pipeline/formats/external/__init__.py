"""Readers of a release that another tool made, in terms of a config's areas, attributes and tables."""
