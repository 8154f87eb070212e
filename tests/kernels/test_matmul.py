import pytest
import torch
import torch.nn.functional as F

import tiny
from tiltlm_kernels.matmul import packed, product, strips_in_c, transposed


@pytest.mark.parametrize("shape", [(16, 1), (96, 33), (420, 32), (256, 256), (272, 256), (275, 256)], ids=str)
@pytest.mark.parametrize("rows", [1, 4, 7, 70])
def test_every_form_of_a_float32_weight_against_float64(shape, rows):
    torch.manual_seed(0)
    weight, bias, x = (
        torch.randn(shape) / shape[1] ** 0.5,
        torch.randn(shape[0]),
        torch.randn(rows, 2 * shape[1])[:, ::2],
    )
    exact, own = F.linear(x.double(), weight.double(), bias.double()), packed(weight)
    pairs = [
        (product(x.contiguous(), own, bias), exact),
        (product(x, own, bias, gelu=True), F.gelu(exact, approximate="tanh")),
        (product(exact.float(), transposed(own)), exact @ weight.double()),
    ]
    for got, right in pairs:
        torch.testing.assert_close(got.double(), right, rtol=1e-5, atol=2e-5)


def test_a_small_weight_makes_onednn_keep_no_kernel():
    assert not packed(torch.ones(256, 256)).is_mkldnn and not packed(torch.ones(420, 32)).is_mkldnn


@tiny.NEEDS_NATIVE
@pytest.mark.parametrize("instructions", range(strips_in_c.BEST + 1), ids=strips_in_c.INSTRUCTIONS.__getitem__)
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 16), (70, 48), (2050, 112)])
def test_each_instruction_set_gives_a_row_the_same_sums_among_any_others(instructions, inputs, outputs):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs), torch.randn(131, inputs)
    strips = strips_in_c.to_strips(weight).contiguous()
    whole = strips_in_c.product(x, strips, bias, False, instructions)
    torch.testing.assert_close(whole.double(), F.linear(x.double(), weight.double(), bias.double()), rtol=0, atol=2e-5)
    for rows in range(18):
        assert torch.equal(strips_in_c.product(x[:rows], strips, bias, False, instructions), whole[:rows])
