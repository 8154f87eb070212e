"""A KV cache whose dtype is not the activations'."""

import pytest
import torch

import tiny
from tiltlm import PPLM, Lookahead, Request, TiltError
from tiltlm.engine import core_of

pytestmark = tiny.NEEDS_NATIVE
FIELDS = {"max_tokens": 6, "ignore_eos": True, "seed": 0}
each_narrow_dtype = pytest.mark.parametrize("kv_cache_dtype", ["bfloat16", "int8"])


def cache_of(**options):
    return core_of(tiny.engine_on("cpu", tiny.model("llama", head_dim=64), **options)).runner.kv_cache


def test_the_default_has_16_bits_beside_quantised_weights_and_int8_nearly_halves_that():
    plain, quantised, int8 = cache_of(), cache_of(weights="int4"), cache_of(kv_cache_dtype="int8")
    assert [x.memory.dtype for x in (plain, quantised, int8)] == [torch.float32, torch.bfloat16, torch.int8]
    assert plain.block_bytes == 2 * quantised.block_bytes and int8.block_bytes == quantised.block_bytes * 66 / 128
    assert cache_of(weights="int4", kv_cache_dtype="float32").memory.dtype == torch.float32


@each_narrow_dtype
@pytest.mark.parametrize(("family", "settings"), [("gpt2", {}), ("llama", {}), ("mistral", {"sliding_window": 20})])
@torch.no_grad()
def test_logprobs_stay_close_to_those_of_transformers(family, settings, kv_cache_dtype):
    model, prompts = tiny.model(family, **settings), [tiny.random_prompt(length) for length in (1, 16, 45)]
    engine = tiny.engine_on("cpu", model, kv_cache_dtype=kv_cache_dtype)
    for completion in engine.generate(prompts, n=2, logprobs=0, **FIELDS):
        logprobs = tiny.output_logits(model, prompts[completion.id], completion.token_ids).log_softmax(1)
        errors = (torch.tensor(completion.token_logprobs) - logprobs[range(6), completion.token_ids]).abs()
        assert 1e-5 < errors.max() < 0.08


@each_narrow_dtype
@pytest.mark.parametrize("method", [PPLM, Lookahead])
def test_controls_that_copy_the_cache_steer_as_with_float32(method, kv_cache_dtype):
    settings = {"iterations": 2, "step_size": 1.0} if method is PPLM else {}
    control, prompt = method(head=tiny.head(), label=1, **settings), tiny.random_prompt(37)

    def logprobs(controls, **options):
        request = Request(prompt, controls=controls, logprobs=3, max_tokens=1, top_k=10, seed=0)
        [completion] = tiny.engine_on("cpu", tiny.model("llama"), **options).generate(request)
        return torch.tensor([value for _, value in completion.logprobs[0]])

    steered = logprobs([control])
    assert (logprobs([control], kv_cache_dtype=kv_cache_dtype) - steered).norm() < 0.25 * (
        logprobs([]) - steered
    ).norm()


@each_narrow_dtype
def test_tokens_are_the_same_alone_in_a_batch_and_from_the_prefix_cache(kv_cache_dtype):
    engine, target = (
        tiny.engine_on("cpu", tiny.model("llama"), kv_cache_dtype=kv_cache_dtype),
        {"head": tiny.head(), "label": 1},
    )
    kinds = [{}, {"num_beams": 3}, {"controls": [Lookahead(**target)]}, {"controls": [PPLM(**target, iterations=1)]}]
    requests = [Request(tiny.random_prompt(35), **FIELDS, **kind) for kind in kinds]
    together, alone = engine.generate(requests), [engine.generate(request)[0] for request in requests]
    assert [x.token_ids for x in together] == [x.token_ids for x in alone] and alone[0].cached_tokens == 32


def test_it_is_refused_where_the_c_loops_do_not_run():
    with pytest.raises(TiltError, match="needs the C loops"):
        cache_of(dtype="float16", kv_cache_dtype="int8")
    with tiny.c_kernels(False):
        assert cache_of(weights="int8").memory.dtype == torch.float32
        with pytest.raises(TiltError, match="needs the C loops"):
            cache_of(kv_cache_dtype="int8")
    with pytest.raises(TiltError, match="takes no kv_cache_dtype"):
        tiny.engine_on("cpu", tiny.seq2seq("t5"), kv_cache_dtype="int8")
