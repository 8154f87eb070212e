"""Tracks generated words, which a once-only logit bias skips, and fades biases: in C on a CPU, else in torch."""

import torch
from torch import Tensor

from tiltlm_kernels import bias_state, native
from tiltlm_kernels.bias_state import DecayState, WordTable, advance_decay, decay_factor


def mark_used_words_(words: WordTable, used: Tensor, current: Tensor, slots: Tensor, tokens: Tensor) -> None:
    """Sets the bits in `used` of every token that spells a word which the slot has just generated.

    Those words are the new token's text alone, and that text joined to the unfinished word before it. Words are
    polynomial hashes, so joining is hash * shift + hash. `current` [slots, 2] holds the unfinished word's hash, and
    whether a token may extend it. All tables are contiguous.
    """
    if native.LIBRARY and slots.is_cpu:
        tensors = [
            words.by_token,
            words.hashes,
            words.counts,
            words.tokens,
            used,
            current,
            slots.contiguous(),
            tokens.contiguous(),
        ]
        return native.call("mark_used_words", tensors, [len(slots), len(words.hashes), used.shape[1]])
    token_hash, shift, is_suffix, takes_suffix = words.by_token.index_select(0, tokens).T
    word_hash, word_takes_suffix = current.index_select(0, slots).T
    word_hash = word_hash * shift * (is_suffix & word_takes_suffix) + token_hash
    current.index_copy_(0, slots, torch.stack([word_hash, takes_suffix], 1))
    hashes = torch.stack([token_hash, word_hash], 1)
    firsts = torch.searchsorted(words.hashes, hashes).clamp_(max=len(words.hashes) - 1)
    counts = words.counts.take(firsts) * (words.hashes.take(firsts) == hashes)
    starts, flat, first_tokens = slots[:, None] * used.shape[1], used.view(-1), words.tokens.take(firsts)
    # A word's bits are set together and only once, so adding them equals an OR.
    counts *= flat.take(starts + (first_tokens >> 5)) >> (first_tokens & 31) & 1 == 0
    counts[:, 1] *= word_hash != token_hash
    # Most words have two or three tokens, but reading the maximum would synchronise a GPU.
    offsets = words.offsets[: int(counts.max())] if used.is_cpu else words.offsets  # 0, 1, 2, ...
    word_tokens = words.tokens.take(firsts[:, :, None] + offsets)
    bits = (offsets < counts[:, :, None]).int() << (word_tokens & 31).int()
    flat.scatter_add_(0, (starts[:, :, None] + (word_tokens >> 5)).flatten(), bits.flatten())


def decay_(decay: DecayState, slots: Tensor, tokens: Tensor, num_terms: int) -> None:
    """Fades each slot's sentiment biases as its output gains that sentiment: scale = strength * decay factor.

    The new token's gain is added to a running state. For `NEGATION_TOKENS` after a word such as "not", gains count
    in reverse and the bias is multiplied by `NEGATION_FACTOR`. A bias whose rule id is -1 does not fade.
    """
    if native.LIBRARY and slots.is_cpu:
        kinds = bias_state.KEEPS_NEGATION, bias_state.STARTS_NEGATION
        sizes = [len(slots), decay.rule_ids.shape[1], decay.table.shape[1], *kinds]
        constants = bias_state.FULL_DECAY, bias_state.MIN_FACTOR, bias_state.NEGATION_TOKENS, bias_state.NEGATION_FACTOR
        return native.call("decay", [*decay, slots.contiguous(), tokens.contiguous()], sizes, *constants)
    rule_ids, states, strengths = (
        x[:, :num_terms].index_select(0, slots) for x in (decay.rule_ids, decay.states, decay.strengths)
    )
    new_state = advance_decay(*states.unbind(2), *decay.table[rule_ids.clamp(min=0), tokens[:, None]].unbind(2))
    decay.states[:, :num_terms].index_copy_(0, slots, torch.stack(new_state, 2))
    factors = decay_factor(*new_state).where(rule_ids >= 0, 1).float()
    decay.scales[:, :num_terms].index_copy_(0, slots, strengths * factors)
