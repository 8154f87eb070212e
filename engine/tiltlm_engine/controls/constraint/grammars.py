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


def rewritten_grammar(grammar: str) -> str:
    is_gbnf = GBNF.match(grammar)
    tokens = re.compile(r"\[(?:\\.|[^\]])*+\]?|" + TOKEN if is_gbnf else TOKEN, re.MULTILINE)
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
        pieces.append(with_ascii_classes(text) if text[0] == "/" else text)

    def length(atom: str) -> float:
        if atom[0] in '"/[':
            return 1 if atom[0] == "[" else len(atom[1:-1]) if atom[0] == '"' else shortest_match(atom[1:-1])
        if atom not in lengths:
            lengths[atom] = 0  # what a recursive reference counts as
            lengths[atom] = shortest(rules.get(atom, []), length)
        return lengths[atom]

    for rule in rules:
        length(rule)
    # llguidance takes a grammar for GBNF unless a line begins `start:` or `%llguidance`.
    return "".join(pieces) + grammar[end:] + ("" if is_gbnf else "\n%llguidance {}")
