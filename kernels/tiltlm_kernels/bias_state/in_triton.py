"""Triton kernels that track generated words, which a once-only logit bias skips, and fade biases. One warp a row."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from tiltlm_kernels import bias_state
from tiltlm_kernels.backends import launch, next_power_of_2
from tiltlm_kernels.bias_state import DecayState, WordTable

LANES = tl.constexpr(32)
FULL_DECAY, MIN_FACTOR = tl.constexpr(bias_state.FULL_DECAY), tl.constexpr(bias_state.MIN_FACTOR)
NEGATION_TOKENS, NEGATION_FACTOR = tl.constexpr(bias_state.NEGATION_TOKENS), tl.constexpr(bias_state.NEGATION_FACTOR)
KEEPS_NEGATION, STARTS_NEGATION = tl.constexpr(bias_state.KEEPS_NEGATION), tl.constexpr(bias_state.STARTS_NEGATION)


def mark_used_words_(words: WordTable, used: Tensor, current_words: Tensor, slots: Tensor, tokens: Tensor) -> None:
    """Sets, in each slot's token bitmask `used`, the tokens of the word that its newly sampled token completes."""
    sizes = len(words.hashes), used.shape[1]
    launch(used_words_kernel, (len(slots),), slots, words, used, current_words, slots, tokens, *sizes, num_warps=1)


def decay_(decay: DecayState, slots: Tensor, tokens: Tensor, num_terms: int) -> None:
    """Launches one program a sequence (slot), which fades the scales of its logit biases by its new token."""
    sizes = {"TERMS": decay.rule_ids.shape[1], "BLOCK": next_power_of_2(decay.rule_ids.shape[1])}
    launch(decay_kernel, (len(slots),), slots, decay, slots, tokens, decay.table.shape[1], **sizes, num_warps=1)


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["slots", "tokens"])
def used_words_kernel(
    words: WordTable, used: tensor, current_words: tensor, slots: tensor, tokens: tensor, size: tensor, width: tensor
) -> None:
    """Extends one slot's current word by its new token, and marks that word and the token's word as used."""
    slot, entry = tl.load(slots + tl.program_id(0)), words.by_token + 4 * tl.load(tokens + tl.program_id(0))
    # An entry is the token's hash, its rolling-hash multiplier, and whether it can join the previous and next token.
    token_hash, current = tl.load(entry), current_words + 2 * slot
    word_hash = tl.load(current) * tl.load(entry + 1) * (tl.load(entry + 2) & tl.load(current + 1)) + token_hash
    tl.debug_barrier()
    tl.store(current, word_hash)
    tl.store(current + 1, tl.load(entry + 3))
    _mark_word(words, size, used + slot * width, token_hash)
    if word_hash != token_hash:
        _mark_word(words, size, used + slot * width, word_hash)


@triton.jit
def _mark_word(words: WordTable, size: tensor, used: tensor, word_hash: tensor) -> None:
    """Sets the bits of all tokens with this hash. The search is LANES-ary, since each round waits for memory."""
    lanes, first, span = tl.arange(0, LANES), tl.zeros((), tl.int32), size
    while span > 1:
        span = tl.cdiv(span, LANES)
        lasts = first + (lanes + 1) * span - 1
        below = (tl.load(words.hashes + lasts, mask=lasts < size, other=0) < word_hash) & (lasts < size)
        first += span * tl.sum(below.to(tl.int32))
    first = tl.minimum(first, size - 1)
    count = tl.where(tl.load(words.hashes + first) == word_hash, tl.load(words.counts + first), 0).to(tl.int32)
    for start in range(0, count, LANES):
        ids = tl.load(words.tokens + first + start + lanes, mask=start + lanes < count, other=0).to(tl.int32)
        tl.atomic_or(used + (ids >> 5), 1 << (ids & 31), mask=start + lanes < count, sem="relaxed")


@triton.jit(do_not_specialize_on_alignment=["slots", "tokens"])
def decay_kernel(
    decay: DecayState, slots: tensor, tokens: tensor, vocab: tensor, TERMS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Adds a new token's sentiment (`gain`) to one slot's totals, and fades its logit biases' scales as those grow.

    For `negated` tokens after a word like "not", the gain counts in reverse and the bias changes sign.
    """
    terms = tl.load(slots + tl.program_id(0)) * TERMS + tl.arange(0, BLOCK)
    rule_ids = tl.load(decay.rule_ids + terms, mask=tl.arange(0, BLOCK) < TERMS, other=-1)
    entry, mask = decay.table + 2 * (rule_ids * vocab + tl.load(tokens + tl.program_id(0))), rule_ids >= 0
    gain, kind = tl.load(entry, mask=mask).to(tl.float64), tl.load(entry + 1, mask=mask)
    total_gain, negated = tl.load(decay.states + 2 * terms, mask=mask), tl.load(decay.states + 2 * terms + 1, mask=mask)
    total_gain += tl.where(negated > 0, -gain, gain)
    remaining = tl.where((kind == KEEPS_NEGATION) & (negated > 0), negated - 1, 0)
    negated = tl.where(kind == STARTS_NEGATION, NEGATION_TOKENS, remaining)
    tl.debug_barrier()
    tl.store(decay.states + 2 * terms, total_gain, mask=mask)
    tl.store(decay.states + 2 * terms + 1, negated, mask=mask)
    left = tl.minimum(tl.maximum((1 - total_gain / FULL_DECAY).to(tl.float32), MIN_FACTOR), 1.0)
    scales = tl.load(decay.strengths + terms, mask=mask) * left * tl.where(negated > 0, NEGATION_FACTOR, 1.0)
    tl.store(decay.scales + terms, scales, mask=mask)
