"""Quantised weights: their error, and each backend's matmul against float64 on the dequantised weights."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import tiny
from tiltlm_kernels.matmul import linear, transpose_weight
from tiltlm_kernels.quantised import in_torch
from tiltlm_kernels.quantised.quantiser import dequantise, hadamard, quantise

any_bits = pytest.mark.parametrize("bits", [8, 4])
each_form = pytest.mark.parametrize(("bits", "rotated"), [(8, False), (4, False), (8, True), (6, True), (4, True)])
each_instruction_set = pytest.mark.parametrize("isa", in_torch.ISAS, indirect=True)


def case(rows, inputs, outputs, bits, dtype=torch.float32, backend="torch", rotated=False):
    torch.manual_seed(rows + inputs)
    x, bias = torch.randn(rows, inputs).to(dtype), torch.randn(outputs).to(dtype)
    calibration = torch.rand(1, inputs) + 0.5 if rotated else None
    return x, quantise(torch.randn(outputs, inputs) / inputs**0.5, bits, backend, calibration), bias


def exact(x, weight, bias, gelu):
    out = F.linear(x.double(), dequantise(weight).double(), None if bias is None else bias.double())
    return F.gelu(out, approximate="tanh") if gelu else out


def rounded(x, weight):
    """Returns what the C matmul makes of x, padded and in float64, and whether each row is clear of ties."""
    size, is_rotated = weight.group_size, weight.input_scales is not None
    scales = weight.input_scales.double() if is_rotated else 1
    matrix = tiny.hadamard_matrix(size) if is_rotated else torch.eye(size).double()
    groups = (F.pad(x.double(), (0, -x.shape[1] % 32)) * scales).unflatten(1, (-1, size)) @ matrix
    steps = groups.abs().amax(2, keepdim=True).clamp(min=1e-30) / 127
    levels = (groups / steps).round()
    is_clear = ((groups / steps - levels).abs() < 0.4999).flatten(1).all(1)
    return ((levels * steps) @ matrix).flatten(1) / scales, is_clear


@pytest.mark.parametrize(("bits", "max_error"), [(8, 0.007), (4, 0.08)])
@pytest.mark.parametrize("shape", [(1, 1), (17, 33), (600, 512)])
def test_quantising_loses_little(bits, max_error, shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    quantised = quantise(weight, bits, "torch")
    assert (dequantise(quantised) - weight).norm() < max_error * weight.norm()
    assert (dequantise(transpose_weight(quantised)).T - dequantise(quantised)).norm() < 0.007 * weight.norm()


@any_bits
def test_the_weights_of_large_inputs_are_kept_more_exactly(bits):
    torch.manual_seed(0)
    weight, (calibration, x) = (
        torch.randn(256, 192),
        torch.randn(2, 64, 192) * torch.ones(192).index_fill(0, torch.tensor([70]), 40),
    )
    uncalibrated, calibrated = (
        (x @ (dequantise(quantise(weight, bits, "torch", samples)) - weight).T).norm()
        for samples in (None, calibration)
    )
    assert calibrated < 0.6 * uncalibrated


@tiny.NEEDS_NATIVE
@pytest.mark.parametrize(("bits", "most"), [(8, 0.3), (4, 0.6)])
def test_a_large_input_does_not_take_the_precision_of_its_block(bits, most):
    torch.manual_seed(0)
    sizes = torch.ones(70).index_fill(0, torch.tensor([3, 66]), 100)
    weight, (calibration, x) = torch.randn(48, 70) / sizes, torch.randn(2, 64, 70) * sizes
    plain, smoothed = (
        (in_torch.native_linear(x, quantised, None, False, False) - exact(x, quantised, None, False)).norm()
        for quantised in (quantise(weight, bits, "torch", samples) for samples in (None, calibration))
    )
    assert smoothed < most * plain


@any_bits
def test_blocks_of_zeros_of_one_sign_and_of_any_size(bits):
    line = torch.linspace(0.5, 1, 32)
    weight = torch.stack([0 * line, 0 * line + 3, line, -line, 1e-20 * line, 1e15 * line])
    assert (
        (dequantise(quantise(weight, bits, "torch")) - weight).abs() <= 0.06 * weight.abs().amax(1, True) + 1e-29
    ).all()


def test_the_sizes_are_8_5_and_4_75_bits_a_weight():
    eight, four = (quantise(torch.ones(64, 64), bits, "torch") for bits in (8, 4))
    assert eight.values.nbytes + eight.scales.nbytes == 64 * 64 * 8.5 / 8
    assert four.values.nbytes + four.scales.nbytes + four.zero_points.nbytes == 64 * 64 * 4.75 / 8


@tiny.NEEDS_NATIVE
@pytest.mark.parametrize(("bits", "size", "max_error"), [(8, 8.0625, 0.0075), (6, 6.1875, 0.023), (4, 4.375, 0.087)])
def test_rotated_weights_have_larger_groups_and_lose_as_little_with_heavy_tails(bits, size, max_error):
    torch.manual_seed(0)
    weight = torch.distributions.StudentT(3).sample((320, 512))
    quantised = quantise(weight, bits, "torch", torch.ones(1, 512))
    assert quantised.nbytes - quantised.input_scales.nbytes == weight.numel() * size / 8
    assert (dequantise(quantised) - weight).norm() < max_error * weight.norm()
    assert (dequantise(transpose_weight(quantised)).T - dequantise(quantised)).norm() < 0.008 * weight.norm()


@tiny.NEEDS_NATIVE
def test_inputs_of_one_sign_are_rounded_as_well_as_any():
    x, weight, _ = case(64, 256, 64, 8, rotated=True)
    errors = [
        (in_torch.native_linear(y, weight, None, False, False) - exact(y, weight, None, False)).norm()
        for y in (x, x.abs())
    ]
    assert errors[1] < 1.2 * errors[0]


@pytest.mark.parametrize("size", [32, 64, 128])
def test_the_hadamard_matrix_is_sylvesters(size):
    assert torch.allclose(hadamard(torch.eye(size), size).double() / size**0.5, tiny.hadamard_matrix(size))


@each_instruction_set
@each_form
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_c_follows_the_formula(isa, bits, rotated, dtype):
    widths = 70, 120, 192, 256  # in groups of up to 32, 128, 64 and 256. The first two are padded
    shapes = [(0, 32, 16), (1, 1, 1), *((n, widths[n % 4], 37) for n in (*range(1, 10), 16, 17, 18)), (55, 6400, 48)]
    for number, shape in enumerate(shapes):
        (x, weight, bias), gelu, out_f32 = case(*shape, bits, dtype, rotated=rotated), number % 2, number % 3 == 0
        x, bias = torch.randn(12 * len(x), x.shape[1]).to(dtype), bias if number % 4 else None
        x[:, 512:] *= torch.rand(x[:, 512:].shape) < 0.05  # or a long row would hardly ever be clear of ties
        x = x[rounded(x, weight)[1]][: shape[0]]
        out = in_torch.native_linear(x, weight, bias, gelu, out_f32, isa)
        assert out.dtype == (torch.float32 if out_f32 else dtype) and len(out) == shape[0]
        padded = rounded(x, weight)[0]
        expected = exact(padded, dataclasses.replace(weight, inputs=padded.shape[1]), bias, gelu)
        torch.testing.assert_close(out.double(), expected, rtol=torch.finfo(out.dtype).eps / 2, atol=1e-4)
        assert torch.equal(in_torch.native_linear(x[-1:], weight, bias, gelu, out_f32, isa), out[-1:])


@each_instruction_set
@each_form
def test_the_largest_sums_do_not_overflow_and_a_nan_stays_in_its_row(isa, bits, rotated):
    weight = quantise(torch.ones(16, 128), bits, "torch", torch.ones(1, 128) if rotated else None)
    x = torch.tensor([[1.0] * 128, [-1e-20] * 128, [0] * 128, [1] * 127 + [torch.nan]] * 2)
    weight.values.fill_(127 if bits == 8 else 255)
    x = hadamard(x, weight.group_size) / weight.input_scales if rotated else x  # so that every level is the largest
    out = in_torch.native_linear(x, weight, None, False, False, isa)
    torch.testing.assert_close(out.double(), exact(x, weight, None, False), rtol=1e-5, atol=0, equal_nan=True)


@any_bits
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "gelu"), [(1, 5, 3, False), (16, 170, 37, True), (70, 64, 80, False)]
)
def test_every_backend(target, bits, dtype, rows, inputs, outputs, gelu):
    x, weight, bias = case(rows, inputs, outputs, bits, dtype, target.backend)
    moved = dataclasses.replace(weight, **{name: target.move(value) for name, value in vars(weight).items()})
    out = linear(target.move(x), moved, target.move(bias), gelu).cpu()
    tolerance = 0.03 if target.native and dtype != torch.float16 else 1e-4 + 6 * torch.finfo(dtype).eps  # C quantises x
    torch.testing.assert_close(out.double(), exact(x, weight, bias, gelu), rtol=tolerance, atol=tolerance)


@any_bits
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 5, 3), (16, 70, 150), (70, 96, 37)])
def test_a_transposed_view_multiplies_from_the_other_side(target, bits, dtype, rows, inputs, outputs):
    _, weight, _ = case(rows, inputs, outputs, bits, dtype, target.backend)
    grad = torch.randn(rows, outputs).to(dtype)
    moved = dataclasses.replace(weight, **{name: target.move(value) for name, value in vars(weight).items()})
    out, tolerance = linear(target.move(grad), moved.T, out_f32=True).cpu(), 1e-4 + 6 * torch.finfo(dtype).eps
    torch.testing.assert_close(
        out.double(), grad.double() @ dequantise(weight).double(), rtol=tolerance, atol=tolerance
    )


@tiny.NEEDS_NATIVE
def test_what_does_not_fit_never_reaches_the_c():
    x, weight, _ = case(2, 32, 16, 8)
    with pytest.raises(ValueError, match="width 32"):
        linear(x[:, 1:], weight)
    with pytest.raises(ValueError, match="and not neon"):
        in_torch.native_linear(x, weight, None, False, False, "neon")
