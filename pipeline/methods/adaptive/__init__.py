"""Tables of adaptive detail for overlapping population groups, which TopDown publishes beside its other tables."""
