"""The float32 matmul in each weight layout and instruction set, and oneDNN's kernel cache."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import tiny
from tiltlm_kernels.matmul import in_c, linear, pack_weight, transpose_weight


@pytest.mark.parametrize("shape", [(16, 1), (96, 33), (420, 32), (256, 256), (272, 256), (275, 256)], ids=str)
@pytest.mark.parametrize("rows", [1, 4, 7, 9, 70])
def test_every_layout_of_a_float32_weight_against_float64(shape, rows):
    torch.manual_seed(0)
    weight, bias, x = (
        torch.randn(shape) / shape[1] ** 0.5,
        torch.randn(shape[0]),
        torch.randn(rows, 2 * shape[1])[:, ::2],
    )
    exact, weight_packed = F.linear(x.double(), weight.double(), bias.double()), pack_weight(weight)
    pairs = [
        (linear(x.contiguous(), weight_packed, bias), exact),
        (linear(x, weight_packed, bias, gelu=True), F.gelu(exact, approximate="tanh")),
        (linear(exact.float(), transpose_weight(weight_packed)), exact @ weight.double()),
    ]
    for got, expected in pairs:
        torch.testing.assert_close(got.double(), expected, rtol=1e-5, atol=2e-5)


def test_a_small_weight_makes_onednn_keep_no_kernel():
    assert not pack_weight(torch.ones(256, 256)).is_mkldnn and not pack_weight(torch.ones(420, 32)).is_mkldnn


ONEDNN_RUN = """
import psutil, torch
from tiltlm_kernels.matmul import pack_weight, linear

def sweep(weights, sizes, run):
    for rows in sizes:
        for weight in weights:
            run(torch.ones(rows, 256), weight)
    print("end of sweep", psutil.Process().memory_info().rss, flush=True)

weights = [pack_weight(torch.ones(257, 256))]
sweep(weights, range(1, 577), linear)
sweep(weights, range(1, 577), linear)
for sizes in (range(1, 451), range(451, 601)):
    sweep([torch.ones(8, 256)], sizes, lambda x, w: torch.ops.mkldnn._linear_pointwise(x, w, None, "none", [], ""))
"""


@pytest.mark.skipif(not pack_weight(torch.ones(257, 256)).is_mkldnn, reason="needs oneDNN")
@pytest.mark.slow
def test_onednn_keeps_few_kernels_and_builds_none_of_a_models_twice():
    """In a new process, since oneDNN reads its limit once. Its log lists each kernel that it builds."""
    env = {name: x for name, x in os.environ.items() if "CACHE_CAPACITY" not in name}
    env["ONEDNN_VERBOSE"] = "profile_create"
    log = subprocess.run([sys.executable, "-c", ONEDNN_RUN], env=env, capture_output=True, text=True, check=True).stdout
    parts = log.split("end of sweep")
    built, resident = [part.count("cache_miss") for part in parts], [int(part.split()[0]) for part in parts[1:]]
    assert 0 < built[0] < 64 and built[1] == 0  # for every size of a step
    assert built[3] >= 150 and resident[3] - resident[2] < 30 << 20  # other code's kernels replace older ones


@tiny.NEEDS_NATIVE
@pytest.mark.parametrize("isa", range(in_c.BEST_ISA + 1), ids=in_c.ISAS.__getitem__)
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 16), (70, 48), (2050, 112)])
def test_each_instruction_set_gives_a_row_the_same_sums_among_any_others(isa, inputs, outputs):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs), torch.randn(131, inputs)
    panels = in_c.pack(weight).contiguous()
    full_batch = in_c.linear(x, panels, bias, False, False, isa)
    torch.testing.assert_close(
        full_batch.double(), F.linear(x.double(), weight.double(), bias.double()), rtol=0, atol=2e-5
    )
    for rows in range(18):
        assert torch.equal(in_c.linear(x[:rows], panels, bias, False, False, isa), full_batch[:rows])
