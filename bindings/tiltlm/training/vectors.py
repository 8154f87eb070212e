"""Training a steering vector from Python."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from tiltlm.batch.tasks import row_seed
from tiltlm.engine import Engine, all_samples, core_of
from tiltlm.training import vector_fit as training
from tiltlm.training.self_labelled import OPENINGS
from tiltlm.training.vector_fit import Text
from tiltlm_engine.assets.vectors.vector import Vector
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.fields import Integer, check, refuse
from tiltlm_engine.base.fields import Text as String
from tiltlm_engine.models.families import FAST_MODELS
from tiltlm_engine.requests.chat import has_chat
from tiltlm_engine.requests.request import Request

PIECE = 64  # tokens. A longer text is cut into pieces
MOST_TEXTS = 20_000  # of a set are read, chosen at random
STEPS, EPOCHS = range(20, 101), 2
ASKS = "Tell me about {}.", "What do you think of {}?", "Describe {}.", "Write a few words on {}."
SUBJECTS = (
    *("the sea", "cooking", "your week", "big cities", "learning to swim", "the moon", "old maps", "rainy days"),
    *("chess", "long walks", "breakfast", "neighbours", "trees", "the news", "music lessons", "moving house"),
    *("libraries", "birthdays", "computers", "farming", "holidays", "painting", "cats", "saving money"),
)
TOKENS, PLAIN_TEXTS = 32, 16  # of a text that the model writes; and the texts on which a vector is scaled


def train_vector(
    engine: Engine,
    toward: Iterable[str] | None = None,
    away: Iterable[str] | None = None,
    *,
    toward_prompt: str | None = None,
    away_prompt: str | None = None,
    steps: int | None = None,
    seed: int = 0,
    progress: Callable[[str, int, int], object] | None = None,
) -> Vector:
    """Fit a vector from two sets of texts, or from two instructions to a chat model, and scale it.

    `progress` is told a stage's name, the work done in it, and of how much.
    """
    core, seed = core_of(engine), check("seed", seed, Integer, ge=0, le=2**63)
    if not (model := core.runner.model):
        raise TiltError(f"a vector cannot be trained on this model, only on {FAST_MODELS}")
    steps = None if steps is None else check("steps", steps, Integer, ge=1)

    def counter(stage: str, total: int) -> Callable[[], object]:
        counts = itertools.count(1)
        return lambda: progress and progress(stage, next(counts), total)

    if toward is not None and away is not None and toward_prompt is None and away_prompt is None:
        one, other = given = _checked("toward", toward), _checked("away", away)
        if set(one) == set(other):
            raise TiltError("toward and away hold the same texts")
        pools = [_pieces(engine, random.Random(seed).sample(own, min(MOST_TEXTS, len(own)))) for own in given]
        for name, pool in zip(("toward", "away"), pools, strict=True):
            if not pool:
                raise TiltError(f"{name} has no text of two tokens or more; give whole sentences")
        most = (steps or STEPS[-1]) * training.PAIRS
        sets, report = [training.most_telling(pools[side], pools[1 - side], most) for side in (0, 1)], dict[str, Any]()
    elif toward_prompt is not None and away_prompt is not None and toward is None and away is None:
        instructions = check("toward_prompt", toward_prompt, String), check("away_prompt", away_prompt, String)
        if toward_prompt == away_prompt:
            raise TiltError("the two instructions are the same")
        sets = instructed_replies(engine, instructions, seed, counter)
        report = {"toward_prompt": toward_prompt, "away_prompt": away_prompt}
    else:
        raise TiltError("give either two sets of texts, toward and away, or two instructions")

    steps = steps or min(max(math.ceil(EPOCHS * max(map(len, sets)) / training.PAIRS), STEPS[0]), STEPS[-1])
    with torch.inference_mode(False), torch.no_grad():
        found = training.fit(model, (sets[0], sets[1]), steps, seed, counter("fitting", steps))
        own, wanted = plain_texts(engine, seed), training.divergence_for(min(map(len, sets)))
        scaling = counter("scaling", training.ROUNDS)
        found *= training.scale_for(model, found, own, wanted, scaling)
    directions = {block: direction for block, direction in enumerate(found) if direction.any()}
    report |= {"examples": list(map(len, sets)), "steps": steps, "divergence": round(wanted, 3)}
    return Vector(directions, report, core.assets.identity)


def _checked(name: str, texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str) or not isinstance(texts, Iterable):
        refuse(name, "a list of texts", texts)
    return [own for text in texts if (own := check(name, text, String).strip())]


def _pieces(engine: Engine, texts: Sequence[str]) -> list[Text]:
    """Each stands after BOS, whose state is unlike any other. So the vector acts from the token after that."""
    core, pieces = core_of(engine), []
    size = min(PIECE, core.positions - 1)
    for text in texts:
        ids = engine.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        for own in (ids[start : start + size] for start in range(0, len(ids) - 1, size)):
            whole = core.vocabulary.after_bos(own)
            pieces.append(Text(tuple(whole), len(whole) - len(own) + 1))
    return pieces


def plain_texts(engine: Engine, seed: int) -> list[Text]:
    """The model's own texts. A chat model writes half of them as replies."""
    starts = [Request(opening, add_bos=True) for opening in OPENINGS[:PLAIN_TEXTS]]
    if has_chat(engine.tokenizer):
        starts[PLAIN_TEXTS // 2 :] = [_turn(ASKS[0].format(subject)) for subject in SUBJECTS[: PLAIN_TEXTS // 2]]
    return _written(engine, starts, starts, seed, lambda: None)


def instructed_replies(
    engine: Engine, instructions: Sequence[str], seed: int, counter: Callable[[str, int], Callable[[], object]]
) -> list[list[Text]]:
    """For each instruction, the replies that it brings. They are then set after the bare questions."""
    if not has_chat(engine.tokenizer):
        raise TiltError("instructions need a chat model, and this one has no chat template; give two sets of texts")
    questions = list(itertools.starmap(str.format, itertools.product(ASKS, SUBJECTS)))
    advance, bare = counter("writing", len(instructions) * len(questions)), list(map(_turn, questions))
    return [_written(engine, [_turn(f"{x} {own}") for x in questions], bare, seed, advance) for own in instructions]


def _turn(text: str) -> Request:
    return Request(messages=[{"role": "user", "content": text}])


def _written(
    engine: Engine, asked: Sequence[Request], shown: Sequence[Request], seed: int, advance: Callable[[], object]
) -> list[Text]:
    """What follows each request of `asked`, after the prompt of its partner in `shown`."""
    lengths: dict[str, Any] = {"max_tokens": TOKENS, "min_tokens": TOKENS // 4}
    requests = (replace(request, seed=row_seed(seed, place), **lengths) for place, request in enumerate(asked))
    samples, prompts = all_samples(engine, requests, advance), (core_of(engine).prepare(x).prompt_ids for x in shown)
    return [Text((*ids, *sample.token_ids), len(ids)) for ids, sample in zip(prompts, samples, strict=True)]
