"""The stages of training a vector: choosing its texts, fitting it and scaling it."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.models.decoder import CausalLM
from tiltlm_engine.models.forward_batch import ForwardBatch
from tiltlm_engine.models.steering import Steering
from tiltlm_kernels.transfer import upload

PRIOR = 5  # counts that each token starts with, so that a rare one tells little
PAIRS = 8  # of texts, in a step
RATE = 3e-4  # Adam's, in lengths of the block's output
DIVERGENCE = 0.19  # nats a token. For sentiment at top-10, that raises the perplexity by about a fifth
AMPLE, MOST_ALLOWANCE = 800, 3  # texts of each set; and what fewer may multiply the divergence by
ROUNDS = 4


class Text(NamedTuple):
    ids: tuple[int, ...]
    prompt_len: int  # these ids are not predicted. A vector acts from the last of them on, as in a request


class TextBatch:
    """Whole texts, teacher-forced. Each is steered by one row of a table of vectors [vectors, layers, H]."""

    def __init__(self, model: CausalLM, texts: Sequence[Text], rows: list[int]) -> None:
        self._model, device = model, model.embed_tokens.device
        self._batch = batch = ForwardBatch.without_cache([text.ids[:-1] for text in texts], device)
        self._terms = upload(
            [[(row, 1, x.prompt_len - 1, 0)] for row, x in zip(rows, texts, strict=True)], device, torch.float32
        )
        batch.logits_indices = (batch.positions >= self._terms[batch.slots, 0, 2]).nonzero()[:, 0]
        self._targets = upload([token for text in texts for token in text.ids[text.prompt_len :]], device)
        self._rows = upload(rows, device)[batch.slots[batch.logits_indices]]  # by target

    def logprobs(self, table: Tensor) -> Tensor:
        """[targets, vocabulary]."""
        self._batch.steering, lm_head = Steering(table, self._terms, 1), self._model.lm_head
        return lm_head(self._model.forward(self._batch)).values.float().log_softmax(1)[:, : lm_head.vocab_size]

    def gradient(self, table: Tensor) -> tuple[Tensor, Tensor]:
        """The mean cross-entropy's gradient with respect to the table, and each layer's median output norm."""
        model, batch, steered = self._model, self._batch, self._batch.logits_indices
        batch.steering = Steering(table, self._terms, 1)
        grad = torch.zeros_like(table)
        norms = table.new_zeros(table.shape[1])
        one_hot = torch.eye(len(table), device=table.device)[self._rows].T

        def record(layer: int, output: Tensor, output_grad: Tensor) -> None:
            grad[:, layer] = one_hot @ output_grad[steered]
            norms[layer] = output[steered].float().norm(dim=1).quantile(0.5)

        hidden_states, backward = model.vjp(batch, model.embed(batch.input_ids), hook=record)
        logits = model.lm_head(hidden_states[steered]).values.float()
        states_grad = torch.zeros_like(hidden_states, dtype=torch.float32)
        logits_grad = logits.softmax(1)
        logits_grad[torch.arange(len(logits), device=logits.device), self._targets] -= 1
        states_grad[steered] = model.lm_head.backward(logits_grad.div_(len(logits)), logits)
        backward(states_grad)
        return grad, norms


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
    model: CausalLM,
    sets: tuple[Sequence[Text], Sequence[Text]],
    steps: int,
    seed: int,
    advance: Callable[[], object],
) -> Tensor:
    """u, as [blocks, H], by likelihood: adding c + u is to make one set of texts likely, and c - u the other.

    c takes up what the sets share, such as being reviews. u is averaged over the steps, which lessens their noise.
    """
    shape, device = (2, len(model.layers), model.embed_tokens.shape[1]), model.embed_tokens.device
    parts, total = torch.zeros(shape, dtype=torch.float32, device=device), torch.zeros((), device=device)
    optimiser, sizes, draw = torch.optim.Adam([parts], RATE), torch.zeros_like(parts[0]), random.Random(seed)
    toward, away = (_shuffled(texts, draw) for texts in sets)
    for step in range(steps):
        texts = [*itertools.islice(toward, PAIRS), *itertools.islice(away, PAIRS)]
        grad, lengths = TextBatch(model, texts, [0] * PAIRS + [1] * PAIRS).gradient(_mixed(parts) * sizes)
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


def _shuffled(texts: Sequence[Text], draw: random.Random) -> Iterator[Text]:
    while True:
        yield from draw.sample(texts, len(texts))


def divergence_for(examples: int) -> float:
    """With fewer examples more of a vector is noise, so it must move the model further to show its attribute."""
    return DIVERGENCE * min(math.sqrt(max(AMPLE / examples, 1)), MOST_ALLOWANCE)


def scale_for(
    model: CausalLM,
    vector: Tensor,
    texts: Sequence[Text],
    wanted: float,
    advance: Callable[[], object],
) -> float:
    """The factor at which the mean KL divergence from the plain model is `wanted`, over these texts of its own.

    That makes strength 1 a good setting for any model and attribute.
    Every other text is steered away from the attribute, since a negative strength is to be as good.
    """
    batch = TextBatch(model, texts, [i % 2 for i in range(len(texts))])
    both = vector * vector.new_tensor([1, -1])[:, None, None]
    plain, scale = batch.logprobs(both * 0), 1.0
    power, last, factor = 2.0, 0.0, 1.0  # the divergence grows as some power of the scale: at first, the square
    for _ in range(ROUNDS):
        steered = batch.logprobs(both * scale)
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
