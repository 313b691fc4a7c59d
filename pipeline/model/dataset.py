"""All confidential input of a release."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from geography import Histogram
from pipeline.model.records import Records
from pipeline.model.universe import PERSONS


@dataclass(frozen=True, eq=False)
class Dataset:
    """The `records` of each universe that has a file, and each exact invariant's values by area and cell."""

    records: Mapping[str, Records]
    invariant_values: Sequence[Histogram] = ()

    @property
    def persons(self) -> Records:
        """The person records, from which households are counted too."""
        return self.records[PERSONS]

    def replace_persons(self, persons: Records) -> Dataset:
        """Return the same dataset with other person records."""
        return replace(self, records={**self.records, PERSONS: persons})
