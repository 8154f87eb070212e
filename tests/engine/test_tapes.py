"""Tapes, which replay a CPU's small decode passes as CUDA graphs do a GPU's."""

import sys

import pytest
import torch

import tiny
from tiltlm import Guidance, Request, Steer
from tiltlm.engine import core_of
from tiltlm_kernels.tape import Tape

pytestmark = tiny.NEEDS_NATIVE
WIDE = {"hidden_size": 320, "intermediate_size": 252}  # 252 fills no strip, so some matmuls run in torch


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"weights": "int4"}], ids=str)
@pytest.mark.parametrize(("family", "sizes"), [("gpt2", {}), ("qwen3", {"head_dim": 16}), ("llama", WIDE)])
def test_tapes_match_eager_passes_exactly(family, sizes, options):
    engine = tiny.engine_on("cpu", tiny.model(family, **sizes), prefix_cache=False, **options)
    graphs, fields = core_of(engine).runner.graphs, {"ignore_eos": True, "seed": 0, "logprobs": 3}
    requests = [Request(tiny.random_prompt(3 + 9 * row), max_tokens=9 + 6 * row, **fields) for row in range(3)]
    with graphs.paused():
        eager = engine.generate(requests)
    assert engine.generate(requests) == eager
    assert [event.failure for event in graphs.events] == [None] * 3


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"weights": "int4"}], ids=str)
@pytest.mark.parametrize("name", ["qwen3.5 moe", "gemma 4 small", "gemma 4 moe", "gpt-oss", "ministral 3"])
def test_tapes_of_recent_families_match_eager_passes_exactly(name, options):
    test_tapes_match_eager_passes_exactly(*tiny.RECENT_FAMILIES[name], options)


def test_guidances_two_contexts_share_one_tape():
    engine, fields = tiny.engine_on("cpu", tiny.model("llama"), prefix_cache=False), {"ignore_eos": True, "logprobs": 3}
    kinds = [[Guidance("a b"), Steer(tiny.vector())], [Guidance()], []]
    requests = [Request([5, 6], controls=x, max_tokens=20 + row, seed=0, **fields) for row, x in enumerate(kinds)]
    with (graphs := core_of(engine).runner.graphs).paused():
        eager = engine.generate(requests)
    assert engine.generate(requests) == eager
    expected = {("a pass with auxiliary contexts", None), ("a decode pass", None)}
    assert {(x.name, x.failure) for x in graphs.events} == expected


def test_an_extra_quantised_layer_adds_no_python_call_to_a_step():
    def count_calls(num_layers):
        engine, events = tiny.engine_on("cpu", tiny.model("llama", num_hidden_layers=num_layers), weights="int8"), []
        forced = tiny.ForceTokens((5,) * 9)
        engine.submit(Request([5, 6], max_tokens=9, temperature=0, ignore_eos=True, controls=[forced]))
        for _ in range(6):
            engine.step()
        sys.setprofile(lambda frame, event, _: events.append(event))
        try:
            engine.step()
        finally:
            sys.setprofile(None)
        return len(events)

    assert count_calls(6) == count_calls(2)


def test_a_tape_refuses_work_that_reads_a_tensors_value():
    with pytest.raises(RuntimeError, match="reads a tensor"), torch.inference_mode():
        Tape().record(lambda x=torch.ones(2): [x * x.sum().item()])  # noqa: B008
