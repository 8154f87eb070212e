"""Tracks generated words, which a once-only logit bias skips, and fades biases: in C on a CPU, else in torch."""

import torch
from torch import Tensor

from tiltlm_kernels import bias_state, native
from tiltlm_kernels.bias_state import DecayState, WordTable, advance_decay, decay_factor


def mark_used_words_(words: WordTable, used: Tensor, current: Tensor, slots: Tensor, tokens: Tensor) -> None:
    """Extends each slot's current word by its new token, and marks that word and the token's own word as used.

    A word is a rolling hash, and marking it sets the bit of each token that spells it. All tables are contiguous.
    """
    if native.LIBRARY and slots.is_cpu:
        tensors = [*words[:4], used, current, slots.contiguous(), tokens.contiguous()]
        return native.call("mark_used_words", tensors, [len(slots), len(words.hashes), used.shape[1]])
    token_hash, shift, continues, continuable = words.by_token.index_select(0, tokens).T
    word_hash, can_continue = current.index_select(0, slots).T
    word_hash = word_hash * shift * (continues & can_continue) + token_hash
    current.index_copy_(0, slots, torch.stack([word_hash, continuable], 1))
    hashes = torch.stack([token_hash, word_hash], 1)
    firsts = torch.searchsorted(words.hashes, hashes).clamp_(max=len(words.hashes) - 1)
    counts = words.counts.take(firsts) * (words.hashes.take(firsts) == hashes)
    starts, flat, first_tokens = slots[:, None] * used.shape[1], used.view(-1), words.tokens.take(firsts)
    # A word's bits are set together and only once, so adding them equals an OR.
    counts *= flat.take(starts + (first_tokens >> 5)) >> (first_tokens & 31) & 1 == 0
    counts[:, 1] *= word_hash != token_hash
    # Most words have two or three tokens, but reading the maximum would synchronise a GPU.
    offsets = words.offsets[: int(counts.max())] if used.is_cpu else words.offsets
    word_tokens = words.tokens.take(firsts[:, :, None] + offsets)
    bits = (offsets < counts[:, :, None]).int() << (word_tokens & 31).int()
    flat.scatter_add_(0, (starts[:, :, None] + (word_tokens >> 5)).flatten(), bits.flatten())


def decay_(decay: DecayState, slots: Tensor, tokens: Tensor, num_terms: int) -> None:
    """Adds each slot's new token to its biases' decay states, and sets scale = strength * decay. Rule -1 is none."""
    if native.LIBRARY and slots.is_cpu:
        kinds = bias_state.KEEPS_NEGATION, bias_state.STARTS_NEGATION
        sizes = [len(slots), decay.rule_ids.shape[1], decay.table.shape[1], *kinds]
        constants = bias_state.FULL_DECAY, bias_state.MIN_FACTOR, bias_state.NEGATION_TOKENS, bias_state.NEGATION_FACTOR
        return native.call("decay", [*decay, slots.contiguous(), tokens.contiguous()], sizes, *constants)
    rule_ids, states, strengths = (x[:, :num_terms].index_select(0, slots) for x in decay[1:4])
    new_state = advance_decay(*states.unbind(2), *decay.table[rule_ids.clamp(min=0), tokens[:, None]].unbind(2))
    decay.states[:, :num_terms].index_copy_(0, slots, torch.stack(new_state, 2))
    factors = decay_factor(*new_state).where(rule_ids >= 0, 1).float()
    decay.scales[:, :num_terms].index_copy_(0, slots, strengths * factors)
