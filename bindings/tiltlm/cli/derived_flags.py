"""A flag for each declared field."""

from collections.abc import Collection
from dataclasses import make_dataclass
from typing import Annotated, Any

from typer import Option

from tiltlm_engine.base.fields import defaults, json_schemas

TYPES = {"boolean": bool, "integer": int, "number": float}  # any other is given as text
NAMES = {"n": ("-n", "--n"), "stop_token_ids": ("--stop-token-id", "--stop-token-ids")}


def flags_of(*kinds: type, skip: Collection[str] = ()) -> Any:
    """A dataclass for `with_flag_groups`. A flag that is not given is None, or True if it is on by default."""
    fields = [
        _flag(name, schema, {case: values[name] for case, values in defaults(kind).items() if name in values})
        for kind in kinds
        for name, schema in json_schemas(kind).items()
        if name not in skip
    ]
    return make_dataclass("Flags", fields, kw_only=True)


def _flag(name: str, schema: dict[str, Any], by_case: dict[str, Any]) -> tuple[str, Any, bool | None]:
    kind: Any = TYPES.get(schema.get("items", schema).get("type"), str)
    text, default = schema["description"].replace("`", "") + ".", next(iter(by_case.values()), None)
    if "items" in schema:
        kind, text = list[kind], f"{text} Repeatable."
    elif default is not None and kind is not bool:
        each = ", ".join(f"{value} with a {case}" for case, value in by_case.items())
        text += f" Default: {each if len(set(by_case.values())) > 1 else default}."
    names = NAMES.get(name, [f"--{name.replace('_', '-')}"] if default is False else [])
    metavar = "JSON" if schema.get("type") == "object" else "|".join(schema.get("enum", ())) or None
    return name, Annotated[kind | None, Option(*names, help=text, metavar=metavar)], default is True or None
