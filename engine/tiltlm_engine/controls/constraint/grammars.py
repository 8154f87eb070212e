"""Rewrites a Lark or GBNF grammar for llguidance, and bounds the shortest text of each rule."""

import json
import re

from tiltlm_engine.controls.constraint.regexes import COUNT, shortest, shortest_match, with_ascii_classes
from tiltlm_engine.controls.constraint.schemas import rewrite_schema

GBNF = re.compile(r"(?:\s|#.*)*+[\w-]+\s*::=")
TOKEN = (
    r"(?P<skipped>(?:#|//).*|-> *\w+|<[^<>\s]+>)|^[ \t]*+[?!]*+(?P<rule>[\w-]++)(?=[ \t]*:|\[)|(?P<json>%json\s*)(?=\{)"
    r'|"(?:\\.|[^"])*+"?|/(?:\\.|[^/])*+/?|[\w-]+|[()|\[\]]|' + COUNT.pattern
)
# What llguidance's GBNF converter gets wrong inside a string or a class.
MISCONVERTED = re.compile(
    r"\\(u0[0-9a-fA-F]{3}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})"  # it strips their leading zeros
    r"|(\\[][]|[\0-\x1f\x7f&~]|(?<=-)-)|\\."  # Lark's strings refuse these, or a regex takes them for set operators
)


def rewritten_grammar(grammar: str) -> str:
    is_gbnf = GBNF.match(grammar)
    tokens = re.compile(r"\.|\[(?:\\.|[^\]])*+\]?|" + TOKEN if is_gbnf else TOKEN, re.MULTILINE)
    rules, lengths, body, pieces, end = dict[str, list[str]](), dict[str, float](), list[str](), [], 0
    while token := tokens.search(grammar, end):
        pieces.append(grammar[end : token.start()])
        text, end = token[0], token.end()
        if token["json"]:
            schema, end = json.JSONDecoder().raw_decode(grammar, end)
            schema_length, text = rewrite_schema(schema), text + json.dumps(schema)
            lengths[text] = schema_length
        if token["rule"]:
            body = rules.setdefault(token["rule"], [])
        elif not token["skipped"]:
            body.append(text)
        pieces.append(_respelled(text) if is_gbnf else with_ascii_classes(text) if text[0] == "/" else text)

    def length(atom: str) -> float:
        if atom[0] in '"/[.':
            return 1 if atom[0] in "[." else len(atom[1:-1]) if atom[0] == '"' else shortest_match(atom[1:-1])
        if atom not in lengths:
            lengths[atom] = 0  # what a recursive reference counts as
            lengths[atom] = shortest(rules.get(atom, []), length)
        return lengths[atom]

    for rule in rules:
        length(rule)
    # llguidance takes a grammar for GBNF unless a line begins `start:` or `%llguidance`.
    return "".join(pieces) + grammar[end:] + ("" if is_gbnf else "\n%llguidance {}")


def _respelled(token: str) -> str:
    """A GBNF token, in a spelling that llguidance converts to what llama.cpp means by it."""

    def character(found: re.Match[str]) -> str:
        if not found.lastindex:
            return found[0]
        code = int(found[1][1:], 16) if found[1] else ord(found[2][-1])
        return f"\\x{code:02x}" if code < 0x100 else chr(code)

    if token == ".":  # which matches a line break too
        return r"(. | [\n])"
    return MISCONVERTED.sub(character, token) if token[0] in '"[' else token
