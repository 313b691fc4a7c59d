"""Decides whether a release may join the earlier releases of its dataset in the ledger."""

from collections.abc import Mapping, Sequence
from fractions import Fraction

from pipeline.config.sections import DataSection
from pipeline.errors import InputError
from pipeline.model import Design
from pipeline.model.records import AREA
from pipeline.privacy.guarantee import round_up
from pipeline.steps.protocols import EXACT_INVARIANTS
from pipeline.storage.ledger import LedgerEntry, Protection, sum_rho

_PLAIN_TABLES = "tabulate"
ON_DEMAND_SUFFIX = " (on demand)"  # of the run id and the method of the entry for a release's requests
SAME_DESIGN = "tables and settings"  # the one repeat condition of a method that allows only an identical release
RANDOM_DRAWS = "random draws"  # the repeat condition of a method that uses the run's key
_REMEDY = (
    "To resume that run, give its folder; to experiment, use --seed; to accept what a reader learns from both, write "
    "accept_further_release = true under [data]"
)


def list_linked_entries(design: Design) -> list[LedgerEntry]:
    """Return an entry for each linked release, whose counts `design` must reproduce."""
    return [
        LedgerEntry(
            run_id=release.noise_sha256,
            time="",
            output_directory=str(release.path),
            rho=release.rho,
            dataset_fingerprints=(f"release:{release.noise_sha256}",),
        )
        for invariant in design.exact_invariants
        if (release := invariant.linked_release)
    ]


def validate_budget(rho: Fraction, history: Sequence[LedgerEntry], section: DataSection) -> None:
    """Raise `InputError` unless `section` lets a formal release spend `rho` after the entries in `history`."""
    needed = rho + sum_rho(history)
    is_granted = not history or section.total_rho or section.accept_further_release
    if is_granted and needed <= (section.total_rho or rho):
        return
    remedy = f'To spend that, write total_rho = "{round_up(needed, 7)}" or more under [data]'
    if not history:
        raise InputError(f"the release would spend rho = {round_up(needed, 7)}, above data.total_rho. {remedy}")
    raise InputError(
        f"this dataset has been released before, last to {history[-1].output_directory}, and with this release it "
        f"would have spent rho = {round_up(needed, 7)} in all. {remedy}. To resume that run, give its folder; to "
        "experiment, use --seed"
    )


def find_reusable_secret(protection: Protection, history: Sequence[LedgerEntry]) -> str | None:
    """Return the key of an earlier run of the same record steps on the same records, if there is one."""
    for previous in (entry.protection for entry in history if entry.protection):
        has_same_input = not _list_differences(previous.input_digests, protection.input_digests)
        if previous.record_steps == protection.record_steps and has_same_input:
            return previous.secret
    return None


def validate_repeat(entry: LedgerEntry, history: Sequence[LedgerEntry], section: DataSection) -> None:
    """Raise `InputError` if a reader would gain from combining `entry`, which has no guarantee, with `history`.

    Before the record steps have run, `entry` has no output digests, and only its input and settings are compared.
    """
    if section.accept_further_release:
        return
    for other in history:
        if cause := find_conflict(entry, other, history):
            raise InputError(f"this dataset has been released before, to {other.output_directory}, {cause}. {_REMEDY}")


def list_other_view_entries(entry: LedgerEntry, history: Sequence[LedgerEntry]) -> list[LedgerEntry]:
    """Return the releases in `history` whose views differ from those of `entry`.

    Tables on demand are omitted, since their own rules keep them from breaking down a small count.
    """
    releases = (other for other in history if not other.run_id.endswith(ON_DEMAND_SUFFIX))
    return [other for other in releases if other.views and other.views != entry.views]


def find_conflict(entry: LedgerEntry, other: LedgerEntry, history: Sequence[LedgerEntry]) -> str | None:
    """Return how `other` was released if a reader would gain from combining it with `entry`, and otherwise None."""
    current, previous = entry.protection, other.protection
    assert current
    if previous is None:
        return "under a formal guarantee, which a release without one would undo"
    if previous.table_method == current.table_method:
        differences = _list_differences(previous.conditions, current.conditions)
        if (EXACT_INVARIANTS in previous.conditions) != (EXACT_INVARIANTS in current.conditions):
            differences.append(EXACT_INVARIANTS)
        if (SAME_DESIGN in previous.conditions) != (SAME_DESIGN in current.conditions):
            differences = [SAME_DESIGN]
        edited = _list_differences(previous.input_digests, current.input_digests)
        if differences == [RANDOM_DRAWS] and edited:  # other records get another key, which is not the cause
            return f"from records that differ in {_format_columns(edited)}, and the two results could be compared"
        if differences:
            return f"by {current.table_method} with other {' and '.join(differences)}"
    elif previous.table_method != _PLAIN_TABLES or SAME_DESIGN in current.conditions:
        # Perturbed tables of records that were safe to tabulate plainly add nothing.
        return f"by {previous.table_method}, whose protection {current.table_method} would undo"
    if current.record_steps and find_reusable_secret(current, history) != current.secret:
        return "with other record steps or other records, and the two results could be compared"
    if differences := _list_differences(previous.output_digests, current.output_digests):
        names = _format_columns(differences)
        return f"from protected records that differ in {names}, and the two results could be compared"
    if previous.record_steps and not current.record_steps:
        for name in current.input_digests.keys() - previous.output_digests.keys():
            column = name.removeprefix(AREA)
            if name.startswith(AREA) and " by " not in name and column not in previous.carried_columns:
                return f"after a swap that did not move the column {column}, which would show who was swapped"
        changed = set(_list_differences(previous.input_digests, previous.output_digests))
        if changed.isdisjoint(current.input_digests) and previous.records_file not in entry.dataset_fingerprints:
            return "after record steps, which this release lacks. Repeat them, or read its confidential/records.parquet"
    return None


def _format_columns(digest_names: Sequence[str]) -> str:
    return ", ".join(dict.fromkeys(name.partition("[")[0].strip(":") for name in digest_names[:3]))


def _list_differences(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    return [name for name in first if name in second and first[name] != second[name]]
