"""Dataclass fields that pydantic validates. The CLI's flags, the web page and the reference are derived from them."""

import dataclasses
import difflib
import functools
import numbers
import reprlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, NoReturn, TypeAlias, TypeVar

from pydantic import BeforeValidator, Field, StrictBool, TypeAdapter, ValidationError, with_config
from pydantic.fields import FieldInfo
from typing_extensions import TypedDict

from tiltlm_engine.base.errors import RequestError

LARGEST = 1e30  # of any setting, so that float32 arithmetic on it stays finite
UNSET: Any = None  # the default of a field whose value is filled in later
T = TypeVar("T")


def _coerce_integer(value: Any) -> Any:
    """Converts numpy integers and whole floats to int. Data frames write an integer column with gaps as floats."""
    is_whole = value.is_integer() if isinstance(value, float) else isinstance(value, numbers.Integral)
    return int(value) if is_whole and not isinstance(value, bool) else value


Flag = StrictBool
Integer = Annotated[int, Field(strict=True), BeforeValidator(_coerce_integer)]
Index = Annotated[Integer, Field(ge=0)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False, ge=-LARGEST, le=LARGEST)]
Text = Annotated[str, Field(strict=True, min_length=0)]  # with a length constraint, pydantic rejects lone surrogates
Phrase = Annotated[Text, Field(min_length=1)]
if TYPE_CHECKING:  # what a caller may pass; the validated value is a tuple
    Items: TypeAlias = Sequence[T]
    OneOrMore: TypeAlias = Sequence[T]
else:
    Items = Annotated[tuple[T, ...], Field(fail_fast=True)]  # so that a long list of bad entries makes one error
    OneOrMore = Annotated[Items[T], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Turn = with_config({"extra": "allow"})(TypedDict("Turn", {"role": Text, "content": Text}))  # type: ignore[operator]

# What a value must be, by pydantic's error type. The other types keep pydantic's wording.
_EXPECTED = {
    "bool_type": "true or false",
    "dict_type": "an object",
    "float_type": "a number",
    "greater_than_equal": "at least {ge:g}",
    "int_type": "a whole number",
    "less_than_equal": "at most {le:g}",
    "string_too_short": "text that is not empty",
    "string_type": "text",
    "string_unicode": "text with no lone surrogate",
    "too_short": "a list that is not empty",
    "tuple_type": "a list",
}


def param(description: str, **constraints: Any) -> Any:
    """Returns a `pydantic.Field` for a field's annotation. `constraints` are its arguments, such as `ge`."""
    return Field(description=description, **constraints)


@dataclasses.dataclass(frozen=True)
class Params:
    """Validates the fields annotated with a `pydantic.Field`, and takes None for the default.

    It is not a pydantic dataclass, since a user's plain dataclass that subclasses one would skip validation.
    """

    _defaults_by_variant: ClassVar[Mapping[str, Mapping[str, Any]]] = {"": {}}  # those that depend on other fields
    _fallbacks: ClassVar[Mapping[str, Any]] = {}  # the defaults that the engine fills in

    def __post_init__(self) -> None:
        """Validates and converts the fields in place. None takes the default, which may depend on other fields."""
        kind: type = type(self)
        variant_defaults = self._defaults_by_variant[self._defaults_variant(vars(self))]
        values = {}
        for name, field in declared_fields(kind).items():
            if (value := getattr(self, name)) is None and field.default is not dataclasses.MISSING:
                if (default := variant_defaults.get(name, field.default)) is not None:
                    values[name] = default
            elif value is not field.default:
                values[name] = value
        for name, value in _validate(_class_adapter(kind), values).items():
            object.__setattr__(self, name, value)

    @classmethod
    def _defaults_variant(cls, values: Mapping[str, Any]) -> str:
        """Names the set of field defaults to use, given the raw field values. "" means there is only one set."""
        return ""


class DeclaredField(NamedTuple):
    annotation: Any
    default: Any


@functools.cache
def declared_fields(kind: type) -> dict[str, DeclaredField]:
    """Returns the fields that have a `pydantic.Field`. A subclass that only changes a default keeps the annotation."""
    final = {field.name: field.default for field in dataclasses.fields(kind)}
    return {
        name: DeclaredField(field.type, final[name])
        for base in reversed(kind.__mro__)
        for name, field in getattr(base, "__dataclass_fields__", {}).items()
        if name in final and any(isinstance(x, FieldInfo) for x in getattr(field.type, "__metadata__", ()))
    }


def defaults(kind: Any) -> dict[str, dict[str, Any]]:
    """Returns a `Params` class's scalar field defaults, for each named set of defaults, such as "log" in NIWF."""
    scalars = {x.name: x.default for x in dataclasses.fields(kind) if isinstance(x.default, str | int | float | None)}
    return {name: {**scalars, **kind._fallbacks, **values} for name, values in kind._defaults_by_variant.items()}


def json_schemas(kind: type) -> dict[str, dict[str, Any]]:
    """Returns the JSON Schema of each declared field's non-null values."""
    properties = _class_adapter(kind).json_schema()["properties"]
    return {name: schema | schema.get("anyOf", [{}])[0] for name, schema in properties.items()}


def check(name: str, value: Any, kind: Any, **constraints: Any) -> Any:
    """Validates one argument, as in `check("seed", seed, Integer, ge=0)`, and returns it converted."""
    return _validate(_argument_adapter(name, kind, **constraints), {name: value})[name]


def from_mapping(kind: type[T], data: Mapping[str, Any]) -> T:
    """Builds a dataclass from parsed JSON. An unknown field is an error, and a null is a field left out."""
    fields = {field.name: field for field in dataclasses.fields(kind) if field.init}  # type: ignore[arg-type]
    for name in data:
        if name not in fields:
            close = difflib.get_close_matches(str(name)[:100].lower(), fields, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise RequestError(str(name), f"{kind.__name__} has no field {reprlib.repr(name)}{hint}")
    values = {name: value for name, value in data.items() if value is not None}
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise RequestError(name, f"{kind.__name__} needs the field {name!r}")
    return kind(**values)


def refuse(field: str, expected: str, value: object) -> NoReturn:
    raise RequestError(field, f"{field} must be {expected}, not {reprlib.repr(value)}") from None


@functools.cache
def _class_adapter(kind: type) -> TypeAdapter[Any]:  # validates a dict of this dataclass's field values
    return _dict_adapter({name: field.annotation for name, field in declared_fields(kind).items()})


@functools.lru_cache(256)
def _argument_adapter(name: str, kind: Any, **constraints: Any) -> TypeAdapter[Any]:
    return _dict_adapter({name: Annotated[kind, Field(**constraints)]})


def _dict_adapter(types: dict[str, Any]) -> TypeAdapter[Any]:
    fields = TypedDict("fields", types, total=False)  # type: ignore[misc]
    return TypeAdapter(with_config({"arbitrary_types_allowed": True})(fields))


def _validate(adapter: TypeAdapter[Any], values: dict[str, Any]) -> dict[str, Any]:
    """Raises the first error as a `RequestError`. A validator's `ValueError` says what the value must be."""
    try:
        return adapter.validate_python(values)
    except ValidationError as errors:
        error = errors.errors(include_url=False)[0]
    name, value, context = str(error["loc"][0]), error["input"], error.get("ctx", {})
    if isinstance(cause := context.get("error"), RequestError):
        raise cause
    if error["type"] == "missing":
        raise RequestError(name, f"{name} has an entry with no {error['loc'][-1]}: {reprlib.repr(value)}")
    if error["type"] in ("too_long", "string_too_long"):
        size = "too many entries" if error["type"] == "too_long" else f"a text of {len(value):,} characters"
        raise RequestError(name, f"{name} has {size}; the limit is {context['max_length']:,}")
    expected = cause or _EXPECTED.get(error["type"], "").format(**context)
    refuse(name, str(expected or error["msg"].removeprefix("Input should be ")), value)
