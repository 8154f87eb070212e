"""Paged decode attention in C and torch, against its formula in float64."""

import pytest
import torch

from tiltlm_kernels.attention import PAGE, Scoring
from tiltlm_kernels.attention.in_torch import paged_attention


def paged_rows(lengths, kv_heads, head_dim, dtype):
    """Random pages in no order, and the rows' table. A row's next position is its length."""
    torch.manual_seed(sum(lengths))
    width = max(lengths) // PAGE + 1
    table = torch.randperm(len(lengths) * width).view(len(lengths), width)
    keys, values = torch.randn(2, table.numel(), kv_heads, PAGE, head_dim).to(dtype)
    return table, keys.mT.contiguous(), values


def attended(unfused, table, lengths, newest, keys, values, window):
    """The output, and the cache afterwards."""
    table, positions, keys, values = (unfused.move(x.clone()) for x in (table, torch.tensor(lengths), keys, values))
    q, k, v = unfused.move(newest).split([newest.shape[1] - 2 * keys.shape[1], keys.shape[1], keys.shape[1]], 1)
    out = paged_attention(table, positions, keys, q.shape[1])(q, k, v, keys, values, Scoring(0.3, window))
    return out.cpu(), keys.cpu(), values.cpu()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "dtype"),
    [
        (2, 2, 8, None, torch.float32),
        (6, 2, 24, None, torch.float32),
        (2, 1, 16, 20, torch.float32),
        (2, 2, 8, 1, torch.float32),
        (2, 1, 64, None, torch.bfloat16),
        (2, 1, 128, 70, torch.float16),
    ],
)
def test_it_stores_the_token_and_follows_the_formula(unfused, heads, kv_heads, head_dim, window, dtype):
    lengths = [0, 15, 16, 64, 65, 150]
    table, keys, values = paged_rows(lengths, kv_heads, head_dim, dtype)
    newest = torch.randn(len(lengths), heads + 2 * kv_heads, head_dim).to(dtype)
    out, new_keys, new_values = attended(unfused, table, lengths, newest, keys, values, window)

    for row, length in enumerate(lengths):
        q, k, v = newest[row].split([heads, kv_heads, kv_heads])
        page = table[row, length // PAGE]
        keys[page, :, :, length % PAGE], values[page, :, length % PAGE] = k, v
        seen = slice(max(length + 1 - (window or length + 1), 0), length + 1)
        own_keys, own_values = (
            x[table[row]].double().transpose(0, 1).flatten(1, 2)[:, seen].repeat_interleave(heads // kv_heads, 0)
            for x in (keys.mT, values)
        )
        expected = (0.3 * q.double()[:, None] @ own_keys.mT).softmax(2) @ own_values
        torch.testing.assert_close(out[row].double(), expected[:, 0], rtol=0, atol=1e-5 + 8 * torch.finfo(dtype).eps)
    assert torch.equal(new_keys, keys) and torch.equal(new_values, values)
