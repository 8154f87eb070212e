"""Rewrites a regex for llguidance, and bounds the length of its shortest match."""

import re
from collections.abc import Callable, Iterable

# llguidance expands all forced text in one step, so nested counts would cost it seconds and gigabytes.
MAX_SHORTEST = 1 << 16
ASCII = {"d": "digit", "w": "word", "s": "space", "D": "^digit", "W": "^word", "S": "^space"}
COUNT = re.compile(r"\{ *+([0-9]*+)[0-9, ]*+\}\??|~ *([0-9]+)|[*?]")
# Closing delimiters are optional here and in the other tokenisers, which keeps them linear on malformed input.
CLASS = r"\[(?:\\.|\[:\^?\w+:\]|[^\]])*+\]?"
TOKEN = re.compile(rf"\\[pPxu]\{{\w*\}}?|\\.|{CLASS}|\((?:\?[\w<-]*[:>]?)?|{COUNT.pattern}|\+\??|.", re.DOTALL)


def with_ascii_classes(regex: str) -> str:
    return re.sub(r"\\(.)", lambda escape: f"[[:{ASCII[escape[1]]}:]]" if escape[1] in ASCII else escape[0], regex)


def shortest_match(regex: str) -> float:
    tokens = ("a" if token[0] == "]" else token[0] for token in TOKEN.finditer(regex))  # a literal, unlike Lark's
    return shortest(tokens, lambda atom: atom[0] not in "+^$")


def shortest(tokens: Iterable[str], atom_length: Callable[[str], float]) -> float:
    """In characters, for the tokens of a regex or of a grammar's rule. Each part of it must be within the limit."""
    groups, last = [[0.0]], 0.0  # for each open group, the lengths of its alternatives so far
    for token in tokens:
        if token[0] == "(" or token == "[":
            groups.append([0, 0] if token == "[" else [0])  # Lark's brackets may match nothing
        elif token == "|":
            groups[-1].append(0)
        else:
            if count := COUNT.fullmatch(token):
                groups[-1][-1] -= last
                last *= float(count[1] or count[2] or 0)
            else:
                last = min(groups.pop()) if token in ")]" and len(groups) > 1 else atom_length(token)
            groups[-1][-1] = bounded(groups[-1][-1] + last)
    return min(groups[0])


def bounded(length: float) -> float:
    if length > MAX_SHORTEST:
        raise ValueError(f"the shortest text of one of its parts is over the limit of {MAX_SHORTEST:,} characters")
    return length
