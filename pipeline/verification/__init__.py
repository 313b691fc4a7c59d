"""Checks of a release that need only its public files."""
