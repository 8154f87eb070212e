"""The first pass of a quantised model. Each matrix is read and rounded as the pass reaches it, one at a time."""

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.kv_cache.pages import PagedCache, pages_for
from tiltlm_engine.models.attention import Spans
from tiltlm_engine.models.decoder import Decoder
from tiltlm_engine.models.fused_attention import span_attention
from tiltlm_kernels.transfer import upload

ROWS, TOKENS = 2, 128


@torch.inference_mode()
def calibrate(decoder: Decoder, vocab: int, positions: int) -> Tensor:
    """Gives the pass's final states.

    The inputs that are large are much the same for any text, so it needs none. Its tokens are drawn at random, with
    the low ids likelier, as they are in a text.
    """
    length, device = min(TOKENS, positions), decoder.embedding.device
    tokens = (vocab ** np.random.default_rng(0).random(ROWS * length)).astype(np.int64)
    table = np.arange(ROWS * pages_for(length)).reshape(ROWS, -1)
    cache = PagedCache(table.size, len(decoder.layers), decoder.kv_heads, decoder.head_dim, decoder.dtype, device)
    cache.clear(range(table.size))
    attention = span_attention(decoder, cache, Spans(table, np.zeros(ROWS, np.int64), np.full(ROWS, length)))
    return decoder.hidden_states(upload(tokens, device), attention, slice(None))
