"""The stages of a run, and a reader for finished releases."""
