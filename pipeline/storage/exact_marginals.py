"""Converts exact marginals to and from the ledger's form, which names columns and codes instead of indices."""

import numpy as np

from geography import Level
from geography.arrays import mix_bits
from pipeline.errors import InputError
from pipeline.model import HOUSEHOLDS, Design
from pipeline.steps.exact_marginals import Partition, Variable
from pipeline.steps.outcome import ExactMarginal
from pipeline.storage.fingerprints import get_column_key, hash_codes
from pipeline.storage.ledger import StoredMarginal


def store_marginal(design: Design, exact: ExactMarginal) -> StoredMarginal:
    """Return `exact` in a form that another config of the same records can restore."""
    levels, groups = {}, dict[str, list[dict[str, int]]]()
    for variable in exact.marginal:
        if isinstance(variable, Level):
            levels[variable.name] = digest_level(design, variable)
        else:
            attribute = design.schema.attributes[variable.attribute_index]
            partition = dict(zip(attribute.values, variable.groups, strict=True))
            groups.setdefault(get_column_key(attribute), []).append(partition)
    amount = exact.amount and (design.get_amount(exact.amount).column or exact.amount).casefold()
    return StoredMarginal(unit=exact.universe, amount=amount, levels=levels, groups=groups)


def restore_marginal(design: Design, stored: StoredMarginal, *, has_household_ids: bool) -> ExactMarginal:
    """Return `stored` on the schema of `design`.

    Raises:
        InputError: If its unit, its amount, a level or a column is missing, or a column has other categories.
    """
    amounts = {(amount.column or name).casefold(): name for name, amount in design.sections.amounts.items()}
    if stored.amount and stored.amount not in amounts:
        raise InputError(f"sums of {stored.amount} were published exactly. Keep it under [amounts]")
    if stored.unit == HOUSEHOLDS and not has_household_ids:
        raise InputError("households were counted exactly. Keep data.household and a table of households")
    variables: set[Variable] = set()
    for name, digest in stored.levels.items():
        matches = [level for level in design.hierarchy.levels if digest_level(design, level) == digest]
        if not matches:
            raise InputError(f"the level {name} was published exactly. Keep it in the geography, with the same areas")
        variables.add(matches[0])
    missing_keys = set(stored.groups)
    for index, attribute in enumerate(design.schema.attributes):
        column = attribute.column.casefold()
        keys = [key for key in stored.groups if key == column or key.startswith(f"{column}[")]  # with any bins
        missing_keys -= set(keys)
        for key, partition in ((name, groups) for name in keys for groups in stored.groups[name]):
            if key != get_column_key(attribute) or not partition.keys() <= set(attribute.values):
                cause = f"{attribute.name} was published exactly with other bins or categories"
                raise InputError(f"{cause}. Use groupings of those")
            groups = np.array([partition.get(code, -1) for code in attribute.values])
            variables.add(Partition.from_groups(index, groups))
    if missing_keys:  # a cycle of tables or a household definition can relate it to the new tables
        raise InputError(f"{min(missing_keys)} was published exactly. Keep its attribute, which needs no table")
    return ExactMarginal(stored.unit, amounts.get(stored.amount, ""), frozenset(variables))


def digest_level(design: Design, level: Level) -> str:
    """Return a digest of the areas of `level`, as sets of leaf codes."""
    leaf_codes = level.codes if level.base else design.hierarchy.finest.codes
    return f"{mix_bits(level.sum_leaves(hash_codes(leaf_codes))).sum():016x}"
