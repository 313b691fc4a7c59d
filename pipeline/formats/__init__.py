"""External file formats: the Census Bureau's, and those for spreadsheets and SQL."""
