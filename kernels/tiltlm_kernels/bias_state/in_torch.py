"""Used words and fades: in C on a CPU, and otherwise in torch operations. The tables are contiguous."""

import torch
from torch import Tensor

from tiltlm_kernels import bias_state, native
from tiltlm_kernels.bias_state import KEEPS_A_TURN, TURNS, Fades, Words, advanced, factor


def use_words_(words: Words, used: Tensor, spellings: Tensor, at: Tensor, tokens: Tensor) -> None:
    if native.LIBRARY and at.is_cpu:
        tensors = [*words[:4], used, spellings, at.contiguous(), tokens.contiguous()]
        return native.call("use_words", tensors, [len(at), len(words.hashes), used.shape[1]])
    own, shift, joins, letters = words.by_token.index_select(0, tokens).T
    spelled, open_word = spellings.index_select(0, at).T
    spelled = spelled * shift * (joins & open_word) + own
    spellings.index_copy_(0, at, torch.stack([spelled, letters], 1))
    wanted = torch.stack([own, spelled], 1)
    firsts = torch.searchsorted(words.hashes, wanted).clamp_(max=len(words.hashes) - 1)
    counts = words.counts.take(firsts) * (words.hashes.take(firsts) == wanted)
    starts, flat, leading = at[:, None] * used.shape[1], used.view(-1), words.tokens.take(firsts)
    # A word's bits are set together and only once, so adding them is as good as an OR.
    counts *= flat.take(starts + (leading >> 5)) >> (leading & 31) & 1 == 0
    counts[:, 1] *= spelled != own
    # Most words have two or three tokens, but only a CPU can look without a wait.
    window = words.window[: int(counts.max())] if used.is_cpu else words.window
    same = words.tokens.take(firsts[:, :, None] + window)
    bits = (window < counts[:, :, None]).int() << (same & 31).int()
    flat.scatter_add_(0, (starts[:, :, None] + (same >> 5)).flatten(), bits.flatten())


def fade_(fades: Fades, at: Tensor, tokens: Tensor, terms: int) -> None:
    if native.LIBRARY and at.is_cpu:
        sizes = [len(at), fades.places.shape[1], fades.table.shape[1], KEEPS_A_TURN, TURNS]
        constants = bias_state.FULL_FADE, bias_state.FLOOR, bias_state.TURNED_TOKENS, bias_state.TURNED_FACTOR
        return native.call("fade", [*fades, at.contiguous(), tokens.contiguous()], sizes, *constants)
    places, states, strengths = (x[:, :terms].index_select(0, at) for x in fades[1:4])
    after = advanced(*states.unbind(2), *fades.table[places.clamp(min=0), tokens[:, None]].unbind(2))
    fades.states[:, :terms].index_copy_(0, at, torch.stack(after, 2))
    fades.scales[:, :terms].index_copy_(0, at, strengths * factor(*after).where(places >= 0, 1).float())
