"""Encodes the metrics as Parquet and CSV."""

import io
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np
import polars as pl

from pipeline.metrics.rows import ALL
from pipeline.tabular.csv_writer import encode_csv, format_fields
from pipeline.tabular.parquet import create_text_metadata

MAX_CSV_BYTES = 19_000_000
_CSV_CHUNK_ROWS = 50_000  # so that each chunk reuses the memory of the last
_GROUP_ROWS = 500_000  # each row group repeats the dictionaries


def encode_parquet(frame: pl.DataFrame) -> bytes:
    """Return `frame` as the content of a Parquet file, whose `Enum` columns are read back as text."""
    metadata = create_text_metadata(frame)
    frame.write_parquet(
        buffer := io.BytesIO(), compression_level=1, statistics=False, row_group_size=_GROUP_ROWS, metadata=metadata
    )
    return buffer.getvalue()


def encode_metrics_csv(rows: pl.DataFrame, max_bytes: int = MAX_CSV_BYTES) -> Iterator[bytes]:
    """Yield the chunks of a CSV file of at most `max_bytes`.

    If `rows` do not all fit, it has the pooled metrics, then those by category, then those by category and size
    class, each for as many whole tables as fit, from the table with the fewest rows.
    """
    text_columns = [column for column in rows if column.dtype == pl.String]
    rows = rows.with_columns(item.cast(pl.Enum(sorted({ALL, *item.unique().drop_nulls()}))) for item in text_columns)
    fields = {
        name: format_fields(dtype.categories) for name, dtype in rows.schema.items() if isinstance(dtype, pl.Enum)
    }

    def encode_rows(frame: pl.DataFrame) -> bytes:
        columns = {name: texts[frame[name].to_physical()] for name, texts in fields.items()}
        frame = pl.DataFrame(frame.to_dict() | columns)
        frame.write_csv(buffer := io.BytesIO(), include_header=False, quote_style="never")
        return buffer.getvalue()

    yield (header := next(encode_csv([rows.clear()])))
    max_bytes -= len(header)
    if _can_fit_csv(rows, fields, max_bytes):
        yield from map(encode_rows, rows.iter_slices(_CSV_CHUNK_ROWS))
        return
    for group in _iterate_groups(rows):
        chunks = []
        for chunk in map(encode_rows, group.iter_slices(_CSV_CHUNK_ROWS)):
            if (max_bytes := max_bytes - len(chunk)) < 0:
                return
            chunks.append(chunk)
        yield from chunks


def _can_fit_csv(rows: pl.DataFrame, fields: Mapping[str, pl.Series], max_bytes: int) -> bool:
    """Whether `rows` take at most `max_bytes`. `fields` has the text of each category of the `Enum` columns."""
    if (byte_count := len(rows) * rows.width) > max_bytes // 2:  # the separators, of fields of one byte or more
        return False
    for name, texts in fields.items():
        byte_count += texts.str.len_bytes().to_numpy().take(rows[name].drop_nulls().to_physical().to_numpy()).sum()
    numbers = (column.cast(pl.String).str.len_bytes().cast(pl.Int64) for column in rows.drop(*fields))
    return bool(byte_count <= max_bytes and byte_count + sum(lengths.sum() for lengths in numbers) <= max_bytes)


def _iterate_groups(rows: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Yield the rows of each tier and table, in the order of `encode_metrics_csv`, without copying them."""
    is_split = (rows["category"] != ALL) & (rows["table"] != ALL)
    tiers = is_split.to_numpy().view(np.int8) + (is_split & (rows["size_class"] != ALL)).to_numpy().view(np.int8)
    tables = rows["table"].to_physical().to_numpy()
    bounds = [0, *(np.flatnonzero((tiers[1:] != tiers[:-1]) | (tables[1:] != tables[:-1])) + 1).tolist(), len(rows)]
    groups = defaultdict[tuple[int, int], list[pl.DataFrame]](list)
    for start, stop in pairwise(bounds):
        groups[tiers[start], tables[start]].append(rows.slice(start, stop - start))
    for key in sorted(groups, key=lambda key: (key[0], sum(map(len, groups[key])))):
        yield pl.concat(groups[key])
