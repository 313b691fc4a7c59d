"""Unbiased counts after PRAM: each record is weighted by the inverse of the transition matrix."""

from collections.abc import Callable

import numpy as np

from geography import Level
from geography.arrays import Floats
from pipeline.errors import InputError
from pipeline.methods.sequence import iterate_record_steps
from pipeline.model.queries import Axis, Query
from pipeline.release.reader import ReleaseReader
from pipeline.steps.protocols import TransitionStep

_MAX_CELLS = 4000
_REQUIREMENTS = "an unbiased estimate needs one pram step, no weights, and no other step that changes these counts"


def build_pram_estimator(release: ReleaseReader, target: Query) -> Callable[[Level], tuple[Floats, Floats]]:
    """Return a function from a level to the estimates of `target` and their variances, both [area, cell]."""
    design, schema = release.design, release.design.schema
    if any(step.get("parameters") == "confidential" for step in release.manifest.steps):
        raise InputError(_REQUIREMENTS)
    recorded = iterate_record_steps(release.manifest.steps)
    steps = [step_class(settings, design, release.public_directory) for step_class, settings in recorded]
    pram = next(step for step in steps if isinstance(step, TransitionStep))
    # A randomised attribute that the query uses is needed ungrouped; the others, as the query groups them.
    # A draw in a structural zero is repeated, which links all attributes of those zeros.
    names = [attribute.name for attribute in schema.attributes]
    queried = {name for index, name in enumerate(names) if target.groups[index].any()}
    constrained, transitions = pram.constrained_attributes, pram.transition_matrices
    linked = constrained if queried.intersection(constrained, transitions) else []
    matrices = {index: transitions.get(name) for index, name in enumerate(names) if name in (*queried, *linked)}
    groups = tuple(
        np.arange(len(grouping)) if matrices.get(index) is not None or names[index] in linked else grouping
        for index, grouping in enumerate(target.groups)
    )
    axes = (Axis(names[index], index, tuple(map(str, range(groups[index].max() + 1)))) for index in matrices)
    observed = Query(tuple(axes), groups)
    root, total = design.hierarchy.spine[0], schema.parse_query("total")
    is_preserved = all(step.can_preserve_counts(observed, root) for step in steps if step is not pram)
    if not is_preserved or any(step.get("weighted") for step in release.manifest.steps):
        raise InputError(_REQUIREMENTS)
    if observed.size > _MAX_CELLS:
        raise InputError(f"the query involves {observed.size:,} cells, and the limit is {_MAX_CELLS:,}")
    matrix: Floats = np.ones((1, 1))
    for size, transition in zip(observed.shape, matrices.values(), strict=True):
        factor = np.eye(size) if transition is None else transition
        # A category that is never drawn is assumed to have a true count of zero.
        matrix = np.kron(matrix, np.where(factor.T.any(axis=1, keepdims=True), factor, np.eye(size)))
    if linked:
        is_zero = np.any([observed.mask_cells_within(zero) for zero in pram.structural_zeros], axis=0)
        matrix = np.where(is_zero[:, None], np.eye(observed.size), matrix * ~is_zero)
        matrix /= matrix.sum(axis=1, keepdims=True).clip(min=1e-300)
    if np.linalg.cond(matrix) > 1e9:
        raise InputError("the transition matrix is not invertible, so there is no unbiased estimate")
    weights = np.linalg.solve(matrix, target.map_cells_from(observed)[:, None] == np.arange(target.size))

    def estimate_counts(level: Level) -> tuple[Floats, Floats]:
        counts = release.get_level_counts(observed, level)
        if counts is None or not all(step.can_preserve_counts(total, level) for step in steps):
            raise InputError(f"no table gives {observed.name} by {level.name} as it was randomised. Publish one")
        # A record's weight w has mean 1 if it truly is in the cell and 0 if not, so w^2 - w estimates its variance.
        return counts.to_dense() @ weights, counts.to_dense() @ (weights**2 - weights)

    return estimate_counts
