"""Converts views to and from the ledger's form, which names columns and codes instead of indices."""

import numpy as np

from geography.arrays import Ints
from pipeline.model import Design
from pipeline.model.views import View
from pipeline.storage.exact_marginals import digest_level
from pipeline.storage.fingerprints import digest_json, get_column_key
from pipeline.storage.ledger import LedgerEntry, StoredMarginal


def store_view(design: Design, view: View) -> StoredMarginal:
    """Return `view`, which is of `design`, in a form that another config of the same records can restore."""
    groups = {
        get_column_key(attribute): [dict(zip(attribute.values, row, strict=True)) for row in layers.tolist()]
        for index, attribute in enumerate(design.schema.attributes)
        if (layers := view.layers.get(index)) is not None
    }
    levels = {level.name: digest_level(design, level) for level in view.levels}
    return StoredMarginal(unit=view.universe, amount="", levels=levels, groups=groups)


def restore_views(design: Design, entries: list[LedgerEntry]) -> list[View]:
    """Return the views of `entries` at the levels that `design` has, by their name or else by their areas."""
    levels, views = {level.name: level for level in design.hierarchy.levels}, []
    stored_views = [stored for entry in entries for stored in entry.views]
    if any(stored.levels.keys() - levels.keys() for stored in stored_views):
        levels |= {digest_level(design, level): level for level in design.hierarchy.levels}
    indices = {get_column_key(attribute): index for index, attribute in enumerate(design.schema.attributes)}
    for stored in stored_views:
        layers: dict[int | str, Ints] = {}
        for key, partitions in stored.groups.items():
            codes = design.schema.attributes[indices[key]].values if key in indices else ()
            if any(partitions[0].get(code, -1) >= 0 for code in codes):
                dimension: int | str = indices[key]
            else:
                dimension = digest_json([key, codes := tuple(sorted(partitions[0]))])
            layers[dimension] = np.array([[partition.get(code, -1) for code in codes] for partition in partitions])
        matches = (levels.get(name, levels.get(digest)) for name, digest in stored.levels.items())
        if view_levels := tuple(level for level in matches if level is not None):
            views.append(View(" * ".join(stored.groups) or "total", stored.unit, view_levels, layers))
    return views
