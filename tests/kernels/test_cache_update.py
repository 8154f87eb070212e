"""PPLM's cache update against its formula in float64, with the gradient formed in full."""

import pytest
import torch

from tiltlm_kernels.pplm import Descent, StepSettings
from tiltlm_kernels.pplm.in_torch import update_cache_

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, on an overflow

ROWS, SPARE = 4, 3


def updated(unfused, caches, weights, vectors, norms, settings):
    """As the engine calls it: the caches have spare columns, and the norms are one layer's."""
    caches, norms = unfused.move(caches.clone()), unfused.move(norms.clone())
    parts = zip(caches[..., :-SPARE, :], unfused.move(weights), unfused.move(vectors), strict=True)
    moved = StepSettings(*map(unfused.move, settings))
    update_cache_(*(Descent(*part) for part in parts), norms[:, 1], moved)
    return caches.cpu(), norms.cpu()


def random_step(heads, queries, columns, head_dim):
    torch.manual_seed(columns)
    caches = torch.randn(2, ROWS, heads, columns + SPARE, head_dim)
    factors = torch.randn(2, ROWS, heads, queries, columns), torch.randn(2, ROWS, heads, queries, head_dim)
    mask = torch.rand(ROWS, columns) * (torch.rand(ROWS, columns) < 0.7)
    mask[:, 0] = 1
    settings = torch.tensor([[0.04, 0.5, 2, 1], [1, 1.5, 0, 1], [0, 0, 1, 1]])
    norms = torch.tensor([1e3, 0, 1e-3, 1e3])[:, None].repeat(1, 2)
    return caches, *factors, norms, StepSettings(mask, *settings)


@pytest.mark.parametrize("shape", [(1, 1, 1, 8), (3, 1, 16, 64), (2, 3, 17, 24), (1, 4, 70, 128)], ids=str)
def test_it_follows_the_formula(unfused, shape):
    caches, weights, vectors, norms, settings = step = random_step(*shape)
    new_caches, new_norms = updated(unfused, *step)

    gradient = weights.double().mT @ vectors.double() * settings.mask[:, None, :, None]
    norm = gradient.square().sum((0, 2, 3, 4)).sqrt().maximum(norms[:, 1] * settings.keeps_largest)
    expected = caches.double()
    expected[..., :-SPARE, :] -= (settings.step_size / norm**settings.gamma)[:, None, None, None] * gradient
    torch.testing.assert_close(new_caches.double(), expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(new_norms.double(), torch.stack([norms[:, 0], norm], 1), rtol=1e-5, atol=0)


def test_a_row_with_no_gradient_stays_and_one_with_nan_harms_no_other(unfused):
    caches, weights, vectors, norms, settings = step = random_step(2, 2, 20, 8)
    healthy, _ = updated(unfused, *step)
    weights[:, 0], weights[:, 1], settings.gamma[0] = 0, torch.nan, 4
    new_caches, _ = updated(unfused, *step)
    assert torch.equal(new_caches[:, 0], caches[:, 0]) and torch.equal(new_caches[:, 2:], healthy[:, 2:])
