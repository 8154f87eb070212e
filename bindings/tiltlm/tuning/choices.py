"""Scores two-choice questions under steering, as in Rimsky et al., *Contrastive Activation Addition*."""

import itertools
import logging
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from tiltlm.engine import Engine, core_of, generate_all
from tiltlm.evaluation import uncertainty
from tiltlm.tuning.report import recommendation
from tiltlm.tuning.trials import GREEDY, ProgressCounter, Setting, apply_setting, grid, scaled_strengths
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.controls.builtin import RowView, Steer, StepControl
from tiltlm_engine.requests.request import Request

MAX_ANSWER_TOKENS = 4  # only an answer's first token is scored, which would say little of a long one
MIN_ANSWERED = 0.5  # below this, the model would rather write something other than an answer


@dataclass(frozen=True)
class _Answers(StepControl):
    """Records the first token's share of the two's probability, and the probability of either."""

    index: int  # so that no two are equal
    tokens: tuple[int, int]
    scores: list[float] = field(default_factory=list, compare=False)

    def adjust(self, logits: Tensor, rows: Sequence[RowView]) -> Tensor:
        logprobs = logits[0].log_softmax(0)[list(self.tokens)]
        self.scores[:] = float(logprobs.softmax(0)[0]), float(logprobs.exp().sum())
        return logits


def answered_prompt(text: str, chat: bool) -> dict[str, Any]:
    """Returns the prompt field for a question with its answer. In a chat, the last line is the assistant's."""
    if not chat:
        return {"prompt": text}
    question, _, answer = text.rpartition("\n")
    if not question:
        raise TiltError("with --chat, each text of a pair needs its answer on a last line of its own")
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer.strip()}]}


def tune_on_choices(
    engine: Engine,
    pairs: Sequence[Sequence[Request]],
    controls: Sequence[Steer],
    scales: Sequence[float],
    layers: Sequence[int] | None,
    counter: ProgressCounter,
    bound: float,
) -> dict[str, Any]:
    """Reports the probability of each pair's first answer against its second, at each scale and at its negative."""
    settings = grid([*scales, *(-scale for scale in scales)], layers, len(pairs))
    questions = [_split_pair(engine, number, pair) for number, pair in enumerate(pairs, 1)]
    steers = [apply_setting(replace(GREEDY, controls=controls), setting).controls for setting in settings]
    # Question by question, so that all but its first setting find it in the prefix cache.
    cells = list(itertools.product(questions, steers))
    answers = [_Answers(index, tokens) for index, ((_, tokens), _) in enumerate(cells)]
    requests = (
        replace(GREEDY, prompt=ids, max_tokens=1, controls=[*steer, answer])
        for ((ids, _), steer), answer in zip(cells, answers, strict=True)
    )
    generate_all(engine, requests, counter("scoring", len(cells)))

    scores = [[answer.scores for answer in answers[i :: len(settings)]] for i in range(len(settings))]
    rows = [_row(setting, controls, x, scores[0]) for setting, x in zip(settings, scores, strict=True)]
    for row in rows:
        row["sound"] = row["answered"] * bound >= rows[0]["answered"]
    if rows[0]["answered"] < MIN_ANSWERED:
        message = "the model gives both answers only %.0f%% of the probability; a chat model may need --chat"
        logging.getLogger("tiltlm").warning(message, 100 * rows[0]["answered"])
    meaning = "the change in the probability of the answer to steer toward, as a share of both answers'"
    return {
        "tuned": ["Steer strength"] * len(controls),
        "effect": {"kind": "change in probability", "meaning": meaning},
        "bound": bound,
        "questions": len(pairs),
        "rows": rows,
        **recommendation([row for row in rows if row["scale"] >= 0]),
    }


def _split_pair(engine: Engine, number: int, pair: Sequence[Request]) -> tuple[list[int], tuple[int, int]]:
    """Returns the tokens that both texts begin with, and the next token of each."""
    try:
        toward, away = (core_of(engine).prepare(request).prompt_ids for request in pair)
    except RequestError as error:
        raise TiltError(f"pair {number}: {error}") from None
    shared = len(os.path.commonprefix([toward, away]))
    if not (shared and all(0 < len(ids) - shared <= MAX_ANSWER_TOKENS for ids in (toward, away))):
        expected = f"be the same up to answers that differ, of at most {MAX_ANSWER_TOKENS} tokens, such as (A) and (B)"
        raise TiltError(f"pair {number} is no two-choice question: its texts must {expected}")
    return toward[:shared], (toward[shared], away[shared])


def _row(
    setting: Setting, controls: Sequence[Steer], scores: Sequence[list[float]], unsteered: Sequence[list[float]]
) -> dict[str, Any]:
    changes = [share - before for (share, _), (before, _) in zip(scores, unsteered, strict=True)]
    return {
        **setting._asdict(),
        "strengths": scaled_strengths(controls, setting.scale),
        "effect": uncertainty.mean(changes),
        "probability": statistics.fmean(share for share, _ in scores),
        "answered": statistics.fmean(either for _, either in scores),
    }
