"""Updates each slot after a token is sampled: stores the token, marks its word as used, and decays the bias terms."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tiltlm_kernels import native

FULL_DECAY, MIN_FACTOR = 3.0, 0.4
NEGATION_TOKENS, NEGATION_FACTOR = 3, -0.5
ENDS_NEGATION, KEEPS_NEGATION, STARTS_NEGATION = range(3)


class WordTable(NamedTuple):
    """A vocabulary's words, indexed by their polynomial hash. All tensors are int64."""

    # [V, 4]: the hash of the token's word, the multiplier that shifts the hash of a text that it is appended to,
    # whether the token can continue a word, and whether another can continue it
    by_token: Tensor
    hashes: Tensor  # of each token's word, sorted, so the tokens of one word are adjacent
    counts: Tensor  # in that order: the number of tokens that have this word
    tokens: Tensor  # in that order, and then padded by the length of `offsets`
    offsets: Tensor  # 0, 1, … up to the largest count


class DecayState(NamedTuple):
    table: Tensor  # [rules, V, 2] float32: each token's gain, and its kind of negation
    rule_ids: Tensor  # [slots, terms] int64: a row of `table`, or -1 for a term that does not decay
    states: Tensor  # [slots, terms, 2] float64: the total gain, and the tokens that a negation still covers
    strengths: Tensor  # [slots, terms] float32
    scales: Tensor  # the same shape: the strengths after decay


class BiasStateOps(Protocol):
    """What `in_torch` and `in_triton` both implement. `tokens` has the token just sampled for each of `slots`."""

    def mark_used_words_(self, words: WordTable, used: Tensor, current: Tensor, slots: Tensor, tokens: Tensor) -> None:
        """Records that each sequence (slot) has generated a word, so that a once-only bias stops boosting it.

        In the token bitmasks `used` it sets every token of the new token's word, and of the word that it completes.
        `current` [slots, 2] has the hash of the word that the latest tokens spell, and whether it can continue.
        """

    def decay_(self, decay: DecayState, slots: Tensor, tokens: Tensor, num_terms: int) -> None:
        """Fades each slot's first `num_terms` logit biases by its newly sampled token, and rewrites their scales."""


def store_tokens_(last_tokens: Tensor, slots: Tensor, tokens: Tensor) -> Tensor:
    """Writes each slot's token to `last_tokens`, and returns the tokens. One that failed, as -1, becomes 0."""
    if not (native.LIBRARY and tokens.is_cpu):
        last_tokens.index_copy_(0, slots, valid := tokens.clamp(min=0))
        return valid
    valid = torch.empty_like(tokens := tokens.contiguous())
    native.call("store_tokens", [last_tokens, slots.contiguous(), tokens, valid], [len(slots)])
    return valid


def advance_decay(total_gain: Any, negated: Any, gain: Any, kind: Any) -> tuple[Any, Any]:
    """Returns a sentiment bias's (total_gain, negated) after one more token, for numpy scalars or tensors.

    `gain` is the token's sentiment towards the target, and counts in reverse after a word like "not". `negated` is
    how many more tokens such a negation covers, and `kind` says whether this token starts, keeps or ends one.
    """
    remaining = (negated - 1).clip(min=0) * (kind == KEEPS_NEGATION)
    return total_gain + gain * (1 - 2 * (negated > 0)), remaining + NEGATION_TOKENS * (kind == STARTS_NEGATION)


def decay_factor(total_gain: Any, negated: Any) -> Any:
    """Returns a bias's multiplier: it falls as the text gains the target sentiment, and is negative after a "not"."""
    return (1 - total_gain / FULL_DECAY).clip(MIN_FACTOR, 1) * (1 + (NEGATION_FACTOR - 1) * (negated > 0))
