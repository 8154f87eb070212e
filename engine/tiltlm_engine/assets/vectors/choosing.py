"""Chooses among more texts than training has time for."""

import math
from collections import Counter
from collections.abc import Sequence

from tiltlm_engine.assets.vectors.passes import Text

PRIOR = 5  # counts that each token starts with, so that a rare one tells little


def most_telling(own: Sequence[Text], other: Sequence[Text], count: int) -> list[Text]:
    """Those whose tokens best tell their set from the other. The rest of a text is noise to the fit."""
    ours, theirs = (Counter(token for text in texts for token in text.ids[1:]) for texts in (own, other))
    share = ours.total() / (ours.total() + theirs.total())
    odds = {
        token: math.log((ours[token] / share + 2 * PRIOR) / (theirs[token] / (1 - share) + 2 * PRIOR)) for token in ours
    }
    # Over the root of the length, as the noise grows.
    return sorted(own, key=lambda text: -sum(map(odds.__getitem__, text.ids[1:])) / math.sqrt(len(text.ids)))[:count]
