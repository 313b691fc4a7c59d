"""Jinja templates of the configs that are generated for a user's files."""

import json
from collections.abc import Mapping
from typing import Any

import jinja2


def render_template(name: str, variables: Mapping[str, Any]) -> str:
    """Render `name`.jinja. A variable that is missing from `variables` is an error."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pipeline.api.templates", "."),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["toml"] = _format_toml
    return environment.get_template(f"{name}.jinja").render(variables)


def _format_toml(value: object) -> str:
    """Format a string, a number or a list of them on one line. For these types, JSON is valid TOML."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
