"""English words that differ only in their ending."""

import os

# fmt: off
ENDINGS = (
    "", "s", "es", "e", "y", "ies", "ed", "ied", "ing", "ings", "er", "ers", "or", "ors", "ly", "ily", "ness",
    "ic", "ics", "ical", "ically", "al", "ally", "ial", "ian", "ians", "ist", "ists", "ism", "ity", "ities",
    "ion", "ions", "ional", "ation", "ations", "ational", "ive", "ively", "ment", "ments", "able", "ability",
    "ize", "izes", "ized", "izing", "ization", "ise", "ised", "ising", "isation", "ous", "ful",
)
# fmt: on
MIN_STEM = 4
SURE_STEM = 8  # words that agree this far are rarely strangers


def spelling_variants(word: str) -> set[str]:
    """The word, and every spelling that might be a form of it. Most are no words: the corpus decides."""
    if not word.isalpha() or len(word) < 3:
        return {word}
    stems = {word.removesuffix(ending) for ending in ENDINGS}
    stems |= {stem[:-1] for stem in stems if stem[-2:-1] == stem[-1:]}  # "planning"
    stems = {stem for stem in stems if len(stem) >= MIN_STEM}
    derived = {stem + ending for stem in stems for ending in ENDINGS}
    doubled = {stem + stem[-1] + ending for stem in stems for ending in ("ed", "ing", "er", "ers")}
    singular = {word[:-1]} if len(word) > 3 and _plural(word[:-1]) == word else set()
    return {word, _plural(word)} | singular | derived | doubled


def is_surely_related(word: str, form: str) -> bool:
    same = form in (word, _plural(word)) or word == _plural(form)
    return same or len(os.path.commonprefix([word, form])) >= SURE_STEM


def _plural(word: str) -> str:
    if word.endswith("y") and word[-2:-1] not in "aeiou":
        return word[:-1] + "ies"
    return word + ("es" if word.endswith(("s", "x", "z", "ch", "sh")) else "s")
