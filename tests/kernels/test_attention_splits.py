"""Triton's attention over long rows: its splits, its padding and each card's tiles, against a formula in float64."""

from collections import Counter

import numpy as np
import pytest
import torch

import tiny
from tiltlm_kernels.attention import BLOCK_SIZE, AttentionMetadata, AttentionParams, LayerCache
from tiltlm_kernels.backends import GpuLimits, flatten_ranges

pytest.importorskip("triton")
from triton.runtime import interpreter

from meta_gpu import MetaGpu
from tiltlm_kernels.attention import in_triton, triton_splits

PARAMS = AttentionParams(0.3)


class Batch:
    """Rows of `starts` cached tokens and `counts` new ones. All share one text's blocks, so long ones cost little."""

    def __init__(self, starts, counts, group=2, kv_heads=1, dim=16, dtype=torch.float32, device="cpu"):
        self.counts, self.group, self.heads, self.device = np.array(counts), group, group * kv_heads, device
        self.rows, offsets = flatten_ranges(self.counts)
        self.starts = np.array(starts)[self.rows]
        self.positions = self.starts + offsets
        torch.manual_seed(0)
        blocks = self.positions.max() // BLOCK_SIZE + 1
        self.text, self.table = torch.randn(2, kv_heads, blocks * BLOCK_SIZE, dim).to(dtype), torch.randperm(blocks)
        keys, values = self.text.unflatten(2, (-1, BLOCK_SIZE)).transpose(1, 2)[:, self.table.argsort()]
        self.cache = LayerCache(keys.mT.contiguous().to(device), values.contiguous().to(device))
        self.qkv = torch.randn(len(self.rows), (group + 2) * kv_heads, dim).to(dtype)

    def run(self, num_decodes=0, params=PARAMS, padding=0, drafts=False):
        """Attends the batch, with `padding` more tokens and tiles, and returns the output of its own tokens."""
        tiles, kv_heads, (size, _, dim) = None, self.heads // self.group, self.qkv.shape
        if num_decodes < size:
            tiles = in_triton.query_tiles(self.counts[num_decodes:], num_decodes, self.group, dim, self.qkv.dtype)
            tiles = torch.from_numpy(np.pad(tiles, ((0, padding), (0, 0)))).to(self.device)
        positions = np.pad(self.starts if drafts else self.positions, (0, padding), constant_values=-1)
        positions, table = torch.from_numpy(positions).to(self.device), self.table[None].to(self.device)
        layout = num_decodes + padding * (tiles is None), tiles, 1 if drafts else None
        attention = in_triton.PagedAttention(AttentionMetadata(table, 0 * positions, positions, None, *layout))
        qkv = torch.nn.functional.pad(self.qkv, (0, 0, 0, 0, 0, padding), value=torch.nan if tiles is not None else 0)
        q, k, v = qkv.to(self.device).split([self.heads, kv_heads, kv_heads], 1)
        params = params._replace(sinks=None if params.sinks is None else params.sinks.to(self.device))
        return attention.forward(q, k, v, self.cache, params, None)[:size]

    def check(self, out, params=PARAMS, drafts=False):
        scale, window, softcap, sinks = params
        for token, qkv in enumerate(self.qkv.double()):
            q, own = qkv[: self.heads], qkv[self.heads :].unflatten(0, (2, -1))[:, :, None]
            text = self.text[:, :, : self.starts[token] if drafts else self.positions[token] + 1].double()
            keys, values = (torch.cat([text, own], 2) if drafts else text)[:, :, -(window or 10**6) :]
            scores = q.unflatten(0, (len(keys), -1)) @ keys.mT * scale
            scores = softcap * (scores / softcap).tanh() if softcap else scores
            sink = torch.full_like(scores[..., :1], -torch.inf) if sinks is None else sinks.view(len(keys), -1, 1)
            expected = (torch.cat([scores, sink], 2).softmax(2)[..., :-1] @ values).flatten(0, 1)
            atol = (2e-5 + 4 * torch.finfo(out.dtype).eps) * float(expected.abs().max())
            torch.testing.assert_close(out[token].cpu().double(), expected, rtol=0, atol=atol)


@pytest.fixture(params=[pytest.param("interpreter", marks=tiny.NEEDS_INTERPRETER)])
def keys_read(monkeypatch):
    """Returns a function that runs a batch in the interpreter, and counts the keys that each program loads."""

    def count(batch, *args, **options):
        builder, keys, counts = interpreter.interpreter_builder, batch.cache.keys, Counter()
        load = builder.create_masked_load

        def counted_load(pointers, mask, *args, **options):
            if pointers.data.ndim == 2:
                inside = (pointers.data >= keys.data_ptr()) & (pointers.data < keys.data_ptr() + keys.nbytes)
                counts[builder.grid_dim, builder.grid_idx] += int((inside & mask.data).sum()) // keys.shape[2]
            return load(pointers, mask, *args, **options)

        with monkeypatch.context() as patch:
            patch.setattr(builder, "create_masked_load", counted_load)
            batch.check(batch.run(*args, **options))
        return +counts

    return count


@pytest.fixture
def short_splits(monkeypatch):
    """Scales the splits down, so that rows of a hundred tokens have several, and each worker takes more than one."""
    monkeypatch.setattr(in_triton, "DECODE_SPLITS", triton_splits.Splits(24, 5))
    monkeypatch.setattr(in_triton, "prefill_splits", lambda *args: triton_splits.Splits(24, 5))
    monkeypatch.setattr(in_triton, "DECODE_WORKERS", 3)
    monkeypatch.setattr(in_triton, "PREFILL_WORKERS", 1)


@pytest.mark.parametrize(
    ("length", "rows", "count", "limit"),
    [
        (4000, 17, 1, 512),
        (4000, 3, 9, 512),
        pytest.param(32_000, 255, 1, 1024, marks=pytest.mark.slow),
        pytest.param(32_000, 8, 9, 1024, marks=pytest.mark.slow),
    ],
)
def test_no_program_reads_much_of_one_long_row_among_short_ones(keys_read, length, rows, count, limit):
    batch = Batch([20] * rows + [length - count], [count] * (rows + 1), dtype=torch.bfloat16)
    counts = keys_read(batch, rows + 1 if count == 1 else 0)
    assert max(counts.values()) <= limit and counts.total() == length + 32 * rows  # whole blocks, each of them once


@pytest.mark.parametrize("count", [1, 2], ids=["decodes", "tiles"])
def test_a_short_row_is_one_programs_work_and_padding_reads_nothing(keys_read, count):
    counts = keys_read(Batch([512 - count, 3], [count] * 2, dtype=torch.bfloat16), 2 * (count == 1), padding=2)
    assert sorted(counts.values()) == [16, 512]


@pytest.mark.usefixtures("short_splits")
def test_padding_tiles_add_no_programs(keys_read):
    batch = Batch([3], [5], group=1, dtype=torch.float16)
    grids = [{grid for grid, _ in keys_read(batch, padding=padding)} for padding in (3, 9)]
    assert grids[0] == grids[1]


@pytest.mark.usefixtures("short_splits")
@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(x, marks=pytest.mark.slow) for x in range(3, 12))])
def test_split_decodes_tiles_and_candidates_equal_the_formula(triton_target, monkeypatch, seed):
    rng, drafts = np.random.default_rng(seed), seed % 3 == 2
    gpu = [GpuLimits(86, 99 << 10), GpuLimits(90, 227 << 10)][seed % 2]
    if triton_target.interpreted:
        monkeypatch.setattr(in_triton, "gpu_limits", lambda device: gpu)
    counts = [1, 1, rng.integers(2, 10), 1, rng.integers(22, 50)]
    shape = rng.choice([3, 5]).item(), 1 + (seed % 3 == 1), 24, torch.float32 if seed % 4 == 3 else torch.float16
    batch = Batch([*rng.integers(0, 300, 4), 70], counts, *shape, device=triton_target.device)
    sinks = 3 * torch.randn(batch.heads) if seed else None
    params = AttentionParams(0.3, [None, 70][seed % 2], 1.5 * (seed % 2), sinks)
    batch.check(batch.run(0 if drafts else 2, params, padding=2, drafts=drafts), params, drafts)


@pytest.mark.usefixtures("short_splits")
def test_workers_find_long_rows_past_the_first_tiles_that_they_examine(triton_target, monkeypatch):
    if triton_target.interpreted:  # where 256 rows would take seconds
        monkeypatch.setattr(triton_splits, "SCAN_BLOCK", type(triton_splits.SCAN_BLOCK)(4))
    starts = [60, *[1] * triton_splits.SCAN_BLOCK.value, 130, 2, 50]
    batch = Batch(starts, [1] * len(starts), device=triton_target.device)
    batch.check(batch.run(len(starts)))


def test_a_decodes_output_is_the_same_to_the_bit_in_any_batch(triton_target):
    outputs = []
    for starts in ([1100], [1100, 5, 600, *[3] * 6]):
        batch = Batch(starts, [1] * len(starts), device=triton_target.device)
        batch.qkv[0] = torch.linspace(-2, 2, batch.qkv[0].numel()).view_as(batch.qkv[0])
        outputs.append(batch.run(len(starts), padding=len(starts) - 1)[0])
    assert torch.equal(*outputs)


@pytest.mark.cuda
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_long_rows_at_real_sizes_on_a_gpu(dim):
    starts, counts = [31_999, *range(0, 6000, 20), 20_000, 9000], [1] * 301 + [9, 150]
    batch = Batch(starts, counts, 4, 2, dim, torch.bfloat16, "cuda")
    batch.check(batch.run(301, params := AttentionParams(dim**-0.5), padding=3), params)


@pytest.mark.parametrize(("rows", "count"), [(1, 1), (256, 1), (32, 9), (1, 4096), (3, 4096)])
def test_the_launches_and_their_scratch_memory_are_bounded_whatever_the_lengths(rows, count):
    """The meta device has no positions to read. The shape is Llama-8B's."""
    launches, empty = [], lambda *shape, dtype=torch.bfloat16: torch.empty(shape, dtype=dtype, device="meta")
    tokens, tiles = empty(rows * count, dtype=torch.int64), in_triton.query_tiles(np.full(rows, count), 0, 4, 128, None)
    layout = (rows, None) if count == 1 else (0, empty(*tiles.shape, dtype=torch.int64))
    attention = in_triton.PagedAttention(
        AttentionMetadata(empty(9, 8192, dtype=torch.int64), tokens, tokens, None, *layout)
    )
    qkv, cache = empty(rows * count, 48, 128), LayerCache(empty(9, 8, 128, 16), empty(9, 8, 16, 128))
    with MetaGpu(lambda kernel, grid, *args, **options: launches.append((grid, args, options))).intercept():
        attention.forward(*qkv.split([32, 8, 8], 1), cache, PARAMS, None)
    (programs,), (*_, parts, lse), options = launches[0]
    assert len(launches) <= 2 and programs <= (8 * len(tiles) + 512) * options["PROGRAMS_PER_TILE"]
    assert parts.nbytes + lse.nbytes <= min(rows * count, 256) * 516 << 10
