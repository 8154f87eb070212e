"""Attention over pages in Triton, and PPLM's way back and step, against their twins in torch."""

import numpy as np
import pytest
import torch

import tiny
from tiltlm_engine.controls.lookahead.passes import CandidateAttention
from tiltlm_engine.controls.pplm.dense import DenseAttention, DenseCache
from tiltlm_engine.kv_cache.pages import PagedCache, Pages
from tiltlm_engine.models.attention import Attention, FusedAttention, Spans, ragged
from tiltlm_kernels.attention import PAGE, Scoring, Tokens, tiles_of
from tiltlm_kernels.pplm import PagedStep

SCALE = 0.3
shapes = pytest.mark.parametrize(
    ("group", "kv_heads", "dim", "window", "dtype"),
    [
        (1, 2, 8, None, torch.float32),
        (3, 2, 24, 20, torch.float32),
        (17, 1, 16, 1, torch.float32),
        (1, 1, 64, None, torch.bfloat16),
        (4, 1, 128, 70, torch.float16),
    ],
    ids=str,
)


class Case:
    """Rows whose pages lie in no order, and random new tokens for them. The twin's cache is float32."""

    def __init__(self, fused, group, kv_heads, dim, dtype, starts, counts):
        torch.manual_seed(sum(starts))
        self.move, self.group, self.dtype, width = fused.move, group, dtype, (max(starts) + max(counts)) // PAGE + 1
        self.spans = Spans(
            torch.randperm(len(starts) * width).view(-1, width).numpy(), np.array(starts), np.array(counts)
        )
        self.cache = PagedCache(self.spans.pages.size, 1, kv_heads, dim, torch.float32, torch.device("cpu"))
        for part in (self.cache.keys, self.cache.values):
            part.copy_(torch.randn(part.shape).to(dtype))
        self.qkv, self.heads = (
            torch.randn(sum(counts), (group + 2) * kv_heads, dim).to(dtype),
            [group * kv_heads, kv_heads, kv_heads],
        )
        self.rows, self.steps = ragged(self.spans.counts)

    def twin_inputs(self, window=None):
        return 0, *self.qkv.float().split(self.heads, 1), Scoring(SCALE, window)

    def inputs(self, window=None):
        return 0, *self.move(self.qkv).split(self.heads, 1), Scoring(SCALE, window)

    def pages(self, lengths, dtype, size=PAGE):
        """The cache in pages of this size, with NaN past each row's length. Also their table."""
        table = torch.from_numpy(self.spans.pages)
        parts = torch.stack(self.cache.read(0, table))  # [2, R, kv heads, positions, D]
        parts = parts.where(
            (torch.arange(parts.shape[3]) < torch.as_tensor(lengths)[:, None])[:, None, :, None], torch.nan
        )
        table = torch.randperm(table.numel() * PAGE // size).view(len(table), -1)
        paged = (
            parts.unflatten(3, (-1, size)).transpose(2, 3).flatten(1, 2)[:, None, table.flatten().argsort()].to(dtype)
        )
        return Pages(self.move(paged[0].mT.contiguous()), self.move(paged[1].contiguous())), table

    def tokens(self, table, positions, singles, tried=None):
        tiles = (
            tiles_of(self.spans.counts[singles:], singles, self.group, self.dtype) if singles < len(self.rows) else None
        )
        rows, positions, tiles = (
            x if x is None else self.move(torch.from_numpy(x)) for x in (self.rows, positions, tiles)
        )
        return Tokens(self.move(table), rows, positions, singles, tiles, tried)

    def assert_close(self, got, right, times=1):
        slack = times * (2e-5 + 4 * torch.finfo(self.dtype).eps) * float(right.abs().max())
        torch.testing.assert_close(got.cpu().float(), right, rtol=0, atol=slack)


@shapes
@pytest.mark.parametrize(
    ("starts", "counts"),
    tiny.slow_but(
        [0, 1], [([0, 15, 16, 150], [1] * 4), ([64, 0, 0, 13, 70], [1, 2, 67, 20, 9]), ([3] * 129, [1] * 129)]
    ),
    ids=["split", "prefill", "unsplit"],
)
def test_decoding_and_prefill(fused, group, kv_heads, dim, window, dtype, starts, counts):
    case = Case(fused, group, kv_heads, dim, dtype, starts, counts)
    twin = Attention(case.cache, case.spans, group * kv_heads, {window})
    right = twin(*case.twin_inputs(window))  # which also stores the tokens
    pages, table = case.pages(case.spans.starts + case.spans.counts, dtype)
    tokens = case.tokens(table, twin.positions.numpy(), counts.count(1))
    case.assert_close(FusedAttention(pages, tokens)(*case.inputs(window)), right)


def test_the_smaller_tile_of_a_card_with_less_shared_memory(fused, monkeypatch):
    from triton.runtime.errors import OutOfResources

    from tiltlm_kernels.attention import in_triton

    tried, launch = [], in_triton.launch

    def refusing(*arguments, **options):
        tried.append(options.get("COLUMNS"))
        if tried[-1] == 32:
            raise OutOfResources(2, 1, "shared memory")
        launch(*arguments, **options)

    monkeypatch.setattr(in_triton, "launch", refusing)
    test_decoding_and_prefill(fused, 3, 2, 24, 20, torch.float32, [64, 0, 13], [1, 37, 20])
    assert tried == [32, 16, 32, 16, None]  # prefill, decoding, and the join of its splits


def test_a_token_that_pads_a_batch_reads_no_page(fused):
    case = Case(fused, 2, 1, 8, torch.float32, [5, 5], [1, 1])
    pages, table = case.pages([6, 0], torch.float32)
    out = FusedAttention(pages, case.tokens(table, np.array([5, -1]), 2))(*case.inputs())
    assert out[0].all() and out[0].isfinite().all() and not out[1].any()


@shapes
def test_candidates(fused, group, kv_heads, dim, window, dtype):
    case = Case(fused, group, kv_heads, dim, dtype, [1, 16, 90], [1, 35, 10])
    twin = CandidateAttention(case.cache, case.spans, {window})
    pages, table = case.pages(case.spans.starts, dtype)
    tokens = case.tokens(table, twin.positions.numpy(), 0, tried=1)
    case.assert_close(FusedAttention(pages, tokens)(*case.inputs(window)), twin(*case.twin_inputs(window)))


def working(case, tried, window, step=None):
    """The twin's attention, and its caches."""
    entries = torch.stack(case.cache.read(0, torch.from_numpy(case.spans.pages)))[None]
    entries = torch.cat([entries, entries[..., :tried, :]], 4)
    return DenseAttention([DenseCache(entries, torch.from_numpy(case.spans.starts), tried, {window}, step)]), entries[0]


def assert_same_both_ways(case, attention, twin, window):
    (out, back), (right, right_back) = (
        attention.traced(*case.inputs(window)),
        twin.traced(*case.twin_inputs(window)),
    )
    grad = torch.randn(right.shape).to(case.dtype)
    case.assert_close(out, right)
    case.assert_close(back(case.move(grad)), right_back(grad.float()), times=2)


@shapes
def test_soft_tokens_and_their_gradients(fused, group, kv_heads, dim, window, dtype):
    case = Case(fused, group, kv_heads, dim, dtype, [0, 16, 83], [3] * 3)
    twin, (pages, table) = working(case, 3, window)[0], case.pages(case.spans.starts, dtype)
    assert_same_both_ways(case, FusedAttention(pages, case.tokens(table, twin.positions.numpy(), 9, 3)), twin, window)


@shapes
def test_the_step_on_steered_pages(fused, group, kv_heads, dim, window, dtype):
    case = Case(fused, group, kv_heads, dim, dtype, [0, 7, 33, 83], [1] * 4)
    settings = [[1, 4, 0, 0, 0, 0], [0.5, 1.5, 1, 0, 7, 0], [2, 0, 0, 14, 19, 1], [300, 1, 1, 0, 70, 1]]
    settings, norms = np.array(settings, np.float32), torch.tensor([[1e3], [1e-3], [1e3], [1e3]])
    pages, table = case.pages(case.spans.starts, torch.float32, 4 * dtype.itemsize)
    step = PagedStep(case.move(torch.tensor(settings)), case.move(norms.T.clone()))
    twin, entries = working(case, 1, window, (settings, norms))
    before, tokens = entries.clone(), case.tokens(table, case.spans.starts, 4, 1)
    assert_same_both_ways(case, FusedAttention(pages, tokens, step=step), twin, window)

    case.assert_close(step.norms[0] / case.move(norms[:, 0]), torch.ones(4), times=2)
    moved = torch.stack([pages.keys[0].mT, pages.values[0]]).cpu()[:, table].transpose(2, 3).flatten(3, 4)
    for row, length in enumerate(case.spans.starts[1:], 1):
        got, right, old = (x[:, row, :, :length] for x in (moved, entries, before))
        case.assert_close(got - old, right - old, times=4)
        assert window == 1 or (right != old).any()
