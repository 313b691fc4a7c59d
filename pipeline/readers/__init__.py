"""Readers of areas, records and housing units, which validate them against the public lists."""
