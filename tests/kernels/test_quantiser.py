"""The quantiser in C and in torch operations, and its recovery of the levels of weights that were already rounded."""

import numpy as np
import pytest
import torch

import tiny
from tiltlm_kernels.quantised.quantiser import dequantise, fits_int4, quantise

gguf = pytest.importorskip("gguf")  # the GPU check runs without it
Type = gguf.GGMLQuantizationType
in_c_and_torch = pytest.mark.parametrize("in_c", [pytest.param(True, marks=tiny.NEEDS_NATIVE), False])


def rounded(kind, rows=48):
    """Returns random weights that the gguf package has decoded from blocks of this type, in float16."""
    generator = np.random.default_rng(0)
    if kind != Type.Q4_K:
        blocks = gguf.quantize(generator.standard_t(4, (rows, 512)).astype(np.float32), kind)
    else:  # the package cannot write these. A block has 2 scales, 12 bytes of 6-bit multipliers, and 256 levels
        blocks = generator.integers(0, 256, (rows, 2, 144), np.uint8)
        blocks[..., :4] = np.array([1e-3, 6e-3], np.float16).view(np.uint8)
        blocks[..., 4:8] |= 0xA0  # each scale's multiplier is at least 32, so each zero point lies below 12
    return torch.from_numpy(gguf.dequantize(blocks.reshape(rows, -1), kind)).half()


def relative_error(quantised, weight):
    return (dequantise(quantised) - weight).norm() / weight.float().norm()


@in_c_and_torch
@pytest.mark.parametrize(("kind", "max_error"), [(Type.Q4_0, 0.002), (Type.Q4_1, 0.009), (Type.Q4_K, 0.005)])
def test_weights_on_16_levels_keep_them(in_c, kind, max_error):
    with tiny.c_kernels(in_c):
        assert fits_int4(weight := rounded(kind))
        assert relative_error(quantise(weight, 4, "torch", has_levels=True), weight) < max_error


def test_finer_weights_do_not_fit_4_bits_even_as_a_small_part_of_a_matrix():
    for finer in (*map(rounded, (Type.Q5_0, Type.Q8_0, Type.MXFP4)), torch.randn(48, 512).half()):
        assert not fits_int4(finer) and not fits_int4(torch.cat([rounded(Type.Q4_0, 480), finer[:16]]))
    assert fits_int4(torch.cat([rounded(Type.Q4_0), torch.zeros(20, 512)]))  # rows of padding


@tiny.NEEDS_NATIVE
@pytest.mark.parametrize("bits", [8, 4])
def test_c_rounds_as_torch_does(bits):
    torch.manual_seed(0)
    weight, calibration, centre = torch.randn(300, 70).T, torch.randn(9, 300) * torch.rand(300) ** 3, torch.randn(300)
    with tiny.c_kernels(False):  # both are for Triton, since weights for the C matmul are also smoothed
        expected = dequantise(quantise(weight, bits, "triton", calibration, centre, 20))
    actual = dequantise(quantise(weight, bits, "triton", calibration, centre, 20))
    assert (actual != expected).float().mean() < 0.005  # sums in another order may tip a rounding


@tiny.NEEDS_NATIVE
@pytest.mark.parametrize("bits", [8, 6, 4])
def test_c_rotates_and_packs_as_torch_does(bits, monkeypatch):
    torch.manual_seed(0)
    weight, calibration = torch.randn(70, 250), torch.randn(9, 250) * torch.rand(250) ** 3
    actual = quantise(weight, bits, "torch", calibration)
    monkeypatch.setattr("tiltlm_kernels.quantised.quantiser.runs_in_c", lambda x: True)
    with tiny.c_kernels(False):
        expected = quantise(weight, bits, "torch", calibration)
    assert actual.group_size > 32 and (actual.values != expected.values).float().mean() < 0.005


@in_c_and_torch
@pytest.mark.parametrize("bits", [8, 4])
def test_a_nan_weight_is_not_rounded_away(in_c, bits):
    (weight := torch.ones(2, 32))[1, 5] = torch.nan
    with tiny.c_kernels(in_c):
        assert dequantise(quantise(weight, bits, "torch")).isnan().any(1).tolist() == [False, True]
