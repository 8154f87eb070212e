"""Rewrites a regex, a grammar or a JSON Schema for llguidance, and refuses one whose shortest match is too long."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import unquote

# llguidance expands all forced text in one step, so nested counts would cost it seconds and gigabytes.
MAX_SHORTEST = 1 << 16
ASCII = {"d": "digit", "w": "word", "s": "space", "D": "^digit", "W": "^word", "S": "^space"}
COUNT = re.compile(r"\{ *+([0-9]*+)[0-9, ]*+\}\??|~ *([0-9]+)|[*?]")
# Closing delimiters are optional here and in the other tokenisers, which keeps them linear on malformed input.
CLASS = r"\[(?:\\.|\[:\^?\w+:\]|[^\]])*+\]?"
REGEX_TOKEN = re.compile(rf"\\[pPxu]\{{\w*\}}?|\\.|{CLASS}|\((?:\?[\w<-]*[:>]?)?|{COUNT.pattern}|\+\??|.", re.DOTALL)
GBNF = re.compile(r"(?:\s|#.*)*+[\w-]+\s*::=")
LARK_TOKEN = (
    r"(?P<skipped>(?:#|//).*|-> *\w+|<[^<>\s]+>)|^[ \t]*+[?!]*+(?P<rule>[\w-]++)(?=[ \t]*:|\[)|(?P<json>%json\s*)(?=\{)"
    r'|"(?:\\.|[^"])*+"?|/(?:\\.|[^/])*+/?|[\w-]+|[()|\[\]]|' + COUNT.pattern
)
# What llguidance's GBNF converter gets wrong inside a string or a class.
MISCONVERTED = re.compile(
    r"\\(u0[0-9a-fA-F]{3}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})"  # llguidance strips their leading zeros
    r"|(\\[][]|[\0-\x1f\x7f&~]|(?<=-)-)|\\."  # Lark's strings refuse these, or a regex takes them for set operators
)
# llguidance makes a pattern's \d and \w ASCII. \s is narrowed only outside a negated class, to keep outputs valid.
SPACE = re.compile(r"(\[\^(?:\\.|[^\]])*+|\\[^s])|\\s")
Schema = dict[str, Any]


def rewrite_source(field: str, source: str) -> str:
    """Returns the source as llguidance should compile it. `field` names the `Constraint` field that it came from."""
    if field == "choices":  # as one terminal, since a rule may have only 2,000 alternatives
        return "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, json.loads(source)))
    if field == "regex":
        shortest_match(source)  # raises if it is too long
        return with_ascii_classes(source)
    if field == "grammar":
        return rewrite_grammar(source)
    rewrite_schema(schema := json.loads(source))
    return json.dumps(schema)


def with_ascii_classes(regex: str) -> str:  # \d, \w and \s would otherwise match all of Unicode
    return re.sub(r"\\(.)", lambda match: f"[[:{ASCII[match[1]]}:]]" if match[1] in ASCII else match[0], regex)


def shortest_match(regex: str) -> float:
    """Returns the length of the regex's shortest match. A lone "]" is a literal here, so it is counted as a letter."""
    tokens = ("a" if token[0] == "]" else token[0] for token in REGEX_TOKEN.finditer(regex))
    return _min_length(tokens, lambda atom: atom[0] not in "+^$")  # these add no character, and any other atom one


def _min_length(tokens: Iterable[str], atom_length: Callable[[str], float]) -> float:
    """Returns the shortest match's length for a tokenised regex or grammar rule. Raises if any part's is too long."""
    groups, last = [[0.0]], 0.0  # for each open group, the lengths of its alternatives so far
    for token in tokens:
        if token[0] == "(" or token == "[":
            groups.append([0, 0] if token == "[" else [0])  # Lark's brackets may match nothing
        elif token == "|":
            groups[-1].append(0)
        else:
            if count := COUNT.fullmatch(token):  # a quantifier, which multiplies the last atom
                groups[-1][-1] -= last
                last *= float(count[1] or count[2] or 0)
            else:
                last = min(groups.pop()) if token in ")]" and len(groups) > 1 else atom_length(token)
            groups[-1][-1] = _check_length(groups[-1][-1] + last)
    return min(groups[0])


def _check_length(length: float) -> float:
    if length > MAX_SHORTEST:
        raise ValueError(f"the shortest text of one of its parts is over the limit of {MAX_SHORTEST:,} characters")
    return length


def rewrite_grammar(grammar: str) -> str:
    """Returns a Lark or GBNF grammar respelled for llguidance, after checking each rule's shortest match."""
    is_gbnf = GBNF.match(grammar)
    tokens = re.compile(r"\.|\[(?:\\.|[^\]])*+\]?|" + LARK_TOKEN if is_gbnf else LARK_TOKEN, re.MULTILINE)
    rules: dict[str, list[str]] = {}  # each rule's tokens
    lengths: dict[str, float] = {}
    body, pieces, end = list[str](), [], 0
    while token := tokens.search(grammar, end):
        pieces.append(grammar[end : token.start()])
        text, end = token[0], token.end()
        if token["json"]:
            schema, end = json.JSONDecoder().raw_decode(grammar, end)
            schema_length = rewrite_schema(schema)
            text += json.dumps(schema)
            lengths[text] = schema_length
        if token["rule"]:
            body = rules.setdefault(token["rule"], [])
        elif not token["skipped"]:
            body.append(text)
        pieces.append(_respell_gbnf(text) if is_gbnf else with_ascii_classes(text) if text[0] == "/" else text)

    def length(atom: str) -> float:
        if atom[0] in '"/[.':
            return 1 if atom[0] in "[." else len(atom[1:-1]) if atom[0] == '"' else shortest_match(atom[1:-1])
        if atom not in lengths:
            lengths[atom] = 0  # what a recursive reference counts as
            lengths[atom] = _min_length(rules.get(atom, []), length)
        return lengths[atom]

    for rule in rules:
        length(rule)
    # llguidance takes a grammar for GBNF unless a line begins `start:` or `%llguidance`.
    return "".join(pieces) + grammar[end:] + ("" if is_gbnf else "\n%llguidance {}")


def _respell_gbnf(token: str) -> str:
    """Respells a GBNF token so that llguidance converts it to what llama.cpp means by it."""

    def respell(match: re.Match[str]) -> str:
        if not match.lastindex:
            return match[0]
        code = int(match[1][1:], 16) if match[1] else ord(match[2][-1])
        return f"\\x{code:02x}" if code < 0x100 else chr(code)

    if token == ".":  # which matches a line break too
        return r"(. | [\n])"
    return MISCONVERTED.sub(respell, token) if token[0] in '"[' else token


def rewrite_schema(root: Schema) -> float:
    """Fixes a schema's patterns and tagged unions in place. Returns about the length of its shortest match."""
    nodes = dict(_subschemas(root, "#"))
    lengths, unions = dict[int, float](), dict[int, dict[int, Schema]]()  # memoised by a node's id

    def deref(node: Schema) -> Schema:
        return nodes.get(unquote(_get(node, "$ref", str)), {})

    def length(node: Any) -> float:
        if not node or not isinstance(node, dict):
            return 0
        if id(node) not in lengths:
            lengths[id(node)] = 0  # what a recursive reference counts as
            keys, count = [str(key) for key in _get(node, "required", list)], _get(node, "minItems", int)
            parts = [*map(_get(node, "properties", dict).get, keys), *_get(node, "prefixItems", list), deref(node)]
            lengths[id(node)] = _check_length(
                sum(map(len, keys))
                + sum(map(length, parts + _get(node, "allOf", list)))
                + min(map(length, _branches(node)), default=0)
                + min(len(str(value)) for value in _get(node, "enum", list) or [node.get("const", "")])
                + max(_get(node, "minLength", int), shortest_match(_get(node, "pattern", str)))
                + (count > 0 and count * (1 + length(node.get("items"))))
            )
        return lengths[id(node)]

    def members(node: Schema) -> list[Schema]:
        """Returns a union's alternatives, with references resolved and nested unions flattened."""
        node = deref(node) or node
        if id(node) not in unions:
            unions[id(node)] = {id(x): x for branch in _branches(node) for x in members(branch)} or {id(node): node}
        return list(unions[id(node)].values())

    for node in nodes.values():
        length(node)
        if pattern := _get(node, "pattern", str):
            node["pattern"] = SPACE.sub(lambda match: match[1] or "[[:space:]]", pattern)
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
    """Yields the schema and each one nested in it, with its JSON pointer."""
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
    """Returns the keyword's value, or an empty `kind` if it is missing or malformed. llguidance reports the latter."""
    return value if isinstance(value := node.get(keyword), kind) else kind()
