import pytest
import torch
import torch.nn.functional as F

from tiltlm_kernels.matmul import packed, product, transposed


@pytest.mark.parametrize("shape", [(16, 1), (96, 33), (420, 32), (256, 256), (272, 256)], ids=str)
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
