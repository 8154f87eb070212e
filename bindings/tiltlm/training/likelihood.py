"""Fits a steering vector's two sides by maximum likelihood, with the model frozen."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from tiltlm.training.frozen_model import FrozenModel, TokenisedText

PAIRS_PER_STEP, MIN_STEPS, MAX_STEPS = 4, 32, 100
# Adam's, for c and for u, relative to the norm of the layer's output. u stays small, and so near its mean gradient:
# fitted to convergence, it takes up the examples' noise and costs more perplexity for the same effect.
LEARNING_RATES = 3e-4, 4e-5


def default_steps(num_texts: int) -> int:
    """Returns the steps for one epoch over a side of this size, within limits."""
    return min(max(math.ceil(num_texts / PAIRS_PER_STEP), MIN_STEPS), MAX_STEPS)


def fit_directions(
    model: FrozenModel,
    shape: tuple[int, int],
    sets: Sequence[Sequence[TokenisedText]],
    steps: int,
    seed: int,
    advance: Callable[[], object],
) -> Tensor:
    """Returns c and u, [2, layers, H], such that adding c + u makes the first set likely, and c - u the second.

    c is what the sets share, such as giving an opinion. Both are averaged over the steps, which lessens their noise.
    """
    params = torch.zeros(2, *shape, dtype=torch.float32, device=model.device)  # in units of `scales`
    scales, weighted_sum = torch.zeros_like(params), torch.zeros_like(params)
    optimiser = torch.optim.Adam([params], lr=1)
    # One seed shuffles two sets of one size alike, so a pair shares a step and its noise cancels in u.
    toward, away = (_shuffled_epochs(texts, random.Random(seed)) for texts in sets)
    rows = [0] * PAIRS_PER_STEP + [1] * PAIRS_PER_STEP
    for step in range(steps):
        texts = [*itertools.islice(toward, PAIRS_PER_STEP), *itertools.islice(away, PAIRS_PER_STEP)]
        grad, norms = model.gradient(texts, rows, _sum_and_difference(params * scales))
        if not step:
            first = min(1, len(norms) - 1)  # layer 0 stays unsteered, since llama.cpp could not apply it
            scales[:, first:] = norms.new_tensor(LEARNING_RATES)[:, None, None] * norms[first:, None]
        params.grad = _sum_and_difference(grad) * norms[:, None]
        optimiser.step()
        weighted_sum += (step + 1) * params
        advance()
    return weighted_sum * scales / (steps * (steps + 1) / 2)


def _sum_and_difference(pair: Tensor) -> Tensor:
    """Maps stacked (c, u) to (c + u, c - u). Being symmetric, it is its own backward pass."""
    return torch.stack([pair[0] + pair[1], pair[0] - pair[1]])


def _shuffled_epochs(texts: Sequence[TokenisedText], rng: random.Random) -> Iterator[TokenisedText]:
    while True:
        yield from rng.sample(texts, len(texts))
