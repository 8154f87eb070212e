"""Paged attention on every backend, forward and backward, and PPLM's cache update, against float64 autograd."""

import numpy as np
import pytest
import torch

import tiny
from tiltlm_kernels.attention import BLOCK_SIZE, AttentionMetadata, AttentionParams, CacheUpdate, LayerCache
from tiltlm_kernels.backends import load_backend

SCALE, WINDOWS_WITH_SINKS = 0.3, (20, 70)
shapes = pytest.mark.parametrize(
    ("group", "kv_heads", "dim", "window", "softcap", "dtype"),
    [
        (1, 2, 8, None, 0, torch.float32),
        (3, 2, 24, 20, 1.5, torch.float32),
        (17, 1, 16, 1, 0, torch.float32),
        (2, 1, 64, None, 0, torch.bfloat16),
        (4, 1, 128, 70, 0, torch.float16),
        pytest.param(2, 1, 160, 40, 0, torch.float32, marks=pytest.mark.slow),  # the backward pass slices it
    ],
    ids=str,
)


class Case:
    """Sequences with `starts` cached tokens in shuffled blocks, and `counts` new tokens each.

    Blocks outside a sequence's sliding window hold NaN, as they may once they have been freed.
    """

    def __init__(self, target, group, kv_heads, dim, window, softcap, dtype, starts, counts, cache_dtype=None):
        torch.manual_seed(sum(starts))
        self.target, self.dtype, self.params = target, dtype, AttentionParams(SCALE, window, softcap)
        if window in WINDOWS_WITH_SINKS:
            self.params = self.params._replace(sinks=target.move(2 * torch.randn(group * kv_heads)))
        self.ops = load_backend(target.backend, torch.device(target.device), "attention")
        self.starts, self.counts, self.group = np.array(starts), np.array(counts), group
        self.heads = [group * kv_heads, kv_heads, kv_heads]
        self.qkv = torch.randn(sum(counts), sum(self.heads), dim).to(dtype)
        self.rows = np.arange(len(starts)).repeat(counts)
        self.offsets = np.concatenate([np.arange(count) for count in counts])
        self.block_size = size = BLOCK_SIZE * dtype.itemsize // (cache_dtype or dtype).itemsize
        width = (max(starts) + max(counts)) // size + 1
        self.tables = torch.randperm(len(starts) * width).view(-1, width)
        self.dense = torch.randn(2, len(starts), kv_heads, width * size, dim).to(cache_dtype or dtype)
        positions, starts = torch.arange(width * size), torch.tensor(starts)[:, None]
        unread = positions // size < (starts + 1 - (window or 10**6)).clamp(max=starts - 1) // size
        if target.backend == "triton":  # whose blocks are never zeroed
            unread |= positions >= starts
        paged = self.dense.masked_fill(unread[:, None, :, None], torch.nan).unflatten(3, (-1, size))
        keys, values = paged.transpose(2, 3).flatten(1, 2)[:, self.tables.flatten().argsort()]
        memory = target.move(torch.stack([keys.mT.flatten(2), values.flatten(2), values.flatten(2) * torch.nan], 1))
        self.cache = LayerCache(memory[:, 0].unflatten(2, (dim, size)), memory[:, 1].unflatten(2, (size, dim)))

    def attention(self, positions, num_decodes, draft_len=None):
        self.positions = positions = torch.from_numpy(positions)
        rows, size, tiles = torch.from_numpy(self.rows), self.block_size, None
        if num_decodes < len(rows):
            tiles = torch.from_numpy(
                self.ops.query_tiles(self.counts[num_decodes:], num_decodes, self.group, self.qkv.shape[2], self.dtype)
            )
        slot_mapping = self.tables[rows, positions // size] * size + positions % size
        tensors = map(self.target.move, (self.tables, rows, positions, slot_mapping))
        return self.ops.PagedAttention(AttentionMetadata(*tensors, num_decodes, self.target.move(tiles), draft_len))

    def inputs(self):
        return *self.target.move(self.qkv).split(self.heads, 1), self.cache, self.params

    def read_cache(self):
        """Returns the cache's keys and values in the shape of `dense`."""
        blocks = torch.stack([self.cache.keys.mT, self.cache.values]).cpu()
        return blocks[:, self.tables].transpose(2, 3).flatten(3, 4)

    def expected(self, qkv, dense, parallel=False):
        """Computes attention one token at a time. With `parallel`, a token sees no other new token of its sequence."""
        (q, k, v), (scale, window, softcap, sinks), outs = qkv.split(self.heads, 1), self.params, []
        for token, (row, offset) in enumerate(zip(self.rows, self.offsets, strict=True)):
            new = slice(token if parallel else token - offset, token + 1)
            keys, values = (
                torch.cat([old[row, :, : self.starts[row]], x[new].transpose(0, 1)], 1)[:, -(window or 10**6) :]
                for old, x in zip(dense, (k, v), strict=True)
            )
            scores = q[token].unflatten(0, (len(keys), -1)) @ keys.mT * scale
            scores = softcap * (scores / softcap).tanh() if softcap else scores
            sink = torch.full_like(scores[..., :1], -torch.inf) if sinks is None else sinks.cpu().view(len(keys), -1, 1)
            outs.append((torch.cat([scores, sink], 2).softmax(2)[..., :-1] @ values).flatten(0, 1))
        return torch.stack(outs)

    def assert_close(self, got, expected, times=1):
        atol = times * (2e-5 + 4 * torch.finfo(self.dtype).eps) * float(expected.detach().abs().max())
        torch.testing.assert_close(got.cpu().double(), expected.detach(), rtol=0, atol=atol)

    def assert_vjp(self, attention, update=None):
        """Checks the output and dq, dk and dv against autograd, and returns the cache's expected gradient."""
        qkv, dense = self.qkv.double().requires_grad_(), self.dense.double().requires_grad_()
        expected, (out, backward) = self.expected(qkv, dense), attention.vjp(*self.inputs(), update)
        grad = torch.randn(expected.shape).to(self.dtype)
        expected.backward(grad.double())
        self.assert_close(out, expected)
        flat_grad = grad.flatten(1) if self.target.backend == "triton" else grad.flatten(1).float()
        self.assert_close(backward(self.target.move(flat_grad)), qkv.grad, times=2)
        return dense.grad


@shapes
@pytest.mark.parametrize(
    ("starts", "counts"),
    tiny.slow_except(
        [0, 1], [([0, 15, 16, 150], [1] * 4), ([64, 0, 0, 13, 70], [1, 2, 67, 20, 9]), ([3] * 129, [1] * 129)]
    ),
    ids=["decode", "mixed", "unsplit"],
)
def test_decode_and_prefill_store_their_tokens_and_attend(
    target, group, kv_heads, dim, window, softcap, dtype, starts, counts
):
    case = Case(target, group, kv_heads, dim, window, softcap, dtype, starts, counts)
    attention, stored = case.attention(case.starts[case.rows] + case.offsets, counts.count(1)), case.read_cache()
    _, k, v = case.qkv.split(case.heads, 1)
    stored[:, case.rows, :, case.positions] = torch.stack([k, v], 1)
    if attention.ROPE_WRITES_KV:
        blocks, offsets = case.tables[case.rows, case.positions // BLOCK_SIZE], case.positions % BLOCK_SIZE
        case.cache.keys[blocks, :, :, offsets], case.cache.values[blocks, :, offsets] = target.move(k), target.move(v)
    case.assert_close(
        attention.forward(*case.inputs(), case.cache), case.expected(case.qkv.double(), case.dense.double())
    )
    torch.testing.assert_close(case.read_cache(), stored, rtol=0, atol=0, equal_nan=True)


def test_the_smaller_tile_of_a_card_with_less_shared_memory(triton_target, monkeypatch):
    from triton.runtime.errors import OutOfResources

    from tiltlm_kernels.attention import in_triton

    block_ns, launch = [], in_triton.launch

    def failing_launch(*arguments, **options):
        block_ns.append(options.get("BLOCK_N"))
        if block_ns[-1] == 32:
            raise OutOfResources(2, 1, "shared memory")
        launch(*arguments, **options)

    monkeypatch.setattr(in_triton, "launch", failing_launch)
    test_decode_and_prefill_store_their_tokens_and_attend(
        triton_target, 3, 2, 24, 20, 0, torch.float32, [64, 0, 13], [1, 37, 20]
    )
    assert block_ns == [16, 32, 16, None]  # prefill, decode twice, and the reduction of its splits


def test_a_padding_token_reads_no_block(triton_target):
    case = Case(triton_target, 2, 1, 8, None, 0, torch.float32, [6, 0], [1, 1])
    out = case.attention(np.array([5, -1]), 2).forward(*case.inputs(), None)
    assert out[0].all() and out[0].isfinite().all() and not out[1].any()


@shapes
def test_candidates_see_the_cache_and_themselves(target, group, kv_heads, dim, window, softcap, dtype):
    case = Case(target, group, kv_heads, dim, window, softcap, dtype, [1, 16, 90], [1, 35, 10])
    out = case.attention(case.starts[case.rows], 0, draft_len=1).forward(*case.inputs(), None)
    case.assert_close(out, case.expected(case.qkv.double(), case.dense.double(), parallel=True))


@shapes
def test_runs_of_draft_tokens_and_their_gradients(target, group, kv_heads, dim, window, softcap, dtype):
    case = Case(target, group, kv_heads, dim, window, softcap, dtype, [0, 16, 83], [3] * 3)
    case.assert_vjp(case.attention(case.starts[case.rows] + case.offsets, 9, draft_len=3))


@shapes
def test_whole_texts_and_their_gradients_without_a_cache(torch_target, group, kv_heads, dim, window, softcap, dtype):
    case = Case(torch_target, group, kv_heads, dim, window, softcap, dtype, [0] * 4, [1, 30, 17, 4])
    rows, positions, tiles = case.rows, case.offsets, case.ops.query_tiles(case.counts, 0, group, dim, dtype)
    rows, positions, tiles = (torch_target.move(torch.from_numpy(x)) for x in (rows, positions, tiles))
    case.cache = None
    case.assert_vjp(case.ops.PagedAttention(AttentionMetadata(None, rows, positions, None, 0, tiles)))


def update_case(target, *shape):
    """Returns a case, its rows of `CacheUpdate.settings`, and the previous norms."""
    case = Case(target, *shape, [0, 7, 33, 83], [1] * 4, cache_dtype=torch.float32)
    settings = [[1, 4, 0, 0, 0, 0], [0.5, 1.5, 1, 0, 7, 0], [2, 0, 0, 14, 19, 1], [300, 1, 1, 0, 70, 1]]
    return case, torch.tensor(settings), torch.tensor([1e3, 1e-3, 1e3, 1e3])


@shapes
def test_the_update_steps_the_cache_down_its_masked_gradient(target, group, kv_heads, dim, window, softcap, dtype):
    case, settings, norms = update_case(target, group, kv_heads, dim, window, softcap, dtype)
    update, before = CacheUpdate(target.move(settings), target.move(norms.clone())), case.read_cache()
    grad = case.assert_vjp(case.attention(case.starts, 4, draft_len=1), update)
    step_size, gamma, keeps_largest, start, length, rises = settings.double().T[:, :, None]
    ranks = torch.arange(1, grad.shape[3] + 1) - start
    grad = grad * torch.where(rises > 0, ranks / length, 1).where((ranks > 0) & (ranks <= length), 0)[:, None, :, None]
    norm = (grad.square().sum((0, 2, 3, 4)).sqrt() + 1e-15).maximum(norms * keeps_largest[:, 0])
    case.assert_close(update.norms.cpu() / norm, torch.ones(4, dtype=torch.float64), times=2)
    moved, expected = (
        (case.read_cache() - before).nan_to_num(),
        -(step_size / norm[:, None] ** gamma)[:, :, None, None] * grad,
    )
    for row in range(4):
        case.assert_close(moved[:, row], expected[:, row], times=4)
        assert expected[:, row].any() == (row > 0 and window != 1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, on an overflow
def test_a_row_with_no_gradient_stays_and_one_with_nan_harms_no_other(target):
    def updated(corrupt):
        case, settings, norms = update_case(target, 2, 2, 8, None, 0, torch.float32)
        grad, before = torch.randn(4, 32), case.read_cache()
        if corrupt:
            grad[1], grad[2], settings[1, 1:3] = 0, torch.nan, torch.tensor([4, 0])
        update = CacheUpdate(target.move(settings), target.move(norms))
        case.attention(case.starts, 4, draft_len=1).vjp(*case.inputs(), update)[1](target.move(grad))
        return (case.read_cache() - before).nan_to_num()

    healthy, corrupted = updated(False), updated(True)
    assert healthy[:, 1].any() and not corrupted[:, 1].any() and torch.equal(corrupted[:, 3], healthy[:, 3])
