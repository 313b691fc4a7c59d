"""Randomised response and PRAM as a record step: each category is redrawn by a public transition matrix."""

import math
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Self, override

import numpy as np
from pydantic import Field, model_validator
from scipy.sparse.csgraph import connected_components

from geography.arrays import Bools, Ints
from pipeline.config.base import Codes, NonNegativeFraction, PositiveFraction, Section
from pipeline.errors import InputError, prefix_errors, suggest_name
from pipeline.model import Design
from pipeline.model.records import ATTRIBUTE, Records
from pipeline.privacy.distributions import compute_exp_bounds
from pipeline.privacy.guarantee import round_up
from pipeline.privacy.keys import Key, Stream
from pipeline.steps.coverage import MAX_UNCHANGED_PROBABILITY, Coverage
from pipeline.steps.generalisation import create_coarsened_query
from pipeline.steps.protocols import MethodSummary, StepContext, StepSettings, TransitionStep
from pipeline.steps.record_sampling import PERSON_INDEX, assign_person_indices, draw_words

DENOMINATOR = 2**32  # probabilities are integers over this, so that the stated epsilon is exact
MAX_CATEGORIES = 2000
_MAX_REDRAW_ROUNDS = 10_000


class TransitionSettings(Section):
    """The transition probabilities `among` some categories of an attribute, from `epsilon`, `keep` or `matrix`."""

    epsilon: PositiveFraction | None = None
    keep: NonNegativeFraction | None = None
    matrix: list[list[NonNegativeFraction]] | None = None
    among: Codes | None = None

    @model_validator(mode="after")
    def _validate_probabilities(self) -> Self:
        if sum(value is not None for value in (self.epsilon, self.keep, self.matrix)) != 1:
            raise ValueError("give one of epsilon, keep and matrix")
        if self.keep is not None and self.keep >= 1:
            raise ValueError("keep is the probability that a category stays, and must be below 1")
        return self

    def build_matrix(self, size: int) -> Ints:
        """Return the probabilities by [true category, published category], times `DENOMINATOR`."""
        if not 2 <= size <= MAX_CATEGORIES:
            raise InputError(f"needs from 2 to {MAX_CATEGORIES:,} categories")
        if self.matrix is None:
            odds = Fraction(compute_exp_bounds(self.epsilon or Fraction(0), 128)[1], 2**128)
            off_diagonal = odds / (1 + (size - 1) * odds) if self.keep is None else (1 - self.keep) / (size - 1)
            matrix = np.full((size, size), min(math.ceil(off_diagonal * DENOMINATOR), DENOMINATOR // (size - 1)))
            remainder_columns = np.arange(size)
        else:
            if len(self.matrix) != size:
                raise InputError(f"matrix has {len(self.matrix)} rows. Give one for each of the {size} categories")
            for position, row in enumerate(self.matrix, 1):
                if len(row) != size:
                    raise InputError(f"matrix[{position}] has {len(row)} entries. Give {size}, one per category")
                if sum(row) != 1:
                    cause = f"matrix[{position}] adds up to {float(sum(row)):.12g}"
                    raise InputError(f'{cause}. Make it exactly 1; an entry may be a fraction such as "1/3"')
            matrix = np.array([[int(probability * DENOMINATOR) for probability in row] for row in self.matrix])
            remainder_columns = matrix.argmax(axis=1)
        matrix[np.arange(size), remainder_columns] += DENOMINATOR - matrix.sum(axis=1)
        return matrix


class PramSettings(Section):
    """The transition probabilities of each randomised attribute, by name."""

    change: Annotated[dict[str, TransitionSettings], Field(min_length=1)]


class Pram(TransitionStep):
    """Redraws each record's categories independently, and repeats a draw that falls in a structural zero."""

    summary = MethodSummary(
        "Post-randomisation",
        "Each record's category of the listed attributes is redrawn at random, and may stay the same. Other columns "
        "do not change.",
    )
    settings: PramSettings
    is_per_record = avoids_structural_zeros = True

    def __init__(self, settings: StepSettings, design: Design, config_directory: Path) -> None:
        self.settings, self.design = PramSettings.from_mapping(settings), design
        self._matrices: dict[str, Ints] = {}
        self._among: dict[str, list[str]] = {}
        classes = {}
        for name, change in self.settings.change.items():
            with prefix_errors(f"change.{name}"):
                values = design.schema.get_attribute(name).values
                codes = list(dict.fromkeys(change.among or design.sections.attributes[name].declared_values))
                if unknown := [code for code in codes if code not in values]:
                    raise InputError(f"among: there is no category {unknown[0]!r}. {suggest_name(unknown[0], values)}")
                self._among[name] = codes
                indices = np.array([values.index(code) for code in codes])
                self._matrices[name] = matrix = np.zeros((len(values), len(values)), np.int64)
                # A category outside `among` is redrawn uniformly from those in it.
                matrix[:, indices] = np.diff(np.arange(len(indices) + 1) * DENOMINATOR // len(indices))
                matrix[np.ix_(indices, indices)] = change.build_matrix(len(indices))
                if (labels := _find_mixed_classes(matrix[indices], _find_alternatives(design, name))) is not None:
                    classes[ATTRIBUTE + name] = labels
        self.transition_matrices = {name: matrix / DENOMINATOR for name, matrix in self._matrices.items()}
        self.preserved_query = create_coarsened_query(design, dict.fromkeys(self._matrices))
        self.coverage = Coverage(randomised=frozenset(classes), category_classes=classes)
        self.structural_zeros = [zero.query for zero in design.zeros if not self.can_preserve_categories(zero.query)]
        # The attributes that those zeros depend on.
        constrained = {i for zero in self.structural_zeros for i, groups in enumerate(zero.groups) if groups.any()}
        self.constrained_attributes = [design.schema.attributes[index].name for index in sorted(constrained)]
        # Redrawing divides a row's probabilities by their allowed sum, which the true value changes by exp(epsilon).
        epsilons = {
            name: epsilon * (2 if name in self.constrained_attributes else 1)
            for name, matrix in self._matrices.items()
            if (epsilon := compute_local_epsilon(matrix)) is not None
        }
        self.secret_columns = [design.schema.get_attribute(name).column for name in epsilons]
        if epsilons:
            listing = ", ".join(f"{round_up(epsilon, 6)} for {name}" for name, epsilon in epsilons.items())
            self.guarantee_statement = (
                f"local differential privacy for a person's value of these alone, with epsilon = {listing}"
            )

    @override
    def get_public_settings(self) -> dict[str, Any]:
        changes = self.settings.model_dump(mode="json", exclude_defaults=True)["change"]
        return {"change": {name: change | {"among": self._among[name]} for name, change in changes.items()}}

    @override
    def transform_records(self, records: Records, key: Key, context: StepContext) -> Records:
        with context.progress.track_stage("Randomising categories"):
            records = assign_person_indices(records)
            words = {name: draw_words(records, key.derive_subkey("category", name)) for name in self._matrices}
            drawn = self._draw_categories(records, words)
            self._redraw_zeros(records, drawn, key)
        return records.with_arrays(drawn)

    def _draw_categories(self, records: Records, words: Mapping[str, Ints]) -> dict[str, Ints]:
        """Return the drawn categories by column. `words` has 32 random bits for each record, by attribute name."""
        drawn = {}
        for name, attribute_words in words.items():
            categories, matrix = records.arrays[ATTRIBUTE + name], self._matrices[name]
            indices = np.searchsorted(matrix.cumsum(), categories * np.int64(DENOMINATOR) + attribute_words, "right")
            drawn[ATTRIBUTE + name] = (indices % len(matrix)).astype(categories.dtype)
        return drawn

    def _redraw_zeros(self, records: Records, drawn: Mapping[str, Ints], key: Key) -> None:
        """Change `drawn` in place: a record in a structural zero is drawn again from its true categories."""
        if not self.structural_zeros:
            return
        names = [name for name in self._matrices if name in self.constrained_attributes]
        streams = {name: Stream(key.derive_subkey("redraw", name)) for name in names}
        pending, current = np.arange(len(records)), records.with_arrays(drawn)
        for round_index in range(_MAX_REDRAW_ROUNDS):
            pending = pending[np.any([current.get_cells(zero) >= 0 for zero in self.structural_zeros], axis=0)]
            if not len(pending):
                return
            original = Records({name: array[pending] for name, array in records.arrays.items()})
            bits = {name: streams[name].read_further_bits(original.arrays[PERSON_INDEX], round_index) for name in names}
            words = {name: (bits[name] >> np.uint64(32)).astype(np.int64) for name in names}
            current = original.with_arrays(redrawn := self._draw_categories(original, words))
            for column, categories in redrawn.items():
                drawn[column][pending] = categories
        cause = f"nearly every draw of {', '.join(streams)} for some records lies in a structural zero"
        raise InputError(f"pram: {cause}. Give each category a probability of staying, and list it in among")


def _find_alternatives(design: Design, name: str) -> Bools:
    """Return, by [category, category], whether the structural zeros allow both with the same other attributes."""
    query = design.schema.find_common_refinement([zero.query for zero in design.zeros])
    is_allowed = np.ones(query.size, bool)
    for zero in design.zeros:
        is_allowed &= zero.query.map_cells_from(query) < 0
    index = design.schema.attributes.index(design.schema.get_attribute(name))
    allowed_cells = np.moveaxis(is_allowed.reshape(query.shape), index, 0).reshape(query.shape[index], -1)
    alternatives: Bools = (allowed_cells @ allowed_cells.T)[np.ix_(query.groups[index], query.groups[index])]
    return alternatives


def _find_mixed_classes(matrix: Ints, alternatives: Bools) -> Ints | None:
    """Label the published categories so that two share a label if one true category can plausibly become either.

    `matrix` has the rows of the categories that are drawn. Returns None if no two are mixed.
    """
    threshold = (1 - MAX_UNCHANGED_PROBABILITY) * DENOMINATOR / (len(matrix) - 1)
    is_drawn = (matrix >= math.floor(threshold)).astype(np.float32)
    labels: Ints = connected_components((is_drawn.T @ is_drawn > 0) & alternatives, directed=False)[1]
    if labels.max() + 1 == len(labels):
        return None
    return labels if np.ptp(labels[is_drawn.any(axis=0)]) else np.zeros_like(labels)


def compute_local_epsilon(matrix: Ints) -> Fraction | None:
    """Return the local epsilon of `matrix`, rounded up, or None if a published category rules out a true one."""
    columns = [column for column in matrix.T if column.any()]
    if not all(column.all() for column in columns):
        return None
    max_ratio = max(Fraction(int(column.max()), int(column.min())) for column in columns)
    return Fraction(math.log(max_ratio)) * (1 + Fraction(1, 10**12)) + Fraction(1, 10**14)
