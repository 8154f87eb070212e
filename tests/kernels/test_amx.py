"""The checks that turn AMX on, against a model of its instructions. The kernels' own tests also run on that model."""

import pytest
import torch

from tiltlm_kernels import cpu
from tiltlm_kernels.attention import in_c
from tiltlm_kernels.quantised import in_torch
from tiltlm_kernels.quantised.quantiser import quantise
from tiltlm_kernels.tape import Tape

each_kernel = pytest.mark.parametrize("kernel", [in_torch, in_c], ids=["matmul", "attention"])


@each_kernel
@pytest.mark.parametrize("error", [0, 1])
def test_amx_is_turned_on_only_if_its_products_are_right(amx_model, caplog, kernel, error):
    amx_model("product_error").value = error
    assert (cpu.usable_isas(kernel.ISAS, kernel._amx_is_right)[-1] == "amx") == (not error)
    assert amx_model("products").value > 0
    assert ("without AMX" in caplog.text) == bool(error)


@each_kernel
def test_the_check_leaves_nothing_on_a_tape_that_is_recording(amx_model, kernel):
    tape = Tape()
    tape.record(lambda: cpu.usable_isas(kernel.ISAS, kernel._amx_is_right))
    amx_model("products").value = 0
    tape.replay()
    assert amx_model("products").value == 0


@pytest.mark.parametrize("bits", [8, 6, 4])
@pytest.mark.parametrize("width", [200, 320, 250])  # groups of 32, of 64, and of the largest size
@pytest.mark.parametrize("isa", in_torch.ISAS[2:], indirect=True)
def test_every_x86_form_of_the_matmul_gives_the_same_bits(isa, bits, width):
    torch.manual_seed(0)
    x = torch.randn(37, width)
    weight = quantise(torch.randn(70, width), bits, "torch", x)
    ours, avx2 = (in_torch.native_linear(x, weight, None, False, False, name) for name in (isa, "avx2"))
    assert torch.equal(ours, avx2)
