"""Splits text into sentences. A line break ends a sentence, unless the paragraph was hard-wrapped at a fixed width."""

import itertools
import re
from collections.abc import Iterable, Iterator

WRAP_WIDTHS = range(40, 133)
FULL_LINE = 0.88  # a line is full if it and the next word exceed this fraction of the width
MIN_FULL_FRACTION = 0.6  # of a wrapped paragraph's lines
LINES_PER_STOP = 8  # prose has a full stop at least this often
MAX_LINES = 1000  # a longer paragraph is unwrapped in parts
LONG_SENTENCE = 400  # characters
_CLAUSE_END, _STOP = re.compile(r"[.!?:;][\"'’”»)\]_*]*$"), re.compile(r"[.!?][\"'’”»)\]_*]*(\s|$)")
_PAIRED = re.compile(r"[\"“”„«»‹›()\[\]{}<>`「」『』《》]|\B['‘’]|['‘’]\B|--")


def unwrap_lines(lines: Iterable[str]) -> Iterator[str]:
    """Yields the lines that are not blank, with those of hard-wrapped paragraphs joined."""
    paragraph, may_be_wrapped = list[str](), True
    for line in itertools.chain(map(str.rstrip, lines), [""]):
        if line:
            paragraph.append(line)
        may_be_wrapped &= len(line) < WRAP_WIDTHS.stop
        is_long = len(paragraph) >= MAX_LINES and (len(paragraph) >= 2 * MAX_LINES or _CLAUSE_END.search(line))
        if not line or is_long or not may_be_wrapped:
            yield from _unwrap_paragraph(paragraph) if may_be_wrapped else paragraph
            paragraph, may_be_wrapped = [], may_be_wrapped or not line


def split_sentences(line: str) -> list[str]:
    """Returns the line's sentences. A very long one is split again with its quotes and brackets blanked out."""
    import sentencex

    sentences = []
    for sentence in sentencex.segment("en", line):
        start = 0
        if len(sentence) > LONG_SENTENCE:  # sentencex never splits after a quote or bracket that is not closed
            bare = _PAIRED.sub(lambda marks: " " * len(marks[0]), sentence)
            for piece in sentencex.segment("en", bare)[:-1]:
                end = bare.find(piece, start) + len(piece)
                sentences.append(sentence[start:end])
                start = end
        sentences.append(sentence[start:])
    return list(filter(None, map(str.strip, sentences)))


def _unwrap_paragraph(lines: list[str]) -> list[str]:
    """Joins each full line to the next if the paragraph looks hard-wrapped, and otherwise returns it unchanged."""
    if len(lines) < 2 or (width := max(map(len, lines))) not in WRAP_WIDTHS:
        return lines
    full = [len(line) + 1 + len(below.split()[0]) > FULL_LINE * width for line, below in itertools.pairwise(lines)]
    num_mid_sentence = sum(not _CLAUSE_END.search(line) for line in itertools.compress(lines, full))
    num_stops = sum(bool(_STOP.search(line)) for line in lines)
    has_stops = _CLAUSE_END.search(lines[-1]) or LINES_PER_STOP * num_stops >= len(lines)
    if not (has_stops and sum(full) >= MIN_FULL_FRACTION * len(full) and 2 * num_mid_sentence >= sum(full)):
        return lines
    joined = [lines[0]]
    for line, is_full in zip(lines[1:], full, strict=True):
        if is_full:
            joined[-1] += ("" if re.search(r"\w-$", joined[-1][-2:]) else " ") + line.lstrip()
        else:
            joined.append(line)
    return joined
