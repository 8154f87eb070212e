"""The noun phrase that Gero et al. take from each output, and other readings of their rule."""

import re

RULES = ("paper", "first chunk", "subtree", "no prompt", "whole output")


def phrases(nlp, prompt, text):
    """Returns the noun phrase by each rule, or "". "no prompt" is the paper's rule on the output parsed alone."""
    text = " ".join(text.split("\n")[0].split() or text.split())
    chunk, subtree = _parts(nlp(f"{prompt} {text}"), len(prompt))
    alone = max(_parts(nlp(text), 0), key=_length)
    return dict(zip(RULES, (max(chunk, subtree, key=_length), chunk, subtree, alone, text), strict=True))


def words(text):
    return re.findall(r"\w+(?:['’-]\w+)*", text.lower())


def _parts(doc, start):
    """Returns the first noun chunk, and the subtree of the first noun after the third word, from `start` on."""
    tokens = [token for token in doc if token.idx >= start]
    chunk = next((chunk for chunk in doc.noun_chunks if chunk.start_char >= start), "")
    noun = next((x for x in [token for token in tokens if not token.is_punct][3:] if x.pos_ in ("NOUN", "PROPN")), None)
    subtree = "" if noun is None else doc[max(noun.left_edge.i, tokens[0].i) : noun.right_edge.i + 1]
    return str(chunk), str(subtree)


def _length(phrase):
    return len(words(phrase))
