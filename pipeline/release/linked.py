"""A linked release, whose counts this release must reproduce: its budget and those counts."""

from pathlib import Path

import numpy as np

from geography import Histogram
from pipeline.config.sections import ExactSection, LinkedReleaseSection, Sections
from pipeline.errors import InputError, prefix_errors
from pipeline.model import Design
from pipeline.model.invariant import ExactInvariant
from pipeline.release.reader import ReleaseReader
from pipeline.storage.manifest import digest_manifest, digest_noise, find_public_directory, read_manifest


def resolve_linked_releases(sections: Sections, config_directory: Path) -> Sections:
    """Return `sections` with the budget, digests and unprotected values from each linked release's manifest."""

    def describe_release(position: int, exact: ExactSection) -> ExactSection:
        if not exact.release or not exact.release.path:
            return exact
        with prefix_errors(f"invariants.exact[{position}].release"):
            public = find_public_directory(config_directory / exact.release.path.expanduser())
            manifest = read_manifest(public)
            if not manifest.guarantee or not manifest.table_properties.get("non_negative"):
                raise InputError(f"{public}: is not a TopDown release, so no guarantee would cover what repeats it")
        release = LinkedReleaseSection(
            path=public.absolute(),
            manifest_sha256=digest_manifest(public),
            noise_sha256=digest_noise(public),
            rho=manifest.guarantee.rho,
            unprotected=manifest.unprotected,
        )
        return exact.model_copy(update={"release": release})

    exact = [describe_release(position, section) for position, section in enumerate(sections.invariants.exact, 1)]
    if sum(bool(section.release) for section in exact) > 1:
        raise InputError("invariants.exact: only one may name a release. Hold the cross of what both would")
    return sections.model_copy(update={"invariants": sections.invariants.model_copy(update={"exact": exact})})


def read_linked_values(design: Design, exact: ExactInvariant, is_seeded: bool) -> Histogram:
    """Return the values of `exact` in the linked release, by area and cell. Areas and categories match by code."""
    assert exact.linked_release
    if exact.linked_release.path is None:
        raise InputError('invariants.exact: write release = "DIRECTORY"')
    linked = ReleaseReader.from_directory(exact.linked_release.path)
    section = design.sections.invariants.exact[design.exact_invariants.index(exact)]
    with prefix_errors(f"the earlier release {linked.public_directory}"):
        if not is_seeded and not linked.manifest.publishable:
            raise InputError("was made with a seed, so nothing that repeats it may be published")
        level = linked.design.get_level(section.level)
        query = linked.design.schema.parse_query(section.query, section.where)
        if not level.codes.sort().equals(exact.level.codes.sort()):
            raise InputError(f"has other areas at level {level.name}. Use the same list")
        label_indices = []
        for linked_axis, axis in zip(query.axes, exact.query.axes, strict=True):
            if set(linked_axis.labels) != set(axis.labels):
                raise InputError(f"has other categories of {axis.name}. Make it a grouping here, with the same codes")
            label_indices.append([axis.labels.index(label) for label in linked_axis.labels])
        if (counts := linked.get_level_counts(query, level)) is None:
            raise InputError(f"has no table or microdata that gives {query.name} by {level.name}. Hold what it has")
    cells = np.arange(exact.query.size).reshape(exact.query.shape)[np.ix_(*label_indices)].reshape(-1)
    areas = level.code_order[np.argsort(exact.level.code_order)]
    return counts.project_cells(cells, exact.query.size).take_areas(areas)
