"""`prompt_logprobs`, against transformers."""

import pytest
import torch

import tiny
from tiltlm import PPLM, LogitBias, Lookahead, Request, RequestError, Steer
from tiltlm_engine.models.layers.lm_head import LMHead
from vector_hooks import decoder_layers, steering_hooks


@torch.no_grad()
def assert_prompt_logprobs_match(model, prompt, completion):
    expected = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(1)
    assert completion.prompt_token_ids == prompt
    assert completion.prompt_logprobs[0] is completion.prompt_top_logprobs[0] is None
    token_logprobs = expected[range(len(expected)), prompt[1:]].tolist()
    assert completion.prompt_logprobs[1:] == pytest.approx(token_logprobs, abs=3e-4)
    for top_logprobs, logprobs in zip(completion.prompt_top_logprobs[1:], expected, strict=True):
        assert [value for _, value in top_logprobs] == pytest.approx(logprobs.topk(2).values.tolist(), abs=3e-4)
        assert top_logprobs[0][1] == pytest.approx(float(logprobs[top_logprobs[0][0]]), abs=3e-4)


@pytest.mark.parametrize(("family", "settings"), [("gpt2", {}), ("opt", {}), ("cohere", {"logit_scale": 0.3})])
def test_prompts_of_any_length_are_scored_in_one_batch_despite_the_prefix_cache(family, settings):
    model = tiny.model(family, **settings)
    engine = tiny.engine_for(model)
    prompts = list(map(tiny.random_prompt, (1, 2, 16, 17, 513, 700)))
    plain = engine.generate(prompts, n=3, max_tokens=2, seed=0)
    for max_tokens in (2, 0):
        scored = engine.generate(prompts, n=3, max_tokens=max_tokens, seed=0, prompt_logprobs=2)
        assert [x.token_ids for x in scored] == [x.token_ids[:max_tokens] for x in plain]
        for completion in scored:
            assert_prompt_logprobs_match(model, prompts[completion.id], completion)


@pytest.mark.parametrize("device", [tiny.REPLAYED, tiny.CUDA], indirect=True)
def test_prompt_logprobs_match_on_the_triton_backend(device):
    [completion] = tiny.engine_on(device, tiny.model()).generate(
        tiny.random_prompt(20), max_tokens=0, prompt_logprobs=2
    )
    assert_prompt_logprobs_match(tiny.model(), tiny.random_prompt(20), completion)


@pytest.mark.parametrize("family", ["gpt2", "opt"])
def test_controls_on_the_output_do_not_change_prompt_logprobs(family):
    model, prompt, head_target = tiny.model(family), tiny.random_prompt(40), {"head": tiny.head(), "label": 1}
    engine = tiny.engine_for(model)
    controls = [LogitBias({5: 9.0}), Steer(tiny.vector())]
    controls += [PPLM(**head_target, iterations=1), Lookahead(**head_target)] * engine.fast_path
    for fields in [*({"controls": [control]} for control in controls), {"num_beams": 2, "repetition_penalty": 2}]:
        [completion] = engine.generate(prompt, max_tokens=3, seed=0, prompt_logprobs=2, **fields)
        [unscored] = engine.generate(prompt, max_tokens=3, seed=0, **fields)
        assert_prompt_logprobs_match(model, prompt, completion)
        assert completion.token_ids == unscored.token_ids


@pytest.mark.parametrize("family", ["gpt2", "opt"])
@pytest.mark.parametrize("max_tokens", [0, 2])
def test_a_vector_at_all_positions_steers_prompt_logprobs(family, max_tokens):
    model, prompt = tiny.model(family), tiny.random_prompt(600)
    engine = tiny.engine_for(model)
    ablated = Steer(tiny.vector(1), positions="all", mode="ablate")
    steers = [[], [Steer(tiny.vector(), positions="all")], [ablated, Steer(tiny.vector())]]
    requests = [Request(prompt, max_tokens=max_tokens, prompt_logprobs=2, n=2, controls=x) for x in steers]
    for completion in engine.generate(requests):
        with steering_hooks(decoder_layers(model), steers[completion.id], len(prompt)):
            assert_prompt_logprobs_match(model, prompt, completion)
    plain = {"max_tokens": 3, "seed": 0}  # which must not be given the steered KV blocks
    assert engine.generate(prompt, **plain) == tiny.engine(family).generate(prompt, **plain)


def test_a_full_context_is_scored_once_and_in_chunks(monkeypatch):
    engine, lm_head, rows = tiny.engine(), LMHead.__call__, []
    monkeypatch.setattr(LMHead, "__call__", lambda self, states: rows.append(len(states)) or lm_head(self, states))
    completions = engine.generate(tiny.random_prompt(1024), max_tokens=0, prompt_logprobs=0, n=4, logprobs=0)
    assert {(x.text, x.finish_reason) for x in completions} == {("", "length")}
    assert {(len(x.prompt_logprobs), len(x.token_logprobs)) for x in completions} == {(1024, 0)}
    assert max(rows) <= 128 and sum(rows) == 1023 + 4
    assert engine.stats().prompt_tokens < 1100 and engine.stats().generated_tokens == 0


def test_zero_max_tokens_without_scoring_and_encoder_decoder_scoring_are_refused():
    with pytest.raises(RequestError, match="max_tokens"):
        Request("A", max_tokens=0)
    with pytest.raises(RequestError, match="encoder-decoder"):
        tiny.engine_for(tiny.seq2seq("t5")).generate("A", prompt_logprobs=0)
