"""The relations between cells that a manifest makes public, in a form that two configs can be compared on."""

from collections.abc import Iterator

import numpy as np

from geography.arrays import mix_bits
from pipeline.model import Design, Query
from pipeline.model.membership import list_member_limits
from pipeline.model.queries import list_used_attributes
from pipeline.storage.exact_marginals import digest_level
from pipeline.storage.fingerprints import digest_json, get_column_key, hash_codes


def digest_relations(design: Design) -> dict[str, str]:
    """Return a description of each relation by its digest, which depends on no name and no order in the config."""
    return {digest_json(content): description for description, content in _iterate_relations(design)}


def _iterate_relations(design: Design) -> Iterator[tuple[str, object]]:
    """Yield the description and the content of each. The definition of a derived attribute is in its column key."""
    households, attributes = design.households, design.schema.attributes
    for zero in design.zeros:
        yield f"invariants.zero: {zero.name}", ["zero", _list_groups(design, zero.query)]
    for exact in design.exact_invariants:
        content = ["exact", _list_groups(design, exact.query), digest_level(design, exact.level)]
        yield f"invariants.exact: {exact.name}", content
    for bound in design.bounds:
        units = mix_bits(hash_codes(design.hierarchy.finest.codes) + bound.unit_counts.astype(np.uint64)).sum()
        yield (
            f"invariants.bound: {bound.name}",
            ["bound", _list_groups(design, bound.query), bound.per_unit, int(units)],
        )
    for key, query in (("household_population", households.members), ("householder", households.householders)):
        if query and (groups := _list_groups(design, query)):
            yield f"data.{key} = {getattr(design.sections.data, key)}", [key, groups]
    for attribute in attributes:
        if attribute.is_of_household and attribute.name not in households.derivations:
            yield f'attributes.{attribute.name}.unit = "households"', ["unit", get_column_key(attribute)]
    for limit in (limit for limit in list_member_limits(design) if limit.is_declared):
        attribute = attributes[limit.attribute]
        counts = sorted(zip(attribute.values, limit.lower.tolist(), limit.upper.tolist(), strict=True))
        content = ["members", get_column_key(attribute), _list_groups(design, limit.persons), counts]
        yield f"attributes.{attribute.name}.members: {limit.name}", content


def _list_groups(design: Design, query: Query) -> list[tuple[str, bool, list[str]]]:
    """Return the column key of each group of categories in `query`, whether it is filtered out, and its codes."""
    result = []
    for index in list_used_attributes([query]):
        attribute, groups = design.schema.attributes[index], query.groups[index]
        for group in np.unique(groups).tolist():
            codes = sorted(attribute.values[category] for category in np.flatnonzero(groups == group))
            result.append((get_column_key(attribute), group < 0, codes))
    return sorted(result)
