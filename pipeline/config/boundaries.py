"""The keys that locate the polygons of one level."""

from pathlib import Path

from pipeline.config.base import Section, omit_if_default


class BoundarySection(Section):
    """A GeoJSON file, a shapefile or a GeoPackage. `code` is the property that has the code of each area."""

    path: Path
    code: str
    layer: str | None = omit_if_default()  # required if the file has several
