"""A third model control, written here against the protocol alone."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

import tiny
from tiltlm import PPLM, Lookahead, Request
from tiltlm_engine.controls.base import ModelControl
from tiltlm_engine.controls.executor import Executor, Plan
from tiltlm_engine.controls.lookahead.passes import CandidateAttention
from tiltlm_engine.models.attention import Spans


class ContrastExecutor(Executor):
    def after(self, rows, states, logits):
        """The logits of the newest token with no context."""
        model, ones = self.model, np.ones(len(rows.slots), np.int64)
        attention = CandidateAttention(model.cache, Spans(rows.pages, 0 * ones, ones), model.decoder.windows)
        return model.head(model.decoder.hidden_states(rows.tokens, attention, slice(None)))

    def draw(self, rows, draw):
        return replace(draw, logits=draw.logits - 0.5 * draw.second.nan_to_num(neginf=0)).plain()


@dataclass(frozen=True)
class Contrast(ModelControl):
    top_k = 1

    def plan(self, scope, traced):
        return Plan(executor=ContrastExecutor, passes=2)


@torch.no_grad()
def test_it_runs_beside_the_others_and_through_preemption():
    controls = [[], [PPLM(token_ids=[5])], [Contrast()], [Lookahead(head=tiny.head(), label=0)], [Contrast()]]
    fields = {"max_tokens": 40, "ignore_eos": True, "seed": 0, "logprobs": 0}
    requests = [Request(tiny.random_prompt(5 + k), controls=own, **fields) for k, own in enumerate(controls)]
    engine, model = tiny.engine(cache_memory=20 * tiny.PAGE_BYTES), tiny.model()
    completions = engine.generate(requests)
    assert engine.stats().preemptions
    assert [own.token_ids for own in completions] == [tiny.engine().generate(own)[0].token_ids for own in requests]
    for request, completion in zip(requests[2::2], completions[2::2], strict=True):
        tokens, start = torch.tensor([*request.prompt, *completion.token_ids[:-1]]), len(request.prompt) - 1
        logits = model(tokens[None]).logits[0, start:] - 0.5 * model(tokens[start:, None]).logits[:, 0]
        logprobs, ids = logits.log_softmax(1).max(1)
        assert completion.token_ids == ids.tolist()
        assert completion.token_logprobs == pytest.approx(logprobs.tolist(), abs=1e-3)
