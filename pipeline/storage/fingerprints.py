"""Fingerprints of confidential records, by which the ledger recognises them. They are stored, so none may change.

They depend on the codes of areas and categories and on the input's column names, never on the order of rows or lists.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from itertools import chain

import numpy as np
import polars as pl
lazy from scipy.special import chdtrc, erf

from geography.arrays import Floats, Ints, combine_labels, compile_kernel, iterate_slices
from pipeline.model import Design
from pipeline.model.records import AMOUNT, AREA, ATTRIBUTE, HOUSEHOLD, WEIGHT, Records
from pipeline.model.schema import Attribute
from pipeline.privacy.keys import KEY_BYTES, Key, hash_texts

type ColumnDigests = dict[str, str]
type LevelSketch = dict[str, dict[str, str]]  # area hash -> column -> counts of the buckets, separated by spaces

_CHUNK_ROWS = 1 << 16
_SKETCH_AREA_COUNT = 32
_SKETCH_BUCKET_COUNT = 16
_MAX_SKETCHED_LEVEL_SIZE = 300_000
_JOINT = "the combinations of values"
_TOTAL = ""  # the column name of an area's population
_CLOSE_DISTANCE = 0.32  # in standard deviations; a quarter of independent pairs of counts are so close
_MAX_REMOVED_SHARE = 0.05
_MIN_SUBSET_PAIRS = 4
_MIN_CLOSE_SHARE = 0.7
_SIGNIFICANCE = 1e-6  # far below the acceptable rate of false matches, since the counts of one area are dependent


def digest_json(value: object) -> str:
    """Return 128 bits of the SHA-256 of `value`, whatever the order of its mappings' keys."""
    return hashlib.sha256(json.dumps(value, default=str, sort_keys=True).encode()).hexdigest()[:32]


def hash_codes(codes: pl.Series) -> Ints:
    """Return 64 bits for each code, ignoring letter case and leading zeros."""
    return hash_texts(Key(bytes(KEY_BYTES)), codes.str.to_lowercase().str.strip_chars_start("0") + " ")


def get_column_key(attribute: Attribute) -> str:
    """Return the name under which `attribute` is stored: its input column, and its bins if it has any."""
    return attribute.column.casefold() + (str(list(attribute.bins)) if attribute.bins else "")


def digest_columns(design: Design, records: Records) -> ColumnDigests:
    """Return digests of `records`, so that two configs can be compared on those that both have.

    There is one of each column by finest area, one of each column by record key if there are keys, and one of all
    attributes, second geographies and amounts together.
    """
    area_hashes = hash_codes(design.hierarchy.finest.codes)
    columns = [(AREA, area_hashes, records.get_leaves()), *_iterate_columns(design, records)]
    ids = {name: records.arrays[name] for name, column in records.columns.items() if column.is_per_row}
    salts = {name: hash_codes(pl.Series([name])) for name, _, _ in columns if name not in (HOUSEHOLD, WEIGHT)}
    joint_name = f"{_JOINT}[{digest_json(sorted(name for name, _, _ in columns if name in salts))}]"
    sums: Counter[str] = Counter()
    for rows in iterate_slices(max(len(records), 1), _CHUNK_ROWS):
        areas, counts = area_hashes[records.get_leaves()[rows]], records.counts[rows]
        bases = {f" by {name}": _hash_pair(areas, keys[rows].astype(np.uint64)) for name, keys in ids.items()}
        joint = np.zeros(len(counts), np.uint64)
        chunk_sums = {}  # where two attributes read one column, the last has its digests
        for name, code_hashes, array in columns:
            values = array[rows].astype(np.uint64) if code_hashes is None else code_hashes.take(array[rows])
            for suffix, base in ({"": areas} | bases).items():
                chunk_sums[name + suffix] = _sum_pair_hashes(base, values, counts)
            if name in salts:
                joint += _hash_pair(values, salts[name])
        sums.update(chunk_sums | {joint_name: _sum_pair_hashes(joint, joint, counts)})
    return {name: f"{total % 2**64:016x}" for name, total in sums.items()}


def _iterate_columns(design: Design, records: Records) -> Iterator[tuple[str, Ints | None, Ints]]:
    """Yield each column's name, the hash of each of its codes if it has any, and its values or code indices."""
    for attribute, categories in zip(design.schema.attributes, records.categories, strict=True):
        yield ATTRIBUTE + get_column_key(attribute), hash_codes(pl.Series(attribute.values)), categories
    for level in design.hierarchy.second_geographies:
        column = design.sections.geography.second[level.name].column or level.name
        yield AREA + column.casefold(), hash_codes(level.codes), records.get_leaves(level.base)
    for name, amount in design.sections.amounts.items():
        values = np.nan_to_num(records.arrays[AMOUNT + name], nan=np.inf) + 0.0
        yield AMOUNT + (amount.column or name).casefold(), None, values.view(np.uint64)
    for name in (HOUSEHOLD, WEIGHT):
        if name in records.arrays:
            yield name, None, records.arrays[name]


@compile_kernel
def _hash_pair(first: Ints, second: Ints) -> Ints:
    """Hash pairs of unsigned 64-bit integers, as arrays or as scalars."""
    mixed = first + (second ^ (second >> np.uint64(29))) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return mixed ^ (mixed >> np.uint64(32))  # type: ignore[no-any-return]


@compile_kernel
def _sum_pair_hashes(first: Ints, second: Ints, counts: Ints) -> int:
    total = np.uint64(0)
    for index, count in enumerate(counts):
        total += _hash_pair(first[index], second[index]) * np.uint64(count)  # type: ignore[assignment]
    return total  # type: ignore[return-value]


def digest_moves(design: Design, before: Records, after: Records) -> str:
    """Return a digest of how many records went from each finest area to each other. Both have the same rows."""
    areas = hash_codes(design.hierarchy.finest.codes)
    return f"{_sum_pair_hashes(areas[before.get_leaves()], areas[after.get_leaves()], after.counts):016x}"


def sketch_records(design: Design, records: Records) -> list[LevelSketch]:
    """Return, for each spine level, the counts by each attribute in the populated areas that have the lowest hashes.

    Any config of the same persons therefore samples the same areas.
    """
    leaves, leaf_count = records.get_leaves(), len(design.hierarchy.finest)
    is_populated = np.zeros(leaf_count, np.int64)
    is_populated[leaves] = 1
    buckets = {
        get_column_key(attribute): (categories, _assign_buckets(attribute))
        for attribute, categories in zip(design.schema.attributes, records.categories, strict=True)
    }
    samples = []
    for depth, level in enumerate(design.hierarchy.spine):
        if depth > 1 and len(level) > _MAX_SKETCHED_LEVEL_SIZE:
            break
        populated = np.flatnonzero(level.sum_leaves(is_populated))
        hashes = hash_codes(level.codes.gather(populated))
        order = np.argsort(hashes)[:_SKETCH_AREA_COUNT]
        slot_of_area = np.full(len(level), -1, np.int8)
        slot_of_area[populated[order]] = np.arange(len(order))
        samples.append((hashes[order], slot_of_area[level.map_leaves_to_areas()]))
    # Leaves in the same sampled areas of all levels form a class, so that one pass over the records serves them all.
    labels = combine_labels([slot_of_leaf for _, slot_of_leaf in samples])
    _, examples, class_of_leaf = np.unique(labels, return_index=True, return_inverse=True)
    sums = np.zeros((1 + len(buckets), len(examples), _SKETCH_BUCKET_COUNT))
    for rows in iterate_slices(len(records), _CHUNK_ROWS):
        offsets, counts = class_of_leaf[leaves[rows]] * _SKETCH_BUCKET_COUNT, records.counts[rows].astype(float)
        cells = (offsets + bucket_of.take(categories[rows]) for categories, bucket_of in buckets.values())
        for table, table_cells in zip(sums, chain([offsets], cells), strict=True):
            table += np.bincount(table_cells, counts, table.size).reshape(table.shape)
    sketches = []
    for hashes, slot_of_leaf in samples:
        sketch: LevelSketch = {}
        for slot, area_hash in enumerate(hashes):
            totals, *by_attribute = sums[:, slot_of_leaf[examples] == slot].sum(axis=1)
            columns = {_TOTAL: totals[:1], **dict(zip(buckets, by_attribute, strict=True))}
            sketch[f"{area_hash:016x}"] = {
                name: " ".join(f"{count:.0f}" for count in row) for name, row in columns.items()
            }
        sketches.append(sketch)
    return sketches


def _assign_buckets(attribute: Attribute) -> Ints:
    return (hash_codes(pl.Series(attribute.values)) % _SKETCH_BUCKET_COUNT).astype(np.intp)


def is_same_population(first: LevelSketch, second: LevelSketch) -> bool:
    """Whether the common areas' counts are far closer than those of two independent samples could be."""
    by_column: dict[str, list[tuple[int, int]]] = {}
    for area in first.keys() & second.keys():
        for column in (first[area].keys() & second[area].keys()) - {_TOTAL} or {_TOTAL}:
            pairs = zip(map(int, first[area][column].split()), map(int, second[area][column].split()), strict=True)
            by_column.setdefault(column, []).extend(filter(any, pairs))
    has_same_areas = first.keys() == second.keys() and len(first) > 1
    # One column may have been recoded, so each is also tested alone.
    return _has_related_counts([*chain(*by_column.values())], has_same_areas, len(by_column)) or any(
        _has_related_counts(pairs, has_same_areas and len(pairs) >= 2 * _MIN_SUBSET_PAIRS, 1)
        for pairs in by_column.values()
    )


def _has_related_counts(pairs: list[tuple[int, int]], is_complete: bool, column_count: int) -> bool:
    if len(pairs) < 2:
        return False
    left, right = np.array(pairs, np.float64).T
    if is_complete:  # these two rules decide where there are too few counts for a test
        distance = np.abs(left - right).sum()
        is_subset = len(pairs) >= _MIN_SUBSET_PAIRS and ((left >= right).all() or (left <= right).all())
        if distance <= 2 * column_count or (is_subset and distance <= _MAX_REMOVED_SHARE * left.sum()):
            return True
    # Records that were removed evenly shift every count by one factor.
    factor = np.clip(np.median((left + 0.5) / (right + 0.5)), 0.8, 1.25)
    return _is_too_close(left, right, 0) or _is_too_close(left, right * factor, 1)


def _is_too_close(left: Floats, right: Floats, fitted_count: int) -> bool:
    """Fisher's combined test against independent Poisson counts, without the `fitted_count` closest pairs."""
    distances = np.sort(np.maximum(np.abs(left - right), 0.25) / np.sqrt(left + right))[fitted_count:]
    statistic = -2 * np.log(erf(distances / np.sqrt(2))).sum()
    is_mostly_close = np.mean(distances < _CLOSE_DISTANCE) >= _MIN_CLOSE_SHARE
    return bool(is_mostly_close and chdtrc(2 * len(distances), statistic) < _SIGNIFICANCE)
