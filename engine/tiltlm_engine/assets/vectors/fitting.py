"""Fits a vector by likelihood: adding c + u is to make one set of texts likely, and c - u the other.

c takes up what the sets share, such as being reviews, and is thrown away.
"""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from tiltlm_engine.assets.vectors.passes import Text, TextPass
from tiltlm_engine.models.decoder import Decoder
from tiltlm_engine.models.output_head import OutputHead

PAIRS = 8  # of texts, in a step
RATE = 3e-4  # Adam's, in lengths of the block's output


def fit(
    decoder: Decoder,
    head: OutputHead,
    sets: tuple[Sequence[Text], Sequence[Text]],
    steps: int,
    seed: int,
    advance: Callable[[], object],
) -> Tensor:
    """u, as [blocks, H]. It is averaged over the steps, which takes out much of their noise."""
    shape, device = (2, len(decoder.layers), decoder.embedding.shape[1]), decoder.embedding.device
    parts, total = torch.zeros(shape, dtype=torch.float32, device=device), torch.zeros((), device=device)
    optimiser, sizes, draw = torch.optim.Adam([parts], RATE), torch.zeros_like(parts[0]), random.Random(seed)
    toward, away = (_shuffled(texts, draw) for texts in sets)
    for step in range(steps):
        texts = TextPass(decoder, head, [*itertools.islice(toward, PAIRS), *itertools.islice(away, PAIRS)])
        slopes = partial(_cross_entropy_slopes, texts.targets)
        grad, lengths = texts.gradient(_mixed(parts) * sizes, [0] * PAIRS + [1] * PAIRS, slopes)
        if not step:  # llama.cpp cannot steer block 0, so it is left alone
            first = min(1, len(lengths) - 1)
            sizes[first:] = lengths[first:, None]
        parts.grad = _mixed(grad) * sizes
        optimiser.step()
        total = total + (step + 1) * parts[1]
        advance()
    return total * sizes / (steps * (steps + 1) / 2)


def _mixed(pair: Tensor) -> Tensor:
    """From c and u to the two vectors. It is its own transpose, so it also takes their gradients back."""
    return torch.stack([pair[0] + pair[1], pair[0] - pair[1]])


def _cross_entropy_slopes(targets: Tensor, logits: Tensor) -> Tensor:
    shares = logits.softmax(1)
    shares[torch.arange(len(targets), device=targets.device), targets] -= 1
    return shares.div_(len(targets))


def _shuffled(texts: Sequence[Text], draw: random.Random) -> Iterator[Text]:
    while True:
        yield from draw.sample(texts, len(texts))
