"""`sample_pair` on every backend, against the float64 formula."""

import math

import numpy as np
import pytest
import torch

from sampling_formula import assert_sampled, chi_square_p, distribution
from tiltlm_kernels import BiasRows

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# (temperature, top_k, top_p, gm_scale, direction)
ROWS = [
    (1.0, 10, 1.0, 0.95, 1),
    (0.6, 10, 1.0, 0.5, -1),
    (1.7, 64, 0.8, 0.8, 1),
    (0.0, 0, 1.0, 0.7, -1),
    (0.8, 0, 1.0, 0.9, 1),
    (1.2, 100, 0.9, 1.0, -1),
    (0.7, 0, 0.8, 0.0, 1),
]


def random(*shape, seed):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed))


def both_distributions(clean, steered, temperature, top_k, top_p, gm_scale):
    if temperature == 0:
        temperature, top_k = 1.0, 1
    fused = gm_scale * steered / temperature + (1 - gm_scale) * clean
    return distribution(clean, temperature, top_k, top_p), distribution(fused, 1.0, top_k, top_p)


@pytest.mark.parametrize(
    ("vocab", "dtype"), [(1, "float32"), (67, "float16"), (4097, "bfloat16"), (50_257, "float32"), (262_144, "float32")]
)
def test_candidates_and_choice_follow_the_formula(target, vocab, dtype):
    rows = ROWS[:5] if target.interpreted and vocab > 5000 else ROWS
    clean, steered = ((random(len(rows), vocab + 3, seed=s).logit(1e-6) * 2).to(getattr(torch, dtype)) for s in (0, 1))
    clean, steered = clean[:, :vocab], steered[:, :vocab].contiguous()
    bias, valence, uniform = random(vocab, seed=2) * 3, random(len(rows), vocab, seed=3), random(len(rows), 2, seed=4)
    names = ("temperature", "top_k", "top_p", "gm_scale", "direction")
    settings = dict(zip(names, zip(*rows, strict=True), strict=True))
    candidates = target.move(torch.empty(len(rows), 2, dtype=torch.int64))
    ids = target.sample_pair(
        clean, steered, uniform, valence=valence, min_change=0.01, bias=bias, candidates=candidates, **settings
    )
    for b, ((u, v), row) in enumerate(zip(candidates.tolist(), rows, strict=True)):
        plain, fused = both_distributions(*((x[b].double() + bias).numpy() for x in (clean, steered)), *row[:4])
        assert_sampled(u, plain, float(uniform[b, 0]))
        assert_sampled(v, fused, float(uniform[b, 1]))
        assert ids[b] == (v if row[4] * (valence[b, v] - valence[b, u]) > 0.01 else u)


@pytest.mark.parametrize(
    ("direction", "min_change", "token"),
    [(1, 0.01, 1), (-1, 0.01, 0), (1, 0.25, 0), (1, 0.24, 1), (-1, -math.inf, 1), (0, -math.inf, 1), (1, math.inf, 0)],
)
def test_the_threshold_is_signed_and_strict(target, direction, min_change, token):
    clean, steered = torch.tensor([[9.0, 0.0]]), torch.tensor([[0.0, 9.0]])
    settings = {"valence": torch.tensor([0.5, 0.75]), "direction": direction, "min_change": min_change}
    assert target.sample_pair(clean, steered, random(1, 2, seed=0), gm_scale=0.9, top_k=1, **settings) == token


def test_the_kept_token_has_the_right_distribution(target):
    num_samples = 80 if target.interpreted else 40_000
    clean, steered, valence = random(9, seed=0), random(9, seed=1), random(9, seed=2)
    plain, fused = both_distributions(clean.double().numpy(), steered.double().numpy(), 0.8, 5, 1.0, 0.9)
    expected = np.zeros(9)
    for u, v in np.ndindex(9, 9):
        expected[v if valence[v] - valence[u] > 0.01 else u] += plain[u] * fused[v] * num_samples
    settings = {"gm_scale": 0.9, "valence": valence, "direction": 1, "min_change": 0.01, "temperature": 0.8, "top_k": 5}
    ids = target.sample_pair(
        clean.expand(num_samples, 9), steered.expand(num_samples, 9), random(num_samples, 2, seed=3), **settings
    )
    observed = np.bincount(ids, minlength=9)
    assert not observed[expected == 0].any()
    assert chi_square_p(observed[expected > 0], expected[expected > 0]) > 1e-3


def test_a_weight_of_zero_drops_its_logits_and_a_missing_candidate_fails_the_row(target):
    nan, inf = math.nan, math.inf
    clean = torch.tensor([[1.0, -inf], [0.0, 1.0], [0.0, 1.0], [nan, nan]])
    steered = torch.tensor([[0.0, 5.0], [nan, nan], [nan, nan], [0.0, 1.0]])
    settings = {"valence": torch.zeros(2), "direction": 1, "min_change": -inf, "top_k": 1}
    ids = target.sample_pair(clean, steered, random(4, 2, seed=0), gm_scale=[1.0, 0.0, 0.5, 1.0], **settings)
    assert ids.tolist() == [1, 1, -1, -1]


def test_the_once_rule_reaches_both_candidates(target):
    one = torch.ones(2, 1)
    used = torch.tensor([[0], [0b100]], dtype=torch.int32)
    bias = BiasRows(torch.tensor([[0.0, 0.0, 9.0]]), one.int() - 1, one, one.bool(), used)
    clean, steered = torch.tensor([[1.0, 0, 0]] * 2), torch.tensor([[0.0, 1, 0]] * 2)
    candidates = target.move(torch.empty(2, 2, dtype=torch.int64))
    settings = {"gm_scale": 0.9, "valence": torch.zeros(3), "direction": 1, "min_change": 0, "temperature": 0}
    target.sample_pair(clean, steered, random(2, 2, seed=0), bias=bias, candidates=candidates, **settings)
    assert candidates.tolist() == [[2, 2], [0, 1]]
