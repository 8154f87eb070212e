"""One sample while it runs."""

import copy
import functools
from collections import Counter
from typing import Any

import numpy as np

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.base import control_failure
from tiltlm_engine.requests.prepared import Job
from tiltlm_engine.requests.results import Chunk, Completion, Drawn
from tiltlm_engine.text.stream import TextStream


class Row:
    def __init__(self, job: Job, index: int) -> None:
        request, vocabulary = job.request, job.scope.vocabulary
        self.job, self.index = job, index
        self.tokens = list(job.prompt_ids)  # and then the output
        self.drawn: list[Drawn] = []
        self.logprob = 0.0  # of a beam's output
        self.counts: Counter[int] = Counter()  # of the output
        self.random = np.random.default_rng(np.random.SeedSequence(job.seed % 2**64, spawn_key=[index]))
        self.states: list[Any] = []  # one for each step control, from the first step on
        self.bias = job.bias.copy()
        self.evicted = False  # it has given up its cache, and waits for room
        self._text = TextStream(vocabulary, () if request.messages else job.prompt_ids, request.stop)

    @classmethod
    def next_of(cls, job: Job) -> "Row":
        job.started += 1
        return cls(job, job.started - 1)

    @functools.cached_property
    def second_random(self) -> np.random.Generator:
        """Independent of `random`, for a second candidate."""
        return self.random.spawn(1)[0]

    @property
    def is_at_unique_token(self) -> bool:
        return self.job.request.unique_first_token and len(self.drawn) == self.job.checkpoint.forced_first

    def branched(self) -> "Row":
        """A beam that can go its own way from here."""
        other = copy.copy(self)
        other.tokens, other.drawn, other.counts = self.tokens.copy(), self.drawn.copy(), self.counts.copy()
        other.bias, other._text = self.bias.copy(), self._text.copy()
        other.states = []
        for control in self.job.step_controls:  # a state is the control's own, and may not bear copying
            try:
                tokens = (drawn.token for drawn in self.drawn)
                other.states.append(functools.reduce(control.advance, tokens, control.start(self.job.scope)))
            except Exception as error:
                raise control_failure(control, error)  # noqa: B904 (it sets the cause)
        return other

    def append(self, drawn: Drawn, eos: frozenset[int]) -> Chunk:
        request, token = self.job.request, drawn.token
        if token < 0:
            raise RequestError(None, "no token can be drawn: every score is NaN or -inf", "no_finite_score")
        for place, control in enumerate(self.job.step_controls):
            try:
                self.states[place] = control.advance(self.states[place], token)
            except Exception as error:
                raise control_failure(control, error)  # noqa: B904 (it sets the cause)
        self.tokens.append(token)
        self.drawn.append(drawn)
        self.logprob += drawn.logprob
        self.counts[token] += 1
        self.bias.add(token)

        at_eos = token in eos and not request.ignore_eos
        text = "" if at_eos else self._text.push(token)
        at_limit = len(self.drawn) == request.max_tokens
        if at_eos or at_limit or self._text.stopped:
            text += self._text.flush()
            chose_to = at_eos and not (at_limit and self.job.forced_last is not None)
            return self._chunk(text, [drawn], "stop" if chose_to or self._text.stopped else "length")
        return self._chunk(text, [drawn], None)

    def cancel(self) -> Chunk:
        return self._chunk(self._text.flush(), [], "cancelled")

    def _chunk(self, text: str, drawn: list[Drawn], finish_reason: str | None) -> Chunk:
        job, completion = self.job, None
        if finish_reason:
            completion = Completion(
                id=job.request.id,
                index=self.index,
                prompt=job.prompt,
                text=self._text.text,
                prompt_tokens=len(job.given_ids),
                finish_reason=finish_reason,
                seed=job.seed,
                metadata=job.request.metadata,
                label=job.label,
                target=job.target,
                warnings=list(job.plan.warnings) if job.plan and job.plan.warnings else None,
                **self._token_fields(self.drawn),
            )
        fields = self._token_fields(drawn)
        return Chunk(
            handle=job.handle, index=self.index, text=text, finish_reason=finish_reason, completion=completion, **fields
        )

    def _token_fields(self, drawn: list[Drawn]) -> dict[str, Any]:
        fields: dict[str, Any] = {"token_ids": [step.token for step in drawn]}
        if self.job.request.logprobs is not None:
            fields["token_logprobs"] = [step.logprob for step in drawn]
            fields["logprobs"] = [list(step.best) for step in drawn]
        if self.job.request.lift:
            fields["token_lifts"] = [step.lift for step in drawn]
        if self.job.traced:
            fields["trace"] = [step.choice for step in drawn]
        return fields
