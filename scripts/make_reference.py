"""Writes the manual's tables of fields from their declarations: python scripts/make_reference.py

A table stands between `<!-- fields: CLASS -->` and `<!-- end -->`. Names after the class choose its rows.
"""

import dataclasses
import json
import re
from pathlib import Path

import tiltlm
from tiltlm.engine_args import EngineArgs
from tiltlm_engine.base.fields import LARGEST, declared, defaults, json_schemas

DOCS = Path(__file__).parents[1] / "docs"
MARKED = re.compile(r"(<!-- fields: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
CASES = {"head": "with a head", "bag": "with a bag alone", "corpus": "on a corpus", "prompt": "on the prompt"}
CASES |= {"log": "in the log form", "additive": "in the additive form"}
# pydantic names a bound in the second way when a validator wraps the type.
BOUNDS = {"above": ("exclusiveMinimum", "gt"), "from": ("minimum", "ge"), "up to": ("maximum", "le")}


def class_named(name):
    return EngineArgs if name == "EngineArgs" else getattr(tiltlm, name)


def shown(value):
    if isinstance(value, bool | str):
        return f"`{json.dumps(value)}`"
    return "" if value is None else f"{value:,.4g}" if 0 < abs(value) < 1 else f"{value:,.15g}"


def default_of(kind, name):
    if declared(kind)[name].default is dataclasses.MISSING:
        return "required"
    by_case = {case: values.get(name) for case, values in defaults(kind).items()}
    if len(set(by_case.values())) == 1:
        return shown(by_case.popitem()[1])
    return "; ".join(f"{shown(value)} {CASES[case]}" for case, value in by_case.items())


def values_of(schema):
    if "enum" in schema:
        return ", ".join(map(shown, schema["enum"]))
    if most := schema.get("maxItems") or ("items" in schema and schema.get("maxLength")):
        return f"up to {most:,}"
    bounds = {word: schema[key] for word, keys in BOUNDS.items() for key in keys if key in schema}
    bounds = {word: bound for word, bound in bounds.items() if abs(bound) < min(LARGEST, 2**62)}
    return ", ".join(f"{word} {shown(bound)}" for word, bound in bounds.items())


def table(name, *chosen):
    kind = class_named(name)
    schemas = json_schemas(kind)
    rows = [["Field", "Default", "Values", "Meaning"], ["---"] * 4]
    rows += [
        [f"`{field}`", default_of(kind, field), values_of(schemas[field]), schemas[field]["description"]]
        for field in chosen or sorted(declared(kind), key=lambda field: field not in kind.__annotations__)
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def with_tables(text):
    return MARKED.sub(lambda found: f"{found[1]}\n{table(*found[2].split())}\n{found[3]}", text)


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(with_tables(page.read_text()))
