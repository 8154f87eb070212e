"""The C bfloat16 matmul, norms, activations and RoPE against float64. Other C kernels share their backends' tests."""

import pytest
import torch
import torch.nn.functional as F

import tiny
from tiltlm_kernels.layers import Norm, QKVLayout, Rope, in_torch
from tiltlm_kernels.matmul import in_c as c_matmul

hypothesis, st = pytest.importorskip("hypothesis"), pytest.importorskip("hypothesis.strategies")
pytestmark = tiny.NEEDS_NATIVE
needs_bf16_matmul = pytest.mark.skipif(
    not c_matmul.supports(torch.ones(32, 2, dtype=torch.bfloat16)), reason="needs bfloat16 in AVX-512"
)
any_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def assert_rounded(got, exact, atol=2e-6):
    torch.testing.assert_close(got.double(), exact, rtol=max(torch.finfo(got.dtype).eps / 2, 1e-5), atol=atol)


@needs_bf16_matmul
@hypothesis.settings(max_examples=60, deadline=None, derandomize=True)
@hypothesis.given(st.integers(0, 70), st.sampled_from([2, 6, 64, 9000]), st.integers(1, 5), *[st.booleans()] * 3)
def test_the_bfloat16_matmul_follows_the_formula(rows, inputs, panels, biased, gelu, out_f32):
    torch.manual_seed(rows)
    x, weight = torch.randn(inputs, rows).bfloat16().T, (torch.randn(32 * panels, inputs) / inputs**0.5).bfloat16()
    bias, packed_weight = torch.randn(len(weight)).bfloat16() if biased else None, c_matmul.pack(weight).contiguous()
    exact = F.linear(x.double(), weight.double(), bias.double() if biased else None)
    out = c_matmul.linear(x, packed_weight, bias, gelu, out_f32)
    assert out.dtype == (torch.float32 if out_f32 else torch.bfloat16)
    assert_rounded(out, F.gelu(exact, approximate="tanh") if gelu else exact, atol=5e-5)
    assert torch.equal(c_matmul.linear(x[-1:], packed_weight, bias, gelu, out_f32), out[-1:])
    assert torch.equal(c_matmul.unpack(packed_weight), weight)


@needs_bf16_matmul
def test_shapes_that_do_not_fit_never_reach_the_c():
    assert not any(c_matmul.supports(torch.ones(shape).bfloat16()) for shape in [(48, 32), (32, 33)])
    panels = c_matmul.pack(torch.ones(32, 4).bfloat16()).contiguous()
    for x in (torch.ones(1, 2).bfloat16(), torch.ones(1, 4)):
        with pytest.raises(ValueError, match="bfloat16 of width 4"):
            c_matmul.linear(x, panels, None, False, False)


@any_dtype
@pytest.mark.parametrize("shape", [(0, 8), (1, 7), (5, 3, 24), (40, 300)])
@pytest.mark.parametrize("centred", [False, True])
def test_norms_and_their_gradients(dtype, shape, centred):
    torch.manual_seed(0)
    x, grad = (3 + torch.randn(shape)).to(dtype), torch.randn(shape)
    weight, bias = torch.randn(2, shape[-1]).to(dtype)
    x64 = x.double().requires_grad_()
    if centred:
        exact = F.layer_norm(x64, shape[-1:], weight.double(), bias.double(), 0.01)
    else:
        exact, bias = F.rms_norm(x64, shape[-1:], weight.double(), 0.01), None
    exact.backward(grad.double())
    norm = Norm(weight, bias, 0.01)
    _, normed, backward = in_torch.add_norm_vjp(x, None, norm)
    assert_rounded(normed, exact.detach(), atol=1e-5)
    assert_rounded(backward(grad, None)[0], x64.grad, atol=1e-5)
    assert torch.equal(in_torch.add_norm(x, None, norm)[1], normed)


@any_dtype
def test_activations_from_tiny_inputs_to_huge_ones(dtype):
    torch.manual_seed(0)
    x = (torch.randn(50, 402) * torch.logspace(-6, 4, 50)[:, None]).to(dtype)
    grad, x64 = torch.rand(x.shape), x.double().requires_grad_()
    exact = F.gelu(x64, approximate="tanh")
    exact.backward(grad.double())
    out, backward = in_torch.gelu_vjp(x)
    assert_rounded(out, exact.detach())
    assert_rounded(backward(grad), x64.grad)
    gate, up = x.double().chunk(2, 1)
    assert_rounded(in_torch.gated_activation(x), F.silu(gate) * up)
    assert in_torch.gelu_vjp(torch.full((1, 20), torch.nan, dtype=dtype))[0].isnan().all()


@any_dtype
def test_rope_is_a_complex_multiplication(dtype):
    torch.manual_seed(0)
    qkv, angles = torch.randn(4, 5, 12).to(dtype), torch.randn(4, 1, 6)
    cos, sin = ((1.5 * x).to(dtype).double() for x in (angles.cos(), angles.sin()))
    exact = torch.complex(*qkv[:, :4].double().chunk(2, 2)) * torch.complex(cos, sin)
    q, k, _ = in_torch.apply_rope(qkv, QKVLayout([3, 1, 1], 12, None, Rope(angles, torch.full((6,), 1.5), dtype)), None)
    assert_rounded(torch.cat([q, k], 1), torch.cat([exact.real, exact.imag], 2))
