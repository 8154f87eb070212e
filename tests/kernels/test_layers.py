"""A layer's fused work in Triton against its twin, which runs in float32 on the same numbers."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tiltlm_kernels.backends import load_backend
from tiltlm_kernels.layers import KVWrite, Norm, QKVLayout, Rope, SteeringArgs, in_torch

any_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


def assert_twins(fused, dtype, work, *given):
    """`work` takes a form, the dtype of the model, and copies of `given`. The twin's are widened."""
    form = load_backend("triton", torch.device(fused.device), "layers")
    got = work(form, dtype, *tree_map_only(torch.Tensor, lambda x: fused.move(x).clone(), given))
    wide = tree_map_only(
        torch.Tensor, lambda x: x.to(torch.float32 if x.is_floating_point() else x.dtype, copy=True), given
    )
    for one, other in zip(tree_leaves(got), tree_leaves(work(in_torch, torch.float32, *wide)), strict=True):
        slack = 4 * torch.finfo(dtype).eps + 1e-5
        torch.testing.assert_close(one.cpu().float(), other, rtol=slack, atol=slack)


def normal(dtype, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@any_dtype
@pytest.mark.parametrize(("rows", "width"), [(1, 7), (45, 24), (3, 1100)])
@pytest.mark.parametrize("centred", [False, True])
def test_the_residual_with_its_norm(fused, dtype, rows, width, centred):
    x, added, grad = normal(dtype, 3, rows, width)
    norm = Norm(*normal(dtype, 2, width) / 2, 0.01)

    def work(form, dtype, x, added, grad, norm):
        grad, norm = grad.to(form.gradient_dtype(dtype)), norm if centred else norm._replace(bias=None)
        (*first, first_back), (*second, second_back) = (form.add_norm_vjp(x, own, norm) for own in (None, added))
        carried = first_back(grad, None)[0]
        return first, second, carried.clone(), second_back(grad, carried), form.add_norm(x.clone(), added, norm)

    assert_twins(fused, dtype, work, x + 2, added, grad, norm)


@any_dtype
@pytest.mark.parametrize(("rows", "width"), [(1, 7), (45, 24), (3, 1100)])
def test_the_shift_between_them(fused, dtype, rows, width):
    terms = torch.tensor([[[2, 1.5, 0, 0], [0, 0.5, 3, 1], [1, 9, 0, 0]], [[1, -1, 2, 0], [0, 0, 0, 0], [1, 9, 0, 0]]])
    table, places = normal(torch.float32, 3, 2, width) / width**0.5, torch.arange(rows)

    def work(form, dtype, x, added, norm, table, terms, owners, positions):
        return form.add_norm(x, added, norm, SteeringArgs(table[:, 1], terms, 2, owners, positions))

    norm = Norm(*normal(dtype, 2, width) / 2, 0.01)
    assert_twins(fused, dtype, work, *normal(dtype, 2, rows, width), norm, table, terms, places % 2, (places + 3) % 5)


@any_dtype
@pytest.mark.parametrize(("rows", "width"), [(1, 5), (7, 333)])
def test_activations(fused, dtype, rows, width):
    def work(form, dtype, x, grad):
        (gated, gated_back), (gelu, gelu_back) = form.gated_activation_vjp(x), form.gelu_vjp(x.clone())
        grad = grad.to(form.gradient_dtype(dtype))
        return form.gated_activation(x), gated, gelu, gated_back(grad[:, :width].contiguous()), gelu_back(grad)

    x, grad = normal(dtype, 2, rows, 2 * width)
    x[0, :2] = torch.tensor([-90, 90])
    assert_twins(fused, dtype, work, 2 * x, grad)


@any_dtype
@pytest.mark.parametrize(
    ("counts", "dim", "page", "normed", "rotary"),
    [
        ([2, 2, 2], 5, 16, False, False),
        ([6, 2, 2], 24, 8, False, True),
        ([3, 1, 1], 128, 1, True, True),
        ([4, 2, 2], 10, 16, True, False),
    ],
)
def test_rotation_with_the_cache_write(fused, dtype, counts, dim, page, normed, rotary):
    def work(form, dtype, qkv, grad, weights, angles, target):
        norms = tuple(Norm(weight.clone(), None, 0.01) for weight in weights) if normed else None
        heads = QKVLayout(counts, dim, norms, Rope(angles, 1.2, dtype) if rotary else None)
        turned, back = form.apply_rope_vjp(qkv, heads)
        grads = back(grad.to(form.gradient_dtype(dtype)).unflatten(1, (-1, dim)))
        return form.apply_rope(qkv, heads, target), target[:2], turned, grads

    (qkv, grad), keys = normal(dtype, 2, 9, sum(counts) * dim), normal(dtype, 40 // page + 1, counts[1], dim, page)
    target = KVWrite(keys, keys.mT.contiguous(), torch.tensor([0, 39, -1, 15, 16, 17, 3, -1, 31]))
    angles = 1000 * normal(torch.float32, 9, 1, dim // 2)
    assert_twins(fused, dtype, work, qkv, grad, normal(dtype, 2, dim) / 2, angles, target)
