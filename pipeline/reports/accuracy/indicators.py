"""The sections of the accuracy report on rates, median age and age pyramids."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from pipeline.config.metrics import MEDIAN_AGE
from pipeline.metrics.indicators.pyramids import MIN_PYRAMID_POPULATION, Pyramid
from pipeline.metrics.indicators.scoring import BASE_CLASSES
from pipeline.metrics.specification import MetricSpecification
from pipeline.model import Design
from pipeline.reports.formatting import format_number
from pipeline.reports.page import MetricIndex, PageSection, PageTable, build_table, render_template

_COLUMNS = {
    "indicator_areas": "Areas",
    "indicator_undefined": "No published value",
    "indicator_mean_true": "Mean true value",
    "indicator_me": "ME",
    "indicator_mae": "MAE",
    "indicator_p95": "95% within",
    "indicator_max": "Largest error",
} | {name: f"MAE, base of {name}" for name in BASE_CLASSES}
_PYRAMID_COLUMNS = {"pyramid_areas": "Areas", "pyramid_mean": "Mean", "pyramid_max": "Largest"}
_MAX_PYRAMID_LEVELS = 2


def build_indicator_sections(
    specification: MetricSpecification, index: MetricIndex, pyramids: Sequence[Pyramid]
) -> list[PageSection]:
    """Return the section on rates and ratios, and the section on ages."""
    design, rate_tables = specification.design, []
    for name, rate in specification.settings.rates.items():
        base = design.labels.describe_filter(rate.denominator) or "all persons"
        caption = (
            f"{name}: persons ({design.labels.describe_filter(rate.numerator)}) per {rate.per:,} of the base ({base})"
        )
        rate_tables += _build_indicator_table(design, index, name, caption)
    age_tables = _build_indicator_table(design, index, MEDIAN_AGE, "Median age, in years")
    rows = [([design.labels.get_level_title(key.level)], metrics) for key, metrics in index.find_rows("pyramid_mean")]
    caption = f"Dissimilarity of age pyramids, in areas of {MIN_PYRAMID_POPULATION} persons or more, %"
    age_tables += build_table(caption, ["Level"], _PYRAMID_COLUMNS, rows)
    rate_text = (
        "Errors are in the unit of each rate, such as percentage points. An area whose true base is 0 is excluded."
    )
    age_text = (
        "Both medians are interpolated in the finest published age bands. The dissimilarity of a pyramid is the share "
        "of persons who would have to change age band or sex for the published shape to equal the true one."
    )
    charts = [_draw_pyramid(design, pyramid) for pyramid in _select_pyramids(design, pyramids)]
    return [PageSection("Rates and ratios", rate_text, rate_tables), PageSection("Age", age_text, age_tables, charts)]


def _build_indicator_table(design: Design, index: MetricIndex, name: str, caption: str) -> list[PageTable]:
    rows = []
    for level in design.hierarchy.levels:
        by_size = {
            size: index(level.name, category=name, size_class=size).get("indicator_mae") for size in BASE_CLASSES
        }
        metrics = index(level.name, category=name) | {size: mae for size, mae in by_size.items() if mae is not None}
        rows.append(([design.labels.get_level_title(level.name)], metrics))
    return build_table(caption, ["Level"], _COLUMNS, rows)


def _select_pyramids(design: Design, pyramids: Sequence[Pyramid]) -> list[Pyramid]:
    """Return the pyramids of the level with the most areas, after those of a named level or else of the next one."""
    levels = sorted(dict.fromkeys(item.level for item in pyramids), key=lambda name: -len(design.hierarchy[name]))
    levels[1:] = sorted(levels[1:], key=lambda name: name not in design.sections.geography.names)
    return [item for name in reversed(levels[:_MAX_PYRAMID_LEVELS]) for item in pyramids if item.level == name]


def _draw_pyramid(design: Design, pyramid: Pyramid) -> str:
    labels, published = design.labels, np.maximum(pyramid.published, 0)
    maximum = int(max(pyramid.true.max(), published.max()))
    step = next(step for power in range(20) for factor in (1, 2, 5) if 4 * (step := factor * 10**power) >= maximum)
    ticks = list(range(0, maximum + step, step))
    bands = [
        f"{low:g}\N{EN DASH}{high - 1:g}" if high > low + 1 else f"{low:g}" for low, high in pairwise(pyramid.edges)
    ]
    role = f"{'The worst-hit' if pyramid.is_worst else 'A typical'} {labels.get_level_title(pyramid.level)}"
    return render_template(
        "accuracy/pyramid.html",
        title=f"{role}: {labels.describe_area(pyramid.level, pyramid.geocode)}",
        note=f"{pyramid.true.sum():,} persons; dissimilarity {format_number(pyramid.dissimilarity)}%",
        sexes=[labels.describe_filter({pyramid.sex_name: [code]}) for code in pyramid.sex_codes],
        bands=[*bands, f"{pyramid.edges[-1]:g}+"],
        true_counts=pyramid.true.tolist(),
        published=published.tolist(),
        ticks=ticks[:: 2 if maximum >= 100_000 else 1],
        limit=ticks[-1],
    )
