"""Proposes speculative tokens by prompt lookup: what followed an earlier occurrence of the text's longest suffix."""

import sys

MAX_NGRAM = 6  # a longer match counts as this long
MAX_VOCAB_SIZE = sys.maxunicode + 1
# A rewrite copies a run, changes a few tokens, and resumes the copy about where it left off.
MIN_COPY, MAX_SKIPPED = 3, 6  # tokens
# The chance that a match's next token is drawn, before a sequence has shown its own: by whether the match resumes a
# copy, and by its length.
PRIOR = (0.0, 0.12, 0.3, 0.45, 0.55, 0.7, 0.8), (0.15, 0.3, 0.55, 0.7, 0.8, 0.8, 0.85)
PRIOR_WEIGHT = 3.0  # in tokens
MEMORY = 0.95  # the weight that the earlier outcomes of a kind of match keep at each new one


class NgramProposer:
    """For one sequence. It scores its guess at every token, so it knows the acceptance rate without verifying any."""

    def __init__(self, token_ids: list[int]) -> None:
        self.text = "".join(map(chr, token_ids))  # a character for each token, so that `rfind` searches at C's speed
        self._hits, self._tries = ([[0.0] * len(x) for x in PRIOR] for _ in range(2))  # indexed as `PRIOR`
        self._length = self._end = 0  # of the earlier occurrence that the text's end matches
        self._resumes = False
        self._copy_ends: tuple[int, int] | None = (
            None  # of the last copied run: at its source, and where it was written
        )
        self._search()

    def append(self, token_id: int) -> None:
        self.text += (token := chr(token_id))
        length, hits, tries = self._length, self._hits[self._resumes], self._tries[self._resumes]
        is_hit = (length > 0 or self._resumes) and self.text[self._end] == token
        hits[length], tries[length] = hits[length] * MEMORY + is_hit, tries[length] * MEMORY + 1
        if not is_hit:
            return self._search()
        self._length, self._end = min(length + 1, MAX_NGRAM), self._end + 1
        if self._resumes or self._length >= MIN_COPY:
            self._copy_ends = self._end, len(self.text)

    def chances(self, limit: int, least: float) -> list[float]:
        """For up to `limit` tokens, the chance that each and all before it are drawn, while it exceeds `least`."""
        chances, chance, length = list[float](), 1.0, self._length
        hits, tries, prior = self._hits[self._resumes], self._tries[self._resumes], PRIOR[self._resumes]
        while len(chances) < limit:
            chance *= (hits[length] + PRIOR_WEIGHT * prior[length]) / (tries[length] + PRIOR_WEIGHT)
            if chance <= least:
                break
            chances.append(chance)
            length = min(length + 1, MAX_NGRAM)
        return chances

    def propose(self, count: int) -> list[int]:
        """The next `count` tokens. Where they run into the end of the text, they repeat."""
        return [*map(ord, (self.text[self._end : self._end + count] * count)[:count])]

    def _search(self) -> None:
        """Finds the longest suffix where the last copy left off, or else its latest occurrence."""
        text, length, end, last = self.text, 0, len(self.text) - 1, len(self.text) - 1
        # A longer suffix occurs no later than a shorter one, so these searches together read the text once.
        while length < MAX_NGRAM and (start := text.rfind(text[-length - 1 :], 0, end)) >= 0:
            length += 1
            end = start + length
        self._length, self._end, self._resumes = length, end, False
        if self._copy_ends:
            source, written = self._copy_ends[0], len(text) - self._copy_ends[1]
            nearby = max(source - length + 1, 0), min(source + written + MAX_SKIPPED, last)
            if length and (start := text.find(text[-length:], *nearby)) >= 0:
                self._end, self._resumes = start + length, True
            elif written == 1 and length <= 1:  # one token has replaced another
                self._length, self._end, self._resumes = 0, source + 1, True
