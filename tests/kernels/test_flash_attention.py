"""The C attention kernel in each instruction set and with each dtype of cache, against float64."""

from unittest import mock

import numpy as np
import pytest
import torch

import tiny
from tiltlm_kernels.attention import BLOCK_SIZE, AttentionMetadata, AttentionParams, LayerCache, in_c, int8_cache

pytestmark = tiny.NEEDS_NATIVE
each_instruction_set = pytest.mark.parametrize("isa", in_c.ISAS, indirect=True)
DTYPES = [
    (torch.bfloat16, torch.bfloat16),
    (torch.bfloat16, torch.int8),
    (torch.float32, torch.float32),
    (torch.float32, torch.bfloat16),
    (torch.float32, torch.int8),
]


class Text:
    """One sequence's q, k and v, and a cache of shuffled blocks that start as NaN."""

    def __init__(self, isa, length, group, kv_heads, dim, params, dtype, cache_dtype):
        self.isa, self.params, self.heads = isa, params, [group * kv_heads, kv_heads, kv_heads]
        self.qkv, self.table = torch.randn(length, sum(self.heads), dim).to(dtype), torch.randperm(length // 16 + 1)
        stored_dim = int8_cache.stored_dim(dim, cache_dtype)
        shape = len(self.table), 2, kv_heads, stored_dim * BLOCK_SIZE * cache_dtype.itemsize
        keys, values = torch.full(shape, -1, dtype=torch.int8).view(cache_dtype).unbind(1)
        self.cache = LayerCache(keys.unflatten(2, (-1, BLOCK_SIZE)), values.unflatten(2, (BLOCK_SIZE, -1)))

    def metadata(self, positions, *layout):
        slot_mapping = self.table[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        return AttentionMetadata(self.table[None], 0 * positions, positions, slot_mapping, *layout)

    def run(self, start, end):
        layout = (1, None) if end - start == 1 else (0, torch.tensor([[0, end - start], [0, 0]]))
        attention = in_c.NativeAttention(self.metadata(torch.arange(start, end), *layout), self.isa)
        with mock.patch.object(torch, "get_num_threads", lambda: 2):  # of the kernel alone
            return attention.forward(self.qkv[start:end].split(self.heads, 1), self.cache, self.params, self.cache)

    def stored(self):
        """Returns the cache's K and V, each [tokens, kv heads, D]."""
        keys, values = int8_cache.to_float(self.cache.keys.mT), int8_cache.to_float(self.cache.values)
        return [x[self.table].transpose(1, 2).flatten(0, 1)[: len(self.qkv)].double() for x in (keys, values)]

    def expected(self, q, k, v):
        (scale, window, softcap, sinks), group = self.params, self.heads[0] // self.heads[1]
        scores = torch.einsum("thd,shd->hts", q.double(), k.repeat_interleave(group, 1)) * scale
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        distances = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        scores = scores.masked_fill((distances < 0) | (distances >= (window or len(k))), -torch.inf)
        sink = torch.full((self.heads[0],), -torch.inf) if sinks is None else sinks
        probs = torch.cat([scores, sink[:, None, None].expand(-1, len(q), 1)], 2).softmax(2)[..., :-1]
        return torch.einsum("hts,shd->thd", probs, v.repeat_interleave(group, 1))


def dtypes_of(isa):
    return DTYPES[:2] if isa in in_c.ISAS[-2:] else DTYPES


@each_instruction_set
def test_random_shapes_in_random_chunks_follow_the_formula(isa):
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    for dtype, cache_dtype in dtypes_of(isa) * (20 // len(dtypes_of(isa))):
        length, group, kv_heads = int(rng.integers(1, 300)), int(rng.choice([1, 2, 3, 7])), int(rng.integers(1, 3))
        window = int(rng.choice([0, 0, 1, 21, 140])) or None
        sinks = torch.randn(group * kv_heads) if rng.random() < 0.3 else None
        params = AttentionParams(0.3, window, float(rng.choice([0, 0, 2.5])), sinks)
        text = Text(isa, length, group, kv_heads, int(rng.choice([4, 24, 64, 100])), params, dtype, cache_dtype)
        cuts = sorted({0, length - 1, length, *rng.integers(0, length, 3).tolist()})
        out = torch.cat(list(map(text.run, cuts, cuts[1:])))
        q, *kv = text.qkv.split(text.heads, 1)
        for stored, exact in zip(text.stored(), kv, strict=True):
            step = exact.double().abs().amax(2, keepdim=True) / 127
            assert (
                (stored - exact).abs().le(0.503 * step).all()
                if cache_dtype == torch.int8
                else torch.equal(stored, exact.to(cache_dtype).double())
            )
        tolerance = 1e-5 if dtype == torch.float32 else 0.02
        torch.testing.assert_close(out.double(), text.expected(q, *text.stored()), rtol=0, atol=tolerance)


@each_instruction_set
@pytest.mark.parametrize("window", [None, 900])
def test_a_token_has_the_same_bits_in_a_prefill_and_alone_with_its_row_split(isa, window):
    torch.manual_seed(0)
    for dtypes in dtypes_of(isa):
        text = Text(isa, 1100, 2, 2, 64, AttentionParams(0.3, window), *dtypes)
        in_prefill = text.run(0, 1100)
        for start, end in [(1099, 1100), (1020, 1025), (1020, 1029), (640, 641), (5, 6)]:
            assert torch.equal(text.run(start, end), in_prefill[start:end])


@each_instruction_set
def test_a_nan_key_reaches_its_own_token_and_the_later_ones(isa):
    torch.manual_seed(0)
    for dtypes in dtypes_of(isa):
        text = Text(isa, 200, 1, 1, 32, AttentionParams(0.3), *dtypes)
        text.qkv[70, 1, 3] = torch.nan
        assert torch.equal(text.run(0, 200).isnan().flatten(1).any(1), torch.arange(200) >= 70)


@pytest.mark.parametrize(("dtype", "cache_dtype"), DTYPES, ids=str)
def test_the_gradient_of_a_draft_token(dtype, cache_dtype):
    torch.manual_seed(0)
    text = Text(None, 41, 2, 2, 24, AttentionParams(0.3), dtype, cache_dtype)
    text.run(0, 40)
    draft, grad = text.qkv[40:].double().requires_grad_(), torch.randn(1, 4, 24)
    q, *new = draft.split(text.heads, 1)
    text.expected(q, *(torch.cat([old[:40], x]) for old, x in zip(text.stored(), new, strict=True))).backward(grad)
    attention = in_c.NativeAttention(text.metadata(torch.tensor([40]), 1, None, 1))
    grads = attention.backward(grad, text.qkv[40:].split(text.heads, 1), text.cache, text.params, None)
    torch.testing.assert_close(grads.double(), draft.grad, rtol=0, atol=1e-5)
