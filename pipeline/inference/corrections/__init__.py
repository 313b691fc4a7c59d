"""Corrections for the classical methods. They read the public files, and each step's parameters from the manifest."""
