"""`sample` on every backend, against the float64 formula."""

import math

import numpy as np
import pytest
import torch

from sampling_formula import assert_sampled, chi_square_p, dense_bias, distribution, midpoints
from tiltlm_kernels import BiasRows, sample
from tiltlm_kernels.sampling.torch_scores import add_terms_without_sync_

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, on inf and NaN

INF, NAN = math.inf, math.nan
BELOW_ONE = float(np.nextafter(np.float32(1), np.float32(0)))
# One for each path through the kernels: (temperature, top_k, top_p).
PATHS = [(0.8, 50, 1.0), (1.3, 64, 0.8), (1.0, 65, 1.0), (0.9, 700, 0.9), (0.7, 0, 0.9), (1.1, 0, 1.0), (0.0, 0, 1.0)]


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)) * 3


def uniforms(count, seed=1):
    return torch.rand(count, generator=torch.Generator().manual_seed(seed))


def check(target, logits, paths, uniform=None, bias=None, added=0.0):
    """Samples one token a row, each with its own settings, and checks it against the formula."""
    uniform = uniforms(len(logits)) if uniform is None else uniform
    columns = map(torch.tensor, zip(*paths, strict=True))
    settings = dict(zip(("temperature", "top_k", "top_p", "min_p"), columns, strict=False))
    ids = target.sample(logits, uniform, bias=bias, **settings)
    assert ids.dtype == torch.int64 and ids.shape == uniform.shape
    for token, scores, path, u in zip(ids.tolist(), logits.double().numpy() + added, paths, uniform, strict=True):
        assert_sampled(token, distribution(scores, *path), float(u))
    return ids


@pytest.mark.parametrize("vocab", [1, 2, 63, 64, 65, 1000, 4096, 4097, 12_289])
def test_awkward_shapes_on_every_path(target, vocab):
    check(target, normal(len(PATHS), vocab, seed=vocab), PATHS)


@pytest.mark.slow
@pytest.mark.parametrize("vocab", [50_257, 151_936, 262_144])
def test_real_vocabularies(target, vocab):
    paths = [PATHS[0], PATHS[3], PATHS[4], PATHS[5]] if target.interpreted else PATHS * 4
    check(target, normal(len(paths), vocab), paths)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_logits_are_widened_before_the_bias(target, dtype):
    bias = normal(5000, seed=2) / 30
    check(target, (normal(len(PATHS), 5000) - 100).to(dtype), PATHS, bias=bias, added=bias.double().numpy())


# Min-p cuts before the other rule in the first of each pair, and after it in the second.
MIN_P_PATHS = [(2.0, 0, 1.0, 0.1), (2.0, 30, 1.0, 0.45), (2.0, 7, 0.9, 0.01), (2.0, 300, 0.95, 0.15)]
MIN_P_PATHS += [(2.0, 80, 0.5, 0.01), (2.0, 0, 0.9, 0.1), (0.5, 0, 0.7, 1e-4), (1.0, 0, 1.0, 1.0)]


@pytest.mark.parametrize(
    "path", [(2.0, 7, 1.0), (2.0, 30, 0.5), (3.0, 66, 1.0), (0.5, 0, 0.7), (3.0, 80, 0.3), *MIN_P_PATHS]
)
def test_every_survivor_is_reached_and_nothing_else(target, path):
    row = normal(4200).round(decimals=1)  # ties across the cut
    probs = distribution(row.numpy(), *path)
    survivors = probs.nonzero()[0]
    if target.interpreted:  # the least likely ones are those that a wrong cut would lose
        survivors = survivors[np.argsort(-probs[survivors], kind="stable")[-4:]]
    uniform = torch.tensor(midpoints(probs, survivors), dtype=torch.float32)
    assert check(target, row.expand(len(uniform), -1), [path] * len(uniform), uniform).tolist() == survivors.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("path", [(1.5, 8, 1.0), (1.5, 12, 0.8), (2.0, 0, 0.8), (4.0, 0, 1.0), (4.0, 65, 0.3)])
def test_chi_square(target, path):
    num_samples = 64 if target.interpreted else 40_000
    row = normal(70)
    expected = distribution(row.numpy(), *path) * num_samples
    ids = target.sample(
        row.expand(num_samples, -1), uniforms(num_samples), temperature=path[0], top_k=path[1], top_p=path[2]
    )
    observed = np.bincount(ids, minlength=70)
    assert not observed[expected == 0].any()
    # Pool neighbours until each cell expects about eight samples.
    cells = np.unique((expected.cumsum() - expected)[expected > 0] // 8, return_inverse=True)[1]
    observed, expected = (np.bincount(cells, counts[expected > 0]) for counts in (observed, expected))
    assert len(observed) > 2 and chi_square_p(observed, expected) > 1e-3


def test_the_best_tokens_may_share_one_group_or_none(target):
    logits = normal(2, 9000)
    logits[0, 128:192] += 40
    logits[1, :: 9000 // 64] += 40
    check(target, logits, [(30.0, 64, 1.0)] * 2, torch.tensor([BELOW_ONE] * 2))


def test_bias_rows_with_the_once_rule(target):
    rng = np.random.default_rng(0)
    batch, vocab = len(PATHS) * 2, 4133
    table = rng.normal(0, 4, (5, vocab)).astype(np.float32)
    table[4, ::3] = -INF
    rows = rng.integers(-1, 5, (batch, 3))
    scale = np.where(rows == 4, rng.choice([0, 1], rows.shape), rng.normal(1, 1, rows.shape)).astype(np.float32)
    once, used = rng.random(rows.shape) < 0.6, rng.random((batch, vocab)) < 0.5
    packed = np.packbits(np.pad(used, ((0, 0), (0, -vocab % 32)), constant_values=True), axis=1, bitorder="little")
    bias = BiasRows(*map(torch.from_numpy, (table, rows, scale, once, packed.view(np.int32))))
    check(target, normal(batch, vocab), PATHS * 2, bias=bias, added=dense_bias(table, rows, scale, once, used))
    add_terms_without_sync_(added := torch.zeros(batch, vocab), added, bias)  # what the torch backend does on a GPU
    np.testing.assert_allclose(added, dense_bias(table, rows, scale, once, used), atol=1e-5)


@pytest.mark.parametrize("fraction", [0.0, 0.002, 0.5])
def test_only_allowed_tokens_are_sampled_whatever_their_scores(target, fraction):
    batch, vocab = len(PATHS), 4133
    allowed, logits, table = (
        np.random.default_rng(0).random((batch, vocab)) < fraction,
        normal(batch, vocab),
        normal(vocab),
    )
    packed = np.packbits(np.pad(allowed, ((0, 0), (0, -vocab % 32)), constant_values=True), axis=1, bitorder="little")
    mask, one = torch.from_numpy(packed.view(np.int32)), torch.ones(batch, 1)
    logits[:, :99][~torch.from_numpy(allowed[:, :99])] = INF
    bias = BiasRows(table[None], one.int() - 1, one, one.bool(), torch.zeros_like(mask), mask)
    check(target, logits, PATHS, bias=bias, added=np.where(allowed, table.double().numpy(), -INF))


def test_min_p_comes_last_as_in_transformers():
    import transformers

    row, *rules = normal(1, 500).double(), ("Temperature", 2.0), ("TopK", 90), ("TopP", 0.8), ("MinP", 0.1)
    scores = row
    for name, setting in rules:
        scores = getattr(transformers, f"{name}LogitsWarper")(setting)(None, scores)
    np.testing.assert_allclose(distribution(row[0], 2.0, 90, 0.8, 0.1), scores.softmax(1)[0])


def test_a_used_token_loses_its_bonus_and_keeps_its_penalty(target):
    table = torch.tensor([[9.0, -9.0, 0.0]])
    used = torch.tensor([[0b011], [0b011], [0b000]], dtype=torch.int32)
    once = torch.tensor([[True], [False], [True]])
    bias = BiasRows(table, torch.zeros(3, 1, dtype=torch.int64), torch.ones(3, 1), once, used)
    logits = torch.tensor([[0.0, 2.0, 1.0]] * 3)
    assert target.sample(logits, uniforms(3), bias=bias, temperature=0).tolist() == [2, 0, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_bias_for_each_row(target, dtype):
    bias = normal(len(PATHS), 300, seed=5).to(dtype)
    check(target, normal(len(PATHS), 300), PATHS, bias=bias, added=bias.double().numpy())


@pytest.mark.parametrize("batch", [1, 8])
def test_ties_go_to_the_lower_id(target, batch):
    logits = torch.tensor([[1.0, 1, 1, 0]] * batch)
    for uniform, token in [(0.0, 0), (0.49, 0), (0.51, 1), (BELOW_ONE, 1)]:
        assert target.sample(logits, torch.full((batch,), uniform), top_k=2).tolist() == [token] * batch


@pytest.mark.parametrize("greedy", [{"top_k": 1}, {"temperature": 0}])
def test_greedy_takes_the_first_maximum(target, greedy):
    logits = torch.tensor([[5.0, 5, 0], [-0.0, 0.0, -1], [-INF, -3, -INF]])
    assert target.sample(logits, torch.full((3,), 0.9), **greedy).tolist() == [0, 0, 1]


@pytest.mark.parametrize(("top_k", "top_p", "last"), [(64, 1.0, 63), (100, 1.0, 99), (0, 0.25, 2047), (64, 0.5, 31)])
def test_a_flat_row_keeps_its_lowest_ids(target, top_k, top_p, last):
    ids = target.sample(torch.zeros(2, 8192), torch.tensor([0.0, BELOW_ONE]), top_k=top_k, top_p=top_p)
    assert ids.tolist() == [0, last]


@pytest.mark.parametrize("bad", [NAN, -INF])
def test_a_row_with_no_score_gives_minus_one_alone(target, bad):
    logits = normal(2 * len(PATHS), 200)
    logits[::2] = bad
    logits[1::2, 5:150] = bad
    ids = check(target, logits, [path for path in PATHS for _ in range(2)])
    assert (ids[::2] == -1).all() and (ids[1::2] >= 0).all()


@pytest.mark.parametrize("finite", [0, 1, 3])
def test_fewer_finite_scores_than_k(target, finite):
    logits = torch.full((2, 2000), -INF)
    logits[:, [1999, 700, 5][:finite]] = 1.0
    check(target, logits, [(1.0, 10, 1.0)] * 2, torch.tensor([0.0, BELOW_ONE]))


def test_an_overflowed_logit_wins(target):
    logits = normal(len(PATHS), 200).half()
    logits[:, 77] = INF
    temperature, top_k, top_p = zip(*PATHS, strict=True)
    assert (target.sample(logits, uniforms(len(PATHS)), temperature=temperature, top_k=top_k, top_p=top_p) == 77).all()


@pytest.mark.parametrize("top_k", [0, 50, 100])
@pytest.mark.parametrize(
    "sharp", [{"temperature": 1e-4}, {"temperature": 1e-30}, {"temperature": 1e-44}, {"top_p": 1e-4}]
)
def test_sharp_settings_give_the_argmax(target, sharp, top_k):
    logits = normal(2, 300) - 100
    assert torch.equal(target.sample(logits, torch.tensor([0, BELOW_ONE]), top_k=top_k, **sharp), logits.argmax(1))


@pytest.mark.parametrize("uniform", [0.0, BELOW_ONE])
def test_the_ends_of_the_unit_interval(target, uniform):
    logits = normal(len(PATHS), 4500)
    logits[:, :70] = logits[:, -500:] = -INF
    check(target, logits, PATHS, torch.full((len(PATHS),), uniform))


def test_strided_logits_are_read_in_place_and_not_changed(target):
    padded = target.move(normal(len(PATHS), 700))
    padded[:, 333:] = 1e4
    padded[:, 3] = NAN
    before = padded.clone()
    temperature, top_k, top_p = zip(*PATHS, strict=True)
    views = [padded[:, :333], padded[:, :333].contiguous(), padded[:, :333].T.contiguous().T]
    ids = [target.sample(x, uniforms(len(x)), temperature=temperature, top_k=top_k, top_p=top_p) for x in views]
    assert ids[0].tolist() == ids[1].tolist() == ids[2].tolist() and ids[0].max() < 333
    torch.testing.assert_close(padded, before, rtol=0, atol=0, equal_nan=True)


def test_no_rows(target):
    assert target.sample(torch.zeros(0, 10), torch.zeros(0)).shape == (0,)


def test_any_row_follows_the_formula(target):
    hypothesis, st = pytest.importorskip("hypothesis"), pytest.importorskip("hypothesis.strategies")
    scores = st.sampled_from([-INF, NAN, -0.0, 0.0, 1.0, -2.5]) | st.floats(-20, 20, width=16)
    paths = st.tuples(st.sampled_from([0, 0.5, 1.0, 7.0]), st.integers(0, 90), st.sampled_from([1.0, 0.937, 0.311]))

    @hypothesis.settings(max_examples=25)
    @hypothesis.given(st.lists(scores, min_size=1, max_size=200), paths, st.floats(0, BELOW_ONE, width=32))
    def follows(row, path, uniform):
        check(target, torch.tensor([row]), [path], torch.tensor([uniform]))

    follows()


@pytest.mark.cuda
def test_more_than_two_billion_logits():
    rows, vocab = 8200, 262_144
    logits = torch.zeros(rows, vocab, dtype=torch.bfloat16, device="cuda")
    best = torch.arange(rows, device="cuda") * 31
    logits.scatter_(1, best[:, None], 60.0)
    for top_k in (0, 50):
        assert torch.equal(sample(logits, torch.full((rows,), 0.5, device="cuda"), top_k=top_k), best)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"temperature": NAN}, "temperature"),
        ({"temperature": torch.tensor([1.0, -1.0])}, "temperature"),
        ({"temperature": [1.0] * 3}, "temperature"),
        ({"top_k": -1}, "top_k"),
        ({"top_k": 2.5}, "top_k"),
        ({"top_p": 1.5}, "top_p"),
        ({"bias": torch.zeros(4)}, "bias"),
        ({"backend": "cuda"}, "backend"),
        ({"uniform": torch.zeros(3)}, "uniform"),
        ({"logits": torch.zeros(5)}, "logits"),
        ({"logits": torch.zeros(2, 5, dtype=torch.int64)}, "logits"),
    ],
)
def test_bad_arguments_are_named(arguments, named):
    with pytest.raises(ValueError, match=named):
        sample(**{"logits": torch.zeros(2, 5), "uniform": torch.zeros(2), **arguments})
