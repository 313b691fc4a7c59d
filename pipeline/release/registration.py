"""Enters one publishable run in the ledger.

A formal release is charged before its noise is drawn. Any other is checked before it starts, and entered once its
tables are verified, so that a refused run leaves no entry.
"""

import hashlib
from collections.abc import Sequence
from datetime import UTC, datetime
from fractions import Fraction
from os import PathLike
from pathlib import Path

from pipeline.errors import InputError, prefix_errors
from pipeline.model.records import WEIGHT, Records
from pipeline.privacy.guarantee import round_up
from pipeline.privacy.keys import Key
from pipeline.release import earlier_tables, further_release
from pipeline.release.executor import RECORDS_FILE
from pipeline.release.inputs import ReleaseInputs
from pipeline.release.publishability import Outcome
from pipeline.steps.outcome import list_exact_marginals
from pipeline.steps.record_sampling import expand_to_persons
from pipeline.storage.contents import digest_geography
from pipeline.storage.exact_marginals import store_marginal
from pipeline.storage.fingerprints import digest_columns, digest_json, digest_moves, sketch_records
from pipeline.storage.ledger import Ledger, LedgerEntry, Protection, find_same_dataset, sum_rho
from pipeline.storage.manifest import digest_noise
from pipeline.storage.relations import digest_relations
from pipeline.storage.views import restore_views, store_view
from pipeline.tabular.source import InputSource
from pipeline.version import __version__


class Registration:
    """The ledger entry of a run, as it is built. The constructor only reads the ledger.

    Args:
        ledger: Where the entry goes.
        inputs: The run's design and steps.
        records: The records as they were read.
        sources: The files or frames of the persons and of any housing units.
        output_directory: The release directory.
    """

    def __init__(
        self,
        ledger: Ledger,
        inputs: ReleaseInputs,
        records: Records,
        sources: Sequence[InputSource],
        output_directory: Path,
    ) -> None:
        self._ledger, self._section, self._design = ledger, inputs.config.sections.data, inputs.design
        steps, guarantee = inputs.steps, inputs.steps.properties.guarantee
        self._linked_entries = further_release.list_linked_entries(inputs.design)
        self._edits_rows = all(step.updates_input_rows for step in steps.record_steps)
        self.is_formal = guarantee is not None
        fingerprints = [f"name:{self._section.dataset}"] if self._section.dataset else []
        if (checksum := records.compute_checksum(["persons"])).strip("0"):
            fingerprints.append(f"counts:{checksum}")
        for path in (Path(source).resolve() for source in sources if isinstance(source, str | PathLike)):
            fingerprints += [f"path:{path}", _fingerprint_bytes(path)]
        self._entry = LedgerEntry(
            run_id="",
            time="",
            output_directory=str(output_directory.absolute()),
            rho=guarantee.rho - sum_rho(self._linked_entries) if guarantee else Fraction(0),
            dataset_fingerprints=(*fingerprints, *(linked.dataset_fingerprints[0] for linked in self._linked_entries)),
            method=steps.method,
            sketches=tuple(sketch_records(inputs.design, records)),
            protection=None if guarantee else _describe_protection(inputs, records),
            views=tuple(store_view(inputs.design, view) for view in steps.table_step.views),
        )
        self._validate_views = steps.table_step.validate_earlier_views if steps.table_step.views else None
        self._audit_inputs: tuple[Records, Outcome] | None = None
        self._serves_requests = steps.table_step.serves_requests
        self._uses_key, self._record_step_count = steps.table_step.uses_key, len(steps.record_steps)

    def choose_key(self) -> Key:
        """Return the key of an earlier run that this one must repeat, or else a fresh key."""
        if not (protection := self._entry.protection):
            return Key.from_entropy()
        secret = further_release.find_reusable_secret(protection, self._find_history(self._ledger.read_entries()))
        return Key(bytes.fromhex(secret)) if secret else Key.from_entropy()

    def validate_run(self, key: Key) -> str:
        """Raise `InputError` if the ledger refuses a run with `key`; otherwise describe what would be entered."""
        self._ledger.validate_writable()
        self._set_key(key)
        entries = self._ledger.read_entries()
        if any(entry.run_id == self._entry.run_id for entry in entries):
            return "nothing more would be charged"
        self._validate_entry(self._find_history(entries))
        return f"rho = {round_up(self._entry.rho, 7)} would be charged" if self.is_formal else "it would be entered"

    def begin_run(self, key: Key) -> list[str]:
        """Validate the run with its stored `key`, and charge it if it is formal. Return notes for the operator."""
        self.validate_run(key)
        if not self.is_formal:
            return []
        del self._design  # a nation's areas need not stay in memory during verification
        return [self._commit_entry()]

    def finish_run(self, public_directory: Path) -> list[str]:
        """Complete the entry of the verified release in `public_directory`. Return notes for the operator."""
        # A later release that links to this one, or a table on demand, finds its entry by this fingerprint.
        release_fingerprint = f"release:{digest_noise(public_directory)}"
        if not self.is_formal:
            if self._serves_requests:
                fingerprints = (*self._entry.dataset_fingerprints, release_fingerprint)
                self._entry = self._entry.model_copy(update={"dataset_fingerprints": fingerprints})
            return [self._commit_entry()]
        with self._ledger.edit_entries() as entries:
            for index, entry in enumerate(entries):
                if entry.run_id == self._entry.run_id:
                    fingerprints = tuple(dict.fromkeys([*entry.dataset_fingerprints, release_fingerprint]))
                    entries[index] = entry.model_copy(update={"dataset_fingerprints": fingerprints})
        return []

    def add_outcome(
        self, before: Records, copies: Sequence[Records], outcome: Outcome, confidential_directory: Path
    ) -> None:
        """Note the records `before` any record steps, their `copies` after them, and the `outcome`."""
        protection, design, after = self._entry.protection, self._design, copies[0] if copies else before
        assert protection
        digests, sketches = protection.input_digests, self._entry.sketches
        if self._record_step_count:
            digests, sketches = digest_columns(design, after), (*sketches, *sketch_records(design, after))
        if self._record_step_count and self._edits_rows:
            digests = {name: digest for name, digest in digests.items() if not name.startswith(WEIGHT)}  # rounded
            original = expand_to_persons(before) if len(after) > len(before) else before
            digests["swaps"] = digest_moves(design, original, after)
        records_path = confidential_directory / RECORDS_FILE
        records_file = _fingerprint_bytes(records_path) if records_path.exists() else ""
        exact = list_exact_marginals(design, outcome.published, outcome.coverage)
        protection = protection.model_copy(
            update={
                "output_digests": digests,
                "records_file": records_file,
                "exact_marginals": tuple(store_marginal(design, item) for item in exact),
                "published_marginals": tuple(store_marginal(design, item) for item in outcome.published),
            }
        )
        fingerprints = (*self._entry.dataset_fingerprints, *filter(None, [records_file]))
        update = {"protection": protection, "sketches": sketches, "dataset_fingerprints": fingerprints}
        self._entry = self._entry.model_copy(update=update)
        # Otherwise the records need not stay in memory during verification.
        if exact or earlier_tables.needs_joint_audit(self._entry, self._find_history(self._ledger.read_entries())):
            self._audit_inputs = after, outcome

    def _commit_entry(self) -> str:
        """Add the entry, once however often the run is resumed, and return a note for the operator."""
        with self._ledger.edit_entries() as entries:
            history = self._find_history(entries)
            if all(entry.run_id != self._entry.run_id for entry in entries):
                self._validate_entry(history)
                if not self.is_formal:
                    history = self._validate_jointly(entries, history)
                entries += [entry for entry in history if entry not in entries]
                now = datetime.now(UTC).isoformat(timespec="seconds")
                entries.append(self._entry.model_copy(update={"time": now}))
                history.append(entries[-1])
        releases = f"{len(history)} release{'s' if len(history) > 1 else ''} ({self._ledger.path})"
        if self.is_formal:
            return f"this dataset has spent rho = {round_up(sum_rho(history), 7)} in {releases}"
        return f"this dataset has had {releases}"

    def _set_key(self, key: Key) -> None:
        # A formal run is known by its key, so that it is charged once. Any other may share its key with an earlier
        # one, so it is always checked as a further release.
        run_key = key.derive_subkey("ledger") if self.is_formal else Key.from_entropy()
        update: dict[str, object] = {"run_id": run_key.secret.hex()[:32]}
        if protection := self._entry.protection:
            conditions = dict(protection.conditions)
            if self._uses_key:
                draws_key = key.derive_subkey("ledger", self._record_step_count)
                conditions[further_release.RANDOM_DRAWS] = draws_key.secret.hex()[:32]
            update["protection"] = protection.model_copy(update={"secret": key.secret.hex(), "conditions": conditions})
        self._entry = self._entry.model_copy(update=update)

    def _find_history(self, entries: Sequence[LedgerEntry]) -> list[LedgerEntry]:
        """Return the entries of this dataset. They include a linked release, even one made with another ledger."""
        unlisted = [linked for linked in self._linked_entries if not find_same_dataset(entries, linked)]
        return find_same_dataset([*entries, *unlisted], self._entry)

    def _validate_entry(self, history: Sequence[LedgerEntry]) -> None:
        with prefix_errors(str(self._ledger.path)):
            if self.is_formal:
                further_release.validate_budget(self._entry.rho, history, self._section)
            else:
                further_release.validate_repeat(self._entry, history, self._section)
        earlier = further_release.list_other_view_entries(self._entry, history)
        if earlier and self._validate_views and not self._section.accept_further_release:
            # An informal release has this fingerprint only if it serves requests.
            fingerprints = (item for entry in history if entry.protection for item in entry.dataset_fingerprints)
            serves_requests = self._serves_requests or any(item.startswith("release:") for item in fingerprints)
            with prefix_errors(f"{self._ledger.path}: together with the earlier releases of this dataset"):
                self._validate_views(restore_views(self._design, earlier), serves_requests)

    def _validate_jointly(self, entries: list[LedgerEntry], history: list[LedgerEntry]) -> list[LedgerEntry]:
        """Audit the exact tables of `history` and this release together, and return `history` as it then is.

        Its entries of an older format are upgraded in `entries` too.
        """
        if self._section.accept_further_release or not earlier_tables.needs_joint_audit(self._entry, history):
            return history
        with prefix_errors(f"{self._ledger.path}: together with the earlier releases of this dataset"):
            if not self._audit_inputs:
                raise InputError("exact tables were released during this run. Run it again")
            for entry in (entry for entry in history if entry.protection):
                upgraded = earlier_tables.upgrade_entry(entry, entries, self._design, *self._audit_inputs)
                entries[entries.index(entry)] = upgraded
            history = self._find_history(entries)
            earlier_tables.validate_jointly(self._design, *self._audit_inputs, history)
        return history


def _describe_protection(inputs: ReleaseInputs, records: Records) -> Protection:
    """Return the entry's `protection`, without the values that depend on the key."""
    steps, design, protect = inputs.steps, inputs.design, inputs.config.sections.protect
    digests, record_step_count = digest_columns(design, records), len(steps.record_steps)
    # Any step but swapping addresses its random bits by all columns, so another column means other draws.
    columns = [] if all(step.updates_input_rows for step in steps.record_steps) else sorted(digests)
    settings = [step.settings.model_dump(mode="json", exclude_defaults=True) for step in steps.record_steps]
    if (conditions := steps.table_step.get_repeat_conditions()) is None:  # then the whole design must be the same
        description = [design.to_json(), digest_geography(design), protect[record_step_count:], __version__]
        if steps.table_step.confidential_inputs:
            description.append(steps.table_step.confidential_inputs)
        conditions = {further_release.SAME_DESIGN: description}
    method_names = steps.method_names[:record_step_count]
    return Protection(
        secret="0" * 64,
        record_steps=digest_json([method_names, settings, columns]) if record_step_count else "",
        input_digests=digests,
        output_digests={} if record_step_count else digests,
        carried_columns=tuple(name for step in steps.record_steps for name in step.carried_columns),
        table_method=steps.table_method,
        conditions={name: digest_json(value) for name, value in conditions.items()},
        relations=digest_relations(design),
    )


def _fingerprint_bytes(path: Path) -> str:
    """Return the fingerprint of a file's contents, or of those of a directory's files regardless of their names."""
    digests = []
    for file_path in filter(Path.is_file, [path, *path.rglob("*")]):
        with file_path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").digest())
    return f"bytes:{hashlib.sha256(b''.join(sorted(digests))).hexdigest()}"
