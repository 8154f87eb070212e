"""Rewrites a JSON Schema for llguidance, and bounds the shortest text of each subschema."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from tiltlm_engine.controls.constraint.regexes import bounded, shortest_match

# llguidance makes a pattern's \d and \w ASCII. \s is narrowed only outside a negated class, to keep outputs valid.
SPACE = re.compile(r"(\[\^(?:\\.|[^\]])*+|\\[^s])|\\s")
Schema = dict[str, Any]


def rewrite_schema(root: Schema) -> float:
    """In place. Returns about the length of the shortest text."""
    nodes, lengths, unions = dict(_subschemas(root, "#")), dict[int, float](), dict[int, dict[int, Schema]]()

    def target(node: Schema) -> Schema:
        return nodes.get(unquote(_get(node, "$ref", str)), {})

    def length(node: Any) -> float:
        if not node or not isinstance(node, dict):
            return 0
        if id(node) not in lengths:
            lengths[id(node)] = 0  # what a recursive reference counts as
            keys, count = [str(key) for key in _get(node, "required", list)], _get(node, "minItems", int)
            parts = [*map(_get(node, "properties", dict).get, keys), *_get(node, "prefixItems", list), target(node)]
            lengths[id(node)] = bounded(
                sum(map(len, keys))
                + sum(map(length, parts + _get(node, "allOf", list)))
                + min(map(length, _branches(node)), default=0)
                + min(len(str(value)) for value in _get(node, "enum", list) or [node.get("const", "")])
                + max(_get(node, "minLength", int), shortest_match(_get(node, "pattern", str)))
                + (count > 0 and count * (1 + length(node.get("items"))))
            )
        return lengths[id(node)]

    def members(node: Schema) -> list[Schema]:
        """Of a union, whose branches may be unions."""
        node = target(node) or node
        if id(node) not in unions:
            unions[id(node)] = {id(x): x for branch in _branches(node) for x in members(branch)} or {id(node): node}
        return list(unions[id(node)].values())

    for node in nodes.values():
        length(node)
        if pattern := _get(node, "pattern", str):
            node["pattern"] = SPACE.sub(lambda found: found[1] or "[[:space:]]", pattern)
        if tag := _get(_get(node, "discriminator", dict), "propertyName", str):
            # pydantic needs the tag even if it has a default. With the tag, no text fits two branches.
            union = members(node)
            if all({"const", "enum"} & _get(_get(member, "properties", dict), tag, dict).keys() for member in union):
                for member in union:
                    member["required"] = [*(key for key in _get(member, "required", list) if key != tag), tag]
                del node["discriminator"]  # llguidance refuses a recursive union that has such a key beside it
                if "oneOf" in node and "anyOf" not in node:
                    node["anyOf"] = node.pop("oneOf")
    if "properties" in root or "items" in root:  # which by themselves allow any value of another type
        root.setdefault("type", "object" if "properties" in root else "array")
    return length(root)


def _subschemas(node: Any, pointer: str) -> Iterator[tuple[str, Schema]]:
    """Each with its JSON pointer."""
    if isinstance(node, dict):
        yield pointer, node
        for key, value in node.items():
            if key in ("items", "additionalProperties") and isinstance(value, dict):
                yield from _subschemas(value, f"{pointer}/{key}")
            elif key not in ("const", "enum") and isinstance(value, dict | list):
                for name, child in value.items() if isinstance(value, dict) else enumerate(value):
                    yield from _subschemas(child, f"{pointer}/{key}/{name}")


def _branches(node: Schema) -> list[Schema]:
    return [branch for key in ("oneOf", "anyOf") for branch in _get(node, key, list) if isinstance(branch, dict)]


def _get(node: Schema, keyword: str, kind: type) -> Any:
    """Empty if the keyword is missing or malformed. llguidance reports the latter."""
    return value if isinstance(value := node.get(keyword), kind) else kind()
