"""Compares the spellings of codes, and recognises cells that are not codes."""

import polars as pl

ERROR_VALUE = r"^(#(N/[ABD]|NV|GETTING_DATA)|#[¡¿]?[A-ZÀ-Ý][A-ZÀ-Ý/0_]+[!?]|Err:5\d\d|#{4,})$"
_TOTAL_WORDS = (
    "totals?|totaal|totale|totalt|totaux|insgesamt|gesamt(summe|ergebnis)?|summe|ogółem|celkem|итого|合[计計]"
)
TOTAL_CODE = rf"^(_T|All|Sum|(?i:((grand|sub|sous|overall)[ -]?)?({_TOTAL_WORDS}|ensemble)( g[eé]n[eé]ral)?)):?$"
_AREA_WORDS = "areas|regions|districts|states|counties|provinces|municipalities|towns|cities|wards|tracts|blocks"
TOTAL_PHRASE = rf"(?i)^((sub-?)?({_TOTAL_WORDS})[ :,].*|.*[ (](sub-?)?({_TOTAL_WORDS})[):]?|all ({_AREA_WORDS}))$"
_DISTINCT_SPELLINGS_REMEDY = "If they are different codes, write distinct_spellings = true"


def strip_cells(cells: pl.Series) -> pl.Series:
    """Return `cells` as text without outer spaces, or the enclosing quotes that remain after a separator and space."""
    text = cells.cast(pl.String).fill_null("").str.strip_chars()
    is_enclosed = text.str.starts_with('"')
    if not is_enclosed.any():
        return text
    content = text.str.extract(r'^"((?:[^"]|"")*)"$').str.replace_all('""', '"', literal=True).str.strip_chars()
    return content.fill_null(text)


def normalize_codes(codes: pl.Series) -> pl.Series:
    """Remove outer spaces and quotes, Unicode form, letter case, and the leading zeros or ".0" of a number."""
    return (
        codes.str.normalize("NFKC")
        .str.strip_chars(' \t\r"\u200b\ufeff')
        .str.to_lowercase()
        .str.replace(r"^(-?)0*(\d+)([.,]00?)?$", "${1}${2}")
    )


def select_non_integers(codes: pl.Series) -> pl.Series:
    """Return the `codes` that are not integers. This costs far less than a regular expression on a long list."""
    return codes.filter(codes.cast(pl.UInt64, strict=False).is_null())


def find_spelling_variants(codes: pl.Series) -> tuple[str, str] | None:
    """Return the first two different `codes` that are spellings of one code, in order, or None."""
    lengths = codes.str.len_bytes()
    can_differ_in_zeros = lengths.min() != lengths.max() and codes.str.starts_with("0").any()
    if not can_differ_in_zeros and select_non_integers(codes).str.contains(r"^[0-9A-Z][0-9A-Z_-]*$").all():
        return None
    distinct = codes.drop_nulls().unique(maintain_order=True)
    normalized = normalize_codes(distinct.str.replace_all(r"\s+", " ").str.replace(r"(\w)\.$", "${1}"))
    if not len(repeats := (~normalized.is_first_distinct()).arg_true()):
        return None
    return distinct.filter(normalized == normalized[repeats[0]])[0], distinct[repeats[0]]


def describe_spelling_variants(first: str, second: str) -> str:
    """Return the cause and the remedy for a result of `find_spelling_variants`."""
    is_invisible = pl.Series([first, second]).str.normalize("NFC").n_unique() == 1
    spellings = f"{second!a} and {first!a}" if is_invisible else f"{second!r} and {first!r}"
    differences = "letter case, zeros, spaces, a final period or Unicode form"
    return f"{spellings} differ only in {differences}. Use one spelling. {_DISTINCT_SPELLINGS_REMEDY}"
