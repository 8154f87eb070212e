"""Checks on the fields of requests and controls. Each returns the value in its plain form."""

import dataclasses
import difflib
import math
import numbers
import reprlib
from collections.abc import Mapping
from typing import Any, NoReturn

from tiltlm_engine.base.errors import RequestError

LARGEST = 1e30  # of any setting, so that float32 arithmetic on it stays finite


def refuse(field: str, wanted: str, value: object) -> NoReturn:
    raise RequestError(field, f"{field} must be {wanted}, not {reprlib.repr(value)}")


def number(field: str, value: Any, low: float = -LARGEST, high: float = LARGEST, *, above: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        refuse(field, "a number", value)
    if not low <= value <= high or (above and value == low):  # type: ignore[operator]
        refuse(field, f"a finite number {'above' if above else 'from'} {low:g} up to {high:g}", value)
    return float(value)


def integer(field: str, value: Any, low: int, high: float = math.inf) -> int:
    if type(value) is int and low <= value <= high:  # the usual case, for which the checks below are slow
        return value
    if isinstance(value, float) and value.is_integer():  # as data frames write a column with gaps
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        refuse(field, f"a whole number {f'of at least {low}' if high == math.inf else f'from {low} to {high}'}", value)
    return int(value)


def flag(field: str, value: Any) -> bool:
    if not isinstance(value, bool):
        refuse(field, "true or false", value)
    return value


def choice(field: str, value: Any, allowed: tuple[str | None, ...]) -> Any:
    if not isinstance(value, str | None) or value not in allowed:
        refuse(field, " or ".join(repr(name) for name in allowed if name), value)
    return value


def label(value: Any) -> str | int | None:
    """A class of a head, by name or by index."""
    return value if value is None else text("label", value) if isinstance(value, str) else integer("label", value, 0)


def text(field: str, value: Any) -> str:
    if not isinstance(value, str):
        refuse(field, "text", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise RequestError(field, f"{field} has a lone surrogate at character {error.start}") from None
    return value


def sequence(field: str, value: Any, most: float = math.inf) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple):
        refuse(field, "a list", value)
    if len(value) > most:
        raise RequestError(field, f"{field} has {len(value)} entries; the limit is {most}")
    return tuple(value)


def texts(field: str, value: Any, most: float = math.inf, longest: float = math.inf) -> tuple[str, ...]:
    """One string, or a list of them; none may be empty."""
    entries = tuple(text(field, entry) for entry in sequence(field, [value] if isinstance(value, str) else value, most))
    if "" in entries:
        raise RequestError(field, f"{field} has an empty string")
    if (length := max(map(len, entries), default=0)) > longest:
        raise RequestError(field, f"{field} has an entry of {length:,} characters; the limit is {longest}")
    return entries


def turns(field: str, value: Any) -> tuple[dict[str, Any], ...]:
    """Of a chat."""
    given = sequence(field, value)
    if not given or not all(isinstance(turn, Mapping) and {"role", "content"} <= turn.keys() for turn in given):
        refuse(field, "a list of objects with a role and a content", value)
    return tuple({**turn, **{key: text(field, turn[key]) for key in ("role", "content")}} for turn in given)


def given_fields(kind: type, data: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments for a dataclass in `data`. A null is a field left out."""
    fields = {field.name: field for field in dataclasses.fields(kind) if field.init}
    for name in data:
        if name not in fields:
            close = difflib.get_close_matches(str(name)[:100].lower(), fields, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise RequestError(str(name), f"{kind.__name__} has no field {reprlib.repr(name)}{hint}")
    given = {name: value for name, value in data.items() if value is not None}
    for name, field in fields.items():
        if name not in given and field.default_factory is dataclasses.MISSING and field.default is dataclasses.MISSING:
            raise RequestError(name, f"{kind.__name__} needs the field {name!r}")
    return given


def settle(frozen: object, **values: Any) -> None:
    """Store checked values on a frozen dataclass."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)
