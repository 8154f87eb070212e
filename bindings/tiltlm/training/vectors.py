"""Trains a steering vector: selects or generates its texts, fits it, and scales it to a KL divergence."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from tiltlm.batch.tasks import row_seed
from tiltlm.engine import Engine, core_of, generate_all
from tiltlm.training.contrast import TextOrChat, contrast_directions
from tiltlm.training.frozen_model import FrozenModel, TokenisedText, frozen_model
from tiltlm.training.synthetic_data import OPENINGS
from tiltlm_engine.assets.vectors import Vector
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.fields import Integer, Text, check, refuse
from tiltlm_engine.chat.template import has_chat
from tiltlm_engine.requests.prompt_states import Pool
from tiltlm_engine.requests.request import Request

CHUNK_TOKENS = 64  # a longer text is split into chunks
MAX_TEXTS = 20_000  # a larger set is subsampled at random
MIN_STEPS, MAX_STEPS, EPOCHS = 20, 100, 2
QUESTIONS = "Tell me about {}.", "What do you think of {}?", "Describe {}.", "Write a few words on {}."
SUBJECTS = (
    *("the sea", "cooking", "your week", "big cities", "learning to swim", "the moon", "old maps", "rainy days"),
    *("chess", "long walks", "breakfast", "neighbours", "trees", "the news", "music lessons", "moving house"),
    *("libraries", "birthdays", "computers", "farming", "holidays", "painting", "cats", "saving money"),
)
GENERATED_TOKENS = 32  # the length of a text that the model generates
NUM_CALIBRATION_TEXTS = 16  # on which a vector is scaled
PSEUDO_COUNT = 5  # added to each token's count, so that a rare token weighs little
PAIRS_PER_STEP = 8
LEARNING_RATE = 3e-4  # Adam's, relative to the norm of the layer's output
TARGET_KL = 0.19  # nats a token. For sentiment at top-10, that raises the perplexity by about a fifth
AMPLE_TEXTS, MAX_KL_FACTOR = 800, 3  # with fewer texts in a set, the target KL grows by up to this factor
SCALING_ROUNDS = 4

Method = Literal["likelihood", "mean", "pca"]


def train_vector(
    engine: Engine,
    toward: Iterable[TextOrChat] | None = None,
    away: Iterable[TextOrChat] | None = None,
    *,
    method: Method = "likelihood",
    pool: Pool = None,
    toward_prompt: str | None = None,
    away_prompt: str | None = None,
    steps: int | None = None,
    seed: int = 0,
    progress: Callable[[str, int, int], object] | None = None,
) -> Vector:
    """Fit a vector from two sets of texts, or from two instructions to a chat model, and scale it.

    The methods "mean" and "pca" read each text once, as its tokens' mean or its last token by `pool`. They also take
    chats' turns, and take two sets of one size as pairs. `training["probe"]` then has a `Probe`'s suggested fields.

    `progress` is called with a stage's name, the work done in it, and its total.
    """
    core, seed = core_of(engine), check("seed", seed, Integer, ge=0, le=2**63)
    if not (identity := core.assets.identity):
        raise TiltError("a vector cannot be trained on this model, since it has no list of blocks to steer")
    steps = None if steps is None else check("steps", steps, Integer, ge=1)
    method, pool = check("method", method, Method), check("pool", pool, Pool)
    if method == "likelihood" and pool:
        raise TiltError("pool is for the methods mean and pca")
    if method != "likelihood" and (steps or toward_prompt is not None or away_prompt is not None):
        raise TiltError(f"the method {method} reads two sets of texts once, so it takes no steps and no instructions")

    def counter(stage: str, total: int) -> Callable[[], object]:
        counts = itertools.count(1)
        return lambda: progress and progress(stage, next(counts), total)

    if toward is not None and away is not None and toward_prompt is None and away_prompt is None:
        sides = _as_list("toward", toward), _as_list("away", away)
        if method != "likelihood":
            differences, report = contrast_directions(engine, *sides, method, pool, seed, counter)
            return _scale_differences(engine, differences, report, seed, counter("scaling", SCALING_ROUNDS))
        sets, report = _select_texts(engine, *sides, (steps or MAX_STEPS) * PAIRS_PER_STEP, seed), {}
    elif toward_prompt is not None and away_prompt is not None and toward is None and away is None:
        instructions = check("toward_prompt", toward_prompt, Text), check("away_prompt", away_prompt, Text)
        if toward_prompt == away_prompt:
            raise TiltError("the two instructions are the same")
        sets = instructed_replies(engine, instructions, seed, counter)
        report = {"toward_prompt": toward_prompt, "away_prompt": away_prompt}
    else:
        raise TiltError("give either two sets of texts, toward and away, or two instructions")

    steps = steps or min(max(math.ceil(EPOCHS * max(map(len, sets)) / PAIRS_PER_STEP), MIN_STEPS), MAX_STEPS)
    with torch.inference_mode(False), torch.no_grad():
        model = frozen_model(engine)
        vector = _fit_directions(model, (identity.layers, identity.width), sets, steps, seed, counter("fitting", steps))
        target_kl = _target_kl(min(map(len, sets)))
        vector *= _find_scale(
            model, vector, calibration_texts(engine, seed), target_kl, counter("scaling", SCALING_ROUNDS)
        )
    directions = {layer: direction for layer, direction in enumerate(vector) if direction.any()}
    report |= {"examples": list(map(len, sets)), "steps": steps, "divergence": round(target_kl, 3)}
    return Vector(directions, report, identity)


def _as_list(name: str, texts: Iterable[TextOrChat]) -> list[TextOrChat]:
    if isinstance(texts, str) or not isinstance(texts, Iterable):
        refuse(name, "a list of texts", texts)
    return list(texts)


def _scale_differences(
    engine: Engine, differences: Tensor, report: dict[str, Any], seed: int, advance: Callable[[], object]
) -> Vector:
    """Returns the vector of `differences` [layers, H], scaled like a fitted one. The report gains the factor."""
    target_kl = _target_kl(min(report["examples"]))
    share = 2 / len(differences)  # where the search starts. Each block's difference includes those of the blocks before
    with torch.inference_mode(False), torch.no_grad():
        model = frozen_model(engine)
        start = differences.to(model.device) * share
        scale = share * _find_scale(model, start, calibration_texts(engine, seed), target_kl, advance)
    directions = {layer: direction * scale for layer, direction in enumerate(differences) if direction.any()}
    report |= {"divergence": round(target_kl, 3), "scale": scale}
    return Vector(directions, report, core_of(engine).assets.identity)


def _select_texts(
    engine: Engine, toward: Sequence[TextOrChat], away: Sequence[TextOrChat], limit: int, seed: int
) -> list[list[TokenisedText]]:
    """Returns up to `limit` chunks of each set's texts, to fit by likelihood."""
    sides = {
        name: [stripped for text in texts if (stripped := check(name, text, Text).strip())]
        for name, texts in (("toward", toward), ("away", away))
    }
    if set(sides["toward"]) == set(sides["away"]):
        raise TiltError("toward and away hold the same texts")
    pools = [_chunk_texts(engine, random.Random(seed).sample(x, min(MAX_TEXTS, len(x)))) for x in sides.values()]
    for name, pool in zip(sides, pools, strict=True):
        if not pool:
            raise TiltError(f"{name} has no text of two tokens or more; give whole sentences")
    return [most_distinctive(pools[0], pools[1], limit), most_distinctive(pools[1], pools[0], limit)]


def _chunk_texts(engine: Engine, texts: Sequence[str]) -> list[TokenisedText]:
    """Tokenises texts into short chunks, each after BOS. Steering skips BOS, whose hidden state is an outlier."""
    core, chunks, encoder_ids = core_of(engine), [], tuple[int, ...]()
    start = core.vocabulary.with_bos([])
    if core.generation.decoder_start is not None:  # the decoder writes each chunk for an empty input
        encoder_ids = tuple(core.vocabulary.encode_prompt("") or start)
        start = [core.generation.decoder_start, *start[: core.generation.num_forced_bos]]
    size = min(CHUNK_TOKENS, core.positions - len(start))
    for text in texts:
        ids = engine.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        for chunk in (ids[first : first + size] for first in range(0, len(ids) - 1, size)):
            prefix = [] if chunk[:1] == start else start
            chunks.append(TokenisedText((*prefix, *chunk), len(prefix) + 1, encoder_ids))
    return chunks


def calibration_texts(engine: Engine, seed: int) -> list[TokenisedText]:
    """Samples the unsteered texts on which a vector is scaled. A chat model generates half of them as replies."""
    requests = [Request(opening, add_bos=True) for opening in OPENINGS[:NUM_CALIBRATION_TEXTS]]
    if has_chat(engine.tokenizer):
        half = NUM_CALIBRATION_TEXTS // 2
        requests[half:] = [_chat_request(QUESTIONS[0].format(subject)) for subject in SUBJECTS[:half]]
    return _generate_texts(engine, requests, requests, seed, lambda: None)


def instructed_replies(
    engine: Engine, instructions: Sequence[str], seed: int, counter: Callable[[str, int], Callable[[], object]]
) -> list[list[TokenisedText]]:
    """Samples replies under each instruction, then strips it from their prompts, so a vector learns to replace it."""
    if not has_chat(engine.tokenizer):
        raise TiltError("instructions need a chat model, and this one has no chat template; give two sets of texts")
    questions = list(itertools.starmap(str.format, itertools.product(QUESTIONS, SUBJECTS)))
    advance, bare = counter("writing", len(instructions) * len(questions)), list(map(_chat_request, questions))
    instructed = (
        [_chat_request(f"{question} {instruction}") for question in questions] for instruction in instructions
    )
    return [_generate_texts(engine, requests, bare, seed, advance) for requests in instructed]


def _chat_request(text: str) -> Request:
    return Request(messages=[{"role": "user", "content": text}], reasoning_effort="none")


def _generate_texts(
    engine: Engine, requests: Sequence[Request], contexts: Sequence[Request], seed: int, advance: Callable[[], object]
) -> list[TokenisedText]:
    """Samples an output for each request, and returns it after the prompt of the matching request in `contexts`."""
    fields: dict[str, Any] = {"max_tokens": GENERATED_TOKENS, "min_tokens": GENERATED_TOKENS // 4}
    fields["temperature"] = 1.0  # an encoder-decoder would otherwise search
    seeded = (replace(request, seed=row_seed(seed, i), **fields) for i, request in enumerate(requests))
    samples = generate_all(engine, seeded, advance)
    prompts = (core_of(engine).prepare(replace(context, **fields)) for context in contexts)
    return [
        TokenisedText((*prompt.prompt_ids, *sample.token_ids), len(prompt.prompt_ids), tuple(prompt.encoder_ids))
        for prompt, sample in zip(prompts, samples, strict=True)
    ]


def most_distinctive(
    texts: Sequence[TokenisedText], others: Sequence[TokenisedText], count: int
) -> list[TokenisedText]:
    """Returns the `count` texts whose tokens have the highest log-odds against `others`. The rest add only noise."""
    ours, theirs = (Counter(token for text in side for token in text.ids[1:]) for side in (texts, others))
    fraction, prior = ours.total() / (ours.total() + theirs.total()), 2 * PSEUDO_COUNT
    odds = {x: math.log((ours[x] / fraction + prior) / (theirs[x] / (1 - fraction) + prior)) for x in ours}
    # Divided by the root of the length, which is how the sum's noise grows.
    return sorted(texts, key=lambda text: -sum(map(odds.__getitem__, text.ids[1:])) / math.sqrt(len(text.ids)))[:count]


def _fit_directions(
    model: FrozenModel,
    shape: tuple[int, int],
    sets: Sequence[Sequence[TokenisedText]],
    steps: int,
    seed: int,
    advance: Callable[[], object],
) -> Tensor:
    """Fits u, of `shape` [layers, H], so that adding c + u makes the first set likely, and c - u the second.

    c absorbs what the sets share, such as being reviews. u is averaged over the steps, which lessens their noise.
    """
    params = torch.zeros(2, *shape, dtype=torch.float32, device=model.device)  # c and u, in units of `scales`
    scales, weighted_sum = torch.zeros_like(params[0]), params.new_zeros(())
    optimiser, rng = torch.optim.Adam([params], LEARNING_RATE), random.Random(seed)
    toward, away = (_shuffled_epochs(texts, rng) for texts in sets)
    rows = [0] * PAIRS_PER_STEP + [1] * PAIRS_PER_STEP
    for step in range(steps):
        texts = [*itertools.islice(toward, PAIRS_PER_STEP), *itertools.islice(away, PAIRS_PER_STEP)]
        grad, norms = model.gradient(texts, rows, _sum_and_difference(params) * scales)
        if not step:  # each layer's parameters are relative to the norm of its output
            first = min(1, len(norms) - 1)  # layer 0 stays unsteered, since llama.cpp could not apply it
            scales[first:] = norms[first:, None]
        params.grad = _sum_and_difference(grad) * scales
        optimiser.step()
        weighted_sum = weighted_sum + (step + 1) * params[1]
        advance()
    return weighted_sum * scales / (steps * (steps + 1) / 2)


def _sum_and_difference(pair: Tensor) -> Tensor:
    """Maps stacked (common, direction) to their (sum, difference). Being symmetric, it is its own backward pass."""
    return torch.stack([pair[0] + pair[1], pair[0] - pair[1]])


def _shuffled_epochs(texts: Sequence[TokenisedText], rng: random.Random) -> Iterator[TokenisedText]:
    while True:
        yield from rng.sample(texts, len(texts))


def _target_kl(num_examples: int) -> float:
    """Returns the KL divergence to scale to. It is higher with fewer examples, since more of the vector is noise."""
    return TARGET_KL * min(math.sqrt(max(AMPLE_TEXTS / num_examples, 1)), MAX_KL_FACTOR)


def _find_scale(
    model: FrozenModel, vector: Tensor, texts: Sequence[TokenisedText], target_kl: float, advance: Callable[[], object]
) -> float:
    """Returns the vector's scale at which the mean KL divergence from the unsteered model is `target_kl`.

    That makes strength 1 a good setting for any model and attribute. Every other text is steered away from the
    attribute, since a negative strength should work as well.
    """
    rows, table = [i % 2 for i in range(len(texts))], vector * vector.new_tensor([1, -1])[:, None, None]
    unsteered, scale = model.logits(texts, rows, table * 0).log_softmax(1), 1.0
    power, previous, factor = 2.0, 0.0, 1.0  # the divergence grows as some power of the scale: at first, the square
    for _ in range(SCALING_ROUNDS):
        steered = model.logits(texts, rows, table * scale).log_softmax(1)
        divergence = float((steered.exp() * (steered - unsteered)).sum(1).mean())
        if not math.isfinite(divergence):
            raise TiltError("the model's hidden states hold NaN or infinity; try --dtype float32")
        divergence = max(divergence, 1e-12)
        if abs(math.log(factor)) > 0.05:
            power = min(max(math.log(divergence / previous) / math.log(factor), 0.5), 4)
        previous, factor = divergence, min((target_kl / divergence) ** (1 / power), 10)
        scale *= factor
        advance()
    return scale
