"""The stages of training a vector: choosing its texts, fitting it and scaling it."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from tiltlm_engine.assets.vectors.passes import Text, TextPass
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.models.decoder import Decoder
from tiltlm_engine.models.output_head import OutputHead

PRIOR = 5  # counts that each token starts with, so that a rare one tells little
PAIRS = 8  # of texts, in a step
RATE = 3e-4  # Adam's, in lengths of the block's output
DIVERGENCE = 0.19  # nats a token. For sentiment at top-10, that raises the perplexity by about a fifth
AMPLE, MOST_ALLOWANCE = 800, 3  # texts of each set; and what fewer may multiply the divergence by
ROUNDS = 4


def most_telling(own: Sequence[Text], other: Sequence[Text], count: int) -> list[Text]:
    """Those whose tokens best tell their set from the other. The rest of a text is noise to the fit."""
    ours, theirs = (Counter(token for text in texts for token in text.ids[1:]) for texts in (own, other))
    share = ours.total() / (ours.total() + theirs.total())
    odds = {
        token: math.log((ours[token] / share + 2 * PRIOR) / (theirs[token] / (1 - share) + 2 * PRIOR)) for token in ours
    }
    # Over the root of the length, as the noise grows.
    return sorted(own, key=lambda text: -sum(map(odds.__getitem__, text.ids[1:])) / math.sqrt(len(text.ids)))[:count]


def fit(
    decoder: Decoder,
    head: OutputHead,
    sets: tuple[Sequence[Text], Sequence[Text]],
    steps: int,
    seed: int,
    advance: Callable[[], object],
) -> Tensor:
    """u, as [blocks, H], by likelihood: adding c + u is to make one set of texts likely, and c - u the other.

    c takes up what the sets share, such as being reviews. u is averaged over the steps, which lessens their noise.
    """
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


def divergence_for(examples: int) -> float:
    """With fewer examples more of a vector is noise, so it must move the model further to show its attribute."""
    return DIVERGENCE * min(math.sqrt(max(AMPLE / examples, 1)), MOST_ALLOWANCE)


def scale_for(
    decoder: Decoder,
    head: OutputHead,
    vector: Tensor,
    texts: Sequence[Text],
    wanted: float,
    advance: Callable[[], object],
) -> float:
    """The factor at which the mean KL divergence from the plain model is `wanted`, over these texts of its own.

    That makes strength 1 a good setting for any model and attribute.
    Every other text is steered away from the attribute, since a negative strength is to be as good.
    """
    own, rows = TextPass(decoder, head, texts), [place % 2 for place in range(len(texts))]
    both = vector * vector.new_tensor([1, -1])[:, None, None]
    plain, scale = own.logprobs(both * 0, rows)[:, : head.vocab], 1.0
    power, last, factor = 2.0, 0.0, 1.0  # the divergence grows as some power of the scale: at first, the square
    for _ in range(ROUNDS):
        steered = own.logprobs(both * scale, rows)[:, : head.vocab]
        divergence = float((steered.exp() * (steered - plain)).sum(1).mean())
        if not math.isfinite(divergence):
            raise TiltError("the model's hidden states hold NaN or infinity; try --dtype float32")
        divergence = max(divergence, 1e-12)
        if abs(math.log(factor)) > 0.05:
            power = min(max(math.log(divergence / last) / math.log(factor), 0.5), 4)
        last, factor = divergence, min((wanted / divergence) ** (1 / power), 10)
        scale *= factor
        advance()
    return scale
