"""A county of two towns and six blocks, and a release of it that is made here and not by tallyveil."""

import json
from html.parser import HTMLParser
from itertools import product

import numpy as np
import polars as pl

HOSTILE_NAME = '</script><img src=x onerror="alert(1)"> & Sons'
BLOCKS = [f"44001000100100{index}" for index in range(6)]
AGES, SEXES = ["0-17", "18-39", "40-64", "65+"], ["f", "m"]
TOWNS = {"01": "Éastham", "02": HOSTILE_NAME}
GEOGRAPHY = pl.DataFrame({"geoid": BLOCKS, "town": ["01"] * 3 + ["02"] * 3}).with_columns(
    town_name=pl.col("town").replace(TOWNS)
)
_generator = np.random.default_rng(0)
TRUE_COUNTS = _generator.integers(0, 60, (len(BLOCKS), len(SEXES), len(AGES)))
PUBLISHED_COUNTS = np.maximum(TRUE_COUNTS + _generator.integers(-9, 10, TRUE_COUNTS.shape), 0)


def convert_to_rows(counts):
    rows = pl.DataFrame(list(product(BLOCKS, SEXES, AGES)), ["geoid", "sex", "age"], orient="row")
    return rows.with_columns(n=counts.reshape(-1))


def create_config(directory, **report):
    """Write the true rows and the geography to `directory`, and return a config without steps."""
    convert_to_rows(TRUE_COUNTS).write_csv(directory / "true.csv")
    GEOGRAPHY.write_csv(directory / "blocks.csv")
    return {
        "data": {"path": directory / "true.csv", "count": "n"},
        "geography": {
            "path": directory / "blocks.csv",
            "code": "geoid",
            "levels": {"block": 15},
            "off_spine": ["town"],
            "names": {"town": "town_name"},
        },
        "attributes": {
            "sex": {"values": SEXES, "title": "Sex", "labels": {"f": "Female", "m": "Male"}},
            "age": {"values": AGES},
        },
        "tables": {"total": "total", "sex_age": {"query": "sex * age", "title": "Sex by age", "margins": True}},
        "report": report,
    }


def write_squares(path, codes):
    """Write a row of unit squares as GeoJSON, and return the keys that name the file."""
    rings = [[[x, 0], [x + 1, 0], [x + 1, 1], [x, 1], [x, 0]] for x in range(len(codes))]
    features = [
        {"type": "Feature", "properties": {"id": code}, "geometry": {"type": "Polygon", "coordinates": [ring]}}
        for code, ring in zip(codes, rings, strict=True)
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return {"path": path, "code": "id"}


class Elements(HTMLParser):
    """The `tags` of a page with their attributes, and each of its `texts` with the preceding tag."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [("", {})], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if data.strip():
            self.texts.append((self.tags[-1][0], data))
