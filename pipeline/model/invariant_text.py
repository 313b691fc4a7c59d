"""The invariants of a config in words, with titles and labels. The names that a manifest stores keep the codes."""

from geography import ROOT
from pipeline.config.sections import BoundSection, ExactSection, ZeroSection
from pipeline.model.labels import Labels


def describe_exact(section: ExactSection, labels: Labels) -> str:
    """Return the counts that `section` fixes, such as "Total persons in each county, exact"."""
    title = labels.get_level_title(section.level)
    areas = f"for {title}" if section.level == ROOT else f"in each {title}"
    origin = "as an earlier release published them" if section.release else "exact"
    return f"{labels.describe_counts('persons', section.query, section.where)} {areas}, {origin}"


def describe_zero(section: ZeroSection, labels: Labels) -> str:
    """Return the combination of categories that `section` excludes."""
    return f"No record with {labels.describe_filter(section.where)}"


def describe_bound(section: BoundSection, labels: Labels) -> str:
    """Return the number of persons that `section` allows for each unit."""
    lower, upper = section.per_unit
    selection = f" ({labels.describe_filter(section.where)})" if section.where else ""
    return f"{lower:,} to {upper:,} persons{selection} for each of {section.units}"
