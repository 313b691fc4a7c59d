"""Statistics that users compute from the counts: rates, ratios, median age and age pyramids."""
