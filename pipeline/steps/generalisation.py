"""Generalisation: a record keeps only a group of categories, or a larger area.

Tabulation needs a category and a leaf for each record, so these are drawn uniformly within the group or area. The draw
reveals nothing more, and a release may publish nothing finer than the generalisation.
"""

from collections.abc import Mapping

import numpy as np

from geography import Level
from geography.arrays import Ints, compute_offsets
from pipeline.errors import InputError
from pipeline.model import Design, Query
from pipeline.model.records import AREA, ATTRIBUTE, Records
from pipeline.privacy.keys import Key
from pipeline.steps.record_sampling import assign_person_indices, draw_uniforms


def get_category_classes(design: Design, name: str, grouping: str | None) -> tuple[Ints, list[str]]:
    """Return each category's class under `grouping`, and the class labels. An ungrouped category is its own class."""
    attribute, query = design.schema.get_attribute(name), design.schema.parse_query(grouping or name)
    if len(query.axes) != 1 or design.schema.attributes[query.axes[0].attribute] is not attribute:
        raise InputError(f"{grouping!r} is not a grouping of {name}")
    groups, labels = query.groups[query.axes[0].attribute].copy(), list(query.axes[0].labels)
    for category in np.flatnonzero(groups < 0):
        if attribute.values[category] in labels:
            raise InputError(f"{attribute.values[category]!r} is a group of {grouping}, and a category outside it")
        groups[category] = len(labels)
        labels.append(attribute.values[category])
    return groups, labels


def get_published_groups(design: Design, records: Records, name: str) -> tuple[Ints, list[str]]:
    """Return each category's group, or -1, and the group labels in a public-use column of an attribute or grouping."""
    if name == design.schema.resolve_attribute(name).name:
        return get_category_classes(design, name, records.generalisation.get(name))
    (axis,) = (query := design.schema.parse_query(name)).axes
    return query.groups[axis.attribute], list(axis.labels)


def get_published_level(design: Design, records: Records, level: Level) -> Level:
    """Return the level whose codes the public-use column of `level` has: a coarser one, if a step generalised it."""
    if AREA not in records.generalisation or level not in design.hierarchy.spine:
        return level
    generalised = design.get_level(records.generalisation[AREA])
    return generalised if design.hierarchy.nest_level(generalised, level) is None else level


def create_coarsened_query(design: Design, groupings: Mapping[str, str | None]) -> Query:
    """Return the cross of all attributes, with each key of `groupings` grouped, or summed out if its value is None."""
    groups = [np.arange(len(attribute.values)) for attribute in design.schema.attributes]
    for name, grouping in groupings.items():
        index = design.schema.attributes.index(design.schema.get_attribute(name))
        groups[index] = get_category_classes(design, name, grouping)[0] if grouping else 0 * groups[index]
    return design.schema.find_common_refinement([Query((), tuple(groups))])


def get_spine_level(design: Design, name: str) -> Level:
    """Return the level called `name`, or raise `InputError` if it is not on the spine."""
    if (level := design.get_level(name)) not in design.hierarchy.spine:
        raise InputError(f"{name} is not a level of the spine")
    return level


def get_other_category(design: Design, name: str, grouping: str | None) -> int:
    """Return the index of the category of the attribute `name` that receives suppressed and rare values."""
    if (code := design.sections.attributes[design.schema.get_attribute(name).name].other) is None:
        raise InputError(f'{name} has no category for suppression. Under [attributes.{name}], write other = "other"')
    index = design.schema.get_attribute(name).values.index(code)
    classes, _ = get_category_classes(design, name, grouping)
    if (classes == classes[index]).sum() > 1:
        raise InputError(f"{code!r} receives suppressed values, so it must be alone in its group of {grouping}")
    return index


def generalise_records(
    design: Design, records: Records, groupings: Mapping[str, str], level: Level | None, key: Key
) -> Records:
    """Return `records` with categories redrawn within `groupings`, by attribute, and leaves redrawn within `level`."""
    arrays, generalisation = {}, dict(groupings)
    level = None if level is design.hierarchy.finest else level
    records = assign_person_indices(records) if groupings or level else records
    for name, grouping in groupings.items():
        classes, categories = get_category_classes(design, name, grouping)[0], records.arrays[ATTRIBUTE + name]
        members, starts = np.argsort(classes, kind="stable"), compute_offsets(np.bincount(classes))
        drawn = _draw_indices(starts, classes[categories], draw_uniforms(records, key.derive_subkey("category", name)))
        arrays[ATTRIBUTE + name] = members.astype(categories.dtype)[drawn]
    if level:
        arrays[AREA], generalisation[AREA] = draw_leaves(records, level, records.get_areas(level), key), level.name
    return records.with_arrays(arrays).with_generalisation(generalisation)


def draw_leaves(records: Records, level: Level, areas: Ints, key: Key) -> Ints:
    """Draw a leaf uniformly within each record's area, from `areas` at `level`. A household shares one draw."""
    draws = draw_uniforms(records, key.derive_subkey("area"), by_household=True)
    return _draw_indices(level.starts, areas, draws).astype(np.int32)


def _draw_indices(offsets: Ints, segments: Ints, draws: Ints) -> Ints:
    """Return an index in each of `segments`, delimited by `offsets`, from uniform `draws` in [0, 1)."""
    return offsets[segments] + (draws * np.diff(offsets)[segments]).astype(np.int64)
