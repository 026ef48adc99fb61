"""The base of all input schemas: keys take any case and separator, and unknown ones fail."""

import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from pipeloom.simulator.base.errors import InputError, LimitError, suggest
from pipeloom.simulator.base.limits import MAX_AMOUNT, MAX_SIZE


def normal_key(key: object) -> str:
    """Return the one spelling of `Micro-Batches`, `micro batches` and `micro_batches`."""
    return str(key).strip().lower().replace("-", "_").replace(" ", "_")


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if isinstance(value, str):
        with suppress(ValueError):
            return int(value) if value.strip().isdecimal() else float(value)
    return value


def _word(value: object) -> object:
    return normal_key(value) if isinstance(value, str) else value


# In `Annotated[...]`, after any bounds: accept "8" and 1e3, or any letter case.
AS_NUMBER = BeforeValidator(_number)
AS_WORD = BeforeValidator(_word)

Count = Annotated[int, Field(ge=1, le=MAX_SIZE), AS_NUMBER]
Index = Annotated[int, Field(ge=0, le=MAX_SIZE), AS_NUMBER]
Amount = Annotated[float, Field(ge=0, le=MAX_AMOUNT), AS_NUMBER]
PositiveAmount = Annotated[float, Field(ge=1 / MAX_AMOUNT, le=MAX_AMOUNT), AS_NUMBER]

# Only the first wrong item is reported, and listing millions more would take gigabytes.
_Item = TypeVar("_Item")
LongList = Annotated[list[_Item], Field(fail_fast=True)]
LongTuple = Annotated[tuple[_Item, ...], Field(fail_fast=True)]


class Schema(BaseModel):
    """A frozen record whose unknown keys are refused, and whose null keys count as unset."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    __slots__ = ("_hash",)  # Unlike a field, a slot is not copied to a changed record.

    def __hash__(self) -> int:
        """Every cache of costs hashes a model, a device and a framework, so that is done once."""
        try:
            known: int = object.__getattribute__(self, "_hash")
        except AttributeError:
            known = hash(tuple(getattr(self, key) for key in type(self).model_fields))
            object.__setattr__(self, "_hash", known)
        return known

    @classmethod
    def parse(cls, data: object, source: str | None = None) -> Self:
        """Validate `data`, or raise an `InputError` that names `source` and the key."""
        with input_errors(source):
            return cls.model_validate(data)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: object) -> object:
        return cls.normal_keys(data) if isinstance(data, Mapping) else data

    @classmethod
    def normal_keys(cls, data: Mapping[Any, Any]) -> dict[str, Any]:
        """Return `data` under the fields' own names, without its null values."""
        fields = cls.model_fields
        values: dict[str, Any] = {}
        for typed, value in data.items():
            key = normal_key(typed)
            if key not in fields:
                raise InputError(f"unknown key '{str(typed)[:80]}'. {suggest(key, fields)}", key)
            if key in values:
                raise InputError(f"'{key}' is given twice, in two spellings. Keep one.", key)
            values[key] = value
        return {key: value for key, value in values.items() if value is not None}


@contextmanager
def input_errors(source: str | None = None) -> Iterator[None]:
    """Turn validation failures into one `InputError`, prefixed with the file they came from."""
    try:
        try:
            yield
        except ValidationError as failure:
            raise _as_input_error(failure.errors()[0]) from None
    except InputError as error:
        if source is None or str(error).startswith(source):
            raise
        raise type(error)(f"{source}: {error}", error.key) from None


def _as_input_error(details: ErrorDetails) -> InputError:
    # Names in angle brackets are the tags of a union's members, not keys.
    path = [str(part) for part in details["loc"] if not str(part).startswith(("<", "["))]
    key = ".".join(path)
    prefix = f"{key}: " if key else ""
    context = details.get("ctx", {})
    cause = context.get("error")
    if isinstance(cause, InputError):
        return type(cause)(f"{prefix}{cause}", ".".join(filter(None, [key, cause.key])) or None)
    if details["type"] == "missing":
        return InputError(f"'{key}' is required.", key)
    given = reprlib.repr(details["input"])
    if details["type"] == "less_than_equal":
        return LimitError(f"{prefix}{given} is above the limit of {context['le']:,}.", key)
    if details["type"] == "too_long":
        return LimitError(f"{prefix}the list is above the limit of {context['max_length']:,}.", key)
    if details["type"] in ("too_short", "string_too_short") and not details["input"]:
        return InputError(f"{prefix}should not be empty.", key or None)
    if details["type"] in ("model_type", "dict_type"):
        return InputError(f"{prefix}should be keys with values, not {given}.", key or None)
    problem = str(cause or details["msg"]).removeprefix("Input ").split(", unable to")[0]
    return InputError(f"{prefix}{problem}; it is {given}.", key or None)
