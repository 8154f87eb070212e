"""Writes the manual's tables of fields and of model families from the code: python scripts/make_reference.py

A table stands between `<!-- fields: CLASS -->` and `<!-- end -->`. Names after the class choose its rows.
The families' starts at `<!-- families -->`.
"""

import dataclasses
import json
import re
from pathlib import Path

import tiltlm
from tiltlm.args import EngineArgs
from tiltlm_engine.base.fields import LARGEST, declared_fields, defaults, json_schemas
from tiltlm_engine.models.families import FAMILIES

DOCS = Path(__file__).parents[1] / "docs"
FIELD_TABLE = re.compile(r"(<!-- fields: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
FAMILY_TABLE = re.compile(r"(<!-- families -->\n).*?(<!-- end -->)", re.DOTALL)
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


def format_rows(rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def regenerate_tables(text):
    text = FAMILY_TABLE.sub(lambda match: f"{match[1]}\n{family_table()}\n{match[2]}", text)
    return FIELD_TABLE.sub(lambda match: f"{match[1]}\n{markdown_table(*match[2].split())}\n{match[3]}", text)


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(regenerate_tables(page.read_text()))
