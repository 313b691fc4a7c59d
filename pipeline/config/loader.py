"""Loads a config, and resolves the paths in it."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, Self

import polars as pl

from pipeline.config.codes import describe_spelling_variants, find_spelling_variants
from pipeline.config.hrc import read_hrc
from pipeline.config.sections import AmountSection, AttributeSection, Sections
from pipeline.errors import InputError, prefix_errors, suggest_name
from pipeline.runtime.paths import StrPath

MAX_CONFIG_BYTES = 16 * 2**20

ConfigSource = StrPath | Mapping[str, Any]


@dataclass(frozen=True)
class Config:
    """A validated config and its location.

    Attributes:
        sections: The settings, with hierarchy files expanded and every summed amount declared.
        label: The name of the config in error messages.
        directory: The base of its relative paths.
        path: The config file, or None if the config was a mapping.
    """

    sections: Sections
    label: str
    directory: Path
    path: Path | None = None

    @classmethod
    def from_source(cls, source: ConfigSource, *, needs_steps: bool = True) -> Self:
        """Load a config from a TOML file, or from a mapping whose paths are relative to the working directory.

        Unless `needs_steps` is false, it must have a `[[protect]]` table.
        """
        path = None if isinstance(source, Mapping) else Path(source)
        label, directory = (str(path), path.parent) if path else ("config", Path.cwd())
        with prefix_errors(label):
            sections = Sections.from_mapping(read_toml(path) if path else source)
            if needs_steps and not sections.protect:
                raise InputError("protect: is missing; add it")
            attributes = {name: _expand_hierarchy(name, item, directory) for name, item in sections.attributes.items()}
            attributes = {name: _copy_source_categories(name, attributes) for name in attributes}
            for attribute_name, attribute in attributes.items():
                _validate_spellings(attribute_name, attribute)
        magnitudes = (name for step in sections.protect if isinstance(name := step.get("magnitude"), str))
        amounts = sections.amounts | {name: AmountSection() for name in magnitudes if name not in sections.amounts}
        return cls(sections.model_copy(update={"attributes": attributes, "amounts": amounts}), label, directory, path)

    def resolve_path(self, path: Path | None, section: str) -> Path:
        """Return `path` joined to the config's directory. If it is None, raise an error that names `section`."""
        if path is None:
            raise InputError(f"{self.label}: {section}.path: is missing; add it")
        return self.directory / path.expanduser()

    def get_input_source[T](self, section: Literal["data", "geography", "housing"], override: T | None) -> T | Path:
        """Return `override` or, if that is None, the path of the file that `section` names."""
        return self.resolve_path(getattr(self.sections, section).path, section) if override is None else override


def _expand_hierarchy(name: str, section: AttributeSection, directory: Path) -> AttributeSection:
    """Replace the `hierarchy` file of the attribute `name` with the values and groupings that it defines."""
    if section.hierarchy is None:
        return section
    branches = read_hrc(directory / section.hierarchy.expanduser(), lead_string=section.lead_string)
    *upper_levels, leaves = zip(*branches, strict=True)
    groupings: dict[str, dict[str, list[str]]] = {}
    for depth, groups in enumerate(upper_levels, 1):
        for group, leaf in zip(groups, leaves, strict=True):
            groupings.setdefault(f"{name}_{depth}", {}).setdefault(group, []).append(leaf)
    settings = section.model_dump(exclude={"hierarchy", "lead_string"})
    settings |= {"values": list(leaves), "groupings": groupings | section.groupings}
    return AttributeSection.from_mapping(settings, "attributes", name)


def _copy_source_categories(name: str, attributes: Mapping[str, AttributeSection]) -> AttributeSection:
    """Return the attribute `name`, with the categories and labels of its `source` if it has one."""
    section = attributes[name]
    if section.source is None or section.values:
        return section
    sources = {
        source_name: (list(codes), attribute)
        for attribute_name, attribute in attributes.items()
        if not attribute.is_of_household
        for source_name, codes in {attribute_name: attribute.values, **attribute.groupings}.items()
    }
    if section.source not in sources:
        cause = f"{section.source!r} is not an attribute or a grouping of persons"
        raise InputError(f"attributes.{name}.source: {cause}. {suggest_name(section.source, sources)}")
    values, source = sources[section.source]
    labels = {code: label for code, label in source.labels.items() if code in values}
    labels |= source.grouping_labels.get(section.source, {}) | section.labels
    inherited = {"values": values, "labels": labels, "distinct_spellings": source.distinct_spellings}
    return AttributeSection.from_mapping(section.model_dump() | inherited, "attributes", name)


def _validate_spellings(name: str, attribute: AttributeSection) -> None:
    if attribute.distinct_spellings:
        return
    for codes in (attribute.values, *attribute.groupings.values()):
        if variants := find_spelling_variants(pl.Series(list(codes), dtype=pl.String)):
            raise InputError(f"attributes.{name}: {describe_spelling_variants(*variants)}")


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the TOML file at `path`, with floats as exact `Decimal` values. Errors do not include the path."""
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(f"is larger than {MAX_CONFIG_BYTES // 2**20} MiB, the limit. Is it the data file?")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"), parse_float=Decimal)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError("is not UTF-8 text. Save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        hint = 'Text needs straight "quotes", a path needs / and not \\, and a decimal needs a point'
        raise InputError(f"is not valid TOML: {error}. {hint}") from None
