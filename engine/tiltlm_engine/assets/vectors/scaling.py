"""Scales a vector, so that strength 1 is a good setting for any model and attribute."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from tiltlm_engine.assets.vectors.passes import Text, TextPass
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.models.decoder import Decoder
from tiltlm_engine.models.output_head import OutputHead

DIVERGENCE = 0.19  # nats a token. For sentiment at top-10, that raises the perplexity by about a fifth
AMPLE, MOST_ALLOWANCE = 800, 3  # texts of each set; and what fewer may multiply the divergence by
ROUNDS = 4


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
