"""Audits the exact tables of a dataset's earlier releases together with a further release.

A reader keeps the relations that any manifest stated. A further config must therefore keep them too, so that its audit
uses them all.
"""

from collections.abc import Sequence
from pathlib import Path

from pipeline.errors import InputError, VerificationError
from pipeline.model import Design
from pipeline.model.records import HOUSEHOLD, Records
from pipeline.release.publishability import Outcome
from pipeline.steps.exact_marginals import get_dimension
from pipeline.steps.outcome import ExactMarginal, list_published_marginals, validate_published_marginals
from pipeline.steps.related_attributes import validate_distinct_columns
from pipeline.storage.exact_marginals import restore_marginal, store_marginal
from pipeline.storage.ledger import LedgerEntry, StoredMarginal
from pipeline.storage.relations import digest_relations
lazy from pipeline.release.reader import ReleaseReader

_ACCEPT_REMEDY = "or write accept_further_release = true under [data]"


def needs_joint_audit(entry: LedgerEntry, history: Sequence[LedgerEntry]) -> bool:
    """Whether `history` has exact tables, and `entry` adds others, or a relation that could be applied to them."""
    assert entry.protection
    earlier = [other.protection for other in history if other.protection]
    known_relations = {digest for protection in earlier for digest in protection.relations or ()}
    new_relations = set(entry.protection.relations or ()) - known_relations
    adds_knowledge = entry.protection.exact_marginals or new_relations
    return bool(adds_knowledge) and any(protection.exact_marginals for protection in earlier)


def upgrade_entry(
    entry: LedgerEntry, all_entries: Sequence[LedgerEntry], design: Design, records: Records, outcome: Outcome
) -> LedgerEntry:
    """Return `entry` with the relations and tables that ledger formats 2 and 3 omit, from its release's manifest.

    `design`, `records` and `outcome` are those of the further release. A manifest has no input columns, so each
    attribute is taken to read that of its namesake in `design`.

    Raises:
        InputError: If `entry` has exact tables and lacks those values, and its release is not where it was written.
    """
    protection = entry.protection
    if not protection or not protection.exact_marginals or protection.relations is not None or entry.rho:
        return entry  # with a rho, it is a validation run, which repeats the protection of another entry
    earlier = _read_design(entry, all_entries)
    columns = {name: section.column for name, section in design.sections.attributes.items()}
    attributes = {
        name: section.model_copy(update={"column": columns.get(name)})
        for name, section in earlier.sections.attributes.items()
    }
    earlier = Design(
        earlier.sections.model_copy(update={"attributes": attributes}), earlier.hierarchy, earlier.unit_counts
    )
    published = list_published_marginals(earlier, records, outcome.coverage, None)
    update = {
        "relations": digest_relations(earlier),
        "published_marginals": tuple(store_marginal(earlier, item) for item in published),
    }
    return entry.model_copy(update={"protection": protection.model_copy(update=update)})


def validate_jointly(design: Design, records: Records, outcome: Outcome, history: Sequence[LedgerEntry]) -> None:
    """Raise `InputError` if `design` lacks a relation of `history`, or the exact tables together disclose a unit."""
    relations, stored_exact, stored_published = digest_relations(design), list[StoredMarginal](), list[StoredMarginal]()
    for entry in history:
        if protection := entry.protection:
            stored_exact += protection.exact_marginals
            stored_published += protection.published_marginals if outcome.published else ()
            if missing := [text for digest, text in (protection.relations or {}).items() if digest not in relations]:
                raise InputError(
                    f"the release in {entry.output_directory} stated {missing[0]}, which a reader can apply to all "
                    f"exact tables. Keep it in the config, with the same categories, {_ACCEPT_REMEDY}"
                )

    def restore_marginals(stored: Sequence[StoredMarginal]) -> list[ExactMarginal]:
        return [restore_marginal(design, item, has_household_ids=HOUSEHOLD in records.arrays) for item in stored]

    known, published = restore_marginals(stored_exact), [*outcome.published, *restore_marginals(stored_published)]
    indices = sorted({get_dimension(variable) for item in known + published for variable in item.marginal} - {-1})
    for amount in dict.fromkeys(item.amount for item in known + published):
        validate_distinct_columns(design, (design.schema.attributes[index].name for index in indices), amount)
    # The record steps are the same, so they leave the same counts true in the tables of all the releases.
    validate_published_marginals(design, records, published, outcome.coverage, known)


def _read_design(entry: LedgerEntry, all_entries: Sequence[LedgerEntry]) -> Design:
    directory = entry.output_directory
    try:
        release = ReleaseReader.from_directory(Path(directory))
    except (InputError, VerificationError) as error:
        cause = str(error)
    else:
        later_entries = all_entries[all_entries.index(entry) + 1 :]
        is_reused = any(other.output_directory == directory and not other.rho for other in later_entries)
        if release.manifest.publishable and release.manifest.method == entry.method and not is_reused:
            return release.design
        cause = f"{directory} has another release"
    raise InputError(
        f"the entry of {entry.time} is older than ledger format 4, so its invariants and household rules are only in "
        f"its manifest, which cannot be read ({cause}). Set the entry's \"out\" to a copy of that release's public/, "
        f"{_ACCEPT_REMEDY}"
    )
