"""Recovery from a forward pass or a control that raises, through `generate`, `step` and `AsyncEngine`."""

import asyncio
from dataclasses import dataclass

import pytest
import torch

import tiny
from faults import inject_fault, run_out_of_memory
from tiltlm import AsyncEngine, BiasControl, Request, RequestError, StepControl, register_control
from tiltlm_engine.models.decoder import CausalLM

REQUESTS = [
    Request(tiny.random_prompt(9, k), id=k, seed=k, max_tokens=6, ignore_eos=True, num_beams=1 + (k == 4))
    for k in range(8)
]


def run_with_generate(engine):
    return engine.generate(REQUESTS)


def run_with_steps(engine):
    for request in REQUESTS:
        engine.submit(request)
    return sorted((chunk.completion for chunk in tiny.drain(engine) if chunk.completion), key=lambda x: x.id)


def run_async(engine):
    async def main():
        async with AsyncEngine(engine) as async_engine:
            return await async_engine.generate(REQUESTS)

    return asyncio.run(main())


def outputs_of(completions):
    return [(x.id, x.token_ids, x.text) for x in completions]


each_front_end = pytest.mark.parametrize(
    ("family", "front_end"),
    [("gpt2", run_with_generate), ("gpt2", run_with_steps), ("gpt2", run_async), ("gemma", run_with_generate)],
)


@each_front_end
def test_running_out_of_memory_shrinks_the_batch(family, front_end, caplog):
    engine = tiny.engine(family)
    with inject_fault(engine, lambda rows: len(rows) > 2 and run_out_of_memory()):
        assert outputs_of(front_end(engine)) == outputs_of(run_with_generate(tiny.engine(family)))
    assert "memory ran out; going on with" in caplog.text


@each_front_end
@pytest.mark.parametrize(("fault", "code"), [(lambda: 1 / 0, "model_failed"), (run_out_of_memory, "out_of_memory")])
def test_only_requests_that_also_fail_unbatched_get_an_error(family, front_end, fault, code):
    engine, expected = tiny.engine(family), run_with_generate(tiny.engine(family))

    def fail_two_requests(rows):
        ids = [request.id for request in rows]
        if 1 in ids or ids.count(4) > 1:  # request 4 is a beam search, which fails after its first step
            fault()

    with inject_fault(engine, fail_two_requests):
        results = front_end(engine)
    assert [(x.id, x.error.code) for x in results if x.error] == [(1, code), (4, code)]
    assert outputs_of(x for x in results if not x.error) == outputs_of(x for x in expected if x.id not in (1, 4))


def test_a_transient_error_fails_no_request():
    engine, passes = tiny.engine(), iter(range(99))
    with inject_fault(engine, lambda rows: 1 / (next(passes) - 3)):
        assert engine.generate(REQUESTS[0]) == tiny.engine().generate(REQUESTS[0])


def test_a_long_prompt_that_runs_out_of_memory_is_prefilled_in_smaller_chunks(monkeypatch):
    engine, request = tiny.engine(), Request(tiny.random_prompt(600), seed=0)
    expected, forward = tiny.engine().generate(request), CausalLM.forward
    limit = [100]
    monkeypatch.setattr(
        CausalLM, "forward", lambda model, x: run_out_of_memory() if len(x.input_ids) > limit[0] else forward(model, x)
    )
    assert engine.generate(request) == expected
    limit[0] = 0
    with pytest.raises(RequestError, match="memory ran out"):
        engine.generate(request)


def test_the_batch_size_recovers_after_running_out_of_memory():
    engine, batch_sizes = tiny.engine(max_batch=4), []
    with inject_fault(
        engine, lambda rows: batch_sizes.append(len(rows)) or len(batch_sizes) > 1 or run_out_of_memory()
    ):
        engine.generate([[5]] * 40, max_tokens=1)
    assert batch_sizes == [4] + [2] * 16 + [4] * 2


def test_a_request_cancelled_during_bisection_does_not_run_again():
    engine = tiny.engine()
    first, second = (engine.submit(request) for request in REQUESTS[:2])
    with inject_fault(engine, lambda rows: 1 / 0):
        engine.step()
    engine.cancel(first)
    engine.cancel(second)
    assert [chunk.finish_reason for chunk in engine.step() + engine.step()] == ["cancelled"] * 2


class Unprintable(Exception):
    def __repr__(self):
        raise KeyError


ERRORS = {"key": KeyError, "exit": SystemExit, "stop": StopIteration, "unprintable": Unprintable}
ERRORS["ours"] = lambda: RequestError(None, "a message", "model_failed")


@dataclass(frozen=True, kw_only=True)
class Raising:
    where: str
    error: str

    def raise_if_in(self, method, value=None):
        """Raises the configured error if `where` names this method, and returns `value` otherwise."""
        if method == self.where:
            raise ERRORS[self.error]()
        return value

    def __post_init__(self):
        self.raise_if_in("__post_init__")


@register_control("raising_bias")
@dataclass(frozen=True, kw_only=True)
class RaisingBias(Raising, BiasControl):
    reads_prompt = property(lambda self: self.raise_if_in("reads_prompt", False))

    def bias_key(self, scope):
        return self.raise_if_in("bias_key", self)

    def bias_row(self, scope):
        return self.raise_if_in("bias_row", torch.zeros(scope.vocabulary.size))


@register_control("raising_step")
@dataclass(frozen=True, kw_only=True, eq=False)
class RaisingStep(Raising, StepControl):
    def __eq__(self, other):
        raise ERRORS[self.error]()

    def start(self, scope):
        return self.raise_if_in("start")

    def adjust(self, logits, rows):
        return self.raise_if_in("adjust", logits)

    def advance(self, state, token):
        return self.raise_if_in("advance")


@pytest.mark.parametrize("error", ERRORS)
def test_any_exception_from_any_control_method_fails_only_its_request(engine, error):
    methods = [("bias", x) for x in ("reads_prompt", "bias_key", "bias_row")]
    methods += [("step", x) for x in ("start", "adjust", "advance", "nowhere")]
    controls = [{"type": f"raising_{kind}", "where": where, "error": error} for kind, where in methods]
    requests = [Request("A", seed=0, controls=[control]) for control in controls]
    *failed, unaffected, plain = engine.generate([*requests, Request("A", seed=0)])
    assert [x.error.code for x in failed] == ["control_failed"] * 6 and unaffected.text == plain.text != ""
    with pytest.raises(RequestError) as excinfo:
        Request("A", controls=[{"type": "raising_bias", "where": "__post_init__", "error": error}])
    assert excinfo.value.code == "control_failed"
