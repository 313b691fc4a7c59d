"""Coarsening: true counts of merged areas and merged categories."""
