"""The public hierarchy of areas, and sparse counts by area and cell."""

from geography.build import GeographyError, build_hierarchy
from geography.hierarchy import ROOT, Hierarchy, Level, create_second_geography
from geography.histogram import Histogram

__all__ = ["ROOT", "GeographyError", "Hierarchy", "Histogram", "Level", "build_hierarchy", "create_second_geography"]
