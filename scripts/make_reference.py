"""Writes the manual's reference from the code: python scripts/make_reference.py

A table stands between `<!-- fields: CLASS -->` and `<!-- end -->`. Names after the class choose its rows.
The families' starts at `<!-- families -->`, and a list of signatures and docstrings at `<!-- api: NAMES -->`.
"""

import dataclasses
import inspect
import json
import pkgutil
import re
from functools import cached_property
from pathlib import Path

import tiltlm
from tiltlm.args import EngineArgs
from tiltlm_engine.base.fields import LARGEST, declared_fields, defaults, json_schemas
from tiltlm_engine.controls.base import _TYPES
from tiltlm_engine.models.families import FAMILIES

DOCS = Path(__file__).parents[1] / "docs"
FIELD_TABLE = re.compile(r"(<!-- fields: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
FAMILY_TABLE = re.compile(r"(<!-- families -->\n).*?(<!-- end -->)", re.DOTALL)
API_LIST = re.compile(r"(<!-- api: ([\w. ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
CASES = {"head": "with a head", "bag": "with a bag alone", "corpus": "on a corpus", "prompt": "on the prompt"}
CASES |= {"log": "in the log form", "additive": "in the additive form"}
# pydantic uses the second key of each pair when a validator wraps the type.
BOUNDS = {"above": ("exclusiveMinimum", "gt"), "from": ("minimum", "ge"), "up to": ("maximum", "le")}


def class_named(name):
    return EngineArgs if name == "EngineArgs" else getattr(tiltlm, name)


def format_value(value):
    if isinstance(value, bool | str):
        return f"`{json.dumps(value)}`"
    return "" if value is None else f"{value:,.4g}" if 0 < abs(value) < 1 else f"{value:,.15g}"


def format_default(cls, name):
    if declared_fields(cls)[name].default is dataclasses.MISSING:
        return "required"
    by_case = {case: values.get(name) for case, values in defaults(cls).items()}
    if len(set(by_case.values())) == 1:
        return format_value(by_case.popitem()[1])
    return "; ".join(f"{format_value(value)} {CASES[case]}" for case, value in by_case.items())


def format_allowed_values(schema):
    if "enum" in schema:
        return ", ".join(map(format_value, schema["enum"]))
    if max_items := schema.get("maxItems") or ("items" in schema and schema.get("maxLength")):
        return f"up to {max_items:,}"
    bounds = {word: schema[key] for word, keys in BOUNDS.items() for key in keys if key in schema}
    bounds = {word: bound for word, bound in bounds.items() if abs(bound) < min(LARGEST, 2**62)}
    return ", ".join(f"{word} {format_value(bound)}" for word, bound in bounds.items())


def markdown_table(name, *field_names):
    cls = class_named(name)
    schemas = json_schemas(cls)
    rows = [["Field", "Default", "Values", "Meaning"], ["---"] * 4]
    rows += [
        [f"`{field}`", format_default(cls, field), format_allowed_values(schemas[field]), schemas[field]["description"]]
        for field in field_names or sorted(declared_fields(cls), key=lambda field: field not in cls.__annotations__)
    ]
    return format_rows(rows)


def family_table():
    rows = [["Family", "Architectures", "Path", "Controls"], ["---"] * 4]
    for family in dict.fromkeys(FAMILIES.values()):
        names = ", ".join(f"`{name}`" for name, builder in FAMILIES.items() if builder is family)
        layers = family.no_cache_gradient
        rows.append([family.title, names, "Fast", f"All, but no PPLM through {layers}" if layers else "All"])
    rows.append(["Any other, such as OPT, Mamba and T5", "", "General", "All but PPLM, look-ahead and guidance"])
    return format_rows(rows)


def format_signature(name, function):
    """Returns a call with its defaults. The annotations hold validators, so the tables of fields say the types."""
    parameters = [
        x.replace(annotation=x.empty)
        for x in inspect.signature(function).parameters.values()
        if x.name != "self" and not x.name.startswith("_")
    ]
    return "async " * inspect.iscoroutinefunction(function) + f"{name}{inspect.Signature(parameters)}"


def describe_members(cls):
    """Yields a list item for each public method and property that tiltlm documents, inherited ones included."""
    owners = [x for x in cls.__mro__ if x.__module__.startswith("tiltlm")]
    for name in dict.fromkeys(name for owner in owners for name in vars(owner) if not name.startswith("_")):
        member = getattr(cls, name)
        if (isinstance(member, property | cached_property) or inspect.isroutine(member)) and member.__doc__:
            title = name if isinstance(member, property | cached_property) else format_signature(name, member)
            yield f"- `{title}`: {' '.join(member.__doc__.split())}\n"


def api_entry(name):
    value = pkgutil.resolve_name(f"tiltlm.{name}")
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    call = "" if is_error else f"```text\n{format_signature(name.rpartition('.')[2], value)}\n```\n\n"
    # A built-in control's methods are hooks for the engine, and not for its user.
    is_builtin = value in _TYPES.values()
    members = "".join(describe_members(value)) if inspect.isclass(value) and not is_builtin else ""
    constructor = vars(value).get("__init__")  # whose docstring describes the arguments
    text = "\n\n".join(inspect.cleandoc(x.__doc__) for x in (value, constructor) if x and x.__doc__)
    return f"### {name}\n\n{call}{text}\n\n{members}".rstrip() + "\n\n"


def format_rows(rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def regenerate_tables(text):
    text = API_LIST.sub(lambda match: f"{match[1]}\n{''.join(map(api_entry, match[2].split()))}{match[3]}", text)
    text = FAMILY_TABLE.sub(lambda match: f"{match[1]}\n{family_table()}\n{match[2]}", text)
    return FIELD_TABLE.sub(lambda match: f"{match[1]}\n{markdown_table(*match[2].split())}\n{match[3]}", text)


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(regenerate_tables(page.read_text()))
