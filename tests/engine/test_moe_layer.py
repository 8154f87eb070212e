"""The mixture-of-experts layer and its backward pass, against transformers' blocks under autograd."""

import functools

import pytest
import torch
import transformers
from transformers.models.gemma4 import modeling_gemma4
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.mixtral import modeling_mixtral
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe
from transformers.models.qwen3_moe import modeling_qwen3_moe

import tiny
from tiltlm_engine.models.layers.linear import Linear
from tiltlm_engine.models.layers.mlp import MLP
from tiltlm_engine.models.layers.moe import Experts, MoE
from tiltlm_engine.models.loader.weights import WeightLoader
from tiltlm_kernels.moe import Activation
from tiltlm_kernels.recorders import TapeRecorder

H, I, E, K = 40, 24, 5, 2  # noqa: E741
SIZES = {"hidden_size": H, "num_experts_per_tok": K, "experts_implementation": "eager"}
QWEN = SIZES | {"moe_intermediate_size": I, "num_experts": E}
BLOCKS = {
    "mixtral": lambda: modeling_mixtral.MixtralSparseMoeBlock(
        transformers.MixtralConfig(**SIZES, intermediate_size=I, num_local_experts=E)
    ),
    "qwen3_moe": lambda: modeling_qwen3_moe.Qwen3MoeSparseMoeBlock(
        transformers.Qwen3MoeConfig(**QWEN, norm_topk_prob=False)
    ),
    "qwen3_5_moe": lambda: modeling_qwen3_5_moe.Qwen3_5MoeSparseMoeBlock(
        transformers.Qwen3_5MoeTextConfig(**QWEN, shared_expert_intermediate_size=16)
    ),
    "gpt_oss": lambda: modeling_gpt_oss.GptOssMLP(
        transformers.GptOssConfig(**SIZES, intermediate_size=I, num_local_experts=E, swiglu_limit=1.5)
    ),
}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
each_backend = pytest.mark.parametrize(
    ("backend", "in_c"),
    [
        ("torch", False),
        pytest.param("torch", True, marks=tiny.NEEDS_NATIVE),
        pytest.param("triton", False, marks=tiny.NEEDS_INTERPRETER),
    ],
)


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.requires_grad_(False).parameters():
        parameter.normal_(std=0.25)
    return module


def loader_of(module, backend="torch", bits=None, dtype=torch.float32):
    source = {name: lambda x=x: x for name, x in module.state_dict().items()}
    return WeightLoader(source, torch.device("cpu"), dtype, backend, bits)


def build(family, block, loader):
    """Returns our layer with the weights of transformers' block."""
    gate_up, down, shared = loader.read("experts.gate_up_proj"), loader.read("experts.down_proj"), None
    options = {"activation": Activation(), "renormalise": family != "qwen3_moe"}
    router, router_bias = (loader.tensor("router.weight" if family == "gpt_oss" else "gate.weight")), None
    if family == "gpt_oss":  # whose matrices are transposed, with the gate's and up's outputs interleaved
        order = torch.arange(2 * I).view(I, 2).T.flatten()
        gate_up, down, router_bias = gate_up.mT[:, order], down.mT, loader.bias("router")
        options |= {
            "gate_up_bias": block.experts.gate_up_proj_bias[:, order],
            "down_bias": block.experts.down_proj_bias,
        }
        options["activation"] = Activation(alpha=block.experts.alpha, limit=block.experts.limit)
    if family == "qwen3_5_moe":
        router = torch.cat([router, loader.tensor("shared_expert_gate.weight")])
        up_proj = loader.linear(["shared_expert.gate_proj", "shared_expert.up_proj"])
        shared = MLP(up_proj, loader.linear(["shared_expert.down_proj"]), True, False, loader.ops)
    experts = Experts.load(loader, "experts", lambda: gate_up, lambda: down, E, K, **options)
    grad_dtype = loader.ops.gradient_dtype(loader.dtype)
    return MoE(Linear(router, router_bias, loader.dtype, loader.transpose_cache, grad_dtype), experts, shared)


def by_autograd(block, x, grad):
    x = x.clone().requires_grad_()
    out = block(x[None])
    out = (out[0] if isinstance(out, tuple) else out)[0]
    return out.detach(), torch.autograd.grad(out, x, grad)[0]


@each_backend
@pytest.mark.parametrize("family", BLOCKS)
def test_the_layer_and_its_gradient_equal_transformers(family, backend, in_c):
    block, (x, grad) = randomised(BLOCKS[family]()), torch.randn(2, 11, H)
    expected, expected_grad = by_autograd(block, x, grad)
    with tiny.c_kernels(in_c), torch.inference_mode():
        layer = build(family, block, loader_of(block, backend))
        out, backward = layer.vjp(x)
        torch.testing.assert_close(layer(x), expected, rtol=1e-5, atol=1e-5)
        torch.testing.assert_close(out, expected, rtol=1e-5, atol=1e-5)
        torch.testing.assert_close(backward(grad), expected_grad, rtol=1e-4, atol=2e-5)
        assert layer(x[:0]).shape == (0, H)


@each_backend
def test_scaled_experts_with_gelu_equal_those_of_gemma_4(backend, in_c):
    config = transformers.Gemma4TextConfig(**QWEN, top_k_experts=K, enable_moe_block=True)
    modules = {"router": modeling_gemma4.Gemma4TextRouter(config), "experts": modeling_gemma4.Gemma4TextExperts(config)}
    block = randomised(torch.nn.ModuleDict(modules))
    (x, grad), captured = torch.randn(2, 11, H), []
    block.router.proj.register_forward_hook(lambda module, inputs, out: captured.append(out))
    _, weights, indices = block.router(torch.randn(11, H, requires_grad=True))
    expected = block.experts(x.requires_grad_(), indices, weights)
    expected_grads = torch.autograd.grad(expected, [x, captured[0]], grad)
    with tiny.c_kernels(in_c), torch.no_grad():
        readers = lambda: block.experts.gate_up_proj, lambda: block.experts.down_proj
        options = {"activation": Activation(gelu=True), "expert_scales": block.router.per_expert_scale}
        out, backward = Experts.load(loader_of(block, backend), "experts", *readers, E, K, **options).vjp(
            x, captured[0]
        )
        torch.testing.assert_close((out, *backward(grad)), (expected, *expected_grads), rtol=1e-4, atol=1e-5)


@each_backend
@pytest.mark.parametrize(
    ("bits", "dtype", "max_error"),
    [
        slow(8, torch.float32, 0.02),
        (4, torch.float32, 0.25),
        slow(None, torch.bfloat16, 0.03),
        (8, torch.float16, 0.02),
    ],
    ids=str,
)
def test_fewer_bits_stay_near_transformers(bits, dtype, max_error, backend, in_c):
    block, (x, grad) = randomised(BLOCKS["qwen3_5_moe"]()), torch.randn(2, 6, H)
    grad *= 1e-8  # which float16 cannot hold
    with tiny.c_kernels(in_c), torch.inference_mode():
        layer = build("qwen3_5_moe", block, loader_of(block, backend, bits, dtype))
        out, backward = layer.vjp(x.to(dtype))
        found = out, backward(grad.to(layer.experts.grad_dtype))
    for ours, theirs in zip(found, by_autograd(block, x, grad), strict=True):
        assert (ours - theirs).norm() < max_error * theirs.norm()


@each_backend
@pytest.mark.parametrize(
    ("bits", "dtype"), [(8, torch.float32), slow(None, torch.float32), slow(None, torch.bfloat16)], ids=str
)
def test_a_replay_follows_new_inputs_to_other_experts(bits, dtype, backend, in_c):
    block, (x, new_x, grad) = randomised(BLOCKS["qwen3_5_moe"]()), torch.randn(3, 4, H).to(dtype)
    with tiny.c_kernels(in_c), torch.inference_mode():
        layer = build("qwen3_5_moe", block, loader_of(block, backend, bits, dtype))
        grad = grad.to(layer.experts.grad_dtype)

        def work():
            out, backward = layer.vjp(x)
            return [out, backward(grad)]

        work()
        assert not torch.equal(*(layer.router(rows)[:, :E].topk(K).indices for rows in (x, new_x)))
        recorder = pytest.importorskip("replay").ReplayRecorder() if backend == "triton" else TapeRecorder()
        replay, results = recorder.record(work, "")
        x.copy_(new_x)
        replay()
        torch.testing.assert_close(results, work(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # from Triton's interpreter
@each_backend
@pytest.mark.parametrize("bits", [None, slow(4)])
def test_a_row_depends_on_no_other_even_one_of_nan(bits, backend, in_c):
    block, x, logits = randomised(BLOCKS["gpt_oss"]()), torch.randn(9, H), torch.randn(9, E)
    with tiny.c_kernels(in_c), torch.inference_mode():
        experts = build("gpt_oss", block, loader_of(block, backend, bits)).experts
        clean = experts(x, logits)
        x[0, 3] = logits[1, 2] = torch.nan
        out, alone = experts(x, logits), experts(x[-1:], logits[-1:])
    assert out[:2].isnan().all()
    tolerance = 0 if in_c else 1e-5  # elsewhere the order of a sum may depend on the batch's size
    torch.testing.assert_close((out[2:], alone), (clean[2:], clean[-1:]), rtol=tolerance, atol=tolerance)
