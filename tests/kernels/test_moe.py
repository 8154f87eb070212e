"""Routing, grouped products, activations and the weighted sum: each backend against float64."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import tiny
from tiltlm_kernels import native
from tiltlm_kernels.backends import load_backend
from tiltlm_kernels.huge_pages import HugePages
from tiltlm_kernels.matmul import in_c, pack_weight, sliceable_weight
from tiltlm_kernels.moe import Activation, Routing, in_torch
from tiltlm_kernels.quantised.in_torch import ISAS
from tiltlm_kernels.quantised.quantiser import dequantise, quantise

DTYPES = torch.float32, torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)
any_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
any_format = pytest.mark.parametrize("bits", [None, 8, 4])


@pytest.fixture
def c_kernels():
    """Turns them on, whichever `target` is still set up, and afterwards restores the number of threads."""
    threads = torch.get_num_threads()
    with tiny.c_kernels(True):
        yield
    torch.set_num_threads(threads)


def run(target, name, *arguments):
    """Calls that function of the target's backend, and returns CPU tensors."""
    function = getattr(load_backend(target.backend, torch.device(target.device), "moe"), name)
    result = function(*(Routing(*map(target.move, x)) if type(x) is Routing else target.move(x) for x in arguments))
    return Routing(*(x.cpu() for x in result)) if name == "route" else result.cpu()


def stored(target, weight, bits):
    """Returns the experts' weights [E, outputs, inputs] as the target keeps them, and what they are then in float64."""
    if not bits:
        packed = pack_weight(target.move(weight.flatten(0, 1)))
        return sliceable_weight(packed, target.backend, HugePages()), weight.double()
    calibration = torch.linspace(0.7, 1.4, weight.shape[2])[None]  # so that the inputs have scales of their own
    quantised = quantise(weight.flatten(0, 1), bits, target.backend, calibration)
    moved = dataclasses.replace(quantised, **{name: target.move(value) for name, value in vars(quantised).items()})
    return moved, dequantise(quantised).double().view(weight.shape)


def groups(counts):
    """Returns each expert's first row, and each row's expert."""
    counts = torch.tensor(counts)
    return F.pad(counts.cumsum(0), (1, 0)).int(), torch.arange(len(counts)).repeat_interleave(counts)


def assert_near(out, exact, dtype, atol=1e-5):
    assert out.dtype == dtype
    tolerance = atol + 6 * torch.finfo(dtype).eps
    torch.testing.assert_close(out.double(), exact, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_sorted_by_expert(routing, num_experts):
    tokens, top_k = routing.experts.shape
    pairs = sorted((expert, token) for token, experts in enumerate(routing.experts.tolist()) for expert in experts)
    assert len(set(pairs)) == tokens * top_k and all(0 <= expert < num_experts for expert, _ in pairs)
    assert routing.tokens.tolist() == [token for _, token in pairs]
    assert routing.starts.tolist() == [sum(expert < e for expert, _ in pairs) for e in range(num_experts + 1)]
    assert [pairs[row][0] for row in routing.rows.flatten()] == routing.experts.flatten().tolist()
    assert (routing.tokens[routing.rows] == torch.arange(tokens)[:, None]).all()


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "renormalise", "dtype"),
    [
        (0, 5, 2, True, torch.float32),
        (1, 1, 1, False, torch.float32),
        (9, 5, 5, False, torch.float16),
        (7, 33, 4, True, torch.bfloat16),
        (350, 6, 3, True, torch.float32),
    ],
    ids=str,
)
def test_routing_takes_the_top_k_and_gives_ties_to_the_lower_expert(target, tokens, experts, top_k, renormalise, dtype):
    torch.manual_seed(0)
    logits = F.pad(torch.randint(-6, 6, (tokens, experts)) / 2 + 100, (0, 3), value=torch.nan).to(dtype)
    scales = torch.rand(experts) if tokens % 2 else None
    routing = run(target, "route", logits, experts, top_k, renormalise, scales)
    assert routing.experts.tolist() == [sorted(range(experts), key=lambda e: -x[e])[:top_k] for x in logits.tolist()]
    weights = logits[:, :experts].double().softmax(1).gather(1, routing.experts.long())
    weights = weights / weights.sum(1, keepdim=True) if renormalise else weights
    assert_near(routing.weights, weights if scales is None else weights * scales[routing.experts], torch.float32, 0)
    assert_sorted_by_expert(routing, experts)


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # from Triton's interpreter
@pytest.mark.parametrize("renormalise", [False, True])
def test_a_nan_logit_spoils_only_its_own_weights(target, renormalise):
    nan, inf = torch.nan, torch.inf
    rows = [[nan] * 5, [nan, 1, 2, 3, 4], [4, 3, 2, 1, nan], [0, inf, 0, 0, 0], [-inf] * 5, [-inf] * 3 + [7, -inf]]
    routing = run(target, "route", torch.tensor(rows), 5, 3, renormalise, None)
    assert routing.weights[:5].isnan().all() and routing.weights[5].tolist() == [1, 0, 0]
    assert_sorted_by_expert(routing, 5)


@any_format
@any_dtype
@pytest.mark.parametrize(
    ("counts", "inputs", "outputs", "gathered"),
    [
        ([0, 3, 0, 17, 1], 40, 64, True),
        ([70, 0, 2], 141, 32, False),
        pytest.param([0, 0], 32, 32, True, marks=pytest.mark.slow),
        pytest.param([1, 130, 0, 64], 130, 160, True, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_each_row_is_multiplied_by_its_expert(target, bits, dtype, counts, inputs, outputs, gathered):
    torch.manual_seed(0)
    (starts, experts), rows = groups(counts), sum(counts)
    weight, exact_weight = stored(target, (torch.randn(len(counts), outputs, inputs) / inputs**0.5).to(dtype), bits)
    x, tokens = torch.randn(inputs, 9 if gathered else rows).to(dtype).T, torch.randint(9, (rows,)).int()
    bias = torch.randn(len(counts), outputs).to(dtype) if gathered else None
    out = run(target, "grouped_linear", x, weight, bias, starts, tokens if gathered else None)
    exact = torch.einsum("ri,roi->ro", x.double()[tokens] if gathered else x.double(), exact_weight[experts])
    atol = 0.03 if target.native and bits else 1e-4  # C quantises x
    assert_near(out, exact + bias[experts] if gathered else exact, dtype, atol)

    # The backward pass, with a gradient that lacks the padding's columns.
    grad = torch.randn(len(x), outputs - 5).to(dtype if gathered else torch.float32)
    out = run(target, "grouped_linear", grad, weight, None, starts, tokens if gathered else None, True)
    exact = torch.einsum("ro,roi->ri", grad.double()[tokens] if gathered else grad.double(), exact_weight[experts, :-5])
    assert_near(out, exact, grad.dtype, 1e-4)


@tiny.NEEDS_NATIVE
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("isa", ISAS, indirect=True)
def test_in_c_a_row_alone_equals_the_row_in_a_crowd_on_any_threads(bits, isa, monkeypatch, c_kernels):
    torch.manual_seed(0)
    monkeypatch.setattr(in_torch, "supported_isas", lambda: [isa])
    monkeypatch.setattr(in_torch, "CHUNK_WORDS", 1000)  # so that the second expert has several chunks
    (starts, experts), x = groups([2, 61, 0, 9]), torch.randn(72, 100)
    weight = quantise(torch.randn(4 * 96, 100) / 10, bits, "torch")
    alone = [
        in_torch.grouped_linear(row[None], weight, None, (torch.arange(5) > e).int())
        for row, e in zip(x, experts, strict=True)
    ]
    exact = torch.einsum("ri,roi->ro", x.double(), dequantise(weight).double().view(4, 96, 100)[experts])
    assert_near(torch.cat(alone), exact, torch.float32, 0.03)
    for threads in (1, 3):
        torch.set_num_threads(threads)
        assert torch.equal(in_torch.grouped_linear(x, weight, None, starts), torch.cat(alone))


@tiny.NEEDS_NATIVE
def test_the_backward_pass_reads_bfloat16_panels_on_any_cpu(c_kernels):
    torch.manual_seed(0)
    weight, grad, (starts, experts) = torch.randn(3, 64, 70).bfloat16(), torch.randn(12, 64), groups([2, 0, 10])
    out = in_torch.grouped_linear(grad, in_c.pack(weight.flatten(0, 1)).contiguous(), None, starts, None, True)
    assert_near(out, torch.einsum("ro,roi->ri", grad.double(), weight.double()[experts]), torch.float32)


@tiny.NEEDS_NATIVE
def test_the_quantised_products_need_only_the_library_that_macos_builds(monkeypatch, c_kernels):
    torch.manual_seed(0)
    arguments = torch.randn(4, 64), quantise(torch.randn(64, 64), 4, "torch"), None, groups([1, 3])[0]
    expected = in_torch.grouped_linear(*arguments)
    names = "cpu_isas", "grouped_matmul_quantised"
    library = type("Library", (), {name: getattr(native.LIBRARY, name) for name in names})
    monkeypatch.setattr(native, "QUANTISED_LIBRARY", library)
    with tiny.c_kernels(False):
        assert torch.equal(in_torch.grouped_linear(*arguments), expected)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_weight_in_the_layout_of_onednn_is_made_sliceable(torch_target):
    torch.manual_seed(0)
    weight, x, (starts, experts) = torch.randn(2, 32, 8), torch.randn(4, 8), groups([1, 3])
    sliceable = sliceable_weight(weight.flatten(0, 1).to_mkldnn(), "torch", HugePages())
    exact = torch.einsum("ri,roi->ro", x.double(), weight.double()[experts])
    assert_near(in_torch.grouped_linear(x, sliceable, None, starts), exact, torch.float32)


@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning")
@any_dtype
@pytest.mark.parametrize(
    "activation", [Activation(), Activation(gelu=True), Activation(alpha=1.702, limit=2.1)], ids=str
)
def test_activations_and_their_gradients(target, dtype, activation):
    torch.manual_seed(0)
    gate_up, grad = (torch.randn(30, 74) * torch.logspace(-2, 1.5, 30)[:, None]).to(dtype), torch.randn(30, 37)
    gate, up = (x64 := gate_up.double().requires_grad_()).chunk(2, 1)
    if activation.limit:
        gate = gate.clamp(max=2.1)
        exact = (up.clamp(-2.1, 2.1) + 1) * gate * torch.sigmoid(1.702 * gate)
    else:
        exact = (F.gelu(gate, approximate="tanh") if activation.gelu else F.silu(gate)) * up
    exact.backward(grad.double())
    assert_near(run(target, "activate", gate_up, activation), exact.detach(), dtype)
    assert_near(run(target, "activate", gate_up, activation, grad), x64.grad, torch.float32, 1e-4)
    assert run(target, "activate", torch.tensor([[torch.nan, 1, 1, torch.nan]], dtype=dtype), activation).isnan().all()


@any_dtype
@pytest.mark.parametrize(("tokens", "has_shared"), [(0, True), (1, False), (40, True)])
def test_the_weighted_sum(target, dtype, tokens, has_shared):
    torch.manual_seed(0)
    logits, y, shared = (torch.randn(shape).to(dtype) for shape in [(tokens, 6), (3 * tokens, 64), (tokens, 37)])
    routing = in_torch.route(logits, 5, 3, False, None)
    out = run(target, "weighted_sum", y, routing, 37, *((shared, target.move(logits)[:, 5]) if has_shared else ()))
    exact = (y.double()[routing.rows, :37] * routing.weights[:, :, None]).sum(1)
    assert_near(out, exact + logits[:, 5:].double().sigmoid() * shared if has_shared else exact, dtype)


def test_shapes_that_do_not_fit_never_reach_a_kernel(target):
    (weight, _), starts = stored(target, torch.ones(2, 32, 8), None), groups([1, 0])[0]
    for arguments, message in [
        (("route", torch.ones(1, 4), 5, 2, True, None), "2 of 5 experts by 4 logits"),
        (("route", torch.ones(1, 4), 4, 5, True, None), "5 of 4 experts"),
        (("grouped_linear", torch.ones(1, 9), weight, None, starts), "width 8"),
        (("grouped_linear", torch.ones(1, 33), weight, None, starts, None, True), "width 32"),
        (("grouped_linear", torch.ones(1, 8).bfloat16(), weight, None, starts), "must be torch.float32"),
        (("grouped_linear", torch.ones(1, 8), weight, None, groups([1, 0, 0])[0]), "each of 3 experts"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(target, *arguments)
