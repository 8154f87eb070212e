"""Texts that the model writes itself, on which a vector is fitted or scaled."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tiltlm.batch.tasks import row_seed
from tiltlm.engine import Engine, completed, core_of
from tiltlm.self_labelled import OPENINGS
from tiltlm_engine.assets.vectors.passes import Text
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.requests.chat import has_chat
from tiltlm_engine.requests.request import Request

ASKS = "Tell me about {}.", "What do you think of {}?", "Describe {}.", "Write a few words on {}."
SUBJECTS = (
    *("the sea", "cooking", "your week", "big cities", "learning to swim", "the moon", "old maps", "rainy days"),
    *("chess", "long walks", "breakfast", "neighbours", "trees", "the news", "music lessons", "moving house"),
    *("libraries", "birthdays", "computers", "farming", "holidays", "painting", "cats", "saving money"),
)
TOKENS, PLAIN_TEXTS = 32, 16


def plain_texts(engine: Engine, seed: int) -> list[Text]:
    """A chat model writes half of them as replies."""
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
    fields: dict[str, Any] = {"max_tokens": TOKENS, "min_tokens": TOKENS // 4}
    texts = {}
    requests = (replace(request, seed=row_seed(seed, place), **fields) for place, request in enumerate(asked))
    for place, [sample] in completed(engine, requests):
        if sample.error:
            raise sample.error
        prompt = core_of(engine).prepare(shown[place]).prompt_ids
        texts[place] = Text((*prompt, *sample.token_ids), len(prompt))
        advance()
    return [texts[place] for place in sorted(texts)]
