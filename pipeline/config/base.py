"""The base class and field types of config sections: exact numbers, no unknown keys, and readable errors."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    StrictInt,
    ValidationError,
    model_validator,
)

from pipeline.errors import InputError, suggest_name

_NUMBER_PATTERN = re.compile(r"[+-]?(\d+/0*[1-9]\d*|(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?)", re.ASCII)
_ERROR_MESSAGES = {
    "missing": "is missing; add it",
    "model_type": "must be a table of keys",
    "dict_type": "must be a table of keys, such as { name = value }",
    "list_type": "must be a list. Write [a, b] for values, and [[double brackets]] around the name of a section",
    "string_type": 'must be text. Put it in "quotes"',
    "bool_type": "must be true or false, without quotes",
    "int_type": "must be an integer, without quotes",
}


def _parse_fraction(value: object) -> Fraction:
    text = re.sub(" */ *", "/", str(value).strip())
    if len(text) > 2000 or not _NUMBER_PATTERN.fullmatch(text):
        raise ValueError(f'{text[:40]!r} is not a number. Write a decimal such as "1.5" or a fraction such as "3/2"')
    if (number := Fraction(text)) < 0:
        raise ValueError(f"{text} is negative")
    if number and not 1e-200 < number < 1e100:
        raise ValueError(f"{text} is out of range. Use a number between 1e-200 and 1e100")
    return number


def _parse_positive_fraction(value: object) -> Fraction:
    if not (number := _parse_fraction(value)):
        raise ValueError("must be above 0")
    return number


def _validate_title(text: str) -> str:
    if not text.strip() or re.search(r"[\x00-\x1f\x7f-\x9f]", text):
        raise ValueError("must be one line of text that is not empty")
    return text


NonNegativeFraction = Annotated[Fraction, PlainValidator(_parse_fraction), PlainSerializer(str)]
PositiveFraction = Annotated[Fraction, PlainValidator(_parse_positive_fraction), PlainSerializer(str)]
FiniteFloat = Annotated[float, Field(allow_inf_nan=False)]
NonNegativeInt = Annotated[StrictInt, Field(ge=0)]
Code = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
_COERCE_LIST = BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value)
Codes = Annotated[list[Code], _COERCE_LIST, Field(min_length=1)]
WhereClause = dict[str, Codes]
Title = Annotated[str, AfterValidator(_validate_title)]


def expand_shorthand(key: str) -> BeforeValidator:
    """Return a validator that expands a bare value to the table `{key: value}`."""
    return BeforeValidator(lambda value: value if isinstance(value, dict | BaseModel | None) else {key: value})


def omit_if_default(default: Any = None) -> Any:
    """Return a field that is left out of the manifest while it equals `default`."""
    return Field(default=default, exclude_if=lambda value: value == default)


class Section(BaseModel):
    """An immutable table of a config. Each field is a config key, and unknown keys are rejected."""

    model_config = ConfigDict(frozen=True, defer_build=True)
    borrowed_keys: ClassVar[tuple[str, ...]] = ()  # accepted in this section, but parsed by another

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, value: object) -> object:
        if isinstance(value, Mapping):
            for key in value:
                if key not in (valid_keys := (*cls.model_fields, *cls.borrowed_keys)):
                    raise ValueError(f"unknown key {key!r}. {suggest_name(str(key), valid_keys)}")
        return value

    @classmethod
    def from_mapping(cls, value: object, *location: str) -> Self:
        """Validate `value`, or raise an `InputError` that gives the path of each invalid key below `location`."""
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            raise InputError("\n".join(_format_error(entry, location) for entry in error.errors()[:10])) from None


def _format_error(error: Mapping[str, Any], location: tuple[str, ...]) -> str:
    path = "".join(f"[{key + 1}]" if isinstance(key, int) else f".{key}" for key in (*location, *error["loc"]))
    cause = str(_ERROR_MESSAGES.get(error["type"], error["msg"])).removeprefix("Value error, ")
    return f"{path.lstrip('.')}: {cause}" if path else cause
