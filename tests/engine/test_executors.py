"""The `ControlExecutor` protocol, tested by adding a new model control that uses nothing else."""

from dataclasses import dataclass

import pytest
import torch

import tiny
from tiltlm import PPLM, Lookahead, Request
from tiltlm_engine.controls.base import ModelControl
from tiltlm_engine.controls.executor import ControlExecutor, ControlPlan
from tiltlm_engine.models.forward_batch import ForwardBatch


class ContrastExecutor(ControlExecutor):
    def rescore(self, batch, logits, bias):
        """Subtracts half the logits that the last token has with no context."""
        alone = ForwardBatch.without_cache(batch.input_ids[:, None].tolist(), self.device)
        return logits - 0.5 * self.model.lm_head(self.model.forward(alone)).values.nan_to_num(neginf=0)


@dataclass(frozen=True)
class Contrast(ModelControl):
    top_k = 1

    def plan(self, scope):
        return ControlPlan(executor=ContrastExecutor, passes=2)


@torch.no_grad()
def test_a_custom_executor_runs_beside_other_controls_and_through_preemption():
    control_lists = [[], [PPLM(token_ids=[5])], [Contrast()], [Lookahead(head=tiny.head(), label=0)], [Contrast()]]
    fields = {"max_tokens": 40, "ignore_eos": True, "seed": 0, "logprobs": 0}
    requests = [Request(tiny.random_prompt(5 + k), controls=x, **fields) for k, x in enumerate(control_lists)]
    engine, model = tiny.engine(cache_memory=14 * tiny.BLOCK_BYTES), tiny.model()
    completions = engine.generate(requests)
    assert engine.stats().preemptions
    assert [x.token_ids for x in completions] == [tiny.engine().generate(request)[0].token_ids for request in requests]
    for request, completion in zip(requests[2::2], completions[2::2], strict=True):
        tokens, start = torch.tensor([*request.prompt, *completion.token_ids[:-1]]), len(request.prompt) - 1
        logits = model(tokens[None]).logits[0, start:] - 0.5 * model(tokens[start:, None]).logits[:, 0]
        logprobs, ids = logits.log_softmax(1).max(1)
        assert completion.token_ids == ids.tolist()
        assert completion.token_logprobs == pytest.approx(logprobs.tolist(), abs=1e-3)
