"""The gated delta rule on each backend, against its recurrence in float64 and against transformers' module."""

import functools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import tiny
from tiltlm_kernels.backends import load_backend
from tiltlm_kernels.gated_delta import (
    GatedDeltaParams,
    RecurrentCache,
    RecurrentMetadata,
    in_torch,
    pack_conv_weight,
    state_size,
)
from tiltlm_kernels.matmul.in_c import BEST_ISA, ISAS
from tiltlm_kernels.tape import Tape

ROWS = 5
CPU = SimpleNamespace(backend="torch", device="cpu", move=lambda value: value)
TINY, ODD, REAL = (1, 2, 8, 16, 4), (2, 2, 6, 21, 3), (1, 1, 128, 128, 4)  # Hk, Hv, Dk, Dv, W


def make_params(k_heads, heads, k_dim, v_dim, width):
    torch.manual_seed(0)
    conv_weight = pack_conv_weight(torch.randn(2 * k_heads * k_dim + heads * v_dim, width) / 2)
    log_rates = torch.linspace(-4, 1, heads)  # from a memory of many chunks to one of a token
    return GatedDeltaParams(
        conv_weight, log_rates, torch.randn(heads), torch.randn(v_dim), 1e-3, k_heads, heads, k_dim, v_dim
    )


def make_text(params, length, dtype=torch.float32):
    """Returns a text's projections, with three columns of padding that nothing may read."""
    width = params.conv_weight.shape[1] + params.num_v_heads * (params.v_dim + 2)
    return F.pad(torch.randn(length, width), (0, 3), value=torch.nan).to(dtype)


def formula(x, params):
    """One whole text, a token at a time, in float64."""
    weight, A_log, dt_bias, norm_weight = (y.double() for y in params[:4])
    eps, k_heads, heads, k_dim, v_dim = params[4:]
    qkv, z, b, a, _ = x.double().split([weight.shape[1], heads * v_dim, heads, heads, 3], 1)
    qkv = F.silu(F.conv1d(F.pad(qkv.T, (len(weight) - 1, 0)), weight.T[:, None], groups=weight.shape[1])).T
    q, k, v = qkv.split([k_heads * k_dim, k_heads * k_dim, heads * v_dim], 1)
    q, k = (y.reshape(-1, k_heads, k_dim).repeat_interleave(heads // k_heads, 1) for y in (q, k))
    q, k = (y / (y.square().sum(2, keepdim=True) + 1e-6).sqrt() for y in (q, k))
    state, outputs = torch.zeros(heads, k_dim, v_dim, dtype=torch.float64), []
    for t in range(len(x)):
        state = state * torch.exp(-A_log.exp() * F.softplus(a[t] + dt_bias))[:, None, None]
        delta = b[t].sigmoid()[:, None] * (v[t].view(heads, v_dim) - (k[t, :, None] @ state)[:, 0])
        state = state + k[t, :, :, None] * delta[:, None]
        outputs.append((q[t, :, None] @ state)[:, 0] / k_dim**0.5)
    return F.rms_norm(torch.stack(outputs), [v_dim], norm_weight, eps).flatten(1) * F.silu(z)


def assert_close(got, exact, roundings=1):
    tolerance = max(torch.finfo(got.dtype).eps * roundings, 2e-5)
    torch.testing.assert_close(got.double().cpu(), exact.double(), rtol=tolerance, atol=tolerance)


def whole_texts(*lengths):
    firsts, none = torch.tensor([0, *lengths]).cumsum(0).tolist(), torch.empty(0, dtype=torch.int64)
    return RecurrentMetadata(none, none, 0, [torch.tensor([(firsts[i], n, -1, -1) for i, n in enumerate(lengths)])])


class Layer:
    """A layer on a target, with a cache that starts as NaN and whose heads lie in a shuffled order."""

    def __init__(self, target, params):
        self.move, heads = target.move, params.num_v_heads
        self.gated_delta = load_backend(target.backend, torch.device(target.device), "gated_delta").gated_delta
        self.params = GatedDeltaParams(*map(self.move, params))
        table = self.move(torch.randperm(ROWS * (heads + 1)).view(ROWS, -1))
        states = self.move(torch.full((table.numel(), state_size(params) + 16), torch.nan))
        self.cache = RecurrentCache(states, table[:, 1:])

    def run(self, decodes=(), stages=(), updates_state=True):
        """Takes decodes of (token, row, position), and stages of (tokens, source, target). Returns their outputs."""
        pieces, segments = [token[None] for token, _, _ in decodes], []
        for stage in stages:
            segments.append([])
            for tokens, source, target in stage:
                segments[-1].append((sum(map(len, pieces)), len(tokens), source, target))
                pieces.append(tokens)
        x = torch.cat(pieces)
        rows, positions = (
            torch.tensor([y[i] for y in decodes] + [-7] * (len(x) - len(decodes))).long() for i in (1, 2)
        )
        segments = [self.move(torch.tensor(stage)) for stage in segments]
        metadata = RecurrentMetadata(self.move(rows), self.move(positions), len(decodes), segments, updates_state)
        out = self.gated_delta(self.move(x), self.params, self.cache, metadata)
        assert out.dtype == x.dtype
        return out.cpu().split([len(piece) for piece in pieces])

    def bits(self):
        return self.cache.states.view(torch.int32).cpu().clone()


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (TINY, torch.float32),
        (ODD, torch.bfloat16),
        pytest.param(REAL, torch.float32, marks=pytest.mark.slow),
        pytest.param(ODD, torch.float32, marks=pytest.mark.slow),
        pytest.param((2, 6, 32, 48, 1), torch.float32, marks=pytest.mark.slow),
        pytest.param((1, 2, 128, 128, 4), torch.bfloat16, marks=pytest.mark.slow),
        pytest.param((1, 3, 16, 80, 6), torch.float16, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_prefill_decode_snapshots_and_copies_follow_the_recurrence(target, shape, dtype):
    params = make_params(*shape)
    layer, (a, b, c) = Layer(target, params), (make_text(params, length, dtype) for length in (75, 5, 6))
    exact_a, exact_b, exact_c = (formula(text, params) for text in (a, b, c))
    check = functools.partial(assert_close, roundings=8 if target.backend == "triton" else 1)  # of its dots' operands
    exact_fork = formula(torch.cat([a[:70], c]), params)[70:]

    # Row 3 takes a snapshot of `a` after 70 tokens. The pieces of `b` are shorter than the convolution.
    stages = [[(b[:1], -1, 1), (a[:70], -1, 3)], [(a[70:73], 3, 0), (b[1:3], 1, 1), (c[:2], 3, -1)]]
    expected = [exact_c[:1], exact_b[:1], exact_a[:70], exact_a[70:73], exact_b[1:3], exact_fork[:2]]
    check(torch.cat(layer.run([(c[0], 2, 0)], stages)), torch.cat(expected))

    decodes = [(b[3], 1, 3), (a[73], 0, 73), (c[1], 2, 1)]
    out = layer.run(decodes, [[(c[:0], 3, 4)]])
    check(torch.cat(out), torch.stack([exact_b[3], exact_a[73], exact_c[1]]))

    out = layer.run([(a[74], 0, 74), (b[4], 1, 4)], [[(c[2:], 2, 2), (c, 4, 4)]])
    check(torch.cat(out), torch.cat([exact_a[74:], exact_b[4:], exact_c[2:], exact_fork]))
    written = ~layer.cache.states.isnan()
    assert written[layer.cache.indices, : state_size(params)].all()
    assert written.sum() == layer.cache.indices.numel() * state_size(params)


@pytest.mark.parametrize("shape", [TINY, (1, 1, 32, 32, 4)], ids=str)
def test_candidates_share_a_state_and_leave_it_alone(target, shape):
    params = make_params(*shape)
    layer, text, candidates = Layer(target, params), make_text(params, 5), make_text(params, 3)
    layer.run(stages=[[(text, -1, 2)]])
    before = layer.bits()
    out = layer.run([(token, 2, 5) for token in candidates], updates_state=False)
    assert_close(torch.cat(out), torch.stack([formula(torch.cat([text, y[None]]), params)[-1] for y in candidates]))
    assert torch.equal(layer.bits(), before)


def test_a_padding_token_touches_no_state(triton_target):
    params = make_params(*TINY)
    layer, text = Layer(triton_target, params), make_text(params, 1)
    before = layer.bits()
    assert layer.run([(text[0] * torch.nan, 0, -1)])[0].isfinite().all()
    assert torch.equal(layer.bits(), before)


@pytest.mark.slow
def test_more_segments_than_one_block_of_the_search_for_a_chunk(triton_target):
    params = make_params(1, 1, 8, 8, 4)
    texts = [make_text(params, {2: 33, 126: 2, 129: 34, 130: 1}.get(index, 0)) for index in range(132)]
    out = Layer(triton_target, params).run(stages=[[(text, -1, -1) for text in texts]])
    assert_close(torch.cat(out), torch.cat([formula(text, params) for text in texts if len(text)]))


@tiny.NEEDS_NATIVE
@pytest.mark.parametrize("isa", range(BEST_ISA + 1), ids=ISAS.__getitem__)
@pytest.mark.parametrize("shape", [ODD, (1, 2, 40, 64, 4), REAL], ids=str)
def test_each_instruction_set_follows_the_recurrence_whatever_the_batch(isa, shape):
    params = make_params(*shape)
    layer, text = Layer(CPU, params), make_text(params, 21)
    layer.gated_delta = functools.partial(in_torch.gated_delta, isa=isa)
    with tiny.c_kernels(True):
        [prefill] = layer.run(stages=[[(text[:19], -1, 0)]])
        assert torch.equal(layer.run(stages=[[(text[2:], -1, 2), (text[:19], -1, 1)]])[1], prefill)
        [step] = layer.run([(text[19], 0, 19)])
        assert torch.equal(layer.run([(text[0], 2, 19), (text[19], 1, 19)])[1], step)
        assert_close(torch.cat([prefill, step, *layer.run([(text[20], 0, 20)])]), formula(text, params))


def test_keys_that_repeat_and_decays_of_every_size_stay_accurate(target):
    params = make_params(1, 2, 16, 16, 4)._replace(A_log=torch.tensor([-20.0, 2.7]))
    text = make_text(params, 70)
    text[:, :32], text[:, -7:-5] = text[0, :32].clone(), 9  # one q and k, and beta near 1
    text[:, -4] = torch.tensor([-12.0, -12, -12, 300, -100]).repeat(14)  # the second head forgets all, or nothing
    assert_close(Layer(target, params).run(stages=[[(text, -1, -1)]])[0], formula(text, params))


def test_a_text_of_nan_does_not_reach_its_neighbours(target):
    params = make_params(*TINY)
    text = make_text(params, 5)
    out = Layer(target, params).run(stages=[[(text * torch.nan, -1, 0), (text[:3], -1, 1), (text * torch.nan, -1, 2)]])
    assert_close(out[1], formula(text[:3], params))
    assert out[0].isnan().all()


def test_it_equals_transformers(target):
    modeling = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    sizes = {"num_key_heads": 2, "num_value_heads": 4, "key_head_dim": 8, "value_head_dim": 12}
    config = modeling.Qwen3_5TextConfig(hidden_size=24, rms_norm_eps=0.01, **{f"linear_{k}": sizes[k] for k in sizes})
    torch.manual_seed(0)
    module, hidden = modeling.Qwen3_5GatedDeltaNet(config, 0).requires_grad_(False), torch.randn(12, 24)
    for weight in (module.norm.weight, module.dt_bias, module.A_log):
        weight.normal_()
    weights = pack_conv_weight(module.conv1d.weight), module.A_log, module.dt_bias, module.norm.weight
    layer = Layer(target, GatedDeltaParams(*weights, 0.01, *sizes.values()))
    x = torch.cat([getattr(module, f"in_proj_{name}")(hidden) for name in ("qkv", "z", "b", "a")], 1)
    out = torch.cat([*layer.run(stages=[[(x[:11], -1, 0)]]), *layer.run([(x[11], 0, 11)])])
    assert_close(module.out_proj(out), module(hidden[None])[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_whole_texts_and_their_gradient(torch_target, dtype):
    params, lengths = make_params(*TINY), (3, 70, 1)
    x = make_text(params, sum(lengths), dtype)
    x64 = x.double().requires_grad_()
    exact = torch.cat([formula(text, params) for text in x64.split(lengths)])
    exact.backward(grad := torch.randn(exact.shape))
    with torch.inference_mode():
        params = GatedDeltaParams(*(torch_target.move(y.clone()) for y in params[:4]), *params[4:])
    with torch.no_grad():
        out, backward = in_torch.gated_delta_vjp(torch_target.move(x), params, whole_texts(*lengths))
        assert_close(out, exact.detach())
        torch.testing.assert_close(backward(torch_target.move(grad)).cpu(), x64.grad.float(), rtol=1e-4, atol=1e-4)


def test_a_tape_replays_a_decode_step(torch_target):
    if torch_target.device != "cpu":
        pytest.skip("a tape is for a CPU")
    params = make_params(*TINY)
    cache, text, tape = Layer(torch_target, params).cache, make_text(params, 6), Tape()
    x, metadata = text[:1].clone(), RecurrentMetadata(torch.tensor([0]), torch.tensor([0]), 1, [])
    [out] = tape.record(lambda: [in_torch.gated_delta(x, params, cache, metadata)])
    for position, exact in enumerate(formula(text, params)):
        x[0], metadata.rows[0], metadata.positions[0] = text[position], 3, position
        tape.replay()
        assert_close(out[0], exact)
