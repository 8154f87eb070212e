"""The gated delta rule in torch operations, in the chunked form. Autograd can differentiate it if there is no cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_kernels.gated_delta import L2_EPS, GatedDeltaParams, RecurrentCache, RecurrentMetadata, state_size
from tiltlm_kernels.transfer import upload

CHUNK_SIZE = 64  # tokens


def gated_delta(
    x: Tensor, params: GatedDeltaParams, cache: RecurrentCache | None, metadata: RecurrentMetadata
) -> Tensor:
    out = x.new_empty(len(x), params.num_v_heads * params.v_dim)
    if count := metadata.num_decodes:
        assert cache
        states, indices = cache.states[:, : state_size(params)], cache.indices[metadata.rows[:count]]
        previous = torch.where(metadata.positions[:count, None, None] > 0, states[indices], 0)
        lengths = torch.ones_like(metadata.rows[:count])
        out[:count, None], updated = _run_chunk(x[:count, None], lengths, previous, params)
        if metadata.updates_state:
            states[indices] = updated
    for segments in metadata.segments:
        _run_segments(x, params, cache, segments, out)
    return out


def _run_segments(
    x: Tensor, params: GatedDeltaParams, cache: RecurrentCache | None, segments: Tensor, out: Tensor
) -> None:
    """Runs the segments side by side, a chunk at a time. They are sorted, so the unfinished ones come first."""
    table, size = segments.cpu(), state_size(params)
    table = table[table[:, 1].argsort(descending=True, stable=True)]
    firsts, lengths, sources, targets = table.T
    states = x.new_zeros(len(table), params.num_v_heads, size, dtype=torch.float32)
    if cache:
        states[sources >= 0] = cache.states[cache.indices[sources[sources >= 0]], :size]
    longest = max(lengths.tolist(), default=0)
    for start in range(0, longest, CHUNK_SIZE):
        offsets, count = torch.arange(start, min(start + CHUNK_SIZE, longest)), int((lengths > start).sum())
        valid = offsets < lengths[:count, None]
        tokens = firsts[:count, None] + offsets * valid  # padding repeats the segment's own first token
        chunk, updated = _run_chunk(x[tokens], upload(valid.sum(1), x.device), states[:count], params)
        out[tokens[valid]], states = chunk[valid], torch.cat([updated, states[count:]])
    if cache:
        cache.states[cache.indices[targets[targets >= 0]], :size] = states[targets >= 0]


def _run_chunk(x: Tensor, lengths: Tensor, states: Tensor, params: GatedDeltaParams) -> tuple[Tensor, Tensor]:
    """Runs x [n, C, columns], padded after `lengths`, from states [n, Hv, size]. Returns outputs and new states."""
    heads, k_dim, v_dim, width = params.num_v_heads, params.k_dim, params.v_dim, len(params.conv_weight)
    widths = [params.conv_weight.shape[1], heads * v_dim, heads, heads]
    qkv, z, b, a = x[..., : sum(widths)].float().split(widths, -1)
    size, steps = x.shape[1], torch.arange(x.shape[1] + width - 1, device=x.device)

    history = states[..., k_dim * v_dim :].unflatten(2, (width - 1, 2 * k_dim + v_dim))
    inputs = torch.cat([history, _by_value_head(qkv, params)], 2)  # [n, Hv, W - 1 + C, 2 Dk + Dv]
    weight = _by_value_head(params.conv_weight[None], params)
    convolved = torch.stack([inputs[:, :, tap : tap + size] * weight[:, :, tap, None] for tap in range(width)]).sum(0)
    q, k, v = F.silu(convolved).split([k_dim, k_dim, v_dim], -1)
    q, k = (y * (y.square().sum(-1, keepdim=True) + L2_EPS).rsqrt() for y in (q, k))
    history = inputs.take_along_dim((lengths[:, None] + steps[: width - 1])[:, None, :, None], 2)

    valid = (steps[:size] < lengths[:, None])[..., None]  # padding neither decays the state nor writes to it
    g, beta = (-params.A_log.exp() * F.softplus(a + params.dt_bias) * valid).mT, (b.sigmoid() * valid).mT
    state = states[..., : k_dim * v_dim].unflatten(2, (k_dim, v_dim))
    out, state = _delta_rule(q * k_dim**-0.5, k, v, g[..., None], beta[..., None], state)

    out = out * (out.square().mean(-1, keepdim=True) + params.eps).rsqrt() * params.norm_weight
    out = out.transpose(1, 2).flatten(2) * F.silu(z)
    return out.to(x.dtype), torch.cat([state.flatten(2), history.flatten(2)], 2)


def _by_value_head(qkv: Tensor, params: GatedDeltaParams) -> Tensor:
    """Turns [n, C, channels] into each value head's q, k and v: [n, Hv, C, 2 Dk + Dv]."""
    k_heads, heads, k_width = params.num_k_heads, params.num_v_heads, params.num_k_heads * params.k_dim
    q, k, v = qkv.split([k_width, k_width, heads * params.v_dim], -1)
    q, k = (y.unflatten(2, (k_heads, -1)).repeat_interleave(heads // k_heads, 2) for y in (q, k))
    return torch.cat([q, k, v.unflatten(2, (heads, -1))], 3).transpose(1, 2)


def _delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """One chunk's outputs [..., C, Dv] and its final state. The log decays g, and beta, are [..., C, 1]."""
    # decay[i, j] is from token j to token i. It sums just those g, since a difference of two long sums loses digits.
    decay = g.expand(*g.shape[:-1], g.shape[-2]).tril(-1).cumsum(-2).exp().tril()
    from_start = g.cumsum(-2).exp()
    system, errors = beta * (k @ k.mT) * decay, beta * (v - from_start * (k @ state))
    deltas = torch.linalg.solve_triangular(system, errors, upper=False, unitriangular=True)
    out = from_start * (q @ state) + ((q @ k.mT) * decay) @ deltas
    return out, from_start[..., -1:, :] * state + (k.mT * decay[..., -1:, :]) @ deltas
