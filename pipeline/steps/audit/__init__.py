"""The disclosure audit of exact tables: what a reader can derive from the cells that are published."""
