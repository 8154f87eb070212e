"""Proposes speculative tokens by prompt lookup: what followed the last occurrence of the text's longest suffix."""

import sys

MAX_NGRAM = 8  # a longer match counts as this long
# By a match's length: the chance that its next token is drawn, before a sequence has shown its own.
PRIOR = 0.0, 0.15, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.8
PRIOR_WEIGHT = 3.0  # in tokens
MEMORY = 0.95  # the weight that the earlier outcomes of a length keep at each new one
MAX_VOCAB_SIZE = sys.maxunicode + 1


class NgramProposer:
    """For one sequence. It scores its guess at every token, so it knows the acceptance rate without verifying any."""

    def __init__(self, token_ids: list[int]) -> None:
        self.text = "".join(map(chr, token_ids))  # a character for each token, so that `rfind` searches at C's speed
        self._hits, self._tries = [0.0] * len(PRIOR), [0.0] * len(PRIOR)  # by the match's length
        self._length = self._end = 0  # of the earlier occurrence that the text's end matches
        self._search()

    def append(self, token_id: int) -> None:
        self.text += (token := chr(token_id))
        length, is_hit = self._length, self._length > 0 and self.text[self._end] == token
        self._hits[length] = self._hits[length] * MEMORY + is_hit
        self._tries[length] = self._tries[length] * MEMORY + 1
        if is_hit:
            self._length, self._end = min(length + 1, MAX_NGRAM), self._end + 1
        else:
            self._search()

    def chances(self, limit: int, least: float) -> list[float]:
        """For up to `limit` next tokens, the chance that each and all before it are drawn, while that is `least`."""
        chances, chance, length = list[float](), 1.0, self._length
        while length and len(chances) < limit:
            chance *= (self._hits[length] + PRIOR_WEIGHT * PRIOR[length]) / (self._tries[length] + PRIOR_WEIGHT)
            if chance < least:
                break
            chances.append(chance)
            length = min(length + 1, MAX_NGRAM)
        return chances

    def propose(self, count: int) -> list[int]:
        """The next `count` tokens. Where they run into the end of the text, they repeat."""
        return [*map(ord, (self.text[self._end : self._end + count] * count)[:count])]

    def _search(self) -> None:
        """A longer suffix occurs no later than a shorter one, so all the searches together read the text once."""
        text, length, end = self.text, 0, len(self.text) - 1
        while length < MAX_NGRAM and (start := text.rfind(text[-length - 1 :], 0, end)) >= 0:
            length += 1
            end = start + length
        self._length, self._end = length, end
