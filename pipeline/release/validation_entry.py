"""Charges a validation run to the ledger, as a further release of the dataset that it reads."""

from datetime import UTC, datetime
from fractions import Fraction

from pipeline.config.sections import DataSection
from pipeline.errors import InputError
from pipeline.model.records import Records
from pipeline.privacy.guarantee import round_up
from pipeline.privacy.keys import Key
from pipeline.storage.ledger import Ledger, find_same_dataset, sum_rho


def charge_validation(
    ledger: Ledger, release_method: str, records: Records, section: DataSection, rho: Fraction, formula: str
) -> Fraction:
    """Enter a validation of `formula` on `records`, before its noise is drawn. Return the dataset's total rho.

    Raises:
        InputError: If `ledger` has no release of `records` by `release_method`, or `section` does not grant `rho`.
    """
    fingerprint = f"counts:{records.compute_checksum(['persons'])}"
    with ledger.edit_entries() as entries:
        runs = [item for item in entries if fingerprint in item.dataset_fingerprints and item.method == release_method]
        if not runs:
            cause = f"has no release of these records by {release_method}"
            raise InputError(f"{ledger.path}: {cause}. Name the config and the ledger that it was run with")
        if (total := rho + sum_rho(find_same_dataset(entries, runs[-1]))) > (section.total_rho or 0):
            raise InputError(
                f"{ledger.path}: with this validation the dataset would have spent rho = {round_up(total, 7)} in all. "
                f'To spend that, write total_rho = "{round_up(total, 7)}" or more under [data]'
            )
        update = {
            "run_id": Key.from_entropy().secret.hex()[:32],
            "method": f"validation of {formula}",
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "rho": rho,
            "sketches": (),
        }
        entries.append(runs[-1].model_copy(update=update))
    return total
