"""Small count rounding."""
