"""The Triton norms, activations and RoPE against the torch backend, which runs in float32 on the same inputs."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tiltlm_kernels.backends import load_backend
from tiltlm_kernels.layers import KVWrite, Norm, QKVLayout, Rope, SteeringArgs, in_torch

any_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


def assert_matches_torch(triton_target, dtype, run, *inputs):
    """`run` takes a backend, the model's dtype and copies of `inputs`. The torch backend gets them in float32."""
    ops = load_backend("triton", torch.device(triton_target.device), "layers")
    got = run(ops, dtype, *tree_map_only(torch.Tensor, lambda x: triton_target.move(x).clone(), inputs))
    inputs_f32 = tree_map_only(
        torch.Tensor, lambda x: x.to(torch.float32 if x.is_floating_point() else x.dtype, copy=True), inputs
    )
    for actual, expected in zip(tree_leaves(got), tree_leaves(run(in_torch, torch.float32, *inputs_f32)), strict=True):
        tolerance = 4 * torch.finfo(dtype).eps + 1e-5
        torch.testing.assert_close(actual.cpu().float(), expected, rtol=tolerance, atol=tolerance)


def normal(dtype, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@any_dtype
@pytest.mark.parametrize(("rows", "width"), [(1, 7), (45, 24), (3, 1100)])
@pytest.mark.parametrize("centred", [False, True])
def test_residual_add_and_norm(triton_target, dtype, rows, width, centred):
    x, branch, grad = normal(dtype, 3, rows, width)
    norm = Norm(*normal(dtype, 2, width) / 2, 0.01)

    def run(ops, dtype, x, branch, grad, norm):
        grad, norm = grad.to(ops.gradient_dtype(dtype)), norm if centred else norm._replace(bias=None)
        (*first, first_backward), (*second, second_backward) = (
            ops.add_norm_vjp(x, addend, norm) for addend in (None, branch)
        )
        residual_grad = first_backward(grad, None)[0]
        return (
            first,
            second,
            residual_grad.clone(),
            second_backward(grad, residual_grad),
            ops.add_norm(x.clone(), branch, norm),
        )

    assert_matches_torch(triton_target, dtype, run, x + 2, branch, grad, norm)


@any_dtype
@pytest.mark.parametrize(("rows", "width"), [(1, 7), (45, 24), (3, 1100)])
def test_steering_between_add_and_norm(triton_target, dtype, rows, width):
    terms = torch.tensor([[[2, 1.5, 0, 0], [0, 0.5, 3, 1], [1, 9, 0, 0]], [[1, -1, 2, 0], [0, 0, 0, 0], [1, 9, 0, 0]]])
    table, indices = normal(torch.float32, 3, 2, width) / width**0.5, torch.arange(rows)

    def run(ops, dtype, x, branch, norm, table, terms, slots, positions):
        return ops.add_norm(x, branch, norm, SteeringArgs(table[:, 1], terms, 2, slots, positions))

    norm = Norm(*normal(dtype, 2, width) / 2, 0.01)
    assert_matches_torch(
        triton_target, dtype, run, *normal(dtype, 2, rows, width), norm, table, terms, indices % 2, (indices + 3) % 5
    )


@any_dtype
@pytest.mark.parametrize(("rows", "width"), [(1, 5), (7, 333)])
def test_activations(triton_target, dtype, rows, width):
    def run(ops, dtype, x, grad):
        (gated, gated_backward), (gelu, gelu_backward) = ops.gated_activation_vjp(x), ops.gelu_vjp(x.clone())
        grad = grad.to(ops.gradient_dtype(dtype))
        return ops.gated_activation(x), gated, gelu, gated_backward(grad[:, :width].contiguous()), gelu_backward(grad)

    x, grad = normal(dtype, 2, rows, 2 * width)
    x[0, :2] = torch.tensor([-90, 90])
    assert_matches_torch(triton_target, dtype, run, 2 * x, grad)


@any_dtype
@pytest.mark.parametrize(
    ("num_heads", "dim", "block_size", "normed", "rotary"),
    [
        ([2, 2, 2], 5, 16, False, False),
        ([6, 2, 2], 24, 8, False, True),
        ([3, 1, 1], 128, 1, True, True),
        ([4, 2, 2], 10, 16, True, False),
    ],
)
def test_rope_with_the_cache_write(triton_target, dtype, num_heads, dim, block_size, normed, rotary):
    def run(ops, dtype, qkv, grad, weights, angles, kv_write):
        norms = tuple(Norm(weight.clone(), None, 0.01) for weight in weights) if normed else None
        layout = QKVLayout(
            num_heads, dim, norms, Rope(angles, angles.new_full((dim // 2,), 1.2), dtype) if rotary else None
        )
        rotated, backward = ops.apply_rope_vjp(qkv, layout)
        grads = backward(grad.to(ops.gradient_dtype(dtype)).unflatten(1, (-1, dim)))
        return ops.apply_rope(qkv, layout, kv_write), kv_write[:2], rotated, grads

    (qkv, grad), keys = (
        normal(dtype, 2, 9, sum(num_heads) * dim),
        normal(dtype, 40 // block_size + 1, num_heads[1], dim, block_size),
    )
    kv_write = KVWrite(keys, keys.mT.contiguous(), torch.tensor([0, 39, -1, 15, 16, 17, 3, -1, 31]))
    angles = 1000 * normal(torch.float32, 9, 1, dim // 2)
    assert_matches_torch(triton_target, dtype, run, qkv, grad, normal(dtype, 2, dim) / 2, angles, kv_write)
