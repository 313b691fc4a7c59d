"""A finished release as a scenario: its tables are read once, and scored in place of a simulated release."""

import hashlib
from dataclasses import replace

import numpy as np

from pipeline.release.published import PublishedTables

NO_COUNTERFACTUAL = "the release is a given file, and cannot be made again without the targets"


def load_tables(published: PublishedTables) -> PublishedTables:
    """Return `published` with all counts in memory and without sums, so that a worker needs none of its files."""
    cells = {table: published.cells(table) for table in published.design.tables}
    return replace(published, cells=cells.__getitem__, sums=None)


def digest_tables(published: PublishedTables) -> str:
    """Return the SHA-256 of the counts and the records of `published`."""
    digest = hashlib.sha256()
    histograms = (counts for table in published.design.tables for counts in published.cells(table).values())
    arrays = [array for counts in histograms for array in (counts.starts, counts.cells, counts.counts)]
    for array in (*arrays, *(array for records in published.copies for array in records.arrays.values())):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
