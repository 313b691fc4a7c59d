"""The ages that the categories of an attribute, and of its groupings, represent."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from geography.arrays import Floats
from pipeline.config.metrics import Ages, MetricSettings
from pipeline.errors import InputError, prefix_errors
from pipeline.model import Design, Query

_MIN_TOP_AGE = 50  # codes that stay below it, such as 01 to 18, number the bands and are not ages
_OPEN_BELOW = re.compile(r"(?i)(?<![a-z])(lt|le|under|below|less than|up to)(?![a-z])|[<≤]")


@dataclass(frozen=True, eq=False)
class AgeBands:
    """A breakdown by age. Band `b` has the ages from `edges[b]` up to the next edge, and the last is open-ended.

    Attributes:
        query: The bands, without categories that are no age, such as "not stated".
        by_sex: The cross of two sexes with the bands, if an attribute of sex is known.
    """

    edges: Floats
    query: Query
    by_sex: Query | None


def list_age_bands(design: Design, settings: MetricSettings) -> list[AgeBands]:
    """Return the breakdowns by age, finest first. By default they are those of an attribute that is called age."""
    schema, sex = design.schema, _resolve_sex(design, settings.sex)
    section = settings.age or next((Ages(attribute=name) for name in schema.names if name.casefold() == "age"), None)
    if section is None:
        return []
    try:
        with prefix_errors("age"):
            schema.validate_person_names([section.attribute])
            edges = _resolve_edges(design, section)
    except InputError:
        if settings.age:
            raise
        return []
    attribute = schema.get_attribute(section.attribute)
    where, result = {attribute.name: list(edges)}, []
    ages = np.array([edges.get(code, np.nan) for code in attribute.values])
    for name in (attribute.name, *design.sections.attributes[attribute.name].groupings):
        grouping = schema.parse_query(name)
        if (grouping.groups[grouping.axes[0].attribute][~np.isnan(ages)] < 0).any():
            continue
        query = schema.parse_query(name, where)
        bands = query.groups[query.axes[0].attribute][~np.isnan(ages)]
        if query.size > 2 and (np.diff(bands) >= 0).all():
            by_sex = schema.parse_query(f"{sex[0]} * {name}", where | {sex[0]: sex[1]}) if sex else None
            result.append(AgeBands(ages[~np.isnan(ages)][np.unique(bands, return_index=True)[1]], query, by_sex))
    return sorted(result, key=lambda bands: -bands.query.size)


def _resolve_sex(design: Design, name: str | None) -> tuple[str, list[str]] | None:
    """Return the attribute or grouping of sex and its first two categories, or None if there is none."""
    schema = design.schema
    if name is None:
        names = (item.name for item in schema.attributes if len(item.values) > 1 and not item.is_of_household)
        return next(filter(None, (_resolve_sex(design, name) for name in names if name.casefold() == "sex")), None)
    with prefix_errors("sex"):
        schema.validate_person_names([name])
        if len(codes := schema.parse_query(name).axes[0].labels) < 2:
            raise InputError(f"{name} has one category, and a pyramid needs two. Name another attribute")
    return name, list(codes[:2])


def _resolve_edges(design: Design, section: Ages) -> dict[str, float]:
    """Return the lowest age of each category that has one."""
    attribute = design.schema.get_attribute(section.attribute)
    if len(section.edges) > len(attribute.values):
        raise InputError(
            f"there are {len(section.edges)} edges, and {attribute.name} has only {len(attribute.values)} categories"
        )
    if edges := section.edges or attribute.bins:
        return dict(zip(attribute.values, edges, strict=False))
    for texts in (attribute.values, design.labels.get_category_labels(attribute.name, attribute.values)):
        if parsed := _parse_edges(attribute.values, texts):
            return parsed
    remedy = f'Give the lowest age of each: age = {{ attribute = "{attribute.name}", edges = [0, 15, ...] }}'
    raise InputError(f"the categories of {attribute.name} do not read as increasing ages. {remedy}")


def _parse_edges(codes: Sequence[str], texts: Sequence[str]) -> dict[str, float] | None:
    """Read texts such as "7", "15-29", "85+" or "Y_LT1". A code for "not stated" has no number, or one above 130."""
    numbers = {code: re.search(r"(?<![-\d])\d+", text) for code, text in zip(codes, texts, strict=True)}
    edges = {
        code: 0.0 if _OPEN_BELOW.search(match.string[: match.start()]) else float(match[0])
        for code, match in numbers.items()
        if match and float(match[0]) <= 130
    }
    is_valid = (
        all(low < high for low, high in pairwise(edges.values())) and max(edges.values(), default=0) >= _MIN_TOP_AGE
    )
    return edges if is_valid else None
