"""Text to sentences. A line break ends one, unless the paragraph was wrapped at a fixed width."""

import itertools
import re
from collections.abc import Iterable, Iterator

WIDTHS = range(40, 133)  # at which prose is wrapped
FULL, MOSTLY = 0.88, 0.6  # a full line's share of the width, with the next word; and the share of lines that are full
LINES_A_STOP = 8  # prose has a full stop at least this often
MOST_LINES = 1000  # of a paragraph that are judged together
LONG = 400  # characters
_ENDED, _STOP = re.compile(r"[.!?:;][\"'’”»)\]_*]*$"), re.compile(r"[.!?][\"'’”»)\]_*]*(\s|$)")
_PAIRED = re.compile(r"[\"“”„«»‹›()\[\]{}<>`「」『』《》]|\B['‘’]|['‘’]\B|--")


def unwrapped(lines: Iterable[str]) -> Iterator[str]:
    paragraph, may_be_wrapped = list[str](), True
    for line in itertools.chain(map(str.rstrip, lines), [""]):
        if line:
            paragraph.append(line)
        may_be_wrapped &= len(line) < WIDTHS.stop
        is_long = len(paragraph) >= MOST_LINES and (len(paragraph) >= 2 * MOST_LINES or _ENDED.search(line))
        if not line or is_long or not may_be_wrapped:
            yield from _joined(paragraph) if may_be_wrapped else paragraph
            paragraph, may_be_wrapped = [], may_be_wrapped or not line


def sentences_of(line: str) -> list[str]:
    """sentencex ends none between quotes or brackets, so one that is never closed would swallow all that follows."""
    import sentencex

    found = []
    for sentence in sentencex.segment("en", line):
        if len(sentence) <= LONG:
            found.append(sentence)
            continue
        bare, start = _PAIRED.sub(lambda marks: " " * len(marks[0]), sentence), 0
        for piece in sentencex.segment("en", bare)[:-1]:
            end = bare.find(piece, start) + len(piece)
            found.append(sentence[start:end])
            start = end
        found.append(sentence[start:])
    return [own for sentence in found if (own := sentence.strip())]


def _joined(lines: list[str]) -> list[str]:
    if len(lines) < 2 or (width := max(map(len, lines))) not in WIDTHS:
        return lines
    full = [len(line) + 1 + len(after.split()[0]) > FULL * width for line, after in itertools.pairwise(lines)]
    broken = sum(is_full and not _ENDED.search(line) for line, is_full in zip(lines, full, strict=False))
    has_stops = _ENDED.search(lines[-1]) or LINES_A_STOP * sum(bool(_STOP.search(x)) for x in lines) >= len(lines)
    if not (has_stops and sum(full) >= MOSTLY * len(full) and 2 * broken >= sum(full)):
        return lines
    joined = [lines[0]]
    for line, goes_on in zip(lines[1:], full, strict=True):
        if goes_on:
            joined[-1] += ("" if re.search(r"\w-$", joined[-1][-2:]) else " ") + line.lstrip()
        else:
            joined.append(line)
    return joined
